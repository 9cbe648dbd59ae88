"""What `--quick` does with a fault that is no proof that the job would fail: it warns, and the job goes on."""

from collections.abc import Sequence
from dataclasses import replace

from envkit.errors import EnvkitError
from envkit.rules import Check, Family, Finding, Fix, Report, Rule
from envkit.rules.model import status_of
from envkit.rules.registry import rule_of
from envkit.rules.shared import PACKAGE_MISSING
from envkit.wording import first_few

CHECK_NOT_REACHED = Rule(
    id="check-not-reached",
    family=Family.CLUSTER,
    severity="warning",
    meaning="`cluster --quick` ran out of time, or could not get to a node or a GPU. The job goes on.",
    harm="A fault in what was not checked will stop the job later. A slow file system is the usual cause.",
    remedy="Allow more time with `--time-limit`, or run `envkit cluster` without `--quick`.",
)
ALLOW_MORE_TIME = Fix.say("on a slow file system, allow more time: envkit cluster --quick --time-limit 300")

# No job runs without these. If the dynamic loader refuses one of their libraries, that needs no probe to prove it.
_ALWAYS_LOADED = ("python", "torch", "pytorch", "libtorch")
_CHECKS_SHOWN = 6


def soften_static(report: Report) -> Report:
    """Return one node's static report with warnings in place of errors. The probes show which of them stop a job."""
    findings = tuple(finding if _is_proof(finding) else as_warning(finding) for finding in report.findings)
    if status_of(findings) == "failed":
        return replace(report, findings=findings)
    # A check that has only warnings has passed, as it has in every other report.
    checks = (replace(check, status="passed") if check.status == "failed" else check for check in report.checks)
    return replace(report, checks=tuple(checks), findings=findings)


def _is_proof(finding: Finding) -> bool:
    if PACKAGE_MISSING.raised(finding):
        # The job might not import a minor package. It will import an important one, such as deepspeed.
        return not finding.minor
    try:
        return finding.subject in _ALWAYS_LOADED and rule_of(finding).family is Family.LINKING
    except EnvkitError:
        # This envkit does not know the finding's rule. A node's image may hold a newer envkit.
        return False


def as_warning(finding: Finding) -> Finding:
    return replace(finding, severity="warning") if finding.severity == "error" else finding


def soften_difference(finding: Finding) -> Finding:
    """Return a difference between nodes as a warning if it is minor. Two versions of torch remain an error."""
    return as_warning(finding) if finding.minor else finding


def out_of_time(checks: Sequence[Check]) -> list[Finding]:
    """Return the one finding that lists the checks for which the time ran out, if there are any."""
    if not checks:
        return []
    names = first_few([check.name for check in checks], _CHECKS_SHOWN)
    message = f"The time ran out before these checks had finished: {names}. That does not show a fault."
    return [CHECK_NOT_REACHED.finding(subject=checks[0].name, message=message, fix=ALLOW_MORE_TIME)]
