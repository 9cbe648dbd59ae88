"""`envkit sync`."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.build.fetch.cache import Cache
from envkit.build.install.own_files import ACTIVATION_SCRIPT
from envkit.build.install.plan import Plan
from envkit.build.install.preparation import Prepared
from envkit.build.install.rollback import Rollback, cost_of_rollback
from envkit.build.install.transaction import recover
from envkit.build.install.venvs import for_venv, over_lower_layer
from envkit.build.install.wholeness import HalfLockError
from envkit.build.pack.installing import PackPlan, install_pack, plan_install
from envkit.build.staleness import staleness_warnings
from envkit.build.sync import CheckFailedError, Result, Sync, fill_cache
from envkit.commands.console import Console
from envkit.environment.inventory import read_inventory
from envkit.environment.journal import unfinished_work
from envkit.environment.target import Target, choose_target
from envkit.errors import EnvkitError
from envkit.locks.discovery import choose_lock, lock_files, passes_over_recorded
from envkit.locks.model import Choice, Coverage
from envkit.locks.pack_file import is_pack, read_pack


def sync(
    console: Console,
    locks: Sequence[Path] = (),
    *,
    stack: str | None = None,
    prefix: Path | None = None,
    name: str | None = None,
    choice: Choice | None = None,
    deep: bool = False,
    dry_run: bool = False,
    no_deps: bool = False,
    offline: bool = False,
    download_only: bool = False,
    rollback: bool = False,
    keep_failed: bool = False,
) -> bool:
    """Make an environment equal to a lock. Return False if the result failed the final check."""
    if rollback and (locks or stack or download_only or (choice and choice.given)):
        raise EnvkitError("--rollback takes no lock: it restores the files that the last change replaced")
    if download_only and (offline or dry_run):
        raise EnvkitError("--download-only cannot be combined with --offline or --dry-run")
    # A download needs no environment. /dev/null stands for none, so that the active one does not affect the lock.
    target = Target(prefix=Path(os.devnull)) if download_only and not (prefix or name) else choose_target(prefix, name)
    if not dry_run and not download_only:
        recover(target, console.progress)
    elif unfinished_work(target) is not None:
        console.progress(
            "warning: a sync was stopped here. The next one undoes its change first, so the plan may differ"
        )
    if rollback:
        _roll_back(console, target, dry_run=dry_run, no_deps=no_deps)
        return True
    if any(map(is_pack, locks)):
        if len(locks) > 1 or stack or download_only or (choice and choice.given):
            raise EnvkitError("a pack is a whole environment: give it alone, with no other lock and no --download-only")
        return _install_pack(console, plan_install(read_pack(locks[0]), target, deep=deep), dry_run, keep_failed)
    inventory = read_inventory(target)
    lock = for_venv(choose_lock(locks, stack, target.state_folder, python=inventory.python, choice=choice or Choice()))
    for warning in staleness_warnings(lock_files(locks, stack), lock):
        console.progress(f"warning: {warning}")
    if not download_only:
        lock = over_lower_layer(lock, inventory)
    with Cache() as cache:
        work = Sync(
            target=target,
            lock=lock,
            cache=cache,
            deep=deep,
            offline=offline,
            no_deps=no_deps,
            keep_failed=keep_failed,
            progress=console.progress,
        )
        if download_only:
            _fill_cache(console, work)
            return True
        plan = work.plan()
        is_guess = max(lock.conda, lock.pip) < Coverage.LOCKED and passes_over_recorded(
            locks, stack, target.state_folder
        )
        if is_guess and {package.key for package in plan.remove} - {pin.key for pin in plan.install}:
            raise EnvkitError(
                f"{lock.sources[0]} would remove packages from an environment that has a lock of its own. "
                f"Name the lock that you mean: either that file, or {target.state_folder}"
            )
        _list(console, [f"environment  {target.prefix}", *(f"against      {source}" for source in lock.sources)])
        _list(console, [f"lower layer  {layer.prefix}, which is used and not changed" for layer in inventory.lower])
        if plan and (target.exists or dry_run):
            _list(console, ["", *plan.describe()])
        if dry_run:
            _show_the_rest(console, work, plan)
            return True
        return _change(console, work, plan)


def _install_pack(console: Console, plan: PackPlan, dry_run: bool, keep_failed: bool) -> bool:
    target = plan.target
    _list(console, [f"environment  {target.prefix}", f"against      {plan.pack.path} (pack)"])
    if not plan:
        console.say("Nothing to do: the environment is equal to the pack.")
        return True
    if target.exists or dry_run:
        _list(console, ["", *plan.describe()])
    if dry_run:
        console.say("\nNothing was changed.")
        return True
    return _apply(console, target, lambda: install_pack(plan, console.progress, keep_failed=keep_failed))


def _fill_cache(console: Console, work: Sync) -> None:
    fill_cache(replace(work, base_python=str(work.target.python)) if os.path.exists(work.target.python) else work)
    console.say(
        f"Done. {work.cache.folder} holds all that envkit sync --offline needs for this lock, and can be moved."
    )


def _show_the_rest(console: Console, work: Sync, plan: Plan) -> None:
    """List the user's files that would be set aside. That takes the packages' file lists, so it fetches them."""
    try:
        if work.target.exists or work.offline:
            _prepare(console, work, plan)
    except EnvkitError as error:
        if isinstance(error, HalfLockError) or work.offline:
            raise
        _list(console, [f"set aside {path}" for path in plan.set_aside])
        console.progress(f"warning: sync may set aside more files than this plan lists, because {error}")
    console.say("\nNothing was changed." if plan else "Nothing to do.")


def _prepare(console: Console, work: Sync, plan: Plan) -> Prepared:
    prepared = work.prepare(plan)
    _list(console, [f"set aside {line}" for line in prepared.set_aside])
    for warning in prepared.warnings:
        console.progress(f"warning: {warning}")
    return prepared


def _change(console: Console, work: Sync, plan: Plan) -> bool:
    prepared = _prepare(console, work, plan)
    if not plan:
        if work.has_lock_to_record(plan):
            result = work.apply(prepared)
            _report_set_aside(console, result.set_aside_folder, result.set_aside)
        exception = ", apart from your editable installs" if plan.kept_editables else ""
        console.say(f"Nothing to do: the environment is equal to the lock{exception}.")
        return True
    return _apply(console, work.target, lambda: work.apply(prepared))


def _apply(console: Console, target: Target, change: Callable[[], Result]) -> bool:
    if target.exists:
        _ask(console)
    try:
        result = change()
    except CheckFailedError as failure:
        _list(
            console, ["The result differed from the lock, and was not kept. --keep-failed keeps it.", *failure.problems]
        )
        return False
    _report_set_aside(console, result.set_aside_folder, result.set_aside)
    _report_rollback(console, target)
    if result.problems:
        _list(console, ["The environment still differs from the lock:", *result.problems])
        return False
    script = target.prefix / (ACTIVATION_SCRIPT if target.is_conda else "bin/activate")
    if script.exists():
        console.say(f"Done. To activate it: source {shlex.quote(str(script))}")
    else:
        console.say(f"Done. To use it: envkit run --prefix {shlex.quote(str(target.prefix))} -- COMMAND")
    return True


def _roll_back(console: Console, target: Target, *, dry_run: bool, no_deps: bool) -> None:
    rollback = Rollback.of(target)
    _list(console, [f"environment  {target.prefix}", "", *rollback.describe()])
    if dry_run:
        console.say("\nNothing was changed.")
        return
    _ask(console)
    _report_set_aside(console, *rollback.apply(console.progress, no_deps=no_deps))
    _report_rollback(console, target)
    console.say("Done. The last change of sync is undone.")


def _report_set_aside(console: Console, folder: Path, reasons: dict[str, str]) -> None:
    if reasons:
        _list(
            console, [f"Set aside in {folder}:", *(f"  {path}: {reason}" for path, reason in sorted(reasons.items()))]
        )


def _report_rollback(console: Console, target: Target) -> None:
    if cost := cost_of_rollback(target):
        console.say(cost)


def _list(console: Console, lines: list[str]) -> None:
    """Show the lines. A line break in a file's name is escaped, so that it cannot fake a line of the plan."""
    for line in lines:
        console.say(line.replace("\n", "\\n"))


def _ask(console: Console) -> None:
    console.say("")
    if not console.confirm():
        raise EnvkitError("nothing was changed. Give --yes to go ahead without being asked")
