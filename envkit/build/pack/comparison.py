"""Comparing an environment's files with those of a pack. That shows what equal names and versions can hide."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from envkit.build.install.clearance import is_bytecode
from envkit.build.pack.index import Member, members_of, read_index
from envkit.checks.files.damage import FILE_ALTERED
from envkit.checks.topics import named
from envkit.environment.disk import sha256_of
from envkit.environment.model import Inventory
from envkit.locks.pack_file import Pack
from envkit.parallel import CORES, thread_map
from envkit.rules import Check, Clues, Fix, Report
from envkit.rules.model import status_of
from envkit.wording import counted, first_few

_FILES_IN_A_BATCH = 400
# These say how and when a package was installed, and differ between two installs of the same files.
_OF_THE_INSTALLER = ("conda-meta/history", "/INSTALLER", "/REQUESTED", "/direct_url.json", "/uv_cache.json")


def differing_members(members: Sequence[Member], prefix: Path, *, deep: bool) -> list[Member]:
    """Return the members that are absent or different. Without `deep`, a file with the same size and time is equal."""

    def differs(member: Member) -> bool:
        path = f"{prefix}/{member.path}"
        try:
            if member.kind == "folder":
                return not os.path.isdir(path)
            if member.kind == "link":
                wanted = os.path.join(os.path.dirname(path), member.link_target)
                return os.readlink(path) != member.link_target and os.path.realpath(path) != os.path.realpath(wanted)
            status = os.stat(path)
            if member.has_prefix or member.is_record:
                # The content depends on the prefix, so only the package's own record can vouch for it.
                return not stat.S_ISREG(status.st_mode)
            if status.st_size != member.size or not stat.S_ISREG(status.st_mode):
                return True
            return (deep or int(status.st_mtime) != member.mtime) and sha256_of(path) != member.sha256
        except OSError:
            return True

    compared = [
        member
        for member in members
        if not is_bytecode(member.path) and not member.path.endswith((*_OF_THE_INSTALLER, "__pycache__"))
    ]
    batches = [compared[start : start + _FILES_IN_A_BATCH] for start in range(0, len(compared), _FILES_IN_A_BATCH)]
    found = thread_map(lambda batch: list(filter(differs, batch)), batches, at_once=CORES if deep else 1)
    return [member for batch in found for member in batch]


def other_releases(pack: Pack, inventory: Inventory) -> set[int]:
    """Return the packages that the environment lacks or has in another release, by their place in the pack."""
    present = {(package.key, package.version, package.build) for package in inventory.packages}
    packed = ((entry.key, entry.version, entry.build) for entry in pack.summary.packages)
    return {number for number, release in enumerate(packed) if release not in present}


def compare_files(pack: Pack, inventory: Inventory, *, deep: bool) -> Report:
    """Return the check `pack`. It leaves out the packages that the comparison with the pack's lock already reports."""
    others = other_releases(pack, inventory)
    members = [member for member in members_of(read_index(pack)) if others.isdisjoint(member.owners)]
    by_owner: dict[str, list[str]] = {}
    for member in differing_members(members, inventory.prefix, deep=deep):
        if member.kind != "folder" and not member.path.startswith("etc/envkit/"):
            owner = pack.summary.packages[member.owners[-1]].key.name if member.owners else ""
            by_owner.setdefault(owner, []).append(member.path)
    fix = Fix.run("envkit", "sync", pack.path, *(["--deep"] if deep else []), "--prefix", inventory.prefix)
    findings = tuple(
        FILE_ALTERED.finding(
            severity="error" if owner else "warning",
            subject=owner or "files of no package",
            message=f"The pack has {counted(len(paths), 'file')} of {owner or 'no package'} that "
            f"{'is' if len(paths) == 1 else 'are'} missing or different here: {first_few(paths)}.",
            fix=fix,
            clues=Clues(follows=named(owner)),
        )
        for owner, paths in by_owner.items()
    )
    detail = f"{counted(len(members), 'file')}, by {'hash' if deep else 'size and time, or else by hash'}"
    check = Check(name="pack", status=status_of(findings), detail=detail)
    return Report(command="diff", checks=(check,), findings=findings)
