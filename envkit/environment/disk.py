"""Comparing the recorded files of each package with the files on disk."""

import ast
import hashlib
import logging
import os
import re
import stat
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from envkit.environment.damage import Damage, Fault
from envkit.environment.manifest import RecordedFile, recorded_files
from envkit.environment.model import Inventory, Package
from envkit.environment.wheel_records import mark_wrong_wheel_record
from envkit.files import is_inside, read_head
from envkit.parallel import CORES, thread_map

_log = logging.getLogger(__name__)
_Item = TypeVar("_Item")
_PATHS_PER_BATCH = 400
_LARGE_FILE_BYTES = 2**20
_EMPTY_SHA256 = hashlib.sha256().hexdigest()
# Matches the shebang of a Python script, in its plain form or its /bin/sh form, and captures the prefix.
_INTERPRETER = re.compile(rb"""\A(?:#! ?|#!/bin/sh\n'''exec' ["']?)(/[^\n"']*?)/bin/python[\d.]*\b""")
# Package records do not store file modes, so envkit expects every program to be executable. The exceptions are programs
# with these names, and scripts with these endings.
_UNEXECUTABLE_NAMES = ("activate", "deactivate", "ksu")
_UNEXECUTABLE_ENDINGS = (".sh", ".csh", ".fish", ".py", ".pl", ".ps1", ".bat", ".txt", ".tcl", ".R")


@dataclass(frozen=True, kw_only=True)
class Disk:
    """The result of comparing all recorded files with the disk."""

    recorded: list[tuple[Package, list[RecordedFile]]]
    damage: list[tuple[Package, list[Damage]]]
    # Each Python script in bin, with the prefix of the Python that its shebang starts.
    interpreters: dict[str, str]
    # Each recorded path, with one record for each package that lists it.
    records_by_path: dict[str, list[RecordedFile]]
    # Each folder that holds recorded files, with the time at which an entry was last added to it or removed from it.
    folder_times: dict[str, int]


def read_recorded_files(inventory: Inventory) -> list[tuple[Package, list[RecordedFile]]]:
    """Return the packages of all layers with their recorded files. Bytecode is left out, as Python may rewrite it."""

    def read(package: Package) -> tuple[Package, list[RecordedFile]]:
        return package, recorded_files(package, inventory.prefix_of(package), without=(".pyc", ".pyo", "__pycache__"))

    return thread_map(read, inventory.all_packages)


def survey_disk(
    inventory: Inventory, recorded: list[tuple[Package, list[RecordedFile]]], *, deep: bool, hashes_source: bool = False
) -> Disk:
    """Compare the recorded files with the disk by kind and size.

    With `deep`, also compare the hashes of all files. With `hashes_source`, compare those of Python's source files,
    but report only a changed file that no longer compiles: sites patch working files on purpose.
    """
    by_layer: dict[Path, list[tuple[Package, list[RecordedFile]]]] = {}
    for package, files in recorded:
        # Distributions move, rename and drop files after the wheel's RECORD was written.
        if not package.from_system:
            by_layer.setdefault(inventory.prefix_of(package), []).append((package, files))
    layers = {prefix: _survey_layer(prefix, packages, deep, hashes_source) for prefix, packages in by_layer.items()}
    if list(layers) == [inventory.prefix]:
        return layers[inventory.prefix]
    return Disk(
        recorded=[pair for layer in layers.values() for pair in layer.recorded],
        damage=[pair for layer in layers.values() for pair in layer.damage],
        interpreters=layers[inventory.prefix].interpreters if inventory.prefix in layers else {},
        records_by_path={path: files for layer in layers.values() for path, files in layer.records_by_path.items()},
        folder_times={folder: time for layer in layers.values() for folder, time in layer.folder_times.items()},
    )


def _survey_layer(
    prefix: Path, recorded: list[tuple[Package, list[RecordedFile]]], deep: bool, hashes_source: bool
) -> Disk:
    # Several packages may record the same path.
    by_path: dict[str, list[RecordedFile]] = {}
    for _, files in recorded:
        for file in files:
            by_path.setdefault(file.path, []).append(file)
    surveyor = _Surveyor(str(prefix), by_path, deep, hashes_source)
    surveyor.examine_folders({path.rpartition("/")[0] for path in by_path})
    results = thread_map(surveyor.examine_paths, _split_into_tasks(list(by_path.values()), deep), at_once=CORES)
    damage_at = {damage.path: damage for result in results for damage in result}
    _log.info("%d of %d recorded files differ from their records", len(damage_at), len(by_path))
    damaged_packages = []
    if damage_at:
        for package, files in recorded:
            if damage := _damage_in_package(package, files, damage_at):
                damaged_packages.append((package, damage))
    return Disk(
        recorded=recorded,
        damage=damaged_packages,
        interpreters=surveyor.interpreters,
        records_by_path=by_path,
        folder_times=surveyor.folder_times,
    )


