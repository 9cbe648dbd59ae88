"""Installers follow links. A link that leads out of the prefix stops sync before it writes there."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from rattler import PathsJson
from rattler.exceptions import ExtractError, IoError

from envkit.errors import InputError
from envkit.files import is_inside, list_folder
from envkit.locks.model import Pin
from envkit.names import pypi_name


def confine_archives(prefix: Path, sites: Sequence[str], archives: Iterable[Path]) -> None:
    folders = set()
    for archive in archives:
        try:
            entries = PathsJson.from_package_archive(archive).paths
        except (ExtractError, IoError):
            continue  # Very old packages have no such list, and the installer names a damaged one.
        for folder in {os.path.dirname(entry.relative_path) for entry in entries}:
            is_noarch = f"{folder}/".startswith("site-packages/")
            folders.add(
                sites[0] + folder.removeprefix("site-packages") if is_noarch and sites else f"{prefix}/{folder}"
            )
    _refuse_outside(prefix, folders)


def confine_wheels(prefix: Path, sites: Sequence[str], pins: Iterable[Pin]) -> None:
    """A wheel's files are not known before pip has it, so this goes by its name."""
    names = {pin.key[1] for pin in pins}
    own = [f"{site}/{name}" for site in sites for name in list_folder(site) if pypi_name(name) in names]
    _refuse_outside(prefix, [f"{prefix}/bin", *sites, *own])


def _refuse_outside(prefix: Path, folders: Iterable[str]) -> None:
    root = os.path.realpath(prefix)
    for folder in sorted(folders):
        if not is_inside(destination := os.path.realpath(folder), root):
            raise InputError(folder, f"leads out of the environment, to {destination}, and sync writes nothing there")
