"""The report for a terminal: what was examined, then the checks, the findings and a one-line verdict."""

import textwrap
from collections.abc import Iterator, Sequence

from envkit.report.folding import fold_minor
from envkit.report.plain import printable, verdict
from envkit.rules import Check, Finding, Report

# A line is a sequence of (text, style) pairs. The style is a name from the rich library, or "" for plain text.
Line = Sequence[tuple[str, str]]
_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "skipped": "yellow",
    "error": "bold red",
    "warning": "bold yellow",
    "note": "cyan",
}
_INDENT = " " * 7


def render_text(report: Report, width: int, show_all: bool = False) -> list[Line]:
    """Return the report as styled lines. The caller decides whether to show the styles."""
    lines: list[Line] = []
    if report.target:
        lines.append([("environment  ", "bold"), (report.target, "")])
    word = "read" if report.command in ("doctor", "explain", "lint", "hang") else "against"
    for index, source in enumerate(report.compared_with):
        lines.append([(f"{word if index == 0 else '':<13}", "bold"), (source, "")])
    lines += [[], *_check_lines(report.checks, width)]
    findings = fold_minor(report.findings, show_all)
    # All differences between two environments are shown in one table, at the position of the first difference.
    differences = [finding for finding in findings.shown if finding.sides]
    for finding in findings.shown:
        if not finding.sides:
            lines += [[], *_finding_lines(finding, width)]
        elif finding is differences[0]:
            lines += [[], *_side_by_side(differences)]
    if findings.summary:
        lines += [[], *([(line, "")] for line in _wrap(findings.summary, width))]
    if findings.fix:
        lines.append([(f"fix: {findings.fix}", "")])
    if report.help and (report.count("error") or report.count("warning")):
        lines += [[], [("help: ", "bold"), (report.help, "")]]
    lines += [[], [(verdict(report), "bold green" if report.ok else "bold red")]]
    return [[(printable(text).replace("\n", "\\n"), style) for text, style in line] for line in lines]


def _wrap(text: str, width: int) -> list[str]:
    return [
        line
        for paragraph in text.split("\n")
        for line in textwrap.wrap(paragraph, max(width, 20), break_long_words=False, break_on_hyphens=False)
    ]


def _check_lines(checks: Sequence[Check], width: int) -> Iterator[Line]:
    """Yield the table of checks. Checks of one group, such as "host.*", share a row if status and reason are equal."""
    rows: dict[tuple[str, str, str | None], list[Check]] = {}
    for check in checks:
        rows.setdefault((check.name.partition(".")[0], check.status, check.reason), []).append(check)
    groups = [group for group, _, _ in rows]
    for (group, status, reason), members in rows.items():
        words = reason or "; ".join(dict.fromkeys(check.detail for check in members if check.detail))
        names = ", ".join(check.name.partition(".")[2] for check in members if "." in check.name)
        if names and (not words or (status != "passed" and groups.count(group) > 1)):
            words = f"{names}: {words}" if words else names
        first, *rest = _wrap(words, width - 20) or [""]
        yield [(f"{status:<9}", _STYLES[status]), (f"{group:<10} {first}".rstrip(), "")]
        yield from ([(" " * 20 + line, "")] for line in rest)


def _side_by_side(findings: Sequence[Finding]) -> Iterator[Line]:
    rows = [("", "", "here", "there"), *((f.severity, f.subject, *(f.sides or ("", ""))) for f in findings)]
    subject_width, here_width = (min(max(len(row[column]) for row in rows), 40) for column in (1, 2))
    for severity, subject, here, there in rows:
        yield [
            (f"{severity:<9}", _STYLES.get(severity, "")),
            (f"{subject:<{subject_width}}  {here:<{here_width}}  {there}", ""),
        ]
    for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
        yield [(f"{_INDENT}  fix: ", "bold"), (fix, "")]


def _finding_lines(finding: Finding, width: int) -> Iterator[Line]:
    yield [
        (finding.severity, _STYLES[finding.severity]),
        (f"  {finding.rule}", "bold"),
        (f"  {finding.subject}", ""),
    ]
    yield from ([(_INDENT + line, "")] for line in _wrap(finding.message, width - len(_INDENT)))
    if finding.file and finding.line:
        yield [(f"{_INDENT}at {finding.file}:{finding.line}", "dim")]
    yield from ([(f"{_INDENT}| {line}", "dim")] for line in finding.evidence)
    for symptom in finding.symptoms:
        for index, line in enumerate(_wrap(symptom, width - len(_INDENT) - 4)):
            yield [(_INDENT + ("so: " if index == 0 else " " * 4) + line, "dim")]
    # A fix is never wrapped, so that its commands can be pasted into a shell.
    for index, line in enumerate(finding.fix.split("\n") if finding.fix else []):
        yield [(_INDENT + ("fix: " if index == 0 else " " * 5), "bold"), (line, "")]