def _split_into_tasks(paths: list[list[RecordedFile]], deep: bool) -> list[list[list[RecordedFile]]]:
    """Divide the paths, each given by its records, into tasks for threads.

    Hashing a large file releases the GIL, so each large file is a task of its own, and the largest start first.
    The work on small files is mostly Python code, so they all share one task.
    """
    if not deep:
        return [paths]

    def size(records: list[RecordedFile]) -> int:
        return records[0].size or 0

    small = [records for records in paths if size(records) <= _LARGE_FILE_BYTES]
    large = [records for records in paths if size(records) > _LARGE_FILE_BYTES]
    return [small, *([records] for records in sorted(large, key=size, reverse=True))]


def _damage_in_package(package: Package, files: Sequence[RecordedFile], damage_at: dict[str, Damage]) -> list[Damage]:
    damage = [damage_at[file.path] for file in files if file.path in damage_at]
    # conda and uv can be set to install every file as a symlink to their cache. Such links are not damage.
    links_to_outside = sum(item.is_link_to_outside for item in damage)
    if package.soft_linked or (package.manager == "pip" and links_to_outside > max(2, len(files) / 2)):
        damage = [item for item in damage if not item.is_link_to_outside]
    if any(item.fault == "wrong-link" for item in damage):
        # A link to another package's file has the hash that this file had on the build machine, which proves nothing.
        own_hashes = {digest for f in files if f.kind == "file" for digest in (f.packaged_sha256, f.sha256)}
        unprovable = {file.path for file in files if file.kind == "link" and file.sha256 not in own_hashes}
        damage = [item for item in damage if not (item.fault == "wrong-link" and item.path in unprovable)]
    return mark_wrong_wheel_record(package, files, damage) if package.manager == "pip" else damage


def _damage_of(examine: Callable[[_Item], Damage | None], items: Sequence[_Item]) -> list[Damage]:
    """Examine the items in batches, which run in parallel on a slow disk, and return the damage that was found."""
    batches = [items[start : start + _PATHS_PER_BATCH] for start in range(0, len(items), _PATHS_PER_BATCH)]
    found = thread_map(lambda batch: list(filter(None, map(examine, batch))), batches)
    return [damage for batch in found for damage in batch]


