"""`envkit hang`."""

import os
from collections.abc import Callable

import psutil

from envkit.errors import EnvkitError
from envkit.hang.judging import judge
from envkit.hang.observing import DEFAULT_SECONDS, observe
from envkit.hang.processes import family_of
from envkit.hang.slurm_job import node_name, observe_job
from envkit.rules import Report
from envkit.schedulers.slurm.records import JOB_ID


def hang(
    job_id: str | None = None,
    *,
    pid: int | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Sample the ranks of a running Slurm job, or those below a process of this machine. The job is only read."""
    if (job_id is None) == (pid is None):
        raise EnvkitError("name either a Slurm job or a launcher, as in: envkit hang 12345, or envkit hang --pid 6789")
    if job_id is not None and not JOB_ID.fullmatch(job_id):
        raise EnvkitError(
            f"'{job_id}' is not the id of a Slurm job. For a log or a folder of dumps, run envkit explain"
        )
    if job_id is not None:
        progress(f"sampling job {job_id} for up to {seconds:g} s")
        views, silent = observe_job(job_id, seconds)
        return judge(views, source=f"job {job_id}", silent=silent)
    try:
        launcher = psutil.Process(pid)
        if os.getuid() not in (0, launcher.uids().real):
            raise EnvkitError(f"process {pid} belongs to {launcher.username()}. Only that user can look into it")
    except (psutil.Error, ValueError, OverflowError):
        raise EnvkitError(f"there is no process {pid} on this machine") from None
    progress(f"sampling process {pid} and its children for up to {seconds:g} s")
    view = observe(family_of(launcher), node_name(), seconds)
    # A rank that is missing may run on another machine, or beside this process and not below it.
    has_all = all(rank.local_size == rank.world_size and rank.process.pid != pid for rank in view.ranks)
    return judge([view], source=f"process {pid}", is_whole=has_all)
