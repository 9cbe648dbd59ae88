"""`run --watch`: staying beside a command, and diagnosing it when it stops making progress."""

import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from envkit.errors import EnvkitError
from envkit.hang import places
from envkit.hang.judging import judge
from envkit.hang.meeting import DUMP_NAME, FOLDER_VARIABLE, Meeting, default_folder
from envkit.hang.model import NodeView
from envkit.hang.observing import DEFAULT_SECONDS, observe, start_sampling
from envkit.hang.processes import family_of
from envkit.hang.slurm_job import node_name
from envkit.hang.stacks import WATCHER_VARIABLE, ask
from envkit.packages.versions import NumericVersion
from envkit.report import render

# As for timeout(1).
ENDED_STATUS = 124
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL = 0x80
_LONGEST_PAUSE = 10.0
# The time limit is judged in this many stretches, so that the last activity is known to within one of them.
_STRETCHES = 4
_SAMPLES_PER_STRETCH = 5
_SECONDS_TO_ANSWER = 90.0
_SECONDS_TO_END = 20.0


class _Exited(Exception):
    """The command has ended."""


@dataclass(frozen=True)
class Options:
    # The environment that the command runs in.
    prefix: Path
    minutes: float
    # End the job once it is found stuck.
    ends: bool
    say: Callable[[str], None]


def run_watched(arguments: Sequence[str], variables: Mapping[str, str], options: Options) -> NoReturn:
    """Run the command, and end this process as the command ends: with its exit status, or by the same signal."""
    status = _watch(arguments, variables, options)
    if status < 0:
        # The command has written its own core file, if any.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _watch(arguments: Sequence[str], variables: Mapping[str, str], options: Options) -> int:
    name = f"{node_name()}-{os.getpid()}"
    try:
        meeting = Meeting(default_folder(name), name)
    except OSError as error:
        options.say(
            f"envkit: {error.filename}: {error.strerror}. Set {FOLDER_VARIABLE} to a folder that all nodes share."
        )
        meeting = Meeting(Path(tempfile.mkdtemp(prefix="envkit-watch-")), name)
    token = f"{os.getpid()}-{os.urandom(4).hex()}"
    recorder = _recorder_settings(options.prefix, variables, meeting.folder)
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), variables.get("PYTHONPATH")]))
    # The signals are taken one by one with sigtimedwait, which also tells who sent them.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, (*_FORWARDED, signal.SIGCHLD))
    try:
        child = subprocess.Popen(
            arguments,
            env={**variables, **recorder, WATCHER_VARIABLE: token, "PYTHONPATH": path},
            # Slurm's PMI and a pack's mark of use are open files that the command must inherit.
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, earlier),
        )
        return _Watcher(child, meeting, token, options).run()
    finally:
        meeting.leave()


