"""Reading a lock or a package listing, in whichever format it is."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from envkit.errors import InputError
from envkit.files import display_name, read_text
from envkit.locks.formats.conda_lock import CondaLock
from envkit.locks.formats.conda_spec_list import CondaSpecList
from envkit.locks.formats.environment_yml import EnvironmentYml
from envkit.locks.formats.explicit import ExplicitList
from envkit.locks.formats.pixi_lock import PixiLock
from envkit.locks.formats.poetry_lock import PoetryLock
from envkit.locks.formats.pylock import PylockToml
from envkit.locks.formats.requirements import Requirements
from envkit.locks.formats.snapshot_json import SnapshotJson, embedded_snapshot
from envkit.locks.formats.uv_lock import UvLock
from envkit.locks.lock_file import LockFile, Syntax
from envkit.locks.lock_format import LockFormat
from envkit.locks.model import Choice, Lock, cannot_vouch
from envkit.locks.other_files import describe_other_file
from envkit.locks.pack_file import is_pack, read_pack
from envkit.locks.pasted.bug_report import BugReport
from envkit.locks.pasted.cleaning import Listing, extract_listing
from envkit.locks.pasted.conda_export import CondaExport
from envkit.locks.pasted.conda_table import CondaTable
from envkit.locks.pasted.json_list import JsonList
from envkit.locks.pasted.pip_table import PipTable
from envkit.locks.platforms import other_system_warnings
from envkit.locks.stacks import FROZEN_HEADER, RECORDED_HEADER
from envkit.packages.platforms import Platform
from envkit.wording import first_few

# The first format that recognises a file reads it, so a specific format must come before a more general one.
FORMATS: tuple[LockFormat, ...] = (
    SnapshotJson(),
    JsonList(),
    PylockToml(),
    PoetryLock(),
    UvLock(),
    ExplicitList(),
    PixiLock(),
    CondaLock(),
    EnvironmentYml(),
    BugReport(),
    CondaTable(),
    CondaExport(),
    CondaSpecList(),
    PipTable(),
    # This format accepts any plain lines, so it must stay last.
    Requirements(),
)
MAX_LINES = 500_000
_TOLERATED_UNREADABLE_LINES = 10
_NO_CHOICE = Choice()

logger = logging.getLogger(__name__)


def read_lock(
    path: Path, subdir: str | None = None, *, python: str = "", choice: Choice = _NO_CHOICE, is_spec: bool = False
) -> Lock:
    """Read the file for the conda platform `subdir`, which is this machine's by default. "-" is standard input."""
    if is_pack(path):
        return read_pack(path).as_lock()
    name, text = display_name(path), read_text(path)
    if text.count("\n") > MAX_LINES:
        raise InputError(name, f"has more than the limit of {MAX_LINES:,} lines")
    text = embedded_snapshot(text, name) or text
    platform = Platform.parse(subdir) if subdir else Platform.host()
    source = LockFile(
        name=name, text=text, folder=path.parent, platform=platform, python=python, choice=choice, is_spec=is_spec
    )
    # A TOML file's strings may hold anything, such as a code fence or a command. So a valid one is not cleaned.
    listing = Listing(text, []) if _is_valid_toml(source) else extract_listing(text)
    if listing.text != text:
        source = replace(source, text=listing.text)
    lock_format, lock = _read(source, text)
    logger.info("Read %s as %s, with %d pins", name, lock_format.name, len(lock.pins))
    caveats = [*lock.caveats, *other_system_warnings(source, lock.pins)]
    if listing.prose_lines and not lock_format.expects_prose:
        numbers = first_few([str(number) for number in listing.prose_lines])
        caveats.append(cannot_vouch(name, f"These lines look like a title or prose, and were skipped: {numbers}."))
    header = text[:200]
    return replace(
        lock,
        sources=lock.sources or (f"{name} ({lock_format.name})",),
        caveats=tuple(caveats),
        is_frozen=FROZEN_HEADER in header or RECORDED_HEADER in header or lock.snapshot is not None,
        choice_options=lock_format.choice_options,
    )


def _is_valid_toml(source: LockFile) -> bool:
    with suppress(InputError):
        return bool(source.toml_table)
    return False


def _read(source: LockFile, original_text: str) -> tuple[LockFormat, Lock]:
    """Read the file in its format. If that goes badly because it is some other kind of file, say which kind."""
    lock_format = None
    try:
        lock_format = _format_of(source)
        lock = lock_format.read(source)
        _refuse_mostly_unreadable(lock, source.name)
    except InputError:
        # A bug report may quote a program or a log.
        if not (lock_format and lock_format.expects_prose):
            _refuse_other_file(source.name, original_text)
        raise
    if not lock_format.expects_prose and len(lock.unreadable_lines) >= len(lock.pins):
        _refuse_other_file(source.name, original_text)
    return lock_format, lock


def _refuse_other_file(name: str, text: str) -> None:
    if cause := describe_other_file(text):
        raise InputError(name, cause) from None


def all_formats() -> Iterator[LockFormat]:
    """Yield every format, in the order in which they are tried."""
    yield from FORMATS
    # Start-up is most of the time of a quick diff, so these readers and configparser load only when they are needed.
    yield from importlib.import_module("envkit.locks.project_formats").PROJECT_FORMATS


def _format_of(source: LockFile) -> LockFormat:
    for lock_format in all_formats():
        if lock_format.recognises(source):
            return lock_format
    if source.syntax is Syntax.TOML:
        raise InputError(source.name, "is TOML, but is not a complete pylock.toml, uv.lock, poetry.lock or Pipfile")
    if source.syntax is Syntax.INI:
        raise InputError(source.name, "is a file of settings, and has no section that lists a project's packages")
    keys = "'dependencies', 'package' or 'environments'"
    raise InputError(source.name, f"is {source.syntax.name}, but is not a lock: it has no {keys} key at its top level")


def _refuse_mostly_unreadable(lock: Lock, name: str) -> None:
    """Raise an error if so little was understood that the file is probably not a lock at all."""
    unreadable = lock.unreadable_lines
    if unreadable and (not lock.pins or len(unreadable) > max(len(lock.pins), _TOLERATED_UNREADABLE_LINES)):
        cause = f"is not a lock or listing that envkit knows. This line cannot be read: {unreadable[0].cause}"
        raise InputError(name, cause, unreadable[0].line)
