"""What pyproject.toml, setup.cfg and Pipfile share: a project's direct dependencies, with its groups and extras."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from envkit.errors import InputError
from envkit.files import read_text
from envkit.locks.formats.dependency_groups import MAIN, chosen_extras, chosen_groups, describe_selection, marker_holds
from envkit.locks.formats.requirements import MAX_INCLUDED_FILES, read_lines
from envkit.locks.lock_file import LockFile
from envkit.locks.model import Coverage, Lock, Pin, UnreadableLine, cannot_vouch
from envkit.locks.pip_spec import pin_from_requirement
from envkit.packages.names import pypi_name

# A quoted string, a key, or a whole line: the forms in which these files write a dependency.
_WRITTEN_FORMS = (r'"([^"]*)"', r"'([^']*)'", r"^([\w.-]+) *=", r"^(.+)")


class Group(NamedTuple):
    """Stands for all the dependencies of a group. The project's ordinary dependencies are the group `MAIN`."""

    name: str


class Extra(NamedTuple):
    """Stands for all the dependencies of an extra."""

    name: str


class ListedIn(NamedTuple):
    """Stands for the requirements in another file, whose path is relative to the project."""

    path: str


class Computed(NamedTuple):
    """Stands for dependencies that only the project's build knows. envkit never runs that."""

    setting: str


# Text is a requirement of PEP 508.
Dependency = str | Pin | UnreadableLine | Group | Extra | ListedIn | Computed


@dataclass(kw_only=True)
class Project:
    """What a project declares. The names of its groups and extras are normalised."""

    name: str = ""
    # The Python versions that the project supports, such as ">=3.10".
    python: str = ""
    groups: dict[str, list[Dependency]] = field(default_factory=lambda: {MAIN: []})
    extras: dict[str, list[Dependency]] = field(default_factory=dict)

    def add_to_group(self, name: str, dependencies: Iterable[Dependency]) -> None:
        self.groups.setdefault(pypi_name(name), []).extend(dependencies)

    def add_to_extra(self, name: str, dependencies: Iterable[Dependency]) -> None:
        self.extras.setdefault(pypi_name(name), []).extend(dependencies)


class NoPackagesError(InputError):
    def __init__(self, file: str, advice: str, python: str) -> None:
        super().__init__(file, f"lists no packages to compare. {advice}")
        # The Python versions that the project supports.
        self.python = python


def lock_of_project(project: Project, source: LockFile, format_name: str) -> Lock:
    """Return the project's dependencies, and those of the groups and extras that the user chose."""
    groups = chosen_groups(source, source.choice.groups, project.groups) - {MAIN}
    extras = chosen_extras(source, source.choice.extras, project.extras)
    walk = _Walk(project, source, extras)
    walk.follow([Group(MAIN), *map(Group, sorted(groups)), *map(Extra, sorted(extras))])
    gaps = [
        f"The project's build computes its {setting}, so those were not compared. "
        "Once the project is installed, envkit doctor checks them."
        for setting in walk.computed
    ]
    if not walk.pins and not walk.unreadable:
        raise NoPackagesError(source.name, " ".join(gaps) or _other_parts(project), project.python)
    try:
        for alternative in project.python.split("|"):
            SpecifierSet(alternative)
    except ValueError:
        walk.unreadable.append(
            UnreadableLine(source.name, None, project.python, "it is not a range of Python versions")
        )
        project = replace(project, python="")
    return Lock(
        sources=(describe_selection(source, format_name, groups, extras),),
        pins=tuple(dict.fromkeys(walk.pins)),
        # Even if every version is exact, the dependencies of these packages are not listed.
        pip=Coverage.PARTIAL,
        installable=False,
        python=project.python,
        unreadable_lines=tuple(walk.unreadable),
        caveats=tuple(cannot_vouch(source.name, gap) for gap in gaps),
    )


def _other_parts(project: Project) -> str:
    parts = {"--group": sorted(project.groups.keys() - {MAIN}), "--extra": sorted(project.extras)}
    offers = [f"{option} with one of {', '.join(names)}" for option, names in parts.items() if names]
    return f"Give {', or '.join(offers)}." if offers else "Name the project's lock or requirements file."


