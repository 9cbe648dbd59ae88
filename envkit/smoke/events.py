"""Turns what a probe printed, and how it ended, into checks and findings."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from envkit.checks.host.toolchain import BUILD_TOOL_MISSING, PYTHON_HEADERS_MISSING
from envkit.logs.explaining import known_cause
from envkit.process import Outcome, last_lines
from envkit.rules import Check, Family, Finding, Fix, Rule
from envkit.rules.shared import (
    COLLECTIVE_TIMEOUT,
    KERNEL_CACHE_UNUSABLE,
    MASTER_UNREACHABLE,
    MPI_INIT_FAILED,
    MPI_SINGLETONS,
    NCCL_P2P_HANG,
    PROBE_TIMEOUT,
    RANK_ABSENT,
    RENDEZVOUS_TIMEOUT,
)
from envkit.smoke.protocol import Ended, Event, Failed, Passed, Pulse, Skipped
from envkit.smoke.stragglers import find_stragglers
from envkit.wording import ranges

logger = logging.getLogger(__name__)

GPU_HARDWARE_FAULT = Rule(
    id="gpu-hardware-fault",
    family=Family.LOGS,
    meaning="A GPU reported an uncorrectable memory or link error, or fell off its PCIe bus.",
    harm="Results from that GPU cannot be trusted, and the next job on that node fails too.",
    remedy="Exclude the node, and tell the administrators.",
)
PROBE_FAILED = Rule(
    id="probe-failed",
    family=Family.SMOKE,
    is_generic=True,
    meaning="A smoke test raised an error.",
    harm="A job would raise the same error.",
    remedy="Read the output that the finding quotes, and run `envkit doctor`.",
)
PROBE_CRASHED = Rule(
    id="probe-crashed",
    family=Family.SMOKE,
    is_generic=True,
    meaning="A smoke test was killed by a signal, or exited without a result.",
    harm="A job would crash in the same way.",
    remedy="Run `envkit doctor --deep`. The usual cause is a damaged library, or libraries from different builds.",
)
WRONG_RESULT = Rule(
    id="wrong-result",
    family=Family.SMOKE,
    is_generic=True,
    meaning="A kernel, collective or training step ran, and gave the wrong answer.",
    harm="A job would train on wrong numbers, with no error.",
    remedy="If only one GPU is wrong, exclude its node and report it. If all are wrong, run `envkit diff --deep`.",
)
TIMEOUT_NOT_APPLIED = Rule(
    id="timeout-not-applied",
    family=Family.SMOKE,
    severity="warning",
    meaning="The collective timeout that was asked for is not the one in force.",
    harm="The job can time out sooner than you expect. The first call that creates a process group sets its timeout, "
    "and later groups get torch's default.",
    remedy="Pass the timeout to the call that creates the process group.",
)
SAVE_NEAR_TIMEOUT = Rule(
    id="save-near-timeout",
    family=Family.SMOKE,
    severity="warning",
    meaning="Gathering and writing the weights would take more than half of the collective timeout.",
    harm="The other ranks wait during the save, so the job can time out after all of its training is done.",
    remedy="Raise the timeout, or save shards and merge them with `zero_to_fp32.py`.",
)
GPU_SLOW = Rule(
    id="gpu-slow",
    family=Family.SMOKE,
    severity="warning",
    meaning="A GPU is throttled, or runs at less than 60% of the speed of the node's other GPUs of the same model.",
    harm="Every rank waits for the slowest GPU.",
    remedy="Exclude the node, and tell the administrators.",
)

# These rules say that a probe failed, but not why.
UNEXPLAINED_FAILURES = (PROBE_FAILED, PROBE_CRASHED, PROBE_TIMEOUT)
# A rank that waits for another rank ends with one of these rules.
_FAILURES_FROM_WAITING = (*UNEXPLAINED_FAILURES, COLLECTIVE_TIMEOUT, RENDEZVOUS_TIMEOUT, MASTER_UNREACHABLE)
_FIXES = {
    MPI_SINGLETONS: Fix.say("put the mpirun of the MPI that mpi4py was built with first on PATH"),
    NCCL_P2P_HANG: Fix.export("NCCL_P2P_DISABLE", "1")
    + Fix.say("then ask the administrators to turn off PCIe ACS or the IOMMU"),
    GPU_HARDWARE_FAULT: Fix.say("tell the administrators"),
    KERNEL_CACHE_UNUSABLE: Fix.say("set that variable to a folder on the node's own disk"),
    BUILD_TOOL_MISSING: Fix.say("load or install a compiler, or set that variable to one that the job's nodes have"),
    PYTHON_HEADERS_MISSING: Fix.say("use a Python from conda or uv, or ask for Python's development package"),
    GPU_SLOW: Fix.say("tell the administrators, because every rank waits for the slowest GPU"),
    TIMEOUT_NOT_APPLIED: Fix.say("pass the timeout to the first call that creates the process group"),
    SAVE_NEAR_TIMEOUT: Fix.say("raise DEEPSPEED_TIMEOUT (minutes), or the Trainer's ddp_timeout (seconds)").otherwise(
        Fix.say("save shards with save_checkpoint, and run zero_to_fp32.py afterwards")
    ),
}
_AVOID_MPI = Fix.say("start jobs with deepspeed, torchrun or accelerate launch, so that MPI is never used")

_MARK = "@@envkit "
_EVENT_LINE = re.compile(_MARK + r"(\{.*\})")
_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event, strict=False)
_LAUNCHER_SIGNAL = re.compile(r"Signal \d+ \((SIG\w+)\)|exited on\s+signal \d+ \(([^)]+)\)|\(signal (\d+)\)")
# Matches the start of torchrun's own traceback and summary. That output is left out of a finding's evidence, so that
# the failed rank's last lines are shown.
_LAUNCHER_SUMMARY = re.compile(r"^.*(Sending process \d+ closing signal|failed \(exitcode: )", re.MULTILINE)
_SHOWN_LINES = 12
_CONDENSED_LINES = 60
_CONDENSED_LINE_LENGTH = 600


@dataclass(frozen=True, kw_only=True)
class Result:
    check: Check
    finding: Finding | None = None
    used_gpu: bool = False


def read_events(output: str) -> list[Event]:
    """Return the events in a probe's output, in the order in which they were printed."""
    events = []
    for match in _EVENT_LINE.finditer(output):
        try:
            events.append(_DECODER.decode(match[1]))
        except msgspec.DecodeError as error:
            # Another rank's output can corrupt an event's line, so skip it. If that line reported the end of a check,
            # the check is treated as not having finished.
            logger.debug("ignored a probe's event that cannot be read (%s): %s", error, match[1])
    return events


