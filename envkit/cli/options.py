"""Options that several commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Format(str, Enum):
    text = "text"
    json = "json"


Locks = Annotated[
    list[Path] | None,
    Argument(
        metavar="[LOCK]...",
        help="Lock files or a folder of them. Default: those in this folder, or else the one that sync recorded.",
    ),
]
Stack = Annotated[
    str | None, Option("--stack", metavar="NAME", help="Use one of envkit's stacks: cuda12, cuda13 or cpu.")
]
Prefix = Annotated[
    Path | None, Option("--prefix", "-p", help="A conda environment or a venv. Default: the active one.")
]
Name = Annotated[str | None, Option("--name", "-n", help="A conda environment, by name.")]
Only = Annotated[list[str] | None, Option(metavar="CHECKS", help="Run only these checks, separated by commas.")]
Skip = Annotated[list[str] | None, Option(metavar="CHECKS", help="Leave these checks out.")]
Strict = Annotated[bool, Option("--strict", help="Exit 1 on warnings too.")]
OutputFormat = Annotated[Format, Option("--format", case_sensitive=False, help="How to print the report.")]
Deep = Annotated[bool, Option("--deep", help="Hash every file, and not only compare its kind and size.")]
BuildOps = Annotated[
    bool, Option("--build-ops", help="Also build and test fused_adam, cpu_adam and async_io. Takes minutes.")
]
RequireGpu = Annotated[bool, Option("--require-gpu", help="Exit 1 when no GPU was tested.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", min=1, max=86400, help="The time limit of each probe.")]
