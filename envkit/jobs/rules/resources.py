"""Checking that what a job asks for fits what its commands use."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Script, Spawner
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.rules.rank_counts import GPUS_LEFT_IDLE, MORE_PROCS_THAN_GPUS
from envkit.jobs.shell.options import candidates
from envkit.jobs.shell.words import Word
from envkit.rules import Family, Finding, Fix, Rule
from envkit.schedulers.known import SLURM
from envkit.wording import counted

GPU_NOT_REQUESTED = Rule(
    id="gpu-not-requested",
    family=Family.JOBS,
    severity="warning",
    meaning="The job shares a node and asks for no GPU, but its command or its partition is meant for one.",
    harm="On most sites the job then sees no GPU, and fails or runs on the CPU.",
    remedy="Ask for one, as with `--gres=gpu:1`.",
)
TASKS_REPEAT_WORK = Rule(
    id="tasks-repeat-work",
    family=Family.JOBS,
    severity="warning",
    meaning="Several tasks of a step or of a job array run the same command, and nothing tells them apart.",
    harm="Each does the whole work, and they overwrite each other's results.",
    remedy="Start one task, or give each its own share of the work.",
)
ARRAY_NOT_REQUESTED = Rule(
    id="array-not-requested",
    family=Family.JOBS,
    severity="warning",
    meaning="The script reads the index of a job array, and does not ask for an array.",
    harm="Unless the array is given on the command line, the index is empty.",
    remedy="Add the directive for an array.",
)

_KNOWS_ITS_RANK = (
    r"distributed|mpi4py|SLURM|RANK|lightning|accelerate|deepspeed|horovod|Trainer|\b(?:jax|ray)\b|dask|submitit"
    r"|idr_torch"
)
_COUNTS_GPUS = re.compile(
    r"-*(trainer\.)?(n(um)?[-_]?gpus?([-_]per[-_]node)?|gpus[-_]per[-_]node|devices|tensor[-_]parallel[-_]size)"
)
_COUNTS_NODES = re.compile(r"-*(trainer\.)?(n(um)?[-_]?)?nodes")


def check_resources(context: LaunchContext) -> Iterator[Finding]:
    script, launch = context.script, context.launch
    if not script.is_batch_job or not launch.target:
        return
    yield from _check_gpu_request(context)
    if launch.launcher or launch.place.is_wrapped:
        return
    step, nodes = launch.place.step, script.allocation.nodes or 1
    may_be_parallel = not context.program or context.program.findall(_KNOWS_ITS_RANK)
    tasks = (step.nodes or 1) * (step.tasks_per_node or 1)
    if (
        launch.place.spawner is Spawner.SRUN
        and tasks > 1
        and not may_be_parallel
        and not re.search("PROCID|LOCALID|NODEID", script.text)
    ):
        message = f"srun starts {tasks} copies of the program, and nothing in its source tells them apart."
        yield context.finding(
            TASKS_REPEAT_WORK, message, Fix.say("start it with srun --ntasks=1"), line=step.tasks_line
        )
    starts_others = context.program and context.program.findall(r"\b(ray|dask|submitit|srun|mpirun|ssh|parsl)\b")
    stays_here = not starts_others and not any(command.place.spawner for command in script.commands)
    if nodes > 1 and stays_here and context.is_the_only_launch and len(script.launches) == 1:
        message = f"The job asks for {nodes} nodes, but this command runs on the first one only."
        yield context.finding(GPUS_LEFT_IDLE, message, Fix.say("ask for one node, or start the program on each"))
    yield from _check_counts_in_arguments(context)


def _check_gpu_request(context: LaunchContext) -> Iterator[Finding]:
    script, options = context.script, context.launch.place.step.options
    names_gpus = re.search(
        r"(?i)gres|gpus|\s-G", "\n".join(script.directives.active.values()).replace("--partition", "")
    )
    shares_node = options.get("mem", "mem_per_cpu", "cpus_per_task") and not options.get("exclusive")
    if (
        script.scheduler is not SLURM
        or names_gpus
        or options.incomplete
        or not shares_node
        or context.launch.place.step.has_gpus
    ):
        return
    arguments = " ".join(word.text for word in context.arguments)
    uses_gpu = re.search(r"--cuda\b|(device|accelerator)[= ](cuda|gpu)", arguments) or (
        (context.topology.ranks_per_node or 0) > 1 and context.launch.launcher
    )
    if uses_gpu or (re.search(r"(?i)gpu", options.text("partition")) and len(script.launches) == 1):
        message = "The job asks for no GPU, so on most sites it gets none."
        yield context.finding(GPU_NOT_REQUESTED, message, Fix.say("#SBATCH --gres=gpu:1"))


def _check_counts_in_arguments(context: LaunchContext) -> Iterator[Finding]:
    """Compare the program's own options for its GPUs and nodes, such as Lightning's, with the job's."""
    allocation = context.script.allocation
    if allocation.options.get("exclusive"):
        return
    for word, name, value, _ in candidates(context.arguments):
        count = Word.at(value if "=" in word.text or name.startswith("-") else "", 0).number or 0
        gpus = (allocation.gpus_per_node or 0) * (allocation.nodes or 1)
        if (
            _COUNTS_GPUS.fullmatch(name)
            and count > gpus > 0
            and (allocation.nodes or not allocation.options.get("nodes"))
        ):
            message = f"The program gets {name} {count}, but the job asks for {counted(gpus, 'GPU')}."
        elif _COUNTS_NODES.fullmatch(name) and context.launch.place.spawner and count > (allocation.nodes or count):
            message = f"The program gets {name} {count}, but the job asks for {counted(allocation.nodes or 0, 'node')}."
        else:
            continue
        yield context.finding(
            MORE_PROCS_THAN_GPUS, message, Fix.say("make the two agree"), line=word.line, severity="warning"
        )


def check_array(script: Script, program_text: str, *, are_programs_read: bool) -> Iterator[Finding]:
    """Check that the directive for a job array, and the use of its index, go together."""
    scheduler, array = script.scheduler, script.allocation.options.get("array")
    uses = [
        line
        for line, text in script.nodes("simple_expansion", "expansion")
        if text.strip("${}") == scheduler.array_variable
    ]
    uses = [line for line in uses if not re.match(r"\s*(echo|printf)\b", script.excerpt(line))]
    if array and len(script.allocation.array_indexes()) > 1:
        is_told_apart = re.search(r"ARRAY_?(TASK|ID|INDEX)|JOBINDEX|JOB_?ID|RANDOM", script.text + program_text)
        # An array of one task at a time is the usual way to chain jobs that resume.
        if (
            are_programs_read
            and not is_told_apart
            and not array.value.text.endswith("%1")
            and not script.sourcing_lines
        ):
            message = f"Every task of the array runs the same command: nothing reads {scheduler.array_variable}."
            fix = Fix.say(f"pass ${scheduler.array_variable} to the program, or remove the array")
            yield script.finding(TASKS_REPEAT_WORK, array.line, "array", message, fix)
    elif uses and not array and script.is_batch_job and scheduler is SLURM and not script.is_embedded:
        is_expected = re.search(
            rf"--array|sbatch.* -a|%[aA]|{scheduler.array_variable}(:?[-=?+]|=)|-[zn] \S*ARRAY", script.text
        )
        if not is_expected:
            message = f"The script reads {scheduler.array_variable}, but has no directive for a job array."
            yield script.finding(ARRAY_NOT_REQUESTED, uses[0], "array", message, Fix.say("#SBATCH --array=0-N"))
