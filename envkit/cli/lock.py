from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envkit.cli import options
from envkit.cli.output import console, finish


class Mpi(str, Enum):
    site = "site"
    conda = "conda"


class Resolver(str, Enum):
    uv = "uv"
    pip_tools = "pip-tools"


Glibc = Annotated[
    str | None, Option(metavar="VERSION", help="The oldest glibc to run on. Default: as before, or 2.28.")
]
ResolverOption = Annotated[
    Resolver | None, Option(help="What solves PyPI's side. pip-tools follows pip.conf. Default: as before, or uv.")
]
ExcludeNewer = Annotated[
    str | None,
    Option(metavar="DATE", help="Use nothing published after this day, such as 2024-06-30. 'none' lifts it."),
]
Platforms = Annotated[
    list[str] | None, Option("--platform", metavar="NAME", help="Lock for this platform too, such as linux-aarch64.")
]
SpecFolder = Annotated[Path, Option("--spec", metavar="FOLDER", help="The folder with the spec and the lock.")]


def with_upgrade_value(arguments: list[str]) -> list[str]:
    """Turn a bare --upgrade into --upgrade=*, because typer has no option whose value may be left out."""
    following = [*arguments[1:], "-"]
    return [
        "--upgrade=*" if argument == "--upgrade" and after.startswith("-") else argument
        for argument, after in zip(arguments, following, strict=False)
    ]


def lock(
    spec: Annotated[
        Path, Argument(help="A folder with environment.in.yml and requirements.in, or an environment file.")
    ] = Path(),
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where the lock goes. Default: beside the spec.")
    ] = None,
    start_from: Annotated[
        str | None,
        Option("--from", metavar="STACK", help="Start a spec and lock from cuda12, cuda13 or cpu."),
    ] = None,
    upgrade: Annotated[
        list[str] | None,
        Option(metavar="[NAME]", help="Release the pin of this package, or with no name, all pins."),
    ] = None,
    check: Annotated[bool, Option("--check", help="Only say whether the lock is stale. Exit 1 if it is.")] = False,
    glibc: Glibc = None,
    resolver: ResolverOption = None,
    exclude_newer: ExcludeNewer = None,
    platform: Platforms = None,
    mpi: Annotated[
        Mpi | None, Option(help="Change the spec to use the machine's own MPI, or conda's. Default: as the spec says.")
    ] = None,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Turn a spec into conda-lock.yml, a hashed requirements.txt and a pinned environment.yml.

    Example: envkit lock --upgrade transformers
    """
    from envkit.commands.lock import LockOptions, lock

    report = lock(
        console(),
        spec,
        LockOptions(
            glibc=glibc,
            resolver=resolver.value if resolver else None,
            exclude_newer=exclude_newer,
            platforms=platform or (),
        ),
        output=output,
        start_from=start_from,
        upgrade=upgrade or (),
        check=check,
        mpi=mpi.value if mpi else None,
    )
    if report:
        finish(report, output_format)
