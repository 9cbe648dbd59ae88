"""The steps of `envkit cluster`, in order. A step is skipped if a check that it depends on has failed."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from envkit.checks.runner import STATIC_CHECKS
from envkit.cluster.collectives import EXACTNESS_CHECKS, FABRIC_CHECKS, check_fabric, check_save
from envkit.cluster.each_node import Comparison, inspect_nodes, smoke_nodes
from envkit.cluster.fleet import Fleet
from envkit.cluster.gpus import check_gpus
from envkit.cluster.launchers import AgentLauncher
from envkit.cluster.losses import is_proof, loss_findings
from envkit.cluster.mpi import check_mpi_world
from envkit.cluster.nodes import abbreviate
from envkit.cluster.quick import CHECK_NOT_REACHED, out_of_time
from envkit.cluster.reachability import check_address, check_interface, check_port
from envkit.cluster.session import ClusterOptions, Session, not_reached_report, skipped_report
from envkit.environment.target import choose_target
from envkit.rules import Check, Report
from envkit.rules.merging import merge_reports
from envkit.rules.model import not_reached
from envkit.smoke.catalogue import PROBES, SAVE, SMOKE_CHECKS
from envkit.wording import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Step:
    checks: tuple[str, ...]
    # The function that runs the step. It gets the session, and the names of the step's checks that are not skipped.
    run: Callable[[Session, Sequence[str]], Report]
    depends_on: tuple[str, ...] = ()
    # For a step that starts ranks on all nodes at once: the package that those ranks import.
    package: str | None = None
    # Each rank takes a GPU if its node has one. Ranks with and without a GPU cannot form one process group.
    uses_gpus: bool = False


_BEFORE_TORCH = ("address", "port", "interface", "torch.import")
_STEPS = (
    _Step(checks=("gpus",), run=lambda session, _: check_gpus(session)),
    _Step(checks=("address",), run=lambda session, _: check_address(session)),
    _Step(checks=("port",), run=lambda session, _: check_port(session), depends_on=("address",)),
    _Step(checks=("interface",), run=lambda session, _: check_interface(session)),
    _Step(checks=tuple(name for name in SMOKE_CHECKS if name not in SAVE.checks), run=smoke_nodes),
    _Step(
        checks=("mpi.world",),
        run=lambda session, _: check_mpi_world(session),
        depends_on=("mpi.alone",),
        package="mpi4py",
    ),
    _Step(checks=FABRIC_CHECKS, run=check_fabric, depends_on=_BEFORE_TORCH, package="torch", uses_gpus=True),
    _Step(
        checks=SAVE.checks,
        run=check_save,
        depends_on=(*_BEFORE_TORCH, *EXACTNESS_CHECKS),
        package="deepspeed",
        uses_gpus=True,
    ),
)
CLUSTER_CHECKS = (*STATIC_CHECKS, *(name for step in _STEPS for name in step.checks))

_GROUPS_LEFT_OUT_BY_QUICK = ("deepspeed", "ops", "compile", "save", "nvme", "health")
_CHECKS_THAT_BUILD_OPS = {name for probe in PROBES if probe.builds_ops for name in probe.checks}
_START_TIMEOUT = 60
_PING_TIMEOUT = 7
# A step is skipped if fewer seconds than this remain. Ranks need longer, because they first import their package.
_MIN_STEP_SECONDS = 3
_MIN_RANK_STEP_SECONDS = 9


def run_cluster(options: ClusterOptions) -> Report:
    """Start the agents, run every step, and stop the agents. Return the unfinished report."""
    started = time.monotonic()
    target = choose_target(options.prefix) if options.prefix else None
    launcher = AgentLauncher.choose(options.launcher, target, options.image, options.site)
    fleet = Fleet(launcher, options.nodes, lifetime=options.time_limit + 10)
    session = Session(options=options, launcher=launcher, fleet=fleet, started=started)
    try:
        options.progress(f"starting on {counted(len(options.nodes), 'node')} through {launcher.kind}")
        fleet.start(session.seconds_for_step(_START_TIMEOUT, share=0.35), min(_PING_TIMEOUT, options.time_limit / 4))
        return run_steps(session)
    finally:
        fleet.close()


def run_steps(session: Session) -> Report:
    """Run every step on agents that have been started. Return the unfinished report."""
    session.options.progress("running the static checks")
    static_report, comparison = inspect_nodes(session)
    session.add(static_report)
    for step in _STEPS:
        session.fleet.examine_losses(session.seconds_for_step(_PING_TIMEOUT))
        _run_step(session, step)
    session.fleet.examine_losses(session.seconds_for_step(_PING_TIMEOUT))
    # The check `nodes` is listed first, but is judged last, because a node can be lost in any step.
    report = merge_reports(_nodes_report(session, comparison), session.report)
    # The check `gpus` has a finding of its own for what it does not reach, and so have lost nodes.
    unfinished = [check for check in session.report.checks if check.not_reached and check.name != "gpus"]
    return replace(report, findings=(*report.findings, *out_of_time(unfinished if session.fleet.alive else ())))


def _nodes_report(session: Session, comparison: Comparison) -> Report:
    options, fleet, launcher = session.options, session.fleet, session.launcher
    proven = {
        node: loss
        for node, loss in fleet.lost.items()
        if not options.quick or is_proof(loss, in_image=launcher.in_image)
    }
    unproven = {node: loss for node, loss in fleet.lost.items() if node not in proven}
    if proven:
        check = Check(name="nodes", status="failed", detail=f"{abbreviate(proven)} of {abbreviate(options.nodes)}")
    elif unproven and not comparison.has_error:
        check = not_reached("nodes", f"{abbreviate(unproven)} of {abbreviate(options.nodes)}")
    elif launcher.has_other_parts and not comparison.has_error:
        check = not_reached("nodes", "the other parts of this heterogeneous job")
    else:
        equality = f"in {comparison.group_count} groups" if comparison.group_count > 1 else "all equal"
        detail = f"{abbreviate(fleet.alive)} through {launcher.kind}, {equality}"
        check = Check(name="nodes", status="failed" if comparison.has_error else "passed", detail=detail)
    program = launcher.envkit_command[0]
    findings = loss_findings(proven, options.nodes, program)
    findings += loss_findings(unproven, options.nodes, program, as_warnings=True)
    if launcher.has_other_parts:
        message = f"This job is heterogeneous, and only its first part, on {abbreviate(options.nodes)}, was checked."
        findings.append(CHECK_NOT_REACHED.finding(subject="nodes", message=message))
    target = str(options.image or options.pack or options.prefix)
    return Report(command="cluster", target=target, checks=(check,), findings=tuple(findings))


def _run_step(session: Session, step: _Step) -> None:
    wanted = []
    needed = _MIN_RANK_STEP_SECONDS if step.package else _MIN_STEP_SECONDS
    for name in filter(session.options.selection.lists, step.checks):
        if reason := _reason_to_skip(session, step, name):
            session.add(skipped_report([name], reason))
        elif session.seconds_for_step(needed) < needed:
            session.add(not_reached_report([name]))
        else:
            wanted.append(name)
    if not wanted:
        return
    groups = ", ".join(dict.fromkeys(map(_group_of, wanted)))
    session.options.progress(f"running {groups}")
    started = time.monotonic()
    report = step.run(session, wanted)
    seconds = time.monotonic() - started
    logger.info("%s took %.1f s on %s", groups, seconds, counted(len(session.fleet.alive), "node"))
    # If the step has a single check, report the step's duration as that check's. Otherwise the probe timed each check.
    if len(step.checks) == 1:
        report = replace(report, checks=tuple(replace(check, seconds=seconds) for check in report.checks))
    session.add(report)


def _group_of(check_name: str) -> str:
    return check_name.partition(".")[0]


def _reason_to_skip(session: Session, step: _Step, name: str) -> str | None:
    options = session.options
    if options.selection.skips(name):
        return "left out with --skip"
    if options.quick and _group_of(name) in _GROUPS_LEFT_OUT_BY_QUICK:
        return "left out by --quick"
    if not session.fleet.alive:
        return "no node is answering"
    if name in _CHECKS_THAT_BUILD_OPS and not (options.build_ops or options.selection.names(name)):
        return "takes minutes; ask with --build-ops"
    if failed := next(filter(session.has_failed, step.depends_on), None):
        return f"{failed} failed"
    if step.package and (reason := _reason_ranks_cannot_start(session, step)):
        return reason
    return options.extended.lacks(name)


def _reason_ranks_cannot_start(session: Session, step: _Step) -> str | None:
    nodes = [session.facts[node] for node in session.fleet.alive]
    if not all(step.package in facts.packages for facts in nodes):
        return f"{step.package} is not installed"
    if not all(facts.interface for facts in nodes):
        return "a node has no interface for NCCL"
    if step.uses_gpus and len({bool(facts.gpus) for facts in nodes}) > 1:
        return "only some nodes have GPUs"
    return None
