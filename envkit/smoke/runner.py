"""Chooses the probes and runs them one after another. A probe that crashes or hangs does not stop the rest."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from envkit import process
from envkit.checks.topics import import_of
from envkit.environment.target import Target
from envkit.files import is_inside
from envkit.host.driver import query_driver
from envkit.host.stack_choice import stack_fix
from envkit.host.toolchain import find_nvcc
from envkit.packages.platforms import Platform
from envkit.rules import Check, Clues, Family, Finding, Fix, Report, Rule
from envkit.rules.model import not_reached
from envkit.rules.selection import Selection
from envkit.rules.shared import PYTHON_BROKEN
from envkit.smoke.catalogue import PROBES, Probe
from envkit.smoke.events import UNEXPLAINED_FAILURES, WRONG_RESULT, Result, has_failed_check, judge, read_events
from envkit.smoke.extended import ExtendedTestOptions
from envkit.smoke.launch import find_mpirun, free_port, probe_command, probe_variables
from envkit.smoke.protocol import GpusCounted, PackagesFound

logger = logging.getLogger(__name__)

NO_GPU_TESTED = Rule(
    id="no-gpu-tested",
    family=Family.SMOKE,
    severity="warning",
    meaning="Nothing was tested on a GPU although `--require-gpu` was given, or torch cannot use the node's GPU.",
    harm="The result does not show that a job can use the GPUs.",
    remedy="Run the command on a GPU node, with a CUDA build of torch.",
)

_CPU_RANKS = 2
_SURVEY_TIMEOUT = 90
# A probe is not started with fewer seconds than this left before the deadline.
_SHORTEST_PROBE = 4


@dataclass(frozen=True, kw_only=True)
class SmokeOptions:
    selection: Selection
    build_ops: bool = False
    require_gpu: bool = False
    # Seconds for each probe. By default, each has the timeout of its entry in the catalogue.
    timeout: float | None = None
    # The value of time.monotonic() by which all probes must have ended.
    deadline: float = math.inf
    # If false, a probe that runs out of time has not been reached, and has not failed.
    timeouts_fail: bool = True
    deeper: ExtendedTestOptions = field(default_factory=ExtendedTestOptions)
    progress: Callable[[str], None] = lambda message: None

    def seconds_allowed(self, default: float) -> float:
        """Return how long a probe that starts now may run, given its default timeout."""
        return min(self.timeout or default, self.deadline - time.monotonic())

    def ran_out(self, outcome: process.Outcome) -> bool:
        """Tell whether a probe only ran out of time, and that is not to count as a failure."""
        return outcome.timed_out and not self.timeouts_fail


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What the target has. It decides which probes can run."""

    installed: tuple[str, ...] = ()
    torch_has_cuda: bool = False
    gpus: int = 0
    # How the target's Python ended, if it did not get as far as listing the packages.
    failure: process.Outcome | None = None


def run_smoke(target: Target, activated: Mapping[str, str], options: SmokeOptions) -> Report:
    """Run the selected probes in the target's Python. `activated` holds the variables of the activated target."""
    with tempfile.TemporaryDirectory(prefix="envkit-", ignore_cleanup_errors=True) as scratch:
        variables = probe_variables(activated, Path(scratch)) | options.deeper.variables()
        survey = _survey(target, variables, scratch, options.seconds_allowed(_SURVEY_TIMEOUT))
        nvcc = find_nvcc(activated)
        # An nvcc outside the environment is tested only if torch has CUDA. A CPU build never calls it.
        if nvcc and nvcc.exists() and (survey.torch_has_cuda or is_inside(nvcc, target.prefix)):
            variables["ENVKIT_NVCC"] = str(nvcc)
        runner = _ProbeRunner(target, variables, scratch, survey, options)
        results = [result for probe in PROBES for result in runner.results(probe)]
    checks = [result.check for result in results]
    findings = [result.finding for result in results if result.finding]
    if survey.failure and checks and not options.ran_out(survey.failure):
        checks.insert(0, Check(name="python", status="failed", seconds=survey.failure.seconds))
        message = f"{target.python} {survey.failure.ending}."
        findings.append(PYTHON_BROKEN.finding(subject="python", message=message, evidence=survey.failure.tail()))
    gpu_tested = any(result.used_gpu for result in results)
    findings += _untested_gpus(target, activated, survey, gpu_tested, options)
    return Report(command="smoke", checks=tuple(checks), findings=_one_per_cause(findings), gpu_tested=gpu_tested)


def _survey(target: Target, variables: Mapping[str, str], scratch: str, timeout: float) -> Survey:
    needed = sorted({package for probe in PROBES for package in probe.needs})
    command = probe_command(target.python, "probe_survey.py", needed, "alone", 1, variables)
    outcome = process.run(command, timeout=timeout, env=variables, cwd=scratch)
    events = read_events(outcome.output)
    packages = next((event for event in events if isinstance(event, PackagesFound)), None)
    if not packages:
        return Survey(failure=outcome)
    gpus = next((event.count for event in events if isinstance(event, GpusCounted)), 0)
    logger.info("the target has %s; visible GPUs: %d", ", ".join(packages.installed) or "no package to test", gpus)
    return Survey(installed=packages.installed, torch_has_cuda=packages.torch_has_cuda, gpus=gpus)


