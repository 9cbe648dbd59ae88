"""Decides whether a log reaches the job's end, or just stops.

Words such as "saved" and "test accuracy" occur all through a job. So they close a log only if its counters have reached
their totals, and its last lines are more than one more turn of a loop.
"""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from envkit.logs.marks import announces_work, is_summary, may_be_summary, says_complete
from envkit.logs.model import Log, LogFile, Mark, Stage, Weight

# Before a time of day, 02/14 is a date.
_FRACTION = re.compile(r"(?<![\d./-])(\d{1,12}) ?(?:/ *| of )(\d{1,12})(?![\d/.]| \d\d:\d\d:)")
_EPOCH = re.compile(r"(?i)epoch\W{0,4}(\d{1,7})\b(?!\.\d)")
# Advice that a library prints, such as Lightning's on "precision", is no summary.
_ADVICE = re.compile(r"\b(?:you|your|please|should|will)\b")
# A last line like this announces work other than saving the results, or starts something that was not printed.
_PROMISES_MORE = re.compile(r"(?i)\b(?!saving|writing)[a-z]+ing\b.*(?:\.\.\.|\u2026)$|(?:[:,]|(?<!\\)\\)$")
# A mark is an ending only if no more than this many ordinary lines follow it.
_LINES_AFTER = {Stage.STEP: 12, Stage.METRIC: 5, Stage.SUMMARY: 8, Stage.EXIT: 60, Stage.COMPLETE: 60}
_LINES_AFTER_SUCCESS = 150
_LINES_AFTER_A_REPEATED_MARK = 3
_MARKS_COMPARED = 2000
# A line that comes this often belongs to a loop, unless many steps lie between. Then it may close each of a few runs.
_TURNS_OF_A_LOOP = 4
_MOST_RUNS = 10
# A loop may print only every so many steps, so its last line need not show the total.
_NEARLY_DONE = 0.9


class _Count(NamedTuple):
    """A counter with its total, such as "epoch 3/10"."""

    done: int
    total: int
    share: float
    epoch: str


class _Loops(Enum):
    """What the last steps show about the loops that they count."""

    UNFINISHED = auto()
    # No total is shown, or only that of an inner loop, which may start again.
    UNKNOWN = auto()
    NEARLY_COMPLETE = auto()
    COMPLETE = auto()


def ending_of(file: LogFile, log: Log) -> Mark | None:
    """Return the line that shows that the job reached its end. None means that the file just stops."""
    marks = _without_lone_steps(file.marks[-_MARKS_COMPARED:])
    steps = [mark for mark in marks if mark.stage is Stage.STEP]
    loops = _state_of_loops(_since_last_break(steps, marks, file), log)
    promises_more = bool(file.last_line and _PROMISES_MORE.search(file.last_line.text.rstrip()[-400:]))
    later_metrics = 0
    for index, mark in reversed(list(enumerate(marks))):
        lines_after = file.end.ordinary - mark.place.ordinary
        if mark.stage is Stage.START or lines_after > _LINES_AFTER_SUCCESS:
            return None
        if mark.stage is Stage.STEP and loops is _Loops.UNFINISHED:
            return None
        if mark.stage is Stage.STEP and loops is _Loops.UNKNOWN and lines_after >= _LINES_AFTER_A_REPEATED_MARK:
            return None
        later_metrics += mark.stage is Stage.METRIC
        if lines_after > min(_LINES_AFTER.get(mark.stage, _LINES_AFTER_SUCCESS), mark.place.ordinary + 3):
            continue
        turns = _turns_before(mark, marks[:index])
        if turns and (_stops_early(mark) or (lines_after <= 1 and _has_closed_runs(mark, marks[:index]))):
            turns = 0
        is_in_loop = turns >= (_TURNS_OF_A_LOOP if mark.stage is Stage.COMPLETE else 1)
        if is_in_loop and lines_after > _LINES_AFTER_A_REPEATED_MARK and mark.stage is not Stage.SUCCESS:
            continue
        if mark.stage is Stage.STEP:
            if mark is steps[-1] and loops is _Loops.COMPLETE:
                return mark
        elif mark.stage in (Stage.SUCCESS, Stage.COMPLETE):
            return mark
        elif steps and mark.place < steps[-1].place:
            continue
        elif mark.stage is Stage.EXIT:
            return mark if later_metrics < _TURNS_OF_A_LOOP else None
        elif not promises_more and _is_closing(mark, loops, len(steps), turns, lines_after):
            return mark
        elif mark.stage is Stage.METRIC and turns >= _MOST_RUNS and loops is not _Loops.COMPLETE:
            # The loop has gone on, so no earlier summary was the last.
            return None
    return None