def has_failed_check(outcome: Outcome) -> bool:
    """Tell whether a rank reported a failure of its own, whatever happened to the probe afterwards."""
    return any(isinstance(event, Failed) for event in read_events(outcome.output))


def condensed(output: str) -> str:
    """Return a probe's output, shortened so that it can be sent to another node.

    It keeps each rank's last heartbeat, all other events, and the last lines of plain output.
    """
    events = read_events(output)
    last_pulses = {event.rank: event for event in events if isinstance(event, Pulse)}
    kept = [*(event for event in events if not isinstance(event, Pulse)), *last_pulses.values()]
    event_lines = [_MARK + msgspec.json.encode(event).decode() for event in kept]
    lines = [line for line in _EVENT_LINE.sub("", output).splitlines() if line.strip() and "NCCL INFO" not in line]
    return "\n".join(event_lines + [line[:_CONDENSED_LINE_LENGTH] for line in lines[-_CONDENSED_LINES:]])


def judge(names: Sequence[str], outcome: Outcome, ranks: int) -> list[Result]:
    """Return the results of the named checks, up to and including the first that failed.

    A check passes only if every rank says that it passed.
    """
    events = read_events(outcome.output)
    results: list[Result] = []
    for name in names:
        endings = [event for event in events if isinstance(event, Ended) and event.check == name]
        failure = next((event for event in endings if isinstance(event, Failed)), None)
        if failure or len(endings) < ranks:
            finding = _blame_stragglers(_finding_of_failure(name, failure, outcome), events, ranks)
            return [*results, _failed(name, finding, outcome, results)]
        results.append(_passed_or_skipped(name, endings))
    if not outcome.ok:
        # All checks finished, but the probe's process then crashed or hung. Fail the last check, because a real job
        # would also crash or hang when it exits.
        results[-1] = _failed(names[-1], _finding_of_failure(names[-1], None, outcome), outcome, results[:-1])
    return results


