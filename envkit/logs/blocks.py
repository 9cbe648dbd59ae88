"""Groups the lines of a log into blocks. The lines of each process are followed apart from those of the others."""

import re
from collections import deque
from dataclasses import dataclass, field

from envkit.logs import error_lines
from envkit.logs.chains import continue_message, frames_text, may_continue, replaces
from envkit.logs.lines import (
    Line,
    Origin,
    split_prefixes,
    time_of,
    with_origin_in_text,
    without_escapes,
    without_repetition,
)
from envkit.logs.marks import is_date, stage_of
from envkit.logs.model import Block, Fact, Frame, Log, LogFile, Mark, Naming, Place, Raised, Stage, TaskSpan, Weight
from envkit.logs.runs import OPENING_LINES, RestartFinder
from envkit.logs.signatures import APPLICATION, Tier, table
from envkit.logs.tracebacks import package_of

_TRACEBACK = "Traceback (most recent call"
_FRAME = re.compile(r'File "([^"]*)", line (\d{1,9})(?:, in (\S+))?|^[\u2502|] (\S+):(\d{1,9}) in (\S+)')
_CLASS = r"(?:[A-Za-z_][\w<>]*\.)*"
_EXCEPTION = re.compile(
    rf"{_CLASS}(_?[A-Z]\w*(?:Error|Exception)(?=:| *$)|Exception(?=:|$)|KeyboardInterrupt)|(what)\(\): "
)
_ANY_EXCEPTION = re.compile(rf"{_CLASS}(_?[A-Z][A-Za-z]\w+|\w*(?:error|timeout))(?:\(\w+\))?(?:: |:?$)")
# Ranks that share one stream write over each other, so an exception can start in the middle of a line.
_GLUED_EXCEPTION = re.compile(r"(?<=[\w)^\]])([A-Z][a-z]+(?:[A-Z][a-z]+)*Error): ")
_RAISE = re.compile(rf"raise {_CLASS}([A-Z]\w+)\(")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_IGNORED = re.compile(r"Exception ignored|--- Logging error|Error in atexit|\bW\d{4} |\bWARNING\b")
# What Hydra, multiprocessing and Ray print above the traceback of a process that dies. It has no <module> frame.
_ANNOUNCES_DEATH = re.compile(
    r"Error executing job|^Process \S+:$|with the following error|(?i:un(caught|handled) exc)"
)
_OUTERMOST_FUNCTIONS = ("<module>", "_run_module_as_main")
_CLEANUP_FUNCTIONS = ("_run_finalizers", "__del__", "_exitfunc")
# The rows of a table after its first are no further signs of life.
_TABLE_ROW = re.compile(r"[|\u2502].*[|\u2502]\s*$")
# The stack of a C++ error or of a signal handler, and the rules that launchers draw.
_NATIVE_TRACE = re.compile(r"frame #\d|\[[\w.-]+:\d+\] (?:\[ ?\d+\]|\*\*\*)|\d+ +0x|[-=*]{20}|Exception raised from")
_PYTHON_WARNING = re.compile(r"\.py:\d+: \w+Warning: ")
_BAR_END = re.compile(r".*\w \[[\d:]+[<,][^\]]*\](?= *\S)")
_BAR_COUNT = re.compile(r"^[^|]*\||[\d./]+\w* \[")
_SUMMARY = re.compile(r"(host|rank) +: (\S+)")
_TASKS = re.compile(r"srun: error: ([\w.-]+): tasks? (\d{1,7})(?:-(\d{1,7}))?")
# How many lines are parsed after an error line, and how many after the first line of a traceback.
_LINES_AFTER = 30
_LINES_IN_TRACEBACK = 600
_KEPT_FRAMES = 60
# How many of the lines after an exception may be the rest of its message.
_CONTINUATION = 10
_LONGEST_CHAIN = 8
_MARKS_OF_WORK = 4
_LINES_OF_WORK = 200
_MOST_WRITERS = 50_000
_MOST_FACTS = 5000


