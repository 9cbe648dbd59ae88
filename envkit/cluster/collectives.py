"""The checks that use one torch process group across all nodes: the rendezvous, collectives, and saving a model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from envkit.cluster.messages import RanksResult, RunRanks
from envkit.cluster.nodes import abbreviate
from envkit.cluster.pairs import Pair, find_culprits
from envkit.cluster.ranks import ANSWER_MARGIN, GroupRun, rank_requests, run_on_all_nodes, with_culprits
from envkit.cluster.session import Session, skipped_report
from envkit.rules import Check, Family, Finding, Fix, Report, Rule, Severity
from envkit.rules.model import not_reached, status_of
from envkit.rules.shared import NCCL_TCP_FALLBACK, RANK_ABSENT
from envkit.smoke.catalogue import SAVE
from envkit.smoke.events import Result, read_events
from envkit.smoke.protocol import Measured
from envkit.wording import counted

logger = logging.getLogger(__name__)

COLLECTIVE_SLOW = Rule(
    id="collective-slow",
    family=Family.CLUSTER,
    meaning=(
        "Some nodes reach less than half of the bus bandwidth of the others, "
        "or all nodes together reach less than `--min-bandwidth` or than half of what the site file expects."
    ),
    harm="Every step of the job waits for the slowest link.",
    remedy="Exclude the slow nodes, and tell the administrators.",
)

EXACTNESS_CHECKS = ("rendezvous", "collectives.all_reduce", "collectives.all_gather")
FABRIC_CHECKS = (*EXACTNESS_CHECKS, "collectives.bandwidth")
_FABRIC_PROBE = "probe_fabric.py"
_FABRIC_TIMEOUT = 180
_PAIR_TIMEOUT = 60


def check_fabric(session: Session, checks: Sequence[str]) -> Report:
    """Check the rendezvous and the collectives. If they fail or are slow, look for the nodes at fault."""
    run = run_on_all_nodes(session, _FABRIC_PROBE, checks, session.seconds_for_step(_FABRIC_TIMEOUT))
    if run.lost_nodes:
        return _report(run, checks)
    if run.ran_out_of_time and session.options.quick:
        return _unfinished(run, checks)
    *earlier, last = run.results
    if not last.finding:
        last = _with_transports(_judge_bandwidth(session, last, run.answers), run.answers)
    elif not last.finding.nodes:
        last = replace(last, finding=with_culprits(session, last.finding, _culprits_by_pairs(session)))
    report = _report(replace(run, results=[*earlier, last]), checks)
    return replace(report, findings=(*report.findings, *_tcp_fallback(session, run.answers)))


def check_save(session: Session, checks: Sequence[str]) -> Report:
    """Check that a ZeRO-3 model can be gathered from all nodes, saved, and loaded again."""
    limit = SAVE.timeout + (session.options.extended.collective_timeout or 0)
    return _report(run_on_all_nodes(session, SAVE.script, checks, session.seconds_for_step(limit)), checks)


def _report(run: GroupRun, checks: Sequence[str]) -> Report:
    """Return the report of a run, in which the checks that were not reached are skipped."""
    if run.lost_nodes:
        return skipped_report(checks, f"{abbreviate(run.lost_nodes)} dropped out during this check")
    reason = f"{run.results[-1].check.name} failed"
    skipped = [Check(name=name, status="skipped", reason=reason) for name in checks[len(run.results) :]]
    return Report(
        command="cluster",
        checks=(*(result.check for result in run.results), *skipped),
        findings=tuple(result.finding for result in run.results if result.finding),
        gpu_tested=any(result.used_gpu for result in run.results),
    )


def _unfinished(run: GroupRun, checks: Sequence[str]) -> Report:
    """Return the report of a run that was too slow. A rank that the others waited for is named in a warning."""
    *finished, last = run.results
    waited_for = [last.finding] if last.finding and RANK_ABSENT.raised(last.finding) else []
    return Report(
        command="cluster",
        checks=(*(result.check for result in finished), *map(not_reached, checks[len(finished) :])),
        findings=tuple(replace(finding, severity="warning", fix=None, fix_steps=Fix()) for finding in waited_for),
        gpu_tested=any(result.used_gpu for result in finished),
    )


def _bus_bandwidth(answers: Sequence[RanksResult | None]) -> float:
    """Return the slowest rank's bus bandwidth in GB/s. Return 0 if a node failed or was lost, or none was measured."""
    rates: list[float] = []
    for answer in answers:
        if answer is None or not answer.outcome.ok:
            return 0
        rates += [event.bus_bandwidth for event in read_events(answer.outcome.output) if isinstance(event, Measured)]
    return min(rates, default=0)


