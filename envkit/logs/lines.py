"""Separates a log line from the prefixes that launchers and log collectors put in front of it."""

import re
from typing import NamedTuple

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07]*\x07|[\x00\x08\ufeff]")
_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,:]\d+)?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_DATE = r"(?:\d{2,4}[-/]\d\d(?:[-/]\d{2,4})?[T _]|(?:[A-Z][a-z]{2} +){1,2}\d\d? )?"
_PREFIX = re.compile(
    "|".join(
        (
            r"\[rank(?P<rank>\d{1,7})\]: ?",  # torch's exception hook
            r"\[(?:default|[a-z_]+)(?P<local>\d{1,4})\]: ?",  # torchrun --tee
            rf"\[{_DATE}{_CLOCK}(?: \d{{4}})?\]:? ?|{_DATE}{_CLOCK}(?: std(?:out|err) [FP])?(?: \||:)?(?:[ \t]|$)",
            r"\[ *\d+\.\d{3,}\] |\d{10}(?:\.\d+)? ",  # a timestamp in seconds
            r" {0,4}(?P<task>\d{1,7}):(?: |$)",  # srun --label
            r"\[(?:\S+@)?\d+,(?P<mpi>\d{1,7})\] ?<std\w+>: ?",  # Open MPI's --tag-output
            r"\[(?P<hydra>\d{1,7})\] ",  # MPICH's -prepend-rank
            r"\((?P<actor>[\w.<> ]*pid=\d+)(?:, ip=(?P<ip>[\w.:]+))?\) ?",  # Ray
            r"\[pod/(?P<pod>[\w.-]+)/[\w.-]+\] ?",  # kubectl logs --prefix
            r"(?P<service>[a-z][\w.-]*[-_]\d+) +\| ?",  # docker compose
            r"(?!python|slurm|line\d|collect2|\S+\.(?:sh|py|sbatch|slurm|error):)"
            r"(?P<host>(?=[\w.-]*\d)[a-z\d][a-z\d_.-]*):(?: |$)",  # pdsh
            r"> ?(?=.)",  # a log quoted in an email or a bug report
        )
    )
)
_HOST_IN_TEXT = re.compile(
    r"([\w.-]+):\d+:\d+ \[\d+\] |\[([a-zA-Z][\w.-]*):\d+(?::\d+)*\] |(?:srun: error): ([\w.-]+): task"
)
_RANK_IN_TEXT = re.compile(r"\bRank (\d{1,7})\]|\(rank (\d{1,7}) in comm|on rank (\d{1,7})\b|process rank (\d{1,7})\b")
_MOST_PREFIXES = 6
_REPEATED_CLASS = re.compile(r"([\w.]{1,80}?(?:Error|Exception))(?:\1|: )*(?:\1|: )(?:: )+")
_TIME_OF_DAY = re.compile(r"(\d\d):(\d\d):(\d\d(?:[.,]\d+)?)")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# What stands before a time of day that is a timestamp, and not a duration: a date, or the start of the line.
_BEFORE_TIME = re.compile(
    r"(?:\d{4}[-/](\d\d)[-/](\d\d)|(\d\d)[-/](\d\d)(?:[-/]\d{2,4})?|\b[IWEF](?:\d{4})?(\d\d?)(\d\d)"
    rf"|({'|'.join(_MONTHS)}) +(\d\d?))[T _-]$|^\[?$"
)
_DAY = 86_400


class Origin(NamedTuple):
    """The process that wrote a line, as far as the line shows it."""

    rank: int | None = None
    host: str = ""
    # The number of the srun task. A task is either one rank, or the launcher of a whole node.
    task: int | None = None
    # Any other label that tells processes apart: a Ray actor, or torchrun's local rank.
    other: str = ""


class Line(NamedTuple):
    """A line of a log, freed of its prefixes."""

    # A progress bar redraws itself with carriage returns, so several lines can have one number.
    number: int
    text: str
    origin: Origin


def time_of(line: str, previous: float | None) -> float | None:
    """Return the line's timestamp as seconds that grow through the year, or None if it has none.

    Many timestamps lack the year, so it is ignored. One that lacks the date takes that of `previous`.
    """
    clock = _TIME_OF_DAY.search(line, 0, 120)
    if not clock or not (date := _BEFORE_TIME.search(line, max(clock.start() - 12, 0), clock.start())):
        return None
    seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if not date.lastindex:
        return (previous or 0) // _DAY * _DAY + seconds
    month, day = date[date.lastindex - 1], int(date[date.lastindex])
    return ((int(month) if month.isdigit() else _MONTHS.index(month) + 1) * 31 + day) * _DAY + seconds


def without_escapes(line: str) -> str:
    return _ESCAPE.sub("", line).rstrip()


def without_repetition(text: str) -> str:
    """Return one copy of an exception that several ranks printed at the same moment, word by word."""
    found = _REPEATED_CLASS.match(text)
    if not found:
        return text
    message = text[found.end() :]
    period = (message + message).find(message, 1)
    return f"{found[1]}: {message[:period] if period > 1 else message}"


def split_prefixes(line: str) -> tuple[Origin, str, bool]:
    """Return who wrote the line, its text without prefixes, and whether torch printed it for an uncaught exception."""
    found: dict[str, str] = {}
    position = 0
    for _ in range(_MOST_PREFIXES):
        if not (match := _PREFIX.match(line, position)):
            break
        position = match.end()
        if match.lastgroup:
            found = {**{name: value for name, value in match.groupdict().items() if value}, **found}
    rank = found.get("rank") or found.get("mpi") or found.get("hydra")
    origin = Origin(
        rank=int(rank) if rank else None,
        host=found.get("host") or found.get("ip") or found.get("pod") or found.get("service") or "",
        task=int(found["task"]) if "task" in found else None,
        other=found.get("actor") or found.get("local") or "",
    )
    return origin, line[position:], "rank" in found


def with_origin_in_text(origin: Origin, body: str) -> Origin:
    """Return the origin with the host or rank that NCCL, MPI or torch names in the text of the line."""
    host, rank = _HOST_IN_TEXT.match(body), _RANK_IN_TEXT.search(body)
    return origin._replace(
        host=host[host.lastindex or 0] if host else origin.host,
        rank=int(rank[rank.lastindex or 0]) if rank and origin.rank is None else origin.rank,
    )
