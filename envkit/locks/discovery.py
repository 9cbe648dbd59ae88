"""Choosing the files that make up the lock, from the command line, the current folder or the environment."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from envkit.errors import EnvkitError, InputError
from envkit.files import display_name
from envkit.locks import stacks
from envkit.locks.formats.dependency_groups import MAIN
from envkit.locks.model import Choice, ChoiceOption, Lock, merge
from envkit.locks.reading import read_lock
from envkit.packages.platforms import Platform
from envkit.rules import Family, Finding, Fix, Rule

LOCK_NOT_THE_RECORDED = Rule(
    id="lock-not-the-recorded",
    family=Family.LOCKS,
    severity="note",
    meaning=(
        "You named no lock, so envkit used the lock files in the current folder. "
        "The environment also holds the lock that `sync` last installed, and that one was not used."
    ),
    harm="The folder's files may belong to another project. Then the differences mislead, and `sync` would apply them.",
    remedy="Name the lock that you mean, or run envkit from another folder.",
)

_PURPOSE_OF_OPTION: dict[ChoiceOption, str] = {
    "environment": "It selects an environment of a pixi.lock. To name the environment to use, give --prefix or --name",
    "platform": "It selects among a pixi.lock's entries for this platform. envkit always uses this machine's platform",
    "group": "It selects a dependency group of a project or its lock, or a category of a conda-lock file",
    "extra": "It selects an extra of a project or its lock",
}

logger = logging.getLogger(__name__)


def strongest_set(folder: Path) -> list[Path]:
    """Return the folder's most exact lock file for conda packages, and its most exact files for PyPI packages."""

    def first(*names: str) -> list[Path]:
        return [folder / name for name in names if os.path.isfile(folder / name)][:1]

    requirements = first(stacks.REQUIREMENTS) + first(stacks.SOURCE_REQUIREMENTS)
    if conda_lock := first(stacks.CONDA_LOCK):
        return conda_lock + requirements
    if pixi_lock := first("pixi.lock"):
        return pixi_lock
    conda = first(f"conda-{Platform.host()}.lock", stacks.ENVIRONMENT, "environment.yaml")
    return conda + (first("pylock.toml", "uv.lock", "poetry.lock") or requirements)


def _project_files(folder: Path) -> list[Path]:
    """Return the file to use in a folder that the user named. Unless named, it must not displace the recorded lock."""
    names = ("Pipfile.lock", "Pipfile", "pyproject.toml", "setup.cfg")
    return [folder / name for name in names if os.path.isfile(folder / name)][:1]


def lock_files(given: Sequence[str | Path], stack: str | None) -> list[Path]:
    """Return the stack's files and the given ones. With neither, use $ENVKIT_LOCK, or else the current folder."""
    paths = strongest_set(stacks.lock_folder(stack)) if stack else []
    # The container images set ENVKIT_LOCK, so that their own lock is used whatever the current folder holds.
    if not given and not stack and (from_variable := os.environ.get("ENVKIT_LOCK")):
        given = [from_variable]
    for path in map(Path, given):
        inside = (strongest_set(path) or _project_files(path)) if os.path.isdir(path) else [path]
        if not inside:
            raise InputError(path, "is a folder with no lock in it")
        paths += inside
    return paths or strongest_set(Path())


def passes_over_recorded(given: Sequence[str | Path], stack: str | None, recorded_in: Path) -> bool:
    """Tell whether the current folder's files are used by default, although `sync` recorded a lock in `recorded_in`."""
    is_named = given or stack or os.environ.get("ENVKIT_LOCK")
    return bool(not is_named and strongest_set(Path()) and strongest_set(recorded_in))


def recorded_lock_note(recorded_in: Path) -> Finding:
    """Return the note that the current folder's files were used, with the command that uses the recorded lock."""
    return LOCK_NOT_THE_RECORDED.finding(
        subject="the lock",
        message="The environment was compared with the current folder's files, not with the lock that sync installed.",
        fix=Fix.run("envkit", "diff", recorded_in, "--prefix", recorded_in.parents[1]),
    )


def choose_lock(
    given: Sequence[str | Path], stack: str | None, recorded_in: Path, *, python: str = "", choice: Choice | None = None
) -> Lock:
    """Read and merge the files that `lock_files` finds. If it finds none, read the lock that `sync` recorded."""
    paths = lock_files(given, stack) or strongest_set(recorded_in)
    if not paths:
        raise EnvkitError(
            "nothing to compare with: this folder has no lock, and sync recorded none in the environment. "
            "Name a lock file, or give --stack"
        )
    names = ", ".join(map(display_name, paths))
    logger.info("Using %s as the lock", names)
    lock = merge([read_lock(path, python=python, choice=choice or Choice()) for path in paths])
    _refuse_unused_options(lock, choice or Choice())
    if lock.installable and not lock.snapshot and all(pin.optional for pin in lock.pins):
        raise InputError(names, "lists no packages, so there is nothing to compare")
    return lock


def _refuse_unused_options(lock: Lock, choice: Choice) -> None:
    """Raise an error for an option that would be ignored, because the user would take the result for its answer."""
    for option, value in choice.given.items():
        if option not in lock.choice_options and (option, value) != ("group", MAIN):
            raise InputError(", ".join(lock.sources), f"has no use for --{option}. {_PURPOSE_OF_OPTION[option]}")
