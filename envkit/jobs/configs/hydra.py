"""Composing a Hydra config from its defaults lists, as Hydra 1.1 and later do."""

import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envkit.errors import InputError
from envkit.jobs.sources import read_source
from envkit.yamlfile import load_yaml

# Hydra stops reading the header at the first other line, even if that is a comment.
_PACKAGE_HEADER = re.compile(r"(?:\s*# *@.*\n)*?\s*# *@package +(\S+)")
_MAX_CONFIGS = 200
_MAX_PASSES = 3


class _NotCertain(Exception):
    """A config is not in the folder, or is chosen only when the job runs."""


def compose(folder: Path, name: str, choices: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the config, or None if that is not certain. `choices` has the command line's option for each group."""
    overrides: dict[str, object] = {}
    # An entry `override GROUP: OPTION` changes an entry that may have been read already, so start again after one.
    for _ in range(_MAX_PASSES):
        composer = _Composer(folder, {**overrides, **choices})
        try:
            composer.add(name, package="")
            for group, option in choices.items():
                if group.startswith("+"):
                    composer.add_entry(group[1:], option, group="", package="")
        except (_NotCertain, InputError, RecursionError):
            return None
        if composer.overrides == overrides:
            return composer.config if composer.is_complete else None
        overrides = composer.overrides
    return None


class _Composer:
    def __init__(self, folder: Path, choices: Mapping[str, object]) -> None:
        self.config: dict[str, Any] = {}
        self.overrides: dict[str, object] = {}
        # False if an entry's option is not a config in the folder.
        self.is_complete = True
        self._folder, self._choices, self._count = folder, choices, 0

    def add(self, name: str, package: str, *, has_own_package: bool = False) -> None:
        """Merge a config and its defaults. A package that its entry names wins over the one in its header."""
        path = self._folder / (name if name.endswith(".yaml") else f"{name}.yaml")
        self._count += 1
        if self._count > _MAX_CONFIGS or not os.path.isfile(path):
            raise _NotCertain
        text = read_source(path).text
        data = load_yaml(text, path) or {}
        if not isinstance(data, dict) or not isinstance(defaults := data.pop("defaults", []), list):
            raise _NotCertain
        if (header := _PACKAGE_HEADER.match(text)) and not has_own_package and header[1] != "_group_":
            package = _joined("", header[1])
        for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if entry == "_self_":
                _merge(self.config, _nested(package, data))
            elif isinstance(entry, dict) and len(entry) == 1:
                [(key, option)] = entry.items()
                self.add_entry(key, option, group=posixpath.dirname(name), package=package)
            elif isinstance(entry, str):
                config, at, target = entry.partition("@")
                folder = posixpath.dirname(config)
                full = posixpath.join("/", posixpath.dirname(name), config).lstrip("/")
                inner_package = _joined(package, target if at else folder.strip("/").replace("/", "."))
                self.add(full, inner_package, has_own_package=bool(at))
            else:
                raise _NotCertain

    def add_entry(self, key: str, option: object, *, group: str, package: str) -> None:
        """Merge an entry `GROUP@PACKAGE: OPTION` of a config that is in `group`, and lies at `package`."""
        *keywords, key = key.split() or [""]
        inner, at, target = key.partition("@")
        full = posixpath.normpath(posixpath.join("/", group, inner)).lstrip("/")
        if full.startswith("hydra"):
            return
        inner_package = _joined(package, target if at else inner.strip("/").replace("/", "."))
        choice = f"{full}@{inner_package}" if at else full
        if "override" in keywords:
            self.overrides[choice] = option
            return
        option = self._choices.get(choice, option)
        name = posixpath.join(full, str(option).removesuffix(".yaml"))
        if os.path.isfile(self._folder / f"{name}.yaml"):
            self.add(name, inner_package, has_own_package=bool(at))
        elif option not in ("", "null") and not ("optional" in keywords and re.fullmatch(r"[\w./-]+", name)):
            self.is_complete = False


def _joined(package: str, relative: str) -> str:
    parts = [*package.split("."), *relative.split(".")]
    if {"_group_", "_name_"} & set(parts):
        raise _NotCertain
    return ".".join(part for part in ".".join(parts).rpartition("_global_")[2].split(".") if part not in ("", "_here_"))


def _nested(package: str, data: dict[str, Any]) -> dict[str, Any]:
    for part in reversed(package.split(".")) if package else ():
        data = {part: data}
    return data


def _merge(config: dict[str, Any], other: Mapping[str, Any]) -> None:
    for key, value in other.items():
        if isinstance(value, dict):
            if not isinstance(config.get(key), dict):
                config[key] = {}
            _merge(config[key], value)
        else:
            config[key] = value
