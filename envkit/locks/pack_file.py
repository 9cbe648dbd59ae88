"""The outside of a pack: how it is recognised, and the summary at its end.

A pack is a .tar.zst. What envkit adds lies in Zstandard's skippable frames, which other tools pass over:

    an empty frame, and a skippable one with the format's version
    the tar archive, as frames that can each be read alone
    a skippable frame with the index, which has the hash of every frame and of every file
    a skippable frame with the summary, which has the hash of the index, followed by the summary's own hash and length
"""

import hashlib
import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from envkit.errors import InputError
from envkit.files import MAX_INPUT_BYTES, read_head
from envkit.locks.model import Entry, Lock, Snapshot

PACK_VERSION = 1
# tar knows Zstandard by the first bytes of an ordinary frame, so the file cannot start with a skippable one.
_EMPTY_FRAME = bytes.fromhex("28b52ffd2000010000")
_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A50
_VERSION = re.compile(rb"envkit pack (\d+)\n")
_END_MARK = b"envkit pack end\n"
_TAIL = struct.Struct(f"<32sQ{len(_END_MARK)}s")
SKIPPABLE_HEADER_SIZE = _SKIPPABLE.size


class Extent(msgspec.Struct, frozen=True):
    """A range of the pack's bytes, with their hash."""

    offset: int
    size: int
    sha256: str


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    platform: str
    # The oldest glibc that the packages run on. Empty if none of them says.
    glibc: str
    python: str
    # For a venv: the Python that it was made from, which is not in the pack.
    base_python: str
    # Each spelling of the original prefix that is written in the files.
    prefixes: tuple[str, ...]
    # The length of the longest prefix that the binaries have room for.
    longest_prefix: int
    file_count: int
    unpacked_size: int
    packages: tuple[Entry, ...]
    index: Extent


@dataclass(frozen=True)
class Pack:
    path: Path
    summary: Summary
    # The summary's SHA-256. Through the index, it depends on every byte of the content.
    digest: str

    def as_lock(self) -> Lock:
        summary = self.summary
        lock = Snapshot(platform=summary.platform, python=summary.python, packages=summary.packages).as_lock()
        return replace(lock, snapshot=None, is_frozen=True, sources=(f"{self.path} (pack)",))

    def damaged(self, cause: str) -> InputError:
        return _damaged(self.path, cause)


def skippable_frame(content: bytes) -> bytes:
    return _SKIPPABLE.pack(_SKIPPABLE_MAGIC, len(content)) + content


def opening() -> bytes:
    return _EMPTY_FRAME + skippable_frame(b"envkit pack %d\n" % PACK_VERSION)


def ending(summary: Summary) -> bytes:
    text = msgspec.json.encode(summary)
    return skippable_frame(text + _TAIL.pack(hashlib.sha256(text).digest(), len(text), _END_MARK))


def _version_in(head: bytes) -> int | None:
    found = _VERSION.match(head, len(_EMPTY_FRAME) + _SKIPPABLE.size) if head.startswith(_EMPTY_FRAME) else None
    return int(found[1]) if found else None


def is_pack(path: Path) -> bool:
    # Reading from a pipe would use up the start of the lock that comes through it.
    return os.path.isfile(path) and _version_in(read_head(path, 64)) is not None


def read_pack(path: Path) -> Pack:
    """Return a pack's summary. Only the two ends of the file are read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            head, size = stream.read(64) or b"", os.fstat(stream.fileno()).st_size
            if (version := _version_in(head)) is None:
                raise InputError(path, "is not a pack. Make one with envkit pack")
            if version != PACK_VERSION:
                cause = f"is a pack of version {version}; this envkit reads version {PACK_VERSION}. Upgrade envkit"
                raise InputError(path, cause)
            tail = os.pread(stream.fileno(), _TAIL.size, max(size - _TAIL.size, 0))
            if len(tail) < _TAIL.size or not tail.endswith(_END_MARK):
                raise InputError(path, "is cut short: its end is missing. Copy it again, or wait until it is copied")
            digest, length, _ = _TAIL.unpack(tail)
            start = size - _TAIL.size - length - _SKIPPABLE.size
            if start < 0 or length > MAX_INPUT_BYTES:
                raise _damaged(path, "its summary has an impossible length")
            frame = os.pread(stream.fileno(), size - start, start)
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from None
    text = frame[_SKIPPABLE.size : -_TAIL.size]
    if hashlib.sha256(text).digest() != digest or frame != skippable_frame(text + tail):
        raise _damaged(path, "its summary does not match its hash")
    try:
        summary = msgspec.json.decode(text, type=Summary)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _damaged(path, f"its summary cannot be read: {error}") from None
    if not head.startswith(opening()) or summary.index.offset + summary.index.size != start:
        raise _damaged(path, "bytes have been changed, added or taken out")
    return Pack(Path(os.path.abspath(path)), summary, digest.hex())


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(path, f"is damaged, or has been altered: {cause}. Copy it again, or pack the environment again")
