"""`envkit diff`."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.runner import run_static
from envkit.checks.snapshots.diff_against import diff_against, live_against
from envkit.checks.snapshots.two_locks import compare_locks, read_if_lock
from envkit.commands.live import LiveOptions
from envkit.commands.targets import target_or_own
from envkit.errors import EnvkitError
from envkit.locks.discovery import choose_lock, passes_over_recorded, recorded_lock_note
from envkit.locks.model import Choice
from envkit.locks.pack_file import is_pack, read_pack
from envkit.rules import Rank, Report
from envkit.rules.merging import merge_reports
from envkit.rules.selection import Selection


def diff(
    *locks: str | Path,
    stack: str | None = None,
    against: str | Path | None = None,
    environment: str | None = None,
    platform: str | None = None,
    groups: str | Iterable[str] = (),
    extras: str | Iterable[str] = (),
    prefix: str | Path | None = None,
    name: str | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    deep: bool = False,
    live: bool = False,
    timeout: float | None = None,
    strict: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Compare an environment with a lock, a listing, a snapshot or another environment. Changes nothing."""
    options = LiveOptions.parse(only, skip, live, timeout, progress)
    if against:
        if stack or len(locks) > 1 or (locks and (prefix or name)):
            raise EnvkitError("--against compares one environment, snapshot or lock with one other")
        if environment or platform or groups or extras:
            raise EnvkitError("--against has no use for --environment, --platform, --group or --extra")
    if against and locks:
        if options.is_live:
            raise EnvkitError("--live imports the packages of an environment: name it with --prefix")
        new, old = Path(locks[0]), Path(against)
        # Standard input can be read only once, so a side that is given as "-" is taken to be a snapshot.
        sides = [None if str(path) == "-" else read_if_lock(path) for path in (new, old)]
        if sides[0] and sides[1]:
            report = compare_locks(new, sides[0], sides[1])
        else:
            report = diff_against(new, old, options.selection, deep)
        return replace(report, strict=strict).finished()
    facts = Facts(target_or_own(prefix, name), deep=deep, reads_code=options.is_live)
    if against:
        report = diff_against(facts.target, Path(against), options.selection, deep)
    else:
        report = compare(facts, locks, stack, Choice.of(environment, platform, groups, extras), options.selection)
    return replace(options.add_imports(report, facts), strict=strict).finished()


def compare(
    facts: Facts, locks: Sequence[str | Path], stack: str | None, choice: Choice, selection: Selection
) -> Report:
    """Run the static checks against the lock that the arguments name, or else against the one that is found."""
    lock = choose_lock(locks, stack, facts.target.state_folder, python=facts.inventory.python, choice=choice)
    arguments = (*map(str, locks), *(("--stack", stack) if stack else ()), *choice.arguments())
    fixes = Fixes.for_lock(facts.target, lock, arguments)
    if lock.snapshot:
        return live_against(facts, lock.snapshot, lock.sources[0], fixes.sync(), selection)
    report = run_static(facts, lock, fixes, selection)
    if selection.lists("files") and not selection.skips("files"):
        for pack in (read_pack(path) for path in map(Path, locks) if is_pack(path)):
            # Start-up is most of the time of a quick diff, so this loads only when it is needed.
            comparison = importlib.import_module("envkit.build.pack.comparison")
            report = merge_reports(report, comparison.compare_files(pack, facts.inventory, deep=facts.deep))
    differs = any(finding.rank is Rank.PACKAGES for finding in report.findings)
    if differs and passes_over_recorded(locks, stack, facts.target.state_folder):
        return replace(report, findings=(*report.findings, recorded_lock_note(facts.target.state_folder)))
    return report
