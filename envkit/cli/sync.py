import shlex
import sys
from dataclasses import replace
from typing import Annotated

import typer

from envkit.cli import options
from envkit.cli.output import progress, say
from envkit.errors import EnvkitError


def sync(
    locks: options.Locks = None,
    stack: options.Stack = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    environment: options.Environment = None,
    platform: options.Platform = None,
    groups: options.Groups = None,
    extras: options.Extras = None,
    deep: options.Deep = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Change an existing environment without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")] = False,
) -> None:
    """Make an environment equal to a lock: create it, or repair only what differs. Needs no conda.

    Example: envkit sync --stack cuda12 --prefix ~/envs/train
    """
    from envkit.build.sync import ACTIVATION_SCRIPT, Sync
    from envkit.build.venvs import for_venv
    from envkit.installed.inventory import read_inventory
    from envkit.installed.target import choose_target
    from envkit.locks.choosing import choose_lock, passes_over_recorded
    from envkit.locks.model import Choice, Coverage

    target = choose_target(prefix, name)
    choice = Choice.of(environment, platform, groups or (), extras or ())
    lock = for_venv(
        choose_lock(locks or (), stack, target.state_folder, python=read_inventory(target).python, choice=choice)
    )
    work = Sync(target=target, lock=lock, deep=deep, progress=progress)
    plan, existed = work.plan(), target.exists
    is_guess = max(lock.conda, lock.pip) < Coverage.LOCKED and passes_over_recorded(
        locks or (), stack, target.state_folder
    )
    if is_guess and {package.key for package in plan.remove} - {pin.key for pin in plan.install}:
        raise EnvkitError(
            f"{lock.sources[0]} would remove packages from an environment that has a lock of its own. "
            f"Name the one that you mean: that file, or {target.state_folder}"
        )
    say("\n".join([f"environment  {target.prefix}", *(f"against      {source}" for source in lock.sources)]))
    if plan and (existed or dry_run):
        say("\n".join(["", *plan.describe(), ""]))
    if dry_run:
        say("Nothing was changed." if plan else "Nothing to do.")
        return
    if plan and existed and not yes and not _agreed():
        raise EnvkitError("nothing was changed. Give --yes to go ahead without being asked")
    if plan:
        work.apply(plan)
    else:
        work.record()
    if left := replace(work, deep=False).plan():
        say("\n".join(["The environment still differs from the lock:", *left.describe()]))
        raise typer.Exit(1)
    script = target.prefix / (ACTIVATION_SCRIPT if target.is_conda else "bin/activate")
    done = f"Done. To activate it: source {shlex.quote(str(script))}"
    say(done if plan else "Nothing to do: the environment is equal to the lock.")


def _agreed() -> bool:
    sys.stderr.write("Go ahead? [y/N] ")
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")
