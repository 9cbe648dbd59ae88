"""Finding a job's ranks among this machine's processes."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

# For each launcher: the variables that hold the rank and the number of ranks. The first that is set counts.
_NUMBERING = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|deepspeed|ds|accelerate|accelerate-launch|horovodrun|envkit(-direct)?|tensorboard)"
    r"|torch\.distributed\.(run|launch)|deepspeed\.launcher\.\w+|accelerate\.commands\.\w+|envkit"
    r"|.*from (envkit\.cli|multiprocessing\.resource_tracker) import.*"
)


@dataclass(kw_only=True)
class Found:
    """A Python process that runs the user's program."""

    process: psutil.Process
    variables: dict[str, str]
    number: int = 0
    world_size: int = 0
    workers: list[psutil.Process] = field(default_factory=list)

    @property
    def local_size(self) -> int:
        if re.fullmatch(r"localhost|127\.[\d.]+|::1", self.variables.get("MASTER_ADDR", "")):
            return self.world_size
        names = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
        return next((int(text) for name in names if re.fullmatch(r"\d{1,7}", text := self.variables.get(name, ""))), 0)

    @property
    def run(self) -> str:
        return self.variables.get("MASTER_PORT") or self.variables.get("SLURM_STEP_ID", "")


def family_of(process: psutil.Process) -> list[psutil.Process]:
    """Return the process and all its descendants."""
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def processes_of_job(job_id: str, node: str) -> list[psutil.Process]:
    """Return the user's processes that belong to a Slurm job on this node, which Slurm calls `node`."""
    found: dict[int, psutil.Process] = {}
    for process in psutil.process_iter():
        variables = {} if process.pid in found else _variables(process)
        is_of_job = variables.get("SLURM_JOB_ID") == job_id and variables.get("SLURMD_NODENAME", node) == node
        # The deepspeed launcher starts ranks through ssh, which passes none of Slurm's variables on.
        is_from_ssh = "SLURM_JOB_ID" not in variables and {"SSH_CONNECTION", "RANK"} <= variables.keys()
        with suppress(psutil.Error):
            if (is_of_job or is_from_ssh) and process.uids().real == os.getuid():
                found |= {member.pid: member for member in family_of(process)}
    return list(found.values())


def find_ranks(processes: Iterable[psutil.Process]) -> list[Found]:
    """Return the ranks among the processes, each with the Python processes that it started."""
    programs: dict[int, Found] = {}
    ancestors: dict[int, list[int]] = {}
    for process in sorted(processes, key=lambda process: process.pid):
        with suppress(psutil.Error):
            if is_python(process) and not _is_launcher(process):
                ancestors[process.pid] = [parent.pid for parent in process.parents()]
                programs[process.pid] = Found(process=process, variables=_variables(process))
    ranks: list[Found] = []
    for pid, program in sorted(programs.items(), key=lambda item: len(ancestors[item[0]])):
        owner = next((rank for rank in reversed(ranks) if rank.process.pid in ancestors[pid]), None)
        if owner and _identity(owner) == _identity(program):
            owner.workers.append(program.process)
        else:
            ranks.append(program)
    if any("RANK" in rank.variables for rank in ranks):
        # The others started these, or run beside them.
        ranks = [rank for rank in ranks if "RANK" in rank.variables]
    _number(ranks)
    return ranks


def spawned_ranks(parent: Found) -> list[Found]:
    """Return the ranks that a program started with torch.multiprocessing.spawn, which sets no variables."""
    with suppress(psutil.Error):
        children = sorted(
            (child for child in parent.workers if child.ppid() == parent.process.pid), key=lambda c: c.pid
        )
        return [
            Found(
                process=child,
                variables=parent.variables,
                number=parent.number * len(children) + index,
                world_size=parent.world_size * len(children),
                workers=[worker for worker in family_of(child)[1:] if is_python(worker)],
            )
            for index, child in enumerate(children)
        ]
    return []


def is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # torch renames its threads, so the name of the process is no guide.
        return process.status() != psutil.STATUS_ZOMBIE and os.path.basename(process.exe()).startswith("python")
    return False


def _is_launcher(process: psutil.Process) -> bool:
    words = process.cmdline()[1:]
    if "--multiprocessing-fork" in words:
        return False
    return bool(_LAUNCHER.fullmatch(next((word for word in words if not word.startswith("-")), "")))


def _variables(process: psutil.Process) -> dict[str, str]:
    with suppress(psutil.Error, OSError):
        return process.environ()
    return {}


def _identity(program: Found) -> list[str | None]:
    return [program.variables.get(name) for name in ("LOCAL_RANK", *(rank for rank, _ in _NUMBERING))]


def _number(ranks: list[Found]) -> None:
    # Lightning's first process starts the others with a LOCAL_RANK and no RANK, and has neither itself.
    is_local = any("LOCAL_RANK" in rank.variables and "RANK" not in rank.variables for rank in ranks)
    for index, rank in enumerate(ranks):
        values = {name: int(value) for name, value in rank.variables.items() if re.fullmatch(r"\d{1,7}", value)}
        numbering = next((pair for pair in _NUMBERING if pair[0] in values), None)
        if is_local and (not numbering or len({other.variables.get(numbering[0]) for other in ranks}) < len(ranks)):
            node = values.get("NODE_RANK", values.get("SLURM_NODEID", 0))
            rank.number = node * len(ranks) + values.get("LOCAL_RANK", 0)
        elif numbering:
            rank.number, rank.world_size = values[numbering[0]], values.get(numbering[1], 0)
        else:
            rank.number = index
