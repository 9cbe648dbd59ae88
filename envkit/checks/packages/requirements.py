"""Requirements of installed packages that the environment does not meet."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from packaging.requirements import Requirement

from envkit.checks.discovery import Context, static_rule
from envkit.checks.packages.hidden_copies import hidden_copy
from envkit.checks.topics import named, requirements_of
from envkit.environment.distributions import read_distributions
from envkit.environment.model import Inventory, Package
from envkit.locks.conda_spec import dependency_name, pin_from_spec
from envkit.locks.model import Coverage
from envkit.packages.names import (
    Manager,
    PackageKey,
    build_satisfies,
    likely_pypi_name,
    marker_environment,
    pypi_name,
    version_satisfies,
)
from envkit.packages.versions import NumericVersion
from envkit.rules import Clues, Finding, Rule, Severity
from envkit.rules.shared import NUMPY2_INCOMPATIBLE, PYDANTIC_MISMATCH, REQUIREMENT_UNMET
from envkit.wording import first_few


class Unmet(NamedTuple):
    """A requirement that the environment does not meet."""

    # The manager and the name of the package that is needed.
    manager: Manager
    name: str
    requirement: str
    # The package that has the requirement.
    wanter: Package
    # The installed package of the needed name, or None if there is none.
    found: Package | None


class _UndeclaredLimit(NamedTuple):
    """Before `fixed_in`, `package` breaks with `dependency` from `breaking_major` on, but does not declare that."""

    package: str
    fixed_in: tuple[int, ...]
    dependency: str
    breaking_major: int


_UNDECLARED_LIMITS = (
    _UndeclaredLimit("torch", (2, 3), "numpy", 2),
    _UndeclaredLimit("deepspeed", (0, 14, 4), "numpy", 2),
    _UndeclaredLimit("deepspeed", (0, 9, 3), "pydantic", 2),
)
# A marker that tests `extra == "name"` and has no "or" is false when no extra is asked for. Most requirements are of
# this kind, so they are left out before the slow step of parsing them.
_ONLY_FOR_AN_EXTRA = re.compile(r""";(?!.*\bor\b).*\bextra\s*==\s*["']\w""")


@static_rule(order=100)
def check_requirements(context: Context) -> Iterator[Finding]:
    by_need: dict[PackageKey, list[Unmet]] = {}
    for unmet in _without_those_met_elsewhere(unmet_requirements(context.facts.inventory), context):
        by_need.setdefault(PackageKey(unmet.manager, unmet.name), []).append(unmet)
    for key, group in by_need.items():
        first, found = group[0], group[0].found
        # A package from an @EXPLICIT list has the requirements in its archive, without the channel's repodata patches.
        is_unpatched = found and found.from_explicit_list and all(unmet.wanter.from_explicit_list for unmet in group)
        if is_unpatched and context.lock and context.lock.conda is Coverage.LOCKED:
            continue
        needs = first_few([describe_need(unmet) for unmet in group])
        release = f"{found.version} {found.build}".strip() + found.layer_note if found else ""
        message = f"{needs}, but {release} is installed." if found else f"{needs}, but it is not installed."
        if is_unpatched:
            message += " Both were installed from an explicit list, and the channel may have relaxed this requirement."
        needed = named(key.name, likely_pypi_name(key.name) or key.name)
        follows = needed | named(*first.wanter.topics)
        if len(group) == 1:
            follows |= requirements_of(first.wanter.key.name)
        manager_command = context.fixes.conda if key.manager == "conda" else context.fixes.pip
        fix = manager_command("install", *dict.fromkeys(unmet.requirement for unmet in group))
        if key.manager == "conda" and first.wanter.inherited:
            fix = context.fixes.ask_maintainer(first.wanter.layer, f"install {first.requirement}")
        if key.manager == "pip" and not found and (hidden := hidden_copy(key.name, context.facts)):
            message += f" {hidden.explanation}"
            fix = fix.otherwise(hidden.fix)
        severity: Severity = "error"
        if is_unpatched:
            severity = "note"
        elif all(unmet.wanter.from_system for unmet in group):
            # The system's packages serve its own tools, and a job seldom imports them.
            severity = "warning"
        yield rule_for(first).finding(
            severity=severity,
            subject=key.name,
            message=message,
            fix=fix,
            clues=Clues(explains=needed, follows=follows),
        )


def _without_those_met_elsewhere(needs: list[Unmet], context: Context) -> list[Unmet]:
    """Leave out what another folder on the import path provides. A site's modules add theirs through PYTHONPATH."""
    facts = context.facts
    if not facts.has_python or all(unmet.found or unmet.manager == "conda" for unmet in needs):
        return needs
    folders = [folder for folder in facts.interpreter.path if folder not in facts.inventory.all_site_folders]
    others = {p.key.name: p for p in reversed(read_distributions(folders)) if isinstance(p, Package)}

    def is_met(unmet: Unmet) -> bool:
        if unmet.found or unmet.manager == "conda" or unmet.name not in others:
            return False
        return version_satisfies("pip", others[unmet.name].version, str(Requirement(unmet.requirement).specifier))

    return [unmet for unmet in needs if not is_met(unmet)]


