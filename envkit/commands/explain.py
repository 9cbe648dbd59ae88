"""`envkit explain`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from envkit.checks.facts import Facts
from envkit.commands.confirming import with_environment
from envkit.environment.target import find_target
from envkit.errors import InputError
from envkit.files import display_name
from envkit.logs.accounting import with_record
from envkit.logs.reporting import JobReading, read_job, summary_of
from envkit.logs.sources import by_job, expand, newest_job
from envkit.rules import Report
from envkit.schedulers.slurm.records import JOB_ID, ask_slurm
from envkit.wording import first_few


def explain(*logs: str | Path, prefix: str | Path | None = None, name: str | None = None) -> Report:
    """Say how a job ended, and name the root cause of its failure. Given an environment, fit the fix to it.

    Each of `logs` is a file, a folder, "-" or a Slurm job id. With none, the newest job log in this folder is read.
    """
    facts = Facts(find_target(prefix, name)) if prefix or name else None
    paths = [Path(log) for log in logs] or newest_job(Path())
    jobs = _read_jobs(paths)
    source = first_few(list(map(display_name, paths)))
    if len(jobs) > 1:
        report = summary_of({job: reading.report for job, reading in jobs.items()}, source)
        reading = JobReading(report=report)
    else:
        (reading,) = jobs.values()
    report = with_environment(reading, facts) if facts else reading.report
    if not logs:
        report = replace(report, compared_with=(f"{source} (the newest job in this folder)",))
    return report.finished()


def _read_jobs(paths: Sequence[Path]) -> dict[str, JobReading]:
    ids = [path for path in paths if JOB_ID.fullmatch(str(path)) and not os.path.lexists(path)]
    files = [path for path in paths if path not in ids]
    records = [job for job_id in ids for job in ask_slurm(str(job_id))]
    if len(records) == 1:
        # Logs that are named beside one job id are more of that job's logs.
        return {records[0].id: with_record(read_job(expand([*records[0].logs, *files])), records[0])}
    jobs = {name: read_job(own) for name, own in by_job(expand(files)).items()} if files else {}
    if not records and all(reading.is_empty for reading in jobs.values()):
        raise InputError(first_few(list(map(display_name, paths))), "is empty, so there is nothing to explain")
    return jobs | {job.id: with_record(read_job(expand(job.logs)), job) for job in records}
