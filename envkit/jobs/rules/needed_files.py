"""The files and folders that a script's commands need."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from envkit.jobs.launchers.script import Command, Launch, Script
from envkit.jobs.launchers.submitting import submission_of
from envkit.jobs.launchers.tracing import ACTIVATION_SCRIPT
from envkit.jobs.programs.reading import find_program
from envkit.jobs.project import Project, known_ending
from envkit.jobs.shell.words import Word

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonc", ".jsonnet", ".toml", ".gin", ".py", ".cfg", ".ini", ".conf")
_NAMES_A_CONFIG = re.compile(r"-*(\w*[-_])*(config|cfg|conf|deepspeed|yaml|opt|base|c|recipe|hparams|params)([-_]\w+)*")
_NAMES_AN_OUTPUT = re.compile(r"(?i)out|save|dump|write|result|log|export|dest|cache|^-o$")
# Such a file is kept out of the repository, so only the copy from which the job is submitted has it.
_PRIVATE_SETTINGS = re.compile(r"^\.|secret|credential|\.local\b|\.env$")
_MAKES_AN_ENVIRONMENT = re.compile(r"venv|virtualenv|uv sync|create")
_ONLY_READS = ("cd", "source", ".", "echo", "cat", "ls", "chmod", "srun", "sbatch", "bash", "sh")


class Kind(Enum):
    """Each value is how a message names it."""

    PROGRAM = "program"
    MODULE = "module"
    JOB_SCRIPT = "job script"
    ACTIVATION_SCRIPT = "activation script"
    SOURCED_FILE = "sourced file"
    CONFIG = "config"
    IMAGE = "image"
    FOLDER = "folder"
    OUTPUT_FOLDER = "output folder"
    # Any other path among the arguments. It may be an input, or something that the program creates.
    ARGUMENT = "path"


@dataclass(frozen=True, kw_only=True)
class Need:
    kind: Kind
    path: str
    line: int
    command: Command
    # The project, with those submit folders that fit the command's program.
    project: Project
    # The command fails if the path is missing. A program may instead look a config up in a way of its own.
    is_strict: bool = True

    @property
    def folder(self) -> str:
        return self.command.variables.folder


def needed_files(script: Script) -> Iterator[Need]:
    """Yield what the script needs, and neither makes nor tests for beforehand."""
    needs = [need for command in script.commands for need in _of_command(script, command)]
    needs += [need for launch in script.launches for need in _of_launch(script, launch)]
    tests_files = any(re.search(r"-[defrsx] ", text) for _, text in script.nodes("test_command"))
    for need in {(need.kind, need.path, need.folder): need for need in reversed(needs)}.values():
        is_guarded = tests_files and need.command.in_shell.situation.uncertain
        if known_ending(need.path) and "://" not in need.path and not is_guarded and not _may_be_made(script, need):
            yield need


def _of_command(script: Script, command: Command) -> Iterator[Need]:
    def need(kind: Kind, path: str) -> Need:
        return Need(kind=kind, path=path, line=command.line, command=command, project=script.project)

    name, texts = command.name, command.texts
    # The shell looks a bare name up on PATH, as in `source activate`. A missing start-up file does no harm.
    if name in ("source", ".") and texts and re.search(r"[./]", texts[0]) and not texts[0].endswith(("rc", "profile")):
        kind = Kind.ACTIVATION_SCRIPT if ACTIVATION_SCRIPT.search(texts[0]) else Kind.SOURCED_FILE
        yield replace(need(kind, texts[0]), is_strict=not _PRIVATE_SETTINGS.search(os.path.basename(texts[0])))
    elif name == "cd" and texts and texts[0] != "-":
        yield need(Kind.FOLDER, texts[-1])
    elif ("/" in name or name.endswith(".sh")) and not name.endswith(".py") and not re.search(r"[=\s]", name):
        yield need(Kind.PROGRAM, name)
    elif name in ("apptainer", "singularity") and {"exec", "run"} & set(texts):
        yield from [need(Kind.IMAGE, text) for text in texts if text.endswith((".sif", ".simg"))][:1]
    elif "install" in texts and "-r" in texts[:-1]:
        yield need(Kind.CONFIG, texts[texts.index("-r") + 1])
    elif texts[:2] in (["env", "create"], ["env", "update"]) and "-f" in texts[:-1]:
        yield need(Kind.CONFIG, texts[texts.index("-f") + 1])
    elif name == "sbatch" and (job := submission_of(command).job):
        yield need(Kind.JOB_SCRIPT, job.text)
    if command.words[0] is command.in_shell.words[0]:
        yield from (need(Kind.OUTPUT_FOLDER, os.path.dirname(path.text)) for path in command.in_shell.outputs)


def _of_launch(script: Script, launch: Launch) -> Iterator[Need]:
    if not (target := launch.target):
        return
    folder, as_path = launch.variables.folder, target.text.replace(".", "/") + ".py"
    project = script.project.submitted_where(as_path if launch.runs_module else target.text, folder)

    def need(kind: Kind, path: Word, *, is_strict: bool = True) -> Need:
        line = path.line or launch.line
        return Need(kind=kind, path=path.text, line=line, command=launch.command, project=project, is_strict=is_strict)

    is_found = find_program(script.project, launch) is not None
    if launch.runs_module:
        package = target.text.partition(".")[0]
        if not is_found and re.fullmatch(r"[\w.]+\.(?!py$)\w+", target.text) and project.find(package, folder):
            yield need(Kind.MODULE, Word.at(as_path, target.line), is_strict=False)
    elif not launch.options.get("no_python") and (target.text.endswith(".py") or not launch.options.incomplete):
        yield need(Kind.PROGRAM, target)
    for name in ("config_file", "deepspeed_config_file") if launch.launcher else ():
        if option := launch.options.get(name):
            yield need(Kind.CONFIG, option.value)
    for name, value in _values(launch.options.rest[1:]) if is_found else ():
        if _NAMES_AN_OUTPUT.search(name):
            continue
        is_config = _NAMES_A_CONFIG.fullmatch(name) if name else not value.text.endswith(".json")
        if is_config and value.text.endswith(CONFIG_SUFFIXES):
            yield need(Kind.CONFIG, value, is_strict=name in ("--deepspeed", "--deepspeed_config"))
        elif "/" in value.text or re.search(r"\.[a-z]{2,7}$", value.text):
            yield need(Kind.ARGUMENT, value, is_strict=False)


def _values(arguments: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """Yield each value among the arguments, with the name of its option or key. A positional one has no name."""
    option = ""
    for word in arguments:
        name, equals, _ = word.text.partition("=")
        option = name if name.startswith("-") else option
        if re.search(r"[\s,]", word.text):
            continue
        if equals:
            yield name, word[len(name) + 1 :]
        elif not name.startswith("-"):
            yield option, word


def _may_be_made(script: Script, need: Need) -> bool:
    ending = known_ending(need.path)
    for earlier in script.commands:
        if earlier.in_shell is need.command.in_shell:
            break
        is_reader = earlier.name in _ONLY_READS or (earlier.name == need.command.name and need.kind is Kind.PROGRAM)
        named = (*earlier.in_shell.outputs, *(() if is_reader else earlier.words[1:]))
        if any(ending[-1] in re.split(r"[/=]", word.text) for word in named):
            return True
        if "bin" in ending and _MAKES_AN_ENVIRONMENT.search(" ".join([earlier.name, *earlier.texts[:3]])):
            return True
        if need.kind is Kind.OUTPUT_FOLDER and earlier.name == "mkdir" and not all(word.is_known for word in named):
            return True
    return False
