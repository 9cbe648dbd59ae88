"""A Python of the lock's version for the resolvers, which run setup.py files to learn their dependencies."""

from collections.abc import Sequence
from pathlib import Path

from envkit.build.install.change import Change
from envkit.build.install.plan import make_plan
from envkit.build.install.preparation import Request, prepare
from envkit.build.install.transaction import transaction
from envkit.build.previous_lock import Settings
from envkit.build.solve.conda import CondaSolver
from envkit.build.solve.workspace import Workspace
from envkit.environment.inventory import read_inventory
from envkit.environment.target import Target
from envkit.locks.model import Coverage, Lock, Pin
from envkit.locks.writing import digest
from envkit.packages.platforms import Platform


def solver_python(minor: str, channels: Sequence[str], settings: Settings, workspace: Workspace) -> Path:
    """Return a bare Python with pip. It is installed in the cache once, and serves every lock for that version."""
    folder = workspace.kept("python")
    # A conda environment works only in the place where it was made, and the cache may be moved.
    target = Target(prefix=folder / f"{minor}-{Platform.host()}-{digest([str(folder), settings.glibc])[:8]}")
    ready = target.prefix / ".ready"
    if not ready.exists():
        workspace.progress(f"fetching Python {minor} for the resolver")
        python = Pin(manager="conda", name="python", spec=f"{minor}.*")
        solver = CondaSolver(
            requested=Lock(pins=(python,), channels=tuple(channels)),
            platform=Platform.host(),
            settings=Settings(glibc=settings.glibc),
            workspace=workspace,
        )
        install(target, solver.solve(), workspace)
        ready.touch()
    return target.python


def install(target: Target, pins: Sequence[Pin], workspace: Workspace) -> None:
    """Make an environment for the solvers' own use. It is not checked: it may be meant for another host."""
    lock = Lock(pins=tuple(pins), conda=Coverage.LOCKED)
    request = Request(target=target, lock=lock, cache=workspace.cache, progress=lambda message: None, no_deps=True)
    prepared = prepare(request, make_plan(lock, read_inventory(target), (), ()))
    with transaction(target, (), workspace.progress) as current:
        Change(request, prepared, current).carry_out()
        current.commit(None)
