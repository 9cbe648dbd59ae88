"""Checking that a launch inside a container gets the GPUs and Slurm's variables."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Container, Spawner
from envkit.jobs.rules.context import LaunchContext
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.rules.shared import CONTAINER_NO_GPU

CONTAINER_ENV_CLEARED = Rule(
    id="container-env-cleared",
    family=Family.JOBS,
    meaning="`srun` starts a container with `--cleanenv` or `--containall`.",
    harm="These flags hide the variables of Slurm and PMIx, so each MPI rank runs alone, and no error is shown.",
    remedy="Remove the flag. envkit's image ignores the host's Python packages even without it.",
)

_MENTIONS_AMD = re.compile(r"roc[mr]|rccl|miopen|\bhsa_|\bhip_|mi\d\d\d|\blumi(?![a-z])", re.IGNORECASE)


def check_container(context: LaunchContext) -> Iterator[Finding]:
    if container := context.launch.place.container:
        yield from _check_gpu_flag(context, container)
        yield from _check_cleared_variables(context, container)


def _check_gpu_flag(context: LaunchContext, container: Container) -> Iterator[Finding]:
    script, options = context.script, container.options
    if options.get("nv", "nvccli", "rocm", "gpus", "runtime", "device") or options.incomplete:
        return
    # AMD GPUs work without a flag: Apptainer binds /dev by default, and the image has the ROCm libraries.
    is_amd = _MENTIONS_AMD.search(script.sources[0].text)
    if is_amd and not container.is_docker and not options.get("c", "contain", "C", "containall", "compat"):
        return
    flag = "--gpus all" if container.is_docker else "--nv"
    without_flag = re.sub(r" --nv\b", "", script.excerpt(container.line))
    fix = Fix.say(re.sub(r"\b(exec|run)\b", rf"\1 {flag}", without_flag, count=1).strip())
    by_variable = any(re.fullmatch(r"(APPTAINER|SINGULARITY)_(NV\w*|ROCM)", name) for name, _ in script.assignments)
    # Plain Python next to other launches may only prepare data, which needs no GPU.
    is_training = context.launch.launcher or len(script.launches) == 1
    if container.command and container.command[0].text == "--nv":
        message = "--nv comes after the image, so it is taken as the command to run."
        yield context.finding(CONTAINER_NO_GPU, message, fix, line=container.command[0].line)
    elif not by_variable and script.allocation.has_gpus and is_training:
        # A site can pass the GPUs to every container, as with "always use nv" in apptainer.conf.
        message = f"Without {flag}, the container gets no GPU on most sites."
        yield context.finding(CONTAINER_NO_GPU, message, fix, line=container.line, severity="warning")


def _check_cleared_variables(context: LaunchContext, container: Container) -> Iterator[Finding]:
    script, launch, options = context.script, context.launch, container.options
    flag = options.get("cleanenv", "e", "containall", "C", "compat")
    if not flag or container.is_docker or launch.place.spawner is not Spawner.SRUN:
        return
    reads_slurm = any("$SLURM_" in word.text or "${SLURM_" in word.text for word in container.command)
    tasks = (launch.place.step.nodes or 1) * (launch.place.step.tasks_per_node or 1)
    if tasks > 1 or reads_slurm:
        passes_variables = options.get("env", "env_file") or any(
            name.startswith(("APPTAINERENV_", "SINGULARITYENV_")) for name, _ in script.assignments
        )
        needs_variables = launch.launcher is None or reads_slurm
        severity: Severity = "error" if needs_variables and not passes_variables else "warning"
        message = "The container hides the variables of Slurm, PMIx and NCCL, so each MPI rank runs alone."
        fix = Fix.say(re.sub(r" (--cleanenv|--containall|--compat|-e|-C)\b", "", script.excerpt(flag.line)).strip())
        yield context.finding(CONTAINER_ENV_CLEARED, message, fix, line=flag.line, severity=severity)
