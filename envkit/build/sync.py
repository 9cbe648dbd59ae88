"""Making an environment equal to a lock, or else leaving it as it was."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from envkit import process
from envkit.build.fetch.cache import Cache
from envkit.build.install import own_files
from envkit.build.install.building import is_built_in_place
from envkit.build.install.change import Change
from envkit.build.install.clearance import UNOWNED
from envkit.build.install.plan import Plan, changed_projects, make_plan
from envkit.build.install.preparation import Prepared, Request, prepare, refuse_half_lock
from envkit.build.install.refusals import refuse_own_environment, refuse_unusable_lock, refuse_unusable_prefix
from envkit.build.install.rollback import commit_with_rollback
from envkit.build.install.transaction import transaction
from envkit.build.install.venvs import NewVenv, find_python
from envkit.build.install.wholeness import unmet_in
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.runner import gather
from envkit.environment.inventory import read_inventory
from envkit.environment.journal import unfinished_work
from envkit.environment.model import Inventory
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.files import is_inside
from envkit.rules import Finding
from envkit.rules.selection import Selection
from envkit.rules.shared import EXTENSION_PYTHON_MISMATCH

_START_TIMEOUT = 120
_RECORD_CHECKS = ("packages", "files")
_ALL_CHECKS = (*_RECORD_CHECKS, "imports", "linking")
# A wheel that is built in a prefix this long can be relocated to any shorter one. conda-build leaves room for 255.
_SCRATCH_PREFIX_LENGTH = 200


class CheckFailedError(Exception):
    """The changed environment was not equal to the lock."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True, kw_only=True)
class Result:
    set_aside_folder: Path
    # Why each file was moved to `set_aside_folder`. The key is the file's former path in the prefix.
    set_aside: dict[str, str]
    # The problems that the check after the install found, if --keep-failed kept the result anyway.
    problems: list[str]


@dataclass(frozen=True, kw_only=True)
class Sync(Request):
    cache: Cache = field(default_factory=Cache)
    deep: bool = False
    # Keep a result that fails the check, so that it can be examined.
    keep_failed: bool = False
    # The Python to make a venv from. By default, one that fits the lock.
    base_python: str | None = None

    def plan(self) -> Plan:
        target = self.target
        refuse_unusable_lock(self.lock)
        refuse_unusable_prefix(target, self.lock)
        inventory, findings = self._examine(_ALL_CHECKS if target.exists else (), deep=self.deep)
        unfinished = unfinished_work(target)
        damaged = [*(unfinished or ()), *(key for finding in findings for key in finding.clues.damaged)]
        damaged += changed_projects(self.lock, inventory)
        strays = [*_strays(findings, target), *own_files.in_the_way(target, inventory)]
        is_half_made = unfinished is not None and not target.is_conda and not (target.prefix / "bin/activate").exists()
        venv = None
        if not self.lock.of("conda") and (not target.exists or is_half_made):
            venv = NewVenv.from_python(self.base_python or find_python(self.lock.python), self.lock)
        plan = make_plan(self.lock, inventory, damaged, strays, venv)
        if plan.remove:
            refuse_own_environment(target)
        return plan

    def prepare(self, plan: Plan) -> Prepared:
        """Fetch what the plan needs, and refuse it if the result would not be whole. The prefix is only read."""
        return prepare(self, plan)

    def apply(self, plan: Plan | Prepared) -> Result:
        """Carry the plan out and check the result. After any failure, the environment is as it was."""
        prepared = plan if isinstance(plan, Prepared) else self.prepare(plan)
        plan, target = prepared.plan, self.target
        keys = [pin.key for pin in plan.install]
        with transaction(target, keys, self.progress) as current:
            if read_inventory(target) != plan.basis:
                raise EnvkitError(f"{target.prefix} changed since the plan was made. Run sync again")
            existed = target.exists
            change = Change(self, prepared, current)
            change.carry_out()
            problems = self._check(change, plan.basis, existed=existed) if plan else []
            if problems and not self.keep_failed:
                raise CheckFailedError(problems)
            if plan and existed:
                commit_with_rollback(target, current, plan.basis, [*keys, *(package.key for package in plan.remove)])
            else:
                current.commit(None)
        return Result(set_aside_folder=current.set_aside_folder, set_aside=change.placer.set_aside, problems=problems)

    def has_lock_to_record(self, plan: Plan) -> bool:
        """Tell whether an environment that is equal to the lock lacks the files that sync writes for it."""
        texts, prefix = own_files.all_texts(self.target, self.lock, plan.python), self.target.prefix
        return os.access(prefix, os.W_OK) and bool(
            own_files.outdated(texts, plan.basis) or own_files.obsolete(texts, prefix)
        )

    def _examine(self, checks: Sequence[str], *, deep: bool = False) -> tuple[Inventory, list[Finding]]:
        facts = Facts(self.target, deep=deep)
        fixes = Fixes.for_lock(self.target, self.lock, ())
        findings = gather(facts, None, fixes, Selection(only=tuple(checks)))[1] if checks else []
        return facts.inventory, findings

    def _check(self, change: Change, before: Inventory, *, existed: bool) -> list[str]:
        """Return what is wrong with the result."""
        # The import and linking checks are run only to find stray files, and a new environment has none.
        inventory, findings = self._examine(_ALL_CHECKS if existed else _RECORD_CHECKS)
        if strays := _strays(findings, self.target):
            # A file that shadows a package is found only once that package is installed, so it is set aside now.
            change.placer.place(strays=dict.fromkeys(strays, UNOWNED))
            inventory, findings = self._examine(_RECORD_CHECKS)
        refuse_half_lock(self, before, unmet_in(inventory, self.lock))
        # An extension that was built for another Python does not count as damage. It came in the locked wheel, so
        # reinstalling that wheel would bring it back.
        faults = [f for f in findings if f.severity == "error" and not EXTENSION_PYTHON_MISMATCH.raised(f)]
        left = make_plan(self.lock, inventory, [key for fault in faults for key in fault.clues.damaged], ())
        keys = {pin.key for pin in left.install}
        problems = [*left.describe(), *(f.message for f in faults if not keys.isdisjoint(f.clues.damaged))]
        return problems + why_python_does_not_start(self.target)


