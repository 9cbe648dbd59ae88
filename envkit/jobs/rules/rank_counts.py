"""Checking that a launcher starts one rank for each GPU of the job."""

import math
from collections.abc import Iterator

from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import Spawner
from envkit.jobs.launchers.topology import AccelerateMode, chosen_gpus
from envkit.jobs.rules.accelerate_config import ACCELERATE_PROCESS_COUNT, one_process_message, process_count_message
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import find_argument
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.rules.shared import BAD_ARGUMENTS, TOO_FEW_CPUS
from envkit.wording import counted

MORE_PROCS_THAN_GPUS = Rule(
    id="more-procs-than-gpus",
    family=Family.JOBS,
    meaning="A node has more ranks than GPUs, or than the GPUs that its ranks can see.",
    harm='The extra ranks fail with "invalid device ordinal".',
    remedy="Start one rank for each GPU.",
)
GPUS_LEFT_IDLE = Rule(
    id="gpus-left-idle",
    family=Family.JOBS,
    severity="warning",
    meaning="The job has fewer ranks than GPUs.",
    harm="The job is charged for GPUs that do nothing.",
    remedy="Start one rank for each GPU, on every node.",
)
GPU_OUTSIDE_JOB = Rule(
    id="gpu-outside-job",
    family=Family.JOBS,
    severity="warning",
    meaning="A job script sets `CUDA_VISIBLE_DEVICES` to a GPU with a higher number than the job has GPUs.",
    harm="Where a job's GPUs are numbered from 0, the program sees too few. Elsewhere it takes another job's GPU.",
    remedy="Leave the variable to the scheduler.",
)
_MODEL_PARALLEL_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


def check_cpus(context: LaunchContext) -> Iterator[Finding]:
    step, ranks = context.launch.place.step, context.topology.ranks_per_node
    if context.launch.launcher and ranks and step.cpus_per_node and step.cpus_per_node < ranks:
        option = step.options.get("mincpus", "cpus_per_task")
        message = f"The launcher starts {ranks} ranks on each node, which share {counted(step.cpus_per_node, 'CPU')}."
        fix = Fix.say(f"ask for at least {ranks} CPUs on each node, and better {4 * ranks}")
        yield context.finding(TOO_FEW_CPUS, message, fix, line=option.line if option else None)


def check_chosen_gpus(context: LaunchContext) -> Iterator[Finding]:
    launch, step = context.launch, context.launch.place.step
    chosen, variable = chosen_gpus(launch), launch.variables.get("CUDA_VISIBLE_DEVICES")
    gpus = None if step.options.get("exclusive") else step.gpus_per_node
    if variable and chosen and gpus and max(chosen) >= gpus:
        message = f"CUDA_VISIBLE_DEVICES names GPU {max(chosen)}, but the job has {counted(gpus, 'GPU')} on each node."
        fix = Fix.say("do not set CUDA_VISIBLE_DEVICES; the scheduler sets it")
        yield context.finding(GPU_OUTSIDE_JOB, message, fix, line=variable.line)


def check_model_parallelism(context: LaunchContext) -> Iterator[Finding]:
    """Check that Megatron can divide the ranks into whole copies of the model."""
    ranks = context.topology.world_size
    sizes = [find_argument(context.arguments, name) for name in _MODEL_PARALLEL_SIZES]
    given = [size for size in sizes if size and size.value.number]
    per_copy = math.prod(size.value.number or 1 for size in given)
    if ranks and ranks % per_copy and not context.launch.place.is_wrapped:
        message = (
            f"One copy of the model needs {per_copy} ranks, and the job has {ranks}, which is no multiple of that."
        )
        fix = Fix.say("change the tensor, pipeline or context parallel size, or the number of GPUs")
        yield context.finding(BAD_ARGUMENTS, message, fix, line=given[0].line, severity="warning")