def _passed_or_skipped(name: str, endings: Sequence[Ended]) -> Result:
    seconds = max(event.seconds for event in endings)
    if skipped := next((event for event in endings if isinstance(event, Skipped)), None):
        return Result(check=Check(name=name, status="skipped", reason=skipped.detail, seconds=seconds))
    detail = next((event.detail for event in endings if event.detail), None)
    return Result(
        check=Check(name=name, status="passed", seconds=seconds, detail=detail),
        finding=_first_warning(name, endings),
        used_gpu=all(event.used_gpu for event in endings),
    )


def _first_warning(name: str, endings: Sequence[Ended]) -> Finding | None:
    for event in endings:
        if isinstance(event, Passed) and event.warning and (rule := event.rule):
            return rule.finding(severity="warning", subject=name, message=event.warning, fix=_FIXES.get(rule))
    return None


def _failed(name: str, finding: Finding, outcome: Outcome, earlier: Sequence[Result]) -> Result:
    seconds = max(0.0, outcome.seconds - sum(result.check.seconds for result in earlier))
    return Result(check=Check(name=name, status="failed", seconds=seconds), finding=finding)


def _finding_of_failure(name: str, failure: Failed | None, outcome: Outcome) -> Finding:
    """Return the finding for a failed check. `failure` is None if the probe crashed or hung without reporting."""
    output = _EVENT_LINE.sub("", outcome.output)
    if failure:
        rule, message = failure.rule or PROBE_FAILED, failure.detail.strip()
    else:
        rule = PROBE_TIMEOUT if outcome.timed_out else PROBE_CRASHED
        message = f"The probe {outcome.ending}."
        if not outcome.timed_out and (signal := _LAUNCHER_SIGNAL.search(output)):
            message += f" A rank was killed by a signal: {signal[signal.lastindex or 0]}."

    fix = _FIXES.get(rule, Fix())
    if rule in UNEXPLAINED_FAILURES and (cause := known_cause(f"{output}\n{failure.detail if failure else ''}")):
        rule, message, fix = cause.rule, f"{cause.message} {message}", cause.fix
        if rule is MPI_INIT_FAILED and not cause.advises_launcher:
            fix = fix.otherwise(_AVOID_MPI)
    elif rule is PROBE_TIMEOUT:
        longer = f"{outcome.seconds * 3:.0f}"
        intro = "on a slow file system, allow more time"
        fix = Fix.run("envkit", "smoke", "--only", name, "--timeout", longer, intro=intro)

    ranks_output = _LAUNCHER_SUMMARY.split(output)[0]
    evidence = last_lines(ranks_output if ranks_output.strip() else output, _SHOWN_LINES)
    # A failed check is an error, even under a rule that usually only warns.
    return rule.finding(severity="error", subject=name, message=message, fix=fix, evidence=evidence)


def _blame_stragglers(finding: Finding, events: Sequence[Event], ranks: int) -> Finding:
    """Return a finding about the ranks that the others waited for. If there are none, return `finding`."""
    stragglers = find_stragglers(events, ranks)
    if not stragglers.ranks or not any(rule.raised(finding) for rule in _FAILURES_FROM_WAITING):
        return finding
    who = f"Rank {ranges(stragglers.ranks)}"
    return RANK_ABSENT.finding(
        subject=finding.subject,
        message=f"{who} {stragglers.what_happened} during {finding.subject}, while the others waited.",
        fix=Fix.say("check what else is running on that rank's node and GPU"),
        evidence=finding.evidence[-2:],
    )
