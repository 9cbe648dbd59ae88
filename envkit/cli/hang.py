from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from envkit.cli import options
from envkit.cli.output import finish, progress, write


def hang(
    job_id: Annotated[str | None, Argument(metavar="[JOB_ID]", help="A running Slurm job of yours.")] = None,
    pid: Annotated[int | None, Option(help="A launcher on this machine, such as torchrun, in place of a job.")] = None,
    seconds: Annotated[float, Option(min=2, max=3600, help="How long a rank must do nothing to count as stuck.")] = 30,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
    # This is how `hang` starts itself on each node of the job.
    on_node: Annotated[bool, Option("--on-node", hidden=True)] = False,
) -> None:
    """Name the rank that a running job waits for, and the line that it is on. The job is not harmed.

    Example: envkit hang 12345
    """
    from envkit.commands.hang import hang
    from envkit.hang.slurm_job import lines_from_this_node

    if on_node:
        for line in lines_from_this_node(str(job_id), seconds):
            write(line.decode())
    else:
        report = hang(job_id, pid=pid, seconds=seconds, progress=progress)
        finish(replace(report, strict=strict), output_format)
