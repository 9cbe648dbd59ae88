"""Checking the arguments of a Hydra program against its folder of configs."""

import ast
import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from envkit.files import list_folder, read_head
from envkit.jobs.configs.hydra import compose
from envkit.jobs.programs.modules import dotted_name, full_name
from envkit.jobs.programs.reading import Program
from envkit.jobs.project import as_shown, walk
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import find_argument
from envkit.jobs.shell.words import PLACEHOLDER, UNKNOWN, Word
from envkit.rules import Finding, Fix
from envkit.rules.shared import BAD_ARGUMENTS

_OWN_OPTIONS = """--help --hydra-help --version --cfg --resolve --package --run --multirun --shell-completion
    --config-path --config-name --config-dir --experimental-rerun --info""".split()
_LONG_OPTIONS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}
_SUFFIXES = (".yaml", ".yml")
_MAX_CONFIGS = 3000


def hydra_settings(program: Program) -> dict[str, object] | None:
    """Return the keywords of the program's one `hydra.main`. The value is None for one that is not a literal."""
    calls = {
        place.node
        for place in program.code
        if isinstance(place.node, ast.Call) and full_name(dotted_name(place.node.func), place.module) == "hydra.main"
        if place.module is program.module
    }
    if len(calls) != 1:
        return None
    return {keyword.arg or "": getattr(keyword.value, "value", None) for keyword in calls.pop().keywords}


def check_overrides(context: LaunchContext, program: Program, settings: dict[str, object]) -> Iterator[Finding]:
    """Report what the configs do not have. Configs may also come from code or plugins, so these are warnings."""
    arguments = list(map(_with_long_option, context.arguments))
    if find_argument(arguments, "config_dir"):
        return
    chosen = find_argument(arguments, "config_path")
    if not (folder := _config_folder(context, program, chosen.value.text if chosen else settings.get("config_path"))):
        if chosen and re.match(r"[\w.]", chosen.value.text) and chosen.value.is_known and ":" not in chosen.value.text:
            message = f"Hydra looks for {chosen.value.text} beside {program.module.path.name}, where it is not"
            yield _finding(context, chosen.value, message, ["the path in full"])
        return
    files = [path for path in itertools.islice(walk(folder), _MAX_CONFIGS) if path.suffix in _SUFFIXES]
    text = "\n".join(read_head(path, 2**18).decode(errors="replace") for path in files)
    keys = {
        *re.findall(r"([\w-]+)[\"']? *:", text),
        *(part for path in files for part in path.relative_to(folder).with_suffix("").parts),
    }
    if re.search(r"ConfigStore|@dataclass", program.text):
        keys.update(re.findall(r"\w+", program.text))
    name = find_argument(arguments, "config_name")
    config = _composed(arguments, folder, name.value.text if name else settings.get("config_name"))
    is_recent = "version_base" in settings
    for word in arguments:
        is_setting = config is not None and not word.text.startswith("-") and not _is_group(folder, word)
        fault = _fault_in(config, word, is_recent=is_recent) if config and is_setting else None
        if not (fault or (is_setting and is_recent)):
            fault = _fault_of(word, folder, keys, program)
        if fault:
            yield _finding(context, word, *fault)
    if name and name.value.is_known and (fault := _missing_config(folder, name.value.text, program)):
        yield _finding(context, name.value, *fault)


def _with_long_option(word: Word) -> Word:
    short = word.text.partition("=")[0]
    return Word.join([Word.at(_LONG_OPTIONS[short], word.line), word[len(short) :]]) if short in _LONG_OPTIONS else word


def _config_folder(context: LaunchContext, program: Program, path: object) -> Path | None:
    if not isinstance(path, str):
        return None
    if path.startswith("/") or PLACEHOLDER.search(path):
        found = context.script.project.find(path, context.launch.variables.folder)
        return found.path if found and found.is_exact else None
    folder = Path(os.path.normpath(program.module.path.parent / path))
    return folder if os.path.isdir(folder) else None


def _is_group(folder: Path, word: Word) -> bool:
    key = word.text.partition("=")[0].lstrip("+~").partition("@")[0]
    return "=" in word.text and bool(key) and os.path.isdir(folder / key)


def _composed(arguments: list[Word], folder: Path, name: object) -> dict[str, Any] | None:
    groups = (word.text.partition("=") for word in arguments if _is_group(folder, word))
    # A word of unknown value may choose other configs. At the end, it is nearly always "$@".
    is_open = any(word.text == UNKNOWN or word.text.startswith("~") for word in arguments[:-1])
    if not isinstance(name, str) or is_open:
        return None
    return compose(folder, name, {group: option for group, _, option in groups})


def _fault_in(config: dict[str, Any], word: Word, *, is_recent: bool) -> tuple[str, list[str]] | None:
    """Apply an override to the composed config, and return why Hydra refuses it."""
    found = re.fullmatch(r"(\+*)([\w.-]+)=(.*)", word.text, re.DOTALL)
    if not found or found[2].startswith(("hydra", "-")):
        return None
    plus, key, value = found.groups()
    parts, node = key.split("."), config
    for depth, part in enumerate(parts):
        if part not in node and plus:
            node[part] = UNKNOWN
        elif part not in node:
            close = [".".join([*parts[:depth], other, *parts[depth + 1 :]]) for other in _close(part, node)]
            # Hydra 1.0 puts the keys of every group at the top level.
            return (f"The config has no key {key}", close or [f"+{key}"]) if depth or is_recent else None
        elif depth == len(parts) - 1:
            is_set = isinstance(node[part], str) and not re.fullmatch(rf"|null|~|\?+|.*(\$\{{|{UNKNOWN}).*", node[part])
            node[part] = UNKNOWN
            if plus == "+" and is_set and not re.match(r"[\[{]", value):
                return f"The config has {key} already, so Hydra refuses to add it", [f"{key} without the +"]
        if not isinstance(node := node[part], dict):
            break
    return None


def _close(name: str, names: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, list(names), 1, 0.75)


def _fault_of(word: Word, folder: Path, keys: set[str], program: Program) -> tuple[str, list[str]] | None:
    """Return what is wrong with an argument, and the nearest right spelling."""
    key, equals, value = word.text.partition("=")
    is_abbreviation = any(option.startswith(key) for option in _OWN_OPTIONS) and key[2:] not in keys
    if re.fullmatch(r"--[\w.-]+", key) and key not in _OWN_OPTIONS and not is_abbreviation:
        if "sys.argv" in program.text:
            return None
        return f"Hydra has no option {key}", _close(key, _OWN_OPTIONS) or [f"{key[2:]}=VALUE"]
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
