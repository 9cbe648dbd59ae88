"""Starting one task on each node of the running job, with all of the GPUs that the job has there."""

import os
import re
from collections.abc import Mapping, Sequence

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from ClusterShell.RangeSet import RangeSet

from envkit import process

_TIMEOUT_SECONDS = 10
# `scontrol --details` prints one such line for each group of equal nodes. Before Slurm 20 the key is GRES_IDX.
_NODE_GROUP = re.compile(r"^ +Nodes=(\S+) .*\bGRES(?:_IDX)?=(\S*)", re.MULTILINE)
_GPU_NUMBERS = re.compile(r"(?:^|,)gpu(?::[^(,]*)?\(IDX:([\d,-]+)\)")
# srun reads these variables as options. They describe the job's own tasks, and conflict with one task on each node.
_LAYOUT_VARIABLES = frozenset(
    """SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES SLURM_DISTRIBUTION
    SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK SLURM_GRES SLURM_TRES_PER_TASK
    SLURM_GPU_BIND SLURM_TRES_BIND SLURM_CPU_BIND SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_CPUS_PER_GPU
    SLURM_HOSTFILE SLURM_EXACT SLURM_OVERLAP SLURM_LABELIO SLURM_STDOUTMODE SLURM_STDINMODE""".split()
)


def gpus_of_job(job_id: str) -> dict[str, int] | None:
    """Return the number of GPUs that the job has on each of its nodes, or None if Slurm does not say."""
    shown = process.run(["scontrol", "--details", "show", "job", job_id], timeout=_TIMEOUT_SECONDS)
    return read_gpu_counts(shown.output, job_id) if shown.ok else None


def read_gpu_counts(output: str, job_id: str) -> dict[str, int] | None:
    # For the first task of an array, and for a heterogeneous job, scontrol lists the other parts too.
    records = (record for record in re.split(r"(?m)^(?=JobId=)", output) if record.startswith(f"JobId={job_id} "))
    counts = {
        node: sum(len(RangeSet(numbers)) for numbers in _GPU_NUMBERS.findall(resources))
        for nodes, resources in _NODE_GROUP.findall(next(records, ""))
        for node in NodeSet(nodes, resolver=RESOLVER_NOGROUP)
    }
    return counts or None


def without_task_layout(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _LAYOUT_VARIABLES}


def one_task_each(nodes: Sequence[str]) -> list[str]:
    """Return the options of srun for one task on each of these nodes."""
    return [
        f"--nodes={len(nodes)}",
        f"--ntasks={len(nodes)}",
        "--ntasks-per-node=1",
        f"--nodelist={','.join(nodes)}",
        "--cpu-bind=none",
        "--export=ALL",
        "--job-name=envkit",
    ]


def all_gpus(counts: Sequence[int]) -> list[str]:
    """Return the options of srun that give a step all these GPUs, one count for each node.

    A step with no GPU option inherits the job's, which may mean one GPU for each task, or all nodes' GPUs on one.
    """
    if len(set(counts)) > 1:
        # With --overlap, Slurm 22.05 gives such a step only one GPU on each node but the last.
        return [f"--gpus={sum(counts)}"]
    return shared_gpus(counts)


def shared_gpus(counts: Sequence[int]) -> list[str]:
    """Return the options for a step that runs beside others, with as many GPUs as each of its nodes can give."""
    fewest = min(counts, default=0)
    return ["--overlap", f"--gres=gpu:{fewest}" if fewest else "--gres=none"]


def gpus_of_step() -> tuple[str, ...]:
    """Return the numbers of the GPUs that Slurm has given this task."""
    return tuple(filter(None, os.environ.get("SLURM_STEP_GPUS", "").split(",")))
