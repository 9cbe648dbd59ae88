"""What was seen of a job's processes on one node. It travels between nodes, and holds no value of any variable."""

import msgspec


class Frame(msgspec.Struct, frozen=True, array_like=True):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class Stack(msgspec.Struct, frozen=True):
    """A place in which a main thread was found."""

    # The innermost call comes first.
    frames: tuple[Frame, ...]
    # The number of samples that found it there.
    samples: int = 1
    # The method that the innermost line calls, if that is one which waits for other ranks or for the GPU, such as
    # "wait" or "item". It is compiled code, and so has no frame of its own.
    waiting_call: str = ""


class Process(msgspec.Struct, frozen=True, kw_only=True):
    pid: int
    # The most frequent comes first. There are none if the stack cannot be read.
    stacks: tuple[Stack, ...] = ()
    why_unread: str = ""
    is_stopped: bool = False
    has_ended: bool = False
    # The share of one core that the process used.
    cpu: float = 0.0
    bytes_moved: int = 0
    # How often the stack differed from that of the sample before.
    moves: int = 0
    # The main thread was seen to leave a wait for other ranks. To enter one proves no progress.
    waits_ended: bool = False
    # The main thread printed or wrote something, or was given a batch.
    is_active: bool = False
    # The kernel function in which the main thread sleeps, and the file that it is opening, reading or writing.
    kernel_wait: str = ""
    file: str = ""


class Rank(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    node: str
    process: Process
    world_size: int = 0
    # The number of ranks that its launcher started on this node, if the launcher says so.
    local_size: int = 0
    # Tells apart two trainings in one job.
    run: str = ""
    uses_gpu: bool = False
    # The Python processes that it started, such as a data loader's workers.
    workers: tuple[Process, ...] = ()
    # The name of another program that it started and that is working, such as a compiler.
    busy_child: str = ""
    # The lock files in torch's folder for compiled ops, if the rank waits for one.
    build_locks: tuple[str, ...] = ()


class NodeView(msgspec.Struct, frozen=True, kw_only=True):
    node: str
    seconds: float
    ranks: tuple[Rank, ...] = ()
