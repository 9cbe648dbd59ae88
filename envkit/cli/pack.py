from pathlib import Path
from typing import Annotated

from typer import Option

from envkit.cli import options
from envkit.cli.output import finish, progress


def pack(
    output: Annotated[Path, Option("--output", "-o", help="The file to write, such as train.tar.zst.")],
    prefix: options.Prefix = None,
    name: options.Name = None,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Write an environment as one file, for sync, run --pack and sbatch --pack. It refuses a damaged one.

    Example: envkit pack --prefix ~/envs/train -o train.tar.zst
    """
    from envkit.commands.pack import pack

    finish(pack(output, prefix=prefix, name=name, strict=strict, progress=progress), output_format)
