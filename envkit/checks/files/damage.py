"""Files on disk that differ from their package's record. Each damaged package gets one finding."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from envkit.checks.discovery import Context, static_rule
from envkit.checks.topics import UNFINISHED_SYNC, content_of, named
from envkit.environment.damage import Damage, Fault
from envkit.environment.model import Package
from envkit.files import is_inside, read_small
from envkit.locks.conda_spec import dependency_name
from envkit.rules import Clues, Family, Finding, Fix, Rank, Rule, Severity
from envkit.wording import counted, first_few

FILE_ALTERED = Rule(
    id="file-altered",
    family=Family.FILES,
    rank=Rank.FILES,
    meaning="A file has another size or content than its record gives.",
    harm="It was edited, or another package's file was copied over it.",
    remedy="Run `envkit sync --deep`. Keep deliberate changes in an editable install.",
)

FILE_MISSING = Rule(
    id="file-missing",
    family=Family.FILES,
    rank=Rank.FILES,
    meaning="Files that a package's record lists are gone. A purge of scratch storage is the usual cause.",
    harm="The job fails when it first needs one of them, which may be hours after it starts.",
    remedy="Run `envkit sync`, and keep the environment on storage that is not purged.",
)
FILE_TRUNCATED = Rule(
    id="file-truncated",
    family=Family.FILES,
    rank=Rank.FILES,
    meaning="A file is empty or cut short. A full disk quota can do this without any error message.",
    harm="A truncated module lacks its code, and a truncated library kills Python with SIGBUS.",
    remedy="Free some space, and run `envkit sync`.",
)
FILE_WRONG_KIND = Rule(
    id="file-wrong-kind",
    family=Family.FILES,
    rank=Rank.FILES,
    meaning="A path is not of the kind that its package installed: for example, a plain file in place of a link.",
    harm="When a copy does not keep symbolic links, libraries fail to load or are loaded twice.",
    remedy="Run `envkit sync`. Copy environments with `cp -a` or `rsync -a`.",
)
FILE_UNUSABLE = Rule(
    id="file-unusable",
    family=Family.FILES,
    rank=Rank.FILES,
    meaning="A file is not readable, or a program is not executable.",
    harm='The job fails with "Permission denied", or runs another program of that name.',
    remedy="Run `envkit sync`.",
)
FILE_OUTSIDE_PREFIX = Rule(
    id="file-outside-prefix",
    family=Family.FILES,
    rank=Rank.FILES,
    meaning="A package's file is outside the environment: a link leads out, or the record lists an outside path.",
    harm="The file can change or vanish, and may not exist on the compute nodes.",
    remedy="Run `envkit sync`. It replaces the link, and never touches the link's target.",
)
ENVIRONMENT_MOVED = Rule(
    id="environment-moved",
    family=Family.FILES,
    rank=Rank.RECORDS,
    meaning="The environment was created at another path, then moved or copied.",
    harm="Its scripts start the Python at the old path, and its libraries look there for their plugins.",
    remedy="Run `envkit sync`, or move the environment back.",
)
WHEEL_RECORD_WRONG = Rule(
    id="wheel-record-wrong",
    family=Family.FILES,
    severity="note",
    meaning="A file differs from its wheel's RECORD, but has not changed since it was installed.",
    harm="It does no harm, but envkit cannot verify that file.",
    remedy="Nothing is needed.",
)

# The worst fault comes first. A package's finding takes the rule of its worst fault.
_RULES: dict[Fault, Rule] = {
    "outside": FILE_OUTSIDE_PREFIX,
    "kind": FILE_WRONG_KIND,
    "missing": FILE_MISSING,
    "truncated": FILE_TRUNCATED,
    "unusable": FILE_UNUSABLE,
    "interpreter": FILE_ALTERED,
    "wrong-link": FILE_ALTERED,
    "altered": FILE_ALTERED,
    "copied-link": FILE_WRONG_KIND,
    "wheel": WHEEL_RECORD_WRONG,
}
# People delete documentation and tests from container images on purpose. Few packages need them.
_OPTIONAL_FOLDERS = ("/share/man/", "/share/doc/", "/share/info/", "/tests/")
_OPTIONAL_ENDINGS = (".js.map", ".md", ".rst")
_FILES_SHOWN = 3
_TEST_FILE = re.compile(r"-packages/.*(/tests/|/conftest\.py$|/test_\w+\.py$)")
# An import that is not indented, and so runs whenever its module is loaded. It captures the dots and the parent.
_IMPORT_OF_TESTS = re.compile(r"^(?:from|import) (\.*)((?:\w+\.)*)tests\b", re.MULTILINE)


@static_rule(order=10)
def check_files(context: Context) -> Iterator[Finding]:
    damage = context.facts.disk.damage
    moved = _moved_environment(context)
    if moved:
        yield moved
    # For a broken link, `detail` holds the link's target. For a missing file, it is empty.
    gone = {item.path for _, items in damage for item in items if item.fault == "missing" and not item.detail}
    for package, items in damage:
        # Do not report a broken link when its target is already reported as missing.
        items = [item for item in items if not (item.fault == "missing" and item.detail in gone)]
        items = _without_stale_links(package, items, context)
        if moved or package.inherited:
            items = [item for item in items if item.fault != "interpreter"]
        if items:
            yield damaged_package(package, items, context)


def _without_stale_links(package: Package, items: list[Damage], context: Context) -> list[Damage]:
    """Leave out links into another package that is installed in a version without that file.

    conda's gcc 11 links to libstdc++.so.6.0.29, and accepts any later libstdc++. Nothing is lost, and nothing mends it.
    """
    disk, prefix = context.facts.disk, context.facts.inventory.prefix_of(package)
    broken = [item for item in items if item.fault == "missing" and is_inside(item.detail, os.path.realpath(prefix))]
    if not broken or _absent_link_targets(broken, context):
        return items
    files = next(files for owner, files in disk.recorded if owner == package)
    own_hashes = {digest for file in files if file.kind == "file" for digest in (file.packaged_sha256, file.sha256)}
    into_others = {file.path for file in files if file.kind == "link" and file.sha256 not in own_hashes}
    return [item for item in items if item not in broken or item.path not in into_others]


def _moved_environment(context: Context) -> Finding | None:
    """Return a finding if more than half of the environment's scripts start a Python at another prefix."""
    disk, prefix = context.facts.disk, context.facts.inventory.prefix
    scripts = [item.path for _, items in disk.damage for item in items if item.fault == "interpreter"]
    scripts = [path for path in scripts if path in disk.interpreters]
    if not scripts or len(scripts) * 2 <= len(disk.interpreters):
        return None
    old_prefix = Counter(disk.interpreters[path] for path in scripts).most_common(1)[0][0]
    # Find the packages whose files contain the path at which the environment was first created.
    affected = [
        package
        for package, files in context.facts.recorded_files
        if not package.inherited and any(file.relocated or file.path in disk.interpreters for file in files)
    ]
    if os.path.exists(old_prefix):
        by_hand = Fix.say("create the environment again at this path")
    else:
        by_hand = Fix.run("mv", prefix, old_prefix)
    return ENVIRONMENT_MOVED.finding(
        subject=str(prefix),
        message=f"The environment was created at {old_prefix}, then moved or copied. The old path is still in its "
        f"libraries and in {counted(len(scripts), 'script')}: {first_few([os.path.basename(p) for p in scripts])}.",
        fix=context.fixes.sync() or by_hand,
        clues=Clues(
            explains=named(*(name for package in affected for name in package.topics)),
            damaged=tuple(package.key for package in affected),
        ),
    )


