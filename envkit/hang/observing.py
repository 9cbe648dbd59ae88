"""Sampling the ranks on this machine for some seconds."""

import glob
import linecache
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import psutil

from envkit.hang import kernel, places
from envkit.hang.model import Frame, NodeView, Process, Rank, Stack
from envkit.hang.processes import Found, family_of, find_ranks, spawned_ranks
from envkit.hang.stacks import WATCHER_VARIABLE, UnreadableError, read_stack

DEFAULT_SECONDS = 30.0
# Even a job that moves at once is sampled for this long, to see whether one rank holds up the others.
_SHORTEST_SECONDS = 5.0
_PAUSE_SECONDS = 0.2
_THREADS = 4
_MOST_STACKS = 12
_FAILURES_BEFORE_GIVING_UP = 3
# The start of one collective changes the count of wakeups once. Only a second change shows progress.
_COUNTS_OF_PROGRESS = 3
_BUSY_CHILD_SECONDS = 0.2


class _Sampler:
    """Collects the samples of one process."""

    def __init__(self, pid: int, watcher: str | None) -> None:
        self._pid, self._watcher = pid, watcher
        self.uses_gpu = kernel.uses_gpu(pid)
        self._started, self._first = time.monotonic(), kernel.read_counters(pid)
        self._states, self._kernel_waits = {self._first.state}, Counter([self._first.kernel_wait])
        self._stacks: Counter[tuple[Frame, ...]] = Counter()
        self._failures: list[str] = []
        self._previous: tuple[Stack, kernel.Counters] | None = None
        self._moves, self._waits_ended, self._got_a_batch = 0, False, False
        self._gloo_wakeups: set[int] = set()

    def sample(self) -> None:
        counters = kernel.read_counters(self._pid)
        self._states.add(counters.state)
        self._kernel_waits[counters.kernel_wait] += 1
        if len(self._gloo_wakeups) < _COUNTS_OF_PROGRESS and counters.state not in ("", "Z"):
            self._gloo_wakeups.add(kernel.gloo_wakeups(self._pid))
        if not self._stacks and len(self._failures) >= _FAILURES_BEFORE_GIVING_UP:
            return
        try:
            # A stopped process cannot answer.
            stack = self._stack(read_stack(self._pid, None if counters.state in "Tt" else self._watcher), 1)
        except UnreadableError as error:
            self._failures.append(str(error))
            return
        self._stacks[stack.frames] += 1
        if self._previous:
            self._compare(*self._previous, stack, counters)
        self._previous = (stack, kernel.read_counters(self._pid))

    def _compare(self, earlier: Stack, before: kernel.Counters, stack: Stack, counters: kernel.Counters) -> None:
        self._moves += stack != earlier
        was, now = (places.place_in(one.frames, one.waiting_call, self.uses_gpu, False) for one in (earlier, stack))
        self._got_a_batch |= was.doing is places.Doing.LOADER and counters.reads > before.reads
        is_blocked = "futex" in before.kernel_wait
        if was.is_waiting or (is_blocked and was.call.endswith("backward")):
            # Two samples may find the same line in two steps. But a wait on a futex ends only when what it waits for
            # has happened, and a thread that waits prints nothing.
            was_woken = (is_blocked and counters.sleeps > before.sleeps) or counters.writes > before.writes
            self._waits_ended |= now != was or was_woken

    def result(self) -> Process:
        first, last = self._first, kernel.read_counters(self._pid)
        return Process(
            pid=self._pid,
            stacks=tuple(self._stack(frames, count) for frames, count in self._stacks.most_common(_MOST_STACKS)),
            why_unread="" if self._stacks or not self._failures else self._failures[-1],
            is_stopped=self._states | {last.state} <= {"T", "t"},
            has_ended=last.state in ("", "Z"),
            cpu=max(0.0, last.cpu_seconds - first.cpu_seconds) / max(time.monotonic() - self._started, 1.0),
            bytes_moved=max(0, last.bytes_moved - first.bytes_moved),
            moves=self._moves,
            waits_ended=self._waits_ended or len(self._gloo_wakeups) >= _COUNTS_OF_PROGRESS,
            is_active=self._got_a_batch or last.writes > first.writes,
            kernel_wait=self._kernel_waits.most_common(1)[0][0],
            file=kernel.file_waited_on(self._pid),
        )

    def _stack(self, frames: tuple[Frame, ...], samples: int) -> Stack:
        # The line may hold a secret, so only the name of a known method is taken from it.
        path = os.path.join(f"/proc/{self._pid}/cwd", frames[0].file)
        path = f"/proc/{self._pid}/root{path}" if frames[0].file.startswith("/") else path
        call = places.WAITING_CALL.search(linecache.getline(path, frames[0].line) if os.path.isfile(path) else "")
        return Stack(frames, samples, call[1] if call else "")


