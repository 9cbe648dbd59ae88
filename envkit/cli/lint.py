from pathlib import Path
from typing import Annotated

from typer import Argument

from envkit.cli import options
from envkit.cli.output import finish


def lint(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Job scripts, their configs and hostfiles, or a project's folder."),
    ] = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Find what would stop a job, in its script and the configs that it names. Runs nothing.

    Example: envkit lint job.sbatch
    """
    from envkit.commands.lint import lint

    finish(lint(*options.files_or_stdin(files), prefix=prefix, name=name, strict=strict), output_format)