def damaged_package(package: Package, items: list[Damage], context: Context) -> Finding:
    """Return the one finding for all the damage in a package."""
    items = sorted(items, key=lambda item: list(_RULES).index(item.fault))
    rule = _RULES[items[0].fault]
    message = _describe_damage(package, items, f"{context.facts.inventory.prefix_of(package)}/")
    needs_repair = rule is not WHEEL_RECORD_WRONG
    if not needs_repair:
        message += " Nothing has changed since the installation: the wheel's own RECORD is wrong."
    sync_options = ["--deep"] if all(item.needs_hash for item in items) else []
    paths = [item.path for item in items]
    libraries = [os.path.basename(path) for path in paths if ".so" in path]
    is_harmless = needs_repair and all(map(_is_harmless, items))
    if is_harmless and (importer := _importer_of_tests(package, paths, context)):
        is_harmless = False
        message += f" {importer} imports the deleted tests."
    fix = context.fixes.reinstall(package, *sync_options) if needs_repair else None
    prefix = context.facts.inventory.prefix_of(package)
    if rule is FILE_UNUSABLE and not os.access(prefix, os.W_OK):
        fix = context.fixes.ask_maintainer(str(prefix), "make its files readable for you, and its programs executable")
    if absent := _absent_link_targets(items, context):
        # Reinstalling the package would only write the same broken links again.
        message += f" They are links into {first_few(absent)}, which is required and is not installed."
        fix = context.fixes.sync() or context.fixes.conda("install", *absent)
    severity: Severity = "warning" if is_harmless else rule.severity
    if all(map(_is_sites_certificate_bundle, items)):
        message += " Sites often add their own certificate authority to this file, and reinstalling would remove it."
        severity, fix = "note", None
    return rule.finding(
        severity=severity,
        subject=package.name,
        message=message,
        fix=fix,
        file=paths[0],
        clues=Clues(
            explains=named(*package.topics, *paths, *libraries),
            follows=named(*package.topics) | UNFINISHED_SYNC | content_of(*paths),
            damaged=(package.key,) if needs_repair else (),
            strays=tuple(dict.fromkeys(item.stray for item in items if item.stray)),
        ),
    )