class _Walk:
    """Collects the pins that apply on this machine. Each group, extra and file is followed once, so loops end."""

    def __init__(self, project: Project, source: LockFile, extras: set[str]) -> None:
        self.pins: list[Pin] = []
        self.unreadable: list[UnreadableLine] = []
        self.computed: list[str] = []
        self._project, self._source, self._extras = project, source, extras
        self._lines = _lines_of_dependencies(source.text)
        self._files = 0

    def follow(self, start: Iterable[Dependency]) -> None:
        waiting = list(start)
        seen = set()
        for dependency in waiting:
            # Named tuples of different types are equal if their fields are.
            if (identity := (type(dependency), dependency)) not in seen:
                seen.add(identity)
                waiting.extend(self._expand(dependency))

    def _expand(self, dependency: Dependency) -> Iterator[Dependency]:
        """Record the dependency, or yield those that it stands for."""
        match dependency:
            case str():
                yield self._parsed(dependency)
            case Group(name) if pypi_name(name) not in self._project.groups:
                yield UnreadableLine(self._source.name, None, name, f"the project has no group '{name}'")
            case Group(name):
                yield from self._project.groups[pypi_name(name)]
            case Extra(name):
                # pip only warns about an extra that does not exist.
                yield from self._project.extras.get(pypi_name(name), ())
            case ListedIn(path):
                yield from self._listed_in(path)
            case Computed(setting):
                self.computed.append(setting)
            case UnreadableLine():
                self.unreadable.append(dependency)
            case Pin() if self._keeps_marker(dependency) or marker_holds(dependency.marker, self._source, self._extras):
                marker = dependency.marker if self._keeps_marker(dependency) else ""
                if not dependency.url and pypi_name(dependency.name) == pypi_name(self._project.name):
                    # A project that requires itself, as in all = ["mine[a,b]"], means those extras.
                    yield from map(Extra, dependency.extras)
                else:
                    line = dependency.line or self._lines.get(dependency.name)
                    self.pins.append(
                        replace(dependency, marker=marker, file=dependency.file or self._source.name, line=line)
                    )

    def _keeps_marker(self, pin: Pin) -> bool:
        """A project that is to be solved has no Python yet, so the resolver must judge the marker."""
        return self._source.is_spec and "extra" not in pin.marker

    def _parsed(self, text: str) -> Pin | UnreadableLine:
        line = self._lines.get(text)
        requirement = text.partition(" #")[0].strip()
        try:
            # PDM allows an editable install in a group.
            editable = requirement.startswith("-e ")
            pin = pin_from_requirement(requirement.removeprefix("-e "), self._source.folder, editable=editable)
        except ValueError as error:
            return UnreadableLine(self._source.name, line, text, str(error))
        return replace(pin, line=line)

    def _listed_in(self, name: str) -> Iterator[Dependency]:
        path = self._source.folder / name
        if not os.path.isfile(path):
            raise InputError(self._source.name, f"takes its dependencies from {path}, which is not a file")
        self._files += 1
        if self._files > MAX_INCLUDED_FILES:
            raise InputError(self._source.name, f"includes too many other files; the limit is {MAX_INCLUDED_FILES}")
        listed = replace(self._source, name=str(path), text=read_text(path), folder=path.parent)
        lock = read_lines(enumerate(listed.text.split("\n"), 1), listed)
        yield from lock.pins
        yield from lock.unreadable_lines


def _lines_of_dependencies(text: str) -> dict[str, int]:
    """Return the line of each string that the file has on only one line. The parsers give no positions."""
    found = {
        (written, number)
        for number, line in enumerate(map(str.strip, text.split("\n")), 1)
        if not line.startswith("#")
        for form in _WRITTEN_FORMS
        for written in re.findall(form, line)
    }
    counts = Counter(written for written, _ in found)
    return {written: number for written, number in found if counts[written] == 1}
