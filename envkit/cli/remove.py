from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envkit.cli.lock import SpecFolder
from envkit.cli.output import console


def remove(
    packages: Annotated[list[str], Argument(metavar="PACKAGE...", help="A name, a folder or a git URL.")],
    conda: Annotated[bool, Option("--conda", help="Remove conda's package, and not PyPI's of the same name.")] = False,
    spec: SpecFolder = Path(),
) -> None:
    """Remove packages from the spec, and lock it again. What only they needed goes too.

    Example: envkit remove peft
    """
    from envkit.commands.lock import remove

    remove(console(), spec, packages, conda=conda)
