"""Solving the PyPI packages of a spec, for the stack's Python and on top of what conda provides."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

from envkit import process
from envkit.build.previous_lock import Settings
from envkit.build.solve.interpreter import install
from envkit.build.solve.pip_tools import PipTools
from envkit.build.solve.provided import Provided, open_packages, provided_by
from envkit.build.solve.resolver import TOOLS_FILE, Question, Resolver
from envkit.build.solve.uv import Uv
from envkit.build.solve.workspace import Workspace
from envkit.build.spec import read_pyproject
from envkit.environment.target import Target
from envkit.errors import EnvkitError
from envkit.files import read_small
from envkit.locks.by_platform import python_of
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import is_project, local_path, pin_from_requirement, requirement_text
from envkit.packages.names import PackageKey, pypi_name
from envkit.packages.platforms import Platform

_log = logging.getLogger(__name__)
# The setup.py of packages such as flash-attn imports these without declaring them.
_BUILD_IMPORTS = ("torch", "numpy", "ninja", "packaging", "psutil")
_UNREACHABLE = re.compile(r"error sending request for url|Git operation failed|git clone .* did not run successfully")
_IMPORTS_TORCH = re.compile(r"^(import|from) torch\b", re.MULTILINE)


class UnreachableError(EnvkitError):
    """An index or a repository does not answer. Another set of pins would fail in the same way."""

    def __init__(self, outcome: process.Outcome) -> None:
        advice = "Run this on a machine that reaches that address, or name a mirror or a local copy in its place."
        super().__init__("\n  ".join(["PyPI's packages cannot be fetched:", *_explanation(outcome)[:12], advice]))


def refuse_unreachable(outcome: process.Outcome) -> None:
    if _UNREACHABLE.search(outcome.output):
        raise UnreachableError(outcome)


class PipConflictError(EnvkitError):
    """The resolver found no set of PyPI packages that meets the spec."""

    def __init__(self, outcome: process.Outcome, settings: Settings, provided: Mapping[str, Provided]) -> None:
        explanation = _explanation(outcome)
        words = {pypi_name(word) for word in re.findall(r"\w[\w.-]*\w", " ".join(explanation))}
        # The packages of conda's that the explanation mentions.
        self.involved = [item for name, item in provided.items() if name in words]
        day = f" as of {settings.exclude_newer}" if settings.exclude_newer else ""
        lines = [f"PyPI's packages cannot be solved{day}:", *explanation]
        if self.involved:
            labels = ", ".join(f"{item.name} {item.version}" for item in self.involved)
            command = f"envkit add --conda '{self.involved[0].conda_name}<VERSION'"
            lines.append(f"conda provides {labels}. To have it provide another, give the range, as in: {command}")
        else:
            lines.append("Correct, loosen or remove the packages that are named above.")
        super().__init__("\n  ".join(lines))


def new_resolver(
    requested: Lock, python: str, platform: Platform, settings: Settings, workspace: Workspace
) -> Resolver:
    kind = Uv if settings.resolver == "uv" else PipTools
    return kind(requested=requested, python=python, platform=platform, settings=settings, workspace=workspace)


@dataclass(frozen=True, kw_only=True)
class PipSolver:
    requested: Lock
    conda_pins: Sequence[Pin]
    platform: Platform
    settings: Settings
    workspace: Workspace

    def solve(self, previous: Sequence[Pin], upgrade: Collection[str], *, is_conda_new: bool) -> list[Pin]:
        """Return the pins of the PyPI packages that conda does not provide, including the tools that build them."""
        resolver, requests = self._resolver, self.requested.of("pip")
        stubs = [item.write_stub(resolver.folder) for item in self._provided.values()]
        question = Question(
            requirements=[pin for pin in requests if not pin.optional],
            constraints=[*filter(None, stubs), *(requirement_text(pin) for pin in requests if pin.optional)],
            preferred=[pin for pin in previous if pin.key.name not in self._provided],
            upgrade=upgrade,
        )
        last = {pin.key for pin in previous if pin.built_last}
        for pin in previous:
            if pin.built_last:
                resolver.trust_stated_dependencies(pin)
        while True:
            if not (outcome := resolver.resolve(question)).ok:
                refuse_unreachable(outcome)
                failed = resolver.failed_build(outcome)
                question = self._after_failure(question, outcome, failed)
                last |= {failed.key} if failed and "torch" in outcome.output else set()
                continue
            pins = resolver.with_hashes([pin for pin in resolver.answer() if pin.key.name not in self._provided])
            sources = {pin: folder for pin in pins if (folder := self._source_folder(pin))}
            tools = self._build_tools(sources)
            if not (more := [tool for tool in tools if tool not in question.build_tools]):
                break
            _log.info("solving again, with these build tools: %s", ", ".join(tool.name for tool in more))
            question = replace(question, build_tools=[*question.build_tools, *more])
        known = set() if is_conda_new else {(pin.key, pin.version) for pin in previous}
        self._refuse_overwriting([pin for pin in pins if (pin.key, pin.version) not in known])
        last |= {pin.key for pin, folder in sources.items() if _IMPORTS_TORCH.search(read_small(folder / "setup.py"))}
        options = {pin.key: pin.options for pin in question.requirements}
        builds = {tool.key: built for tool, built in tools.items()}
        return [
            replace(
                pin,
                built_last=pin.key in last or is_project(pin),
                options=options.get(pin.key, ()),
                via=(*(name for name in pin.via if name != TOOLS_FILE), *builds.get(pin.key, ())),
            )
            for pin in pins
        ]

    @cached_property
    def _provided(self) -> dict[str, Provided]:
        return provided_by(self.conda_pins, self.workspace)

    @cached_property
    def _resolver(self) -> Resolver:
        return new_resolver(self.requested, python_of(self.conda_pins), self.platform, self.settings, self.workspace)

    @cached_property
    def _uv(self) -> Uv:
        """uv, as an installer."""
        return Uv(**{field.name: getattr(self._resolver, field.name) for field in fields(Resolver)})

    def _source_folder(self, pin: Pin) -> Path | None:
        path = local_path(pin.url)
        return path if path and path.is_dir() else self._resolver.source_folder(pin)

    def _after_failure(self, question: Question, outcome: process.Outcome, failed: Pin | None) -> Question:
        """Return what to ask next if a package imports torch even to list its dependencies. Otherwise, raise."""
        needs_torch = failed and "torch" in outcome.output
        if not failed or not needs_torch or failed.key in {pin.key for pin in question.needing_torch}:
            raise PipConflictError(outcome, self.settings, {} if failed else self._provided)
        if self._resolver.trust_stated_dependencies(failed):
            return question
        if self.platform != Platform.host():
            raise EnvkitError(
                f"{failed.name or failed.url} imports torch to list its dependencies. "
                f"Lock it on a {self.platform} machine"
            )
        self.workspace.progress(
            f"installing torch, because {failed.name or failed.url} imports it to list its dependencies"
        )
        environment = question.build_environment or self._environment_with_torch(question)
        return replace(question, needing_torch=[*question.needing_torch, failed], build_environment=environment)

    def _environment_with_torch(self, question: Question) -> Target:
        """Install conda's packages and what build scripts import, in the versions of the spec or the previous lock."""
        environment = Target(prefix=self.workspace.new_folder() / "base")
        install(environment, self.conda_pins, self.workspace)
        wanted = [pin for pin in question.requirements if pin.key.name in _BUILD_IMPORTS]
        locked = [
            pin for pin in question.preferred if pin.key.name == "torch" and pin.key not in {w.key for w in wanted}
        ]
        self._uv.install(environment, [*map(requirement_text, wanted + locked), *_BUILD_IMPORTS])
        return environment

    def _build_tools(self, sources: Mapping[Pin, Path]) -> dict[Pin, list[str]]:
        """Return the sources' build requirements, and what each is for. Locking them makes builds repeatable."""
        tools: dict[Pin, list[str]] = {}
        for pin, folder in sources.items():
            for tool in _build_requirements(folder, editable=pin.editable):
                if tool.key.name not in self._provided:
                    # The version ranges were written for isolated builds, and may conflict in one environment.
                    tools.setdefault(replace(tool, spec=""), []).append(f"the build of {pin.name or _name_of(folder)}")
        return tools

    def _refuse_overwriting(self, pins: Sequence[Pin]) -> None:
        """Raise EnvkitError if a PyPI package would overwrite a file of the conda package with the same name.

        For example, conda's ninja has no Python metadata. pip does not see it, and would replace its bin/ninja.
        """
        conda = {pypi_name(pin.name): pin for pin in self.conda_pins}
        for pin in pins:
            if (namesake := conda.get(pin.key.name)) and pin.version:
                trial = self._uv.unpack_wheel(pin)
                files = open_packages([namesake], self.workspace)[0].manifest.files
                if shared := [file.path for file in files if os.path.isfile(trial / file.path)]:
                    raise OverwriteError(pin, namesake, shared[0])