@dataclass(kw_only=True, slots=True)
class _Writer:
    """The parser's state for one process."""

    previous: str = ""
    frames: list[Frame] = field(default_factory=list)
    # The number of tracebacks whose exception has not come yet. It exceeds one if ranks mix their lines with no labels.
    open_tracebacks: int = 0
    after_frame: bool = False
    indent: int = 0
    weight: Weight = Weight.ERROR
    in_thread: bool = False
    # The line above the traceback is a logger's error.
    follows_error: bool = False
    # The traceback that is being read, or that was read last.
    block: Block | None = None
    # The next exception belongs to that block: "During handling of the above exception ...".
    is_chained: bool = False
    # The next exception was raised `from` the one before it.
    is_caused: bool = False
    continuation: int = 0


class BlockReader:
    """Reads the lines of one file, and adds what they show to a `Log`."""

    def __init__(self, log: Log, name: str) -> None:
        self._log, self._name = log, name
        self._file = log.files[name] = LogFile()
        self._writers: dict[Origin, _Writer] = {}
        self._order = self._ordinary = self._number = self._summary_until = 0
        self._lines_wanted = OPENING_LINES
        self._restarts = RestartFinder(self._file)
        self._recent: deque[Line] = deque(maxlen=3)
        self._time: float | None = None
        self._dated_order = 0
        self._last_text = ""
        self._bar_count: list[str] | None = None
        # The blocks since the last timestamp. A launcher's report right after them dates them better than that one.
        self._undated: list[Block] = []
        # A line prefix in a format that envkit does not know. It is learned from the text in front of the word
        # "Traceback" on the latest such line.
        self._unknown_prefix: re.Pattern[str] | None = None
        rank = re.search(r"(?:rank[-_.]?|attempt_\d+/)(\d{1,7})\b", name)
        self._own_rank = int(rank[1]) if rank else None

    @property
    def wants_more(self) -> bool:
        """Tell whether the scanner must pass on the next line too, even if it matches no signature."""
        return self._lines_wanted > 0

    @property
    def _place(self) -> Place:
        return Place(self._order, self._ordinary)

    def read(self, number: int, raw: str) -> None:
        if number > self._number + 1:
            # The scanner skipped some lines, and no block reaches across them.
            self._ordinary += number - self._number - 1
            self._writers.clear()
        self._number = number
        self._lines_wanted -= 1
        line = without_escapes(raw)
        if "/" in line and (bar := _BAR_END.match(line)):
            # A progress bar prints no newline, so the next message is on the same line.
            self._read_line(number, bar[0])
            line = line[: len(line) - len(split_prefixes(line)[1])] + line[bar.end() :]
        self._read_line(number, line)

    def close(self, line_count: int) -> None:
        self._file.end, self._file.line_count = self._place, line_count
        # Job scripts often end with the command `date`. Anywhere else, or before any work, a date shows nothing.
        has_worked = len(self._file.marks) >= _MARKS_OF_WORK or self._ordinary >= _LINES_OF_WORK
        if is_date(self._last_text) and has_worked:
            self._file.marks.append(Mark(Stage.EXIT, self._place, Line(self._number, self._last_text, Origin())))

    def _read_line(self, number: int, whole: str) -> None:
        origin, body, is_from_hook = split_prefixes(whole)
        if self._unknown_prefix and (prefix := self._unknown_prefix.match(f"{body} ")):
            body = body[prefix.end() :]
        if not (text := body.lstrip()):
            return
        self._order += 1
        if len(self._writers) > _MOST_WRITERS:
            self._writers.clear()
        writer = self._writers.get(origin) or self._writers.setdefault(origin, _Writer())
        line = Line(number, text, origin._replace(rank=self._own_rank) if origin.rank is None else origin)
        self._file.last_line, self._last_text = line, whole
        time = self._note_time(whole)
        indent = len(body) - len(text)
        if _TRACEBACK in text:
            self._start_traceback(writer, line, body)
        elif text.startswith(_CHAINED):
            writer.is_chained, writer.continuation = True, 0
            writer.is_caused = "direct cause" in text
        elif kind := _exception_kind(writer, text, indent):
            if (single := without_repetition(text)) != text:
                line, whole, kind = line._replace(text=single), single, _exception_kind(writer, single, indent)
            self._add_exception(writer, line, whole, kind, is_from_hook)
        elif self._add_frame(writer, line, indent):
            # The source code in a traceback is no error. But a hint may match where a process was stuck.
            if (naming := self._match(line, whole, "")) and naming.is_hint:
                self._add_block(line, naming, Weight.WARNING)
        else:
            self._read_message(writer, line, whole, time, indent)
        writer.previous = text

    def _note_time(self, whole: str) -> float | None:
        if (time := time_of(whole, self._time)) is not None:
            for block in self._undated:
                if self._ordinary - block.place.ordinary <= 3:
                    block.time = time
            self._time, self._dated_order, self._undated = time, self._order, []
        return time

    def _add_block(self, line: Line, naming: Naming, weight: Weight) -> Block:
        line = line._replace(origin=with_origin_in_text(line.origin, line.text))
        block = Block(file=self._name, place=self._place, line=line, naming=naming, weight=weight, time=self._time)
        block.before = tuple(self._recent)
        self._file.blocks.append(block)
        if self._dated_order != self._order:
            self._undated.append(block)
        if weight > Weight.WARNING:
            self._lines_wanted = max(self._lines_wanted, _LINES_AFTER)
        return block

    def _match(self, line: Line, whole: str, context: str) -> Naming | None:
        """Record the facts that the line shows, and return the cause that it names."""
        naming = None
        for sign, match in table().matches(whole, line.text, context):
            if sign.cause.tier is Tier.FACT:
                placed = line._replace(origin=with_origin_in_text(line.origin, line.text))
                fact = Fact(self._name, self._place, placed, match[1] if match.lastindex else "")
                self._log.facts.setdefault(sign.cause.name, [])[_MOST_FACTS:] = [fact]
            elif not naming:
                naming = Naming(sign.cause, line, sign.pattern, sign.is_hint)
        return naming

    def _start_traceback(self, writer: _Writer, line: Line, body: str) -> None:
        before = body[: body.index(_TRACEBACK)]
        lead = before.strip()
        # A data loader repeats the traceback of its worker as part of the message.
        writer.is_chained |= lead == "Original"
        # IPython puts the exception's class here, and a notebook's runner quotes that traceback in its own exception.
        if _EXCEPTION.fullmatch(lead):
            writer.is_chained, lead = writer.is_chained or writer.continuation > 0, ""
        if not writer.is_chained and not (writer.open_tracebacks and writer.after_frame):
            above = f"{writer.previous[:300]} {lead}".strip()
            writer.in_thread = "Exception in thread" in above
            writer.weight, writer.follows_error = Weight.ERROR, "ERROR" in above
            if writer.in_thread or _IGNORED.search(lead) or _is_ignored(writer.previous):
                writer.weight = Weight.WARNING
            elif _ANNOUNCES_DEATH.search(above):
                writer.weight = Weight.FATAL
            writer.open_tracebacks = 0
        if not writer.open_tracebacks:
            writer.frames = []
            if not (writer.is_chained and writer.block):
                cut = Naming(table().causes["cut-traceback"], line)
                writer.block, writer.is_chained = self._add_block(line, cut, min(writer.weight, Weight.ERROR)), True
        writer.indent = len(before) - len(before.lstrip())
        if 0 < len(lead) < 200 and not lead.startswith(("Original", "\u256d", "traceback :")) and before[-1] in " :]":
            self._learn_prefix(before)
            writer.indent = 0
        writer.open_tracebacks += 1
        writer.after_frame, writer.continuation = True, 0
        self._lines_wanted = _LINES_IN_TRACEBACK

    def _learn_prefix(self, text: str) -> None:
        self._unknown_prefix = re.compile(re.sub(r"\d+", r"\\d+", re.escape(text)))

    def _add_frame(self, writer: _Writer, line: Line, indent: int) -> bool:
        """Add the line to the writer's traceback if it is part of one, and tell whether it is."""
        found = _FRAME.search(line.text)
        if found and not writer.open_tracebacks and writer.previous == "Call stack:" and writer.block:
            # logging prints where it was called from below its own error, and the program carries on.
            writer.open_tracebacks, writer.is_chained, writer.continuation = 1, True, 0
        elif found and not writer.open_tracebacks:
            # The line "Traceback" is absent above a SyntaxError, and from many pasted fragments.
            writer.open_tracebacks, writer.indent, writer.continuation = 1, max(indent - 2, 0), 0
            if found.start() < 200 and line.text[: found.start()].endswith(":   "):
                self._learn_prefix(line.text[: found.start() - 2])
            # A frame with no function is that of a program that does not compile, which is a new process.
            is_beside = writer.block and self._ordinary == writer.block.place.ordinary and (found[3] or found[6])
            if not (writer.block and (writer.is_chained or is_beside)):
                writer.frames, writer.weight, writer.in_thread = [], Weight.ERROR, False
        if found:
            path, number, function = found.group(1, 2, 3) if found[2] else found.group(4, 5, 6)
            is_outermost = not writer.frames or writer.open_tracebacks > 1 or not found[2]
            if function in _CLEANUP_FUNCTIONS and is_outermost:
                writer.weight = Weight.WARNING
            elif (function in _OUTERMOST_FUNCTIONS or not function) and is_outermost and writer.weight is Weight.ERROR:
                # A traceback starts where its exception was caught. So a package has caught and logged this one.
                is_logged = writer.follows_error and function == "<module>" and package_of(path)
                writer.weight = Weight.WARNING if is_logged else Weight.FATAL
            writer.frames.append(Frame(path, int(number), function or ""))
            del writer.frames[_KEPT_FRAMES // 2 : -_KEPT_FRAMES // 2]
            # The traceback of an endless recursion has thousands of lines.
            self._lines_wanted = max(self._lines_wanted, _CONTINUATION)
        elif not writer.open_tracebacks or (indent <= writer.indent and line.text[0] not in "\u2502\u2570"):
            writer.after_frame = False
            return False
        elif writer.frames and not writer.frames[-1].source and line.text[0] != "\u2502":
            writer.frames[-1] = writer.frames[-1]._replace(source=line.text)
        writer.after_frame = True
        return True

    def _add_exception(self, writer: _Writer, line: Line, whole: str, kind: str, is_from_hook: bool) -> None:
        block = writer.block
        # With no traceback of its own, an exception right after another is that of a second rank, or a part of it.
        is_beside = block and writer.continuation and self._ordinary == block.place.ordinary
        if not writer.open_tracebacks and not is_beside and not writer.is_chained:
            writer.frames, writer.in_thread = [], False
            writer.weight = Weight.WARNING if _is_ignored(writer.previous) else Weight.ERROR
        # torch's hook puts the rank before an exception that nothing caught. "what()" follows std::terminate.
        if (is_from_hook or kind in ("what", "KeyboardInterrupt")) and writer.weight is Weight.ERROR:
            writer.weight = Weight.FATAL
        raised = Raised(kind=kind, line=line, frames=list(writer.frames))
        naming = self._match(line, whole, frames_text(raised)) or Naming(APPLICATION, line)
        if block and writer.is_chained:
            only_passes_on = writer.is_caused or kind == "AssertionError"
            if not block.chain or replaces(naming, block.naming, only_passes_on=only_passes_on):
                block.naming = naming
            block.line, block.place = line._replace(origin=with_origin_in_text(line.origin, line.text)), self._place
            block.weight = writer.weight
        else:
            block = writer.block = self._add_block(line, naming, writer.weight)
        block.chain = [*block.chain[:1], *block.chain[1:][-_LONGEST_CHAIN:], raised]
        if writer.in_thread and block.tier >= Tier.APPLICATION:
            # A thread's death does not end its process, but it may be why the process then does nothing.
            block.naming, block.weight = Naming(table().causes["error-line"], line), Weight.ERROR
        elif block.cause.name == "op-never-loaded":
            # An exception in __del__ is usually harmless, but this one shows that the object's __init__ had failed.
            block.weight = Weight.ERROR
        writer.open_tracebacks = max(writer.open_tracebacks - 1, 0)
        # Ray prints a task's own traceback below its RayTaskError.
        writer.is_chained, writer.after_frame = kind == "RayTaskError", writer.open_tracebacks > 0
        if writer.is_chained:
            writer.frames = []
        writer.continuation, writer.is_caused = _CONTINUATION, False
        self._lines_wanted = max(min(self._lines_wanted, _LINES_AFTER * len(self._writers)), _CONTINUATION)

    def _read_message(self, writer: _Writer, line: Line, whole: str, time: float | None, indent: int) -> None:
        """Read a line that is no part of a traceback's frames."""
        text = line.text
        self._note_hosts_and_ranks(line)
        self._restarts.see(text, self._place)
        last = writer.block.chain[-1] if writer.block and writer.block.chain and writer.continuation else None
        naming = self._match(line, whole, f"{frames_text(last)}\n{last.text}" if last else "")
        is_warning = error_lines.is_warning(text)
        # Python prints an indented line of source code below each warning.
        is_python_warning = _PYTHON_WARNING.search(writer.previous if indent == 2 else text)
        is_output = (not naming or is_warning) and not is_python_warning
        stage, is_bar = stage_of(text) if is_output else (None, False)
        if (
            last
            and writer.block
            and not is_warning
            and stage in (None, Stage.START, Stage.SUMMARY)
            and may_continue(naming)
        ):
            writer.continuation -= 1
            continue_message(writer.block, line, naming)
            # After an exception that was handled, this is as likely the program's next output.
            self._ordinary += writer.block.weight is not Weight.FATAL and not naming
            return
        writer.continuation = 0
        if naming:
            is_soft = naming.is_hint or (is_warning and naming.cause.tier not in (Tier.STOPPED, Tier.REPORT))
            weight = Weight.WARNING if is_soft else Weight.FATAL if naming.cause.is_fatal else Weight.ERROR
            self._add_block(line, naming, weight)
            if not is_soft:
                return
        elif stage is not Stage.STEP and error_lines.reports_error(text):
            self._add_block(line, Naming(table().causes["error-line"], line), Weight.ERROR)
            return
        if is_bar:
            # A bar that is drawn again at the same count, as it is when its process exits, is no sign of life.
            count, self._bar_count = self._bar_count, _BAR_COUNT.findall(text)[:2]
            if count and count == self._bar_count:
                return
        if stage:
            self._file.marks.append(Mark(stage, self._place, line, time, is_bar))
        if stage in (Stage.STEP, Stage.METRIC) and not is_bar and writer.open_tracebacks and not writer.frames:
            writer.open_tracebacks, writer.is_chained = 0, False
        is_in_table = not stage and _TABLE_ROW.match(text) and _TABLE_ROW.match(writer.previous)
        if stage is not Stage.EXIT and not (text.startswith("wandb:") or _NATIVE_TRACE.match(text) or is_in_table):
            self._ordinary += 1
            self._recent.append(line)

    def _note_hosts_and_ranks(self, line: Line) -> None:
        if line.text.startswith("Root Cause (first") and not self._log.first_failure:
            self._summary_until = line.number + 8
            self._lines_wanted = max(self._lines_wanted, 8)
        elif line.number <= self._summary_until and (summary := _SUMMARY.match(line.text)):
            self._log.first_failure.setdefault(summary[1], summary[2])
        elif tasks := _TASKS.match(line.text):
            self._log.tasks.append(TaskSpan(tasks[1], int(tasks[2]), int(tasks[3] or tasks[2])))


def _is_ignored(above: str) -> bool:
    """Tell whether the line above a traceback says that Python or the program ignored the exception."""
    # asyncio prints the last of these for a task whose exception nobody asked for.
    return above.startswith(("Exception ignored", "--- Logging error", "Error in atexit", "future: <"))


def _exception_kind(writer: _Writer, text: str, indent: int) -> str:
    """Return the class of the exception that the line states, or "" if it states none."""
    found = _EXCEPTION.match(text)
    if writer.open_tracebacks and not found:
        if writer.after_frame and writer.frames and indent <= writer.indent and not text.startswith("During"):
            found = _ANY_EXCEPTION.match(text)
        if not found and "Error: " in text and '"' not in text[: text.index("Error: ")]:
            found = _GLUED_EXCEPTION.search(text)
        if not found and writer.after_frame and writer.frames and not writer.is_chained and indent <= writer.indent:
            # Some loggers print only the frames and the message: neither "Traceback" nor the exception's class.
            found = _RAISE.match(writer.frames[-1].source) if writer.weight is Weight.FATAL else None
    return found[found.lastindex or 0] if found else ""
