"""Running one probe as a process group that spans several nodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from envkit.cluster.blame import finding_on
from envkit.cluster.messages import RanksResult, RunRanks
from envkit.cluster.session import Session
from envkit.process import Outcome
from envkit.rules import Finding, Fix
from envkit.rules.shared import COLLECTIVE_TIMEOUT, PROBE_TIMEOUT, RANK_ABSENT, RENDEZVOUS_TIMEOUT
from envkit.smoke.events import Result, judge, read_events
from envkit.smoke.protocol import Ended
from envkit.smoke.stragglers import find_stragglers

# An agent's time limit is this many seconds shorter than the coordinator's, so that it can stop its ranks and answer.
ANSWER_MARGIN = 5
# The nodes reach their deadlines within this many seconds of each other.
_STOPPING_SECONDS = 1.5


@dataclass(frozen=True, kw_only=True)
class GroupRun:
    """What happened when a probe ran on all nodes."""

    answers: dict[str, RanksResult]
    # The results of the probe's checks, up to the first that failed. The list is empty if a node was lost during the
    # run.
    results: list[Result]
    lost_nodes: list[str]
    # The last result is a failure only because the ranks were stopped, or gave up, while they waited.
    ran_out_of_time: bool = False


def rank_requests(
    session: Session, nodes: Sequence[str], script: str, checks: Sequence[str], timeout: float
) -> dict[str, RunRanks]:
    """Return the requests that form one process group on these nodes. Rank 0 runs on the first node."""
    # A node runs one rank for each GPU, or one on the CPU. A single node runs two, so that there is a group to test.
    cpu_ranks = 1 if len(nodes) > 1 else 2
    counts = {node: session.ranks_on(node) or cpu_ranks for node in nodes}
    world_size = str(sum(counts.values()))
    if nodes[0] == session.main_node and not session.has_failed("address"):
        address = session.options.main_address
    else:
        address = session.facts[nodes[0]].nccl_address or nodes[0]
    variables = {
        **session.options.extended.variables(),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(session.port),
        "WORLD_SIZE": world_size,
        "ENVKIT_WORLD_SIZE": world_size,
        "ENVKIT_ALLOW_GLOO": "1",
    }
    requests = {}
    first_rank = 0
    for node, count in counts.items():
        requests[node] = RunRanks(
            script=script,
            checks=tuple(checks),
            first_rank=first_rank,
            rank_count=count,
            variables=variables,
            seconds=max(timeout - ANSWER_MARGIN, 1),
        )
        first_rank += count
    return requests


def run_on_all_nodes(session: Session, script: str, checks: Sequence[str], timeout: float) -> GroupRun:
    """Run a probe on all nodes. A failure names the nodes at fault if the ranks' output shows which they are."""
    nodes = sorted(session.fleet.alive, key=lambda node: node != session.main_node)
    requests = rank_requests(session, nodes, script, checks, timeout)
    answers = session.fleet.ask(requests, RanksResult, timeout, is_failure=lambda answer: not answer.outcome.ok)
    if lost := [node for node in nodes if node not in answers]:
        return GroupRun(answers=answers, results=[], lost_nodes=lost)
    outcome = _joined([answer.outcome for answer in answers.values()])
    node_of_rank = [node for node, request in requests.items() for _ in range(request.rank_count)]
    *earlier, last = judge(checks, outcome, len(node_of_rank))
    if last.finding:
        culprits = {node_of_rank[rank] for rank in _ranks_at_fault(outcome, len(node_of_rank))}
        last = replace(last, finding=with_culprits(session, last.finding, culprits))
    ran_out = bool(last.finding) and _ran_out_of_time(answers.values(), last, requests[nodes[0]].seconds)
    return GroupRun(answers=answers, results=[*earlier, last], lost_nodes=[], ran_out_of_time=ran_out)


def _ran_out_of_time(answers: Collection[RanksResult], last: Result, seconds: float) -> bool:
    if last.finding and any(rule.raised(last.finding) for rule in (RENDEZVOUS_TIMEOUT, COLLECTIVE_TIMEOUT)):
        return True
    # When the first node stops its ranks at the deadline, those of the others lose their connections and fail.
    ended_early = (answer.outcome for answer in answers if answer.outcome.seconds < seconds - _STOPPING_SECONDS)
    return not any(not outcome.ok and not outcome.timed_out for outcome in ended_early)


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the first failed outcome, or else the first, with the output of all nodes."""
    chosen = next((outcome for outcome in outcomes if not outcome.ok), outcomes[0])
    # Put the output of `chosen` after that of the other nodes, because a finding quotes only the last lines.
    outputs = [outcome.output for outcome in outcomes if outcome is not chosen]
    return replace(chosen, output="\n".join([*outputs, chosen.output]))


def _ranks_at_fault(outcome: Outcome, world_size: int) -> set[int]:
    """Return the ranks that the others waited for, or else those that reported a fault of their own."""
    events = read_events(outcome.output)
    if stragglers := find_stragglers(events, world_size).ranks:
        return stragglers
    return {event.rank for event in events if isinstance(event, Ended) and event.rule_id}


def with_culprits(session: Session, finding: Finding, culprits: Collection[str]) -> Finding:
    """Return a probe's finding as one about these nodes. With no culprits, return it unchanged."""
    if not culprits:
        return finding
    if RANK_ABSENT.raised(finding) or PROBE_TIMEOUT.raised(finding):
        # The usual fix for an absent rank or a timeout is a guess. Drop it, because the faulty nodes are known here,
        # and the better fix is to exclude them.
        finding = replace(finding, fix=None, fix_steps=Fix())
    all_nodes = session.options.nodes
    return finding_on([node for node in all_nodes if node in culprits], all_nodes, finding)