class OverwriteError(EnvkitError):
    def __init__(self, pin: Pin, namesake: Pin, path: str) -> None:
        self.conda_name = namesake.name
        super().__init__(
            f"PyPI's {pin.name} {pin.version} is needed, and would overwrite {path} of conda's {namesake.name}. "
            f"Remove conda's {namesake.name}, or the package that needs it, from the spec"
        )


def _name_of(project: Path) -> str:
    return str(read_pyproject(project / "pyproject.toml").get("project", {}).get("name", "a local project"))


def _build_requirements(project: Path, *, editable: bool) -> Iterator[Pin]:
    for text in read_pyproject(project / "pyproject.toml").get("build-system", {}).get("requires", []):
        tool = pin_from_requirement(text, project)
        yield tool
        # hatchling asks for `editables` only during an editable build, so no pyproject.toml lists it.
        if editable and tool.key == PackageKey("pip", "hatchling"):
            yield Pin(manager="pip", name="editables")


def _explanation(outcome: process.Outcome) -> list[str]:
    """Return the resolver's own words. pip-compile puts its progress before them, and a traceback after them."""
    errors = re.search(r"^\s*ERROR: .*?(?=^Traceback|\Z)", outcome.output, re.MULTILINE | re.DOTALL)
    is_pips = errors and "piptools" in outcome.output
    return list(process.last_lines(errors[0], 15) if errors and is_pips else outcome.tail(30))
