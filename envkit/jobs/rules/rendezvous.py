"""Checking that every node is told where to find the main node."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.corrections import with_address
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import Launch
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.words import OWN_HOST, Word
from envkit.rules import Family, Finding, Fix, Rule
from envkit.rules.shared import MASTER_ADDR_LOCALHOST, PORT_IN_USE

RENDEZVOUS_NO_ENDPOINT = Rule(
    id="rendezvous-no-endpoint",
    family=Family.JOBS,
    meaning=(
        "The rendezvous gets no address. Either none is given, or c10d is given only `--master_addr`, or Accelerate "
        "combines c10d with `--same_network`."
    ),
    harm="Each node waits for the others on its own localhost.",
    remedy="Pass `--rdzv_endpoint` to torchrun. Pass `--main_process_ip` to Accelerate, without `--same_network`.",
)

_DEFAULT_PORT = 29500
_LOOPBACK = re.compile(rf"(tcp://)?(localhost|127\.\d+\.\d+\.\d+|0\.0\.0\.0|\[?::1\]?|{OWN_HOST})(:.*)?")


def check_port(context: LaunchContext) -> Iterator[Finding]:
    """Report launchers that may run on one node at the same time, and that all take the same port."""
    script, launch = context.script, context.launch
    options, step = launch.options, launch.place.step
    port = _port_of(launch)
    chooses_port = options.get("standalone") or options.incomplete or options.get("config_file") or port is None
    if chooses_port or launch.launcher is Launcher.ACCELERATE or (context.topology.nodes or 1) > 1:
        return
    earlier = script.launches[: script.launches.index(launch)]
    rivals = [other for other in earlier if other.launcher and other.situation.background and _port_of(other) == port]
    first = script.commands.index(rivals[-1].command) if rivals else 0
    waits = any(command.name == "wait" for command in script.commands[first : script.commands.index(launch.command)])
    is_shared = 0 < (step.gpus_per_node or 0) < 4 and not step.options.get("exclusive")
    if rivals and not waits and not launch.place.spawner:
        message = "An earlier launcher is still running in the background, and has taken the same port."
        fix = Fix.say("give each launcher a port of its own")
    elif is_shared and len(script.allocation.array_indexes()) > 1 and "%1" not in step.options.text("array"):
        message = "Tasks of the job array that share a node all take the same port, so only the first one starts."
        fix = Fix.say(f"derive the port from the task: --master_port=$((20000 + {script.scheduler.array_variable}))")
    else:
        return
    yield context.finding(PORT_IN_USE, message, fix, severity="warning")


def _port_of(launch: Launch) -> int | None:
    """Return the launcher's port, or None if it is not known or is chosen freely."""
    if launch.options.get("rdzv_endpoint", "rdzv_backend"):
        return Word.at(launch.options.text("rdzv_endpoint").rpartition(":")[2], 0).number or None
    option = launch.options.get("master_port")
    return (option.value.number or None) if option else _DEFAULT_PORT


def check_rendezvous(context: LaunchContext) -> Iterator[Finding]:
    if not _expects_several_nodes(context):
        return
    launch, topology = context.launch, context.topology
    address, backend = topology.address, topology.rendezvous_backend
    correction = with_address(launch, context.script.scheduler, is_static=backend == "static")
    same_network, standalone = launch.options.get("same_network"), launch.options.get("standalone")
    has_host = address and address.value.text.partition(":")[0]
    if same_network and backend == "c10d":
        message = (
            "With --same_network, Accelerate gives c10d no endpoint, so each node waits on its own localhost:29400."
        )
        yield context.corrected(RENDEZVOUS_NO_ENDPOINT, message, correction, line=same_network.line)
    elif standalone or (address and is_loopback_on_every_node(context, address.value)):
        # A script that is run by hand may be meant for the main node alone, where localhost is correct.
        if context.script.is_batch_job or launch.place.spawner:
            line = address.value.line if address else None
            message = "The main address is the local host, so each node connects to itself, not to the main node."
            yield context.corrected(
                MASTER_ADDR_LOCALHOST, message, correction, line=standalone.line if standalone else line
            )
    elif not has_host and not topology.starts_other_nodes and backend in ("static", "c10d"):
        option = address or launch.options.get("rdzv_backend")
        yield context.corrected(
            RENDEZVOUS_NO_ENDPOINT, _why_no_address(context), correction, line=option.line if option else None
        )


def is_loopback_on_every_node(context: LaunchContext, address: Word) -> bool:
    launch = context.launch
    may_be_overwritten = any(address.line < line < launch.line for line in context.script.sourcing_lines)
    return bool(_LOOPBACK.fullmatch(address.text)) and not may_be_overwritten and not launch.situation.in_some_tasks


def _expects_several_nodes(context: LaunchContext) -> bool:
    launch = context.launch
    if (context.topology.nodes or 0) > 1 and (launch.place.step.nodes != 1 or not context.script.is_batch_job):
        return True
    return context.is_on_several_nodes and bool(launch.options.get("nnodes", "num_machines"))


def _why_no_address(context: LaunchContext) -> str:
    if context.topology.address:
        return "The main address is empty, because its variable is not exported to the shell that runs this command."
    if context.launch.launcher is Launcher.ACCELERATE:
        return "There is no main address: Accelerate reads main_process_ip, and ignores MASTER_ADDR."
    if context.topology.rendezvous_backend == "c10d":
        return "c10d reads only --rdzv_endpoint, which is not given, so each node waits on its own localhost:29400."
    return "--master_addr is not given, and the launcher ignores the variable MASTER_ADDR."
