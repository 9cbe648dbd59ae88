"""A file that `lint` reads, and findings that point into it."""

import codecs
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from envkit.errors import InputError
from envkit.files import decode_text, display_name, read_bytes
from envkit.redact import Redactor
from envkit.rules import Finding, Fix, Rule, Severity

MAX_BYTES = 2**20
_LONGEST_LINE = 5000
_IGNORE_COMMENT = re.compile(r"(?:#|//) *envkit: *(?:ignore|disable)(-file)?(?: *[=\[ ] *([\w, -]+))?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class _IgnoreComment:
    # The lines on which the comment silences findings. None means the whole file.
    lines: range | None
    # The rules that the comment silences. An empty list means every rule.
    rule_ids: list[str]

    def covers(self, finding: Finding) -> bool:
        covers_line = self.lines is None or finding.line in self.lines
        return covers_line and (not self.rule_ids or finding.rule in self.rule_ids)


@dataclass(frozen=True, kw_only=True)
class LintedFile:
    path: Path
    name: str
    text: str
    # How the file is saved. `text` has Unix line endings and no byte-order mark, whatever these say.
    has_dos_line_endings: bool = False
    has_byte_order_mark: bool = False

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def excerpt(self, line: int) -> str:
        """Return the text of a line, counted from 1. Return "" if there is no such line."""
        return "".join(self.lines[line - 1 : line])

    def finding(
        self, rule: Rule, line: int, subject: str, message: str, fix: Fix, severity: Severity | None = None
    ) -> Finding:
        """Return a finding at a line of this file, with that line as its evidence."""
        # Secrets are hidden before the line is cut, because a part of one may no longer be recognised.
        excerpt = self.hide_secrets(self.excerpt(line).strip()[:_LONGEST_LINE])[:300]
        return rule.finding(
            severity=severity,
            subject=subject,
            message=message,
            fix=fix,
            file=self.name,
            line=line,
            evidence=(excerpt,) if excerpt else (),
        )

    @cached_property
    def hide_secrets(self) -> Redactor:
        """Hides each value that this file marks as secret, wherever it stands."""
        redactor = Redactor()
        redactor.learn(self.text)
        return redactor

    def silences(self, finding: Finding) -> bool:
        """Tell whether the finding is in this file, and an `envkit: ignore` comment turns it off."""
        return finding.file == self.name and any(comment.covers(finding) for comment in self._ignore_comments)

    @cached_property
    def _ignore_comments(self) -> list[_IgnoreComment]:
        """Find the comments. Each covers its own line; one that is alone on its line also covers the next command."""
        lines, found = self.lines, []
        for number, line in enumerate(lines, 1):
            if comment := _IGNORE_COMMENT.search(line):
                is_alone = not line[: comment.start()].strip()
                last = number + 1 if is_alone else number
                while last < len(lines) and lines[last - 1].rstrip().endswith("\\"):
                    last += 1
                rule_ids = re.findall(r"\w[\w-]*", (comment[2] or "").lower())
                found.append(_IgnoreComment(lines=None if comment[1] else range(number, last + 1), rule_ids=rule_ids))
        return found


def read_source(path: Path) -> LintedFile:
    if len(data := read_bytes(path)) > MAX_BYTES:
        raise InputError(display_name(path), f"is larger than lint's limit of {MAX_BYTES >> 20} MiB")
    return LintedFile(
        path=path,
        name=display_name(path),
        text=decode_text(data, display_name(path)),
        has_dos_line_endings=b"\r\n" in data,
        has_byte_order_mark=data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
    )
