"""The report as Markdown, for pasting into a bug tracker or a support ticket."""

import re
from collections.abc import Iterable, Iterator, Sequence

from envkit.report.folding import fold_minor
from envkit.report.plain import printable, verdict
from envkit.rules import Finding, Report


def escape(words: str) -> str:
    """Return the text on one line, escaped so that no part of it becomes Markdown, HTML or an @mention."""
    words = printable(words).replace("\n", " ").replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|#~!$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+=])", r"\\\1", words).replace("@", "&#64;")


def code_block(lines: Iterable[str], language: str = "text") -> Iterator[str]:
    """Yield a code block. Its fence is longer than any run of backticks inside it."""
    body = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    yield from (f"{fence}{language}", body, fence, "")


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield from (f"| {' | '.join(header)} |", "|" + "---|" * len(header))
    yield from (f"| {' | '.join(map(escape, row))} |" for row in rows)
    yield ""


def render_markdown(report: Report, show_all: bool = False, *, title: str = "") -> str:
    lines = [f"## {title or f'envkit {report.command}'}", "", f"**{verdict(report)}**", ""]
    if report.target:
        lines.append(f"- Environment: {escape(report.target)}")
    lines += [*(f"- Read: {escape(source)}" for source in report.compared_with), ""]
    checks = ((check.name, check.status, check.reason or check.detail or "") for check in report.checks)
    lines += table(("Check", "Status", "Detail"), checks)
    findings = fold_minor(report.findings, show_all)
    if differences := [finding for finding in findings.shown if finding.sides]:
        lines += _side_by_side(differences)
    for finding in findings.shown:
        if not finding.sides:
            lines += _finding(finding)
    if findings.summary:
        lines += [escape(f"{findings.summary} fix: {findings.fix}" if findings.fix else findings.summary), ""]
    if report.help and (report.count("error") or report.count("warning")):
        lines += [f"Help: {escape(report.help)}", ""]
    return "\n".join(lines)


def _side_by_side(findings: Sequence[Finding]) -> Iterator[str]:
    """Yield one table for the differences between two environments, followed by their fixes."""
    rows = ((finding.severity, finding.rule, finding.subject, *(finding.sides or ())) for finding in findings)
    yield from table(("", "Rule", "What", "Here", "There"), rows)
    if fixes := dict.fromkeys(finding.fix for finding in findings if finding.fix):
        yield from ("Fix:", "", *code_block(fixes))


def _finding(finding: Finding) -> Iterator[str]:
    yield from (f"### {finding.severity}: {escape(finding.rule)}, {escape(finding.subject)}", "")
    yield from (escape(finding.message), "")
    if finding.file and finding.line:
        yield from (f"At {escape(finding.file)}:{finding.line}", "")
    if finding.evidence:
        yield from code_block(finding.evidence)
    if finding.symptoms:
        yield from (f"- So: {escape(symptom)}" for symptom in finding.symptoms)
        yield ""
    if finding.fix:
        yield from ("Fix:", "", *code_block([finding.fix]))
