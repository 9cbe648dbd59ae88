"""Joins Slurm's record of a job to what its logs show. The record says how it ended; the logs usually say why."""

import pwd
import signal
from dataclasses import replace

from envkit.logs.reporting import JobReading
from envkit.logs.signatures import table
from envkit.rules import Check, Finding, Fix
from envkit.rules.model import JobOutcome
from envkit.rules.shared import UNKNOWN_FAILURE
from envkit.schedulers.slurm.records import SlurmJob
from envkit.wording import in_units

# Slurm's final states. A job in any other state has not ended.
_OUTCOMES: dict[str, JobOutcome] = {
    "COMPLETED": "finished",
    "TIMEOUT": "timed-out",
    "DEADLINE": "timed-out",
    "CANCELLED": "cancelled",
    "PREEMPTED": "cancelled",
    "FAILED": "failed",
    "OUT_OF_MEMORY": "failed",
    "NODE_FAIL": "failed",
    "BOOT_FAIL": "failed",
}
_CAUSE_OF_STATE = {
    "TIMEOUT": "slurm-time-limit",
    "DEADLINE": "slurm-time-limit",
    "CANCELLED": "job-cancelled",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "host-oom",
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
}
_CAUSE_OF_SIGNAL = {
    signal.SIGKILL.value: "killed",
    signal.SIGSEGV.value: "native-crash",
    signal.SIGABRT.value: "native-crash",
    signal.SIGILL.value: "cpu-instruction-unsupported",
    signal.SIGBUS.value: "bus-error",
    signal.SIGTERM.value: "terminated",
}
# A shell reports a command that signal N killed with the status 128 + N.
_KILLED_STATUS = 128


def with_record(reading: JobReading, job: SlurmJob) -> JobReading:
    """Return the reading of a job's logs, completed by its record."""
    report, recorded = reading.report, _OUTCOMES.get(job.state)
    out_of_memory = any(step.state == "OUT_OF_MEMORY" for step in job.steps)
    if out_of_memory and recorded in ("finished", "failed"):
        recorded = "failed"
    summary = _summary(job)
    if not recorded:
        check = Check(name="slurm", status="skipped", reason=f"{summary}; it has not ended")
        outcome: JobOutcome = report.outcome if report.outcome == "failed" else "no-ending"
        return replace(reading, report=replace(report, checks=(check, *report.checks), outcome=outcome))

    check = Check(name="slurm", status="passed" if recorded == "finished" else "failed", detail=summary)
    findings = list(report.findings)
    root = findings[0] if findings and findings[0].severity == "error" else None
    # A batch script's status is that of its last command, so COMPLETED does not outweigh a failure in the logs.
    logs_show_failure = root and report.outcome == "failed" and not UNKNOWN_FAILURE.raised(root)
    if recorded != "finished":
        stated = _finding(job, "OUT_OF_MEMORY" if out_of_memory and recorded == "failed" else job.state, summary)
        if not root:
            findings.insert(0, stated)
        elif root.rule == stated.rule:
            findings[0] = replace(root, message=stated.message, fix_steps=stated.fix_steps)
        elif _says_more(stated, root, job, report.outcome):
            findings[0] = replace(stated, file=root.file, line=root.line, evidence=root.evidence)
    outcome = "failed" if logs_show_failure or (recorded == "finished" and report.outcome == "failed") else recorded
    report = replace(report, checks=(check, *report.checks), findings=tuple(findings), outcome=outcome)
    return replace(reading, report=report)


def _says_more(stated: Finding, root: Finding, job: SlurmJob, outcome: JobOutcome | None) -> bool:
    """Tell whether the record names the cause better than the logs do."""
    # When one task fails, srun sends SIGTERM to the others, and may then exit with their status.
    is_echo = job.state == "FAILED" and outcome == "failed" and stated.rule == "job-cancelled"
    return (
        not UNKNOWN_FAILURE.raised(stated) and not is_echo and (UNKNOWN_FAILURE.raised(root) or outcome == "cancelled")
    )


def _summary(job: SlurmJob) -> str:
    parts = [f"job {job.id} is {job.state}"]
    if job.state in _OUTCOMES:
        parts.append(f"exit code {job.exit_status}:{job.signal}")
    parts.append(f"{job.elapsed} of {job.time_limit}")
    if job.nodes:
        parts.append(f"on {job.nodes}")
    if job.peak_memory:
        parts.append(f"largest task {in_units(job.peak_memory)}")
    if job.memory:
        parts.append(f"{job.memory} of memory asked for")
    return ", ".join(parts)


def _finding(job: SlurmJob, state: str, summary: str) -> Finding:
    subject = job.nodes or "the job"
    name = _CAUSE_OF_STATE.get(state) or _CAUSE_OF_SIGNAL.get(job.signal or job.exit_status - _KILLED_STATUS)
    cause = table().causes.get(name or "")
    if not cause or not cause.rule:
        message = f"The job exited with status {job.exit_status}, and its logs show no error."
        fix = Fix.say("add set -x to the job script to see which command fails, and keep that command's standard error")
        return UNKNOWN_FAILURE.finding(subject=subject, message=message, fix=fix, evidence=(summary,))
    message, fix = cause.message, cause.fix
    if state == "CANCELLED" and job.cancelled_by.isdigit():
        message, fix = f"The job was cancelled by {_user_name(int(job.cancelled_by))}.", Fix.say("submit it again")
    elif state == "CANCELLED":
        fix = fix.with_text(lambda text: text.replace("<job>", job.id))
    elif state == "TIMEOUT":
        message = f"The job reached its time limit of {job.time_limit}."
    return cause.rule.finding(severity="error", subject=subject, message=message, fix=fix, evidence=(summary,))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return f"user {uid}"
