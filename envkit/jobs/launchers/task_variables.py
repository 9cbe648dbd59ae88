"""The variables that each task of a step sees."""

import re

from envkit.jobs.batch.allocation import GPU_OPTIONS
from envkit.jobs.shell.expansion import Variables
from envkit.jobs.shell.options import Options
from envkit.jobs.shell.words import TASK_RANK, UNKNOWN, Word

SLURM_RANK_VARIABLES = ("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID")


def task_variables(variables: Variables, srun_options: Options) -> Variables:
    inside = variables.copy()
    inside.per_task = True
    for name in SLURM_RANK_VARIABLES:
        inside.export(name, Word.at(TASK_RANK, 0))
    # If srun is given its own number of nodes or tasks, the job's values of these variables do not hold in its step.
    if srun_options.get("nodes", "ntasks", "ntasks_per_node", "nodelist"):
        for name in ("SLURM_NNODES", "SLURM_NTASKS", "SLURM_NPROCS"):
            inside.values.pop(name, None)
    if srun_options.get(*GPU_OPTIONS):
        for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS"):
            inside.values.pop(name, None)
    for name in re.findall(r"(\w+)=", srun_options.text("export")):
        inside.export(name, Word.at(UNKNOWN, 0))
    return inside
