"""Checking that a lock still matches its spec. This needs no network and no solver."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from envkit.build.previous_lock import REQUIRED_LOCK_FILES, read_previous_lock, stored_metadata
from envkit.build.spec import Spec, read_spec
from envkit.errors import EnvkitError
from envkit.locks import stacks
from envkit.locks.by_platform import pins_for, python_of
from envkit.locks.conda_spec import dependency_name
from envkit.locks.model import Lock, Pin
from envkit.locks.reading import read_lock
from envkit.locks.writing import environment_file, pip_digest
from envkit.packages.names import PackageKey, build_satisfies, likely_pypi_name, version_satisfies
from envkit.packages.platforms import Platform
from envkit.rules import Check, Family, Report, Rule
from envkit.rules.fix import Fix
from envkit.rules.model import status_of

LOCK_STALE = Rule(
    id="lock-stale",
    family=Family.LOCKS,
    meaning="The lock files do not match the spec that they were generated from, or do not match each other.",
    harm="The environment may not be what the spec asks for, and may differ between `sync`, conda and pip.",
    remedy="Run `envkit lock`.",
)


def reasons_stale(spec: Spec, folder: Path) -> Iterator[str]:
    """Yield each reason why the lock in the folder is stale."""
    if absent := [name for name in REQUIRED_LOCK_FILES if not os.path.exists(folder / name)]:
        yield from (f"{folder / name} does not exist." for name in absent)
        return
    previous = read_previous_lock(folder)
    if _has_changed(spec, previous.spec_digests):
        yield "The spec has changed since the lock was made."
    for platform, lock in previous.locks.items():
        if previous.pip_digest != pip_digest(lock, folder.absolute()):
            yield f"The requirements files have changed since {stacks.CONDA_LOCK} was made."
        path = folder / environment_file(platform, list(previous.locks))
        if os.path.exists(path):
            yield from _environment_file_mismatches(path.name, read_lock(path, str(platform)), lock)
        else:
            yield f"{path} does not exist."
        yield from _unmet_requests(spec, lock, platform)
        yield from _missing_dependencies(lock)


def _has_changed(spec: Spec, digests: Mapping[Platform, str]) -> bool:
    platforms = spec.platforms or list(digests) or [Platform.host()]
    return digests != {platform: spec.digest(platform) for platform in platforms}


def _environment_file_mismatches(file: str, environment: Lock, lock: Lock) -> Iterator[str]:
    """Yield the ways in which a generated environment file differs from the other lock files."""

    def conda_builds(source: Lock) -> set[tuple[str, str | None, str]]:
        return {(pin.name, pin.version, pin.build) for pin in source.of("conda")}

    if names := sorted({name for name, _, _ in conda_builds(lock) ^ conda_builds(environment)}):
        yield f"{file} and {stacks.CONDA_LOCK} disagree on {', '.join(names)}."
    if environment.variables != lock.variables:
        yield f"{file} and {stacks.CONDA_LOCK} disagree on the variables."
    if {pin.key for pin in environment.of("pip")} != {pin.key for pin in lock.of("pip") if not pin.built_last}:
        yield f"{file} does not install the packages of {stacks.REQUIREMENTS}."


def _unmet_requests(spec: Spec, lock: Lock, platform: Platform) -> Iterator[str]:
    locked = {pin.key: pin for pin in pins_for(lock, platform)}
    for request in pins_for(spec.requested(platform), platform, python_of(lock.pins)):
        pin = locked.get(request.key)
        if pin is None:
            # A requested PyPI package has no pin if conda provides it, so only a missing conda package is reported
            # here. A change to the PyPI requests is detected by the hashes in the lock's metadata.
            if request.manager == "conda":
                yield f"The spec asks for {request.name}, which is not in the lock."
        elif pin.version:
            is_version_allowed = version_satisfies(request.manager, pin.version, request.spec)
            if not is_version_allowed or not build_satisfies(pin.build, request.build):
                yield f"The lock has {pin.name} {pin.version}, which the spec does not allow."


def _missing_dependencies(lock: Lock) -> Iterator[str]:
    locked = {pin.key.name for pin in lock.of("conda")}
    for pin in lock.of("conda"):
        for name in map(dependency_name, pin.depends or ()):
            # Names such as __glibc are virtual packages. They describe the host, and are never installed.
            if not name.startswith("__") and name not in locked:
                yield f"{pin.name} needs {name}, which is not in the lock."


def staleness_warnings(files: Sequence[Path], lock: Lock) -> Iterator[str]:
    """Yield a warning for each way in which a lock file no longer matches the spec in the same folder."""
    for file in files:
        folder = file.parent
        try:
            if file.name == stacks.CONDA_LOCK and (folder / stacks.CONDA_SPEC).exists():
                if _has_changed(read_spec(folder), stored_metadata(folder)[0]):
                    command = shlex.join(["envkit", "lock", str(folder)])
                    yield f"the lock is stale: the spec has changed since it was made. To lock again: {command}"
                return
            if file.name == stacks.REQUIREMENTS and (folder / stacks.PIP_SPEC).exists():
                versions = {pin.key: pin.version for pin in lock.pins if pin.is_exact}
                for request in read_lock(folder / stacks.PIP_SPEC).pins:
                    if (
                        request.name
                        and not (request.optional or request.marker)
                        and not _is_satisfied(request, versions)
                    ):
                        wanted = f"{request.name}{request.spec}"
                        yield f"the lock is stale: {request.file} asks for {wanted}, which {file} lacks"
        except EnvkitError as error:
            yield f"the lock may be stale, because its spec cannot be read: {error}"


def _is_satisfied(request: Pin, versions: Mapping[PackageKey, str | None]) -> bool:
    """Tell whether the locked versions satisfy a PyPI requirement. A conda package may provide it."""
    if request.key not in versions:
        return any(key.manager == "conda" and likely_pypi_name(key.name) == request.key.name for key in versions)
    return (version := versions[request.key]) is None or version_satisfies("pip", version, request.spec)


def staleness_report(spec: Spec, folder: Path) -> Report:
    """Return the report of `envkit lock --check` for the lock in the folder."""
    output_option = [] if folder == spec.folder else ["--output", str(folder)]
    fix = Fix.run("envkit", "lock", spec.folder, *output_option)
    sources = spec.requested().sources
    reasons = tuple(dict.fromkeys(reasons_stale(spec, folder)))
    message = "\n".join(reasons)
    findings = (LOCK_STALE.finding(subject=str(folder), message=message, fix=fix),) if reasons else ()
    checks = (Check(name="lock", status=status_of(findings)),)
    return Report(command="lock", compared_with=sources, checks=checks, findings=findings).finished()
