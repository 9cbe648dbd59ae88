"""The copies of packs on a node's own disk, from which `envkit run --pack` runs.

A copy is unpacked under another name, and gets its own by a rename. So a folder with that name is always whole.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from envkit.build.pack.index import Member, members_of, read_index
from envkit.build.pack.unpacking import refuse_lack_of_room, refuse_unfit_host, unpack
from envkit.errors import InputError
from envkit.files import disk_usage, list_folder, read_small
from envkit.locks.pack_file import Pack
from envkit.site_file import read_site
from envkit.wording import in_units

PLACE_VARIABLE = "ENVKIT_PACK_DIR"
# Where sites name a job's folder on the node's own disk: under Slurm, PBS and LSF, and then for any program.
_SCHEDULER_VARIABLES = ("SLURM_TMPDIR", "SLURM_SCRATCH", "LOCAL_SCRATCH", "PBS_JOBFS", "__LSF_JOB_TMPDIR__", "TMPDIR")
_NAME_LENGTH = 16
_COPY = re.compile(rf"([0-9a-f]{{{_NAME_LENGTH}}})(\.partial-\w+)?")
# A cleaner of temporary folders may delete files at any time. A copy that was last checked earlier is checked again.
_SECONDS_OF_TRUST = 3600
_LONGEST_WAIT = 3600
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "panfs", "wekafs", "dvs")


def copies_folder() -> Path:
    """Return this user's folder for copies on this node."""
    of_site = os.path.expandvars(read_site().scratch or "")
    # Outside a job, the site's folder may name a variable that is not set.
    named = (os.environ.get(PLACE_VARIABLE), "" if "$" in of_site else of_site)
    of_job = filter(os.path.isdir, (os.environ.get(name, "") for name in _SCHEDULER_VARIABLES))
    return Path(next(filter(None, (*named, *of_job)), "/tmp"), f"envkit-{os.getuid()}").absolute()


def local_copy(pack: Pack, progress: Callable[[str], None]) -> Path:
    """Return the prefix of the pack's copy on this node, which is unpacked if there is none.

    The copy is marked as in use for as long as this process lives, or any program that replaces it.
    """
    folder = copies_folder()
    prefix = folder / pack.digest[:_NAME_LENGTH]
    refuse_unfit_host(pack, prefix)
    _make_own(folder)
    in_use = _open_lock(prefix, "in-use")
    _lock(in_use, fcntl.LOCK_SH)
    os.set_inheritable(in_use, True)
    if not _is_trusted(prefix):
        with open(_open_lock(prefix, "unpacking")) as lock:
            is_alone = _lock(lock.fileno(), fcntl.LOCK_EX)
            if not _is_trusted(prefix):
                _provide(pack, prefix, progress, is_alone=is_alone)
    os.utime(in_use)
    return prefix


