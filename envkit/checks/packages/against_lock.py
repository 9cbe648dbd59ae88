"""Findings for the differences between an environment and its lock."""

from collections import Counter
from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.checks.fixes import Fixes
from envkit.checks.packages.importance import by_importance
from envkit.checks.packages.lock_comparison import Difference, Kind, compare, overwritten
from envkit.checks.topics import UNFINISHED_SYNC, named, record_of, requirements_of
from envkit.environment.model import Package
from envkit.locks.model import Coverage, Lock, Pin, cannot_vouch
from envkit.packages.names import Manager, PackageKey, likely_pypi_name, version_satisfies
from envkit.rules import Clues, Family, Finding, Fix, Rank, Rule
from envkit.rules.shared import PACKAGE_MISSING
from envkit.wording import counted

PACKAGE_EXTRA = Rule(
    id="package-extra",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning=(
        "A package is installed that the lock does not list. This is an error for a full lock, a warning for a "
        "list of exact pins, and a note for an editable install."
    ),
    harm="Libraries use optional packages when they find them, so the job differs from the one that was tested.",
    remedy="Add it to the spec and run `envkit lock`, or let `envkit sync` remove it.",
)
PACKAGE_VERSION_MISMATCH = Rule(
    id="package-version-mismatch",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="The installed version is not one that the lock allows.",
    harm="The job does not run in the environment that was tested.",
    remedy="Run `envkit sync`.",
)
PACKAGE_BUILD_MISMATCH = Rule(
    id="package-build-mismatch",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="The version is right, but the conda build is not the one in the lock.",
    harm="Builds of one version differ in their CUDA support, their MPI and their Python.",
    remedy="Run `envkit sync`.",
)
PACKAGE_CHANNEL_MISMATCH = Rule(
    id="package-channel-mismatch",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="The package does not come from the lock's channel. A mirror counts as the same channel.",
    harm="Different channels build a package against different libraries.",
    remedy="Run `envkit sync`.",
)
PACKAGE_HASH_MISMATCH = Rule(
    id="package-hash-mismatch",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="The package was installed from an archive whose hash is not the one in the lock.",
    harm="The package has the right name and version, but different content.",
    remedy="Run `envkit sync`.",
)
PACKAGE_SOURCE_MISMATCH = Rule(
    id="package-source-mismatch",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="The package does not come from the commit, checkout or index that the lock asks for.",
    harm="Two checkouts with the same version number can hold different code.",
    remedy="Run `envkit sync`. It does not replace an editable install, so uninstall that first.",
)
PACKAGE_OTHER_MANAGER = Rule(
    id="package-other-manager",
    family=Family.PACKAGES,
    rank=Rank.PACKAGES,
    meaning="pip installed what the lock takes from conda, or the reverse.",
    harm="The two builds link to different libraries: pip's mpi4py and conda's can use different MPIs.",
    remedy="Run `envkit sync`.",
)

RULE_FOR_DIFFERENCE: dict[Kind, Rule] = {
    "missing": PACKAGE_MISSING,
    "extra": PACKAGE_EXTRA,
    "version": PACKAGE_VERSION_MISMATCH,
    "build": PACKAGE_BUILD_MISMATCH,
    "channel": PACKAGE_CHANNEL_MISMATCH,
    "hash": PACKAGE_HASH_MISMATCH,
    "source": PACKAGE_SOURCE_MISMATCH,
    "manager": PACKAGE_OTHER_MANAGER,
}


@static_rule(order=70)
def check_locked_python(context: Context) -> Iterator[Finding]:
    lock, python = context.lock, context.facts.inventory.python
    if lock and lock.python and python and not version_satisfies("pip", python, lock.python):
        wanted = lock.python.removeprefix("==").removesuffix(".*")
        yield PACKAGE_VERSION_MISMATCH.finding(
            subject="python",
            message=f"Python {python} is installed; the lock is for {wanted}.",
            fix=Fix.say("create the environment again with the Python that the lock is for"),
        )


