"""What uv and pip-tools have in common: the question that they are asked, and the file that they answer with."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from envkit import process
from envkit.build.previous_lock import Settings
from envkit.build.solve.workspace import Workspace
from envkit.environment.target import Target
from envkit.locks import stacks
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import requirement_text
from envkit.locks.reading import read_lock
from envkit.packages.names import pypi_name
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion

TIMEOUT = 3600
TOOLS_FILE, CONSTRAINTS_FILE, ANSWER_FILE = "build-tools.in", "constraints.txt", "requirements.txt"
_VIA = re.compile(r"\s#\s*via (.*)")


@dataclass(frozen=True, kw_only=True)
class Question:
    requirements: Sequence[Pin]
    # What the packages that have no wheel need for their builds.
    build_tools: Sequence[Pin] = ()
    constraints: Sequence[str] = ()
    # These versions are chosen wherever they cause no conflict, unless their names are in `upgrade`.
    preferred: Sequence[Pin] = ()
    upgrade: Collection[str] = ()
    # The packages whose setup.py imports torch, and an environment with torch in which to run it.
    needing_torch: Sequence[Pin] = ()
    build_environment: Target | None = None


@dataclass(frozen=True, kw_only=True)
class Resolver(ABC):
    # The spec's channels and pip options count. Its pins do not.
    requested: Lock
    python: str
    platform: Platform
    settings: Settings
    workspace: Workspace

    @abstractmethod
    def resolve(self, question: Question) -> process.Outcome:
        """Run the resolver. After a success, `answer` gives the pins."""

    @abstractmethod
    def failed_build(self, outcome: process.Outcome) -> Pin | None:
        """Return the package whose setup.py made the resolver fail, if that was the cause."""

    @abstractmethod
    def source_folder(self, pin: Pin) -> Path | None:
        """Return the unpacked source of a package that has no fitting wheel, if the resolver has fetched it."""

    def trust_stated_dependencies(self, pin: Pin) -> bool:
        """From now on, take the dependencies that the pin's sdist states, and do not run it. Tell if that worked."""
        return False

    def with_hashes(self, pins: Sequence[Pin]) -> list[Pin]:
        """Return the pins with all that makes them exact."""
        return list(pins)

    @cached_property
    def folder(self) -> Path:
        return self.workspace.new_folder()

    @property
    def minor(self) -> str:
        return str(NumericVersion.parse(self.python).series)

    def write(self, name: str, lines: Iterable[str]) -> None:
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def write_question(self, question: Question) -> None:
        requirements = [requirement_text(replace(pin, options=())) for pin in question.requirements]
        self.write(stacks.PIP_SPEC, [*self.requested.pip_options, *requirements])
        self.write(TOOLS_FILE, map(requirement_text, question.build_tools))
        self.write(CONSTRAINTS_FILE, question.constraints)
        # Both resolvers prefer the versions that are already in their output file.
        self.write(ANSWER_FILE, (requirement_text(replace(pin, options=())) for pin in question.preferred))

    def answer(self) -> list[Pin]:
        """Return the resolved pins, each with what asked for it."""
        lines = (self.folder / ANSWER_FILE).read_text(encoding="utf-8").split("\n")
        pins = []
        for pin in read_lock(self.folder / ANSWER_FILE).pins:
            # The comment is at the end of the requirement, which may be continued over many lines.
            comments = (_VIA.search(line) for line in lines[(pin.line or 1) - 1 :])
            askers = next((match[1].split(", ") for match in comments if match), [])
            via = {_asker(text) for text in askers if not text.startswith("-c ")}
            pins.append(replace(pin, via=tuple(sorted(via)), file=None, line=None))
        return pins


def _asker(text: str) -> str:
    return Path(text.removeprefix("-r ")).name if text.startswith("-r ") else pypi_name(text.split()[0])
