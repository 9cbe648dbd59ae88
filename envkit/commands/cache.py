"""`envkit cache`."""

import math

from envkit.build.fetch import housekeeping
from envkit.build.fetch.cache import ORIGIN_FILE, cache_location
from envkit.build.pack.copies import copies_folder, prune_copies, survey_copies
from envkit.commands.console import Console
from envkit.errors import EnvkitError
from envkit.wording import in_units

_DEFAULT_DAYS = 30


def cache(
    console: Console,
    *,
    prune: bool = False,
    older_than: float | None = None,
    unpacked: bool = False,
    everything: bool = False,
    dry_run: bool = False,
) -> None:
    """Show what the cache holds, after pruning it if that is asked for."""
    folder = cache_location()
    items = housekeeping.survey(folder)
    if prune:
        if everything:
            days = 0.0
        elif older_than is not None:
            days = older_than
        else:
            days = math.inf if unpacked else _DEFAULT_DAYS
        due = housekeeping.to_prune(items, days=days, unpacked=unpacked)
        if not dry_run:
            housekeeping.delete(due, folder)
            items = housekeeping.survey(folder)
        # A copy of a pack can be made again without the network, like the other things that --unpacked deletes.
        copies = prune_copies(0 if unpacked else days, dry_run=dry_run)
        freed = sum(item.size for item in due) + sum(copy.size for copy in copies)
        console.say(f"{'Pruning would free' if dry_run else 'Freed'} {in_units(freed)}.\n")
    elif older_than is not None or unpacked or everything or dry_run:
        raise EnvkitError("the options that you gave work only with envkit cache prune")
    console.say(f"cache  {folder}")
    for category in housekeeping.CATEGORIES:
        if own := [item for item in items if item.category == category]:
            packages = sum(item.path.name == ORIGIN_FILE for item in own)
            console.say(
                f"{in_units(sum(item.size for item in own)):>10}  {category}" + (f" ({packages})" if packages else "")
            )
    console.say(f"{in_units(sum(item.size for item in items)):>10}  in all")
    if kept := survey_copies():
        console.say(f"\npacks  {copies_folder()}")
        console.say(f"{in_units(sum(copy.size for copy in kept)):>10}  copies on this node ({len(kept)})")
