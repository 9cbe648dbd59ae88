"""Making an environment equal to a pack, in the same kind of transaction as for a lock."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from envkit.build.fetch.payload import PackageFile
from envkit.build.install import own_files
from envkit.build.install.clearance import clear_way
from envkit.build.install.layout import files_in_folder
from envkit.build.install.placing import Placer
from envkit.build.install.plan import describe_changes
from envkit.build.install.refusals import refuse_own_environment, refuse_unusable_prefix
from envkit.build.install.rollback import commit_with_rollback
from envkit.build.install.transaction import Transaction, transaction
from envkit.build.pack.comparison import differing_members, other_releases
from envkit.build.pack.contents import source_of_bytecode
from envkit.build.pack.index import Frame, Member, members_of, read_index
from envkit.build.pack.packing import damage_among
from envkit.build.pack.unpacking import refuse_lack_of_room, refuse_unfit_host, unpack
from envkit.build.sync import CheckFailedError, Result, why_python_does_not_start
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.runner import gather
from envkit.environment.disk import sha256_of
from envkit.environment.inventory import read_inventory
from envkit.environment.journal import TRANSACTION, unfinished_work
from envkit.environment.model import Inventory, Package
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.files import list_folder
from envkit.locks.model import Entry
from envkit.locks.pack_file import Pack
from envkit.rules import Finding, Rank
from envkit.rules.selection import Selection
from envkit.wording import counted


@dataclass(frozen=True, kw_only=True)
class PackPlan:
    pack: Pack
    frames: Sequence[Frame]
    target: Target
    basis: Inventory
    install: Sequence[Entry]
    remove: Sequence[Package]
    # The members to write, with the folders that they need.
    incoming: Sequence[Member]
    # The user's files that are in the way, each with the reason.
    set_aside: dict[str, str]

    def __bool__(self) -> bool:
        return bool(self.incoming or self.remove)

    def describe(self) -> list[str]:
        lines = describe_changes([entry.as_pin() for entry in self.install], self.remove, self.basis)
        if loose := sum(not member.owners and member.kind != "folder" for member in self.incoming):
            lines.append(f"write     {counted(loose, 'file')} of no package")
        return lines + [f"set aside {self.target.prefix}/{path}: {why}" for path, why in sorted(self.set_aside.items())]


def plan_install(pack: Pack, target: Target, *, deep: bool) -> PackPlan:
    refuse_unfit_host(pack, target.prefix)
    refuse_unusable_prefix(target, pack.as_lock())
    if target.is_conda and pack.summary.base_python:
        raise InputError(target.prefix, "is a conda environment, and the pack holds a venv. Give a new --prefix")
    frames, packed = read_index(pack), pack.summary.packages
    members, inventory = members_of(frames), read_inventory(target)
    install, remove, set_aside = list(packed), [], {}
    if not _is_new(target):
        differing = differing_members(members, target.prefix, deep=deep)
        damaged = {*(unfinished_work(target) or ()), *(k for f in _damage(target, deep) for k in f.clues.damaged)}
        numbers = other_releases(pack, inventory).union(*(member.owners for member in differing))
        numbers |= {number for number, entry in enumerate(packed) if entry.key in damaged}
        install = [packed[number] for number in sorted(numbers)]
        arriving, known = {entry.key for entry in install}, {entry.key for entry in packed}
        # As with a lock, the user's own editable installs stay.
        remove = [p for p in inventory.packages if p.key in arriving or (p.key not in known and not p.editable)]
        members = _incoming(members, differing, numbers, inventory, remove)
        files = [PackageFile(m.path, sha256=m.sha256, link_target=m.link_target) for m in members if m.kind != "folder"]
        replaceable = _replaceable(target, members)
        set_aside = clear_way(inventory, leaving=remove, incoming=files, replaceable=replaceable).reasons
    if remove:
        refuse_own_environment(target)
    refuse_lack_of_room(members, target.prefix, "Free some space, or choose another --prefix")
    return PackPlan(
        pack=pack,
        frames=frames,
        target=target,
        basis=inventory,
        install=install,
        remove=remove,
        incoming=members,
        set_aside=set_aside,
    )


def _is_new(target: Target) -> bool:
    """Tell whether the prefix holds no file but those of sync's own transaction."""
    listed = (list_folder(target.prefix), list_folder(target.prefix / "etc"), list_folder(target.state_folder))
    allowed = ({"etc"}, {"envkit"}, {"sync.lock", TRANSACTION})
    return all(set(names) <= own for names, own in zip(listed, allowed, strict=True))