class _Surveyor:
    """Examines the files of one environment. Call `examine_folders` first, and then `examine_paths`."""

    def __init__(
        self, prefix: str, recorded_paths: Mapping[str, Sequence[RecordedFile]], deep: bool, hashes_source: bool
    ) -> None:
        self._hashes_source = hashes_source
        self._recorded_paths = recorded_paths
        self._prefix, self._real_prefix, self._deep = prefix, os.path.realpath(prefix), deep
        self._inside = f"{prefix}/"
        self._bad_folders: dict[str, Damage] = {}
        self._uid = os.getuid()
        self.interpreters: dict[str, str] = {}
        self.folder_times: dict[str, int] = {}

    def examine_folders(self, folders: set[str]) -> None:
        """Remember which of these folders are damaged, or are below a damaged folder."""
        every: set[str] = set()
        for folder in folders:
            while folder not in every and folder != self._prefix and is_inside(folder, self._prefix):
                every.add(folder)
                folder = folder.rpartition("/")[0]
        ordered = sorted(every)
        self._bad_folders = {damage.path: damage for damage in _damage_of(self._folder_fault, ordered)}
        for folder in ordered:
            if inherited := self._bad_folders.get(folder.rpartition("/")[0]):
                self._bad_folders[folder] = inherited

    def _folder_fault(self, folder: str) -> Damage | None:
        try:
            status = os.lstat(folder)
        except (OSError, ValueError):
            # A missing folder is not reported itself, because each file in it is reported as missing.
            return None
        mode, self.folder_times[folder] = status.st_mode, status.st_mtime_ns
        if stat.S_ISLNK(mode) and not is_inside(destination := os.path.realpath(folder), self._real_prefix):
            return Damage("outside", folder, f"is under {folder}, a link to {destination}", folder)
        if not stat.S_ISDIR(mode) and not os.path.isdir(folder):
            return Damage("kind", folder, f"is under {folder}, which is not a folder", folder)
        if stat.S_ISDIR(mode) and mode & 0o500 != 0o500:
            return Damage("unusable", folder, f"is under {folder}, a folder without read or execute permission")
        # Python lists a folder to import from it, so it is not enough that the files in the folder can be opened.
        if status.st_uid != self._uid and mode & 0o005 != 0o005 and not os.access(folder, os.R_OK | os.X_OK):
            return Damage("unusable", folder, f"is under {folder}, another user's folder that you may not list")
        return None

    def examine_paths(self, paths: Sequence[Sequence[RecordedFile]]) -> list[Damage]:
        """Return the damage among these paths. Each path is given by its records, one for each package."""
        return _damage_of(self._examine_path, paths)

    def _examine_path(self, records: Sequence[RecordedFile]) -> Damage | None:
        damage = self._examine(records[0])
        # A file that several packages install is intact if it matches the record of any one of them.
        return damage if damage and all(self._examine(other) for other in records[1:]) else None

    def _examine(self, file: RecordedFile) -> Damage | None:
        path = file.path
        if not path.startswith(self._inside):
            return Damage("outside", path, "is listed in the package's record, but is outside the environment")
        if self._bad_folders and (above := self._bad_folders.get(path.rpartition("/")[0])):
            return above._replace(path=path)
        try:
            status = os.lstat(path)
            if file.kind == "file" and stat.S_ISREG(status.st_mode):
                return self._examine_file(file, status)
            return self._examine_other(file, status)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return Damage("missing", path)
        except OSError as error:
            return Damage("unusable", path, f"cannot be read: {error.strerror}")

    def _examine_other(self, file: RecordedFile, status: os.stat_result) -> Damage | None:
        """Examine a path that is recorded as a folder or a link, or that is not a regular file on disk."""
        path, is_link = file.path, stat.S_ISLNK(status.st_mode)
        if file.kind == "folder":
            return None if os.path.isdir(path) else Damage("kind", path, "is not a folder", path)
        if not is_link and file.kind == "link":
            # `cp -L` replaces a link with a working copy of its target. Other tools leave a useless file, which is
            # empty or contains the target's name. Samba and macOS pad that file, and start it with XSym.
            holds_a_name = status.st_size <= 255 or read_head(path, 5) == b"XSym\n"
            if stat.S_ISDIR(status.st_mode) or status.st_size == file.size or not holds_a_name:
                return Damage("copied-link", path, "is a copy, but should be a link", path)
            return Damage("kind", path, "is a regular file, but should be a link")
        if not is_link:
            return Damage("kind", path, "is a folder or a special file, but should be a regular file", path)
        # Some packages ship links that were always broken. The record of such a link has no size or hash.
        had_target = file.kind == "file" or (file.size and file.sha256 not in (None, _EMPTY_SHA256))
        if not had_target:
            return None
        if file.kind == "link" and (target := self._recorded_target(path)) and os.path.exists(path):
            return self._examine_link(file, target)
        destination = os.path.realpath(path)
        if not os.path.exists(destination):
            return Damage("missing", path, destination)
        if file.kind == "file" and not os.path.isfile(destination):
            return Damage("kind", path, "is a link to something that is not a file")
        damage = self._examine_file(file, os.stat(path)) if file.kind == "file" else None
        if damage or is_inside(destination, self._real_prefix):
            return damage
        return Damage("outside", path, "is a link that leads out of the environment", is_link_to_outside=True)

    def _recorded_target(self, link: str) -> str | None:
        """Return a link's target if it is a recorded file. That file is examined anyway, so realpath is not needed."""
        target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        return target if target in self._recorded_paths else None

    def _examine_link(self, link: RecordedFile, target: str) -> Damage | None:
        """Check that a link leads to the right file. conda records a link with the hash of its target."""
        records = self._recorded_paths[target]
        if any(link.sha256 in (record.sha256, record.packaged_sha256) or not record.sha256 for record in records):
            return None
        # The target may be a link itself, whose recorded hash is unreliable.
        if os.path.islink(target) and (further := self._recorded_target(target)):
            return self._examine_link(link, further)
        return Damage("wrong-link", link.path, f"is a link to the wrong file, {os.readlink(link.path)}")

    def _examine_file(self, file: RecordedFile, status: os.stat_result) -> Damage | None:
        path, size, mode = file.path, status.st_size, status.st_mode
        # Require the owner's read permission even when envkit runs as root. root can read any file, but the user who
        # runs the job cannot.
        if not mode & stat.S_IRUSR or (
            status.st_uid != self._uid and not mode & stat.S_IROTH and not os.access(path, os.R_OK)
        ):
            return Damage("unusable", path, "is not readable")
        if ("/bin/" in path or "/libexec/" in path) and (damage := self._examine_program(file, status)):
            return damage
        if file.size is not None and size != file.size:
            if size == file.size + len(" -E") and _was_isolated_by_pipx(file):
                return None
            fault: Fault = "truncated" if size < file.size and _is_cut_short(path, size) else "altered"
            return Damage(fault, path, f"has {size:,} bytes, not {file.size:,}")
        if size == 0 and file.sha256 not in (None, _EMPTY_SHA256):
            return Damage("truncated", path, "is empty")
        is_hashed = self._deep or file.size is None
        is_suspect = is_hashed or (self._hashes_source and path.endswith(".py"))
        if is_suspect and file.sha256 and not has_its_hash(file, self._prefix) and (is_hashed or not _compiles(path)):
            return Damage("altered", path, "does not match its recorded hash", needs_hash=file.size is not None)
        return None

    def _examine_program(self, file: RecordedFile, status: os.stat_result) -> Damage | None:
        """Check that a program is executable, and that a Python script starts this environment's Python."""
        path = file.path
        folder, _, name = path.rpartition("/")
        on_path = folder == f"{self._prefix}/bin"
        is_executable = status.st_mode & stat.S_IXUSR
        may_be_entry_point = on_path and status.st_size < 2**16
        if (is_executable and not may_be_entry_point) or name.startswith(".") or ".so" in name:
            return None
        head = read_head(path, 1024)
        is_script = on_path and head.startswith(b"#!") and not name.endswith(_UNEXECUTABLE_ENDINGS)
        is_binary = head.startswith(b"\x7fELF") and not name.endswith((".o", ".debug"))
        if not is_executable and (is_script or is_binary) and name not in _UNEXECUTABLE_NAMES:
            return Damage("unusable", path, "is not executable")
        # Check a script's shebang only if the installer wrote it. One from the package's author may name any Python.
        match = _INTERPRETER.match(head) if on_path and (file.relocated or file.from_wheel) else None
        if match:
            other = self.interpreters[path] = os.fsdecode(match[1])
            if other not in (self._prefix, "/usr") and os.path.realpath(other) != self._real_prefix:
                return Damage("interpreter", path, f"starts {other}/bin/python")
        return None