def _recorder_settings(prefix: Path, variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return the variables that turn the flight recorder on, but for those that the user has set."""
    settings = {
        ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"): "2000",
        ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"): str(folder / DUMP_NAME),
        ("TORCH_NCCL_DUMP_ON_TIMEOUT",): "1",
    }
    # An older torch reads only the second name of each pair, and a newer one warns of it on every rank.
    records = prefix.glob("lib/python*/site-packages/torch-*-info")
    is_new = any(NumericVersion.parse(record.name.removeprefix("torch-")) >= (2, 9) for record in records)
    return {
        name: value
        for names, value in settings.items()
        if variables.keys().isdisjoint(names)
        for name in (names[:1] if is_new else names)
    }


class _Watcher:
    def __init__(self, child: "subprocess.Popen[bytes]", meeting: Meeting, token: str, options: Options) -> None:
        self._child, self._meeting, self._token, self._options = child, meeting, token, options
        self._limit = options.minutes * 60
        self._node = node_name()
        # What was last written to the log. The same is not written twice in a row.
        self._reported: object = None
        self._has_ended_it = False

    def run(self) -> int:
        with suppress(_Exited):
            try:
                self._watch()
            except (OSError, EnvkitError, psutil.Error) as error:
                # A full quota or the like must not cost the user the job.
                self._options.say(f"envkit: stopped watching, and the job goes on: {error}")
            while True:
                self._pause(_LONGEST_PAUSE)
        return ENDED_STATUS if self._has_ended_it else self._child.returncode

    def _watch(self) -> None:
        last_progress = time.monotonic()
        while not self._has_ended_it:
            if not self._stands_still():
                last_progress, self._reported = time.monotonic(), None
            elif time.monotonic() - last_progress >= self._limit and self._meeting.open_round():
                self._judge()
                last_progress = time.monotonic()

    def _family(self) -> list[psutil.Process]:
        return family_of(psutil.Process(self._child.pid))

    def _stands_still(self) -> bool:
        """Sample for one stretch, and tell whether some rank did nothing in it. Answer other watchers meanwhile."""
        samplers = start_sampling(self._family(), self._node)
        until = time.monotonic() + self._limit / _STRETCHES
        pause = min(self._limit / _STRETCHES / _SAMPLES_PER_STRETCH, _LONGEST_PAUSE)
        while time.monotonic() < until and not self._has_ended_it:
            for sampler in samplers:
                sampler.sample()
            # Even pauses could keep step with the training loop, and always find it in the same place.
            self._pause(pause * random.uniform(0.5, 1.5))
            if self._meeting.is_asked:
                self._answer()
            if self._meeting.must_end:
                self._end()
        with suppress(psutil.Error):
            if not samplers and any(member.name() == "srun" for member in self._family()):
                raise EnvkitError("the ranks that srun starts cannot be seen from here. Write: srun envkit run --watch")
        return any(map(places.may_be_stuck, (sampler.result() for sampler in samplers)))

    def _answer(self) -> NodeView:
        view = observe(self._family(), self._node, min(DEFAULT_SECONDS, self._limit), self._pause)
        if any(map(places.may_be_stuck, view.ranks)):
            for rank in view.ranks:
                with suppress(OSError):
                    ask(rank.process.pid, self._token, str(self._meeting.dump_path(rank.number)), 5)
        self._meeting.answer(view)
        return view

    def _judge(self) -> None:
        own = self._answer()
        views, silent, joined = self._meeting.collect(_SECONDS_TO_ANSWER, self._pause)
        # Watchers that do not share the folder never meet. Their ranks are then unseen, and not dead.
        most = max((max(len(view.ranks), rank.local_size) for view in views for rank in view.ranks), default=0)
        is_whole = all(joined * most >= rank.world_size for rank in own.ranks)
        nodes = sorted({name.rpartition("-")[0] for name in silent})
        report = judge(views, source="this job", silent=nodes, is_whole=is_whole)
        said = [(finding.rule, finding.subject) for finding in report.findings]
        is_stuck = not report.ok
        is_moving = all(check.status == "passed" for check in report.checks)
        if said and said != self._reported and not is_moving:
            self._options.say(f"envkit: a rank on {self._node} has made no progress for {self._options.minutes:g} min.")
            for line in render(report, "text").splitlines():
                self._options.say(line)
            if is_stuck and self._meeting.keep_dumps():
                self._options.say(f"envkit: to read the flight recorder: envkit explain {self._meeting.folder}")
        self._reported = said
        if is_stuck and self._options.ends:
            self._options.say("envkit: ending the job, because of --end-on-hang.")
            self._meeting.end_job()
            self._end()

    def _end(self) -> None:
        self._has_ended_it, family = True, self._family()
        for number in (signal.SIGTERM, signal.SIGCONT):
            for member in family:
                with suppress(psutil.Error):
                    member.send_signal(number)
        until = time.monotonic() + _SECONDS_TO_END
        while any(map(_is_alive, family)) and time.monotonic() < until:
            time.sleep(0.1)
        for member in family:
            with suppress(psutil.Error):
                member.kill()

    def _pause(self, seconds: float) -> None:
        """Wait, and pass signals on to the command. Raise `_Exited` as soon as it has ended."""
        until = time.monotonic() + seconds
        while self._child.poll() is None:
            received = signal.sigtimedwait((*_FORWARDED, signal.SIGCHLD), max(until - time.monotonic(), 0))
            if not received:
                return
            # A terminal sends Ctrl-C to the command too, and a second one would cut its cleanup short.
            if received.si_signo != signal.SIGCHLD and received.si_code != _SI_KERNEL:
                self._child.send_signal(received.si_signo)
        raise _Exited


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