def _damage(target: Target, deep: bool) -> list[Finding]:
    """Return the damage that the packages' own records show."""
    facts = Facts(target, deep=deep)
    findings = gather(facts, None, Fixes(target=target), Selection(only=("packages", "files")))[1]
    return damage_among(findings, facts.inventory)


def _incoming(
    members: Sequence[Member], differing: Sequence[Member], owners: set[int], basis: Inventory, remove: list[Package]
) -> list[Member]:
    """Return what differs, all that belongs to the packages that change, and what the old packages take with them."""
    cleared = clear_way(basis, leaving=remove)
    wanted = {member.path for member in differing} | cleared.retired | cleared.set_aside
    if any(path.startswith("bin/python") for path in wanted):
        wanted.add("pyvenv.cfg")
    paths = {
        member.path
        for member in members
        if member.path in wanted or source_of_bytecode(member.path) in wanted or not owners.isdisjoint(member.owners)
    }
    folders = {str(above) for folder in set(map(os.path.dirname, paths)) for above in (folder, *Path(folder).parents)}
    return [member for member in members if member.path in paths or member.path in folders]


def _replaceable(target: Target, incoming: Sequence[Member]) -> list[str]:
    paths = {member.path for member in incoming}
    return [path for path in own_files.untouched(target.prefix) if path in paths]


def install_pack(plan: PackPlan, progress: Callable[[str], None], *, keep_failed: bool) -> Result:
    """Carry the plan out and check the result. After any failure, the environment is as it was."""
    target = plan.target
    keys = [*(entry.key for entry in plan.install), *(package.key for package in plan.remove)]
    with transaction(target, keys, progress) as current:
        if read_inventory(target) != plan.basis:
            raise EnvkitError(f"{target.prefix} changed since the plan was made. Run sync again")
        existed, is_new, staging = target.exists, _is_new(target), current.new_staging_folder()
        progress(f"unpacking {counted(len(plan.incoming), 'file')}")
        unpack(plan.pack, plan.frames, staging, target.prefix, {member.path for member in plan.incoming})
        set_aside, problems = {}, []
        if is_new:
            # Every byte has just been checked against the pack's hashes, so the files need no second check.
            files = [member.path for member in plan.incoming if member.kind != "folder"]
            current.move_in(staging, files, [member.path for member in plan.incoming if member.kind == "folder"])
        else:
            set_aside = _replace(plan, staging, current, progress)
            # The checks would report this very transaction as unfinished, with no package to blame.
            problems = [finding.message for finding in _damage(target, deep=False) if finding.rank is Rank.FILES]
        problems += why_python_does_not_start(target)
        if problems and not keep_failed:
            raise CheckFailedError(problems)
        if existed:
            commit_with_rollback(target, current, plan.basis, keys)
        else:
            current.commit(None)
    return Result(set_aside_folder=current.set_aside_folder, set_aside=set_aside, problems=problems)


def _replace(plan: PackPlan, staging: Path, current: Transaction, progress: Callable[[str], None]) -> dict[str, str]:
    """Put the staged files in place of the old ones, and return those of the user's that were set aside."""
    files, placer = files_in_folder(staging), Placer(plan.target, current, progress)
    hashes = {member.path: "" if member.has_prefix else member.sha256 for member in plan.incoming}
    for file in (file for file in files if file.source):
        # With its hash, a file that is already there in the same form is not taken for one of the user's.
        file.sha256 = hashes[file.path] or sha256_of(file.source)
    packed, untouched = {member.path for member in members_of(plan.frames)}, own_files.untouched(plan.target.prefix)
    obsolete = [path for path in own_files.RECORDED_LOCK if path in untouched and path not in packed]
    replaceable = _replaceable(plan.target, plan.incoming)
    placer.place(files=files, leaving=plan.remove, replaceable=replaceable, obsolete=obsolete)
    return placer.set_aside
