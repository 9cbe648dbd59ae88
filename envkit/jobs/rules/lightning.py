"""Checking a Lightning program under Slurm. There it starts no ranks itself, and expects a task for each device."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Spawner
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.rules.rank_counts import GPUS_LEFT_IDLE
from envkit.rules import Finding, Fix
from envkit.rules.shared import RENDEZVOUS_TIMEOUT
from envkit.schedulers.known import SLURM
from envkit.wording import counted

_IMPORTS_LIGHTNING = r"(?m)^\s*(?:import|from) (?:pytorch_)?lightning\b"
# Each of these makes Lightning ignore Slurm.
_HIDES_SLURM = r"SLURM_JOB_NAME\W{0,3}=|unset .*SLURM|LightningEnvironment|SLURMEnvironment\.detect|pop\(.SLURM"


def check_lightning(context: LaunchContext) -> Iterator[Finding]:
    script, launch, program = context.script, context.launch, context.program
    if script.scheduler is not SLURM or not script.is_batch_job or launch.place.is_wrapped:
        return
    if not program or not program.findall(_IMPORTS_LIGHTNING) or not program.findall(r"Trainer|Fabric|LightningCLI"):
        return
    if re.search(_HIDES_SLURM, script.text) or program.findall(_HIDES_SLURM):
        return
    step = launch.place.step
    tasks, gpus = step.tasks_per_node, step.gpus_per_node
    if not tasks or not gpus or gpus < 2:
        return
    fix = Fix.say(f"ask for --ntasks-per-node={gpus} without --ntasks, and start the program with srun")
    if tasks > 1 and not step.options.get("ntasks_per_node"):
        rule, message = RENDEZVOUS_TIMEOUT, "Lightning 2 refuses a job that has --ntasks without --ntasks-per-node."
    elif tasks > 1 and not launch.place.spawner:
        rule, message = RENDEZVOUS_TIMEOUT, f"Lightning waits for {tasks} tasks, and without srun only one starts."
    elif tasks < gpus and step.tasks_line and launch.place.spawner in (Spawner.SRUN, None):
        if not context.is_the_only_launch or "CUDA_VISIBLE_DEVICES" in launch.variables.values:
            return
        rule = GPUS_LEFT_IDLE
        message = f"Lightning needs a task for each GPU, and the job has {counted(tasks, 'task')} for {gpus} GPUs."
    else:
        return
    yield context.finding(rule, message, fix, line=step.tasks_line, severity="warning")
