"""The report as workflow commands, which GitHub Actions shows as annotations on a pull request."""

import os

from envkit.report.plain import printable, verdict
from envkit.rules import Finding, Report

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def render_github(report: Report) -> str:
    lines = list(map(_annotation, report.findings))
    skipped = (check for check in report.checks if check.status == "skipped" and check.name == "launch")
    lines += [f"::notice title=launch not checked::{_escaped(check.reason or '')}" for check in skipped]
    return "\n".join([*lines, verdict(report)]) + "\n"


def _annotation(finding: Finding) -> str:
    # GitHub matches a file by its path from the top of the checkout.
    file = finding.file and os.path.relpath(finding.file, os.environ.get("GITHUB_WORKSPACE") or os.curdir)
    properties = {"file": file, "line": file and finding.line, "title": finding.rule}
    written = [f"{name}={_escaped(str(value), '%,:')}" for name, value in properties.items() if value]
    message = f"{finding.message}\nfix: {finding.fix}" if finding.fix else finding.message
    return f"::{_LEVELS[finding.severity]} {','.join(written)}::{_escaped(message)}"


def _escaped(text: str, special: str = "%") -> str:
    """Return text that can neither end its command nor start another."""
    return "".join(f"%{ord(letter):02X}" if letter in f"{special}\n" else letter for letter in printable(text))
