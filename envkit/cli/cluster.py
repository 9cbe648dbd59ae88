"""The options of `envkit cluster`, and of the hidden command that it starts on each node."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from envkit.cli import options
from envkit.cli.output import finish, progress


class Launcher(str, Enum):
    srun = "srun"
    mpirun = "mpirun"
    ssh = "ssh"


def cluster(
    locks: options.Locks = None,
    stack: options.Stack = None,
    prefix: options.Prefix = None,
    name: options.Name = None,
    image: Annotated[Path | None, Option(help="Check an Apptainer image, which must contain envkit.")] = None,
    pack: options.Pack = None,
    launcher: Annotated[
        Launcher | None, Option(help="How to reach the nodes. Default: srun inside a Slurm allocation, else ssh.")
    ] = None,
    nodes: Annotated[
        str | None,
        Option("--nodes", "-w", metavar="RANGE", help="The nodes, such as node[01-04]. Default: those of the job."),
    ] = None,
    hostfile: Annotated[Path | None, Option(help="A DeepSpeed or MPI hostfile.")] = None,
    master_addr: Annotated[
        str | None, Option(envvar="MASTER_ADDR", help="The job's main address. Default: the first node.")
    ] = None,
    master_port: Annotated[
        int | None, Option(envvar="MASTER_PORT", min=1, max=65535, help="The job's rendezvous port. Default: 29500.")
    ] = None,
    mpi: Annotated[
        str | None,
        Option(
            help="The value that the job gives to srun --mpi. Default: SLURM_MPI_TYPE, or the one that fits the MPI.",
        ),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Run the short checks, and fail only on proof that the job would fail.")
    ] = False,
    time_limit: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            min=10,
            max=86400,
            help="The limit for the whole command. Default: 60 with --quick, else 3600; 600 more with --pack.",
        ),
    ] = None,
    min_bandwidth: Annotated[float, Option(metavar="GB/S", min=0, help="The lowest bus bandwidth to accept.")] = 0,
    only: options.Only = None,
    skip: options.Skip = None,
    build_ops: options.BuildOps = False,
    require_gpu: options.RequireGpu = False,
    save_dir: options.SaveDir = None,
    model_size: options.ModelSize = None,
    group_by: options.GroupBy = options.GroupMaker.deepspeed,
    collective_timeout: options.CollectiveTimeout = None,
    nvme_dir: options.NvmeDir = None,
    show_all: options.All = False,
    strict: options.Strict = False,
    output_format: options.OutputFormat = options.Format.text,
) -> None:
    """Verify every node of an allocation, and the network between them.

    Checks: those of verify, and gpus, address, port, interface, mpi.world, rendezvous, collectives.

    Example, at the top of a job script: envkit cluster --quick --prefix ~/envs/train
    """
    from envkit.commands.cluster import cluster as run_cluster
    from envkit.smoke.extended import ExtendedTestOptions

    report = run_cluster(
        *locks or (),
        stack=stack,
        prefix=prefix,
        name=name,
        image=image,
        pack=pack,
        launcher=launcher.value if launcher else None,
        nodes=nodes,
        hostfile=hostfile,
        master_addr=master_addr,
        master_port=master_port,
        mpi=mpi,
        quick=quick,
        time_limit=time_limit,
        min_bandwidth=min_bandwidth,
        only=only or (),
        skip=skip or (),
        build_ops=build_ops,
        require_gpu=require_gpu,
        deeper=ExtendedTestOptions(
            save_dir=save_dir,
            model_size=model_size,
            nvme_dir=nvme_dir,
            group_by=group_by.value,
            collective_timeout=collective_timeout,
        ),
        strict=strict,
        progress=progress,
    )
    finish(report, output_format, show_all)


def node(
    name: Annotated[str, Argument()],
    lifetime: float = 60,
    mpi_world: int = 0,
    prefix: str | None = None,
    pack: str | None = None,
) -> None:
    """Run as the agent of `envkit cluster` on this node, or as one rank of its MPI check."""
    from envkit.commands.node import become_mpi_rank, run_agent

    if mpi_world:
        become_mpi_rank(prefix, pack, mpi_world)
    try:
        run_agent(name, lifetime)
    except SystemExit:
        # An agent always ends this way. Python's own shutdown could abort, because a thread still reads standard input.
        os._exit(0)
