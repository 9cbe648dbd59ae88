"""The locks and the folders that `sync` does not take on."""

import os
import sys
from collections.abc import Iterable

from envkit.environment.model import Package
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.files import is_inside, list_folder
from envkit.host.resources import glibc_version
from envkit.locks import stacks
from envkit.locks.model import Lock, Pin
from envkit.packages.names import version_satisfies


def refuse_unusable_lock(lock: Lock) -> None:
    if not lock.installable:
        raise EnvkitError(
            f"{lock.sources[0]} does not say which packages make up an environment, so it cannot be installed. "
            "To lock a project, run envkit init. To copy an environment, run envkit freeze there, and sync its lock"
        )
    if obstacles := lock.obstacles:
        pin = obstacles[0]
        needed = "version and build" if pin.manager == "conda" else "version"
        has_spec = os.path.exists(os.path.join(os.path.dirname(pin.file or ""), stacks.CONDA_SPEC))
        advice = "Run envkit lock" if has_spec else "To make a lock from it, run envkit init"
        raise InputError(pin.file, f"is not exact: {pin.name} has no fixed {needed}. {advice}", pin.line)
    if lock.unreadable_lines:
        raise lock.unreadable_lines[0].as_error()
    refuse_newer_glibc(lock.of("conda"))


def refuse_unusable_prefix(target: Target, lock: Lock) -> None:
    prefix = target.prefix
    if os.path.lexists(prefix) and not os.path.isdir(prefix):
        raise InputError(prefix, "is not a folder")
    is_environment = target.is_conda or target.is_venv or os.path.isdir(target.state_folder)
    contents = os.listdir(prefix) if os.path.isdir(prefix) else []
    # A prefix that holds only an empty etc/ counts as empty. A sync that is killed as it starts leaves one.
    is_empty = not contents or (
        contents == ["etc"] and os.path.isdir(prefix / "etc") and not list_folder(prefix / "etc")
    )
    if not is_empty and not is_environment:
        raise InputError(prefix, "is neither empty nor a conda environment or venv, so sync leaves it alone")
    if target.is_venv and lock.of("conda"):
        raise InputError(prefix, "is a venv, which cannot hold the lock's conda packages. Give a new --prefix")
    if not is_inside(os.path.realpath(target.state_folder), os.path.realpath(prefix)):
        raise InputError(target.state_folder, "is a link that leads out of the environment")


def refuse_own_environment(target: Target) -> None:
    if os.path.realpath(sys.prefix) == os.path.realpath(target.prefix):
        raise EnvkitError("sync would remove packages from the environment that runs envkit. Install envkit outside it")


def refuse_newer_glibc(packages: Iterable[Pin | Package]) -> None:
    glibc = glibc_version()
    for package in packages:
        specs = [text.removeprefix("__glibc").strip() for text in package.depends or () if text.startswith("__glibc")]
        for spec in specs:
            if glibc and not version_satisfies("conda", glibc, spec):
                raise EnvkitError(
                    f"this host has glibc {glibc}, but {package.name} {package.version} needs {spec.split(',')[0]}. "
                    f"Use the Apptainer image, which brings its own, or lock for this host: envkit lock --glibc {glibc}"
                )