class _ProbeRunner:
    def __init__(
        self,
        target: Target,
        variables: Mapping[str, str],
        scratch: str,
        survey: Survey,
        options: SmokeOptions,
    ) -> None:
        self._target, self._variables, self._scratch = target, variables, scratch
        self._survey, self._options = survey, options
        self._survey_ran_out = bool(survey.failure and options.ran_out(survey.failure))
        self._failed_checks: set[str] = set()

    def results(self, probe: Probe) -> list[Result]:
        """Return a result for each selected check of the probe.

        A probe exits at its first failed check, so it is started again for the checks that remain.
        """
        names = [name for name in probe.checks if self._options.selection.lists(name)]
        done: dict[str, Result] = {}
        while len(done) < len(names):
            for name in names:
                if name not in done and (reason := self._reason_to_skip(probe, name)):
                    logger.info("skipping %s: %s", name, reason)
                    done[name] = Result(check=Check(name=name, status="skipped", reason=reason))
            pending = [name for name in names if name not in done]
            if pending and self._is_out_of_time():
                done.update((name, Result(check=not_reached(name))) for name in pending)
            elif pending:
                done.update((result.check.name, result) for result in self._run(probe, pending))
        return [done[name] for name in names]

    def _is_out_of_time(self) -> bool:
        return self._survey_ran_out or time.monotonic() > self._options.deadline - _SHORTEST_PROBE

    def _reason_to_skip(self, probe: Probe, name: str) -> str | None:
        selection, survey = self._options.selection, self._survey
        if selection.skips(name):
            return "left out with --skip"
        if probe.builds_ops and not (self._options.build_ops or selection.names(name)):
            return "takes minutes; add --build-ops to run it"
        if probe.is_extended and not (self._options.deeper.asks_for(probe.group) or selection.only):
            return "an extended test; add --thorough to run it"
        if lacking := self._options.deeper.lacks(name):
            return lacking
        if self._survey_ran_out:
            return None  # Nothing is known about the packages, so the check has not been reached.
        if survey.failure:
            return "the environment's Python does not start"
        if probe.needs_gpu and not survey.gpus:
            return "no GPU is visible"
        if missing := [package for package in probe.needs if package not in survey.installed]:
            return f"{missing[0]} is not installed"
        if probe.needs_mpirun and not find_mpirun(self._variables):
            return "there is no mpirun on PATH"
        if failed := [earlier for earlier in probe.prerequisites_of(name) if earlier in self._failed_checks]:
            return f"{failed[0]} failed"
        return None

    def _count_ranks(self, probe: Probe) -> int:
        if probe.ranks == "one":
            return 1
        if probe.ranks == "two":
            return 2
        return self._survey.gpus if self._survey.gpus and self._survey.torch_has_cuda else _CPU_RANKS

    def _run(self, probe: Probe, names: list[str]) -> list[Result]:
        self._options.progress(f"running {', '.join(names)}")
        launch = probe.launch
        if launch == "mpirun" and not find_mpirun(self._variables):
            launch = "alone"
        ranks = 1 if launch == "alone" else self._count_ranks(probe)
        variables = {**self._variables, "ENVKIT_WORLD_SIZE": str(ranks), "ENVKIT_PORT": str(free_port())}
        if launch == "spawn":
            variables |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": variables["ENVKIT_PORT"]}
        outcome = process.run(
            probe_command(self._target.python, probe.script, names, launch, ranks, self._variables),
            timeout=self._options.seconds_allowed(probe.timeout),
            env=variables,
            cwd=self._scratch,
            may_daemonize=True,
        )
        results = judge(names, outcome, ranks)
        if self._options.ran_out(outcome) and not has_failed_check(outcome):
            finished = results[:-1]
            return [*finished, *(Result(check=not_reached(name)) for name in names[len(finished) :])]
        self._failed_checks.update(result.check.name for result in results if result.check.status == "failed")
        # A probe that fails for no known reason is a symptom, if a package that it needs does not import.
        clues = Clues(follows=import_of(*probe.needs))
        return [
            replace(result, finding=replace(result.finding, clues=clues))
            if result.finding and any(rule.raised(result.finding) for rule in UNEXPLAINED_FAILURES)
            else result
            for result in results
        ]


def _untested_gpus(
    target: Target, activated: Mapping[str, str], survey: Survey, gpu_tested: bool, options: SmokeOptions
) -> list[Finding]:
    if survey.gpus and "torch" in survey.installed and not survey.torch_has_cuda:
        message = "This node has a GPU, but this is a CPU build of torch, so torch was not tested on the GPU."
        driver = query_driver(target, activated)
        fix = stack_fix(driver, Platform.host(), folder=target.prefix.parent, otherwise="install a CUDA build of torch")
    elif options.require_gpu and not gpu_tested:
        message = "No check passed on a GPU, but --require-gpu was given."
        fix = Fix.run("srun", "--gpus=1", "envkit", "smoke", "--require-gpu", intro="run it on a GPU node")
    else:
        return []
    severity = "error" if options.require_gpu else NO_GPU_TESTED.severity
    return [NO_GPU_TESTED.finding(severity=severity, subject="gpu", message=message, fix=fix)]


def _one_per_cause(findings: list[Finding]) -> tuple[Finding, ...]:
    """Return one finding for each cause. A broken MPI, for example, fails three checks but is reported once."""
    causes: list[Finding] = []
    for finding in findings:
        for index, first in enumerate(causes):
            if _have_same_cause(first, finding):
                causes[index] = replace(first, symptoms=(*first.symptoms, f"{finding.subject} failed the same way"))
                break
        else:
            causes.append(finding)
    return tuple(causes)


def _have_same_cause(first: Finding, second: Finding) -> bool:
    # Findings of different severity are never merged, so that a warning cannot hide an error of the same rule.
    if (first.rule, first.severity) != (second.rule, second.severity):
        return False
    if any(rule.raised(first) for rule in (*UNEXPLAINED_FAILURES, WRONG_RESULT)):
        # These rules do not say why a check failed. So two such findings are merged only if they have the same message
        # and the same last line of evidence.
        return first.message == second.message and first.evidence[-1:] == second.evidence[-1:]
    return True
