"""Checking the `sbatch` commands of a script against the job scripts that they submit."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Command, Script
from envkit.jobs.launchers.submitting import SubmittedJob, submission_of
from envkit.jobs.rules.directives import SBATCH_OPTION_INVALID
from envkit.jobs.rules.misused_variables import VARIABLE_MISUSED
from envkit.jobs.rules.unset_variables import USUALLY_INHERITED
from envkit.jobs.shell.words import UNKNOWN, printable
from envkit.rules import Finding, Fix
from envkit.rules.shared import BAD_ARGUMENTS
from envkit.wording import counted

_MAX_SUBMISSIONS = 50
# With one of these, a job script may use its arguments without naming each.
_TAKES_ANY_ARGUMENTS = re.compile(r"\$\{?[@*#!]|\bshift\b|getopts|\bfor +\w+ *(;|$)|^\s*(source|\.) ", re.MULTILINE)


def check_submissions(script: Script) -> Iterator[Finding]:
    for command in [command for command in script.commands if command.name == "sbatch"][:_MAX_SUBMISSIONS]:
        submitted = submission_of(command)
        for refusal in submitted.refusals:
            # A value may be empty or odd only because lint has not followed all that sets it.
            fix = Fix.say(refusal.fix)
            yield script.finding(SBATCH_OPTION_INVALID, command.line, refusal.option, refusal.message, fix, "warning")
        yield from _check_export_list(script, command, submitted)
        found = script.project.find_file(submitted.job.text, command.variables.folder) if submitted.job else None
        if found and (text := script.project.index.scripts.get(found.path)):
            code = re.sub(r"(?m)^\s*#.*", "", text)
            yield from _check_arguments(script, command, submitted, code)
            yield from _check_exported_names(script, command, submitted, code)
    yield from _check_job_ids(script)


def _check_export_list(script: Script, command: Command, submitted: SubmittedJob) -> Iterator[Finding]:
    text = submitted.options.text("export")
    if not re.search("[\"']", text) and (found := re.search(r"(\w+)=[^,]*,(?:[^\WA-Z_][\w.-]*)(?:,|$)", text)):
        message = f"sbatch splits --export at each comma, so {found[1]} gets only what stands before its first."
        fix = Fix.say(f"export {found[1]} before this line, and leave it out of --export")
        yield script.finding(VARIABLE_MISUSED, command.line, found[1], message, fix)


def _check_arguments(script: Script, command: Command, submitted: SubmittedJob, code: str) -> Iterator[Finding]:
    # The $1 of a function or of an awk program is not the script's.
    if _TAKES_ANY_ARGUMENTS.search(code) or re.search(r"\(\) *\{|\bfunction |\bawk\b", code) or not submitted.job:
        return
    if any(word.text == UNKNOWN or "*" in word.text for word in submitted.arguments):
        is_quoted = all(typed and typed.startswith('"') and "@" not in typed for typed in _typed(command, submitted))
        if not is_quoted:
            return
    name, given = printable(submitted.job.text), len(submitted.arguments)
    read = [int(number) for number in re.findall(r"\$\{?(\d{1,2})", code)]
    needed = [int(one or other) for one, other in re.findall(r"\$(?:(\d)|\{(\d{1,2})\})", code)]
    if given > max(read, default=0):
        message = f"{name} gets {counted(given, 'argument')}, and reads {max(read, default=0) or 'none'}."
        fix = "put the options of sbatch before the script's name, and make the script read the other arguments"
    elif given < max(needed, default=0) and not re.search(r"-[zn] ", code):
        message = f"{name} reads ${max(needed)}, but gets {counted(given, 'argument')}."
        fix = "pass the missing arguments"
    else:
        return
    yield script.finding(BAD_ARGUMENTS, command.line, name, message, Fix.say(fix), "warning")


def _typed(command: Command, submitted: SubmittedJob) -> list[str | None]:
    """Return the source text of each argument whose value is not known."""
    pairs = zip(submitted.arguments, command.in_shell.typed[-len(submitted.arguments) :], strict=False)
    return [typed for word, typed in pairs if word.text == UNKNOWN or "*" in word.text]


def _check_exported_names(script: Script, command: Command, submitted: SubmittedJob, code: str) -> Iterator[Finding]:
    """Report a variable that is handed to a job which nowhere reads it."""
    index = script.project.index
    for name in re.findall(r"(?:^|,)([A-Za-z_]\w*)=", submitted.options.text("export")):
        readers = (text for text in index.scripts.values() if text != script.sources[0].text)
        is_read = name in code or any(re.search(rf"\$\{{?{name}\b", text) for text in readers)
        if not is_read and not USUALLY_INHERITED.fullmatch(name) and index.lacks_word(name):
            message = f"The job gets the variable {name}, and nothing in the project reads it."
            fix = Fix.say("use the name that the job script reads")
            yield script.finding(VARIABLE_MISUSED, command.line, name, message, fix)


def _check_job_ids(script: Script) -> Iterator[Finding]:
    """Report a dependency on all that sbatch prints, which is a sentence that ends in the job's id."""
    for line, text in script.nodes("variable_assignment"):
        found = re.fullmatch(r"""(\w+)="?\$\( *sbatch\b[^|]*\)"?""", text, re.DOTALL)
        if not found or "--parsable" in text or len(re.findall(rf"\b{found[1]}=", script.text)) > 1:
            continue
        if re.search(rf"after\w*:\S*\$(\{{{found[1]}\}}|{found[1]}\b)", script.text):
            message = f'{found[1]} holds "Submitted batch job" and the id, which is not a valid dependency.'
            yield script.finding(VARIABLE_MISUSED, line, found[1], message, Fix.say("write sbatch --parsable"))