def _make_own(folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        cause = f"cannot be made: {error.strerror}. Set {PLACE_VARIABLE} to a folder of yours"
        raise InputError(folder, cause) from None
    status = folder.lstat()
    # Anyone can make a folder of this name in /tmp, and could then choose the code that the job runs.
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise InputError(folder, f"is not a folder that only you can change. Remove it, or set {PLACE_VARIABLE}")


def _open_lock(prefix: Path, purpose: str) -> int:
    return os.open(f"{prefix}.{purpose}", os.O_RDWR | os.O_CREAT, 0o600)


def _lock(descriptor: int, kind: int) -> bool:
    """Wait for a lock. Return False if the file system has none."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return False
        time.sleep(0.05)
    raise InputError(copies_folder(), "has been locked by another envkit for an hour. End that process")


def _boot() -> str:
    return read_small("/proc/sys/kernel/random/boot_id")


def _is_trusted(prefix: Path) -> bool:
    """Tell whether the copy was found whole a short while ago. A crash of the node may have lost unwritten data."""
    with contextlib.suppress(OSError):
        is_recent = abs(time.time() - os.stat(f"{prefix}.checked").st_mtime) < _SECONDS_OF_TRUST
        return is_recent and os.path.isdir(prefix) and read_small(f"{prefix}.checked") == _boot()
    return False


def _provide(pack: Pack, prefix: Path, progress: Callable[[str], None], *, is_alone: bool) -> None:
    frames = read_index(pack)
    members = members_of(frames)
    if not all(_is_there(member, prefix) for member in members):
        for name in list_folder(prefix.parent) if is_alone else ():
            if name.startswith(f"{prefix.name}.partial-"):
                shutil.rmtree(prefix.parent / name, ignore_errors=True)
        if prefix.exists() and not all(_is_there(member, prefix) for member in members):
            progress(f"{prefix} has lost files, so it is unpacked again")
            _remove(prefix)
        _refuse_unfit_folder(members, prefix.parent, progress)
        progress(f"unpacking {pack.path} to {prefix} on {os.uname().nodename} ({in_units(pack.summary.unpacked_size)})")
        partial = _partial_name(prefix)
        try:
            partial.mkdir()
            unpack(pack, frames, partial, prefix)
            # Without locks, another process may have got there first.
            if not prefix.exists():
                partial.rename(prefix)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    Path(f"{prefix}.checked").write_text(_boot())


def _is_there(member: Member, prefix: Path) -> bool:
    try:
        size = os.lstat(f"{prefix}/{member.path}").st_size
    except OSError:
        return False
    may_differ = member.is_text_with_prefix or member.is_record or member.path.endswith(".pyc")
    return member.kind != "file" or size == member.size or (may_differ and size > 0)


def _refuse_unfit_folder(members: list[Member], folder: Path, progress: Callable[[str], None]) -> None:
    advice = f"Set {PLACE_VARIABLE} to another folder on the node's own disk"
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise InputError(folder, f"is on a file system that is mounted with noexec, so nothing can run there. {advice}")
    refuse_lack_of_room(members, folder, f"{advice}, or delete old copies with envkit cache prune --unpacked")
    real = f"{os.path.realpath(folder)}/"
    mounts = [line.split() for line in read_small("/proc/mounts").splitlines()]
    above = [(len(place), kind) for _, place, kind, *_ in mounts if real.startswith(f"{place.rstrip('/')}/")]
    if above and (kind := max(above)[1]).startswith(_NETWORK_FILE_SYSTEMS):
        progress(f"warning: {folder} is on {kind}, so the pack saves no time and no files. {advice}")


def _partial_name(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name[:_NAME_LENGTH]}.partial-{os.urandom(4).hex()}")


def _remove(path: Path) -> None:
    """Take the folder's name away first, so that a removal that is cut short leaves no partial copy under it."""
    shutil.rmtree(path.rename(_partial_name(path)), ignore_errors=True)


@dataclass(frozen=True)
class Copy:
    path: Path
    size: int
    last_used: float


def survey_copies() -> list[Copy]:
    """Return the copies on this node, and what is left of those that were never finished."""
    folder, copies = copies_folder(), []
    for found in filter(None, map(_COPY.fullmatch, list_folder(folder))):
        with contextlib.suppress(OSError):
            path = folder / found[0]
            if path.lstat().st_uid == os.getuid() and not path.is_symlink():
                last_used = 0 if found[2] else os.stat(f"{path}.in-use").st_mtime
                copies.append(Copy(path, disk_usage(path)[1], last_used))
    return copies


def prune_copies(days: float, *, dry_run: bool) -> Iterator[Copy]:
    """Delete, and yield, each copy that no job has started from for so many days and that none is using."""
    for copy in survey_copies():
        with open(_open_lock(copy.path.with_name(copy.path.name[:_NAME_LENGTH]), "in-use")) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                continue
            if time.time() - copy.last_used >= days * 24 * 3600 or not days:
                if not dry_run:
                    _remove(copy.path)
                yield copy
