"""A Python of the lock's version for the resolvers, which run setup.py files to learn their dependencies."""

from collections.abc import Sequence
from pathlib import Path

from envkit.build.previous_lock import Settings
from envkit.build.solve.conda import CondaSolver
from envkit.build.solve.workspace import Workspace
from envkit.environment.target import Target
from envkit.locks.model import Lock, Pin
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
    """Make an environment for the solvers' own use."""
    # Most locks install nothing, and the installer takes long to import.
    from envkit.build.sync import install_conda_packages

    install_conda_packages(target, pins, workspace.cache, lambda message: None)
