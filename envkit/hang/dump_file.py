"""Reading one dump of torch's flight recorder, as plain data.

Even a pickle that names no code can use up memory or crash the Python that loads it. So `dumps.py` runs this module as
a program of its own, which writes a line of JSON for each file.
"""

import io
import json
import pickle
import re
import resource
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from envkit.hang.model import Frame

MAX_DUMP_BYTES = 256 * 2**20
_MAX_MEMORY = 4 * 2**30
_PEERS = re.compile(r"(\d+) ?(->|<-) ?(\d+)")


class Operation(msgspec.Struct, frozen=True, array_like=True):
    group: str
    # Collectives and point-to-point transfers are each numbered within their group.
    sequence: int
    name: str
    is_done: bool
    # For a send or a receive: the other side's place in the group.
    peer: int | None
    sizes: str
    frames: tuple[Frame, ...]


class Group(msgspec.Struct, array_like=True):
    """What one rank has recorded of a process group."""

    description: str = ""
    # The members as torch writes them, such as "[0, 1]". gloo does not record them.
    members: str = ""
    # The numbers of the last collectives that the rank started and finished. None if the dump does not show them.
    started: int | None = None
    finished: int | None = None
    # The rank's own number for the group.
    local_id: int | None = None


class Dump(msgspec.Struct):
    groups: dict[str, Group]
    # For each group, the first operation that is not done, or else the last one. The oldest comes first.
    operations: list[Operation]
    # By the rank's own number for a group that has no entry: the last operation that it finished there.
    finished_by_id: dict[int, int]


class _Entry(msgspec.Struct):
    process_group: list[str] | str = ""
    pg_id: int | None = None
    collective_seq_id: int | None = None
    # The name of collective_seq_id before torch 2.4.
    seq_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    profiling_name: str = ""
    state: str = ""
    retired: bool = False
    input_sizes: Any = None
    frames: Any = None


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str = ""


class _Status(msgspec.Struct):
    last_completed_collective: int | str = -1


class _Document(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


class _WrittenFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the code {module[:80]}.{name[:80]}, which envkit does not run")


def read_dump(path: Path) -> Dump:
    with open(path, "rb") as stream:
        data = stream.read(MAX_DUMP_BYTES + 1)
    if len(data) > MAX_DUMP_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_DUMP_BYTES >> 20} MiB")
    loaded = json.loads(data) if data.lstrip()[:1] == b"{" else _PlainData(io.BytesIO(data)).load()
    document = msgspec.convert(loaded, _Document)
    groups = {name: Group(config.desc, config.ranks) for name, config in document.pg_config.items() if name}
    chosen: dict[str, tuple[int, _Entry]] = {}
    for index, entry in enumerate(document.entries):
        name, *description = entry.process_group if isinstance(entry.process_group, list) else [entry.process_group]
        name = name or str(entry.pg_id)
        group = groups.setdefault(name, Group("".join(description)))
        group.local_id = entry.pg_id
        if not entry.is_p2p:
            group.started = _sequence(entry)
        if name not in chosen or _is_done(chosen[name][1]):
            chosen[name] = (index, entry)
            if not entry.is_p2p:
                group.finished = _sequence(entry) - (not _is_done(entry))
    named = {group.local_id for group in groups.values()}
    return Dump(
        groups=groups,
        operations=[
            _operation(name, entry) for name, (_, entry) in sorted(chosen.items(), key=lambda item: item[1][0])
        ],
        finished_by_id={
            int(number): int(status.last_completed_collective)
            for number, status in document.pg_status.items()
            if int(number) not in named
        },
    )


def _sequence(entry: _Entry) -> int:
    return entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id


def _is_done(entry: _Entry) -> bool:
    # gloo never changes the state. NCCL also retires an operation that has timed out.
    return entry.retired if entry.profiling_name.startswith("gloo") else entry.state == "completed"


def _operation(group: str, entry: _Entry) -> Operation:
    peers = _PEERS.search(entry.profiling_name)
    frames = msgspec.convert(entry.frames[:100], list[_WrittenFrame]) if isinstance(entry.frames, list) else []
    sizes = msgspec.convert(entry.input_sizes[:4], list[list[int]]) if isinstance(entry.input_sizes, list) else []
    return Operation(
        group=group,
        sequence=entry.p2p_seq_id if entry.is_p2p else _sequence(entry),
        name=entry.profiling_name.rpartition(":")[2].partition(" ")[0].strip("_")[:80],
        is_done=_is_done(entry),
        peer=int(peers[3]) if peers else -1 if entry.is_p2p else None,
        sizes=str(sizes)[1:-1][:80],
        frames=tuple(Frame(frame.name, frame.filename, frame.line) for frame in frames),
    )


def main(listing: Path) -> None:
    """For each file in the list, add a line to the list's .out file: its `Dump`, or else why it cannot be read."""
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))
    written: set[str] = set()
    for name in json.loads(listing.read_text()):
        try:
            dump = read_dump(Path(name))
            # The members of a large group are most of a dump, and are the same in all.
            for key, group in dump.groups.items():
                if key in written:
                    group.members = ""
                elif group.members:
                    written.add(key)
            line = msgspec.json.encode(dump)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            line = msgspec.json.encode(str(error)[:300] or type(error).__name__)
        with open(listing.with_suffix(".out"), "ab") as stream:
            stream.write(line + b"\n")
