"""Decides which errors the job survived. An error that it survived is no failure."""

import re
from bisect import bisect_right
from collections import Counter
from itertools import islice

from envkit.logs.endings import ending_of
from envkit.logs.model import Block, Log, LogFile, Mark, Stage, Weight
from envkit.logs.runs import FAULTS_AT_START, OPENING_LINES, of_last_run
from envkit.logs.signatures import Tier

# To judge an error, look at no more than this many marks after it, so that a huge log stays fast.
_LOOKED_AHEAD = 60
# This many steps after a process died show that another took its place. Other nodes may print a few before they notice.
_STEPS_OF_A_NEW_RUN = 20
# A program that prints this many ordinary lines after an error has carried on.
_LINES_OF_CARRYING_ON = 30
_LINES_OF_A_NEW_RUN = 200
_LINES_AFTER_A_MINOR_ERROR = 2
_TIMES_OF_A_HABIT = 3
_COPIES_OF_A_LOOP = 100
_DIGITS = re.compile(r"\d+")


def failures_of(log: Log) -> list[Block]:
    """Return the errors that the job did not survive, file by file."""
    has_report = any(block.tier is Tier.REPORT for block in log.blocks)
    endings = {name: ending_of(file, log) for name, file in log.files.items()}
    failures = []
    for name, file in log.files.items():
        ended_elsewhere = not has_report and any(mark for other, mark in endings.items() if other != name)
        judge = _Judge(file, has_ending=bool(endings[name]), ended_elsewhere=ended_elsewhere)
        errors = _not_survived([block for block in file.blocks if block.weight > Weight.WARNING], judge)
        failures += of_last_run(errors, file)
    return failures


def _not_survived(errors: list[Block], judge: "_Judge") -> list[Block]:
    """Return the failures. A message that the job has survived several times did not end it the last time either."""
    survived: Counter[str] = Counter()
    # An unnamed error that comes very often before the job's ending is that of a loop which has gone on.
    copies = Counter(_shape(block) for block in errors if block.cause.name == "error-line" and not block.chain)
    failures: list[Block] = []
    for block in errors:
        is_message = block.weight is Weight.ERROR and not block.chain and block.tier >= Tier.APPLICATION
        shape = _shape(block) if is_message else ""
        is_habit = survived[shape] >= _TIMES_OF_A_HABIT or (copies[shape] >= _COPIES_OF_A_LOOP and judge.has_ending)
        if (shape and is_habit) or judge.survived(block):
            survived[shape] += 1
            if block.weight is Weight.FATAL and block.cause.name in FAULTS_AT_START:
                # A new process started here, and the job went on even after that one. So it outlived the earlier ones.
                failures.clear()
        else:
            failures.append(block)
    return failures


def _shape(block: Block) -> str:
    return _DIGITS.sub("", block.line.text[:200])