@static_rule(order=80)
def check_locked_packages(context: Context) -> Iterator[Finding]:
    lock, inventory = context.lock, context.facts.inventory
    if not lock:
        return
    pinned = {pin.key for pin in lock.pins}
    # A package that pip installed over conda's is reported as pip-overwrote-conda, and not again as an extra.
    overwriting = {pip.record for _, pip in overwritten(inventory) if pip.key not in pinned}
    findings = []
    for difference in compare(lock, inventory):
        if difference.pin:
            findings.append(_unsatisfied_pin(difference, difference.pin, context.fixes))
        elif difference.package and difference.package.record not in overwriting:
            findings.append(_extra_package(difference.package, lock, context.fixes))
    yield from by_importance(findings)


def _extra_package(package: Package, lock: Lock, fixes: Fixes) -> Finding:
    # A package can look extra, or missing, only because its record is damaged.
    clues = Clues(explains=requirements_of(*package.topics), follows=record_of(*package.topics) | UNFINISHED_SYNC)
    if package.editable:
        message = f"{package.label} is an editable install of {package.url}, and is not in the lock."
        return PACKAGE_EXTRA.finding(severity="note", subject=package.name, message=message, clues=clues)
    return PACKAGE_EXTRA.finding(
        severity="warning" if lock.coverage(package.manager) < Coverage.LOCKED else "error",
        subject=package.name,
        message=f"{package.manager}'s {package.label} is installed, but is not in the lock.",
        fix=fixes.remove(package),
        clues=clues,
    )


def _unsatisfied_pin(difference: Difference, pin: Pin, fixes: Fixes) -> Finding:
    package = difference.package
    names = {pin.key.name, likely_pypi_name(pin.key.name) or pin.key.name, *(package.topics if package else ())}
    follows = UNFINISHED_SYNC
    if difference.kind == "missing":
        follows |= record_of(*names)
    return RULE_FOR_DIFFERENCE[difference.kind].finding(
        subject=difference.name,
        message=_describe(difference.kind, pin, package),
        fix=fixes.install(pin, package),
        file=pin.file,
        line=pin.line,
        clues=Clues(explains=named(*names), follows=follows),
    )


def _describe(kind: Kind, pin: Pin, package: Package | None) -> str:
    wanted = " ".join(filter(None, [pin.name or pin.url, pin.version or pin.spec, pin.build]))
    if package is None:
        return f"The lock asks for {pin.manager}'s {wanted}, which is not installed."
    origin = package.url or "an index"
    if package.editable:
        origin = f"an editable install of {origin}"
    installer = "conda" if package.owner else "pip"
    release = f"{package.name} {package.version}{package.layer_note}"
    return {
        "version": f"{release} is installed; the lock asks for {pin.version or pin.spec}.",
        "build": f"{release} is build {package.build}; the lock asks for {pin.build}.",
        "channel": f"{package.label} comes from {package.channel}; the lock asks for {pin.channel}.",
        "hash": f"{package.label} was installed from a file whose hash is not the one in the lock.",
        "source": f"{package.label} comes from {origin}; the lock asks for {pin.url or 'the released file'}.",
        "manager": f"{package.label} was installed by {installer}; the lock asks for {pin.manager}'s {wanted}.",
    }[kind]


@static_rule(order=90)
def check_lock_coverage(context: Context) -> Iterator[Finding]:
    """Report the parts of the lock that could not be read, and the installed packages that it does not cover."""
    lock, inventory = context.lock, context.facts.inventory
    if not lock:
        return
    yield from lock.remarks
    gaps = []
    counts: dict[Manager, int] = {"conda": len(inventory.conda), "pip": len(inventory.pip)}
    for manager, count in counts.items():
        if lock.coverage(manager) is Coverage.NOTHING and count:
            gaps.append(f"It lists no {manager} packages, so the {count} that {manager} installed were not compared.")
        elif lock.coverage(manager) is Coverage.PARTIAL:
            gaps.append(f"It is not a full, exact list of {manager} packages, so extra ones are not reported.")
    pinned = {pin.key for pin in lock.pins}
    pinned |= {PackageKey("conda", p.owner) for p in inventory.distributions if p.owner and p.key in pinned}
    unlisted = Counter(package.layer for package in inventory.inherited_packages if package.key not in pinned)
    gaps += [f"The lower layer {layer} has {counted(count, 'more package')}." for layer, count in unlisted.items()]
    if gaps:
        yield cannot_vouch("the lock", " ".join(["The lock does not cover every package.", *gaps]))
