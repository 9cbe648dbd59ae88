"""Imports every planned module, and turns the failures into one finding for each cause."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from envkit.checks.discovery import Context
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.imports.startup import check_python_starts
from envkit.environment.target_python import ask_interpreter
from envkit.files import is_inside
from envkit.packages.versions import NumericVersion
from envkit.rules import Check, Finding, Fix, Report
from envkit.rules.model import status_of
from envkit.rules.shared import IMPORT_FAILED, PYTHON_BROKEN
from envkit.smoke.launch import outside_any_job
from envkit.smoke.modules import MODULES_CHECK
from envkit.smoke.modules.attempts import Attempt, Importer, PythonDidNotStart
from envkit.smoke.modules.blame import Blamer
from envkit.smoke.modules.circumstances import Trials
from envkit.smoke.modules.excuses import Host, excuse_for
from envkit.smoke.modules.findings import Failure, findings_of
from envkit.smoke.modules.installed import Installed
from envkit.smoke.modules.planning import Module, plan_imports, scripts_in
from envkit.wording import counted

logger = logging.getLogger(__name__)

_OLDEST_PYTHON = (3, 7)
# Seconds with no progress. An import that seems to hang among the others gets the longer time when it is tried alone.
_PATIENCE_TOGETHER = 20
_PATIENCE_ALONE = 60
# Trials take several processes, so in a badly broken environment only the first failures get them.
_FAILURES_WITH_TRIALS = 8
_TOO_MANY_TO_BE_OPTIONAL = 3
_OWN_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "1",
    # Importing mpi4py.MPI would start MPI. The group `mpi` tests that.
    "MPI4PY_RC_INITIALIZE": "0",
    # A few packages install what they miss when they are imported.
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
}


def run_modules(facts: Facts, fixes: Fixes, timeout: float | None, progress: Callable[[str], None]) -> Report:
    """Import the standard library and every package. `timeout` is how long an import may make no progress."""
    if not facts.has_python:
        return _skipped("the environment has no Python")
    if (2,) <= NumericVersion.parse(facts.inventory.python) < _OLDEST_PYTHON:
        return _skipped("needs Python 3.7 or later")
    if broken := _python_that_does_not_start(facts, fixes):
        return replace(_skipped("the environment's Python does not start properly"), findings=broken)
    started = time.monotonic()
    installed = Installed(facts)
    modules = plan_imports(installed)
    progress(f"importing {counted(len(modules), 'module')}")
    test = _ImportTest(facts, installed, fixes, timeout or _PATIENCE_ALONE, progress)
    try:
        test.run(modules)
    except PythonDidNotStart as error:
        message = f"{facts.target.python} {error.outcome.ending} before it imported anything."
        finding = PYTHON_BROKEN.finding(subject="python", message=message, evidence=error.outcome.tail())
        return replace(_skipped("the environment's Python does not start properly"), findings=(finding,))
    findings = findings_of(test.failures, installed)
    if _working_folder() is None:
        message = "This shell's working folder has been deleted. Packages that ask for it, such as pip, do not import "
        message += "here, so the imports were tested in / instead."
        findings.append(IMPORT_FAILED.finding(subject="working folder", message=message, fix=Fix.run("cd")))
    packages = {module.package for module in test.imported if module.package}
    detail = f"{counted(len(test.imported), 'module')} imported, from Python and {counted(len(packages), 'package')}"
    if test.set_aside:
        detail += f"; {counted(len(test.set_aside), 'optional module')} did not import, and envkit -v says why"
    check = Check(name=MODULES_CHECK, status=status_of(findings), seconds=time.monotonic() - started, detail=detail)
    excused = [
        Check(name=f"{MODULES_CHECK}.{name}", status="skipped", reason=why) for name, why in test.excused.items()
    ]
    return replace(_report([check, *excused], findings), imports_tested=True)


def _python_that_does_not_start(facts: Facts, fixes: Fixes) -> tuple[Finding, ...]:
    if found := tuple(check_python_starts(Context(facts=facts, lock=None, fixes=fixes))):
        return found
    # The static checks see a venv as activated, which unsets PYTHONHOME. People often run its Python directly.
    home = os.environ.get("PYTHONHOME")
    if not home or "PYTHONHOME" in facts.variables:
        return ()
    failure = ask_interpreter(facts.target, facts.inventory, {**facts.variables, "PYTHONHOME": home}).failure
    if not failure:
        return ()
    message = f"In this shell, {facts.target.python} {failure.ending}, because PYTHONHOME={home} makes Python use "
    message += "another standard library. It starts only after the venv is activated, which unsets that variable."
    return (PYTHON_BROKEN.finding(subject="python", message=message, fix=Fix.unset("PYTHONHOME")),)


def _skipped(reason: str) -> Report:
    return _report([Check(name=MODULES_CHECK, status="skipped", reason=reason)], [])


def _report(checks: Sequence[Check], findings: Sequence[Finding]) -> Report:
    return Report(command="smoke", checks=tuple(checks), findings=tuple(findings), imports_tested=False)


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def importer_for(facts: Facts, patience: float) -> Importer:
    """Return an importer with the user's variables and working folder."""
    folder = _working_folder() or "/"
    prefixes = [str(layer.prefix) for layer in facts.inventory.layers]
    libraries = [facts.interpreter.standard_library, *facts.inventory.all_site_folders]
    holds_modules = any(is_inside(folder, library) for library in libraries)
    home = {name: value for name, value in os.environ.items() if name == "PYTHONHOME"}
    return Importer(
        python=facts.target.python,
        variables=home | outside_any_job(facts.variables) | _OWN_VARIABLES,
        working_folder=folder,
        patience=patience,
        protected=tuple({form(path) for path in [*prefixes, *libraries] for form in (str, os.path.realpath)} - {"/"}),
        scripts=() if holds_modules else tuple(scripts_in(folder)),
    )