class RankSampler:
    """Collects the samples of one rank, and of the processes that it started."""

    def __init__(self, found: Found, node: str) -> None:
        self.found, self._node = found, node
        watcher = found.variables.get(WATCHER_VARIABLE)
        self._main = _Sampler(found.process.pid, watcher)
        self._workers = [_Sampler(worker.pid, watcher) for worker in found.workers]
        self._children = self._other_programs()

    def sample(self) -> None:
        self._main.sample()

    def sample_workers(self) -> None:
        for worker in self._workers:
            worker.sample()

    def result(self) -> Rank:
        found = self.found
        rank = Rank(
            number=found.number,
            node=self._node,
            process=self._main.result(),
            world_size=found.world_size,
            local_size=found.local_size,
            run=found.run,
            uses_gpu=self._main.uses_gpu,
            workers=tuple(worker.result() for worker in self._workers),
            busy_child=self._busy_child(),
        )
        if any(places.place_of(rank, stack).doing is places.Doing.BUILD_LOCK for stack in rank.process.stacks):
            return msgspec.structs.replace(rank, build_locks=_build_locks(found))
        return rank

    def _other_programs(self) -> dict[int, tuple[str, float, int]]:
        """Return the name, CPU time and bytes of each descendant that is not one of the workers."""
        known = {worker.pid for worker in self.found.workers}
        programs = {}
        for child in family_of(self.found.process)[1:]:
            with suppress(psutil.Error):
                if child.pid not in known:
                    counters = kernel.read_counters(child.pid)
                    programs[child.pid] = (child.name(), counters.cpu_seconds, counters.bytes_moved)
        return programs

    def _busy_child(self) -> str:
        for pid, (name, seconds, moved) in reversed(self._other_programs().items()):
            _, seconds_before, moved_before = self._children.get(pid, ("", 0.0, 0))
            if seconds - seconds_before >= _BUSY_CHILD_SECONDS or moved - moved_before >= places.BUSY_BYTES:
                return name
        return ""


def _build_locks(found: Found) -> tuple[str, ...]:
    variables = found.variables
    cache = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '')}/.cache"
    folder = glob.escape(variables.get("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions")
    return tuple(sorted([*glob.glob(f"{folder}/*/lock"), *glob.glob(f"{folder}/*/*/lock")]))


def start_sampling(processes: Sequence[psutil.Process], node: str) -> list[RankSampler]:
    ranks = []
    for found in find_ranks(processes):
        frames: tuple[Frame, ...] = ()
        if found.workers:
            with suppress(UnreadableError):
                frames = read_stack(found.process.pid, found.variables.get(WATCHER_VARIABLE))
        is_spawning = any(frame.file.endswith("/torch/multiprocessing/spawn.py") for frame in frames)
        ranks += spawned_ranks(found) if is_spawning else [found]
    return [RankSampler(found, node) for found in ranks]


def observe(
    processes: Sequence[psutil.Process], node: str, seconds: float, pause: Callable[[float], object] = time.sleep
) -> NodeView:
    """Sample the ranks among the processes for `seconds`, or until each of them has been seen to pass a collective."""
    started, samplers = time.monotonic(), start_sampling(processes, node)
    ranks: list[Rank] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        while samplers:
            list(pool.map(RankSampler.sample, samplers))
            if (elapsed := time.monotonic() - started) >= min(seconds, _SHORTEST_SECONDS):
                ranks = [sampler.result() for sampler in samplers]
                if elapsed >= seconds or _is_decided(ranks):
                    break
            pause(_PAUSE_SECONDS if elapsed < _SHORTEST_SECONDS else 3 * _PAUSE_SECONDS)
        # A worker's stack matters only if its rank waits for it.
        still = [sampler for sampler, rank in zip(samplers, ranks, strict=True) if not places.is_working(rank)]
        list(pool.map(RankSampler.sample_workers, still))
    return NodeView(node=node, seconds=time.monotonic() - started, ranks=tuple(one.result() for one in samplers))


def _is_decided(ranks: Sequence[Rank]) -> bool:
    """Tell whether more samples would change nothing."""
    if all(rank.process.has_ended for rank in ranks):
        return True
    if any(0 < places.sample_count(rank) < places.FEWEST_SAMPLES for rank in ranks):
        return False
    return all(places.is_working(rank) for rank in ranks) and any(rank.process.waits_ended for rank in ranks)
