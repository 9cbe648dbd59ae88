"""Finds and opens logs: files, folders and standard input, compressed or not."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple, cast

from envkit.errors import EnvkitError, InputError
from envkit.files import STDIN, display_name

MAX_FILES = 10_000
_DECOMPRESSORS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_LOG_NAME = re.compile(r"(\.(out|err|log|txt|[oe]\d*)|std(out|err)|^[^.]*)(\.\d+)*(\.(gz|bz2|xz))?$", re.IGNORECASE)
_JOB_SUFFIXES = (".out", ".err", ".log")
_JOB_LOG_NAME = re.compile(r"\.(out|err|log|[oe]\d+)$")
# Slurm's and PBS's default names, or a number of five digits or more that is not a date, a rank's or a node's.
_JOB_ID = re.compile(
    r"slurm-(\d+(?:_\d+)?)|\.[oe](\d+)$"
    r"|(?<![A-Za-z\d])(?<!rank[-_.])(?<!node[-_.])(?<!pid[-_.])"
    r"(?!20\d\d[01]\d[0-3]\d\D)(\d{5,10}(?:_\d{1,4})?)(?![A-Za-z\d])"
)
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])


class LogPath(NamedTuple):
    path: Path
    # The user named the file itself, and not only its folder.
    was_named: bool


class NotText(InputError):
    """A file is binary. That is an error if the user named the file, but not if it was found in a folder."""


def files_in(folder: Path, not_logs: Collection[Path]) -> list[Path]:
    found: list[Path] = []
    # Let listdir raise if the folder is unreadable. os.walk would silently treat it as empty.
    os.listdir(folder)
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        named = (Path(parent, name) for name in sorted(names) if _LOG_NAME.search(name))
        found += [path for path in named if path not in not_logs]
        if len(found) > MAX_FILES:
            raise InputError(folder, f"holds more than the limit of {MAX_FILES:,} logs")
    if not (found := [path for path in found if os.path.isfile(path)]) and not not_logs:
        raise InputError(folder, "holds no logs: no file ends in .out, .err, .log or .txt")
    return found


def expand(paths: Sequence[Path], not_logs: Collection[Path] = ()) -> list[LogPath]:
    """Return each file to read. For a named .out file, its .err file is read too."""
    paths = [path for path in paths if path not in not_logs]
    named = {path: True for path in paths if path == STDIN or not os.path.isdir(path)}
    others = [file for path in paths if path not in named for file in files_in(path, not_logs)]
    others += [err for path in named if path.suffix == ".out" and os.path.isfile(err := path.with_suffix(".err"))]
    return [LogPath(*item) for item in (dict.fromkeys([*named, *others], False) | named).items()]


def by_job(files: Sequence[LogPath]) -> dict[str, list[LogPath]]:
    """Return the files of each job, by the job ids in their names. With fewer than two ids, all are one job's."""
    ids = {file: _job_id(file.path) for file in files}
    if len(set(filter(None, ids.values()))) < 2:
        return {"": list(files)}
    jobs: dict[str, list[LogPath]] = {}
    for file in sorted(files, key=lambda file: [int(number) for number in re.findall(r"\d+", ids[file])]):
        if ids[file] or file.was_named or file.path.suffix in _JOB_SUFFIXES:
            # A dot in the name of a check would make it one of a group.
            jobs.setdefault(ids[file] or str(file.path.with_suffix("")).replace(".", "_"), []).append(file)
    return jobs


def _job_id(path: Path) -> str:
    """Return the job id in a file's name, or else in its folder's."""
    found = _JOB_ID.search(path.name) or _JOB_ID.search(path.parent.name)
    return found[found.lastindex or 0] if found else ""


def newest_job(folder: Path) -> list[Path]:
    """Return the logs of the job that last wrote to the folder itself."""
    logs = [path for path in folder.iterdir() if _JOB_LOG_NAME.search(path.name) and os.path.isfile(path)]
    if not logs:
        raise EnvkitError("this folder holds no job's log (.out, .err or .log); name a log or a job id")
    # A scheduler's log is likelier to be meant than some tool's, such as install.log.
    newest = max(logs, key=lambda path: (bool(_JOB_ID.search(path.name)), path.stat().st_mtime))
    job = _JOB_ID.search(newest.name) and _job_id(newest)
    return sorted(path for path in logs if (_job_id(path) == job if job else path.stem == newest.stem))


@contextlib.contextmanager
def open_log(path: Path) -> Iterator[IO[bytes]]:
    """Open a log for reading. Compressed logs are decompressed, and UTF-16 is converted to UTF-8."""
    name = display_name(path)
    try:
        with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as raw:
            opener = next((opener for magic, opener in _DECOMPRESSORS.items() if raw.peek().startswith(magic)), None)
            stream = BufferedReader(opener(raw)) if opener else raw  # type: ignore[operator]
            head = stream.peek()
            if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                yield cast(IO[bytes], codecs.EncodedFile(stream, "utf-8", "utf-16", "replace"))
            elif len(head.translate(None, _CONTROL_BYTES)) < len(head) * 0.95 - 8 or head[:4] == b"\x7fELF":
                raise NotText(name, "is a binary file, not a log")
            else:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise InputError(name, f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
