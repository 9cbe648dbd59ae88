"""What `sync` must remove and install to make an environment equal to its lock."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from envkit.build.fetch.distribution_files import PythonBuild
from envkit.build.install.venvs import NewVenv
from envkit.checks.packages.lock_comparison import applicable_pins, compare, overwritten
from envkit.environment.manifest import recorded_files
from envkit.environment.model import Inventory, Package
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import local_path
from envkit.packages.names import PackageKey

_PACKAGING_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True, kw_only=True)
class Plan:
    install: tuple[Pin, ...] = ()
    remove: tuple[Package, ...] = ()
    # Paths in the prefix that no package owns and that do harm. They are moved, not deleted.
    set_aside: tuple[str, ...] = ()
    # The environment as it was when the plan was made. Another sync may change it before this one holds the lock.
    basis: Inventory
    # The Python that the environment will have. Its version is empty if there will be none.
    python: PythonBuild
    venv: NewVenv | None = None
    # The user's editable installs that stay, although the lock asks for a release in their place.
    kept_editables: tuple[Package, ...] = ()

    @property
    def moves_site_packages(self) -> bool:
        sites = self.basis.site_folders
        return bool(self.basis.conda and sites) and f"{self.basis.prefix}/{self.python.site_folder}" not in sites

    def __bool__(self) -> bool:
        return bool(self.install or self.remove or self.set_aside or self.venv)

    def describe(self) -> list[str]:
        return describe_changes(self.install, self.remove, self.basis)


def describe_changes(install: Sequence[Pin], remove: Sequence[Package], basis: Inventory) -> list[str]:
    leaving = {package.key: package for package in remove}
    lines = []
    for pin in install:
        old = leaving.pop(pin.key, None)
        new = " ".join(filter(None, [pin.version or pin.url, pin.build]))
        was = f"{old.version} {old.build}".strip() if old else ""
        if not old:
            lower = basis.find(*pin.key)
            hides = f", which hides {lower.version} in {lower.layer}" if lower and lower.inherited else ""
            lines.append(f"install   {pin.manager:<6}{pin.name} {new}{hides}")
        elif was == new:
            lines.append(f"reinstall {pin.manager:<6}{pin.name} {new}")
        else:
            lines.append(f"change    {pin.manager:<6}{pin.name} {was} -> {new}")
    return lines + [f"{'remove':<10}{package.manager:<6}{package.label}" for package in leaving.values()]


def wanted_pins(lock: Lock, python: str) -> dict[PackageKey, Pin]:
    """Return one exact pin for each package. Of several, one with a hash or a URL is preferred."""
    python = next((pin.version for pin in lock.of("conda") if pin.name == "python" and pin.version), python)
    exact = [pin for pin in applicable_pins(lock, python) if pin.is_exact and not pin.optional]
    return {pin.key: pin for pin in sorted(exact, key=lambda pin: (bool(pin.hashes), bool(pin.url)))}


def make_plan(
    lock: Lock,
    inventory: Inventory,
    damaged: Collection[PackageKey],
    strays: Collection[str],
    venv: NewVenv | None = None,
) -> Plan:
    python = venv.python if venv else _python_after(lock, inventory)
    # Markers are judged by the Python that the environment will have.
    lock = replace(lock, pins=tuple(replace(pin, marker="") for pin in applicable_pins(lock, python.version)))
    plan = Plan(basis=inventory, python=python, venv=venv, set_aside=tuple(sorted(set(strays))))
    wanted = wanted_pins(lock, inventory.python)
    own = [package for package in (*inventory.conda, *inventory.pip) if package.record]
    redo: set[PackageKey] = set(damaged)
    drop: set[PackageKey] = set()
    kept_editables = []
    for difference in compare(lock, inventory):
        pin, package = difference.pin, difference.package
        # The user's own checkout stays, unless the lock asks for another checkout.
        if package and package.editable and not package.inherited and not (pin and pin.editable):
            if pin:
                kept_editables.append(package)
            continue
        if pin:
            redo.add(pin.key)
        if package and package.owner and PackageKey("conda", package.owner) in wanted:
            redo.add(PackageKey("conda", package.owner))
        elif package:
            drop.add(
                PackageKey("conda", package.owner) if package.owner and difference.kind == "manager" else package.key
            )
    for conda, pip in overwritten(inventory):
        if pip.key in wanted or pip.editable:
            # pip overwrote a conda package, and pip's copy is the one to keep. Reinstalling the conda package would
            # break pip's copy.
            redo.discard(conda.key)
        elif conda.key in wanted:
            redo.add(conda.key)
            drop.add(pip.key)
    if plan.moves_site_packages:
        in_site = {p.key for p in inventory.conda if any("/site-packages/" in path for path in p.files)}
        redo |= {key for key in wanted if key.manager == "pip" or key in in_site}
        drop |= {package.key for package in inventory.pip if not package.editable}
    # Where pip left a second dist-info beside conda's, remove both and install conda's package again.
    drop |= {key for key in damaged if any(d.key == key and d.owner for d in inventory.distributions)}
    # A lock may leave out pip and setuptools. If they are damaged, the version that was installed is put back.
    for package in inventory.pip:
        if package.key in redo - drop and package.key not in wanted and not package.url:
            wanted[package.key] = Pin(manager="pip", name=package.name, spec=f"=={package.version}")
    redo &= wanted.keys()
    redo |= _sharing_files(own, redo | drop, inventory) & wanted.keys()
    return replace(
        plan,
        kept_editables=tuple(kept_editables),
        install=tuple(pin for key, pin in sorted(wanted.items()) if key in redo),
        remove=tuple(package for package in own if package.key in redo | drop),
    )


def changed_projects(lock: Lock, inventory: Inventory) -> list[PackageKey]:
    """Return the locked folders whose packaging files are newer than their install. uv rebuilds by the same rule."""
    folders = {local_path(pin.url): pin.key for pin in lock.of("pip") if pin.url}
    changed = []
    for package in inventory.pip:
        if package.url and (folder := local_path(package.url)) and folder in folders:
            times = [path.stat().st_mtime for name in _PACKAGING_FILES if (path := folder / name).is_file()]
            if max(times, default=0) > os.stat(package.record).st_mtime:
                changed.append(folders[folder])
    return changed


def _python_after(lock: Lock, basis: Inventory) -> PythonBuild:
    if pin := wanted_pins(lock, basis.python).get(PackageKey("conda", "python")):
        return PythonBuild(pin.version or "", is_free_threaded=re.search(r"_cp3\d+t", pin.build) is not None)
    if basis.find("conda", "python") and any(d.kind == "extra" and d.name == "python" for d in compare(lock, basis)):
        return PythonBuild("")
    return PythonBuild(basis.python, any(site.endswith("t/site-packages") for site in basis.site_folders))


def _sharing_files(packages: list[Package], leaving: set[PackageKey], inventory: Inventory) -> set[PackageKey]:
    """Return the leaving packages, with every package that shares a file with one of them, directly or not."""
    if not any(package.key in leaving for package in packages):
        return set()
    files = [
        (package.key, {p.path for p in recorded_files(package, inventory.prefix) if p.kind != "folder"})
        for package in packages
    ]
    affected = set(leaving)
    while True:
        going = set().union(*(paths for key, paths in files if key in affected))
        if not (more := {key for key, paths in files if key not in affected and not paths.isdisjoint(going)}):
            return affected
        affected |= more
