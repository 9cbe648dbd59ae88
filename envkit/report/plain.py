"""What all report formats share: the verdict line, and the escaping of control characters."""

import re

from envkit.rules import Report
from envkit.wording import counted

# Control characters except tab and newline, changes of text direction, and code points that XML does not allow.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that text from a log cannot control the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def verdict(report: Report) -> str:
    """Return the report's last line, such as "FAILED: 1 error, 4 checks passed"."""
    statuses = [check.status for check in report.checks]
    if not report.ok:
        outcome = "FAILED"
    elif report.outcome == "no-ending":
        outcome = "NO ENDING SEEN"
    elif "passed" in statuses:
        outcome = "OK"
    else:
        outcome = "NOT CHECKED"
    parts = [counted(report.count(kind), kind) for kind in ("error", "warning") if report.count(kind)]
    parts.append(f"{counted(statuses.count('passed'), 'check')} passed")
    if "skipped" in statuses:
        parts.append(f"{statuses.count('skipped')} skipped")
    sentences = [f"{outcome}: {', '.join(parts)}."]
    if report.gpu_tested is False:
        sentences.append("No GPU was tested.")
    if report.imports_tested is False:
        was_asked_for = any(check.name == "modules" for check in report.checks)
        sentences.append("Nothing was imported." if was_asked_for else "Nothing was imported; --live does that.")
    if report.command == "lint" and any(
        check.name == "launch" and check.status == "skipped" for check in report.checks
    ):
        sentences.append("A launch was not understood, so it was not judged.")
    # doctor reads a file only in place of an environment.
    if report.command == "doctor" and report.compared_with:
        sentences.append("Only the text was judged.")
    return " ".join(sentences)
