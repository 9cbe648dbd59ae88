"""The options and the state that the steps of one `envkit cluster` share."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from envkit.cluster.blame import finding_on
from envkit.cluster.fleet import Fleet
from envkit.cluster.launchers import AgentLauncher, LauncherKind
from envkit.cluster.messages import NodeFacts, Request
from envkit.rules import Check, Finding, Fix, Report, Rule, Severity
from envkit.rules.merging import merge_reports
from envkit.rules.model import not_reached, status_of
from envkit.rules.selection import Selection
from envkit.site_file import Site
from envkit.smoke.extended import ExtendedTestOptions

# The last seconds of the time limit are kept for stopping the agents and printing the report.
_RESERVED_SECONDS = 6
# A pack gets this much more time, because all nodes read it from one file system at once.
UNPACKING_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    nodes: list[str]
    selection: Selection
    prefix: Path | None = None
    image: Path | None = None
    pack: Path | None = None
    locks: tuple[str, ...] = ()
    launcher: LauncherKind | None = None
    # The job's MASTER_ADDR and MASTER_PORT.
    main_address: str
    port: int
    # If the port is only torch's default, the job may well use another.
    port_is_given: bool = True
    # The value that the job gives to `srun --mpi`, if it gives one.
    pmi: str | None = None
    quick: bool = False
    time_limit: float
    min_bandwidth: float = 0
    build_ops: bool = False
    require_gpu: bool = False
    site: Site = field(default_factory=Site)
    extended: ExtendedTestOptions = field(default_factory=ExtendedTestOptions)
    progress: Callable[[str], None] = lambda message: None


@dataclass(kw_only=True)
class Session:
    options: ClusterOptions
    launcher: AgentLauncher
    fleet: Fleet
    started: float = field(default_factory=time.monotonic)
    facts: dict[str, NodeFacts] = field(default_factory=dict)
    # The node that MASTER_ADDR points to. Until the `address` check has resolved it, the first node is assumed.
    main_node: str = field(init=False)
    # The port at which the ranks of the probes meet.
    port: int = field(init=False)
    # The merged reports of the steps that have run.
    report: Report = field(default_factory=lambda: Report(command="cluster", gpu_tested=False))

    def __post_init__(self) -> None:
        self.main_node, self.port = self.options.nodes[0], self.options.port

    def add(self, report: Report) -> None:
        """Merge the report of a step into the session's report.

        Lower a finding's severity before this call, never after: the merge lets an error stand for later findings.
        """
        self.report = merge_reports(self.report, report)

    def seconds_for_step(self, limit: float, share: float = 1) -> float:
        """Return how long a step may take: its own limit, or its share of the remaining time if that is less."""
        remaining = self.started + self.options.time_limit - _RESERVED_SECONDS - time.monotonic()
        return max(min(limit, remaining * share), 0)

    def for_all_nodes(self, request: Request) -> dict[str, Request]:
        """Return the same request for each node that is not lost."""
        return dict.fromkeys(self.fleet.alive, request)

    def has_failed(self, check_name: str) -> bool:
        return any(check.name == check_name and check.status == "failed" for check in self.report.checks)

    @property
    def job_uses_mpi(self) -> bool:
        """Whether the options show that the job uses MPI. Most jobs never do."""
        return bool(self.options.pmi) or self.launcher.kind == "mpirun"

    def ranks_on(self, node: str) -> int:
        """Return how many ranks the job will have on a node: one for each GPU, even if its torch cannot use them."""
        return self.facts[node].gpus or self.facts[node].granted_gpus

    def blame(
        self, nodes: Collection[str], rule: Rule, message: str, fix: Fix | None = None, severity: Severity | None = None
    ) -> Finding:
        """Return a finding about these nodes. Its fix also offers to exclude them from the job."""
        finding = rule.finding(subject="", message=message, fix=fix, severity=severity)
        return finding_on(nodes, self.options.nodes, finding)


def check_report(name: str, findings: Sequence[Finding], detail: str | None = None) -> Report:
    """Return the report of a step that has one check. The detail is shown only if the check passed."""
    status = status_of(findings)
    check = Check(name=name, status=status, detail=detail if status == "passed" else None)
    return Report(command="cluster", checks=(check,), findings=tuple(findings))


def not_reached_report(names: Iterable[str], why: str = "the time ran out") -> Report:
    return Report(command="cluster", checks=tuple(not_reached(name, why) for name in names))


def skipped_report(names: Iterable[str], reason: str) -> Report:
    """Return a report in which these checks are skipped."""
    return Report(command="cluster", checks=tuple(Check(name=name, status="skipped", reason=reason) for name in names))
