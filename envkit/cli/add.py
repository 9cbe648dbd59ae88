from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envkit.cli.lock import SpecFolder
from envkit.cli.output import console


def add(
    packages: Annotated[
        list[str] | None,
        Argument(metavar="PACKAGE...", help="A name, a requirement such as 'peft>=0.12', or a git URL."),
    ] = None,
    editable: Annotated[
        list[str] | None, Option("--editable", "-e", metavar="FOLDER", help="A project to install in editable mode.")
    ] = None,
    conda: Annotated[bool, Option("--conda", help="Take the packages from conda, and not from PyPI.")] = False,
    spec: SpecFolder = Path(),
) -> None:
    """Add packages to the spec, and lock it again. If they cannot be solved, nothing is changed.

    Example: envkit add peft flash-attn -e .
    """
    from envkit.commands.lock import add

    add(console(), spec, packages or (), editables=editable or (), conda=conda)
