"""`envkit explain`."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.checks.facts import Facts
from envkit.commands.confirming import with_environment
from envkit.environment.target import find_target
from envkit.errors import InputError
from envkit.files import display_name
from envkit.hang.dumps import find_dumps, read_dumps
from envkit.hang.waits import judge_dumps
from envkit.logs.accounting import with_record
from envkit.logs.reporting import JobReading, read_job, summary_of
from envkit.logs.sources import by_job, expand, newest_job
from envkit.rules import Report
from envkit.schedulers.slurm.records import JOB_ID, ask_slurm
from envkit.wording import first_few

_SYMPTOMS_OF_A_WAIT = ("collective-timeout", "collective-mismatch", "rank-absent", "nccl-p2p-hang", "unknown-failure")


def explain(*logs: str | Path, prefix: str | Path | None = None, name: str | None = None) -> Report:
    """Say how a job ended, and name the root cause of its failure. Given an environment, fit the fix to it.

    Each of `logs` is a file, a folder, "-" or a Slurm job id. With none, the newest job log in this folder is read.
    Dumps of torch's flight recorder may be among the files.
    """
    facts = Facts(find_target(prefix, name)) if prefix or name else None
    paths = [Path(log) for log in logs] or newest_job(Path())
    dumps = find_dumps(paths)
    jobs = _read_jobs(paths, set(dumps.values()))
    source = first_few(list(map(display_name, paths)))
    if not jobs:
        return _with_dumps(Report(command="explain"), dumps).finished()
    if len(jobs) > 1:
        report = summary_of({job: reading.report for job, reading in jobs.items()}, source)
        reading = JobReading(report=report)
    else:
        (reading,) = jobs.values()
    report = with_environment(reading, facts) if facts else reading.report
    if dumps and len(jobs) == 1:
        report = _with_dumps(report, dumps)
    if not logs:
        report = replace(report, compared_with=(f"{source} (the newest job in this folder)",))
    return report.finished()


def _with_dumps(report: Report, files: Mapping[int, Path]) -> Report:
    """Add what the flight recorder shows. A timeout in the log is its symptom, and any other failure its cause."""
    check, found = judge_dumps(*read_dumps(dict(files)))
    first = files[min(files)]
    source = f"{first} and {len(files) - 1:,} more dumps" if len(files) > 1 else str(first)
    own = [f for f in report.findings if not (found and f.severity == "error" and f.rule in _SYMPTOMS_OF_A_WAIT)]
    if len(own) < len(report.findings):
        root = next(finding for finding in report.findings if finding not in own)
        found = [replace(found[0], symptoms=(*found[0].symptoms, f"in the log, {root.rule}: {root.message}"))]
    return replace(
        report, compared_with=(*report.compared_with, source), checks=(*report.checks, check), findings=(*own, *found)
    )


def _read_jobs(paths: Sequence[Path], dumps: Collection[Path]) -> dict[str, JobReading]:
    ids = [path for path in paths if JOB_ID.fullmatch(str(path)) and not os.path.lexists(path)]
    files = expand([path for path in paths if path not in ids], dumps)
    records = [job for job_id in ids for job in ask_slurm(str(job_id))]
    if len(records) == 1:
        # Logs that are named beside one job id are more of that job's logs.
        return {
            records[0].id: with_record(read_job(list(dict.fromkeys([*expand(records[0].logs), *files]))), records[0])
        }
    jobs = {name: read_job(own) for name, own in by_job(files).items()} if files else {}
    if not records and not dumps and all(reading.is_empty for reading in jobs.values()):
        raise InputError(first_few(list(map(display_name, paths))), "is empty, so there is nothing to explain")
    return jobs | {job.id: with_record(read_job(expand(job.logs)), job) for job in records}
