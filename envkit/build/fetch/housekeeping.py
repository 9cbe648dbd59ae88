"""Showing and pruning the cache. Only what envkit itself puts there is ever deleted."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from envkit.build.fetch.cache import BUILD_TOOLS, PACKAGES, PAYLOAD_PREFIX, SCRATCH, SOLVERS
from envkit.build.fetch.channels import REPODATA
from envkit.build.fetch.fetcher import OLD_ARCHIVES
from envkit.files import disk_usage, list_folder

_OLD_SOLVER = "micromamba"
_DAY = 24 * 3600
_KINDS = {"conda": "conda packages", "pip": "PyPI packages", "built": "built wheels"}
UNPACKED, _LEFTOVERS, _OTHER = "unpacked and compiled", "unfinished work", "repodata and tools"
CATEGORIES = (*_KINDS.values(), UNPACKED, _OTHER, _LEFTOVERS)


@dataclass(frozen=True)
class Item:
    path: Path
    category: str
    size: int
    last_used: float


def survey(cache: Path) -> list[Item]:
    return list(_items(cache))


def _items(cache: Path) -> Iterator[Item]:
    for group in _children(cache / PACKAGES):
        kind = _KINDS.get(group.name.partition("-")[0])
        for entry in _children(group) if kind else ():
            for path in _children(entry):
                category = UNPACKED if path.name.startswith(PAYLOAD_PREFIX) else kind
                if path.name.endswith(".partial"):
                    yield from _item(path, _LEFTOVERS, path)
                elif category:
                    yield from _item(path, category, entry)
    for path in _children(cache / SCRATCH):
        if path.name.startswith("envkit-"):
            yield from _item(path, _LEFTOVERS, path)
    # ENVKIT_CACHE_DIR may already hold a folder named `archives` that belongs to the user. So only entries that are
    # named as envkit names them, with 16 hex digits, count as part of the cache.
    for path in _children(cache / OLD_ARCHIVES):
        if len(path.name) == 16 and set(path.name) <= set("0123456789abcdef"):
            yield from _item(path, _KINDS["conda"], path)
    for name in (REPODATA, BUILD_TOOLS, SOLVERS, _OLD_SOLVER) if os.path.isdir(cache / PACKAGES) else ():
        yield from _item(cache / name, _OTHER, cache / name)


def _children(folder: Path) -> list[Path]:
    return [] if folder.is_symlink() else [folder / name for name in list_folder(folder)]


def _item(path: Path, category: str, dated_by: Path) -> Iterator[Item]:
    # A running sync may remove this path at any moment.
    with contextlib.suppress(FileNotFoundError):
        size = disk_usage(path)[1] if path.is_dir() else path.lstat().st_size
        yield Item(path, category, size, dated_by.lstat().st_mtime)


def to_prune(items: list[Item], *, days: float, unpacked: bool) -> list[Item]:
    """Choose what was not used for so many days, and, if asked, all that can be made again without the network."""
    now = time.time()

    def is_due(item: Item) -> bool:
        # Newer leftovers may belong to a sync that is still running.
        limit = min(days, 1) if item.category == _LEFTOVERS else days
        return now - item.last_used >= limit * _DAY or not limit or (unpacked and item.category == UNPACKED)

    return [item for item in items if is_due(item)]


def delete(items: list[Item], cache: Path) -> None:
    for item in items:
        if item.path.is_dir() and not item.path.is_symlink():
            shutil.rmtree(item.path)
        else:
            item.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if item.path.parents[2:3] == (cache / PACKAGES,):
                # The folder's time says when the package was last used, and deleting a file has just changed it.
                os.utime(item.path.parent, (item.last_used, item.last_used))
                item.path.parent.rmdir()
                item.path.parents[1].rmdir()
