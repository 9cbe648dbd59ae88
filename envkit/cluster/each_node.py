"""The steps that each node runs on its own: the static checks and the smoke tests."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from envkit.cluster.grouping import group_equal, group_reports, node_differences
from envkit.cluster.messages import Inspect, Inspection, RunSmoke, SmokeResult
from envkit.cluster.quick import as_warning, soften_difference, soften_static
from envkit.cluster.session import UNPACKING_SECONDS, Session
from envkit.rules import Finding, Report
from envkit.rules.model import SEVERITIES

# The environment variables that envkit sends to each node itself, because ssh forwards none. The list is similar to the
# one that DeepSpeed's launcher forwards.
_FORWARDED = re.compile(r"(NCCL|GLOO|UCX|FI|TORCH|DEEPSPEED|DS|OMPI_MCA)_|PYTHON|LD_LIBRARY_PATH$")
_INSPECT_TIMEOUT = 300
_SMOKE_TIMEOUT = 7200
_MPI_CHECKS = ("mpi.alone", "mpi.mpirun")


class Comparison(NamedTuple):
    """The result of comparing the nodes with each other."""

    # The number of groups of equal nodes. It is 1 if the nodes differ in nothing that matters.
    group_count: int = 1
    has_error: bool = False


def inspect_nodes(session: Session) -> tuple[Report, Comparison]:
    """Run the static checks on each node, and compare the nodes with each other. This fills `session.facts`."""
    options = session.options
    request = Inspect(
        prefix=str(options.prefix) if options.prefix else None,
        pack=str(options.pack) if options.pack else None,
        locks=options.locks,
        selection=options.selection,
        variables=_variables_to_forward(session),
    )
    seconds = session.seconds_for_step(_INSPECT_TIMEOUT + (UNPACKING_SECONDS if options.pack else 0), share=0.6)
    answers = session.fleet.ask(session.for_all_nodes(request), Inspection, seconds)
    session.facts = {node: answer.facts for node, answer in answers.items()}
    if not answers:
        return Report(command="cluster"), Comparison()
    reports = {node: answer.report for node, answer in answers.items()}
    snapshots = {node: answer.snapshot for node, answer in answers.items()}
    groups = group_equal(snapshots)
    differences = list(node_differences(snapshots, groups))
    if options.quick:
        reports = {node: soften_static(report) for node, report in reports.items()}
        differences = [soften_difference(finding) for finding in differences]
    report = group_reports(reports)
    comparison = Comparison(
        group_count=len(groups) if differences else 1,
        has_error=any(finding.severity == "error" for finding in differences),
    )
    new = [finding for finding in differences if not _repeats(finding, report.findings)]
    return replace(report, findings=(*report.findings, *new)), comparison


def _variables_to_forward(session: Session) -> dict[str, str]:
    if session.launcher.kind == "srun" or session.options.image:
        return {}
    return {name: value for name, value in os.environ.items() if _FORWARDED.match(name)}


def _repeats(difference: Finding, static_findings: Sequence[Finding]) -> bool:
    """Tell whether the static checks already report this minor difference, on the same nodes and as severely."""
    return difference.minor and any(
        other.subject == difference.subject
        and SEVERITIES.index(other.severity) <= SEVERITIES.index(difference.severity)
        for other in static_findings
    )


def smoke_nodes(session: Session, checks: Sequence[str]) -> Report:
    """Run these smoke tests on each node."""
    options = session.options
    seconds = session.seconds_for_step(_SMOKE_TIMEOUT, share=0.55 if options.quick else 0.8)
    request = RunSmoke(
        checks=tuple(checks),
        # The agent's limit is shorter than the coordinator's, so that it has time to stop a hung probe and answer.
        seconds=max(seconds - 4, 1),
        build_ops=options.build_ops,
        require_gpu=options.require_gpu,
        nvme_dir=str(options.extended.nvme_dir) if options.extended.nvme_dir else None,
        timeouts_fail=not options.quick,
    )
    answers = session.fleet.ask(session.for_all_nodes(request), SmokeResult, seconds + 2)
    reports = {node: answer.report for node, answer in answers.items()}
    if options.quick and not session.job_uses_mpi:
        reports = {node: _with_mpi_as_warnings(report) for node, report in reports.items()}
    return group_reports(reports)


def _with_mpi_as_warnings(report: Report) -> Report:
    """The subject of a probe's finding is the check that failed."""
    findings = (as_warning(finding) if finding.subject in _MPI_CHECKS else finding for finding in report.findings)
    return replace(report, findings=tuple(findings))
