"""The folder through which a job's watchers reach each other. Each of them sees only the ranks that it started.

A watcher whose ranks stand still opens a round. Every watcher then writes there what it sees, and the one that opened
the round judges it all. No clock is compared, and no port is opened.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from envkit.files import list_folder, read_small, write_atomically
from envkit.hang.model import NodeView

FOLDER_VARIABLE = "ENVKIT_WATCH_DIR"
DUMP_NAME = "flight_recorder_rank_"
# These are hidden, so that `explain` does not take them for logs.
_WATCHER, _DONE, _ROUND, _END = ".watcher-", ".done", ".round-", "end"


def default_folder(name: str) -> Path:
    """Return a folder that is the same for all watchers of one step of a job."""
    variables = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "LSB_JOBID")
    job = ".".join(os.environ[key].replace("/", "_") for key in variables if os.environ.get(key))
    return Path(os.environ.get(FOLDER_VARIABLE) or "").absolute() / f"envkit-watch-{job or name}"


class Meeting:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._name = folder, name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{_WATCHER}{name}").touch()
        self._first = self._answered = self._rounds()

    def _rounds(self) -> int:
        # A network file system may remember for a minute that a name does not exist. A listing is fresher.
        return sum(name.startswith(_ROUND) for name in list_folder(self.folder))

    def _round(self, number: int) -> Path:
        return self.folder / f"{_ROUND}{number}"

    @property
    def is_asked(self) -> bool:
        return self._rounds() > self._answered

    @property
    def must_end(self) -> bool:
        return self._answered > self._first and _END in list_folder(self._round(self._answered))

    def open_round(self) -> bool:
        """Ask all watchers to look. Return False if another has just done so."""
        try:
            self._round(self._answered + 1).mkdir()
        except FileExistsError:
            return False
        # The answers of an earlier round were read long ago, and each of them is a file of the user's quota.
        for name in list_folder(self._round(self._answered)):
            (self._round(self._answered) / name).unlink(missing_ok=True)
        return True

    def answer(self, view: NodeView) -> None:
        self._answered = max(self._answered + 1, self._rounds())
        write_atomically(self._round(self._answered) / self._name, msgspec.json.encode(view).decode())

    def collect(self, seconds: float, pause: Callable[[float], object]) -> tuple[list[NodeView], list[str], int]:
        """Return the answers, the watchers that gave none in time, and the number of all that ever joined."""
        until, folder = time.monotonic() + seconds, self._round(self._answered)
        while True:
            watchers = [name.removeprefix(_WATCHER) for name in list_folder(self.folder) if name.startswith(_WATCHER)]
            running, answered = [name for name in watchers if not name.endswith(_DONE)], set(list_folder(folder))
            silent = [name for name in running if name not in answered]
            if not silent or time.monotonic() > until:
                break
            pause(0.5)
        views = []
        for name in answered.intersection(running):
            with suppress(msgspec.DecodeError):
                views.append(msgspec.json.decode(read_small(folder / name), type=NodeView))
        return views, silent, len(watchers)

    def dump_path(self, rank: int) -> Path:
        """Return the place for a dump of this round. It is deleted with the round, unless `keep_dumps` is called."""
        return self._round(max(self._answered + 1, self._rounds())) / f"{DUMP_NAME}{rank}"

    def keep_dumps(self) -> bool:
        """Tell whether there are any."""
        dumps = list(self._round(self._answered).glob(f"{DUMP_NAME}*[0-9]"))
        for path in dumps:
            path.replace(self.folder / path.name)
        return bool(dumps)

    def end_job(self) -> None:
        (self._round(self._answered) / _END).touch()

    def leave(self) -> None:
        """The last watcher to leave deletes all but the flight recorder's dumps."""
        with suppress(OSError):
            (self.folder / f"{_WATCHER}{self._name}").rename(self.folder / f"{_WATCHER}{self._name}{_DONE}")
            names = list_folder(self.folder)
            if all(name.endswith(_DONE) for name in names if name.startswith(_WATCHER)):
                for name in names:
                    if name.startswith(_ROUND):
                        shutil.rmtree(self.folder / name, ignore_errors=True)
                    elif name.startswith(_WATCHER):
                        (self.folder / name).unlink(missing_ok=True)
                self.folder.rmdir()
