"""Writing the members of a pack as a tar archive, in Zstandard frames that can each be read alone."""

import hashlib
import mmap
import os
import tarfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import zstandard

from envkit.build.install.clearance import is_bytecode
from envkit.build.pack.contents import Contents, source_of_bytecode
from envkit.build.pack.index import FRAMES_AT_ONCE, Frame, Member
from envkit.errors import InputError
from envkit.locks.pack_file import Extent

# An environment holds many near copies, such as each compiler of gcc. A long window finds them even at a fast level.
_LEVEL, _WINDOW_LOG = 2, 26
# Small files share a frame of about this size. A file that is larger has a frame of its own.
_FRAME_SIZE = 2**_WINDOW_LOG
_BLOCK_SIZE = 4 * 2**20
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}


def write_frames(contents: Contents, stream: BinaryIO) -> list[Frame]:
    """Write the archive. This fills in each member's hash and offset, and where it holds the prefix."""
    others = [member for member in contents.members if member.kind == "folder" or not is_bytecode(member.path)]
    frames = list(_write_members(contents, others, stream))
    # The bytecode of a module that holds the prefix would keep the old one. Python compiles such a module again.
    moving = {member.path for member in others if member.has_prefix}
    bytecode = [member for member in contents.members if member.kind != "folder" and is_bytecode(member.path)]
    frames += _write_members(contents, [m for m in bytecode if source_of_bytecode(m.path) not in moving], stream)
    return [*frames, _write_frame([], [zstandard.compress(bytes(2 * tarfile.BLOCKSIZE))], stream)]


def _write_members(contents: Contents, members: Sequence[Member], stream: BinaryIO) -> Iterator[Frame]:
    with ThreadPoolExecutor(FRAMES_AT_ONCE) as pool:
        # Only a few frames are in memory at a time.
        waiting: deque[tuple[list[Member], Future[bytes]]] = deque()
        batches = _batches([member for member in members if member.size <= _FRAME_SIZE])
        while (batch := next(batches, None)) or waiting:
            if batch:
                waiting.append((batch, pool.submit(_compress_small, contents, batch)))
            if not batch or len(waiting) > FRAMES_AT_ONCE + 1:
                done, compressed = waiting.popleft()
                yield _write_frame(done, [compressed.result()], stream)
    for member in members:
        if member.size > _FRAME_SIZE:
            yield _write_frame([member], _compress_large(contents, member), stream)


def _write_frame(members: list[Member], blocks: Iterable[bytes], stream: BinaryIO) -> Frame:
    start, digest = stream.tell(), hashlib.sha256()
    for block in blocks:
        stream.write(block)
        digest.update(block)
    return Frame(Extent(start, stream.tell() - start, digest.hexdigest()), members)


def _batches(members: Sequence[Member]) -> Iterator[list[Member]]:
    batch: list[Member] = []
    size = 0
    for member in members:
        batch.append(member)
        size += member.size + tarfile.BLOCKSIZE
        if size >= _FRAME_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _compressor(threads: int) -> zstandard.ZstdCompressor:
    # With one thread or more, the output does not depend on their number.
    settings = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, window_log=_WINDOW_LOG, enable_ldm=True, threads=threads
    )
    return zstandard.ZstdCompressor(compression_params=settings)


def _header(member: Member) -> bytes:
    info = tarfile.TarInfo(member.path)
    info.type, info.mode, info.mtime = _TYPES[member.kind], member.mode, member.mtime
    info.size, info.linkname = member.size, member.link_target
    return info.tobuf(tarfile.GNU_FORMAT)


def _padding(member: Member) -> bytes:
    return bytes(-member.size % tarfile.BLOCKSIZE)


def _compress_small(contents: Contents, members: list[Member]) -> bytes:
    compressor, parts, position = _compressor(threads=0).compressobj(), [], 0
    for member in members:
        header, data, padding = _header(member), b"", _padding(member)
        if member.kind == "file":
            data = contents.generated.get(member.path) or _read(contents.source_of(member), member.size)
            member.sha256 = hashlib.sha256(data).hexdigest()
            contents.mark_prefix(member, data)
        parts.append(compressor.compress(header + data + padding))
        member.offset = position + len(header)
        position = member.offset + len(data) + len(padding)
    return b"".join([*parts, compressor.flush()])


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from None


def _read(path: str, size: int) -> bytes:
    descriptor, data = _open(path), b""
    try:
        while len(data) < size and (block := os.read(descriptor, size + 1)):
            data += block
    finally:
        os.close(descriptor)
    if len(data) != size:
        raise _changed(path)
    return data


def _compress_large(contents: Contents, member: Member) -> Iterator[bytes]:
    path, header = contents.source_of(member), _header(member)
    compressor, digest = _compressor(threads=FRAMES_AT_ONCE).compressobj(), hashlib.sha256()
    yield compressor.compress(header)
    with open(_open(path), "rb") as stream:
        while block := stream.read(_BLOCK_SIZE):
            digest.update(block)
            yield compressor.compress(block)
        if stream.tell() != member.size:
            raise _changed(path)
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            contents.mark_prefix(member, data)
    member.sha256, member.offset = digest.hexdigest(), len(header)
    yield compressor.compress(_padding(member)) + compressor.flush()


def _changed(path: str) -> InputError:
    return InputError(path, "changed while it was being packed. Wait until nothing writes to the environment")
