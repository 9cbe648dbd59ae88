"""Checking the commands that set a job up: activations, modules, and the shell's options."""

import os
import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import LINES_PER_FILE, Command, Script
from envkit.jobs.launchers.variable_use import VariableUse
from envkit.jobs.rules.siblings import DIFFERS_FROM_OTHER_JOBS
from envkit.jobs.rules.unset_variables import VARIABLE_NEVER_SET
from envkit.rules import Family, Finding, Fix, Rule, Severity

SETUP_HAS_NO_EFFECT = Rule(
    id="setup-has-no-effect",
    family=Family.JOBS,
    severity="warning",
    meaning=(
        "A command that is to set the job up, such as an activation, a `module load` or a `cd`, is refused, comes too "
        "late, or is undone."
    ),
    harm="The script goes on, and the program runs with another Python or in another folder.",
    remedy="Make the change that the finding names.",
)

# Any of these may choose the Python that a job runs.
_CHOOSES_PYTHON = re.compile(
    r"^[^#\n]*(activate|workon|\bmodule |\bml |\bsource |^\s*\. |PATH=|/bin/python|\b(uv|pixi|poetry|conda|pipenv) run"
    r"|apptainer|singularity|docker|container|--environment|--export|-V\b)",
    re.MULTILINE,
)
_ACTIVATION = re.compile(r"^ *((?:conda|mamba|source) +activate +\S+|(?:source|\.) +\S+/activate)\s*$", re.MULTILINE)
# Search paths that a new shell seldom has.
_OFTEN_UNSET = re.compile(r"PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD|CPATH|LIBRARY_PATH")
_FEWEST_OTHERS = 2


def check_setup(script: Script, use: VariableUse) -> Iterator[Finding]:
    for command in script.commands:
        if fault := _misuse(script, command) or _wrong_order(script, command):
            message, fix = fault
            yield script.finding(SETUP_HAS_NO_EFFECT, command.line, command.name, message, Fix.say(fix))
    yield from _check_nounset(script, use)
    yield from _check_lack_of_activation(script)


def _is_activation(command: Command) -> bool:
    first = next(iter(command.texts), "")
    return command.name in ("source", ".", "conda", "mamba", "micromamba") and os.path.basename(first) == "activate"


def _misuse(script: Script, command: Command) -> tuple[str, str] | None:
    """Return what is wrong with the arguments of a command, and the fix."""
    name = command.name
    operands = [word.text for word in command.words[1:] if not word.text.startswith("-")]
    if not all(word.is_known or "/" in word.text for word in command.words):
        return None
    if name in ("conda", "mamba") and _is_activation(command):
        if len(operands) > 2:
            return f"{name} activate takes one environment, and refuses more.", "leave only the environment's name"
        if operands[-1].endswith(("/activate", "/bin/python")):
            return f"{name} activate takes the environment's folder, and no file in it.", "remove /bin/ and the rest"
    if name in ("source", ".") and operands:
        found = script.project.find_file(operands[0], command.variables.folder)
        is_folder = re.search(r"(^|/)\.?venv/?$|/bin/?$", operands[0]) and not found
        if is_folder or re.search(r"/bin/python[\d.]*$", operands[0]):
            return "This is not an activation script, so the shell cannot source it.", "source PREFIX/bin/activate"
        if "/Scripts/activate" in operands[0]:
            return "A venv has a folder Scripts only on Windows.", "write bin/activate"
    if name == "cd" and len(operands) > 1:
        return "cd takes one folder, and refuses more.", "put the path in quotes, or put the rest on a line of its own"
    if name == "module" and operands and (operands in (["load"], ["add"]) or re.search(r"/\d", operands[0])):
        return "This loads no module.", "write module load NAME"
    return None


def _wrong_order(script: Script, command: Command) -> tuple[str, str] | None:
    if command.in_shell.situation.uncertain or command.line > LINES_PER_FILE or not script.launches:
        return None
    position = script.commands.index(command)
    earlier, later = script.commands[:position], script.commands[position + 1 :]
    is_last_word = all(launch.command in later for launch in script.launches)
    sets_up_again = any(other.name in ("module", "ml", "source", ".") or _is_activation(other) for other in later)
    if _is_activation(command) and not script.unfollowed + script.other_programs:
        is_first = not any(map(_is_activation, earlier)) and not script.has_unknown_setup
        if is_first and all(launch.command in earlier for launch in script.launches) and script.is_batch_job:
            return "The environment is activated only after the program has run.", "move this line up"
    elif [command.name, *command.texts] == ["module", "purge"] and is_last_word and not sets_up_again:
        if any(other.name == "module" and other.texts[:1] == ["load"] for other in earlier):
            return "This unloads the modules that the script has just loaded.", "move it above the first module load"
    elif "deactivate" in (command.name, *command.texts[:1]) and is_last_word and not sets_up_again:
        is_undone = any(map(_is_activation, earlier[-1:]))
        return ("This leaves the environment before the program runs.", "move it to the end") if is_undone else None
    return None


def _check_nounset(script: Script, use: VariableUse) -> Iterator[Finding]:
    """Report what ends a script under `set -u`, because it reads a variable that is often unset."""
    is_strict = False
    for number, line in enumerate(script.sources[0].lines, 1):
        if setting := re.match(r"\s*set +(?:[-+]\w+ +)*([-+])(?:[a-tv-z]*u|o nounset)", line):
            is_strict = setting[1] == "-"
        elif is_strict and script.is_batch_job:
            added = re.match(r"\s*(?:export +)?(\w+)=.*\$(?:\1\b|\{\1\})", line)
            if re.match(r"""\s*(source|\.) +["']?\S*(bashrc|bash_profile|/etc/profile)["']?\s*$""", line):
                subject, message = "set -u", "Start-up files often read unset variables, which set -u makes fatal."
                fix = "put set +u above this line and set -u below it"
            elif re.match(r"\s*(conda|mamba|source) +activate\b", line):
                subject, fix = "set -u", "put set +u above this line and set -u below it"
                message = "The activation scripts of conda's compilers and of MKL fail under set -u."
            elif added and _OFTEN_UNSET.fullmatch(subject := added[1]) and use.first_set.get(subject) == number:
                if subject in use.optional or (script.has_unknown_setup and subject != "PYTHONPATH"):
                    continue
                message = f"Under set -u, the script ends here unless the job inherits {subject}."
                fix = f"write ${{{subject}:-}}"
            else:
                continue
            # Most conda environments have no such activation script.
            severity: Severity = "note" if "activate" in line.split() else "warning"
            yield script.finding(VARIABLE_NEVER_SET, number, subject, message, Fix.say(fix), severity)


def _check_lack_of_activation(script: Script) -> Iterator[Finding]:
    """Report a job that chooses no Python, in a project whose other jobs nearly all activate an environment."""
    if not script.is_batch_job or script.is_embedded or not script.launches or _CHOOSES_PYTHON.search(script.text):
        return
    if "/" in script.launches[0].command.name:
        return
    others = script.project.other_jobs(script.sources[0].path)
    activations = [found[1] for found in map(_ACTIVATION.search, others) if found]
    if len(activations) >= max(_FEWEST_OTHERS, 0.7 * len(others)):
        message = f"This job activates no environment, and {len(activations)} other job scripts of the project do."
        fix = Fix.say(f"set it up as they do: {max(activations, key=activations.count)}")
        yield script.finding(DIFFERS_FROM_OTHER_JOBS, script.launches[0].line, "activation", message, fix)
