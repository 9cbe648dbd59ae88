"""Deleting a package's files. Records are not trusted: nothing outside the prefix is touched."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from envkit.files import is_inside, list_folder


def remove_paths(prefix: Path, files: Iterable[str], records: Iterable[str]) -> None:
    """Files first and records last, so that an interrupted run still knows what is left."""
    root = os.path.realpath(prefix)
    by_folder: dict[str, list[str]] = {}
    for path in files:
        by_folder.setdefault(os.path.dirname(path), []).append(os.path.basename(path))
    records = list(records)
    folders = [
        f for f in by_folder if is_inside(os.path.realpath(f), root) and not any(is_inside(f, r) for r in records)
    ]
    for folder in folders:
        with contextlib.suppress(OSError):
            if not os.access(folder, os.W_OK | os.X_OK) or os.stat(folder).st_mode & 0o700 != 0o700:
                os.chmod(folder, os.stat(folder).st_mode | 0o700)
        sources = {name.removesuffix(".py") for name in by_folder[folder] if name.endswith(".py")}
        cached = [] if os.path.islink(f"{folder}/__pycache__") else list_folder(f"{folder}/__pycache__")
        bytecode = [f"__pycache__/{name}" for name in cached if name.partition(".")[0] in sources]
        for name in by_folder[folder] + bytecode:
            _remove_file(f"{folder}/{name}")
    for record in records:
        if is_inside(os.path.realpath(os.path.dirname(record)), root):
            if os.path.isdir(record) and not os.path.islink(record):
                shutil.rmtree(record)
            else:
                _remove_file(record)
    # An empty folder would still import, as a namespace package.
    for folder in sorted(folders, reverse=True):
        _remove_if_empty(f"{folder}/__pycache__")
        while folder != str(prefix) and is_inside(folder, prefix) and _remove_if_empty(folder):
            folder = os.path.dirname(folder)


def set_aside(prefix: Path, paths: Iterable[str], state_folder: Path) -> Path:
    """Move strays out of the way. They may be somebody's work."""
    destination = Path(tempfile.mkdtemp(dir=state_folder, prefix="set-aside-"))
    for path in paths:
        if os.path.lexists(path) and is_inside(os.path.realpath(os.path.dirname(path)), os.path.realpath(prefix)):
            os.renames(path, destination / os.path.relpath(path, prefix))
    return destination


def _remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        _remove_if_empty(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        pass


def _remove_if_empty(folder: str) -> bool:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
        return True
    return False
