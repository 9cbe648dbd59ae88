"""The rules' pages. They lie beside the code that raises them, in files named *.rules.md."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from envkit.errors import EnvkitError

HEADINGS = ("What it means", "Why it hurts", "How to fix it")
_PAGE = re.compile(r"### (\S+)\n\n" + "".join(rf"- \*\*{heading}\.\*\* (.+)\n" for heading in HEADINGS))


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    family: str
    meaning: str
    harm: str
    remedy: str

    def sections(self) -> list[tuple[str, str]]:
        return list(zip(HEADINGS, (self.meaning, self.harm, self.remedy), strict=True))


def page_files() -> list[Path]:
    return sorted(Path(__file__).parent.parent.glob("*/*.rules.md"))


def read_catalogue() -> list[Rule]:
    rules = []
    for file in page_files():
        text = file.read_text(encoding="utf-8")
        family = text.partition("\n")[0].lstrip("# ")
        rules += [Rule(id=i, family=family, meaning=m, harm=h, remedy=r) for i, m, h, r in _PAGE.findall(text)]
    return rules


def find_rule(name: str) -> Rule:
    by_id = {rule.id: rule for rule in read_catalogue()}
    if name.lower() not in by_id:
        close = difflib.get_close_matches(name.lower(), by_id)
        raise EnvkitError(f"there is no rule '{name}'" + (f"; did you mean {' or '.join(close)}?" if close else ""))
    return by_id[name.lower()]


def reference() -> str:
    """The manual's page of rules."""
    header = "# Rules\n\n`envkit rules ID` prints one of these. This page is generated with `make docs`.\n"
    return "\n".join([header, *(file.read_text(encoding="utf-8") for file in page_files())])
