"""What of an environment goes into a pack, and which of its files hold the prefix."""

import mmap
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from envkit.build.install.clearance import is_bytecode
from envkit.build.pack.index import EmbeddedString, Member
from envkit.build.pack.relocation import Relocator
from envkit.checks.facts import Facts
from envkit.environment.elf import run_paths
from envkit.environment.manifest import RecordedFile
from envkit.errors import InputError
from envkit.files import is_inside
from envkit.parallel import thread_map

# sync's own state, which holds only for this prefix, and what a base environment keeps for its other environments.
_LEFT_OUT = re.compile(r"etc/envkit/(transaction|rollback|set-aside-[^/]*|sync\.lock)|pkgs|envs|conda-bld")
# The length of the placeholder with which conda-build leaves room in a binary. Not every installer records it.
_USUAL_PLACEHOLDER = 255
_PADDED_STRING = re.compile(rb"([^\0]*)(\0{0,65536})")


@dataclass(frozen=True, kw_only=True)
class Contents:
    prefix: str
    # Each folder comes before what it holds.
    members: list[Member]
    # What the packages' records say about each member.
    recorded: dict[str, list[RecordedFile]]
    # Each link that leads out of the environment, with its target.
    outside_links: dict[str, str]
    relocator: Relocator
    # The content of the members that are not on disk.
    generated: dict[str, bytes] = field(default_factory=dict)

    def source_of(self, member: Member) -> str:
        return f"{self.prefix}/{member.path}"

    def mark_prefix(self, member: Member, data: bytes | mmap.mmap) -> None:
        """Note in the member where its content holds the prefix."""
        if not self._may_hold_prefix(member) or (isinstance(data, bytes) and not self.relocator.occurs_in(data)):
            return
        from_conda = [file for file in self.recorded.get(member.path, ()) if not file.from_wheel]
        if isinstance(data, bytes) and b"\0" not in data:
            member.is_text_with_prefix = True
        elif padded := next((file for file in from_conda if file.relocated or not file.digest), None):
            member.strings = tuple(self._padded_strings(data, len(padded.placeholder or "") or _USUAL_PLACEHOLDER))
        elif data[:4] == b"\x7fELF":
            member.strings = tuple(self._run_paths(member))

    def _may_hold_prefix(self, member: Member) -> bool:
        """Python corrects the paths in bytecode as it loads it. conda's records say which of its files hold one."""
        if is_bytecode(member.path) or (member.path.startswith("conda-meta/") and member.path.endswith(".json")):
            return False
        records = self.recorded.get(member.path)
        return not records or any(file.relocated or file.from_wheel or not file.digest for file in records)

    def _padded_strings(self, data: bytes | mmap.mmap, placeholder_length: int) -> Iterator[EmbeddedString]:
        """Yield the strings in which conda has replaced a long placeholder, and filled up the rest with nulls."""
        position = 0
        while starts := [start for old in self.relocator.old_prefixes if (start := data.find(old, position)) >= 0]:
            found = _PADDED_STRING.match(data, min(starts))
            assert found
            text, nulls, position = found[1], len(found[2]), found.end()
            growth = sum(placeholder_length - len(old) for old in self.relocator.pattern.findall(text))
            yield EmbeddedString(found.start(), len(text) + max(min(growth, nulls - 1), 0), os.fsdecode(text))

    def _run_paths(self, member: Member) -> Iterator[EmbeddedString]:
        """Yield the run paths of a binary that was compiled in the environment. They have no room to grow."""
        origin = b"$ORIGIN" + b"/.." * member.path.count("/")
        for offset, text in run_paths(self.source_of(member)):
            if self.relocator.occurs_in(text):
                # Compilers' flags often name one folder twice.
                once = b":".join(dict.fromkeys(text.split(b":")))
                relative = self.relocator.replaced(once, origin)
                yield EmbeddedString(offset, len(text), os.fsdecode(relative if len(relative) <= len(text) else once))


