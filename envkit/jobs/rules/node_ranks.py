"""Checking that a launcher is started once on each node, and that each node gets its own rank."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.corrections import with_rank_per_node
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import Spawner
from envkit.jobs.launchers.topology import AccelerateMode
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.rules.hostfile import HOSTFILE_INVALID
from envkit.jobs.rules.resources import TASKS_REPEAT_WORK
from envkit.jobs.shell.words import BATCH_RANK
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.rules.shared import RENDEZVOUS_TIMEOUT

MISSING_SRUN = Rule(
    id="missing-srun",
    family=Family.JOBS,
    meaning="A launcher for several nodes is started without `srun`, or its like under PBS or LSF.",
    harm="A batch script runs on the first node only. The launcher there waits for the other nodes until it times out.",
    remedy=(
        "Start the launcher with `srun`, with one task on each node. Under PBS use `mpiexec` or `pbsdsh`, and under "
        "LSF `blaunch` or `jsrun`."
    ),
)
NODE_RANK_CONSTANT = Rule(
    id="node-rank-constant",
    family=Family.JOBS,
    meaning="Every node gets the same node rank, usually because the batch shell expanded `$SLURM_NODEID`.",
    harm=(
        "The static rendezvous waits for node 1, which never joins. The c10d rendezvous assigns ranks itself, so "
        "this rule does not apply to it."
    ),
    remedy="Let a shell on each node expand the variable: `srun bash -c '...'`.",
)
NODE_RANK_UNEXPANDED = Rule(
    id="node-rank-unexpanded",
    family=Family.JOBS,
    meaning="The variable that holds the node rank is escaped or quoted, and no second shell expands it.",
    harm="The launcher gets the literal text `$SLURM_NODEID`, and stops.",
    remedy="Put the command inside `srun bash -c`.",
)
LAUNCHER_PER_TASK = Rule(
    id="launcher-per-task",
    family=Family.JOBS,
    meaning="`srun` starts several launchers on each node.",
    harm="Each launcher starts its own ranks, and they compete for the same port and GPUs.",
    remedy="Use `--ntasks-per-node=1`.",
)


def check_node_ranks(context: LaunchContext) -> Iterator[Finding]:
    launch, topology = context.launch, context.topology
    needs_hostfile = (topology.nodes or 0) > 1 and context.script.is_batch_job and not launch.situation.uncertain
    if needs_hostfile and topology.lacks_hostfile:
        yield _missing_hostfile(context)
        return
    yield from _check_rank_option(context)
    if launch.place.spawner is Spawner.SRUN and not launch.situation.in_some_tasks:
        yield from _check_srun_step(context)


def _missing_hostfile(context: LaunchContext) -> Finding:
    launch, nodes = context.launch, context.topology.nodes
    if launch.launcher is Launcher.DEEPSPEED:
        message = f"The deepspeed launcher has no hostfile, so it refuses to run on {nodes} nodes."
        fix = Fix.say("pass --hostfile; `envkit sbatch --launcher deepspeed` prints a script that writes one")
        return context.finding(HOSTFILE_INVALID, message, fix)
    message = (
        f"Accelerate relies on DeepSpeed's launcher to start the {nodes} nodes. That launcher has no hostfile, so it "
        "trains on its own node only. Put `deepspeed_multinode_launcher: standard` under deepspeed_config in the YAML"
    )
    if launch.place.spawner:
        return context.corrected(HOSTFILE_INVALID, f"{message}.", with_rank_per_node(launch, context.script.scheduler))
    return context.corrected(
        MISSING_SRUN, f"{message}, and start it on every node.", with_rank_per_node(launch, context.script.scheduler)
    )


def _check_rank_option(context: LaunchContext) -> Iterator[Finding]:
    script, launch, topology = context.script, context.launch, context.topology
    rank = topology.node_rank
    if rank and (literal := re.search(r"\$\{?\w+\}?|\$\(.*", rank.value.text)):
        message = f"The launcher gets the literal text {literal[0]} for --{launch.rank_option}: no shell expands it."
        yield context.corrected(
            NODE_RANK_UNEXPANDED, message, with_rank_per_node(launch, context.script.scheduler), line=rank.line
        )
    elif topology.starts_other_nodes:
        return
    elif not launch.place.spawner and (topology.nodes or 0) > 1 and script.is_batch_job:
        others = (other.launcher and other.place.spawner for other in script.launches)
        is_unsure = any(not command.has_ended for command in script.unfollowed)
        may_start_others = is_unsure or launch.place.is_wrapped or any(others)
        if script.allocation.nodes != 1 and not may_start_others and not launch.situation.uncertain:
            message = (
                f"The launcher waits for {topology.nodes} nodes, but {script.scheduler.name} runs a job script on the "
                "first node only."
            )
            yield context.corrected(MISSING_SRUN, message, with_rank_per_node(launch, context.script.scheduler))
    elif (
        context.is_on_several_nodes and topology.rendezvous_backend == "static" and not launch.options.get("standalone")
    ):
        yield from _check_constant_rank(context)


def _check_constant_rank(context: LaunchContext) -> Iterator[Finding]:
    launch, rank = context.launch, context.topology.node_rank
    option, correction = f"--{launch.rank_option}", with_rank_per_node(launch, context.script.scheduler)
    if rank and rank.value.text == BATCH_RANK:
        message = f"The batch shell expands the value of {option} before srun starts, so it is 0 on every node."
        yield context.corrected(NODE_RANK_CONSTANT, message, correction, line=rank.line)
    elif launch.situation.in_some_tasks:
        # The script may choose a different command, with a different rank, for each node.
        return
    elif rank is None:
        # The rank could still come from Accelerate's default config, or from a PET_ variable in a sourced file.
        is_doubtful = launch.launcher is Launcher.ACCELERATE or not context.topology.nodes
        severity: Severity = "warning" if is_doubtful else "error"
        message = f"{option} is not given, so every node gets the same node rank."
        yield context.corrected(NODE_RANK_CONSTANT, message, correction, severity=severity)
    elif rank.value.number is not None:
        message = f"{option} is {rank.value.text} on every node."
        yield context.corrected(NODE_RANK_CONSTANT, message, correction, line=rank.line)


def _check_srun_step(context: LaunchContext) -> Iterator[Finding]:
    """Check that srun starts as many launchers as the launcher expects."""
    launch, topology, step = context.launch, context.topology, context.launch.place.step
    nodes, tasks = topology.nodes, step.tasks_per_node or 0
    # Several launchers on one node are fine in two cases: the launcher's node count equals the total number of tasks,
    # or each launcher starts just one rank.
    is_intended = nodes == tasks * (step.nodes or 0) or (topology.ranks_per_node == 1 and not nodes)
    surely_starts_others = topology.starts_other_nodes and topology.accelerate_mode is not AccelerateMode.UNKNOWN
    if tasks > 1 and not is_intended:
        message = f"srun starts {tasks} launchers on each node, and each of them starts its own ranks."
        fix = Fix.say("use --ntasks-per-node=1, without --ntasks")
        yield context.finding(LAUNCHER_PER_TASK, message, fix, line=step.tasks_line)
    elif surely_starts_others and (step.nodes or 0) > 1 and nodes != 1:
        message = "This launcher starts the other nodes by itself, but srun also starts a copy of it on each node."
        if launch.launcher is Launcher.DEEPSPEED:
            fix = Fix.say("remove srun, or add --no_ssh and --node_rank")
        else:
            fix = Fix.say("remove srun, or add --deepspeed_multinode_launcher standard")
        yield context.finding(LAUNCHER_PER_TASK, message, fix, severity="warning")
    elif nodes and step.nodes and tasks == 1 and nodes > step.nodes and context.is_the_only_launch:
        option = launch.options.get("nnodes", "num_machines", "num_nodes")
        message = f"The launcher waits for {nodes} nodes, but srun starts it on only {step.nodes}."
        fix = Fix.say("pass $SLURM_NNODES as the launcher's number of nodes")
        yield context.finding(RENDEZVOUS_TIMEOUT, message, fix, line=option.line if option else None)
    elif context.is_alone_on_each_node:
        flag = "--num_machines" if launch.launcher is Launcher.ACCELERATE else "--nnodes"
        message = f"srun starts the launcher on {step.nodes} nodes, but without {flag} each of them trains alone."
        fix = Fix.say(f"pass {flag}=$SLURM_NNODES; `envkit sbatch` prints a whole script")
        yield context.finding(TASKS_REPEAT_WORK, message, fix)
    elif _blocks_the_other_nodes(context):
        message = (
            f"The launcher waits for {nodes} nodes, but the script starts the next node only after this srun ends."
        )
        fix = Fix.say("end this srun with &, and put `wait` after the last srun")
        yield context.finding(RENDEZVOUS_TIMEOUT, message, fix)


def _blocks_the_other_nodes(context: LaunchContext) -> bool:
    """Tell whether the script runs one srun for each node, and sends none of them to the background."""
    script, topology = context.script, context.topology
    uses_background = any(re.search(r"(?<![&>|<])&(?![&>])", source.text) for source in script.sources)
    is_one_of_several = (
        context.launch.place.step.nodes == 1 and (script.allocation.nodes or 0) >= (topology.nodes or 0) > 1
    )
    return is_one_of_several and not (uses_background or script.unfollowed or topology.starts_other_nodes)
