"""Running the static checks, and saying what each one examined."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from envkit.checks.discovery import Context, RuleFunction, load_rule_functions
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.locks.model import Lock
from envkit.parallel import THREADS, thread_map
from envkit.rules import Check, Finding, Report
from envkit.rules.folding import causes_first
from envkit.rules.model import status_of
from envkit.rules.selection import Selection
from envkit.wording import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Scope:
    """What a check examined, or why it had nothing to examine."""

    detail: str | None = None
    skipped_because: str | None = None


def _packages(facts: Facts) -> _Scope:
    inventory = facts.inventory
    from_system = sum(package.from_system for package in inventory.pip)
    parts = [f"{len(inventory.conda)} from conda", f"{len(inventory.pip) - from_system} from pip"]
    if from_system:
        parts.append(f"{from_system} from the system")
    layers = Counter(package.layer for package in inventory.inherited_packages)
    parts += [f"{count} from the lower layer {layer}" for layer, count in layers.items()]
    return _Scope(detail=", ".join(parts))


def _files(facts: Facts) -> _Scope:
    count = sum(len(files) for _, files in facts.disk.recorded)
    has_system_packages = any(package.from_system for package, _ in facts.recorded_files)
    unchecked = "the system's packages are left to dpkg --verify or rpm --verify" if has_system_packages else ""
    if not count:
        return _Scope(skipped_because=unchecked or "no package's record lists any file")
    checked = f"{counted(count, 'file')}, by {'hash' if facts.deep else 'kind and size'}"
    return _Scope(detail="; ".join(filter(None, [checked, unchecked])))


def _imports(facts: Facts) -> _Scope:
    if not facts.has_python:
        return _Scope(skipped_because="the environment has no Python")
    return _Scope(detail=f"Python {facts.inventory.python}")


def _linking(facts: Facts) -> _Scope:
    if facts.linking is None:
        return _Scope(skipped_because=f"{facts.target.python} is not a program that the dynamic loader can trace")
    loaded = {path for trace in facts.linking.traces for path in trace.loaded.values()}
    return _Scope(detail=f"{len(loaded)} libraries and extensions")


def _host(facts: Facts) -> _Scope:
    return _Scope(detail=f"glibc {facts.resources.glibc}")


def _gpu(facts: Facts) -> _Scope:
    driver = facts.driver
    detail = ", ".join([f"driver {driver.version or 'of unknown version'}", *driver.cards()])
    if driver.gpus or driver.failure or driver.fails_to_start:
        return _Scope(detail=detail)
    if driver.cuda_library and not driver.answered_as_stub:
        return _Scope(detail=detail, skipped_because="the driver sees no GPU here")
    if driver.has_device_files:
        return _Scope(detail=detail)
    return _Scope(detail=detail, skipped_because="no NVIDIA driver here; run this on a GPU node too")


def _fabric(facts: Facts) -> _Scope:
    if not facts.fabric and not facts.asks_for_nccl_plugin:
        return _Scope(skipped_because="no InfiniBand, RoCE, Slingshot or EFA here")
    if not facts.nccl_library:
        return _Scope(skipped_because="the environment loads no libnccl")
    return _Scope(detail=f"NCCL's way to {facts.fabric.value}" if facts.fabric else "NCCL's network plugin")


# A check's name is also the name of the package that holds its rules.
_SCOPES: dict[str, Callable[[Facts], _Scope]] = {
    "packages": _packages,
    "files": _files,
    "imports": _imports,
    "linking": _linking,
    "host": _host,
    "host.gpu": _gpu,
    "host.fabric": _fabric,
}
STATIC_CHECKS = tuple(_SCOPES)


def run_static(facts: Facts, lock: Lock | None, fixes: Fixes, selection: Selection) -> Report:
    """Run the selected checks, and return a report in which symptoms are folded under their causes."""
    checks, findings = gather(facts, lock, fixes, selection)
    return Report(
        command="diff" if lock else "doctor",
        target=str(facts.target.prefix),
        compared_with=lock.sources if lock else (),
        checks=tuple(checks),
        findings=tuple(causes_first(findings)),
    )


def gather(facts: Facts, lock: Lock | None, fixes: Fixes, selection: Selection) -> tuple[list[Check], list[Finding]]:
    """Run the selected checks, and return them with every finding. Symptoms are not folded under their causes."""
    context = Context(facts=facts, lock=lock, fixes=fixes)
    listed = [name for name in STATIC_CHECKS if selection.lists(name)]
    # Import the rules before the threads start: threads that import the same modules can deadlock.
    functions = {name: load_rule_functions(name) for name in listed if not selection.skips(name)}

    def run(name: str) -> tuple[Check, list[Finding]]:
        if name not in functions:
            return Check(name=name, status="skipped", reason="left out with --skip"), []
        return _run_check(name, functions[name], context)

    # The checks mostly wait for the disk or for child processes, so all of them start at once.
    results = thread_map(run, listed, at_once=THREADS)
    return [check for check, _ in results], [finding for _, findings in results for finding in findings]


def _run_check(name: str, functions: Sequence[RuleFunction], context: Context) -> tuple[Check, list[Finding]]:
    started = time.monotonic()
    findings = [finding for function in functions for finding in function(context)]
    scope = _SCOPES[name](context.facts)
    seconds, status = time.monotonic() - started, status_of(findings)
    logger.info("The %s check took %.2f s and has %s", name, seconds, counted(len(findings), "finding"))
    for finding in findings:
        logger.debug("%s: %s: %s", name, finding.rule, finding.message)
    if scope.skipped_because and status != "failed":
        return Check(name=name, status="skipped", reason=scope.skipped_because, seconds=seconds), findings
    return Check(name=name, status=status, seconds=seconds, detail=scope.detail), findings
