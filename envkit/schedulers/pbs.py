"""PBS. OpenPBS, PBS Professional and Torque share qsub's syntax, so only what all of them refuse is refused here."""

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from envkit.files import read_text
from envkit.schedulers.interface import Argument, Refusal, Scheduler, Setting, Submission

_NEED_A_VALUE = "aAbcCdDeFjJkKlLmMNopPqrRStTuvwW"
_FLAGS = "fGhInVxXz"
_SETTINGS = {"o": "output", "e": "error", "N": "job-name", "q": "partition", "J": "array", "t": "array"}
_SETTINGS |= {"d": "chdir", "w": "chdir", "M": "mail-user", "m": "mail-type", "A": "account"}
_SIZE = (r"(?i)\d+(\.\d+)?[kmgtp]?[bw]?", "a number with a unit, such as 64gb")
_COUNT = (r"\d+", "a whole number")
# For each resource: a pattern for its value, and the same in words. A site may add resources of its own.
_FORMS = {
    "walltime": (r"\d*(:\d*){0,3}(\.\d+)?", "HH:MM:SS"),
    **dict.fromkeys(("mem", "vmem", "pmem"), _SIZE),
    **dict.fromkeys(("ncpus", "ngpus", "mpiprocs", "ompthreads", "ppn", "gpus"), _COUNT),
}
_RESOURCES = (
    *_FORMS,
    "select",
    "nodes",
    "place",
    "filesystems",
    "pvmem",
    "procs",
    "cput",
    "host",
    "ngpu",
    "gpu",
    "gmem",
)
_VARIABLES = """
    ARRAY_ID ARRAY_INDEX ARRAYID ENVIRONMENT GPUFILE JOBCOOKIE JOBDIR JOBID JOBNAME MOMPORT NCPUS NGPUS NODEFILE NODENUM
    NP NUM_NODES NUM_PPN O_HOME O_HOST O_LANG O_LOGNAME O_MAIL O_PATH O_QUEUE O_SHELL O_SYSTEM O_WORKDIR QUEUE SERVER
    TASKNUM VNODENUM WALLTIME
""".split()


class Pbs(Scheduler):
    name = "PBS"
    submit_command = "qsub"
    prefix = "#PBS"
    starts_at_home = True
    submit_folder_variable = "PBS_O_WORKDIR"
    array_variable = "PBS_ARRAY_INDEX"
    job_variables = frozenset(f"PBS_{name}" for name in _VARIABLES)
    without_log_folder = "PBS does not create it, and then cannot deliver the log."
    first_node = '"$(head -n 1 "$PBS_NODEFILE")"'
    start_on_each_node = (
        "start it once on each node of $PBS_NODEFILE, with mpiexec or pbsdsh, and pass that node's rank as --{option}"
    )

    def read_directives(self, arguments: Sequence[Argument]) -> Submission:
        reader = _Reader()
        waiting = list(arguments)
        while waiting:
            reader.read_option(waiting.pop(0), waiting)
        return reader.submission

    def nodes_of_job(self, variables: Mapping[str, str]) -> str:
        # The file has a line for each MPI rank, so a node may be there many times.
        path = variables.get("PBS_NODEFILE")
        return " ".join(dict.fromkeys(read_text(Path(path)).split())) if path else ""


class _Reader:
    def __init__(self) -> None:
        self.submission = Submission()

    def read_option(self, word: Argument, waiting: list[Argument]) -> None:
        """Read one option, and take its value from `waiting` if it is not attached."""
        letter, value = word.text[1:2], word._replace(text=word.text[2:])
        if not word.text.startswith("-") or not letter or letter not in _NEED_A_VALUE + _FLAGS:
            if word.is_known:
                message = f"'{word.text}' is neither an option of qsub nor the value of one."
                fix = "write an option of one letter and its value, such as: -l walltime=1:00:00"
                # What qsub does with a word after the options differs between the kinds of PBS.
                self._refuse(word, word.text, message, fix, is_certain=word.text.startswith("-"))
            waiting[:] = [other for other in waiting if other.line != word.line]
        elif letter in _NEED_A_VALUE:
            if not value.text:
                if not waiting or waiting[0].line != word.line:
                    self._refuse(word, word.text, f"{word.text} has no value, so qsub refuses it.", "give it a value")
                    return
                value = waiting.pop(0)
            if letter == "l":
                for request in value.text.split(","):
                    self._read_request(value._replace(text=request))
            elif letter in _SETTINGS:
                self._set(_SETTINGS[letter], value.text, word)

    def _read_request(self, request: Argument) -> None:
        """Read one item of -l, such as select=2:ncpus=8:ngpus=4, nodes=2:ppn=8:gpus=4 or walltime=1:00:00."""
        name, _, value = request.text.partition("=")
        if name not in ("select", "nodes"):
            self._check_resource(request, name, value)
            return
        if "+" in value or not request.is_known:
            # With several kinds of chunk, the nodes differ.
            self.submission.has_counts = False
        count, *parts = value.partition("+")[0].split(":")
        resources = dict(part.split("=", 1) for part in (count, *parts) if "=" in part)
        for resource, amount in resources.items():
            self._check_resource(request, resource, amount)
        # Unless -l place says otherwise, PBS may put several chunks on one node. The script cannot rely on that.
        self._set("nodes", "1" if "=" in count else count, request)
        if gpus := resources.get("ngpus") or resources.get("gpus"):
            self._set("gpus-per-node", gpus, request)
        if cpus := resources.get("ncpus") or resources.get("ppn"):
            self._set("mincpus", cpus, request)

    def _check_resource(self, word: Argument, name: str, value: str) -> None:
        if not word.is_known:
            return
        if name in _FORMS and not re.fullmatch(_FORMS[name][0], value):
            self._refuse(word, name, f"qsub refuses '{value}' for {name}.", f"give {_FORMS[name][1]}")
        elif name == "mem":
            # PBS counts a size with no unit in bytes.
            self._set("mem", value, word)
        elif name not in _RESOURCES and (similar := difflib.get_close_matches(name, _RESOURCES, 1, cutoff=0.85)):
            message = f"PBS has no resource {name}, unless the site adds it."
            self._refuse(word, name, message, f"write {similar[0]}", is_certain=False)

    def _set(self, name: str, value: str, word: Argument) -> None:
        self.submission.settings.append(Setting(name, value, word.line))

    def _refuse(self, word: Argument, option: str, message: str, fix: str, *, is_certain: bool = True) -> None:
        refusal = Refusal(line=word.line, option=option, message=message, fix=fix, is_certain=is_certain)
        self.submission.refusals.append(refusal)
