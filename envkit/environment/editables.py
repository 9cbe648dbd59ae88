"""Where Python finds the modules of an editable install. Its start-up hooks are read, and never run."""

import ast
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from envkit.environment.import_path import COMMON_NAMES
from envkit.environment.layers import folders_in_path_file
from envkit.environment.manifest import RecordedFile
from envkit.environment.model import Package
from envkit.files import list_folder, read_small
from envkit.locks.pip_spec import local_path

# setuptools writes an import hook with this table, from each module's name to its path without an ending.
_MAPPING = re.compile(r"^MAPPING\b[^=\n]*= (\{.*\})$", re.MULTILINE)
_IMPORT_LINE = re.compile(r"^import[ \t]", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Editable:
    package: Package
    source: str
    # Each module, with the folder or file in which the install finds it. None if it finds none.
    modules: dict[str, str | None]

    def compiled_files(self) -> list[RecordedFile]:
        """Return the shared libraries among the modules. They were built in place, so no record lists them."""
        places = [place for place in self.modules.values() if place]
        inside = [f"{folder}/{name}" for place in places for folder, _, names in os.walk(place) for name in names]
        return [RecordedFile(path) for path in (*places, *inside) if re.search(r"\.so(\.\d+)*$", path)]


def read_editables(recorded: Sequence[tuple[Package, list[RecordedFile]]]) -> list[Editable]:
    """Return the editable installs whose source folder exists. With an unknown import hook, `modules` is empty."""
    return [
        Editable(package=package, source=str(source), modules=_modules(package, str(source), files))
        for package, files in recorded
        if package.editable and (source := local_path(package.url)) and os.path.isdir(source)
    ]


def _modules(package: Package, source: str, files: Sequence[RecordedFile]) -> dict[str, str | None]:
    hooks = [file.path for file in files if file.path.endswith(".pth")]
    metadata = package.record
    if package.record.endswith(".egg-link"):
        hooks = [f"{os.path.dirname(package.record)}/easy-install.pth"]
        metadata = next((f"{source}/{name}" for name in list_folder(source) if name.endswith(".egg-info")), source)
    elif finder := next((file.path for file in files if re.search(r"/__editable__\w+_finder\.py$", file.path)), None):
        mapping = _read_mapping(finder).items()
        return {name: module_in(*os.path.split(path)) for name, path in mapping if name not in COMMON_NAMES}
    elif not hooks or any(_IMPORT_LINE.search(read_small(hook)) for hook in hooks):
        return {}
    folders = [folder for hook in hooks for folder in folders_in_path_file(hook)]
    names = read_small(f"{metadata}/top_level.txt").split()
    # Only setuptools lists the modules. Other tools' default is a module that is named after the project.
    if not names and find_in_source(source, guess := package.key.name.replace("-", "_")):
        names = [guess]
    return {
        name: next(filter(None, (module_in(folder, name) for folder in folders)), None)
        for name in names
        if name.isidentifier() and name not in COMMON_NAMES
    }


def hooked_modules(sites: Sequence[str]) -> list[str]:
    """Return the top-level modules that the import hooks of setuptools' editable installs provide."""
    names = ((site, name) for site in sites for name in list_folder(site))
    finders = [f"{site}/{name}" for site, name in names if re.fullmatch(r"__editable__.*finder\.py", name)]
    return [module.partition(".")[0] for finder in finders for module in _read_mapping(finder)]


def _read_mapping(finder: str) -> dict[str, str]:
    match = _MAPPING.search(read_small(finder))
    try:
        return {str(name): str(path) for name, path in ast.literal_eval(match[1]).items()} if match else {}
    except (ValueError, SyntaxError, TypeError, AttributeError):
        return {}


def module_in(folder: str, name: str) -> str | None:
    """Return the folder or file of a module. Moving a package leaves a folder with only bytecode, which is none."""
    if set(list_folder(f"{folder}/{name}")) - {"__pycache__"}:
        return f"{folder}/{name}"
    files = (file for file in list_folder(folder) if file.startswith(f"{name}.") and file.endswith((".py", ".so")))
    return next((f"{folder}/{file}" for file in files), None)


def find_in_source(source: str, name: str) -> str | None:
    """Return a top-level module in one of the places where projects keep them."""
    places = (module_in(f"{source}{folder}", name) for folder in ("/src", "/python", "/lib", ""))
    return next((p for p in places if p and (os.path.isfile(p) or os.path.isfile(f"{p}/__init__.py"))), None)
