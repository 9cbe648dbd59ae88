"""Options that several commands share."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envkit.environment.target import choose_target
from envkit.errors import EnvkitError


class Format(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"
    junit = "junit"
    github = "github"


Locks = Annotated[
    list[Path] | None,
    Argument(
        metavar="[LOCK]...",
        help="Locks, listings or a pack, a folder of locks, or - for standard input. "
        "Default: those in this folder, or else the one that sync recorded.",
    ),
]
Stack = Annotated[
    str | None,
    Option(
        "--stack",
        metavar="NAME",
        autocompletion=lambda: ["cuda12", "cuda13", "cpu"],
        help="Use one of envkit's stacks: cuda12, cuda13 or cpu.",
    ),
]
Prefix = Annotated[
    Path | None, Option("--prefix", "-p", help="A conda environment or a venv. Default: the active one.")
]
Name = Annotated[str | None, Option("--name", "-n", help="A conda environment, by name.")]
Pack = Annotated[
    Path | None,
    Option(metavar="FILE", help="Use a pack in place of an environment, from a copy on each node's own disk."),
]
Only = Annotated[list[str] | None, Option(metavar="CHECKS", help="Run only these checks, separated by commas.")]
Skip = Annotated[list[str] | None, Option(metavar="CHECKS", help="Leave these checks out.")]
Strict = Annotated[bool, Option("--strict", help="Exit 1 on warnings too.")]
OutputFormat = Annotated[Format, Option("--format", case_sensitive=False, help="How to print the report.")]
Deep = Annotated[bool, Option("--deep", help="Hash every file, and not only compare its kind and size.")]
Live = Annotated[bool, Option("--live", help="Also import every package, in the environment's own Python.")]
ImportTimeout = Annotated[
    float | None,
    Option(metavar="SECONDS", min=1, max=86400, help="With --live: how long an import may hang. Default: 60."),
]
BuildOps = Annotated[
    bool, Option("--build-ops", help="Also build and test fused_adam, cpu_adam and async_io. Takes minutes.")
]
RequireGpu = Annotated[bool, Option("--require-gpu", help="Exit 1 when no GPU was tested.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", min=1, max=86400, help="The time limit of each probe.")]
All = Annotated[bool, Option("--all", help="Show every difference, and not only those that matter most.")]
Environment = Annotated[
    str | None, Option("--environment", "-e", metavar="NAME", help="The environment of a pixi.lock.")
]
Platform = Annotated[
    str | None, Option("--platform", metavar="NAME", help="For a pixi.lock with several entries for this platform.")
]
Groups = Annotated[
    list[str] | None,
    Option("--group", metavar="NAME", help="A group of the project or lock, in place of its default ones."),
]
Extras = Annotated[list[str] | None, Option("--extra", metavar="NAME", help="An extra of the project.")]


def chosen_prefix(prefix: Path | None, name: str | None) -> Path:
    """Return the prefix that the options name, or else that of the active environment."""
    return choose_target(prefix, name).prefix


def files_or_stdin(files: list[Path] | None) -> list[Path]:
    if not files and sys.stdin.isatty():
        raise EnvkitError("name a file, or pipe its text to standard input")
    return files or [Path("-")]


class GroupMaker(str, Enum):
    deepspeed = "deepspeed"
    torch = "torch"


Thorough = Annotated[bool, Option("--thorough", help="Also run the extended tests: save, nvme, health.")]
SaveDir = Annotated[Path | None, Option(help="Test the save path in the folder that the job will save to.")]
ModelSize = Annotated[str | None, Option(metavar="PARAMETERS", help="Such as 70B, to estimate the save's time.")]
GroupBy = Annotated[GroupMaker, Option(help="Which of the two makes the process group in your job.")]
CollectiveTimeout = Annotated[
    float | None, Option(metavar="SECONDS", min=1, max=10**6, help="The timeout that your job gives that group.")
]
NvmeDir = Annotated[Path | None, Option(help="Test NVMe offload in this folder. Compiles async_io.")]
Watch = Annotated[
    float | None,
    Option(metavar="MINUTES", min=0.05, max=1440, help="After this long without progress, write why into the log."),
]
EndOnHang = Annotated[bool, Option("--end-on-hang", help="With --watch: also end a job that is stuck.")]
