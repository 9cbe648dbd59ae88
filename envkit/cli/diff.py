from pathlib import Path
from typing import Annotated

from typer import Option

from envkit.cli import options
from envkit.cli.output import finish, progress


def diff(
    locks: options.Locks = None,
    stack: options.Stack = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    against: Annotated[
        Path | None,
        Option(metavar="OTHER", help="Compare with a snapshot or another environment, or a lock with a lock."),
    ] = None,
    environment: options.Environment = None,
    platform: options.Platform = None,
    groups: options.Groups = None,
    extras: options.Extras = None,
    show_all: options.All = False,
    only: options.Only = None,
    skip: options.Skip = None,
    deep: options.Deep = False,
    live: options.Live = False,
    timeout: options.ImportTimeout = None,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Compare an environment with a lock, a listing, a snapshot or another environment. Changes nothing.

    Checks: packages, files, imports, linking, host; with --live, modules.

    Example: envkit diff conda-lock.yml requirements.txt --prefix ~/envs/train

    Example: envkit diff fails.json --against works.json

    Example: envkit diff new-lock/ --against old-lock/
    """
    from envkit.commands.diff import diff

    report = diff(
        *locks or (),
        stack=stack,
        against=against,
        environment=environment,
        platform=platform,
        groups=groups or (),
        extras=extras or (),
        # Comparing two snapshots does not need an installed environment.
        prefix=None if against and locks and not (prefix or name) else options.chosen_prefix(prefix, name),
        only=only or (),
        skip=skip or (),
        deep=deep,
        live=live,
        timeout=timeout,
        strict=strict,
        progress=progress,
    )
    finish(report, output_format, show_all)
