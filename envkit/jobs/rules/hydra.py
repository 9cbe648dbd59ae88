"""Checking the arguments of a Hydra program against its folder of configs."""

import ast
import difflib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from envkit.files import list_folder, read_head
from envkit.jobs.programs.modules import dotted_name, full_name
from envkit.jobs.programs.reading import Program
from envkit.jobs.project import as_shown, walk
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import find_argument
from envkit.jobs.shell.words import Word
from envkit.rules import Finding, Fix
from envkit.rules.shared import BAD_ARGUMENTS

_OWN_OPTIONS = """--help --hydra-help --version --cfg --resolve --package --run --multirun --shell-completion
    --config-path --config-name --config-dir --experimental-rerun --info""".split()
_SUFFIXES = (".yaml", ".yml")
_MAX_CONFIGS = 3000


def config_folder(program: Program) -> Path | None:
    """Return the folder that the program's one `hydra.main` names, if it is a plain path that exists."""
    calls = {
        place.node
        for place in program.code
        if isinstance(place.node, ast.Call) and full_name(dotted_name(place.node.func), place.module) == "hydra.main"
        if place.module is program.module
    }
    paths = [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "config_path"]
    if len(calls) != 1 or not paths or not isinstance(paths[0], ast.Constant) or not isinstance(paths[0].value, str):
        return None
    folder = Path(os.path.normpath(program.module.path.parent / paths[0].value))
    return folder if os.path.isdir(folder) else None


def check_overrides(context: LaunchContext, program: Program, folder: Path) -> Iterator[Finding]:
    """Report what no config in the folder has. Configs may also come from code or plugins, so these are warnings."""
    arguments = context.arguments
    if find_argument(arguments, "config_path", "config_dir") or {"-cp", "-cd"} & {word.text for word in arguments}:
        return
    files = [path for path in itertools.islice(walk(folder), _MAX_CONFIGS) if path.suffix in _SUFFIXES]
    text = "".join(read_head(path, 2**18).decode(errors="replace") for path in files)
    keys = {
        *re.findall(r"([\w-]+)[\"']? *:", text),
        *(part for path in files for part in path.relative_to(folder).parts),
    }
    if re.search(r"ConfigStore|@dataclass", program.text):
        keys.update(re.findall(r"\w+", program.text))
    for word in arguments:
        if fault := _fault_of(word, folder, keys, program):
            yield _finding(context, word, *fault)
    name = find_argument(arguments, "config_name")
    if name and name.value.is_known and (fault := _missing_config(folder, name.value.text, program)):
        yield _finding(context, name.value, *fault)


def _fault_of(word: Word, folder: Path, keys: set[str], program: Program) -> tuple[str, list[str]] | None:
    """Return what is wrong with an argument, and the nearest right spelling."""
    key, equals, value = word.text.partition("=")
    if re.fullmatch(r"--[\w-]+", key) and not any(option.startswith(key) for option in _OWN_OPTIONS):
        if "sys.argv" in program.text:
            return None
        return f"Hydra has no option {key}", difflib.get_close_matches(key, _OWN_OPTIONS, 1) or [f"{key[2:]}=VALUE"]
    if not equals or not re.fullmatch(r"\+*[\w./-]+", key) or key.lstrip("+").startswith(("hydra", "-")):
        return None
    if os.path.isdir(group := folder / key.lstrip("+")):
        return _missing_config(group, value, program) if re.fullmatch(r"[\w./-]+", value) and value != "null" else None
    unknown = [part for part in re.split(r"[./]", key) if part not in keys and not part.isdigit()]
    if unknown and not key.startswith("+"):
        return f"No config in {as_shown(folder)} has the key {unknown[0]}", difflib.get_close_matches(
            unknown[0], keys, 1
        ) or [f"+{key}"]
    return None


def _missing_config(group: Path, name: str, program: Program) -> tuple[str, list[str]] | None:
    if any(os.path.exists(group / f"{name}{suffix}") for suffix in ("", *_SUFFIXES)) or re.search(
        rf"""["']{re.escape(name)}["']""", program.text
    ):
        return None
    there = [Path(entry).stem for entry in list_folder(group)]
    return f"There is no config {name} in {as_shown(group)}", difflib.get_close_matches(name, there, 1)


def _finding(context: LaunchContext, word: Word, message: str, spellings: list[str]) -> Finding:
    fix = Fix.say(f"write {spellings[0]}" if spellings else "correct the name")
    subject = word.text.partition("=")[0]
    return context.script.finding(
        BAD_ARGUMENTS, word.line or context.launch.line, subject, f"{message}.", fix, "warning"
    )