def has_its_hash(file: RecordedFile, environment: str) -> bool:
    """Tell whether the file on disk matches its recorded hash. `environment` is the prefix."""
    if sha256_of(file.path) == file.sha256:
        return True
    if not file.placeholder:
        return False
    # conda-pack writes a new prefix into files without updating their records. So replace the prefix with the
    # original placeholder, and compare with the hash of the file in the package's archive.
    with open(file.path, "rb") as stream:
        data, prefix, placeholder = stream.read(), os.fsencode(environment), file.placeholder.encode()
    if file.size is None:
        data = data.replace(prefix, placeholder)
    else:
        # In a binary, conda pads each shortened string with NUL bytes. That padding must be removed again.
        growth = len(placeholder) - len(prefix)

        def restore(match: re.Match[bytes]) -> bytes:
            return match[1].replace(prefix, placeholder) + match[2][growth * match[1].count(prefix) :]

        data = re.sub(b"(" + re.escape(prefix) + b"[^\0]*)(\0*)", restore, data)
    return hashlib.sha256(data).hexdigest() == file.packaged_sha256


def sha256_of(path: str) -> str:
    digest = hashlib.sha256()
    # The built-in open() makes extra system calls, which take a noticeable share of the time for small files.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while block := os.read(descriptor, 2**18):
            digest.update(block)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


def _compiles(path: str) -> bool:
    try:
        ast.parse(Path(path).read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True


def _was_isolated_by_pipx(file: RecordedFile) -> bool:
    """Tell whether the only change is the " -E" that pipx adds to a shebang without updating RECORD."""
    first, _, rest = read_head(file.path, 2**16).partition(b"\n")
    return hashlib.sha256(first.removesuffix(b" -E") + b"\n" + rest).hexdigest() == file.sha256


def _is_cut_short(path: str, size: int) -> bool:
    """Tell whether a file that is too small was truncated, and not replaced with a different, smaller file.

    An ELF header says where the file should end. Other files are usually cut at a block boundary.
    """
    head = read_head(path, 64)
    if len(head) == 64 and head.startswith(b"\x7fELF\x02\x01"):
        sections_at, entry_size, entries = struct.unpack_from("<Q10xHH", head, 40)
        return bool(sections_at + entry_size * entries > size)
    return size % 512 == 0 or head.startswith(b"\x7fELF"[: len(head)])
