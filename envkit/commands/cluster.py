"""`envkit cluster`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.cluster.launchers import LauncherKind
from envkit.cluster.nodes import choose_nodes
from envkit.cluster.runner import CLUSTER_CHECKS, run_cluster
from envkit.cluster.session import UNPACKING_SECONDS, ClusterOptions
from envkit.environment.target import choose_target
from envkit.errors import EnvkitError
from envkit.locks.discovery import lock_files
from envkit.locks.pack_file import read_pack
from envkit.locks.reading import read_lock
from envkit.rules import Report
from envkit.rules.selection import Selection
from envkit.site_file import read_site
from envkit.smoke.extended import ExtendedTestOptions

# The default of torchrun, Accelerate and DeepSpeed.
_DEFAULT_PORT = 29500
_QUICK_TIME_LIMIT = 60
_FULL_TIME_LIMIT = 3600


def cluster(
    *locks: str | Path,
    stack: str | None = None,
    prefix: str | Path | None = None,
    name: str | None = None,
    image: str | Path | None = None,
    pack: str | Path | None = None,
    launcher: LauncherKind | None = None,
    nodes: str | None = None,
    hostfile: str | Path | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    mpi: str | None = None,
    quick: bool = False,
    time_limit: float | None = None,
    min_bandwidth: float = 0,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    build_ops: bool = False,
    require_gpu: bool = False,
    deeper: ExtendedTestOptions | None = None,
    strict: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Verify every node of an allocation, and the network between them. The default environment is the active one."""
    if image and name:
        raise EnvkitError("--name cannot be used with --image: use --prefix to name an environment inside the image")
    if pack and (image or prefix or name):
        raise EnvkitError("give --pack, --image or an environment, and only one of them")
    node_names = choose_nodes(nodes, Path(hostfile) if hostfile else None)
    # An image or a pack holds its own lock, so the files in the current folder do not apply. Nor do they in a job's
    # quick check: a project's requirements.txt says little about what the job needs in order to run.
    lock_paths = () if (image or pack or quick) and not (locks or stack) else _checked_locks(locks, stack)
    selection = Selection.parse(only, skip, CLUSTER_CHECKS)
    if not image and not pack:
        prefix = choose_target(prefix, name).prefix
    options = ClusterOptions(
        nodes=node_names,
        selection=selection,
        prefix=Path(prefix) if prefix else None,
        image=Path(image) if image else None,
        pack=read_pack(Path(pack)).path if pack else None,
        locks=lock_paths,
        launcher=launcher,
        # For ssh, a node may be written as user@host.
        main_address=master_addr or node_names[0].rpartition("@")[2],
        port=master_port or _DEFAULT_PORT,
        port_is_given=master_port is not None,
        pmi=mpi,
        quick=quick,
        time_limit=time_limit
        or (_QUICK_TIME_LIMIT if quick else _FULL_TIME_LIMIT) + (UNPACKING_SECONDS if pack else 0),
        min_bandwidth=min_bandwidth,
        build_ops=build_ops,
        require_gpu=require_gpu,
        site=read_site(),
        extended=_with_absolute_folders(deeper or ExtendedTestOptions()),
        progress=progress,
    )
    return replace(run_cluster(options), strict=strict).finished()


def _checked_locks(locks: Sequence[str | Path], stack: str | None) -> tuple[str, ...]:
    """Return the absolute paths of the lock's files. Read each, so that a bad file fails before any agent starts."""
    paths = lock_files(locks, stack)
    for path in paths:
        if not os.path.isfile(path):
            raise EnvkitError(f"{path} is not a regular file, so the nodes could not read it")
        read_lock(path)
    return tuple(os.path.abspath(path) for path in paths)


def _with_absolute_folders(options: ExtendedTestOptions) -> ExtendedTestOptions:
    # An agent may start in another folder than this process did.
    return replace(
        options,
        save_dir=options.save_dir and os.path.abspath(options.save_dir),
        nvme_dir=options.nvme_dir and os.path.abspath(options.nvme_dir),
    )
