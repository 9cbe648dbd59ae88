"""What ends a script under `set -e`, `set -u` or `set -o pipefail` although nothing has gone wrong."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from envkit.jobs.launchers.script import Script
from envkit.jobs.launchers.variable_use import VariableUse
from envkit.jobs.rules.shell_code import SCRIPT_SYNTAX
from envkit.jobs.rules.unset_variables import VARIABLE_NEVER_SET
from envkit.rules import Finding, Fix, Severity

# Search paths that a new shell seldom has.
_OFTEN_UNSET = re.compile(r"PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD|CPATH|LIBRARY_PATH|C(PP|XX)?FLAGS|LDFLAGS")
_LONG_NAMES = {"errexit": "e", "nounset": "u"}


class _Statement(NamedTuple):
    line: int
    # The text, with its continuation lines joined.
    text: str
    # The shell's options that are on, such as "e" and "pipefail".
    options: frozenset[str]
    # The statement above it.
    previous: str


def check_strict_mode(script: Script, use: VariableUse) -> Iterator[Finding]:
    for statement in _statements(script):
        yield from _check_status(script, statement)
        if "e" in statement.options and (fault := _harmless_failure(script, statement)):
            yield script.finding(SCRIPT_SYNTAX, statement.line, "set -e", fault[0], Fix.say(fault[1]), "warning")
        if "u" in statement.options:
            yield from _check_nounset(script, use, statement)


def _statements(script: Script) -> Iterator[_Statement]:
    source = script.sources[0]
    shebang = re.match(r"#!.* -(\w+)", source.text)
    options, previous, number = frozenset(shebang[1] if shebang else ""), "", 1
    literal_lines = script.parses[0].literal_lines
    for text in re.split(r"(?<!\\)\n", source.text):
        # The text of a here-document or of a string is another program's, with options of its own.
        code = "" if number in literal_lines else text.replace("\\\n", " ").strip()
        if code.startswith("set "):
            for sign, letters, name in re.findall(r"([-+])([a-zA-Z]+)(?:(?<=o) +(\w+))?", code):
                changed = {*letters, _LONG_NAMES.get(name, name)}
                options = options | changed if sign == "-" else options - changed
        if code and not code.startswith("#"):
            yield _Statement(number, code, options, previous)
            previous = code
        number += 1 + text.count("\n")


def _check_status(script: Script, statement: _Statement) -> Iterator[Finding]:
    """Report a test of `$?` that can only ever see 0."""
    found = re.match(r"(\w+)=\$\?\s*(#.*)?$|if +\[+ +\"?\$\?", statement.text)
    if not found:
        return
    name, previous = found[1] or "$?", statement.previous
    if re.match(r"(echo|set|date)\b[^|&]*$|\w+=\$\(date\b", previous):
        message = f"{name} gets the status of the line above it, which is not the command that matters."
        fix = "move this line up"
    elif re.search(r"[^|]\| *tee\b[^|&]*$", previous) and "pipefail" not in statement.options:
        message, fix = f"{name} gets the status of tee, and not that of the program.", "use ${PIPESTATUS[0]}"
    elif found[1] and "e" in statement.options and not re.search(r"\|\||&&|^(fi|done|\})\b", previous):
        message = f"Under set -e, a failure ends the script before {name} is set, so it is always 0."
        fix = f"write {name}=0 before the command, and end the command with || {name}=$?"
    else:
        return
    yield script.finding(SCRIPT_SYNTAX, statement.line, name, message, Fix.say(fix), "warning")


def _harmless_failure(script: Script, statement: _Statement) -> tuple[str, str] | None:
    """Return why a statement that works has a status other than 0, and the fix."""
    text = statement.text
    if "||" in text or "&&" in text:
        return None
    counted = re.fullmatch(r"\(\( *(\w+)\+\+ *\)\)|let \"?(\w+)\+\+\"?", text)
    if counted and re.search(rf"\b{(name := counted[1] or counted[2])}=0\b", script.text):
        return f"This has the status 1 when {name} is 0, so set -e ends the script.", f"write {name}=$(({name} + 1))"
    if re.match(r"read .*-d *(''|\"\") .*<<", text):
        return "read has the status 1 at the end of its input, so set -e ends the script.", "add || true"
    is_cut_short = re.match(
        r"(?!(export|local|echo|if|while)\b).*(\byes|/dev/urandom|nvidia-smi) *\|( *tr .*\|)? *head\b", text
    )
    if is_cut_short and "pipefail" in statement.options:
        return "head closes the pipe, so the writer may fail, and pipefail then ends the script.", "add || true"
    lookup = re.fullmatch(r"""(\w+)="?\$\((ls|grep|.*\| *grep)\b.*\)"?""", text)
    is_fatal = "pipefail" in statement.options or "|" not in text
    if lookup and is_fatal and re.search(rf"-[zn] \"?\$\{{?{lookup[1]}\b", script.text):
        message = f"If this finds nothing, set -e ends the script before it tests whether {lookup[1]} is empty."
        return message, "add || true inside the brackets"
    return None


def _check_nounset(script: Script, use: VariableUse, statement: _Statement) -> Iterator[Finding]:
    """Report a read of a variable that is often unset."""
    line, text = statement.line, statement.text
    added = re.match(r"(?:export +)?(\w+)=.*(?<!\\)\$(?:\1\b|\{\1\})", text)
    tested = re.match(r"""(?:(?:el)?if +)?\[+ +-[zn] +"\$\{?([A-Z]\w*|[1-9])\}?" """, text)
    severity: Severity = "warning"
    subject, fix = "set -u", "put set +u above this line and set -u below it"
    if script.is_batch_job and re.match(r"""(source|\.) +["']?\S*(bashrc|bash_profile|/etc/profile)["']?$""", text):
        message = "Start-up files often read unset variables, which set -u makes fatal."
    elif script.is_batch_job and re.match(r"(conda|mamba|source) +activate\b", text):
        # Most conda environments have no such activation script.
        message, severity = "The activation scripts of conda's compilers and of MKL fail under set -u.", "note"
    elif added and _OFTEN_UNSET.fullmatch(subject := added[1]) and use.first_set.get(subject) == line:
        if f"${{{subject}:" in text or (script.has_unknown_setup and subject != "PYTHONPATH"):
            return
        message, fix = (
            f"Under set -u, the script ends here unless the job inherits {subject}.",
            f"write ${{{subject}:-}}",
        )
    elif tested and use.first_set.get(subject := tested[1], line) >= line and not script.sourcing_lines:
        if subject.isdigit() and re.search(r"\$#|\(\) *\{", script.text):
            return
        message, fix = f"Under set -u, this test ends the script if ${subject} is unset.", f"write ${{{subject}:-}}"
    else:
        return
    yield script.finding(VARIABLE_NEVER_SET, line, subject, message, Fix.say(fix), severity)
