"""The checking commands as functions. Each returns a `Report`, or raises `EnvkitError`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.runner import STATIC_CHECKS, run_static
from envkit.findings import Finding, Report
from envkit.findings.selection import Selection
from envkit.installed.activation import activate
from envkit.installed.target import find_target
from envkit.locks.choosing import choose_lock
from envkit.smoke.catalogue import SMOKE_CHECKS


def doctor(
    *,
    prefix: str | Path | None = None,
    name: str | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    deep: bool = False,
    strict: bool = False,
) -> Report:
    """Run every static check that needs no lock. Changes nothing."""
    selection = Selection.parse(only, skip, STATIC_CHECKS)
    target = find_target(prefix, name)
    report = run_static(Facts(target, deep=deep), None, Fixes.for_recorded_lock(target), selection)
    return replace(report, strict=strict).finished()


def diff(
    *locks: str | Path,
    stack: str | None = None,
    prefix: str | Path | None = None,
    name: str | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    deep: bool = False,
    strict: bool = False,
) -> Report:
    """Compare an environment with a lock. Changes nothing."""
    selection = Selection.parse(only, skip, STATIC_CHECKS)
    return replace(
        _diff(Facts(find_target(prefix, name), deep=deep), locks, stack, selection), strict=strict
    ).finished()


def smoke(
    *,
    prefix: str | Path | None = None,
    name: str | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    build_ops: bool = False,
    require_gpu: bool = False,
    timeout: float | None = None,
    strict: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Run kernels, collectives and a DeepSpeed step in the environment's own Python."""
    from envkit.smoke.runner import SmokeOptions, run_smoke

    selection = Selection.parse(only, skip, SMOKE_CHECKS)
    target = find_target(prefix, name)
    options = SmokeOptions(
        selection=selection, build_ops=build_ops, require_gpu=require_gpu, timeout=timeout, progress=progress
    )
    report = run_smoke(target, activate(target).variables, options)
    return replace(report, target=str(target.prefix), strict=strict).finished()


def verify(
    *locks: str | Path,
    stack: str | None = None,
    prefix: str | Path | None = None,
    name: str | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    build_ops: bool = False,
    require_gpu: bool = False,
    timeout: float | None = None,
    deep: bool = False,
    strict: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """`diff`, then `smoke`, as one report."""
    from envkit.smoke.runner import SmokeOptions, run_smoke

    selection = Selection.parse(only, skip, STATIC_CHECKS + SMOKE_CHECKS)
    facts = Facts(find_target(prefix, name), deep=deep)
    static = _diff(facts, locks, stack, selection)
    options = SmokeOptions(
        selection=selection, build_ops=build_ops, require_gpu=require_gpu, timeout=timeout, progress=progress
    )
    live = run_smoke(facts.target, facts.variables, options)
    return replace(
        static,
        command="verify",
        checks=static.checks + live.checks,
        findings=static.findings + tuple(f for f in live.findings if not _already_named(f, static)),
        gpu_tested=live.gpu_tested,
        strict=strict,
    ).finished()


def _already_named(finding: Finding, static: Report) -> bool:
    """A fault has one rule id, whichever check meets it."""
    return any((other.rule, other.severity) == (finding.rule, finding.severity) for other in static.findings)


def _diff(facts: Facts, locks: Sequence[str | Path], stack: str | None, selection: Selection) -> Report:
    lock = choose_lock(locks, stack, facts.target.state_folder)
    arguments = (*map(str, locks), *(("--stack", stack) if stack else ()))
    return run_static(facts, lock, Fixes.for_lock(facts.target, lock, arguments), selection)