def _since_last_break(steps: list[Mark], marks: list[Mark], file: LogFile) -> list[Mark]:
    """Return the steps of the last piece of work. A loop that crashed or stopped early is not around the later ones."""
    breaks = [mark.place for mark in marks if _stops_early(mark)]
    breaks += (block.place for block in file.blocks if block.weight is Weight.FATAL)
    last = max((place for place in breaks if steps and place < steps[-1].place), default=None)
    return [step for step in steps if last is None or step.place > last]


def _stops_early(mark: Mark) -> bool:
    return mark.stage is Stage.COMPLETE and "early" in mark.line.text.lower()


def _is_closing(mark: Mark, loops: _Loops, steps: int, turns: int, lines_after: int) -> bool:
    """Tell whether a summary or a metric after the last step closes the log."""
    text = mark.line.text[:400].lower()
    if loops is _Loops.UNFINISHED or _ADVICE.search(text) or announces_work(text) or text.endswith("..."):
        return False
    if loops is _Loops.NEARLY_COMPLETE and "loss" in text and not re.search("test|final", text):
        return False
    if not steps:
        return is_summary(text) and lines_after <= (5 if not turns else 1 if turns < _TURNS_OF_A_LOOP else 0)
    if loops is _Loops.COMPLETE or not turns:
        return may_be_summary(text)
    # A line that comes after nearly every step says nothing about the last one.
    return is_summary(text) and turns < _MOST_RUNS and (turns + 1) * _TURNS_OF_A_LOOP <= steps


def _without_lone_steps(marks: list[Mark]) -> list[Mark]:
    """The steps of a loop repeat. A line such as "best epoch: 7" that stands alone is a summary, and no step."""
    copies = Counter(map(_shape, marks))

    def restaged(mark: Mark) -> Mark:
        if mark.stage is not Stage.STEP or mark.is_bar or copies[_shape(mark)] > 1 or len(marks) == 1:
            return mark
        text = mark.line.text[:400].lower()
        if says_complete(text):
            return mark._replace(stage=Stage.COMPLETE)
        return mark._replace(stage=Stage.SUMMARY) if may_be_summary(text) else mark

    return list(map(restaged, marks))


def _turns_before(mark: Mark, earlier: list[Mark]) -> int:
    """Return how often a line like this came earlier, with more work after it. Other ranks' copies do not count."""
    shape = _shape(mark)
    work = [
        _shape(other) == shape
        for other in earlier
        if _shape(other) == shape or other.stage in (Stage.STEP, Stage.START)
    ]
    turns = sum(is_copy and not is_next_a_copy for is_copy, is_next_a_copy in pairwise(work))
    # With no steps between them, only a long series of different values shows a loop.
    values = len({other.line.text for other in earlier if _shape(other) == shape})
    return max(turns, values if values > 20 and mark.stage in (Stage.SUMMARY, Stage.METRIC) else 0)


def _has_closed_runs(mark: Mark, earlier: list[Mark]) -> bool:
    """Tell whether each earlier line like this was the last of a run, right before the next run started."""
    following = [after for before, after in pairwise(earlier) if _shape(before) == _shape(mark) != _shape(after)]
    return bool(following) and all(after.stage is Stage.START for after in following)


