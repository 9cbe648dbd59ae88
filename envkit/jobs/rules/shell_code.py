"""Checking the shell code of a script: how it is saved, its syntax, its line continuations and its use of conda."""

import itertools
import os
import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Command, Script
from envkit.jobs.shell.bash_check import Complaint, ask_bash
from envkit.jobs.sources import LintedFile
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.rules.shared import CONDA_NOT_INITIALIZED

BROKEN_LINE_CONTINUATION = Rule(
    id="broken-line-continuation",
    family=Family.JOBS,
    meaning="A space or a comment follows a backslash, or a comment stands between the lines of one command.",
    harm="The command ends early, and runs without its later options.",
    remedy="Make the backslash the last character of the line.",
)
SCRIPT_SYNTAX = Rule(
    id="script-syntax",
    family=Family.JOBS,
    meaning=(
        "The shell or the scheduler cannot read the script as it was meant. It has a syntax error, spaces around the "
        "`=` of an assignment, DOS line endings, or no `#!` line."
    ),
    harm="The job is refused, or stops at that line.",
    remedy="Correct the line. `bash -n SCRIPT` shows the shell's own error, and `dos2unix` converts line endings.",
)

# What a program fills in before the script is run, as in {{ name }}, {% if %} or ${{ name }}.
_TEMPLATE = re.compile(r"\{\{ *[\w.]+.*\}\}|\{%.*%\}|<%.*%>|^#(SBATCH|PBS|BSUB).*(?<!\$)\{\w*\}", re.MULTILINE)
_OTHER_INTERPRETER = re.compile(r"#!(?!.*\b(ba)?sh\b).*/\w")
# Commands that often follow a training command, and that a backslash after its last argument swallows.
_NEXT_COMMAND = re.compile(
    r"(python[\d.]*|srun|torchrun|echo|conda|deactivate|date|wait|exit|cd|mkdir|rm|cp|mv)(\s|$)|\w+=\$[?!(]"
)


def is_template(script: Script) -> bool:
    """Tell whether a program is to fill in parts of the script. Its faults may then be gone when it runs."""
    return bool(_TEMPLATE.search(script.sources[0].text)) and not script.is_embedded


def is_for_another_shell(script: Script) -> bool:
    return bool(_OTHER_INTERPRETER.match(script.sources[0].text))


def check_file_format(script: Script) -> Iterator[Finding]:
    """Check how the job script is saved, and its first line."""
    source, scheduler = script.sources[0], script.scheduler
    first = source.lines[0]
    if source.has_dos_line_endings:
        effect = f"{scheduler.submit_command} refuses it" if _needs_shebang(script) else "the shell misreads its lines"
        message = f"The file has DOS line endings (CRLF), so {effect}."
        fix = Fix.run("sed", "-i", r"s/\r$//", source.name)
        yield source.finding(SCRIPT_SYNTAX, 1, "line endings", message, fix)
    if _needs_shebang(script) and (source.has_byte_order_mark or not first.startswith("#!")):
        cause = "this one starts with a byte-order mark" if source.has_byte_order_mark else "this one's does not"
        message = f"{scheduler.submit_command} needs a script's first line to start with #!, and {cause}."
        fix = Fix.say("make #!/bin/bash the very first line, and save the file as UTF-8 with no byte-order mark")
        yield source.finding(SCRIPT_SYNTAX, 1, "#!", message, fix)
    elif source.path.suffix in (".sbatch", ".slurm") and not first.startswith("#!") and script.launches:
        message = "If this file is given to sbatch, it is refused, because its first line does not start with #!."
        yield source.finding(SCRIPT_SYNTAX, 1, "#!", message, Fix.say("make #!/bin/bash the first line"), "warning")
    elif _needs_shebang(script) and re.match(r"#! *(bin|usr)/|#! */bash\b", first):
        message = "The interpreter's path is wrong, so the job cannot start."
        yield source.finding(SCRIPT_SYNTAX, 1, "#!", message, Fix.say("#!/bin/bash"))


