"""What Slurm knows about one job: how it ended, what it used, and where its logs are.

`scontrol` knows the paths of the logs, but forgets a job minutes after its end. `sacct` remembers, but only where
accounting is on, and it has the paths only from Slurm 24.05. So both are asked.
"""

import glob
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from envkit import process
from envkit.errors import EnvkitError

JOB_ID = re.compile(r"[1-9]\d{0,9}(?:[_+]\d{1,7})?")
_TIMEOUT_SECONDS = 30
_FIELDS = ("JobID", "JobIDRaw", "State", "ExitCode", "Elapsed", "Timelimit", "ReqMem", "MaxRSS", "NodeList", "User")
_SCONTROL_FIELD = re.compile(r"(?:^|\s)([A-Z][\w:/]*)=(.*?)(?=\s+[A-Z][\w:/]*=|\s*$)", re.MULTILINE)
_PLACEHOLDER = re.compile(r"%(\d{0,2})([%A-Za-z])")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    state: str
    nodes: str


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    id: str
    # As Slurm writes it: COMPLETED, FAILED, TIMEOUT, CANCELLED, OUT_OF_MEMORY, NODE_FAIL, RUNNING and so on.
    state: str
    # The id of the user who cancelled the job, if accounting knows it.
    cancelled_by: str = ""
    exit_status: int = 0
    signal: int = 0
    elapsed: str = ""
    time_limit: str = ""
    nodes: str = ""
    # The memory that was asked for, as Slurm writes it, and the most that one task used, in bytes.
    memory: str = ""
    peak_memory: int | None = None
    steps: tuple[Step, ...] = ()
    logs: tuple[Path, ...] = ()


def ask_slurm(job_id: str) -> list[SlurmJob]:
    """Return the job with this id, or each task of an array."""
    if not shutil.which("scontrol") and not shutil.which("sacct"):
        raise EnvkitError(f"{job_id} is not a file, and there is no Slurm here to ask for that job; pass the job's log")
    shown = process.run(["scontrol", "show", "job", job_id], timeout=_TIMEOUT_SECONDS)
    recent = {job.id: job for job in _from_scontrol(shown.output if shown.ok else "")}
    accounted = {job.id: job for job in _from_accounting(job_id)}
    for name in recent.keys() & accounted.keys():
        # Accounting can lag behind the controller, but only it has the steps.
        extra = accounted[name]
        recent[name] = replace(
            recent[name], steps=extra.steps, peak_memory=extra.peak_memory, cancelled_by=extra.cancelled_by
        )
    if jobs := list((accounted | recent).values()):
        return jobs
    said = " ".join(shown.tail(1)) or f"it {shown.ending}"
    raise EnvkitError(
        f"{job_id} is not a file, and Slurm has no record of that job (scontrol: {said}). Without accounting, Slurm "
        f"forgets a job minutes after its end; pass its log, such as slurm-{job_id}.out"
    )


def _from_scontrol(output: str) -> list[SlurmJob]:
    jobs = []
    for record in re.split(r"(?m)^(?=JobId=)", output):
        fields = dict(_SCONTROL_FIELD.findall(record))
        if "JobState" not in fields or "JobId" not in fields:
            continue
        task = fields.get("ArrayTaskId", "")
        job_id = f"{fields.get('ArrayJobId')}_{task}" if task.isdigit() else fields["JobId"]
        names = _Names(job_id, fields["JobId"], fields.get("JobName", ""), fields.get("UserId", "").partition("(")[0])
        status, signal = _exit_code(fields.get("ExitCode", ""))
        job = SlurmJob(
            id=job_id,
            state=fields["JobState"],
            exit_status=status,
            signal=signal,
            elapsed=fields.get("RunTime", ""),
            time_limit=fields.get("TimeLimit", ""),
            nodes=fields.get("NodeList", "").replace("(null)", ""),
            memory=fields.get("MinMemoryNode", "").lstrip("0"),
            logs=_find_logs([fields.get("StdOut", ""), fields.get("StdErr", "")], fields.get("WorkDir", ""), names),
        )
        jobs.append(job)
    return jobs