def why_python_does_not_start(target: Target) -> list[str]:
    """Return nothing if the environment's Python starts, or if it has none."""
    if not os.path.lexists(target.python):
        return []
    outcome = process.run([target.python, "-ISB", "-c", ""], timeout=_START_TIMEOUT)
    return [] if outcome.ok else [f"{target.python} {outcome.ending}.", *outcome.tail(3)]


def _strays(findings: Sequence[Finding], target: Target) -> list[str]:
    """Return the stray paths in the target. Those in a lower layer are not sync's to move."""
    return [path for finding in findings for path in finding.clues.strays if is_inside(path, target.prefix)]


def fill_cache(work: Sync) -> None:
    """Fetch, build and compile all that the lock needs. Building takes an environment, which is deleted afterwards."""
    refuse_unusable_lock(work.lock)
    if not work.cache.is_writable():
        raise InputError(work.cache.folder, "cannot be written. Set ENVKIT_CACHE_DIR to a writable folder")
    folders = [pin for pin in work.lock.pins if is_built_in_place(pin)]
    lock = replace(work.lock, pins=tuple(pin for pin in work.lock.pins if pin not in folders))
    with work.cache.scratch() as scratch:
        target = Target(prefix=Path(str(scratch / "prefix").ljust(_SCRATCH_PREFIX_LENGTH, "_")))
        # The trial install leaves out local project folders. Another package may need one of those projects, so unmet
        # requirements are allowed if the lock has any such folder.
        work = replace(work, target=target, lock=lock, no_deps=work.no_deps or bool(folders), keep_failed=True)
        prepared = work.prepare(work.plan())
        for line in prepared.warnings:
            work.progress(f"warning: {line}")
        if problems := work.apply(prepared).problems:
            raise EnvkitError("\n  ".join(["a trial install from the cache differed from the lock:", *problems]))
        for pin in folders:
            if pin.is_repository:
                work.progress(f"warning: {pin.name or pin.url} is an editable repository, which needs the network")
            else:
                prepared.builder.download_build_tools(pin)
