"""Sampling a running Slurm job, through a step that runs beside its own."""

import os
import pwd
import re
import socket
from collections.abc import Iterator

import msgspec
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

from envkit import process, python_settings
from envkit.cluster.launchers import this_envkit
from envkit.cluster.wire import Unpacker, pack
from envkit.errors import EnvkitError
from envkit.hang.model import NodeView
from envkit.hang.observing import observe
from envkit.hang.processes import processes_of_job
from envkit.schedulers.slurm.steps import one_task_each, shared_gpus

_SQUEUE_SECONDS = 30
# The time for Slurm to start the step, and for envkit to start from a slow file system.
_START_SECONDS = 90


def observe_job(job_id: str, seconds: float) -> tuple[list[NodeView], list[str]]:
    """Return the view from each node of the job, and the nodes that gave none."""
    number, nodes = _running_job(job_id)
    # The variables of another allocation, in which this command may run, would be read as options.
    variables = {name: value for name, value in os.environ.items() if not re.match("SLURM_(?!CONF)|SRUN_", name)}
    options = [f"--jobid={number}", *one_task_each(nodes), *shared_gpus([]), "--cpus-per-task=1", "--mem=0"]
    options += ["--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--chdir=/", "--input=none"]
    command = ["srun", *options, *this_envkit(), "hang", number, "--on-node", f"--seconds={seconds}"]
    unpacker, views = Unpacker(), []

    def take(line: str) -> None:
        if packet := unpacker.feed(line.encode()):
            views.append(msgspec.convert(packet.document, NodeView))

    outcome = process.run(
        command, timeout=seconds + _START_SECONDS, env=python_settings.hidden(variables), on_line=take
    )
    if not views:
        said = " ".join(process.last_lines(unpacker.other_output(), 2)) or f"it {outcome.ending}"
        raise EnvkitError(
            f"srun could not start envkit inside job {job_id}: {said}. "
            f"Log in to {nodes[0]}, and run: envkit hang --pid PID_OF_THE_LAUNCHER"
        )
    answered = {view.node for view in views}
    return views, [node for node in nodes if node not in answered]


def lines_from_this_node(job_id: str, seconds: float) -> Iterator[bytes]:
    node = node_name()
    return pack(node, observe(processes_of_job(job_id, node), node, seconds))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def _running_job(job_id: str) -> tuple[str, list[str]]:
    """Return the job's own number, which a task of an array has too, and its nodes."""
    shown = process.run(["squeue", "--noheader", "--jobs", job_id, "--format=%A|%T|%u|%N"], timeout=_SQUEUE_SECONDS)
    if shown.status == 127:
        raise EnvkitError("there is no Slurm here. On the job's machine, run: envkit hang --pid PID_OF_THE_LAUNCHER")
    rows = [row for line in shown.output.splitlines() if len(row := line.strip().split("|")) == 4]
    if not rows:
        raise EnvkitError(f"job {job_id} is not running. To see how it ended, run: envkit explain {job_id}")
    if rows[1:]:
        raise EnvkitError(f"{job_id} has {len(rows)} parts. Name one, such as {job_id}_0 or {job_id}+0")
    number, state, user, nodes = rows[0]
    if state != "RUNNING":
        raise EnvkitError(f"job {job_id} is {state.lower()}, so it has no ranks to look at")
    if user != pwd.getpwuid(os.getuid()).pw_name:
        raise EnvkitError(f"job {job_id} belongs to {user}. Only that user can look into it")
    return number, list(NodeSet(nodes, resolver=RESOLVER_NOGROUP))