def _needs_shebang(script: Script) -> bool:
    return script.scheduler.needs_shebang and script.directives.are_present


def check_syntax(source: LintedFile) -> Iterator[Finding]:
    """Report what `bash -n` refuses. Raises `NotChecked` if bash gives no answer."""
    if not (complaint := ask_bash(source.text)):
        return
    if complaint.end_marker:
        yield _open_here_document(source, complaint)
        return
    # bash reads a script as it runs it, and so never sees what follows an `exit`.
    is_unreached = any(re.fullmatch(r"exit( +\S+)?\s*", line) for line in source.lines[: complaint.line - 1])
    message = f"bash cannot read the script from here on: {complaint.text}."
    fix = Fix.say("correct this line: close what it opens, or fill in its placeholder")
    yield source.finding(SCRIPT_SYNTAX, complaint.line, "syntax", message, fix, "warning" if is_unreached else None)


def _open_here_document(source: LintedFile, complaint: Complaint) -> Finding:
    marker, lines = complaint.end_marker, source.lines
    meant = next((n for n, line in enumerate(lines, 1) if n > complaint.line and line.strip() == marker), None)
    if meant and lines[meant - 1] == marker:
        message = f"The backslash joins {marker} to this line, so the here-document swallows the rest of the script."
        return source.finding(BROKEN_LINE_CONTINUATION, meant - 1, "\\", message, Fix.say("remove the backslash"))
    message = f"No line is exactly {marker}, so the here-document of line {complaint.line} runs to the end of the file."
    fix = Fix.say(f"put {marker} on a line of its own, with no space before or after it")
    severity: Severity = "error" if meant and "".join(lines[meant:]).strip() else "warning"
    return source.finding(SCRIPT_SYNTAX, meant or complaint.line, marker, message, fix, severity)


def check_shell_code(script: Script) -> Iterator[Finding]:
    yield from _check_conda(script)
    yield from _check_backslashes(script)
    yield from _check_bash_under_sh(script)
    if script.unparsed_line is None:
        yield from _check_stray_arguments(script)
        yield from _check_cut_commands(script)
        yield from _check_swallowed_commands(script)


def _check_bash_under_sh(script: Script) -> Iterator[Finding]:
    """Report bash's own syntax in a script for /bin/sh. That works where sh is bash, so this host's sh decides."""
    source = script.sources[0]
    if not re.match(r"#! */bin/sh\b", source.text) or os.path.basename(os.path.realpath("/bin/sh")) != "dash":
        return
    for number, line in enumerate(source.lines, 1):
        if found := re.match(r"\s*(source |declare |(if +)?\[\[ |\w+=\(|set .*pipefail)", line):
            message = f"The script runs under /bin/sh, which here is dash, and only bash has {found[1].strip()}"
            yield source.finding(SCRIPT_SYNTAX, number, "#!", f"{message}.", Fix.say("#!/bin/bash"), "warning")
            return


def _check_backslashes(script: Script) -> Iterator[Finding]:
    reached = {line for command in script.commands for line in _lines_of(command)}
    for line in (line for parse in script.parses for line in parse.broken_continuations):
        following = script.excerpt(line + 1).strip()
        # On a command's last line, the backslash only adds an argument that is a space.
        cuts_command = following and not following.startswith("#") and line + 1 in reached
        message = "A space or a comment follows the backslash, so the command ends on this line."
        fix = Fix.say(re.sub(r"\\\s*(#.*)?$", r"\\" if cuts_command else "", script.excerpt(line)).strip())
        yield script.finding(BROKEN_LINE_CONTINUATION, line, "\\", message, fix, None if cuts_command else "warning")


def _lines_of(command: Command) -> range:
    first, last = command.in_shell.first_line, command.in_shell.last_line
    return range(first, min(last, first + 1000) + 1)


