from enum import Enum
from typing import Annotated

import typer

from envkit.cli.output import console


class Action(str, Enum):
    show = "show"
    prune = "prune"


def cache(
    action: Annotated[Action, typer.Argument(case_sensitive=False, help="What to do.")] = Action.show,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Prune what no sync has used for so long. Default: 30."),
    ] = None,
    unpacked: Annotated[
        bool, typer.Option("--unpacked", help="Prune only the unpacked copies. An offline sync can make them again.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="Prune everything.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be pruned, and delete nothing.")] = False,
) -> None:
    """Show or prune the cache of packages, which ENVKIT_CACHE_DIR names, and this node's copies of packs.

    Example: envkit cache prune --older-than 7
    """
    from envkit.commands.cache import cache

    cache(
        console(),
        prune=action is Action.prune,
        older_than=older_than,
        unpacked=unpacked,
        everything=everything,
        dry_run=dry_run,
    )