def read_contents(facts: Facts) -> Contents:
    inventory, prefix = facts.inventory, str(facts.target.prefix)
    real = os.path.realpath(prefix)
    spellings = {prefix, real, *(old for old in facts.disk.interpreters.values() if os.path.realpath(old) == real)}
    numbers = {package.record: number for number, package in enumerate(inventory.packages)}
    recorded: dict[str, list[RecordedFile]] = {}
    owners: dict[str, tuple[int, ...]] = {}
    for package, files in facts.recorded_files:
        for file in files if package.record in numbers else ():
            path = file.path.removeprefix(f"{prefix}/")
            recorded.setdefault(path, []).append(file)
            owners[path] = (*owners.get(path, ()), numbers[package.record])
    records = {
        (p.record if p.manager == "conda" else f"{p.record}/RECORD").removeprefix(f"{prefix}/"): (numbers[p.record],)
        for p in inventory.packages
    }
    contents = Contents(
        prefix=prefix, members=[], recorded=recorded, outside_links={}, relocator=Relocator(sorted(spellings))
    )
    for member in _walk(prefix):
        member.owners = records.get(member.path) or owners.get(source_of_bytecode(member.path) or member.path, ())
        if member.kind == "link":
            _examine_link(member, contents)
        member.is_record = member.path in records and member.kind == "file"
        contents.members.append(member)
    return contents


def source_of_bytecode(path: str) -> str | None:
    if not is_bytecode(path):
        return None
    folder, _, name = f"/{path}".rpartition("/__pycache__/")
    return f"{folder}/{name.partition('.')[0]}.py"[1:]


def _walk(prefix: str) -> list[Member]:
    def members_in(folder: str) -> list[Member]:
        try:
            entries = os.scandir(f"{prefix}/{folder}")
            listed = [_member(folder + e.name, e) for e in entries if not _LEFT_OUT.fullmatch(folder + e.name)]
        except OSError as error:
            raise InputError(error.filename, f"cannot be read: {error.strerror}") from None
        return list(filter(None, listed))

    members: list[Member] = []
    folders = [""]
    while folders:
        level = [member for listed in thread_map(members_in, folders) for member in listed]
        members += level
        folders = [f"{member.path}/" for member in level if member.kind == "folder"]
    # Files of one folder are alike, and compress better together.
    return sorted(members, key=lambda member: member.path.split("/"))


def _member(path: str, entry: os.DirEntry[str]) -> Member | None:
    """Return None for a socket or another special file. Only a file keeps its time, as a folder's changes with use."""
    if entry.is_symlink():
        return Member(path, "link", link_target=os.readlink(entry))
    if entry.is_dir():
        return Member(path, "folder")
    return _file(Member(path), entry.stat()) if entry.is_file() else None


def _file(member: Member, status: os.stat_result) -> Member:
    member.kind, member.link_target, member.mode = "file", "", stat.S_IMODE(status.st_mode) & 0o777
    member.size, member.mtime = status.st_size, max(int(status.st_mtime), 0)
    return member


def _examine_link(member: Member, contents: Contents) -> None:
    path, folder = contents.source_of(member), os.path.dirname(contents.source_of(member))
    target = os.path.normpath(os.path.join(folder, member.link_target))
    is_recorded_link = any(file.kind == "link" for file in contents.recorded.get(member.path, ()))
    spellings = map(os.fsdecode, contents.relocator.old_prefixes)
    if inside := next((spelling for spelling in spellings if is_inside(target, spelling)), None):
        # A link that names the prefix, or climbs above it and comes back, would lead to the original.
        if os.path.normpath(os.path.join(os.path.dirname(member.path), member.link_target)).startswith(("/", "..")):
            member.link_target = os.path.relpath(contents.prefix + target.removeprefix(inside), folder)
    elif os.path.isfile(path) and member.owners and not is_recorded_link:
        # conda and uv can install each file as a link to their cache, which does not travel.
        _file(member, os.stat(path))
    else:
        member.link_target = contents.outside_links[member.path] = target