def check_rank_counts(context: LaunchContext) -> Iterator[Finding]:
    launch, topology, step = context.launch, context.topology, context.launch.place.step
    nodes, ranks, total, gpus = topology.nodes, topology.ranks_per_node, topology.total_ranks, step.gpus_per_node
    line = topology.count_option.line if topology.count_option else None
    fix = _one_rank_per_gpu(context)
    if total and nodes and nodes > 1 and (total % nodes or total == gpus):
        yield context.finding(ACCELERATE_PROCESS_COUNT, process_count_message(total, nodes), fix, line=line)
    elif topology.accelerate_mode is AccelerateMode.SIMPLE:
        if total and total > 1:
            fix = Fix.say("set distributed_type: MULTI_GPU in the config, or pass --multi_gpu")
            yield context.finding(ACCELERATE_PROCESS_COUNT, one_process_message(total), fix, line=line)
    elif topology.accelerate_mode is AccelerateMode.CPU:
        return
    elif ranks and (hidden := _too_few_visible_gpus(context, ranks)):
        yield hidden
    elif gpus and ranks and ranks > gpus:
        # With --exclusive, the job gets all GPUs of a node, which may be more than it asks for. And a site that does
        # not confine its jobs lets CUDA_VISIBLE_DEVICES name any GPU.
        may_have_more = step.options.get("exclusive") or len(chosen_gpus(launch) or ()) >= ranks
        severity: Severity = "warning" if may_have_more or launch.situation.uncertain else "error"
        message = (
            f"The launcher starts {ranks} ranks on each node, but the job asks for {counted(gpus, 'GPU')} on each."
        )
        yield context.finding(MORE_PROCS_THAN_GPUS, message, fix, line=line, severity=severity)
    elif not _should_use_every_gpu(context):
        return
    elif gpus and ranks and ranks < gpus:
        message = f"The launcher uses only {ranks} of the {gpus} GPUs on each node."
        yield context.finding(GPUS_LEFT_IDLE, message, fix, line=line)
    elif nodes and nodes < (context.script.allocation.nodes or 0) and not context.is_alone_on_each_node:
        message = f"The launcher uses only {nodes} of the job's {context.script.allocation.nodes} nodes."
        yield context.finding(GPUS_LEFT_IDLE, message, Fix.say("`envkit sbatch` prints a script that uses every node"))


def _too_few_visible_gpus(context: LaunchContext, ranks: int) -> Finding | None:
    """Report a launcher that sees fewer GPUs than it starts ranks, whatever the job has on the node."""
    launch, step = context.launch, context.launch.place.step
    chosen, variable = chosen_gpus(launch), launch.variables.get("CUDA_VISIBLE_DEVICES")
    # These launchers set the variable anew: deepspeed when it is given --num_gpus, and Accelerate from its gpu_ids.
    is_replaced = launch.launcher is Launcher.DEEPSPEED or launch.options.get("gpu_ids")
    if variable and chosen and len(chosen) < ranks and not is_replaced:
        message = f"The launcher starts {ranks} ranks, but CUDA_VISIBLE_DEVICES shows it {counted(len(chosen), 'GPU')}."
        fix = Fix.say(f"do not set CUDA_VISIBLE_DEVICES, or name {ranks} GPUs in it")
        may_be_replaced = any(variable.line < line < launch.line for line in context.script.sourcing_lines)
        severity: Severity = "warning" if may_be_replaced else "error"
        return context.finding(MORE_PROCS_THAN_GPUS, message, fix, line=variable.line, severity=severity)
    own = step.gpus_of_each_task if launch.place.spawner is Spawner.SRUN else None
    if own and own < ranks <= (step.gpus_per_node or ranks):
        message = f"The launcher starts {ranks} ranks, but --gpus-per-task shows its task {counted(own, 'GPU')}."
        fix = Fix.say(f"ask for --gpus-per-node={ranks} and --ntasks-per-node=1, in place of --gpus-per-task")
        return context.finding(MORE_PROCS_THAN_GPUS, message, fix, line=step.options.given["gpus_per_task"].line)
    return None


def _should_use_every_gpu(context: LaunchContext) -> bool:
    """Tell whether the job's GPUs are all meant for this launch."""
    launch = context.launch
    chooses_gpus = "CUDA_VISIBLE_DEVICES" in launch.variables.values
    return context.is_the_only_launch and not chooses_gpus and (launch.place.step.tasks_per_node or 1) <= 1


def _one_rank_per_gpu(context: LaunchContext) -> Fix:
    per_node = context.launch.place.step.gpus_per_node or context.topology.total_ranks or 1
    if context.launch.launcher is Launcher.ACCELERATE:
        return Fix.say(f"--num_processes={per_node * (context.topology.nodes or 1)}")
    if context.launch.launcher is Launcher.DEEPSPEED:
        return Fix.say(f"--num_gpus={per_node}")
    return Fix.say(f"--nproc_per_node={per_node}")
