"""`sbatch`: writing a job script for a training command."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envkit.environment.activation import standalone_script
from envkit.environment.site_setup import setup_lines, site_modules
from envkit.environment.target import Target
from envkit.errors import EnvkitError
from envkit.host.containers import container_command
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.task_commands import Training, task_command
from envkit.locks.pack_file import Pack
from envkit.schedulers.planning import JobPlan, Planner, TaskLayout
from envkit.site_file import SITE_VARIABLE, Site

_LAUNCHER_NAMES = "torchrun accelerate deepspeed srun mpirun torch.distributed.run torch.distributed.launch".split()
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")


@dataclass(frozen=True, kw_only=True)
class Job:
    command: Sequence[str]
    launcher: Launcher
    scheduler: Planner
    # The options for the scheduler, as its own submit command takes them.
    options: Sequence[str]
    site: Site
    target: Target | None
    image: Path | None = None
    pack: Pack | None = None
    modules: Sequence[str] = ()
    timeout_minutes: int = 30
    deepspeed_config: Path | None = None
    watch_minutes: float | None = None
    end_on_hang: bool = False


def write_script(job: Job) -> str:
    """Return the text of the job script."""
    launcher, envkit, job_id = job.launcher, _envkit_command(), job.scheduler.variables.job_id
    layout = TaskLayout.PER_GPU if launcher is Launcher.SRUN else TaskLayout.PER_NODE
    plan = job.scheduler.plan(job.options, layout, job.site.jobs)
    watch = f" --watch {job.watch_minutes:g}" if job.watch_minutes else ""
    watch += " --end-on-hang" if job.end_on_hang else ""
    if job.image:
        environment = shlex.join(["--image", str(job.image.absolute())])
        container = f"{shlex.join(container_command(job.site, job.image))} " + (
            f"envkit run{watch} -- " if watch else ""
        )
    elif job.pack:
        environment = shlex.join(["--pack", str(job.pack.path)])
        container = f"{envkit} run {environment}{watch} -- "
    else:
        environment = shlex.join(["--prefix", str(job.target and job.target.prefix)])
        container = f"{envkit} run {environment}{watch} -- " if watch else ""
    task = task_command(launcher, _training(job, plan))
    lines = [
        "#!/bin/bash",
        *plan.directives,
        "",
        *_site_setup(job),
        *(_activation(job.target) if job.target and not job.image else ()),
        f"MASTER_ADDR=$({plan.first_node})",
        f"export MASTER_ADDR MASTER_PORT=$((20000 + {job_id} % 10000))",
        "# The timeout for collectives, in minutes. It applies only if DeepSpeed creates the process group.",
        "# Otherwise pass --ddp_timeout to the Trainer, or timeout= to your own init_process_group.",
        f"export DEEPSPEED_TIMEOUT={job.timeout_minutes}",
        "",
        "# Check the nodes before training. This runs in /, so that it ignores any lock file in the current folder.",
        "# Status 1 is proof of a fault. After any other, such as 2 for a check that could not run, the job goes on.",
        f"(cd / && {envkit} cluster --quick --skip mpi {environment})",
        '[ "$?" -ne 1 ] || exit 1',
        "",
        *plan.preparation,
        *(_hostfile(plan, job_id) if launcher is Launcher.DEEPSPEED else ()),
        "",
        "# The single quotes make a shell on each node expand the variables. If one task fails, all of them are ended.",
        "# shellcheck disable=SC2016",
        f"{plan.start_tasks} {container}bash -c '{task.shell_code} \"$@\"' \\",
        f"    {launcher.value} {shlex.join(task.arguments)}",
        "status=$?",
        "",
        'if [ "$status" -ne 0 ]; then',
        f'    {envkit} explain "$(readlink /proc/$$/fd/1)" "$(readlink /proc/$$/fd/2)"',
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def lacking(job: Job) -> str | None:
    """Return a warning if the job's image does not exist, or its environment lacks the launcher."""
    if job.pack:
        package = {Launcher.TORCHRUN: "torch", Launcher.SRUN: ""}.get(job.launcher, job.launcher.value)
        names = {"", *(entry.name.lower().replace("pytorch", "torch") for entry in job.pack.summary.packages)}
        return None if package in names else f"{job.pack.path} has no {package}"
    if job.image or not job.target:
        return None if job.image and os.path.exists(job.image) else f"{job.image} does not exist"
    program = "python" if job.launcher is Launcher.SRUN else job.launcher.value
    return None if os.path.exists(job.target.prefix / "bin" / program) else f"{job.target.prefix} has no {program}"


