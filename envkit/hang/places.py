"""What a Python stack says that a rank is doing."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from envkit.hang.model import Frame, Process, Rank, Stack

_COMMUNICATION = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous|_functional_collectives|utils)\.py$|/deepspeed/comm/|/horovod/"
)
_WRAPPERS = ("wrapper", "log_wrapper", "_fn", "wrapped_fn", "wait", "<listcomp>")
_DDP_WAITS = re.compile(r"_distributed_broadcast_coalesced|_sync_\w+|_pre_forward|_verify_param_shape\w+")
_BUILD_LOCK = re.compile(r"/torch/utils/file_baton\.py$")
_LOADER = re.compile(r"/torch/utils/data/dataloader\.py$")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d[^/]*/|^<frozen ")
_SAVING = re.compile(r"save|state_dict", re.IGNORECASE)
# Calls of compiled methods that block until other ranks arrive: those of torch's handles, and of mpi4py.
_WAITS_FOR_RANKS = "wait|[Bb]arrier|[Aa]llreduce|[Aa]llgatherv?|[Bb]cast|Recv"
# NCCL's collectives return at once. The rank then waits at the next call that needs a result from the GPU.
_WAITS_FOR_GPU = "item|cpu|tolist|numpy|synchronize|_cuda_synchronize"
WAITING_CALL = re.compile(rf"\.({_WAITS_FOR_RANKS}|{_WAITS_FOR_GPU})\(")
# With fewer samples than this, nothing is said of how a rank divides its time.
FEWEST_SAMPLES = 10
BUSY_CPU = 0.1
BUSY_BYTES = 2**18
# A loop that polls for something is seen in this many places at most.
_PLACES_OF_A_POLL = 3


class Doing(Enum):
    # It waits for other ranks.
    COLLECTIVE = auto()
    # It waits for the GPU, which may wait for other ranks.
    GPU = auto()
    BUILD_LOCK = auto()
    LOADER = auto()
    OWN_WORK = auto()


class Place(NamedTuple):
    doing: Doing
    # The collective, or else the innermost function.
    call: str
    # The innermost frame of the user's own code.
    site: Frame
    # The functions on the stack that save a model.
    saves: frozenset[str]

    @property
    def is_waiting(self) -> bool:
        return self.doing in (Doing.COLLECTIVE, Doing.GPU)


@lru_cache(maxsize=4096)
def place_in(frames: tuple[Frame, ...], waiting_call: str, uses_gpu: bool, is_idle: bool) -> Place:
    inner = frames[0]
    name = inner.function.rpartition(".")[2]
    doing, call = Doing.OWN_WORK, inner.function
    calls = [f.function.rpartition(".")[2] for f in frames if _COMMUNICATION.search(f.file)]
    is_backward = "/torch/autograd/" in inner.file and "backward" in name
    if any(_BUILD_LOCK.search(frame.file) for frame in frames):
        doing = Doing.BUILD_LOCK
    elif calls:
        doing, call = Doing.COLLECTIVE, next((one for one in reversed(calls) if one not in _WRAPPERS), calls[0])
    elif any(_LOADER.search(frame.file) and frame.function.endswith("_get_data") for frame in frames):
        doing = Doing.LOADER
    elif "/torch/nn/parallel/" in inner.file and _DDP_WAITS.fullmatch(name):
        doing, call = Doing.COLLECTIVE, "DistributedDataParallel"
    elif re.fullmatch(_WAITS_FOR_RANKS, waiting_call) and not re.search(r"/lib/python\d[^/]*/(?!site-)", inner.file):
        doing, call = Doing.COLLECTIVE, "a collective's wait()" if waiting_call == "wait" else waiting_call
    elif uses_gpu and (waiting_call or is_backward):
        doing, call = Doing.GPU, waiting_call or "backward"
    elif is_backward and is_idle:
        # On the CPU, a backward pass that uses no time waits for the gradients' all-reduce.
        doing, call = Doing.COLLECTIVE, "backward"
    return Place(doing, call, own_frame(frames), frozenset(f.function for f in frames if _SAVING.search(f.function)))


def place_of(rank: Rank, stack: Stack) -> Place:
    return place_in(stack.frames, stack.waiting_call, rank.uses_gpu, rank.process.cpu < BUSY_CPU)


def own_frame(frames: tuple[Frame, ...]) -> Frame:
    """Return the innermost frame outside the installed packages. Failing that, the innermost outside torch."""
    own = (frame for frame in frames if not _LIBRARY.search(frame.file))
    outside_torch = (f for f in frames if "-packages/" in f.file and not re.search("/(torch|deepspeed)/", f.file))
    return next(own, None) or next(outside_torch, frames[0])


def sample_count(rank: Rank) -> int:
    return sum(stack.samples for stack in rank.process.stacks)


def waiting_share(rank: Rank) -> float:
    """Return the share of the samples in which the rank waited for other ranks or for the GPU."""
    stacks = rank.process.stacks
    waiting = sum(stack.samples for stack in stacks if place_of(rank, stack).is_waiting)
    return waiting / sample_count(rank) if stacks else 0.0


def is_stuck_waiting(rank: Rank) -> bool:
    """Tell whether the rank was in one and the same wait throughout. Its CPU time says nothing: NCCL spins."""
    process = rank.process
    return waiting_share(rank) == 1 and not process.waits_ended and process.bytes_moved < BUSY_BYTES


def is_busy(process: Process) -> bool:
    """Tell whether the process computes, writes, moves data or runs through much code. A loop that polls does not."""
    if process.is_stopped or process.has_ended:
        return False
    if process.is_active:
        return True
    return process.cpu >= BUSY_CPU or process.bytes_moved >= BUSY_BYTES or len(process.stacks) > _PLACES_OF_A_POLL


def is_working(rank: Rank) -> bool:
    process = rank.process
    if process.is_stopped or is_stuck_waiting(rank):
        return False
    # Code that runs between two waits, or between two batches, is not a loop that polls.
    has_moved_on = process.waits_ended or len({place_of(rank, stack).doing for stack in process.stacks}) > 1
    return has_moved_on or is_busy(process) or any(map(is_busy, rank.workers)) or bool(rank.busy_child)


def may_be_stuck(rank: Rank) -> bool:
    """Tell whether the rank does nothing, or may only be spinning while it waits for its GPU."""
    process = rank.process
    return not is_working(rank) or (rank.uses_gpu and not process.moves and not process.waits_ended)


def is_idle_worker(worker: Process) -> bool:
    """Tell whether a data loader's worker only waits for its next batch to be asked for."""
    frames = worker.stacks[0].frames if worker.stacks else ()
    loop = next((index for index, frame in enumerate(frames) if frame.function == "_worker_loop"), 0)
    return bool(loop) and frames[loop - 1].file.endswith("/queues.py")
