"""What lint knows about the programs that job scripts run."""

import os
import re
from collections.abc import Sequence

from envkit.jobs.launchers.names import Launcher
from envkit.jobs.shell.words import UNKNOWN, Word

LAUNCHER_PROGRAMS = {
    "torchrun": Launcher.TORCHRUN,
    "deepspeed": Launcher.DEEPSPEED,
    "accelerate-launch": Launcher.ACCELERATE,
}
LAUNCHER_MODULES = {
    "torch.distributed.run": Launcher.TORCHRUN,
    "torch.distributed.launch": Launcher.TORCHRUN,
    "accelerate.commands.launch": Launcher.ACCELERATE,
    "accelerate.commands.accelerate_cli": Launcher.ACCELERATE,
    "deepspeed.launcher.runner": Launcher.DEEPSPEED,
}
PYTHON = re.compile(r"i?python[\d.]*")
SHELLS = ("bash", "sh", "zsh")
CONTAINER_RUNTIMES = ("apptainer", "singularity", "docker", "podman")
# Programs that start a command on the job's nodes, as mpirun does.
MPI_LAUNCHERS = frozenset(
    "mpirun mpiexec mpiexec.hydra orterun ibrun aprun jsrun lrun blaunch pbsdsh horovodrun".split()
)
# Programs that run the command which follows their own options, in the same place.
WRAPPERS = frozenset(
    """env exec time nohup stdbuf timeout numactl taskset nice nsys ncu xvfb-run unbuffer setsid pyinstrument kernprof
    scalene viztracer""".split()
)
# Programs that do so, in an environment of their own, when their first argument is `run`.
RUNNERS = frozenset("uv pixi poetry pipenv pdm hatch conda mamba micromamba envkit".split())
# Programs that hand a command to another job or service, where nothing of this job's allocation holds.
SUBMITTERS = frozenset("sbatch salloc qsub bsub ray kubectl sky".split())
# Programs that score a model, and train none.
EVALUATORS = frozenset("lm_eval lm-eval alpaca_eval lighteval".split())
# Programs and builtins that start none of their arguments.
UTILITIES = frozenset(
    """. : [ activate alias awk basename bc bjobs break cat cd chgrp chmod chown clear cmake command continue cp curl
    cut date deactivate declare df diff dirname du echo export false find free g++ gcc git grep gunzip gzip hash head
    hf hostname huggingface-cli id ifconfig ip jq kill killall ldd ln ls lscpu mail make md5sum mkdir ml module mv nproc
    nvcc nvidia-smi pgrep ping pip pip3 pkill popd printenv printf ps pushd pwd qstat readlink realpath rm rmdir
    rocm-smi rsync sacct scancel scontrol scp sed seff seq setenv shopt sinfo sleep sort source spack squeue sstat stat
    sync tail tar tee test top touch tr trap tree true type ulimit umask uname uniq unset unzip virtualenv wait watch
    wc wget whereis which whoami workon zip aws gsutil rclone tensorboard wandb xargs""".split()
)
# Options that take no value.
CONTAINER_FLAGS = (
    "nv nvccli rocm e cleanenv C containall c contain no_home f fakeroot w writable writable_tmpfs u userns compat "
    "no_eval p pid i ipc no_init no_privs sharens unsquash rm it t d privileged init"
).split()
SSH_FLAGS = "4 6 A a C f G g K k M N n q S s T t V v X x Y y".split()

_STARTS_OTHERS = {
    *LAUNCHER_PROGRAMS,
    *SHELLS,
    *MPI_LAUNCHERS,
    *RUNNERS,
    "srun",
    "accelerate",
    "apptainer",
    "singularity",
}


def is_known_program(word: Word) -> bool:
    """Tell whether the word names a program that lint can follow."""
    name = os.path.basename(word.text)
    return name in _STARTS_OTHERS or bool(PYTHON.fullmatch(name))


def is_utility(words: Sequence[Word]) -> bool:
    """Tell whether a command certainly starts no training."""
    name, arguments = os.path.basename(words[0].text), words[1:]
    starts_another = (name == "wandb" and "agent" in (word.text for word in arguments)) or (
        name == "xargs" and any(map(is_known_program, arguments))
    )
    return name in UTILITIES and not starts_another


def wrapped_command(words: Sequence[Word]) -> Sequence[Word]:
    """Return the command that follows a wrapper's options, or nothing if it is not one that lint can follow.

    It is not known which of those options take a value, so the command is recognized by the name of its program.
    """
    for index, word in enumerate(words):
        is_file = word.text.endswith((".sh", ".py")) and not re.match(r"-|\w+=", word.text)
        is_value_of_option = index and words[index - 1].text in ("--python", "--with", "--extra", "--name")
        if (is_known_program(word) or is_file) and not is_value_of_option:
            return words[index:]
    return ()


def with_python_assumed(words: Sequence[Word]) -> Sequence[Word]:
    """Replace an unknown program by "python" if it runs a launcher's module, as in `$PY -m torch.distributed.run`."""
    # Each word becomes one character: ? if it is unknown, - for an option, and w for any other word.
    pattern = "".join("?" if word.text.endswith(UNKNOWN) else "-" if word.text[:1] == "-" else "w" for word in words)
    for found in re.finditer(r"\?-{1,3}w", pattern):
        start, end = found.span()
        if words[end - 2].text == "-m" and words[end - 1].text in LAUNCHER_MODULES:
            return [*words[:start], Word.at("python", words[start].line), *words[start + 1 :]]
    return words
