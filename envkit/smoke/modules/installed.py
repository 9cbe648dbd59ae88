"""Which package provides each module and file, and what each package requires."""

import filecmp
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from envkit.checks.facts import Facts
from envkit.environment.layers import path_files, venv_settings
from envkit.environment.manifest import RecordedFile
from envkit.environment.model import Package
from envkit.files import is_inside, list_folder, read_small
from envkit.packages.names import marker_environment, pypi_name
from envkit.packages.versions import NumericVersion

# A compiled module with no Python tag in its name is left out, because most such files are plain libraries.
_MODULE_FILE = re.compile(r"((?:[A-Za-z_]\w*/)*[A-Za-z_]\w*)\.(?:py|(?:cpython-[\w-]+|abi3)\.so)", re.ASCII)
_RUNS_CODE = re.compile(r"^import[ \t]", re.MULTILINE)
_EXTRA = re.compile(r"""\bextra\s*==\s*["']([^"']+)""")
_EXTRA_FOR_DEVELOPERS = re.compile(r"(dev|test|doc|lint|typ|check|bench|quality|cov)", re.IGNORECASE)


@dataclass(frozen=True)
class Needs:
    """The normalised names of the distributions that a package asks for."""

    required: frozenset[str]
    # Those that only an extra brings, apart from the extras for the package's own developers.
    optional: frozenset[str]


class PythonCopy(NamedTuple):
    path: str
    original: str


class Installed:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._inventory = facts, facts.inventory
        self.standard_library = facts.interpreter.standard_library
        self.python = f"Python {self._inventory.python}"
        self.distributions = self._inventory.visible_distributions
        self._files_by_record = {package.record: files for package, files in facts.recorded_files}
        self._needs: dict[str, Needs] = {}
        self._modules = {package.record: self._read_modules(package) for package in self.distributions}

    def modules_of(self, package: Package) -> dict[str, str]:
        """Return the path of each module of a distribution, by the module's full name."""
        return self._modules[package.record]

    def modules_without_distribution(self) -> dict[str, str]:
        """Return the path of each top-level module in site-packages that no distribution lists."""
        listed = {name.partition(".")[0] for name in self._providers}
        return {
            name: path
            for site in reversed(self._inventory.all_site_folders)
            for name in modules_in_folder(site)
            if name not in listed and not self.is_standard(name)
            for path in filter(os.path.isfile, (f"{site}/{name}.py", f"{site}/{name}/__init__.py"))
        }

    def provider_of(self, module: str) -> Package | None:
        """Return the distribution that has this module, or else the nearest package above it."""
        while module and module not in self._providers:
            module = module.rpartition(".")[0]
        return self._providers.get(module)

    def path_of(self, module: str) -> str | None:
        """Return the file that a distribution should have for exactly this module."""
        package = self._providers.get(module)
        return self.modules_of(package)[module] if package else None

    def named(self, word: str) -> Package | None:
        """Return the distribution that has this name, or that has a top-level module of this name."""
        return self._inventory.find("pip", pypi_name(word)) or self._providers.get(word)

    def owner_of(self, path: str) -> Package | None:
        """Return the package that installed a file. That is a distribution where there is one, or a conda package."""
        if owner := self._owners_of_modules.get(path):
            return owner
        return self._recorded[path][0] if path in self._recorded else None

    def package_around(self, path: str) -> Package | None:
        """Return the distribution in whose folders a file lies, whether or not it installed that file."""
        owners = (self._owners_of_modules.get(f"{folder}/__init__.py") for folder in PurePath(path).parents)
        return next(filter(None, owners), None)

    def installer_of(self, package: Package) -> Package:
        """Return the package to reinstall in order to restore this one."""
        return self._inventory.installer_of(package)

    def is_standard(self, module: str) -> bool:
        return module.partition(".")[0] in self._standard_names

    def is_in_standard_library(self, path: str) -> bool:
        return path.startswith("<frozen ") or (is_inside(path, self.standard_library) and "-packages/" not in path)

    @cached_property
    def startup_hooks(self) -> list[str]:
        """The files whose code Python runs as it starts. Those that belong to no package come first."""
        interpreter = self._facts.interpreter
        sites = [
            site for site in (*self._inventory.all_site_folders, interpreter.user_site) if site in interpreter.path
        ]
        hooks = [file for site in sites for file in path_files(site) if _RUNS_CODE.search(read_small(file))]
        for name in ("sitecustomize.py", "usercustomize.py"):
            hooks += [path for entry in interpreter.path if os.path.isfile(path := f"{entry}/{name}")][:1]
        return sorted(hooks, key=lambda hook: self.owner_of(hook) is not None)

    def is_altered(self, path: str) -> bool:
        """Tell whether a file is gone, or differs from the hash in its package's record."""
        if path not in self._recorded:
            return False
        recorded = self._recorded[path][1].sha256
        try:
            with open(path, "rb") as stream:
                return bool(recorded) and hashlib.sha256(stream.read()).hexdigest() != recorded
        except OSError:
            return True

    def is_stray(self, path: str) -> bool:
        """Tell whether a source file belongs to no package, and is not a part of Python."""
        in_editable = any(is_inside(path, _project_of(package)) for package in self.distributions if package.editable)
        is_known = self.owner_of(path) or self.is_in_standard_library(path) or in_editable
        return not is_known and os.path.isfile(path)

    def needs(self, package: Package) -> Needs:
        if package.record not in self._needs:
            self._needs[package.record] = _read_needs(package, self._inventory.python)
        return self._needs[package.record]

    def absent_requirements(self, package: Package) -> list[str]:
        """Return the names of the distributions and conda packages that a package requires, and that are not there."""
        installer = self.installer_of(package)
        specs = installer.depends if installer.manager == "conda" else ()
        present = {other.name for other in self._inventory.all_conda}
        from_conda = [name for spec in specs if (name := spec.partition(" ")[0]) not in present]
        return [*(name for name in self.needs(package).required if not self.named(name)), *from_conda]

    def is_required_by_another(self, package: Package) -> bool:
        return any(package.key.name in self.needs(other).required for other in self.distributions)

    @cached_property
    def outdated_python_copy(self) -> PythonCopy | None:
        """The Python of a venv that was made with --copies, if it differs from the one that it was copied from."""
        target = self._facts.target
        if not target.is_venv or os.path.islink(target.python):
            return None
        home = venv_settings(target.prefix).get("home", "")
        series = NumericVersion.parse(self._inventory.python).series
        original = next(filter(os.path.isfile, (f"{home}/python{series}", f"{home}/python3")), None)
        if not original or filecmp.cmp(original, target.python, shallow=False):
            return None
        return PythonCopy(str(target.python), original)

    @cached_property
    def _providers(self) -> dict[str, Package]:
        return {name: package for package in reversed(self.distributions) for name in self.modules_of(package)}

    @cached_property
    def _owners_of_modules(self) -> dict[str, Package]:
        return {path: package for package in self.distributions for path in self.modules_of(package).values()}

    @cached_property
    def _recorded(self) -> dict[str, tuple[Package, RecordedFile]]:
        return {file.path: (package, file) for package, files in self._facts.recorded_files for file in files}

    @cached_property
    def _standard_names(self) -> set[str]:
        interpreter = self._facts.interpreter
        on_disk = [
            *modules_in_folder(self.standard_library),
            *modules_in_folder(f"{self.standard_library}/lib-dynload"),
        ]
        return {*interpreter.standard_modules, *interpreter.built_in_modules, *on_disk}

    def _read_modules(self, package: Package) -> dict[str, str]:
        site = os.path.dirname(package.record)
        if package.editable:
            project = _project_of(package)
            added = [entry for entry in self._facts.interpreter.path if is_inside(entry, project)]
            return _unlisted_modules(package, [*added, f"{project}/src", project, site])
        files = self._files_by_record.get(self.installer_of(package).record, [])
        paths = [file.path for file in files]
        listed: dict[str, str] = {}
        # A .pth file can put a folder inside site-packages on the import path. Its modules are then named from there.
        for entry in (entry for entry in self._facts.interpreter.path if entry.startswith(f"{site}/")):
            listed |= _modules_among(paths, entry)
            paths = [path for path in paths if not path.startswith(f"{entry}/")]
        listed |= _modules_among(paths, site)
        return listed if listed or package.lists_its_files else _unlisted_modules(package, [package.record, site])