@dataclass
class _Group:
    """Imports that failed in the same way as the first, or through it."""

    first: Attempt
    followers: list[Module] = field(default_factory=list)


class _ImportTest:
    """Imports all modules in one process, which is fast, and then repeats each kind of failure in a process alone.

    The second step keeps two packages that clash, and that no job imports together, from being reported as broken.
    """

    def __init__(
        self, facts: Facts, installed: Installed, fixes: Fixes, patience: float, progress: Callable[[str], None]
    ) -> None:
        self._installed, self._progress = installed, progress
        self._alone = importer_for(facts, patience)
        self._together = replace(self._alone, patience=min(patience, _PATIENCE_TOGETHER))
        self._blamer, self._trials = (
            Blamer(installed, fixes),
            Trials(self._alone, _OWN_VARIABLES, installed.startup_hooks),
        )
        has_display = bool(facts.variables.get("DISPLAY") or facts.variables.get("WAYLAND_DISPLAY"))
        self._host = Host(has_gpu=bool(facts.driver.gpus), has_display=has_display)
        self.imported: list[Module] = []
        self.failures: list[Failure] = []
        # Why each of these main modules cannot be imported on this host, although it is healthy.
        self.excused: dict[str, str] = {}
        # The other modules that failed with no sign of a fault.
        self.set_aside: list[Attempt] = []

    def run(self, modules: Sequence[Module]) -> None:
        self._import(modules)
        # A package whose top level is lazy or empty can be useless although its main module imports.
        if suspects := self._unlikely_to_be_optional():
            self.set_aside = [attempt for attempt in self.set_aside if attempt.module not in suspects]
            self._import([replace(module, is_main=True) for module in suspects])

    def _import(self, modules: Sequence[Module]) -> None:
        while modules:
            groups = self._group(self._together.import_all(modules))
            modules = [module for group in groups for module in self._settle(group)]

    def _unlikely_to_be_optional(self) -> list[Module]:
        """Return the modules that were set aside, but that work in a bare shell or share one accident with others."""
        unclear = [
            attempt
            for attempt in self.set_aside
            if attempt.root and not attempt.root.is_a("ModuleNotFoundError", "Refused")
            if not attempt.module.is_standard and not excuse_for(attempt, self._installed, self._host)
        ]
        # A package raises on purpose, or fails to load a library, where it lacks something that is optional.
        accidents = Counter(
            attempt.signature
            for attempt in unclear
            if attempt.root and not attempt.root.is_deliberate
            if ".so" not in attempt.root.message or "undefined symbol" in attempt.root.message
        )
        cured = self._trials.working_in_bare_shell([attempt.module for attempt in unclear])
        return [
            attempt.module
            for attempt in unclear
            if attempt.module in cured or accidents[attempt.signature] >= _TOO_MANY_TO_BE_OPTIONAL
        ]

    def _group(self, attempts: Sequence[Attempt]) -> list[_Group]:
        by_signature: dict[tuple[object, ...], _Group] = {}
        by_module: dict[str, _Group] = {}
        for attempt in attempts:
            if not attempt.failed:
                self.imported.append(attempt.module)
            elif group := by_module.get(attempt.through) or by_signature.get(attempt.signature):
                group.followers.append(attempt.module)
                by_module[attempt.module.name] = group
            elif not self._dismiss(attempt):
                by_module[attempt.module.name] = by_signature[attempt.signature] = _Group(attempt)
        return list(by_signature.values())

    def _dismiss(self, attempt: Attempt) -> bool:
        """Record a failure that is not a fault, and tell whether this is one."""
        module = attempt.module
        excuse = self.excused.get(attempt.through) or excuse_for(attempt, self._installed, self._host)
        if not excuse and (module.is_main or self._blamer.blame(attempt).is_proof):
            return False
        how = attempt.root.text if attempt.root else attempt.death and attempt.death.ending
        logger.info("%s did not import, and it %s: %s", module.name, excuse or "is optional", how)
        if excuse and module.is_main and not module.is_standard:
            self.excused[module.name] = excuse
        elif attempt.through not in self.excused:
            self.set_aside.append(attempt)
        return True

    def _settle(self, group: _Group) -> list[Module]:
        """Repeat the group's first import alone. Return the modules that must then be tried again."""
        module = group.first.module
        self._progress(f"importing {module.name} alone")
        attempt = self._alone.import_alone(module)
        if not attempt.failed:
            self.imported.append(module)
            self._note_clash(group.first)
            return group.followers
        if self._dismiss(attempt):
            return group.followers
        has_trials = len(self.failures) < _FAILURES_WITH_TRIALS
        failure = Failure(
            attempt=attempt,
            blame=self._blamer.blame(attempt),
            circumstance=self._trials.culprit(attempt, may_search=has_trials),
            settings_file=self._trials.suspect_settings(attempt) if has_trials else None,
            followers=tuple(group.followers),
        )
        self.failures.append(failure)
        return []

    def _note_clash(self, attempt: Attempt) -> None:
        """Keep a failure that depends on what was imported before, if its cause is a known one."""
        blame = self._blamer.blame(attempt)
        logger.info("%s imports alone, but not after the other modules", attempt.module.name)
        if attempt.module.is_main and not blame.rule.is_generic:
            self.failures.append(Failure(attempt=attempt, blame=blame, works_alone=True))
