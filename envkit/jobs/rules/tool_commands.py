"""Checking the commands that a job gives to conda, pip, module, srun and git."""

import difflib
import os
import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Command, Script
from envkit.jobs.rules.setup_commands import SETUP_HAS_NO_EFFECT
from envkit.jobs.rules.shell_code import BROKEN_LINE_CONTINUATION
from envkit.packages.well_known import DISTRIBUTION_OF_MODULE, WELL_KNOWN_MODULES
from envkit.rules import Finding, Fix

# The subcommands that job scripts use. Plugins add others, so only a near miss of one of these is reported.
_SUBCOMMANDS = {
    "conda": "activate clean config create deactivate env export info init install list remove run uninstall update",
    "conda env": "config create export list remove update",
    "pip": "cache check config download freeze install list show uninstall wheel",
    "module": "add avail list load purge reset restore save show spider swap switch unload unuse use",
    "accelerate": "config env launch test",
    "apptainer": "build exec instance pull run shell",
    "singularity": "build exec instance pull run shell",
}
# People expect `conda env` to have conda's own subcommands.
_MISTAKEN_FOR = {"conda env install": "conda env create", "conda env activate": "conda activate"}
# PyPI has no usable package under the names of these modules.
_NOT_A_DISTRIBUTION = ("cv2", "PIL", "skimage", "sklearn", "yaml")


def check_tool_commands(script: Script) -> Iterator[Finding]:
    for command in script.commands:
        for message, fix in (*_subcommand(command), *_packages(command), *_cloned_folder(script, command)):
            yield script.finding(SETUP_HAS_NO_EFFECT, command.line, command.name, message, Fix.say(fix))
        yield from _check_lone_srun(script, command)


def _subcommand(command: Command) -> Iterator[tuple[str, str]]:
    words = [os.path.basename(command.name).removesuffix("3"), *command.texts]
    length = 2 if " ".join(words[:2]) in _SUBCOMMANDS else 1
    tool, given = " ".join(words[:length]), "".join(words[length : length + 1])
    known = _SUBCOMMANDS.get(tool, "").split()
    if known and given.isalpha() and given not in known:
        close = difflib.get_close_matches(given.lower(), known, 1, 0.8 if len(given) > 4 else 0.75)
        if meant := _MISTAKEN_FOR.get(f"{tool} {given}") or next(iter(close), None):
            yield f"{tool} has no subcommand {given}.", f"write {meant}"


def _packages(command: Command) -> Iterator[tuple[str, str]]:
    words = [os.path.basename(command.name), *command.texts]
    if "install" not in words or not re.fullmatch(r"pip3?", words[words.index("install") - 1]):
        return
    known = [name.replace("_", "-").lower() for name in WELL_KNOWN_MODULES]
    for text in words[words.index("install") + 1 :]:
        name = re.split(r"[\[=<>~!]", text)[0]
        plain = name.replace("_", "-").lower()
        if name in _NOT_A_DISTRIBUTION or name == "pytorch":
            yield f"{name} is not the package's name for pip.", f"write {DISTRIBUTION_OF_MODULE.get(name, 'torch')}"
        elif re.fullmatch(r"[\w-]+=\d.*", text):
            yield "pip takes == before a version.", f"write {text.replace('=', '==', 1)}"
        elif len(plain) > 5 and plain.isalpha() and plain not in known:
            close = difflib.get_close_matches(plain, known, 1, 0.9)
            if close and not plain.startswith(close[0]) and not plain.endswith(close[0]):
                yield f"pip would look for a package {name}, which anyone may have published.", f"write {close[0]}"


def _cloned_folder(script: Script, command: Command) -> Iterator[tuple[str, str]]:
    """Find a `cd` right after `git clone` that enters another folder than the clone."""
    if [command.name, *command.texts[:1]] != ["git", "clone"]:
        return
    following = script.commands[script.commands.index(command) + 1 :][:1]
    url = next((text for text in command.texts if re.search(r"://|@", text)), "")
    entered = "".join(text for other in following if other.name in ("cd", "pushd") for text in other.texts[:1])
    name = os.path.basename(url.rstrip("/")).removesuffix(".git")
    if (
        re.fullmatch(r"[\w.-]+", name)
        and re.fullmatch(r"\w[\w.-]*", entered)
        and entered not in " ".join(command.texts)
    ):
        yield f"git clones into {name}, and the next command enters {entered}.", f"add {entered} to this command"


def _check_lone_srun(script: Script, command: Command) -> Iterator[Finding]:
    has_only_options = all(text.startswith("--") and text != "--multi-prog" for text in command.texts)
    if command.name == "srun" and has_only_options and not (command.in_shell.stdin or script.unparsed_line):
        message, fix = "srun gets no command here.", Fix.say("end this line with a backslash")
        yield script.finding(BROKEN_LINE_CONTINUATION, command.in_shell.last_line, "srun", message, fix, "warning")