def _absent_link_targets(items: Sequence[Damage], context: Context) -> list[str]:
    """If all the damage is broken links, return the absent conda packages that their targets are named after."""
    if not all(item.fault == "missing" and item.detail for item in items):
        return []
    packages = context.facts.inventory.all_conda
    absent = {dependency_name(spec) for other in packages for spec in other.depends} - {p.name for p in packages}
    return [name for name in sorted(absent) if any(os.path.basename(item.detail).startswith(name) for item in items)]


def _describe_damage(package: Package, items: Sequence[Damage], prefix: str) -> str:
    if len(items) == 1:
        return f"In {package.label}: {_describe_file(items[0], prefix)}."
    if all(item.fault == "missing" for item in items):
        paths = [item.path.removeprefix(prefix) for item in items]
        return f"{package.label} has lost {len(items):,} files: {first_few(paths)}."
    parts = [_describe_file(item, prefix) for item in items[:_FILES_SHOWN]]
    if len(items) > _FILES_SHOWN:
        parts.append(f"and {len(items) - _FILES_SHOWN:,} more")
    return f"{len(items):,} files of {package.label} differ from its record: {'; '.join(parts)}."


def _describe_file(item: Damage, prefix: str) -> str:
    path = item.path.removeprefix(prefix)
    if item.fault != "missing":
        return f"{path} {item.detail}"
    return f"{path} is a link to {item.detail}, which is missing" if item.detail else f"{path} is missing"


def _importer_of_tests(package: Package, gone: Sequence[str], context: Context) -> str | None:
    """Return a module of the package that imports one of its deleted tests folders as it loads, as astropy does."""
    folders = {path.partition("/tests/")[0] for path in gone if "/tests/" in path and path.endswith(".py")}
    if not folders:
        return None
    files = next((files for owner, files in context.facts.recorded_files if owner == package), [])
    for path in (file.path for file in files if file.path.endswith(".py") and not _TEST_FILE.search(file.path)):
        for dots, parent in _IMPORT_OF_TESTS.findall(read_small(path)):
            # An absolute import starts from site-packages, which is one of the folders above the module.
            starts = Path(path).parents[len(dots) - 1 : len(dots)] if dots else Path(path).parents
            if any(os.path.normpath(f"{folder}/{parent.replace('.', '/')}") in folders for folder in starts):
                return path
    return None


def _is_harmless(item: Damage) -> bool:
    if item.fault == "missing":
        return any(folder in item.path for folder in _OPTIONAL_FOLDERS) or item.path.endswith(_OPTIONAL_ENDINGS)
    return item.fault in ("copied-link", "wheel") or _is_sites_certificate_bundle(item)


def _is_sites_certificate_bundle(item: Damage) -> bool:
    return item.fault == "altered" and item.path.endswith("/cacert.pem")
