"""Tells apart the runs in a log that was appended to, as nohup.out is. Only the last run shows how the job ended."""

import re
from collections import Counter
from collections.abc import Iterator

from envkit.logs.model import Block, LogFile, Place, Weight
from envkit.logs.signatures import Tier

_DIGITS = re.compile(r"\d+")
_JOB = re.compile(r"\*\*\* JOB (\S+) ON")
# A log's first lines are always parsed, to recognise a second run by them: by the very first, or by several others.
OPENING_LINES, _RECURRING_LINES = 20, 3
# A shorter line, such as a row of dashes, also occurs in the middle of a run.
_SHORTEST_OPENING = 15
# After a job was stopped, this many lines of progress that no buffer can have held back show that it was started again.
_STEPS_OF_A_NEW_RUN = 20
# These show a process that is starting. One that is being stopped raises all sorts of exceptions, but not these.
FAULTS_AT_START = ("module-not-found", "program-syntax", "name-not-found")


class RestartFinder:
    """Finds where a log's first lines come again, after a process has died or was stopped."""

    def __init__(self, file: LogFile) -> None:
        self._file = file
        self._first = ""
        # The other lines at the log's start. Those that repeat before any death are a loop's, or other ranks'.
        self._opening: Counter[str] = Counter()
        self._recurred: set[str] = set()
        self._blocks_seen = 0
        self._has_death = self._had_death = False

    def see(self, text: str, place: Place) -> None:
        """Take note of a line that is no part of a traceback."""
        new, self._blocks_seen = self._file.blocks[self._blocks_seen :], len(self._file.blocks)
        self._has_death |= any(block.weight is Weight.FATAL or block.tier is Tier.STOPPED for block in new)
        self._had_death |= self._has_death
        shape = _shape(text)
        if not self._had_death:
            is_opening = place.order <= OPENING_LINES and sum(map(str.isalpha, shape)) >= _SHORTEST_OPENING
            if is_opening or shape in self._opening:
                self._opening[shape] += 1
            self._first = shape if is_opening and place.order == 1 else self._first
        elif self._has_death and (shape == self._first or self._opening[shape] == 1):
            self._recurred.add(shape)
            if shape == self._first or len(self._recurred) == _RECURRING_LINES:
                self._file.restarts.append(place)
                self._has_death, self._recurred = False, set()


def _shape(text: str) -> str:
    return _DIGITS.sub("", text[:200])[:100]


def of_last_run(failures: list[Block], file: LogFile) -> list[Block]:
    """Return a file's failures without those of earlier runs, if the last run has a failure of its own."""
    stops = [(block, found[1]) for block in file.blocks if (found := _JOB.search(block.line.text))]
    starts = [*file.restarts[-1:], *(block.place for block, job in stops if job != stops[-1][1])]
    starts += [*_after_edits(failures), *_after_stops(failures, file)]
    if not starts:
        return failures
    start = max(starts)
    last = [block for block in failures if block.place > start]
    causes = [block for block in last if block.tier < Tier.LINK or block.tier is Tier.STOPPED]
    programs = {block.frames[0].path for block in failures if block.place <= start and block.frames}
    # Another program is the next command of the same job, and may have failed only because the first one did.
    is_next_command = bool(causes and causes[0].frames and programs and causes[0].frames[0].path not in programs)
    return last if causes and not is_next_command else failures


def _after_edits(failures: list[Block]) -> Iterator[Place]:
    """Yield where each run starts that had an edited program: the line that a traceback begins with has moved."""
    numbers: dict[tuple[str, str], int] = {}
    previous = Place(0, 0)
    for block in failures:
        if block.weight is Weight.FATAL and block.frames and (top := block.frames[0]).source:
            if numbers.get((top.path, top.source), top.number) != top.number:
                yield previous
            numbers[top.path, top.source] = top.number
        previous = block.place


def _after_stops(failures: list[Block], file: LogFile) -> Iterator[Place]:
    """Yield the place of the last Ctrl-C or cancellation after which the job ran again, and then failed."""
    last_death = next((block for block in reversed(failures) if block.frames and block.tier <= Tier.SIGNAL), None)
    stops = [
        block for block in failures if block.tier is Tier.STOPPED and last_death and block.place < last_death.place
    ]
    if last_death and stops and last_death.cause.name in FAULTS_AT_START:
        yield stops[-1].place
    elif last_death and stops:
        between = (mark for mark in file.progress if stops[-1].place < mark.place < last_death.place)
        if sum(mark.is_bar or mark.time is not None for mark in between) >= _STEPS_OF_A_NEW_RUN:
            yield stops[-1].place
