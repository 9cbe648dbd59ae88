"""A first solve of a project's PyPI packages alone. It shows which Python and which torch the project needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from envkit.build.fetch.distribution_files import PythonBuild
from envkit.build.fetch.index import PackageIndexes
from envkit.build.previous_lock import Settings
from envkit.build.project.model import Project
from envkit.build.solve.pypi import PipConflictError, new_resolver, refuse_unreachable
from envkit.build.solve.resolver import Question
from envkit.build.solve.workspace import Workspace
from envkit.errors import EnvkitError
from envkit.locks.by_platform import pins_for
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import file_name_of, local_path, location_key, requirement_text
from envkit.packages.names import version_satisfies
from envkit.packages.platforms import Platform
from envkit.parallel import thread_map
from envkit.wording import first_few

# The stacks' Python comes first. The others follow by how many training packages have wheels for them.
PYTHONS = ("3.11", "3.10", "3.12", "3.9", "3.13", "3.8", "3.14", "3.7")
_MOST_TRIES = 3
# Stands for the newest release of a Python series, which is what conda will choose.
_LAST_PATCH = 99


@dataclass(frozen=True, kw_only=True)
class Outcome:
    python: str
    python_reason: str
    pins: list[Pin]

    def version_of(self, name: str) -> str | None:
        return next((pin.version for pin in self.pins if pin.key.name == name), None)


@dataclass(frozen=True, kw_only=True)
class Trial:
    project: Project
    platform: Platform
    settings: Settings
    workspace: Workspace
    # The wheels of each release that was looked up.
    _wheels: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    def run(self, preferred: Sequence[Pin], more: Sequence[Pin] = ()) -> Outcome:
        """Solve the project and `more` for the first allowed Python that its packages have wheels for."""
        allowed = self._allowed_pythons()
        lacking = {python: self._without_wheels(self._requests(python), python) for python in allowed[1:] and allowed}
        errors, solved = [], {}
        for python in sorted(allowed, key=lambda python: len(lacking.get(python, ())))[:_MOST_TRIES]:
            try:
                solved[python] = self._solve(python, preferred, more)
            except PipConflictError as error:
                errors.append(error)
                continue
            lacking[python] = self._without_wheels(solved[python], python) if allowed[1:] else []
            if not lacking[python]:
                break
        if not solved:
            raise errors[0]
        python = min(solved, key=lambda python: len(lacking[python]))
        if python == PYTHONS[0] and allowed[1:]:
            reason = "as in envkit's stacks"
        elif python == allowed[0]:
            reason = "as asked for"
        elif without := lacking[allowed[0]]:
            reason = f"because there is no wheel of {first_few(without)} for {allowed[0]}"
        else:
            reason = f"because the packages cannot be solved for {allowed[0]}"
        return Outcome(python=python, python_reason=reason, pins=solved[python])

    def run_again(self, outcome: Outcome, more: Sequence[Pin]) -> Outcome:
        """Solve for the same Python, and keep the same versions where `more` allows them."""
        return replace(outcome, pins=self._solve(outcome.python, outcome.pins, more))

    def _allowed_pythons(self) -> list[str]:
        wishes = self.project.wishes
        pinned = [pin.spec for pin in wishes.of("conda") if pin.name == "python"]
        releases = {python: [f"{python}.{patch}" for patch in range(30)] for python in PYTHONS}
        allowed = [
            python
            for python, versions in releases.items()
            if any(
                version_satisfies("pip", version, wishes.python)
                and all(version_satisfies("conda", version, spec) for spec in pinned)
                for version in versions
            )
        ]
        if not allowed:
            asked = " and ".join(filter(None, [*pinned, wishes.python]))
            raise EnvkitError(
                f"the project asks for Python {asked}, and envkit locks for {PYTHONS[-1]} to {PYTHONS[-2]}. "
                "Choose one with --python"
            )
        return allowed

    def _requests(self, python: str) -> list[Pin]:
        """Return the PyPI requirements. What the project's code declares stands for that code, which is not built."""
        pins = self.project.wishes.of("pip")
        if self.project.declared:
            pins = [*(pin for pin in pins if not (pin.editable and local_path(pin.url))), *self.project.declared]
        return pins_for(Lock(pins=tuple(pins)), self.platform, python)

    def _solve(self, python: str, preferred: Sequence[Pin], more: Sequence[Pin]) -> list[Pin]:
        resolver = new_resolver(
            self.project.wishes, f"{python}.{_LAST_PATCH}", self.platform, self.settings, self.workspace
        )
        requests = [*self._requests(python), *more]
        constraints = [requirement_text(pin) for pin in requests if pin.optional]
        roots = [pin for pin in requests if not pin.optional]
        while roots:
            outcome = resolver.resolve(Question(requirements=roots, constraints=constraints, preferred=preferred))
            if outcome.ok:
                return resolver.answer()
            refuse_unreachable(outcome)
            failed = resolver.failed_build(outcome) if "torch" in outcome.output else None
            if failed and resolver.trust_stated_dependencies(failed):
                continue
            # The real solve can install torch for a setup.py that imports it. Here, torch stands for that package.
            others = [pin for pin in roots if not (failed and _is_same_package(pin, failed))]
            if others == roots:
                raise PipConflictError(outcome, self.settings, {})
            roots = [*others, Pin(manager="pip", name="torch")]
        return []

    @cached_property
    def _indexes(self) -> PackageIndexes:
        return PackageIndexes(self.project.wishes.pip_options)

    def _without_wheels(self, pins: Sequence[Pin], python: str) -> list[str]:
        """Return the releases that have wheels for Linux, but not for this Python. They would have to be compiled."""
        exact = [pin for pin in pins if pin.version and not pin.optional]
        unknown = [pin for pin in exact if (pin.key.name, pin.spec) not in self._wheels]
        indexes = self._indexes if unknown else None

        def wheels_of(pin: Pin) -> list[str]:
            urls = [pin.url] if pin.url or not indexes else [link.url for link in indexes.search(pin)[0]]
            return [
                name
                for name in map(file_name_of, urls)
                if re.search(r"(linux\w*_x86_64|linux\w*_aarch64|any)\.whl$", name)
            ]

        self._wheels.update(
            zip(((pin.key.name, pin.spec) for pin in unknown), thread_map(wheels_of, unknown), strict=True)
        )
        build = PythonBuild(python)
        return [
            f"{pin.name} {pin.version}"
            for pin in exact
            if (names := self._wheels[pin.key.name, pin.spec]) and not any(map(build.wheel_rank, names))
        ]


def _is_same_package(one: Pin, other: Pin) -> bool:
    return one.key == other.key or bool(one.url and other.url and location_key(one.url) == location_key(other.url))
