"""Writing a pack's files into a folder, as they must be once that folder is moved to the prefix."""

import contextlib
import hashlib
import os
import platform
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, cast

import zstandard

from envkit.build.pack.index import FRAMES_AT_ONCE, Frame, Member, members_of
from envkit.build.pack.relocation import Relocator, with_new_hashes
from envkit.errors import EnvkitError, InputError
from envkit.locks.pack_file import Extent, Pack
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion
from envkit.parallel import thread_map
from envkit.wording import counted, in_units

_BLOCK_SIZE = 2**20


def refuse_unfit_host(pack: Pack, prefix: Path) -> None:
    """Raise an error if the environment could not run on this host, or at this prefix."""
    summary, host = pack.summary, Platform.host()
    if summary.platform != str(host):
        raise InputError(pack.path, f"is for {summary.platform}, and this host is {host}. Pack one that was built here")
    # Like conda, let CONDA_OVERRIDE_GLIBC stand for the host's.
    glibc = os.environ.get("CONDA_OVERRIDE_GLIBC") or platform.libc_ver()[1]
    if glibc and NumericVersion.parse(glibc) < NumericVersion.parse(summary.glibc):
        cause = f"needs glibc {summary.glibc}, and this host has {glibc}. Use the Apptainer image, which brings its own"
        raise InputError(pack.path, f"{cause}, or lock for this host: envkit lock --glibc {glibc}")
    if summary.base_python and not os.path.exists(summary.base_python):
        cause = f"is a venv of {summary.base_python}, which this host does not have. Put that Python there"
        raise InputError(pack.path, f"{cause}, or pack a conda environment, which brings its own")
    if len(os.fsencode(prefix)) > summary.longest_prefix:
        cause = f"has binaries with room for a prefix of {summary.longest_prefix} characters, and {prefix} is longer"
        raise InputError(pack.path, cause)


def refuse_lack_of_room(members: Sequence[Member], folder: Path, advice: str) -> None:
    """Raise an error if the file system of `folder`, which need not exist yet, cannot take these members."""
    status = os.statvfs(next(filter(os.path.exists, (folder, *folder.parents))))
    # A file takes whole blocks. Some file systems give their size for transfers, which is far larger.
    block = min(status.f_frsize, 4096) or 1
    needed, free = sum(-(-member.size // block) for member in members) * block, status.f_bavail * status.f_frsize
    if status.f_blocks and needed > free:
        raise InputError(folder, f"has {in_units(free)} free, and the pack needs {in_units(needed)}. {advice}")
    if status.f_files and len(members) > status.f_favail:
        cause = f"has room for {counted(status.f_favail, 'more file')}, and the pack has {len(members):,}"
        raise InputError(folder, f"{cause}. {advice}")


def unpack(
    pack: Pack, frames: Sequence[Frame], folder: Path, prefix: Path, only: Collection[str] | None = None
) -> None:
    """Write all members, or `only` these paths. Every frame is checked against its hash, used or not."""
    members = [member for member in members_of(frames) if only is None or member.path in only]
    with open(pack.path, "rb") as stream:
        unpacker = _Unpacker(pack, stream.fileno(), str(folder), str(prefix), only)
        try:
            for member in members:
                if member.kind == "folder":
                    os.mkdir(f"{folder}/{member.path}")
            thread_map(
                unpacker.unpack_frame, sorted(frames, key=lambda frame: -frame.extent.size), at_once=FRAMES_AT_ONCE
            )
            for member in members:
                if member.kind == "link":
                    os.symlink(member.link_target, f"{folder}/{member.path}")
                elif member.is_record:
                    unpacker.update_record(member)
        except OSError as error:
            raise EnvkitError(f"{pack.path} cannot be unpacked to {prefix}: {error.strerror}") from None
        except ValueError as error:
            raise pack.damaged(f"its index has an impossible value: {error}") from None


class _HashingReader:
    """Reads one range of a file, and hashes what it has read."""

    def __init__(self, descriptor: int, extent: Extent) -> None:
        self._descriptor, self._extent = descriptor, extent
        self._position, self._digest = extent.offset, hashlib.sha256()

    def read(self, size: int) -> bytes:
        left = self._extent.offset + self._extent.size - self._position
        data = os.pread(self._descriptor, min(size, left), self._position) if left else b""
        self._position += len(data)
        self._digest.update(data)
        return data

    def has_its_hash(self) -> bool:
        while self.read(_BLOCK_SIZE):
            pass
        return self._digest.hexdigest() == self._extent.sha256


class _Unpacker:
    def __init__(self, pack: Pack, descriptor: int, folder: str, prefix: str, only: Collection[str] | None) -> None:
        self._pack, self._descriptor, self._folder, self._prefix, self._only = pack, descriptor, folder, prefix, only
        self._relocator = Relocator(pack.summary.prefixes)
        # For each package: the new hash and size of each of its relocated files, by the old hash.
        self._changes: dict[int, dict[str, tuple[str, int]]] = {}

    def unpack_frame(self, frame: Frame) -> None:
        source = _HashingReader(self._descriptor, frame.extent)
        files = [m for m in frame.members if m.kind == "file" and (self._only is None or m.path in self._only)]
        is_whole = False
        with contextlib.suppress(zstandard.ZstdError, EOFError):
            content = zstandard.ZstdDecompressor().stream_reader(cast(IO[bytes], source), read_size=16 * _BLOCK_SIZE)
            for member in files:
                content.seek(member.offset)
                self._write(member, content)
            is_whole = True
        if not source.has_its_hash() or not is_whole:
            raise self._pack.damaged(f"the part at byte {frame.extent.offset:,} does not match its hash")

    def _write(self, member: Member, content: IO[bytes]) -> None:
        # `open` would add three system calls to each of some 50,000 small files.
        descriptor = os.open(f"{self._folder}/{member.path}", os.O_RDWR | os.O_CREAT | os.O_EXCL, member.mode)
        try:
            left = member.size
            while left:
                if not (block := content.read(left if member.is_text_with_prefix else min(left, _BLOCK_SIZE))):
                    raise EOFError
                left -= len(block)
                if member.is_text_with_prefix:
                    block = self._relocator.text(member.path, block, self._prefix)
                while block:
                    block = block[os.write(descriptor, block) :]
            for string in member.strings:
                os.pwrite(descriptor, self._relocator.string(string, self._prefix), string.offset)
            if member.has_prefix:
                self._note_change(member, descriptor)
            # Bytecode is valid only for a source file with the time that it had when it was compiled.
            os.utime(descriptor, (member.mtime, member.mtime))
        finally:
            os.close(descriptor)

    def _note_change(self, member: Member, descriptor: int) -> None:
        digest, size = hashlib.sha256(), 0
        while block := os.pread(descriptor, _BLOCK_SIZE, size):
            digest.update(block)
            size += len(block)
        for owner in member.owners:
            self._changes.setdefault(owner, {})[member.sha256] = (digest.hexdigest(), size)

    def update_record(self, member: Member) -> None:
        if changes := {old: new for owner in member.owners for old, new in self._changes.get(owner, {}).items()}:
            path = Path(self._folder, member.path)
            text = with_new_hashes(path.read_bytes(), changes)
            path.chmod(path.stat().st_mode | 0o200)
            path.write_bytes(text)
            os.utime(path, (member.mtime, member.mtime))
