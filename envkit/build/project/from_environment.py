"""Describing an existing environment as a project: the packages that nothing else in it needs."""

import os
from collections.abc import Sequence
from dataclasses import replace

from envkit.build.freeze import pins_to_lock
from envkit.build.project.model import TORCH_FAMILY, Project
from envkit.checks.packages.requirements import required_by
from envkit.environment.inventory import read_inventory
from envkit.environment.model import PACKAGING_TOOLS, Inventory
from envkit.environment.target import Target
from envkit.errors import InputError
from envkit.locks.conda_spec import dependency_name
from envkit.locks.model import Lock, Pin
from envkit.packages.versions import NumericVersion


def read_environment(target: Target) -> Project:
    """Return the environment's own packages as the wishes, and the exact versions of all as the preferred ones."""
    inventory = read_inventory(target)
    if not inventory.python:
        raise InputError(target.prefix, "has no Python, so there is nothing to start from")
    pins = pins_to_lock(inventory)
    conda, pip = ([pin for pin in pins if pin.manager == manager] for manager in ("conda", "pip"))
    wishes = [*map(_loosened, _conda_roots(conda)), *_pip_roots(pip, inventory)]
    return Project(
        wishes=Lock(
            pins=tuple(pin for pin in wishes if pin.name not in {"python", *PACKAGING_TOOLS}),
            channels=tuple(dict.fromkeys(pin.channel for pin in conda if pin.channel)),
            python=f"=={NumericVersion.parse(inventory.python).series}.*",
        ),
        sources=(os.fspath(target.prefix),),
        preferred=tuple(pins),
    )


def _loosened(pin: Pin) -> Pin:
    # torch's build string says whether it has CUDA.
    return Pin(
        manager="conda", name=pin.name, spec=pin.spec, build=pin.build if TORCH_FAMILY.fullmatch(pin.name) else ""
    )


def _conda_roots(pins: Sequence[Pin]) -> list[Pin]:
    needed = {dependency_name(spec) for pin in pins for spec in pin.depends or ()}
    return [pin for pin in pins if pin.name not in needed or pin.name == "pytorch"]


def _pip_roots(pins: Sequence[Pin], inventory: Inventory) -> list[Pin]:
    """Return as few packages as bring in all the others. One that is not from an index is always among them."""
    names = {pin.key.name for pin in pins}
    roots = names - required_by(names, inventory) | {pin.key.name for pin in pins if pin.url or pin.key.name == "torch"}
    # Packages that need each other are reached from no other.
    roots |= names - required_by(roots, inventory)
    return [replace(pin, hashes=()) for pin in pins if pin.key.name in roots]
