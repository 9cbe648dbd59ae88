"""What a run of `lint` has read and found."""

import logging
from collections.abc import Iterable
from pathlib import Path

from envkit.jobs.kinds import FileKind
from envkit.jobs.sources import LintedFile
from envkit.redact import Redactor
from envkit.rules import Check, Finding, Report
from envkit.rules.model import SEVERITIES, status_of

logger = logging.getLogger(__name__)


class Results:
    def __init__(self) -> None:
        self._sources: dict[Path, LintedFile] = {}
        # The name of each linted file's check, by the name of the file.
        self._kinds: dict[str, str] = {}
        self._checks: list[Check] = []
        self._findings: dict[tuple[object, ...], Finding] = {}

    def has_read(self, path: Path) -> bool:
        return path.resolve() in self._sources

    def register(self, source: LintedFile, kind: FileKind) -> LintedFile:
        """List a file in the report. If it is already listed, perhaps by another path, return that copy."""
        if not self.has_read(source.path):
            logger.info("checking %s as kind '%s'", source.name, kind.value)
            self._kinds[source.name] = kind.value
        return self._sources.setdefault(source.path.resolve(), source)

    def add(self, findings: Iterable[Finding]) -> None:
        """Record findings. Of those that a loop or a second reading repeats, the first of the worst is kept."""
        for finding in findings:
            key = (finding.rule, finding.file, finding.line, finding.subject)
            known = self._findings.get(key)
            if not known or SEVERITIES.index(finding.severity) < SEVERITIES.index(known.severity):
                self._findings[key] = finding

    def record(self, check: Check) -> None:
        if check not in self._checks:
            self._checks.append(check)

    def skip(self, name: str, reason: str) -> None:
        self.record(Check(name=name, status="skipped", reason=reason))

    def report(self) -> Report:
        sources, hide = self._sources.values(), Redactor()
        findings = [found for found in self._findings.values() if not any(source.silences(found) for source in sources)]
        of_files = [
            Check(name=kind, status=status_of(found for found in findings if found.file == name), detail=name)
            for name, kind in self._kinds.items()
        ]
        for source in sources:
            hide.learn(source.text)
        report = Report(
            command="lint",
            compared_with=tuple(self._kinds),
            checks=(*of_files, *self._checks),
            findings=tuple(findings),
        )
        return report.without_secrets(hide)
