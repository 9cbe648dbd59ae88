from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envkit.cli import options
from envkit.cli.lock import ExcludeNewer, Glibc, Platforms, ResolverOption
from envkit.cli.output import console


def init(
    files: Annotated[
        list[Path] | None, Argument(help="The files that list the project's packages. Default: those in this folder.")
    ] = None,
    prefix: Annotated[Path | None, Option("--prefix", "-p", help="Take the packages from this environment.")] = None,
    stack: Annotated[str | None, Option(metavar="NAME", help="Start from cuda12, cuda13 or cpu.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="The GPU to train on, such as a100 or sm_90. Default: this host's.")
    ] = None,
    python: Annotated[
        str | None,
        Option(metavar="VERSION", help="Such as 3.10. Default: one that the project's pins have wheels for."),
    ] = None,
    groups: options.Groups = None,
    extras: options.Extras = None,
    exclude_newer: ExcludeNewer = None,
    resolver: ResolverOption = None,
    platform: Platforms = None,
    glibc: Glibc = None,
) -> None:
    """Write a spec and a lock for the project in this folder. In an empty folder, start from the default stack.

    It reads requirements*.txt, environment.yml, pyproject.toml and setup.cfg. No file of yours is lost.

    Example: envkit init --gpu a100
    """
    from envkit.commands.init import init
    from envkit.commands.lock import LockOptions
    from envkit.locks.model import Choice

    init(
        console(),
        files or (),
        LockOptions(
            glibc=glibc,
            resolver=resolver.value if resolver else None,
            exclude_newer=exclude_newer,
            platforms=platform or (),
        ),
        choice=Choice.of(None, None, groups or (), extras or ()),
        prefix=prefix,
        stack=stack,
        gpu=gpu,
        python=python,
    )
