"""The index of a pack: which frame holds each file, and what must change in the file at a new prefix."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import zstandard

from envkit.errors import InputError
from envkit.locks.pack_file import SKIPPABLE_HEADER_SIZE, Extent, Pack, opening, skippable_frame
from envkit.parallel import CORES

# Each frame that is being written or read takes about 100 MB of memory.
FRAMES_AT_ONCE = min(CORES, 8)
# That is room for about three million files.
_LARGEST_INDEX = 2**29
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class EmbeddedString(msgspec.Struct, array_like=True, frozen=True):
    """A C string in a binary that must be written again at a new prefix."""

    offset: _Count
    # The greatest length that the string can have without touching what follows it.
    room: Annotated[int, msgspec.Meta(ge=0, lt=2**26)]
    text: str


class Member(msgspec.Struct, array_like=True, gc=False):
    """A file, link or folder of the environment."""

    # Relative to the prefix.
    path: str
    kind: Literal["file", "link", "folder"] = "file"
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o777)] = 0o755
    mtime: _Count = 0
    size: _Count = 0
    # Where the content starts in the decompressed frame.
    offset: _Count = 0
    sha256: str = ""
    link_target: str = ""
    # The packages that the file belongs to, by their place in the summary.
    owners: tuple[_Count, ...] = ()
    # The file is its owner's conda-meta record or RECORD, and so holds the hashes of that package's files.
    is_record: bool = False
    is_text_with_prefix: bool = False
    strings: tuple[EmbeddedString, ...] = ()

    @property
    def has_prefix(self) -> bool:
        return self.is_text_with_prefix or bool(self.strings)


class Frame(msgspec.Struct):
    extent: Extent
    members: list[Member]


def members_of(frames: Sequence[Frame]) -> list[Member]:
    return [member for frame in frames for member in frame.members]


def encode_index(frames: Sequence[Frame]) -> bytes:
    # Unlike msgspec, json can write a file name that is not valid UTF-8.
    return skippable_frame(zstandard.compress(json.dumps(msgspec.to_builtins(frames), separators=(",", ":")).encode()))


def read_index(pack: Pack) -> list[Frame]:
    """Return the frames. Every member is then known to lie inside the prefix, and under no link."""
    extent = pack.summary.index
    if not 0 < extent.size <= _LARGEST_INDEX or extent.offset < 0:
        raise pack.damaged(f"its index exceeds the limit of {_LARGEST_INDEX >> 20} MiB")
    with open(pack.path, "rb") as stream:
        data = os.pread(stream.fileno(), extent.size, extent.offset)
    if hashlib.sha256(data).hexdigest() != extent.sha256:
        raise pack.damaged("its index does not match its hash")
    try:
        if not 0 < zstandard.frame_content_size(data[SKIPPABLE_HEADER_SIZE:]) <= _LARGEST_INDEX:
            raise pack.damaged(f"its index exceeds the limit of {_LARGEST_INDEX >> 20} MiB")
        frames = msgspec.convert(json.loads(zstandard.decompress(data[SKIPPABLE_HEADER_SIZE:])), list[Frame])
    except (zstandard.ZstdError, ValueError, msgspec.ValidationError, RecursionError) as error:
        raise pack.damaged(f"its index cannot be read: {error}") from None
    ends = [len(opening()), *(frame.extent.offset + frame.extent.size for frame in frames)]
    if ends != [*(frame.extent.offset for frame in frames), extent.offset] or ends != sorted(ends):
        raise pack.damaged("its index does not cover all of it")
    _refuse_escapes(pack, members_of(frames))
    return frames


def _refuse_escapes(pack: Pack, members: Sequence[Member]) -> None:
    folders, seen = {""}, set()
    for member in members:
        folder, slash, name = member.path.rpartition("/")
        # A folder always comes before what it holds. So a path through a link or through .. has no known folder.
        if folder not in folders or (slash and not folder) or name in ("", ".", "..") or "\0" in name:
            raise InputError(pack.path, f"holds the path {member.path!r}, which leads out of the environment")
        is_odd = member.is_record and member.kind != "file"
        if is_odd or member.path in seen or max(member.owners, default=-1) >= len(pack.summary.packages):
            raise pack.damaged(f"its index is wrong about {member.path!r}")
        # sync keeps its journal there, and would act on one that a pack brings.
        if member.path.startswith(("etc/envkit/transaction", "etc/envkit/rollback")) or (
            member.path in ("etc", "etc/envkit") and member.kind != "folder"
        ):
            raise InputError(pack.path, f"holds {member.path}, where sync keeps its own state")
        seen.add(member.path)
        if member.kind == "folder":
            folders.add(member.path)