def _state_of_loops(steps: list[Mark], log: Log) -> _Loops:
    if len(steps) > 1 and steps[-2].is_bar and steps[-2].line.number == steps[-1].line.number and not _count(steps[-1]):
        # A message on the line of a progress bar belongs to the step that the bar shows.
        steps = steps[:-1]
    if not steps or not (last := _count(steps[-1])):
        has_no_time_left = bool(steps) and "eta: 0:00:00" in steps[-1].line.text[:400]
        is_last = has_no_time_left or _is_last_epoch(steps, log) or _names_the_total(steps)
        return _Loops.COMPLETE if is_last else _Loops.UNKNOWN
    if last.share < 1:
        return _Loops.UNFINISHED if last.share < _NEARLY_DONE else _Loops.NEARLY_COMPLETE
    counts = list(filter(None, map(_count, steps)))
    if last.done < last.total and min(count.done for count in counts if count.total == last.total) == 1:
        # This loop counts from 1, so it has one more turn to go.
        return _Loops.NEARLY_COMPLETE
    if (last.epoch and int(last.epoch) == last.done) or len(_FRACTION.findall(steps[-1].line.text[:40])) > 1:
        return _Loops.COMPLETE
    totals = [total for total, _ in groupby(count.total for count in reversed(counts))]
    # The loop around this one, such as the epochs around a validation, is among those that printed just before it.
    loops = [[count for count in counts if count.total == total] for total in dict.fromkeys(totals[:3])]
    own, *others = loops
    if any(max(count.share for count in loop) < _NEARLY_DONE and loop[0] != loop[-1] for loop in others):
        return _Loops.UNFINISHED
    is_outermost = not _has_restarted(own) or any(not _has_restarted(loop) and loop[-1].share == 1 for loop in others)
    return _Loops.COMPLETE if is_outermost or _is_last_epoch(steps, log) else _Loops.UNKNOWN


def _names_the_total(steps: list[Mark]) -> bool:
    """Tell whether the last step, which shows no total, has the number at which the only loop has just ended."""
    counts = list(filter(None, map(_count, steps)))
    if not counts or counts[-1].done != counts[-1].total or _has_restarted(counts):
        return False
    # This line may count from 0, although the one with the total counts from 1.
    numbers = f"({counts[-1].total}|{counts[-1].total - 1})"
    return bool(re.search(rf"(?i)(step|iter\w*|epoch)\W{{0,4}}{numbers}\b", steps[-1].line.text[:400]))


def _has_restarted(loop: Sequence[_Count]) -> bool:
    return any(
        later.done < earlier.done or (later.done == earlier.done and later.epoch != earlier.epoch)
        for earlier, later in pairwise(loop)
    )


def _count(step: Mark) -> _Count | None:
    """Return a step's first counter that is not complete, or else its first. Outer loops are printed first."""
    # Counters such as 5,000/5,000 have commas between the thousands.
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", step.line.text[:400])
    epoch = found[1] if (found := _EPOCH.search(text)) else ""
    counts = [
        # Epochs and steps are often counted from 0. A progress bar counts what is complete.
        _Count(done, total, min((done + (not step.is_bar and total > 3)) / total, 1), epoch)
        for done, total in (map(int, found) for found in _FRACTION.findall(text))
        if done <= total > 0
    ]
    return next((count for count in counts if count.share < 1), counts[0] if counts else None)


def _is_last_epoch(steps: list[Mark], log: Log) -> bool:
    """Tell whether the last steps are in the last of the epochs that the job's settings announce."""
    epochs = [int(found[1]) for step in steps[-3:] if (found := _EPOCH.search(step.line.text))]
    planned = {int(fact.value) for fact in log.facts.get("planned-epochs", ())[:20]}
    return bool(epochs) and epochs[-1] > 2 and bool(planned & {epochs[-1], epochs[-1] + 1})


def _shape(mark: Mark) -> str:
    """Return a key that is equal for lines that differ only in their numbers."""
    return _letters(mark.line.text[:120])


@lru_cache(maxsize=_MARKS_COMPARED)
def _letters(text: str) -> str:
    return re.sub(r"[\d\W]+", "", text)[:60]
