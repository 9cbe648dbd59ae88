"""Faults in the records of installed packages: unfinished, unreadable, overwritten or duplicated ones."""

import os
import re
from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.checks.packages.lock_comparison import overwritten
from envkit.checks.topics import UNFINISHED_SYNC, named, record_of
from envkit.environment.journal import unfinished_work
from envkit.environment.model import Package
from envkit.packages.names import PackageKey, likely_pypi_name, pypi_name, version_satisfies
from envkit.rules import Clues, Family, Finding, Fix, Rank, Rule, Severity
from envkit.rules.shared import PIP_OVERWROTE_CONDA
from envkit.wording import counted, first_few

DUPLICATE_METADATA = Rule(
    id="duplicate-metadata",
    family=Family.PACKAGES,
    rank=Rank.RECORDS,
    meaning="Records of two versions of one package lie side by side.",
    harm="Tools disagree on the version, and the files may come from both.",
    remedy="Run `envkit sync`, or delete both records and install the package again.",
)

INSTALL_UNFINISHED = Rule(
    id="install-unfinished",
    family=Family.PACKAGES,
    rank=Rank.RECORDS,
    meaning="pip or `envkit sync` was stopped partway.",
    harm="A package may lack files, and its record may not show that.",
    remedy="Run `envkit sync`. It first undoes a sync that was stopped, and then installs what is missing.",
)
RECORD_UNREADABLE = Rule(
    id="record-unreadable",
    family=Family.PACKAGES,
    rank=Rank.RECORDS,
    meaning="A package's record, in `conda-meta` or in its `.dist-info` folder, is empty or damaged.",
    harm="conda or pip may refuse to work on the whole environment, and the package's files cannot be checked.",
    remedy="Run `envkit sync`, or delete the record and reinstall the package.",
)


@static_rule(order=10)
def check_unfinished_sync(context: Context) -> Iterator[Finding]:
    packages = unfinished_work(context.facts.target)
    if packages is not None:
        yield INSTALL_UNFINISHED.finding(
            subject="envkit sync",
            message=f"A sync is running here, or was stopped while installing {counted(len(packages), 'package')}.",
            fix=context.fixes.sync() or Fix.say("run the same envkit sync command again"),
            clues=Clues(explains=UNFINISHED_SYNC | named(*(name for _, name in packages))),
        )


@static_rule(order=20)
def check_pip_leftovers(context: Context) -> Iterator[Finding]:
    """While pip replaces a package, it renames the old folders: `numpy` becomes `~umpy`. A killed pip leaves them."""
    inventory = context.facts.inventory
    by_ending: dict[str, list[str]] = {}
    for record in inventory.broken:
        if record.kind == "unfinished":
            by_ending.setdefault(pypi_name(record.name.lstrip("~-_")), []).append(record.record)
    installed = {package.key.name for package in inventory.distributions}
    known = installed | {key.name for key in context.fixes.locked if key.manager == "pip"}
    if by_ending:
        known |= {pypi_name(re.split(r"[^\w.-]", line)[0]) for p in inventory.distributions for line in p.depends}
    # A folder need not have its package's name, as PIL has not. With only one package to choose from, it is that one's.
    with_metadata = [ending for ending, paths in by_ending.items() if any(p.endswith(".dist-info") for p in paths)]
    if len(with_metadata) == 1:
        by_ending = {with_metadata[0]: [path for paths in by_ending.values() for path in paths]}
    for ending, paths in by_ending.items():
        name = next((name for name in sorted(known) if name[1:].lstrip("-") == ending), f"~{ending}")
        fix = context.fixes.delete(*paths)
        if name in known - installed and not context.fixes.sync():
            fix += context.fixes.pip("install", name)
        yield INSTALL_UNFINISHED.finding(
            severity="warning" if name in installed else "error",
            subject=name,
            message=f"pip was stopped while replacing this package, and left {first_few(paths)}.",
            fix=fix,
            file=paths[0],
            clues=Clues(explains=named(name) | record_of(name), follows=UNFINISHED_SYNC, strays=tuple(paths)),
        )