def _check_stray_arguments(script: Script) -> Iterator[Finding]:
    """Report the first line that is an argument of the command above it, and that the shell runs as a command."""
    for command in script.commands:
        is_argument = re.match(r"--?[A-Za-z]|[+~]*[A-Za-z_]\w*[./][\w./]*=|\++\w+=", command.name)
        starts_line = script.excerpt(command.line).lstrip(" \t\"'").startswith(command.name[:2])
        if is_argument and starts_line and command.words[0] is command.in_shell.words[0]:
            message = (
                "The shell runs this argument as a command. A comment, a blank line or a missing backslash ended the "
                "command above it."
            )
            fix = Fix.say("end each line of the command with a backslash, and put no comment between the lines")
            # Above any other command, this may be a comment that lost its #, and the script survives that.
            earlier = [other for other in script.commands if other.line < command.line]
            launches = {launch.command.in_shell.last_line for launch in script.launches}
            is_harmful = bool(earlier) and earlier[-1].in_shell.last_line in launches
            severity: Severity = "error" if is_harmful or re.search(r"(?m)^\s*set -\w*e", script.text) else "warning"
            yield script.finding(BROKEN_LINE_CONTINUATION, command.line, "\\", message, fix, severity)
            return


def _check_cut_commands(script: Script) -> Iterator[Finding]:
    """Report a command of several lines whose next line is indented as if it were one more of them."""

    def indentation(line: int) -> int:
        text = script.excerpt(line).expandtabs()
        return len(text) - len(text.lstrip())

    for origin in filter(None, (launch.place.origin for launch in script.launches)):
        first, last = origin.first_line, origin.last_line
        following = script.excerpt(last + 1).strip()
        if following.startswith("#") and script.excerpt(last).endswith("\\"):
            resumed = next(line for line in itertools.count(last + 1) if script.excerpt(line).lstrip()[:1] != "#")
            if indentation(resumed) > indentation(first) and re.match(
                r"""\s*(["']?\$|\w+=)""", script.excerpt(resumed)
            ):
                message = f"A comment ends the command, so {script.describe_line(resumed)} is no part of it."
                fix = Fix.say("move the comment above the command")
                yield script.finding(BROKEN_LINE_CONTINUATION, last + 1, "#", message, fix, "warning")
        is_aligned = indentation(first) < indentation(last + 1) and (
            first == last or indentation(last) == indentation(last + 1)
        )
        if (
            is_aligned
            and re.match(r"""["']?\$|[\d&]?>|\w+=\S*( *\\)?$""", following)
            and script.excerpt(last).rstrip()[-1:] not in "\\&|;({"
        ):
            message = "This line has no backslash, so the line below it is a command of its own, and not an argument."
            yield script.finding(
                BROKEN_LINE_CONTINUATION, last, "\\", message, Fix.say("end this line with \\"), "warning"
            )


def _check_swallowed_commands(script: Script) -> Iterator[Finding]:
    for launch in script.launches:
        arguments = launch.options.rest
        for before, word in itertools.pairwise(arguments):
            is_continued = word.line in _lines_of(launch.command)[1:] and word.line != before.line
            if (
                is_continued
                and script.excerpt(word.line).startswith(word.text[:2])
                and _NEXT_COMMAND.match(script.excerpt(word.line))
                and before.text != "--"
            ):
                message = "The backslash makes the whole next line further arguments of this command."
                fix = Fix.say("remove the backslash at the end of this line")
                yield script.finding(BROKEN_LINE_CONTINUATION, word.line - 1, "\\", message, fix, "warning")


def _check_conda(script: Script) -> Iterator[Finding]:
    line = script.uninitialized_conda_line
    if line and (script.is_batch_job or script.sources[0].text.startswith("#!")):
        message = "conda is not set up in a batch shell, so this command fails, and the job uses another Python."
        fix = Fix.say('source "$(conda info --base)/etc/profile.d/conda.sh"', script.excerpt(line).strip())
        yield script.finding(CONDA_NOT_INITIALIZED, line, "conda", message, fix, severity="warning")