def describe_need(unmet: Unmet) -> str:
    return f"{unmet.wanter.name} {unmet.wanter.version}{unmet.wanter.layer_note} needs {unmet.requirement}"


def rule_for(unmet: Unmet) -> Rule:
    if not unmet.found:
        return REQUIREMENT_UNMET
    if unmet.name == "numpy" and NumericVersion.parse(unmet.found.version) >= (2,) and "<2" in unmet.requirement:
        return NUMPY2_INCOMPATIBLE
    if unmet.name == "pydantic" and unmet.wanter.key.name == "deepspeed":
        return PYDANTIC_MISMATCH
    return REQUIREMENT_UNMET


def unmet_requirements(inventory: Inventory) -> list[Unmet]:
    """Return the unmet requirements of conda's packages, then those of pip's."""
    return [*(unmet for layer in inventory.layers for unmet in _unmet_in_conda(layer)), *_unmet_in_pip(inventory)]


def _unmet_in_conda(inventory: Inventory) -> Iterator[Unmet]:
    installed = {package.name: package for package in inventory.conda}
    for package in inventory.conda:
        for spec in (*package.depends, *package.constrains):
            name = dependency_name(spec)
            # Virtual packages, such as __glibc, describe the host. Only a solver can evaluate a conditional spec.
            if name.startswith("__") or "[" in spec or ";" in spec:
                continue
            # conda adds pip to Python's requirements, but other installers do not.
            if package.name == "python" and name == "pip":
                continue
            if found := installed.get(name):
                if not _matches_conda_spec(found.version, found.build, spec):
                    yield Unmet("conda", name, spec, package, found)
            elif spec in package.depends:
                yield Unmet("conda", name, spec, package, None)


# Many packages have the same requirement, such as "libgcc >=13".
@cache
def _matches_conda_spec(version: str, build: str, spec: str) -> bool:
    try:
        wanted = pin_from_spec(spec)
    except ValueError:
        return True
    return version_satisfies("conda", version, wanted.spec) and build_satisfies(build, wanted.build)


def _unmet_in_pip(inventory: Inventory) -> Iterator[Unmet]:
    installed = {package.key.name: package for package in reversed(inventory.distributions)}
    # Some conda packages, such as ninja and cmake, meet a requirement without having any Python metadata.
    from_conda = {likely_pypi_name(package.name) for package in inventory.all_conda}
    for package, requirement in _pip_requirements(inventory):
        name, spec = pypi_name(requirement.name), str(requirement.specifier)
        found = installed.get(name)
        # Skip a PyPI requirement of a package that conda installed, unless pip installed the required package. conda's
        # own requirements are checked instead, and they often differ from PyPI's.
        if package.owner and (not found or found.owner):
            continue
        # The same holds for the packages of apt or dnf.
        if package.from_system and (not found or found.from_system):
            continue
        is_met = version_satisfies("pip", found.version, spec) if found else name in from_conda
        if not is_met:
            yield Unmet("pip", name, f"{requirement.name}{spec}", package, found)
    for limit in _UNDECLARED_LIMITS:
        old, new = installed.get(limit.package), installed.get(limit.dependency)
        if not old or not new or old.owner or NumericVersion.parse(old.version) >= limit.fixed_in:
            continue
        if NumericVersion.parse(new.version) >= (limit.breaking_major,):
            yield Unmet("pip", limit.dependency, f"{limit.dependency}<{limit.breaking_major}", old, new)


def required_by(names: Iterable[str], inventory: Inventory) -> set[str]:
    """Return the normalised names of the distributions that these require, directly or indirectly."""
    needs: dict[str, set[str]] = {}
    for package, requirement in _pip_requirements(inventory):
        needs.setdefault(package.key.name, set()).add(pypi_name(requirement.name))
    required: set[str] = set()
    waiting = list(names)
    while waiting:
        new = needs.get(waiting.pop(), set()) - required
        required |= new
        waiting += new
    return required


def _pip_requirements(inventory: Inventory) -> Iterator[tuple[Package, Requirement]]:
    """Yield each distribution that Python finds with each requirement whose marker holds."""
    environment = marker_environment(inventory.python)
    for package in inventory.visible_distributions:
        for text in package.depends:
            if _ONLY_FOR_AN_EXTRA.search(text):
                continue
            try:
                requirement = Requirement(text)
                applies = not requirement.marker or requirement.marker.evaluate(environment)
            except (ValueError, KeyError, RecursionError):
                # Some old packages have requirements that no current tool can parse.
                continue
            if applies:
                yield package, requirement
