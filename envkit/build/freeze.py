"""`envkit freeze`: writing lock files for an existing environment, without running a solver."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from envkit.build.fetch.index import released_hashes
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.packages.requirements import required_by
from envkit.checks.runner import run_static
from envkit.checks.snapshots.taking import entries_of
from envkit.environment.model import PACKAGING_TOOLS, Inventory, Package
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.locks import stacks
from envkit.locks.model import LOCK_PARTIAL, Coverage, Lock, Pin
from envkit.locks.pip_spec import is_project, local_path
from envkit.locks.writing import render_files, write_files
from envkit.rules import Check, Family, Finding, Report, Rule
from envkit.rules.fix import Fix
from envkit.rules.selection import Selection
from envkit.rules.shared import REQUIREMENT_UNMET
from envkit.wording import counted, first_few

_log = logging.getLogger(__name__)

NOT_REPRODUCIBLE = Rule(
    id="not-reproducible",
    family=Family.LOCKS,
    severity="warning",
    meaning="`freeze` found something that a lock cannot reproduce: a local build, an editable install or a changed "
    "file.",
    harm="An environment that is built from the lock will differ from this one.",
    remedy="Publish the build or commit the change, and then install the package from that index or repository.",
)


def freeze(target: Target, output: Path, *, overwrite: bool, offline: bool) -> Report:
    """Write the target's lock files to the folder `output`, and report what they cannot reproduce."""
    for name in stacks.GENERATED:
        if os.path.lexists(output / name) and not overwrite:
            raise InputError(
                output / name, "already exists. Give --output FOLDER to write elsewhere, or --force to replace it"
            )
    facts = Facts(target, deep=True)
    inventory = facts.inventory
    packages = _packages_to_lock(inventory)
    if not packages:
        raise InputError(target.prefix, "has no packages to freeze")
    findings = [*_origin_findings(packages), *_layer_findings(inventory, packages), *_damage_findings(facts)]
    pins, hash_findings = _with_hashes(pins_to_lock(inventory), offline)
    if not any(pin.manager == "conda" for pin in pins):
        pins += [Pin(manager="conda", name="python", spec=f"=={inventory.python}"), Pin(manager="conda", name="pip")]
    lock = Lock(pins=tuple(pins), conda=Coverage.LOCKED, pip=Coverage.LOCKED)
    files = render_files(lock, output.absolute(), name=target.prefix.name, header=stacks.FROZEN_HEADER)
    write_files(output, files)
    if stacks.CONDA_LOCK not in files:
        # A conda-lock.yml from an earlier run would contradict the new files.
        (output / stacks.CONDA_LOCK).unlink(missing_ok=True)
    detail = f"{counted(len(packages), 'package')} in {', '.join(files)}, in {output.absolute()}"
    return Report(
        command="freeze",
        target=str(target.prefix),
        checks=(Check(name="freeze", status="passed", detail=detail),),
        findings=(*findings, *hash_findings),
    ).finished()


def pins_to_lock(inventory: Inventory) -> list[Pin]:
    """Return an exact pin for each package that a copy of the environment needs."""
    packages = _packages_to_lock(inventory)
    depends = {package.key: package.depends for package in packages if package.manager == "conda"}
    pins = {entry.key: replace(entry.as_pin(), depends=depends.get(entry.key)) for entry in entries_of(packages)}
    return [replace(pin, url="") if _source_was_deleted(pin) else pin for pin in pins.values()]


def _packages_to_lock(inventory: Inventory) -> list[Package]:
    """Return the packages of all layers, so that the lock builds one environment that needs no lower layer.

    Most packages of the system's Python serve its own tools and are on no index. Only the required ones are locked.
    """
    conda_tools = PACKAGING_TOOLS & {p.name for p in inventory.inherited_packages if p.manager == "conda"}
    usable = [p for p in inventory.all_packages if p.manager == "conda" or p.key.name not in conda_tools]
    optional = {package.key.name for package in usable if package.inherited and package.from_system}
    wanters = {package.key.name for package in inventory.visible_distributions} - optional
    needed = required_by(wanters, inventory) if optional else set()
    return [package for package in usable if package.key.name not in optional - needed]


def _layer_findings(inventory: Inventory, locked: Sequence[Package]) -> Iterator[Finding]:
    """Say which packages of each lower layer are in the lock, and which are not."""
    for layer in (str(layer.prefix) for layer in inventory.lower):
        if included := [package.name for package in locked if package.layer == layer]:
            yield NOT_REPRODUCIBLE.finding(
                severity="note",
                subject=layer,
                message=f"The lock includes {counted(len(included), 'package')} of the lower layer {layer}: "
                f"{first_few(included)}. It builds one environment, which does not use that layer.",
            )
    if left_out := [p.name for p in inventory.inherited_packages if p.from_system and p not in locked]:
        yield NOT_REPRODUCIBLE.finding(
            subject="system-site-packages",
            message="The lock leaves out the packages of the system's Python that no other package requires: "
            f"{first_few(left_out)}.",
            fix=Fix.say("if your code imports one of them, install it into the venv itself"),
        )


