"""Running the static checks."""

import time

from envkit.checks.fixes import Fixes
from envkit.checks.packages import check_against_lock
from envkit.findings import Check, Report
from envkit.findings.model import status_of
from envkit.findings.selection import Selection
from envkit.installed.inventory import read_inventory
from envkit.locks.model import Lock

STATIC_CHECKS = ("packages",)


def run_static(lock: Lock, fixes: Fixes, selection: Selection) -> Report:
    if not selection.lists("packages"):
        return Report(command="diff")
    if selection.skips("packages"):
        return Report(command="diff", checks=(Check(name="packages", status="skipped", reason="left out with --skip"),))
    started = time.monotonic()
    inventory = read_inventory(fixes.target)
    findings = tuple(check_against_lock(lock, inventory, fixes))
    detail = f"{len(inventory.conda)} from conda, {len(inventory.pip)} from pip"
    check = Check(name="packages", status=status_of(findings), seconds=time.monotonic() - started, detail=detail)
    return Report(command="diff", checks=(check,), findings=findings)