class _Judge:
    """Judges the errors of one file by what follows them in it."""

    def __init__(self, file: LogFile, *, has_ending: bool, ended_elsewhere: bool) -> None:
        self._file, self.has_ending = file, has_ending
        # Another file of the job, such as its standard output, shows that it reached its end.
        self._ended_elsewhere = ended_elsewhere
        self._progress = file.progress
        self._completions = [mark for mark in file.marks if mark.stage in (Stage.COMPLETE, Stage.SUCCESS)]
        self._summaries = [mark for mark in file.marks if mark.stage is Stage.SUMMARY][-3:]
        # wandb reports success only for a process that has not raised an exception.
        successes = [mark.place for mark in file.marks[-_LOOKED_AHEAD:] if "to finish... (success)" in mark.line.text]
        self._new_runs = [*file.restarts[-1:], *successes]
        self._reports = [block for block in file.blocks if block.tier is Tier.REPORT]
        self._stops = [block for block in file.blocks if block.tier is Tier.STOPPED]

    def survived(self, block: Block) -> bool:
        start = bisect_right(self._progress, block.place, key=lambda mark: mark.place)
        later = self._progress[start : start + _LOOKED_AHEAD]
        if block.weight is Weight.FATAL:
            return self._was_replaced(block, later)
        return self._carried_on(block, later)

    def _is_complete_after(self, block: Block) -> bool:
        return bool(self._completions) and self._completions[-1].place > block.place

    def _has_succeeded_before(self, block: Block) -> bool:
        """Tell whether a message belongs to the scheduler's epilogue, which has reported the job as completed."""
        last = self._completions[-1] if self._completions else None
        is_state = last and last.stage is Stage.SUCCESS and re.search(r"State\W+COMPLETED", last.line.text)
        return bool(last and is_state and 0 <= block.place.ordinary - last.place.ordinary <= _LINES_OF_CARRYING_ON)

    def _has_success_of_job(self) -> bool:
        """Tell whether LSF's last report is one of success. It appends the report of each job to the same file."""
        return self._completions[-1].line.text.strip() == "Successfully completed."

    def _was_replaced(self, block: Block, later: list[Mark]) -> bool:
        """Tell whether the job went on without a process that died: with a restart, or with its next command."""
        if block.tier is Tier.STOPPED:
            if not self._is_complete_after(block):
                # A job that was requeued, or started again by hand, appends to the same log.
                return len(later) >= _LOOKED_AHEAD and (self.has_ending or self._stops[-1] is not block)
            if self._has_success_of_job():
                return True
        # A process that had not begun its work has no output left in a buffer. Nor is a new run's output its own.
        died_at_once = not block.frames and block.tier is Tier.APPLICATION and block.place.ordinary < OPENING_LINES
        is_followed = died_at_once or any(place > block.place for place in self._new_runs)
        is_reported = bool(self._reports) and self._reports[-1].place.ordinary > block.place.ordinary + OPENING_LINES
        lines_after = self._file.end.ordinary - block.place.ordinary
        if is_followed and self.has_ending and not is_reported and lines_after >= _LINES_OF_A_NEW_RUN:
            return True
        # A process that did not compile, or died while it was importing, had printed no steps.
        if block.frames and block.frames[0].function and not block.frames[0].source.startswith(("import ", "from ")):
            # Python flushes standard output when it exits, which is after the traceback. So earlier steps can stand
            # below it. Only those count that cannot have come from that buffer.
            index = bisect_right(self._reports, block.place.order - 1, key=lambda report: report.place.order)
            death = self._reports[index].place if index < len(self._reports) else self._file.end
            death = min([death, *(place for place in self._file.restarts if place > block.place)])
            if not (self._stops and self._stops[-1].place > block.place):
                later = [mark for mark in later if mark.place > death or _is_provably_later(mark, block)]
        steps = len({mark.line.text for mark in later})
        return steps >= (3 if self._is_complete_after(block) else _STEPS_OF_A_NEW_RUN)

    def _carried_on(self, block: Block, later: list[Mark]) -> bool:
        """Tell whether a process went on after it had printed an error."""
        own_steps = (mark for mark in later if _may_be_same_process(block, mark))
        if len(list(islice(own_steps, 2))) == 2:
            return True
        lines_after = self._file.end.ordinary - block.place.ordinary
        is_reported = bool(self._reports) and self._reports[-1].place > block.place
        if is_reported and not block.cause.is_minor:
            return False
        if not block.chain and self._has_succeeded_before(block):
            return True
        # One summary may come from a `finally` clause or from the job script. Several show that the program went on.
        if self._is_complete_after(block) or (len(self._summaries) == 3 and self._summaries[0].place > block.place):
            return True
        # Errors while a program shuts down do not undo its work.
        is_after_work = bool(self._completions) and not self._file.has_progress_after(self._completions[-1].place)
        if block.cause.is_minor:
            return lines_after > _LINES_AFTER_A_MINOR_ERROR or bool(later) or is_after_work or self._ended_elsewhere
        if self._ended_elsewhere and not (block.chain and self._progress):
            return True
        return lines_after > _LINES_OF_CARRYING_ON or (is_after_work and block.tier >= Tier.LINK)


def _is_provably_later(mark: Mark, block: Block) -> bool:
    # Python's logging writes to standard error, or flushes each line. So a line with a timestamp was seldom held back.
    return mark.is_bar or (mark.time is not None and block.time is not None and mark.time >= block.time)


def _may_be_same_process(block: Block, mark: Mark) -> bool:
    pairs = ((block.origin.rank, mark.line.origin.rank), (block.origin.task, mark.line.origin.task))
    return not block.chain or all(None in pair or pair[0] == pair[1] for pair in pairs)
