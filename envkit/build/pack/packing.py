"""`envkit pack`: checking an environment, and writing it as one file."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from envkit.build.install import own_files
from envkit.build.install.plan import make_plan
from envkit.build.pack.contents import Contents, read_contents
from envkit.build.pack.index import Frame, Member, encode_index, members_of
from envkit.build.pack.writing import write_frames
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.packages.lock_comparison import overwritten
from envkit.checks.runner import gather
from envkit.checks.snapshots.taking import entries_of
from envkit.environment.builds import search_binary
from envkit.environment.elf import machine_of
from envkit.environment.layers import path_files, venv_settings
from envkit.environment.model import Inventory, Package
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.files import is_inside, read_small, refuse_device, replacing
from envkit.locks import stacks
from envkit.locks.discovery import strongest_set
from envkit.locks.model import Snapshot, merge
from envkit.locks.pack_file import Extent, Summary, ending, is_pack, opening
from envkit.locks.pip_spec import local_path
from envkit.locks.reading import read_lock
from envkit.locks.writing import render_files
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion
from envkit.rules import Check, Family, Finding, Fix, Rank, Report, Rule
from envkit.rules.folding import causes_first
from envkit.rules.selection import Selection
from envkit.rules.shared import PIP_OVERWROTE_CONDA
from envkit.wording import counted, first_few, in_units

NOT_IN_PACK = Rule(
    id="not-in-pack",
    family=Family.LOCKS,
    severity="warning",
    meaning=(
        "The environment uses something outside its prefix: the source of an editable install, the target of a link, "
        "or the Python that a venv was made from."
    ),
    harm="The pack works only where that is at the same path, and it is still read from there.",
    remedy="Install it into the environment, or keep it at that path on every machine.",
)

# The kernel's limit for a whole path, less room for the longest path inside an environment.
_LONGEST_PREFIX = 3000
_MANYLINUX_GLIBC = {"1": "2.5", "2010": "2.12", "2014": "2.17"}
_PLATFORM_OF_MACHINE = {"x64": "linux-64", "AArch64": "linux-aarch64"}


class _Damaged(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


def damage_among(findings: Iterable[Finding], inventory: Inventory) -> list[Finding]:
    """Tell damaged records or files from other faults, such as a requirement that is not met.

    Where pip has replaced a package of conda's, only pip's files must be whole. So the findings must not be folded.
    """
    replaced = {overwrite.conda.key for overwrite in overwritten(inventory)}
    return [
        finding
        for finding in findings
        if finding.severity == "error"
        and finding.rank in (Rank.RECORDS, Rank.FILES)
        and not PIP_OVERWROTE_CONDA.raised(finding)
        and not (finding.clues.damaged and replaced.issuperset(finding.clues.damaged))
    ]


def make_pack(target: Target, output: Path, progress: Callable[[str], None]) -> Report:
    """Write the pack, unless the environment is damaged. The report says why, or what the pack lacks."""
    _refuse_places(target, output)
    facts = Facts(target)
    try:
        checked = _check(facts)
        contents = read_contents(facts)
        _add_lock(facts, contents)
        progress(f"packing {counted(len(contents.members), 'file')}")
        with replacing(output) as stream:
            stream.write(opening())
            frames = write_frames(contents, stream)
            # Every file has now been hashed. Only if one differs from its record is it worth reading them all again.
            if not all(_has_its_recorded_hash(member, contents) for member in members_of(frames)):
                checked = _check(Facts(target, deep=True))
            summary = _finish(facts, contents, frames, stream)
    except _Damaged as damaged:
        refusal = Check(name="pack", status="skipped", reason="the environment is damaged, so no pack was written")
        return replace(damaged.report, checks=(*damaged.report.checks, refusal))
    sizes = f"{in_units(summary.unpacked_size)} in {in_units(output.stat().st_size)}"
    checks = (
        Check(name="files", status="passed", detail="no file differs from its package's record in a way that harms"),
        Check(name="pack", status="passed", detail=f"{output}: {counted(summary.file_count, 'file')}, {sizes}"),
    )
    # A fault that is not damage travels with the pack, and does not keep it from being written.
    faults = (replace(found, severity="warning") if found.severity == "error" else found for found in checked.findings)
    return replace(checked, checks=checks, findings=(*faults, *_left_behind(facts, contents, summary)))


def _refuse_places(target: Target, output: Path) -> None:
    refuse_device(output)
    if not target.is_conda and not target.is_venv:
        raise InputError(target.prefix, "is neither a conda environment nor a venv, so it cannot be packed")
    if is_inside(os.path.realpath(output), os.path.realpath(target.prefix)):
        raise InputError(output, "is inside the environment, which pack never changes. Write it somewhere else")
    if os.path.lexists(output) and not is_pack(output) and (os.path.isdir(output) or os.lstat(output).st_size):
        raise InputError(output, "exists and is not a pack, so it is left alone. Choose another name")


def _check(facts: Facts) -> Report:
    fixes = Fixes.for_recorded_lock(facts.target)
    checks, findings = gather(facts, None, fixes, Selection(only=("packages", "files")))
    damage = damage_among(findings, facts.inventory)
    shown = tuple(causes_first(damage or findings))
    report = Report(command="pack", target=str(facts.target.prefix), checks=tuple(checks), findings=shown)
    if damage:
        raise _Damaged(report)
    return report


def _has_its_recorded_hash(member: Member, contents: Contents) -> bool:
    recorded = [file.sha256 for file in contents.recorded.get(member.path, ()) if file.kind == "file"]
    return not any(recorded) or member.sha256 in recorded or member.kind != "file"


def _add_lock(facts: Facts, contents: Contents) -> None:
    """Put a lock into the pack, unless `sync` has recorded one that the environment still equals."""
    inventory = facts.inventory
    try:
        recorded = merge([read_lock(path) for path in strongest_set(facts.target.state_folder)])
        if recorded.pins and not make_plan(recorded, inventory, (), ()):
            return
    except EnvkitError:
        pass  # A lock that cannot be read is replaced, like one that is out of date.
    lock = Snapshot(platform="", python=inventory.python, packages=tuple(entries_of(inventory.packages))).as_lock()
    depends = {package.key: package.depends for package in inventory.conda}
    lock = replace(lock, pins=tuple(replace(pin, depends=depends.get(pin.key)) for pin in lock.pins))
    files = render_files(lock, None, name=inventory.prefix.name, header=stacks.RECORDED_HEADER)
    contents.generated.update({f"etc/envkit/{name}": text.encode(errors="replace") for name, text in files.items()})
    contents.members[:] = [member for member in contents.members if member.path not in own_files.RECORDED_LOCK]
    present = {member.path for member in contents.members}
    contents.members.extend(Member(folder, "folder") for folder in ("etc", "etc/envkit") if folder not in present)
    contents.members.extend(Member(path, mode=0o644, size=len(data)) for path, data in contents.generated.items())


def _finish(facts: Facts, contents: Contents, frames: Sequence[Frame], stream: BinaryIO) -> Summary:
    """Write the index and the summary."""
    inventory, members, index = facts.inventory, members_of(frames), encode_index(frames)
    rooms = (contents.relocator.longest_prefix(string) for member in members for string in member.strings)
    needed = [version for package in inventory.packages for version in _glibc_needs(package, facts)]
    summary = Summary(
        platform=_PLATFORM_OF_MACHINE.get(machine_of(facts.target.python) or "", str(Platform.host())),
        glibc=max(needed, key=NumericVersion.parse, default=""),
        python=inventory.python,
        base_python=_base_python(facts, contents),
        prefixes=tuple(map(os.fsdecode, contents.relocator.old_prefixes)),
        longest_prefix=min([_LONGEST_PREFIX, *(room for room in rooms if room is not None)]),
        file_count=len(members),
        unpacked_size=sum(member.size for member in members),
        packages=tuple(entry for package in inventory.packages for entry in entries_of([package])),
        index=Extent(stream.tell(), len(index), hashlib.sha256(index).hexdigest()),
    )
    stream.write(index + ending(summary))
    return summary


def _glibc_needs(package: Package, facts: Facts) -> list[str]:
    """Return the glibc versions that a package declares. One that was compiled here declares none, so it is read."""
    if package.manager == "conda":
        return re.findall(r"__glibc *>= *([\d.]*\d)", " ".join(package.depends))
    tags = read_small(f"{package.record}/WHEEL")
    versions = re.findall(r"-manylinux(?:_(\d+)_(\d+)|(1|2010|2014))_", tags)
    if declared := [_MANYLINUX_GLIBC.get(old, f"{major}.{minor}") for major, minor, old in versions]:
        return [min(declared, key=NumericVersion.parse)]
    files = next((files for owner, files in facts.recorded_files if owner.record == package.record), [])
    libraries = [file.path for file in files if file.path.endswith(".so")] if "-linux_" in tags else []
    return [version for path in libraries for version in search_binary(path, rb"\0GLIBC_(\d+\.\d+)")]


def _base_python(facts: Facts, contents: Contents) -> str:
    if not facts.target.is_venv:
        return ""
    linked = (target for path, target in contents.outside_links.items() if path.startswith("bin/python"))
    return next(linked, venv_settings(facts.target.prefix).get("home", ""))


def _left_behind(facts: Facts, contents: Contents, summary: Summary) -> Iterator[Finding]:
    """Name what the environment needs, and a pack cannot hold."""
    inventory, real = facts.inventory, os.path.realpath(facts.target.prefix)
    if summary.base_python:
        shared = f", and {counted(len(inventory.inherited_packages), 'package')} from there" if inventory.lower else ""
        yield NOT_IN_PACK.finding(
            subject="python",
            message=f"This venv uses {summary.base_python} and its standard library{shared}. They are not in the pack.",
            fix=Fix.say("keep that Python at the same path on every machine, or pack a conda environment"),
        )
    sources = {package: str(local_path(package.url) or package.url) for package in inventory.pip if package.editable}
    for package, source in sources.items():
        if not is_inside(os.path.realpath(source), real):
            yield NOT_IN_PACK.finding(
                subject=package.name,
                message=f"{package.name} is an editable install of {source}, which is not in the pack.",
                fix=Fix.say("keep that folder at the same path, or install the project without -e"),
            )
    known = [real, *map(os.path.realpath, sources.values())]
    for file in (file for site in inventory.site_folders for file in path_files(site)):
        added = [line for line in read_small(file).splitlines() if line.startswith("/")]
        if outside := [path for path in added if not any(is_inside(os.path.realpath(path), top) for top in known)]:
            message = f"{file} puts {first_few(outside)} on the import path, which is not in the pack."
            fix = Fix.say("keep that folder at the same path, or install what it holds")
            yield NOT_IN_PACK.finding(subject=os.path.basename(file), message=message, fix=fix)
    links = [f"{path} -> {target}" for path, target in contents.outside_links.items() if target != summary.base_python]
    if links:
        yield NOT_IN_PACK.finding(
            subject="links",
            message=f"The pack has only the links, and not what they lead to: {first_few(links)}.",
            fix=Fix.say("replace each link with a copy, or keep its target at the same path"),
        )