def _sacct(job_id: str, *fields: str) -> list[list[str]]:
    """Return accounting's rows for a job and its steps. There are none if accounting is off, or lacks a field."""
    command = [
        "sacct",
        "--jobs",
        job_id,
        "--noheader",
        "--parsable2",
        "--delimiter=\x1f",
        f"--format={','.join(fields)}",
    ]
    done = process.run(command, timeout=_TIMEOUT_SECONDS)
    rows = (line.split("\x1f") for line in done.output.split("\n") if done.ok)
    return [row for row in rows if len(row) == len(fields)]


def _from_accounting(job_id: str) -> list[SlurmJob]:
    names = (*_FIELDS, "JobName", "WorkDir")
    rows = [dict(zip(names, row, strict=True)) for row in _sacct(job_id, *names)]
    patterns = {row[0]: row[1:] for row in _sacct(job_id, "JobID", "StdOut", "StdErr")} if rows else {}
    jobs = []
    for row in (row for row in rows if "." not in row["JobID"]):
        steps = [step for step in rows if step["JobID"].startswith(f"{row['JobID']}.")]
        state, _, by = row["State"].partition(" by ")
        status, signal = _exit_code(row["ExitCode"])
        own_names = _Names(row["JobID"], row["JobIDRaw"], row["JobName"], row["User"])
        job = SlurmJob(
            id=row["JobID"],
            state=state,
            cancelled_by=by,
            exit_status=status,
            signal=signal,
            elapsed=row["Elapsed"],
            time_limit=row["Timelimit"],
            nodes=row["NodeList"].replace("None assigned", ""),
            memory=row["ReqMem"].lstrip("0?"),
            peak_memory=max(filter(None, (_in_bytes(step["MaxRSS"]) for step in steps)), default=None),
            steps=tuple(Step(name=step["JobID"], state=step["State"], nodes=step["NodeList"]) for step in steps),
            logs=_find_logs(patterns.get(row["JobID"], []), row["WorkDir"], own_names),
        )
        jobs.append(job)
    return jobs


@dataclass(frozen=True)
class _Names:
    """What the placeholders in a log's name stand for."""

    # For a task of an array, the id is 12_3. The raw id is the task's own number.
    id: str
    raw_id: str
    job_name: str
    user: str

    def glob_of(self, pattern: str) -> str:
        array, _, task = self.id.partition("_")
        values = {"j": self.raw_id, "A": array, "a": task or "*", "x": self.job_name, "u": self.user, "%": "%"}

        def value(found: re.Match[str]) -> str:
            text = values.get(found[2], "*")
            return text if text == "*" else glob.escape(text.zfill(int(found[1] or 0)) if text.isdigit() else text)

        return _PLACEHOLDER.sub(value, glob.escape(pattern))


def _find_logs(patterns: list[str], folder: str, names: _Names) -> tuple[Path, ...]:
    """Return the logs that exist. If Slurm does not name them, look for the job's id in the folder where it ran."""
    wanted = [names.glob_of(pattern) for pattern in patterns if pattern and pattern != os.devnull]
    if not any(patterns):
        endings = (".out", ".err", ".log")
        ids = map(glob.escape, {names.id, names.raw_id})
        # slurm-4_1.out is the log of a task of array 4, and not that of job 1.
        separators = ("", "*[-.]", "*[!0-9]_")
        starts = [f"{place}{start}{id_}" for id_ in ids for place in ("", "*/") for start in separators]
        wanted = [f"{start}{ending}" for start in starts for ending in endings]
    found = (path for pattern in wanted for path in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))))
    return tuple(map(Path, dict.fromkeys(filter(os.path.isfile, found))))


def _exit_code(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,3}):(\d{1,3})", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _in_bytes(text: str) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGT]?)", text)
    return int(float(found[1]) * _UNITS.get(found[2], 1)) if found else None