def _envkit_command() -> str:
    """Return a command that runs this installation of envkit, whatever the job's PATH is."""
    program = Path(sys.executable).with_name("envkit")
    return shlex.join([str(program)] if program.exists() else [sys.executable, "-m", "envkit"])


def _training(job: Job, plan: JobPlan) -> Training:
    """Validate the user's command, and remove a leading `python`, `-u` or `-m` from it."""
    words = list(job.command)
    if words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    is_module = words[:1] == ["-m"]
    if is_module:
        words = words[1:]
    if not words or words[0].startswith("-"):
        raise EnvkitError("name the training script after --, as in: envkit sbatch --nodes 2 -- train.py --lr 1e-4")
    if (name := os.path.basename(words[0])) in _LAUNCHER_NAMES:
        raise EnvkitError(f"the job script starts the launcher itself: remove {name} after --, and give --launcher")
    if ":" in words:
        raise EnvkitError("the command cannot have a lone ':', because srun starts a second program there")
    if job.deepspeed_config and job.launcher is not Launcher.ACCELERATE:
        raise EnvkitError(
            "--deepspeed-config needs --launcher accelerate. With another launcher, pass the config to your script"
        )
    return Training(
        words=words,
        is_module=is_module,
        plan=plan,
        variables=job.scheduler.variables,
        timeout_seconds=job.timeout_minutes * 60,
        deepspeed_config=job.deepspeed_config,
    )


def _site_setup(job: Job) -> list[str]:
    """Return the lines that load the site's modules and the user's, and that set the site's variables."""
    site = job.site
    modules = [*(site_modules(site, job.target) if job.target else site.modules), *job.modules]
    lines = setup_lines(site, list(dict.fromkeys(modules)))
    if named := os.environ.get(SITE_VARIABLE):
        lines.insert(0, f"export {SITE_VARIABLE}={shlex.quote(os.path.abspath(named))}")
    if site.scratch and not job.image:
        # Ranks on several nodes corrupt a Triton cache that they share over a network file system.
        lines.append(f"export TRITON_CACHE_DIR=${{TRITON_CACHE_DIR-{_with_variables(site.scratch)}/triton}}")
    return [*lines, ""] if lines else []


def _with_variables(path: str) -> str:
    """Return shell code in which only $NAME and ${NAME} are expanded. All else in the path stays text."""
    code, position = "", 0
    for found in _VARIABLE.finditer(path):
        text = path[position : found.start()]
        code += (shlex.quote(text) if text else "") + f'"${{{found[1] or found[2]}}}"'
        position = found.end()
    return code + (shlex.quote(path[position:]) if path[position:] else "")


def _activation(target: Target) -> list[str]:
    script = target.prefix / ("bin/activate" if target.is_venv else "bin/activate.sh")
    if os.path.isfile(script) or not target.exists:
        return ["# shellcheck source=/dev/null", f"source {shlex.quote(str(script))} || exit", ""]
    return [standalone_script(target.prefix, careful=False)]


def _hostfile(plan: JobPlan, job_id: str) -> list[str]:
    """Return the lines that write a hostfile for the `deepspeed` launcher, and delete it when the job ends."""
    return [
        f"export HOSTFILE=$PWD/.hostfile-${job_id}",
        "trap 'rm -f \"$HOSTFILE\"' EXIT",
        "# shellcheck disable=SC2016",
        f"""{plan.nodes_with_ranks} | sed 's/ / slots=/' >"$HOSTFILE\"""",
    ]