@static_rule(order=30)
def check_records_are_readable(context: Context) -> Iterator[Finding]:
    fixes = context.fixes
    inventory = context.facts.inventory
    broken = [(layer, record) for layer in inventory.layers for record in layer.broken]
    for layer, record in broken:
        if record.kind != "unreadable":
            continue
        key = PackageKey.of(record.manager, record.name)
        names = (key.name, likely_pypi_name(key.name) or key.name)
        # Python never reads a lower layer's record of a package that a higher layer also has.
        if layer is not inventory and inventory.find(*key):
            continue
        manager_command = fixes.conda if record.manager == "conda" else fixes.pip
        if fixes.may_change(record.record):
            fix = fixes.sync() or (fixes.delete(record.record) + manager_command("install", record.name))
        else:
            fix = fixes.ask_maintainer(str(layer.prefix), f"reinstall {record.name}")
        yield RECORD_UNREADABLE.finding(
            subject=record.name,
            message=f"{record.record} cannot be read: {record.cause}.",
            fix=fix,
            file=record.record,
            clues=Clues(
                explains=named(*names) | record_of(*names),
                follows=UNFINISHED_SYNC,
                damaged=(key,),
                strays=(record.record,),
            ),
        )


@static_rule(order=40)
def check_records_list_files(context: Context) -> Iterator[Finding]:
    target, fixes = context.facts.target, context.fixes
    # In the system's Python, apt and dnf leave out RECORD on purpose.
    if not target.is_conda and not target.is_venv:
        return
    for package in context.facts.inventory.pip:
        if package.record.endswith(".dist-info") and not package.lists_its_files and package.installer != "conda":
            by_hand = fixes.pip("install", "--ignore-installed", "--no-deps", f"{package.name}=={package.version}")
            yield INSTALL_UNFINISHED.finding(
                subject=package.name,
                message=f"{package.label} has no RECORD file, so its installation probably did not finish. "
                "Its files cannot be checked.",
                fix=fixes.sync() or by_hand,
                file=package.record,
                clues=Clues(explains=named(*package.topics), follows=UNFINISHED_SYNC, damaged=(package.key,)),
            )


@static_rule(order=50)
def check_pip_over_conda(context: Context) -> Iterator[Finding]:
    fixes = context.fixes
    for conda, pip in (pair for layer in context.facts.inventory.layers for pair in overwritten(layer)):
        conda_is_locked, pip_pin = conda.key in fixes.locked, fixes.locked.get(pip.key)
        pip_is_locked = pip_pin and version_satisfies("pip", pip.version, pip_pin.spec)
        severity: Severity = "error"
        if pip_is_locked or ((pip.editable or pip.inherited) and not conda_is_locked):
            # The lock asks for pip's version, it is an editable install, or a lower layer's maintainer chose it. So
            # conda's copy was replaced on purpose.
            severity = "note"
        elif not conda_is_locked and pip.key.name in ("pip", "setuptools", "wheel"):
            # People often upgrade pip, setuptools and wheel with pip. A running job does not depend on them.
            severity = "warning"
        fix = fixes.reinstall(conda)
        if not pip.inherited and (pip.editable or not conda_is_locked):
            fix = fixes.pip("uninstall", "--yes", pip.name) + fix
        in_lock = ", which the lock pins" if conda_is_locked else ""
        yield PIP_OVERWROTE_CONDA.finding(
            severity=severity,
            subject=conda.name,
            message=f"pip's {pip.label} replaced the files of conda's {conda.name} {conda.version}{in_lock}.",
            fix=fix,
            file=pip.record,
            clues=Clues(explains=named(*conda.topics, *pip.topics), follows=UNFINISHED_SYNC),
        )


@static_rule(order=60)
def check_duplicate_records(context: Context) -> Iterator[Finding]:
    inventory, fixes = context.facts.inventory, context.fixes
    already_reported = {overwrite.pip.key for overwrite in overwritten(inventory)}
    by_key_and_folder: dict[tuple[PackageKey, str], list[Package]] = {}
    for package in (*inventory.conda, *inventory.distributions):
        if not package.inherited and package.key not in already_reported:
            by_key_and_folder.setdefault((package.key, os.path.dirname(package.record)), []).append(package)
    for copies in by_key_and_folder.values():
        first, *others = copies
        if not others or all(package.owner or package.from_system for package in copies):
            continue
        if first.manager == "pip" and all(version_satisfies("pip", o.version, f"=={first.version}") for o in others):
            continue
        records = [package.record for package in copies]
        yield DUPLICATE_METADATA.finding(
            subject=first.name,
            message=f"There are records of {len(records)} versions, so it is not clear which one is installed: "
            f"{', '.join(map(os.path.basename, records))}.",
            fix=fixes.sync() or (fixes.delete(*records) + fixes.reinstall(copies[-1])),
            file=records[-1],
            clues=Clues(explains=named(*first.topics), follows=UNFINISHED_SYNC, damaged=(first.key,)),
        )
