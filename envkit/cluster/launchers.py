"""The command lines that start envkit on other nodes."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from envkit import python_settings
from envkit.cluster.messages import Exited
from envkit.cluster.wire import pack
from envkit.environment.activation import activate
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.host.containers import container_command
from envkit.schedulers.slurm.steps import all_gpus, gpus_of_job, one_task_each, shared_gpus, without_task_layout
from envkit.site_file import SITE_VARIABLE, Site
from envkit.smoke.launch import OPEN_MPI_VARIABLES, find_mpirun

LauncherKind = Literal["srun", "mpirun", "ssh"]
# Given to `envkit node` in place of a node name, when one command starts agents on several nodes. Each agent then takes
# its name from Slurm.
NAME_FROM_SLURM = "-"

# Python code that runs the envkit package from the folder in its first argument.
_BOOTSTRAP = "import sys; sys.path[0] = sys.argv.pop(1); from envkit.cli import main; main()"
_SSH_OPTIONS = ("-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-T")
# A step goes on while any of its tasks runs. So a shell around each agent reports when that agent has ended.
_REPORTING_EXIT = '"$@"; echo "{}"'.format(b"".join(pack("$SLURMD_NODENAME", Exited())).decode().strip())


@dataclass(frozen=True, kw_only=True)
class AgentLauncher:
    kind: LauncherKind
    # The path of srun, mpirun or ssh, and the environment variables to run it with.
    program: str
    variables: dict[str, str]
    # The command that starts envkit on a node.
    envkit_command: tuple[str, ...]
    # The mpirun for the check `mpi.world`.
    mpirun: str | None = None
    in_image: bool = False
    # The number of GPUs that the job has on each node, if a scheduler says so.
    gpus: Mapping[str, int] | None = None
    # The job is a heterogeneous one, and only its first part can be reached.
    has_other_parts: bool = False

    @classmethod
    def choose(
        cls, kind: LauncherKind | None, target: Target | None, image: Path | None, site: Site
    ) -> "AgentLauncher":
        """Return a launcher of this kind. The default is srun inside a Slurm allocation, and ssh elsewhere."""
        job_id = os.environ.get("SLURM_JOB_ID")
        kind = kind or ("srun" if job_id else "ssh")
        if kind == "srun" and not job_id:
            raise EnvkitError("--launcher srun needs a Slurm allocation: run this from sbatch or salloc")
        activated = activate(target).variables if target and target.exists else os.environ
        mpirun = find_mpirun(activated)
        if not (program := mpirun if kind == "mpirun" else shutil.which(kind)):
            raise EnvkitError(f"there is no {kind} on PATH; choose another launcher with --launcher")
        # An agent in an image cannot read the host's site file, so it gets the site's variables from here.
        defaults = {name: str(value) for name, value in site.variables.items()} if image else {}
        inherited = python_settings.hidden(without_task_layout(os.environ))
        # mpirun starts its daemons with an srun of its own, beside the agents' step.
        overlap = {} if kind == "srun" else {"SLURM_OVERLAP": "1"}
        return cls(
            kind=kind,
            program=program,
            variables={**OPEN_MPI_VARIABLES, **defaults, **inherited, **overlap},
            envkit_command=_envkit_in_image(site, image) if image else this_envkit(),
            mpirun=mpirun,
            in_image=bool(image),
            gpus=gpus_of_job(job_id) if job_id and kind == "srun" else None,
            has_other_parts=kind == "srun" and os.environ.get("SLURM_HET_SIZE", "1") != "1",
        )

    def batches(self, nodes: Sequence[str]) -> list[Sequence[str]]:
        """Split the nodes into batches, each of which is started by one command.

        srun starts them all in one step, as it will start the job. On Slingshot, ranks of two steps cannot talk.
        """
        return [nodes] if self.kind == "srun" else [[node] for node in nodes]

    def command(self, nodes: Sequence[str], *arguments: str) -> list[str]:
        """Return the command that runs envkit with these arguments on each node of a batch."""
        remote = self._remote(arguments)
        if self.kind != "srun":
            return self._on_one_node(nodes[0], remote)
        gpus = ["--overlap"] if self.gpus is None else all_gpus(self._gpu_counts(nodes))
        options = [*one_task_each(nodes), *gpus, "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--input=all"]
        return [self.program, *options, "/bin/sh", "-c", _REPORTING_EXIT, "envkit", *remote]

    def ping_command(self, nodes: Sequence[str]) -> list[str]:
        """Return a command that succeeds if these nodes are alive. It reads nothing from a shared file system."""
        nothing = ["/bin/sh", "-c", "true"]
        if self.kind != "srun":
            return self._on_one_node(nodes[0], nothing)
        return [self.program, *one_task_each(nodes), *shared_gpus([]), "--mpi=none", "--chdir=/", *nothing]

    def mpi_command(self, nodes: Sequence[str], pmi: str, *arguments: str) -> list[str] | None:
        """Return the command that runs envkit as one MPI rank on each node. Return None if nothing here can."""
        remote = self._remote(arguments)
        if self.kind == "srun":
            options = [*one_task_each(nodes), *shared_gpus(self._gpu_counts(nodes))]
            return [self.program, *options, f"--mpi={pmi}", "--kill-on-bad-exit=0", *remote]
        return _mpirun(self.mpirun, nodes, remote) if self.mpirun and not self.in_image else None

    def _remote(self, arguments: Sequence[str]) -> list[str]:
        # ssh and mpirun forward no variables, and each node must read the same site file.
        site_file = os.environ.get(SITE_VARIABLE)
        setting = [] if site_file is None else ["env", f"{SITE_VARIABLE}={site_file and os.path.abspath(site_file)}"]
        return [*setting, *self.envkit_command, *arguments]

    def _on_one_node(self, node: str, remote: Sequence[str]) -> list[str]:
        if self.kind == "ssh":
            return [self.program, *_SSH_OPTIONS, node, shlex.join(remote)]
        return _mpirun(self.program, [node], remote)

    def _gpu_counts(self, nodes: Sequence[str]) -> list[int]:
        return [(self.gpus or {}).get(node, 0) for node in nodes]


def _mpirun(program: str, nodes: Sequence[str], remote: Sequence[str]) -> list[str]:
    # Both Open MPI and MPICH accept these options.
    return [program, "-n", str(len(nodes)), "--host", ",".join(nodes), "--bind-to", "none", *remote]


def this_envkit() -> tuple[str, ...]:
    # With -E, Python ignores PYTHONPATH and PYTHONHOME, so envkit can start, and report them, when they are wrong.
    return sys.executable, "-E", "-c", _BOOTSTRAP, str(Path(__file__).parents[2])


def _envkit_in_image(site: Site, image: Path) -> tuple[str, ...]:
    if not os.path.exists(image):
        raise InputError(image, "is not an image: there is no such file")
    runtime, *arguments = container_command(site, image)
    if not (program := shutil.which(runtime)):
        wanted = runtime if site.container.command else "apptainer or singularity"
        raise EnvkitError(f"--image needs {wanted} on PATH")
    return program, *arguments, "envkit"