def modules_in_folder(folder: str) -> list[str]:
    """Return the names of the modules and regular packages directly in a folder."""
    names = (
        match[1] if (match := _MODULE_FILE.fullmatch(name)) else name
        for name in list_folder(folder)
        if _MODULE_FILE.fullmatch(name) or (name.isidentifier() and os.path.isfile(f"{folder}/{name}/__init__.py"))
    )
    return sorted(names)


def _modules_among(paths: Iterable[str], site: str) -> dict[str, str]:
    start = len(site) + 1
    matches = (_MODULE_FILE.fullmatch(path, start) for path in paths if path.startswith(f"{site}/"))
    found = {match[1].removesuffix("/__init__").replace("/", "."): match.string for match in matches if match}
    return {name: found[name] for name in sorted(found) if name != "__init__"}


def _project_of(package: Package) -> str:
    return unquote(urlsplit(package.url).path) or package.record


def _unlisted_modules(package: Package, folders: list[str]) -> dict[str, str]:
    """Return the modules of an editable install, or of a package with no list of files, as they lie in `folders`."""
    declared = [name for name in read_small(f"{package.record}/top_level.txt").split() if name.isidentifier()]
    guessed = {package.name.replace("-", "_"), package.key.name.replace("-", "_")}
    modules: dict[str, str] = {}
    for name in declared or sorted(guessed):
        found = next(filter(None, (_modules_among(_top_files(folder, name), folder) for folder in folders)), {})
        # An editable install may map its declared name to a folder of any name, so only the import can tell.
        modules |= found or ({name: ""} if declared and package.editable else {})
    return modules


def _top_files(folder: str, name: str) -> Iterator[str]:
    """Yield the files of a top-level module, and of the modules directly inside it."""
    candidates = [f"{folder}/{name}.py"]
    if os.path.isfile(f"{folder}/{name}/__init__.py"):
        for entry in list_folder(f"{folder}/{name}"):
            candidates += [f"{folder}/{name}/{entry}", f"{folder}/{name}/{entry}/__init__.py"]
    return filter(os.path.isfile, candidates)


def _read_needs(package: Package, python: str) -> Needs:
    required, optional = set(), set()
    for line in package.depends if package.manager == "pip" else ():
        # Most lines belong to an extra. Only their names matter, and parsing them in full would be slow.
        if extra := _EXTRA.search(line):
            if not _EXTRA_FOR_DEVELOPERS.match(extra[1]):
                optional.add(pypi_name(re.split(r"[^\w.-]", line.strip())[0]))
            continue
        try:
            requirement = Requirement(line)
            if not requirement.marker or requirement.marker.evaluate(marker_environment(python)):
                required.add(pypi_name(requirement.name))
        except (InvalidRequirement, ValueError):
            continue  # The static checks report metadata that cannot be read.
    return Needs(frozenset(required), frozenset(optional - required))
