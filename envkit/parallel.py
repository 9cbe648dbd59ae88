"""Overlapping file operations: on a cluster, each is a round trip over the network."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

THREADS = 16
_GLANCE = 0.01
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def overlapped(work: Callable[[_Item], _Result], items: Iterable[_Item], *, at_once: bool = False) -> list[_Result]:
    """Unless `at_once`, threads start only when the process is seen waiting: on a fast disk they fight for the GIL."""
    waiting = list(enumerate(items))[::-1]
    results: dict[int, _Result] = {}

    def drain() -> None:
        while True:
            try:
                position, item = waiting.pop()
            except IndexError:
                return
            results[position] = work(item)

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            workers = [pool.submit(drain)]
            while waiting and not (at_once or _mostly_waits(workers[0])):
                pass
            workers += [pool.submit(drain) for _ in range(min(THREADS - 1, len(waiting)))]
            for worker in workers:
                worker.result()
        finally:
            waiting.clear()
    return [results[position] for position in range(len(results))]


def _mostly_waits(worker: Future[None]) -> bool:
    used = time.process_time()
    wait([worker], _GLANCE)
    return worker.done() or time.process_time() - used < _GLANCE / 3