def _source_was_deleted(pin: Pin) -> bool:
    """Tell whether a PyPI package was installed from a local file that no longer exists."""
    path = local_path(pin.url)
    return pin.manager == "pip" and not pin.editable and path is not None and not os.path.exists(path)


def _origin_findings(packages: Sequence[Package]) -> Iterator[Finding]:
    """Yield a warning for each package that another machine could not get from the same place."""
    for package in packages:
        path = local_path(package.url)
        if package.editable:
            yield NOT_REPRODUCIBLE.finding(
                subject=package.name,
                message=f"{package.name} is an editable install of {path}. The lock has the path of that folder, "
                "but not its content.",
                fix=Fix.say("commit the changes in that folder, and copy the folder together with the lock"),
            )
        elif path:
            if os.path.exists(path):
                in_the_lock = "The lock names that path."
            else:
                in_the_lock = "That path no longer exists, so the lock has only the version."
            yield NOT_REPRODUCIBLE.finding(
                subject=package.name,
                message=f"{package.label} is a local build, installed from {path}. {in_the_lock}",
                fix=Fix.say("put the file where every machine can get it, and install it from there"),
            )
        elif package.manager == "conda" and not package.url:
            yield NOT_REPRODUCIBLE.finding(
                subject=package.name,
                message=f"conda's record of {package.label} has no download URL, so no conda-lock.yml is written.",
                fix=Fix.say(f"install {package.name} again from a channel"),
            )


def _damage_findings(facts: Facts) -> Iterator[Finding]:
    """Yield a warning for each damaged or changed package, because a rebuild would not have the same files."""
    report = run_static(facts, None, Fixes(target=facts.target), Selection(only=("packages", "files")))
    for finding in report.findings:
        # An unmet requirement gets no warning here, because a rebuild from the lock has the same unmet requirement.
        if finding.severity != "note" and not REQUIREMENT_UNMET.raised(finding):
            yield NOT_REPRODUCIBLE.finding(
                subject=finding.subject,
                message=f"{finding.message} An environment that is built from the lock will have the original files.",
                fix=finding.fix_steps,
            )


def _with_hashes(pins: list[Pin], offline: bool) -> tuple[list[Pin], list[Finding]]:
    """Return the pins with the hashes that the package index lists, and findings for those that get no hash."""
    from_index = [pin for pin in pins if pin.manager == "pip" and not pin.url]
    hashes = {}
    if from_index:
        if offline:
            return _without_hashes(pins, "--offline was given")
        _log.info("asking the package index for the hashes of %d packages", len(from_index))
        try:
            hashes = dict(zip((pin.key for pin in from_index), released_hashes(from_index), strict=True))
        except EnvkitError as error:
            return _without_hashes(pins, str(error))
    hashed = [replace(pin, hashes=hashes.get(pin.key, pin.hashes)) for pin in pins]
    findings = [_not_on_any_index(pin) for pin in hashed if pin.key in hashes and not pin.hashes]
    # pip refuses a requirements file in which only some lines have hashes. So the pins without a hash go to the
    # second requirements file, which is installed last.
    unhashed = [pin for pin in hashed if pin.manager == "pip" and not pin.hashes and not is_project(pin)]
    return [replace(pin, built_last=True) if pin in unhashed else pin for pin in hashed], findings


def _without_hashes(pins: list[Pin], reason: str) -> tuple[list[Pin], list[Finding]]:
    """Return the pins with no hash for any PyPI package, and a note that gives the reason."""
    message = f"The PyPI packages have versions but no hashes, because {reason}."
    note = LOCK_PARTIAL.finding(severity="note", subject=stacks.REQUIREMENTS, message=message)
    return [replace(pin, hashes=()) if pin.manager == "pip" else pin for pin in pins], [note]


def _not_on_any_index(pin: Pin) -> Finding:
    fix = None
    # Versions such as 2.6.0+cu124 are published on a separate index for each variant.
    if variant := re.search(r"\+(cu\d+|cpu|rocm[\d.]+)$", pin.version or ""):
        fix = Fix.say(f"add the index that has the {variant[1]} builds of {pin.name} to {stacks.SOURCE_REQUIREMENTS}")
    message = f"None of pip's configured indexes has {pin.name} {pin.version}. It may be a local build."
    return NOT_REPRODUCIBLE.finding(subject=pin.name, message=message, fix=fix)
