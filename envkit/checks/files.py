"""What the records promise, against what is on disk. One finding for each package."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator

from envkit.checks.fixes import Fixes
from envkit.checks.records import UNFINISHED_SYNC
from envkit.findings import Clues, Finding, Severity
from envkit.findings.model import counted, first_few
from envkit.installed.disk import Damage, Disk
from envkit.installed.model import Inventory, Package

# Worst first. A package's finding takes the rule of its worst damage.
_RULES = {
    "outside": "file-outside-prefix",
    "kind": "file-wrong-kind",
    "missing": "file-missing",
    "truncated": "file-truncated",
    "unusable": "file-unusable",
    "interpreter": "file-altered",
    "altered": "file-altered",
    "copied-link": "file-wrong-kind",
    "wheel": "wheel-record-wrong",
}
# What people strip from images on purpose, and no job reads.
_DISPENSABLE_FOLDERS = ("/share/man/", "/share/doc/", "/share/info/", "/tests/")
_DISPENSABLE_ENDINGS = (".js.map", ".md", ".rst")


def check_files(disk: Disk, inventory: Inventory, fixes: Fixes) -> Iterator[Finding]:
    moved = _moved(disk, inventory, fixes)
    if moved:
        yield moved
    gone = {item.path for _, items in disk.damage for item in items if item.fault == "missing" and not item.detail}
    for package, items in disk.damage:
        # A link to a lost file is that file's finding.
        items = [item for item in items if not (item.fault == "missing" and item.detail in gone)]
        items = [item for item in items if not (moved and item.fault == "interpreter")]
        if items:
            yield _finding(package, items, inventory, fixes)


def _moved(disk: Disk, inventory: Inventory, fixes: Fixes) -> Finding | None:
    astray = [item.path for _, items in disk.damage for item in items if item.fault == "interpreter"]
    if not astray or len(astray) * 2 <= len(disk.interpreters):
        return None
    origin = Counter(disk.interpreters[path] for path in astray).most_common(1)[0][0]
    tied = [
        p for p, listed in disk.promises if any(item.relocated or item.path in disk.interpreters for item in listed)
    ]
    back = f"mv {shlex.quote(str(inventory.prefix))} {shlex.quote(origin)}"
    return Finding(
        rule="environment-moved",
        subject=str(inventory.prefix),
        message=f"It was made at {origin}, then moved or copied. {counted(len(astray), 'script')} and the paths "
        f"inside its libraries still lead there: {first_few([os.path.basename(path) for path in astray])}.",
        fix=fixes.sync() or ("create it again in this place" if os.path.exists(origin) else back),
        clues=Clues(
            explains=frozenset(topic for package in tied for topic in package.topics),
            damaged=tuple(package.key for package in tied),
        ),
    )


def _finding(package: Package, items: list[Damage], inventory: Inventory, fixes: Fixes) -> Finding:
    items = sorted(items, key=lambda item: list(_RULES).index(item.fault))
    worst = items[0]

    def short(item: Damage) -> str:
        return item.path.removeprefix(f"{inventory.prefix}/")

    def described(item: Damage) -> str:
        if item.fault == "missing":
            return f"{short(item)} " + (
                f"is a link to {item.detail}, which is missing" if item.detail else "is missing"
            )
        return f"{short(item)} {item.detail}"

    if all(item.fault == "missing" for item in items) and len(items) > 1:
        message = f"{package.label} has lost {len(items):,} files: {first_few([short(item) for item in items])}."
    else:
        count = f"{len(items):,} files of {package.label} differ" if len(items) > 1 else f"In {package.label}"
        more = f"; and {len(items) - 3:,} more" if len(items) > 3 else ""
        message = f"{count}: {'; '.join(map(described, items[:3]))}{more}."
    severity: Severity = "error"
    if worst.fault == "wheel":
        severity, message = (
            "note",
            f"{message} It has not changed since it was installed: the wheel's own list is wrong.",
        )
    elif all(_is_harmless(item) for item in items):
        severity = "warning"
    deep = ["--deep"] if all(item.needs_hash for item in items) else []
    paths = frozenset(item.path for item in items)
    return Finding(
        rule=_RULES[worst.fault],
        severity=severity,
        subject=package.name,
        message=message,
        fix=None if severity == "note" else fixes.reinstall(package, *deep),
        file=worst.path,
        clues=Clues(
            explains=package.topics | paths | {os.path.basename(path) for path in paths if ".so" in path},
            follows=package.topics | {UNFINISHED_SYNC} | {f"content of {path}" for path in paths},
            damaged=() if severity == "note" else (package.key,),
            strays=tuple(dict.fromkeys(item.stray for item in items if item.stray)),
        ),
    )


def _is_harmless(item: Damage) -> bool:
    dispensable = any(part in item.path for part in _DISPENSABLE_FOLDERS) or item.path.endswith(_DISPENSABLE_ENDINGS)
    # Sites add their own certificate authority to these.
    is_trust_store = item.fault == "altered" and item.path.endswith("/cacert.pem")
    return is_trust_store or item.fault in ("copied-link", "wheel") or (item.fault == "missing" and dispensable)
