"""Conda's environment.yml, whether it was written by hand or exported."""

import re
from dataclasses import replace

from envkit.errors import InputError
from envkit.locks.conda_spec import pin_from_spec
from envkit.locks.formats.requirements import read_lines
from envkit.locks.lock_file import LockFile
from envkit.locks.lock_format import LockFormat
from envkit.locks.model import Coverage, Lock, Pin, UnreadableLine, coverage_of
from envkit.locks.platforms import refuse_other_platform, selector_holds
from envkit.packages.names import pip_name_in_conda_listing
from envkit.rules import Family, Finding, Fix, Rule
from envkit.yamlfile import line_of

LOCK_AMBIGUOUS = Rule(
    id="lock-ambiguous",
    family=Family.LOCKS,
    severity="warning",
    meaning="Different tools read this file in different ways, for example because it has several `pip:` blocks.",
    harm="The packages that envkit compared may not be the ones that conda installs.",
    remedy="Rewrite the file as the finding says.",
)

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SELECTOR_COMMENT = re.compile(r"#\s*\[([\w ()-]+)\]\s*$")


class EnvironmentYml(LockFormat):
    name = "conda environment"

    def recognises(self, source: LockFile) -> bool:
        return "dependencies" in source.yaml_mapping

    def read(self, source: LockFile) -> Lock:
        document = source.yaml_mapping
        entries = document["dependencies"] or []
        if not isinstance(entries, list):
            raise InputError(
                source.name, "'dependencies' must be a list, with '- ' before each package", line_of(entries)
            )
        raw_lines = source.text.split("\n")

        def raw_line(number: int | None) -> str:
            return raw_lines[number - 1] if number and number <= len(raw_lines) else ""

        excluded_lines = {
            number
            for number, text in enumerate(raw_lines, 1)
            if (comment := _SELECTOR_COMMENT.search(text)) and not selector_holds(comment[1], source.platform)
        }

        def is_for_this_platform(entry: object) -> bool:
            return line_of(entry) not in excluded_lines

        pins: list[Pin] = []
        pip_blocks: list[list[str]] = []
        unreadable: list[UnreadableLine] = []
        for entry in entries:
            for key, value in entry.items() if isinstance(entry, dict) else [("", entry)]:
                line = line_of(key) or line_of(value)
                try:
                    if key.lower() == "pip":
                        pip_blocks.append([item for item in _pip_block(value) if is_for_this_platform(item)])
                    elif (spec := _conda_spec(key, value, source)) and is_for_this_platform(value):
                        pins.append(pin_from_spec(spec, source.name, line))
                except ValueError as error:
                    unreadable.append(UnreadableLine(source.name, line, raw_line(line), str(error)))
        refuse_other_platform(source, pins, str(document.get("prefix", "")))
        pip = read_lines([(line_of(item), item) for block in pip_blocks for item in block], source)
        conda = Coverage.PARTIAL if unreadable else min(coverage_of(pins), Coverage.LISTING)
        channels = document.get("channels")
        return replace(
            pip,
            pins=(*pins, *(replace(pin, name=pip_name_in_conda_listing(pin.name)) for pin in pip.pins)),
            conda=conda,
            channels=tuple(str(c) for c in channels if c != "nodefaults") if isinstance(channels, list) else (),
            variables=variables_in(document.get("variables")),
            unreadable_lines=(*unreadable, *pip.unreadable_lines),
            caveats=(*_check_pip_blocks(source, len(pip_blocks)), *pip.caveats),
        )


def variables_in(section: object) -> tuple[tuple[str, str], ...]:
    """Return the entries of a `variables:` section that a shell can set."""
    entries = section.items() if isinstance(section, dict) else ()
    return tuple((name, str(value)) for name, value in entries if _VARIABLE.fullmatch(name) and isinstance(value, str))


def _check_pip_blocks(source: LockFile, count: int) -> list[Finding]:
    if count <= 1:
        return []
    message = f"This file has {count} pip blocks. envkit compared all of them, but conda installs only the last."
    return [LOCK_AMBIGUOUS.finding(subject=source.name, message=message, fix=Fix.say("merge the pip blocks into one"))]


def _pip_block(value: object) -> list[str]:
    if not isinstance(value, list):
        raise ValueError("nothing is indented under 'pip:', so what follows it counts as conda packages")
    if not all(isinstance(item, str) for item in value):
        raise ValueError("the pip block holds something that is not a requirement")
    return value


def _conda_spec(key: str, value: object, source: LockFile) -> str:
    """Return an entry's match spec, or "" if its `sel(...)` key excludes this platform. Most entries have no key."""
    if not isinstance(value, str):
        raise ValueError("it is a list or a mapping, not a package")
    if selector := re.fullmatch(r"sel\((\w+)\)", key):
        return value if selector_holds(selector[1], source.platform) else ""
    if key:
        raise ValueError(f"conda ignores an entry with a colon; write {key}={value}")
    return value.strip()
