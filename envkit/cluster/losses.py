"""Lost nodes: those that the coordinator can no longer ask, and the findings that report them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from envkit.cluster.blame import finding_on
from envkit.cluster.nodes import abbreviate
from envkit.cluster.quick import ALLOW_MORE_TIME, CHECK_NOT_REACHED
from envkit.rules import Family, Finding, Fix, Rule

NODE_FAILURE = Rule(
    id="node-failure",
    family=Family.LOGS,
    meaning="A node died or stopped answering.",
    harm="The ranks on all other nodes wait for it.",
    remedy="Submit the job again. If the same node fails again, leave it out with `sbatch --exclude`.",
)
NODE_CANNOT_RUN = Rule(
    id="node-cannot-run",
    family=Family.CLUSTER,
    meaning="A node cannot start envkit, runs another version of it, or cannot find the environment or the lock.",
    harm="The node was not checked. If it cannot find the environment, the job will not find it there either.",
    remedy="Put envkit, the environment and the lock on a file system that every node mounts at the same path.",
)

# What shells, srun and mpirun print when the program to start does not exist.
_PROGRAM_NOT_FOUND = re.compile(r"No such file|not found|unable to (launch|find)")
_WAITS_FOR_RESOURCES = "step creation temporarily disabled"


class LossCause(Enum):
    # The agent's command ended before the agent sent anything.
    START_FAILED = auto()
    # srun ended without having run that command.
    STEP_FAILED = auto()
    OTHER_VERSION = auto()
    REQUEST_FAILED = auto()
    NO_ENVIRONMENT = auto()
    # The launcher ended after the agent had started.
    EXITED = auto()
    # The agent's heartbeats stopped.
    SILENT = auto()
    TIMED_OUT = auto()


_MESSAGES = {
    LossCause.START_FAILED: "{nodes} could not start envkit.",
    LossCause.OTHER_VERSION: "The version of envkit on {nodes} cannot work with the version that started this check.",
    LossCause.REQUEST_FAILED: "{nodes} cannot be checked: {detail}.",
    LossCause.NO_ENVIRONMENT: "{nodes} cannot be checked: {detail}.",
    LossCause.STEP_FAILED: "srun could not start a step on {nodes}.",
    LossCause.EXITED: "The connection to {nodes} ended during the check.",
    LossCause.SILENT: "{nodes} stopped answering.",
    LossCause.TIMED_OUT: "{nodes} did not answer within {detail}.",
}


@dataclass(frozen=True, kw_only=True)
class Loss:
    cause: LossCause
    # The agent's error message, or the timeout that passed.
    detail: str = ""
    # The end of what the launcher printed.
    last_lines: tuple[str, ...] = ()
    # Whether the node failed to run even an empty command, while another did. None until that has been tried.
    is_dead: bool | None = None

    @property
    def is_envkit_missing(self) -> bool:
        return self.cause is LossCause.START_FAILED and bool(_PROGRAM_NOT_FOUND.search(" ".join(self.last_lines)))


def is_proof(loss: Loss, *, in_image: bool) -> bool:
    """Tell whether the loss shows that the job would fail. A node that is only slow, or lacks envkit, may run it."""
    image_did_not_start = in_image and loss.cause is LossCause.START_FAILED and not loss.is_envkit_missing
    return bool(loss.is_dead) or loss.cause is LossCause.NO_ENVIRONMENT or image_did_not_start


def loss_findings(
    lost: Mapping[str, Loss], all_nodes: Collection[str], program: str, *, as_warnings: bool = False
) -> list[Finding]:
    """Return one finding for each group of nodes that were lost in the same way. The nodes had to start `program`."""
    groups: dict[tuple[LossCause, str, bool], list[str]] = {}
    for node, loss in lost.items():
        groups.setdefault((loss.cause, loss.detail, loss.is_envkit_missing), []).append(node)
    findings = []
    for nodes in groups.values():
        finding = _finding(lost[nodes[0]], nodes, program)
        if as_warnings:
            findings.append(_as_warning(finding, lost[nodes[0]]))
        else:
            findings.append(finding_on(nodes, all_nodes, finding))
    return findings


def _finding(loss: Loss, nodes: list[str], program: str) -> Finding:
    message = _MESSAGES[loss.cause].format(nodes=abbreviate(nodes), detail=loss.detail)
    rule, fix = NODE_FAILURE, Fix()
    if loss.cause in (LossCause.OTHER_VERSION, LossCause.REQUEST_FAILED, LossCause.NO_ENVIRONMENT):
        rule = NODE_CANNOT_RUN
    elif loss.is_envkit_missing:
        rule, fix = NODE_CANNOT_RUN, Fix.say("install envkit on a file system that every node mounts")
        message += f" Each node starts envkit with {program}, so that path must exist on every node."
    elif loss.is_dead:
        message += " Even an empty command cannot be started there."
    subject = abbreviate(nodes)
    return rule.finding(subject=subject, message=message, fix=fix, evidence=loss.last_lines, nodes=tuple(nodes))


def _as_warning(finding: Finding, loss: Loss) -> Finding:
    if NODE_CANNOT_RUN.raised(finding):
        return replace(finding, severity="warning")
    fix = ALLOW_MORE_TIME if loss.cause in (LossCause.TIMED_OUT, LossCause.SILENT) else None
    if _WAITS_FOR_RESOURCES in " ".join(loss.last_lines):
        fix = Fix.say("run the check before the job's own steps: one of them holds the GPUs")
    return CHECK_NOT_REACHED.finding(
        subject=finding.subject,
        message=f"{finding.message} That does not show that the job would fail there.",
        fix=fix,
        evidence=finding.evidence,
        nodes=finding.nodes,
    )
