"""Checking a Python program that is started without a launcher, and so depends on the script's rank variables."""

from collections.abc import Iterator

from envkit.jobs.launchers.script import Spawner
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.rules.node_ranks import NODE_RANK_CONSTANT
from envkit.jobs.rules.rank_counts import MORE_PROCS_THAN_GPUS
from envkit.jobs.rules.rendezvous import is_loopback_on_every_node
from envkit.jobs.shell.options import find_argument
from envkit.jobs.shell.words import BATCH_RANK, TASK_RANK, printable
from envkit.rules import Family, Finding, Fix, Rule
from envkit.rules.shared import MASTER_ADDR_LOCALHOST
from envkit.wording import counted

DEEPSPEED_WITHOUT_LAUNCHER = Rule(
    id="deepspeed-without-launcher",
    family=Family.JOBS,
    severity="warning",
    meaning="DeepSpeed starts without the variables that a launcher sets, such as `RANK` and `WORLD_SIZE`.",
    harm="DeepSpeed then falls back to MPI, which is absent or broken in many environments.",
    remedy="Start the program with `deepspeed`, `torchrun` or `accelerate launch --use_deepspeed`.",
)

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK")


def check_plain_python(context: LaunchContext) -> Iterator[Finding]:
    if context.is_on_several_nodes and not context.launch.situation.uncertain:
        yield from _check_address_and_rank(context)
    yield from _check_tasks_per_gpu(context)
    yield from _check_mpi_fallback(context)


def _check_address_and_rank(context: LaunchContext) -> Iterator[Finding]:
    address, rank = context.launch.variables.get("MASTER_ADDR"), context.launch.variables.get("RANK")
    if address and is_loopback_on_every_node(context, address):
        message = f"With MASTER_ADDR={printable(address.text)}, each node connects to itself, not to rank 0."
        fix = Fix.say(f"export MASTER_ADDR={context.script.scheduler.first_node}")
        yield context.finding(MASTER_ADDR_LOCALHOST, message, fix, line=address.line)
    if rank and rank.text == BATCH_RANK:
        line = next((value.line for name, value in context.script.assignments if name == "RANK"), None)
        message = "RANK is set in the batch shell, so it is 0 in every task, unless the program sets it again."
        fix = Fix.say("""srun bash -c 'RANK=$SLURM_PROCID exec python "$@"' python ...""")
        yield context.finding(NODE_RANK_CONSTANT, message, fix, line=line, severity="warning")


def _check_tasks_per_gpu(context: LaunchContext) -> Iterator[Finding]:
    step, local_rank = context.launch.place.step, context.launch.variables.get("LOCAL_RANK")
    tasks, gpus = step.tasks_per_node, step.gpus_per_node
    if not local_rank or local_rank.text != TASK_RANK or not tasks or context.launch.place.spawner is not Spawner.SRUN:
        return
    if (own := step.gpus_of_each_task) and tasks > own:
        message = (
            f"With --gpus-per-task, each task sees only {counted(own, 'GPU')}, numbered from 0. "
            f"But LOCAL_RANK goes up to {tasks - 1}."
        )
        fix = Fix.say(f"ask for --gpus-per-node={tasks * own} in place of --gpus-per-task, or add --gpu-bind=none")
        # The program may choose its GPU in another way than by LOCAL_RANK.
        is_doubtful = context.program and context.program.findall(r"device_count\(|SLURM_")
        line = step.options.given["gpus_per_task"].line
        yield context.finding(
            MORE_PROCS_THAN_GPUS, message, fix, line=line, severity="warning" if is_doubtful else None
        )
    elif gpus and tasks > gpus:
        message = f"srun starts {tasks} ranks on each node, but the job asks for {counted(gpus, 'GPU')} on each."
        yield context.finding(MORE_PROCS_THAN_GPUS, message, Fix.say(f"--ntasks-per-node={gpus}"), line=step.tasks_line)


def _check_mpi_fallback(context: LaunchContext) -> Iterator[Finding]:
    launch = context.launch
    absent = [name for name in _RANK_VARIABLES if name not in launch.variables.values]
    uses_deepspeed = find_argument(launch.words, "deepspeed", "deepspeed_config")
    if uses_deepspeed and absent and launch.place.spawner is not Spawner.MPIRUN and not launch.place.is_wrapped:
        # Under srun the user may want MPI to find the ranks, and a sourced file may set the variables.
        may_be_intended = launch.place.spawner and context.script.has_unknown_setup
        message = (
            f"The script does not set {', '.join(absent)}, so DeepSpeed falls back to MPI, which often fails to start."
        )
        fix = Fix.say("start the program with deepspeed or torchrun instead of python")
        yield context.finding(DEEPSPEED_WITHOUT_LAUNCHER, message, fix, severity="note" if may_be_intended else None)
