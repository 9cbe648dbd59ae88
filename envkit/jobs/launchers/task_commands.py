"""The command with which each task of a generated job script starts its launcher."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from envkit.jobs.launchers.names import Launcher
from envkit.schedulers.planning import JobPlan, TaskVariables

_MAIN_ADDRESS = ('--master_addr="$MASTER_ADDR"', '--master_port="$MASTER_PORT"')


@dataclass(frozen=True, kw_only=True)
class Training:
    """What to start, and on how many ranks."""

    # The script, module or executable, followed by its arguments.
    words: list[str]
    is_module: bool
    plan: JobPlan
    variables: TaskVariables
    timeout_seconds: int
    deepspeed_config: Path | None

    @property
    def ranks_on_node(self) -> str:
        """Shell code for the number of ranks on a node: one for each GPU, or a single one without GPUs."""
        gpus = self.plan.gpus_per_node
        return f'"${self.variables.gpus_on_node}"' if gpus is None else str(max(gpus, 1))

    @property
    def is_executable(self) -> bool:
        return not self.is_module and not self.words[0].endswith(".py")

    @property
    def python(self) -> list[str]:
        """The words to put before the command when no launcher supplies Python."""
        if self.is_module:
            return ["python", "-u", "-m"]
        return [] if self.is_executable else ["python", "-u"]

    @property
    def launcher_flags(self) -> list[str]:
        """The flags that tell a launcher that the command is not a Python script."""
        if self.is_module:
            return ["--module"]
        return ["--no_python"] if self.is_executable else []


class TaskCommand(NamedTuple):
    # The code for `bash -c`, whose variables are expanded on each node.
    shell_code: str
    # The arguments that `shell_code` gets as "$@". The shell passes them on without expanding them.
    arguments: list[str]


def task_command(launcher: Launcher, training: Training) -> TaskCommand:
    by_launcher = {
        Launcher.SRUN: _srun,
        Launcher.DEEPSPEED: _deepspeed,
        Launcher.TORCHRUN: _torchrun,
        Launcher.ACCELERATE: _accelerate,
    }
    return by_launcher[launcher](training)


def _srun(training: Training) -> TaskCommand:
    names = training.variables
    ranks = f"RANK=${names.task_rank} LOCAL_RANK=${names.local_rank} WORLD_SIZE=${names.task_count}"
    return TaskCommand(" ".join([ranks, "exec", *training.python]), training.words)


def _deepspeed(training: Training) -> TaskCommand:
    node_rank = f'--node_rank="${training.variables.node_rank}"'
    options = ['--hostfile="$HOSTFILE"', "--no_ssh", node_rank, "--no_local_rank", *_MAIN_ADDRESS]
    # DeepSpeed's launcher sets CUDA_VISIBLE_DEVICES to 0, 1 and so on, which on a shared node are another job's GPUs.
    # So each rank starts through `env`, which puts the scheduler's list back. The "--" after `env` also stops
    # DeepSpeed's second parser from taking the program's options for abbreviations of its own.
    own_gpus = '${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"}'
    options += ["--no_python", "--", "env", "--", own_gpus, *training.python]
    return TaskCommand(_exec_line("deepspeed", options), training.words)


def _torchrun(training: Training) -> TaskCommand:
    options = [
        f'--nnodes="${training.variables.node_count}"',
        f"--nproc_per_node={training.ranks_on_node}",
        f'--node_rank="${training.variables.node_rank}"',
        *_MAIN_ADDRESS,
        f"--rdzv_conf=timeout={training.timeout_seconds}",
        *training.launcher_flags,
        "--",
    ]
    return TaskCommand(_exec_line("torchrun", options), _escape_for_torchrun(training.words))


def _accelerate(training: Training) -> TaskCommand:
    # A job with one process also uses --use_deepspeed. Accelerate refuses --multi_gpu for one process, and sets no rank
    # variables if neither option is given.
    if training.deepspeed_config or training.plan.has_one_rank:
        mode = ["--use_deepspeed", "--deepspeed_multinode_launcher=standard"]
    else:
        mode = ["--multi_gpu"]
    names = training.variables
    # Accelerate divides this by the number of machines to get this node's ranks. So it is right on unequal nodes too.
    ranks = names.gpus_on_node if training.plan.gpus_per_node is None else training.ranks_on_node
    options = [
        *mode,
        f'--num_machines="${names.node_count}"',
        f"--num_processes=$(({names.node_count} * {ranks}))",
        f'--machine_rank="${names.node_rank}"',
        '--main_process_ip="$MASTER_ADDR"',
        '--main_process_port="$MASTER_PORT"',
        f"--rdzv_conf=timeout={training.timeout_seconds}",
        *training.launcher_flags,
    ]
    arguments = _escape_for_torchrun(training.words)
    if training.deepspeed_config:
        arguments.insert(0, f"--deepspeed_config_file={training.deepspeed_config.absolute()}")
    return TaskCommand(_exec_line("accelerate launch", options), arguments)


def _escape_for_torchrun(words: list[str]) -> list[str]:
    """Double the dollar signs in each word that torchrun would change: it replaces $$ by $, and $local_rank too."""
    return [word.replace("$", "$$") if re.search(r"\$(\$|\{?local_rank)", word) else word for word in words]


def _exec_line(program: str, options: list[str]) -> str:
    """Return an `exec` command, continued over as many lines as it needs."""
    rows = [f"exec {program}"]
    for option in options:
        if len(rows[-1]) + len(option) > 75:
            rows.append("")
        rows[-1] += f" {option}"
    return " \\\n   ".join(rows)
