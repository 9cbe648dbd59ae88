"""Checking the commands that set a job up: activations, modules, and the shell's options."""

import os
import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import LINES_PER_FILE, Command, Script
from envkit.rules import Family, Finding, Fix, Rule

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

# EasyBuild names a module by its version and its toolchain.
_MODULE_WITH_TOOLCHAIN = re.compile(r"[\w+-]+/\d[\w.]*-(foss|fosscuda|intel|gfbf|gompi|GCC|GCCcore|CUDA)-[\w.-]+")


def check_setup(script: Script) -> Iterator[Finding]:
    for command in script.commands:
        if fault := _misuse(script, command) or _wrong_order(script, command):
            message, fix = fault
            yield script.finding(SETUP_HAS_NO_EFFECT, command.line, command.name, message, Fix.say(fix))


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
    if _MODULE_WITH_TOOLCHAIN.fullmatch(name):
        return "This is the name of a module, and the shell runs it as a command.", f"write module load {name}"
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