def _judge_bandwidth(session: Session, result: Result, answers: Mapping[str, RanksResult]) -> Result:
    """Return the result with a finding if the bandwidth is below the minimum, or if some nodes are slow."""
    options = session.options
    if not (rate := _bus_bandwidth(list(answers.values()))):
        return result
    is_below_minimum = rate < options.min_bandwidth
    # Testing the nodes in pairs takes time, so --quick does it only if the bandwidth is below --min-bandwidth.
    culprits = _culprits_by_pairs(session) if is_below_minimum or not options.quick else []
    # The site's figure is for NCCL between nodes.
    expected = options.site.fabric.bandwidth if result.used_gpu and len(answers) > 1 else 0
    is_below_expected = rate < expected / 2
    if not culprits and not is_below_minimum and not is_below_expected:
        return result
    message = f"The bus bandwidth across all nodes is {rate:.3g} GB/s."
    if is_below_minimum:
        message += f" That is below the --min-bandwidth of {options.min_bandwidth:g} GB/s."
    elif is_below_expected:
        message += f" The site expects {expected:g} GB/s between whole nodes."
    if culprits:
        message += f" Testing the nodes in pairs shows that the slowness comes from {abbreviate(culprits)}."
    severity: Severity = "error" if is_below_minimum else "warning"
    finding = session.blame(culprits or list(answers), COLLECTIVE_SLOW, message, severity=severity)
    return replace(result, finding=finding, check=replace(result.check, status=status_of([finding])))


def _with_transports(result: Result, answers: Mapping[str, RanksResult]) -> Result:
    """Return the result with the networks that NCCL used between the nodes added to its detail."""
    transports = sorted({name for answer in answers.values() for name in answer.transports})
    if not transports or len(answers) < 2:
        return result
    return replace(result, check=replace(result.check, detail=f"{result.check.detail} over {', '.join(transports)}"))


def _tcp_fallback(session: Session, answers: Mapping[str, RanksResult]) -> list[Finding]:
    on_tcp = [node for node, answer in answers.items() if "Socket" in answer.transports]
    fabrics = {node: fabric for node in on_tcp if (fabric := session.facts[node].fabric)}
    if not fabrics or len(answers) < 2:
        return []
    fabric = next(iter(fabrics.values()))
    message = f"These nodes have {fabric.value}, but NCCL used TCP, which is many times slower."
    if fabric.needs_plugin:
        fix = Fix.say("load the site's modules for NCCL's network plugin (aws-ofi-nccl) and for libfabric")
    else:
        fix = Fix.unset("NCCL_IB_DISABLE", "NCCL_NET", "NCCL_IB_HCA")
    fix += Fix.run("envkit", "doctor", "--only", "host.fabric", intro="to find the cause, run on a compute node")
    return [session.blame(list(fabrics), NCCL_TCP_FALLBACK, message, fix)]


def _culprits_by_pairs(session: Session) -> list[str]:
    """Test the nodes in pairs, and return those that fail or are slow. Return none if the tests cannot tell."""
    nodes = session.fleet.alive
    # Two nodes form only one pair, so testing in pairs cannot show which of them is at fault.
    if len(nodes) < 3:
        return []

    def measure(pairs: Sequence[Pair]) -> list[float] | None:
        seconds = session.seconds_for_step(_PAIR_TIMEOUT, share=0.5)
        if seconds < 3 * ANSWER_MARGIN:
            return None
        session.options.progress(f"testing {counted(len(pairs), 'pair')} of nodes")
        requests: dict[str, RunRanks] = {}
        for pair in pairs:
            requests |= rank_requests(session, pair, _FABRIC_PROBE, FABRIC_CHECKS, seconds)
        answers = session.fleet.ask(requests, RanksResult, seconds)
        rates = [_bus_bandwidth([answers.get(node) for node in pair]) for pair in pairs]
        logger.debug("bus bandwidth of each pair, in GB/s: %s", dict(zip(pairs, rates, strict=True)))
        return rates

    return find_culprits(nodes, measure, session.options.min_bandwidth) or []
