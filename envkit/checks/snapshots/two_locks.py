"""`diff NEW --against OLD` for two locks, which needs no environment."""

import os
from pathlib import Path

from envkit.checks.packages.against_lock import RULE_FOR_DIFFERENCE
from envkit.checks.snapshots.differences import VARIABLE_DIFFERS
from envkit.environment.target import Target
from envkit.locks.by_platform import read_by_platform
from envkit.locks.changes import ABSENT, Change, changes
from envkit.locks.discovery import lock_files
from envkit.locks.model import Lock
from envkit.packages.platforms import Platform
from envkit.rules import Check, Finding, Report
from envkit.rules.model import status_of


def read_if_lock(path: Path) -> dict[Platform, Lock] | None:
    """Return the lock in a file or a folder. Return None for an environment or a snapshot."""
    target = Target(prefix=path.absolute())
    if os.path.isdir(path) and (target.is_conda or target.is_venv or os.path.lexists(target.python)):
        return None
    locks = read_by_platform(lock_files([path], None))
    return None if any(lock.snapshot for lock in locks.values()) else locks


def compare_locks(name: Path, new: dict[Platform, Lock], old: dict[Platform, Lock]) -> Report:
    findings = [_finding(change) for change in changes(old, new)]
    remarks = dict.fromkeys(remark for lock in (*new.values(), *old.values()) for remark in lock.remarks)
    return Report(
        command="diff",
        target=str(name),
        compared_with=tuple(dict.fromkeys(source for lock in old.values() for source in lock.sources)),
        checks=(Check(name="packages", status=status_of([*findings, *remarks])),),
        findings=(*findings, *remarks),
    )


def _finding(change: Change) -> Finding:
    if change.kind == "env":
        rule = VARIABLE_DIFFERS
    else:
        rule = RULE_FOR_DIFFERENCE[
            "extra" if change.old == ABSENT else "missing" if change.new == ABSENT else "version"
        ]
    where = f" ({', '.join(map(str, change.platforms))})" if change.platforms else ""
    return rule.finding(
        severity="error", subject=change.name + where, message=str(change), sides=(change.new, change.old)
    )
