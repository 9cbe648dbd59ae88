"""Reading a spec: environment.in.yml and requirements.in."""

import difflib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli

from envkit.errors import EnvkitError, InputError
from envkit.files import read_small, read_text
from envkit.locks import stacks
from envkit.locks.conda_spec import spec_text
from envkit.locks.formats.environment_yml import EnvironmentYml, variables_in
from envkit.locks.formats.requirements import read_lines
from envkit.locks.lock_file import LockFile
from envkit.locks.model import Choice, Lock, merge
from envkit.locks.pip_spec import local_path, requirement_text
from envkit.locks.writing import GENERATED_MARK, digest
from envkit.packages.platforms import Platform
from envkit.yamlfile import line_of

PLATFORMS = ("linux-64", "linux-aarch64", "linux-ppc64le", "osx-64", "osx-arm64", "win-64")
# `prefix` is what `conda env export` adds. It says nothing about the packages.
_KEYS = ("name", "channels", "dependencies", "variables", "platforms", "prefix")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The hand-written files that say which packages a stack should have.

    A spec holds their text, so that a change can be solved before anything is written.
    """

    conda_file: Path
    conda_text: str
    pip_text: str = ""

    @property
    def folder(self) -> Path:
        return self.conda_file.parent

    @property
    def pip_file(self) -> Path:
        return self.folder / stacks.PIP_SPEC

    @property
    def name(self) -> str:
        return str(self._document.get("name") or self.folder.absolute().name)

    @property
    def platforms(self) -> list[Platform]:
        """The platforms that the spec lists. Most specs list none."""
        names = self._list("platforms")
        for name in names:
            if name not in PLATFORMS:
                cause = f"'{name}' is not a platform. Choose from {', '.join(PLATFORMS)}"
                raise InputError(self.conda_file, cause, line_of(name))
        return [Platform.parse(name) for name in dict.fromkeys(names)]

    @property
    def warnings(self) -> list[str]:
        """A sentence for each key that means nothing to envkit."""
        return [
            f"{self.conda_file}:{self._line_of_key(key)}: '{key}' is ignored, and will not be in the lock"
            for key in self._document
            if key not in _KEYS
        ]

    def requested(self, platform: Platform | None = None) -> Lock:
        """Return what the spec asks for on a platform, by default this one. Raise InputError for any mistake."""
        platform = platform or Platform.host()
        self._refuse_mistaken_keys()
        conda_source = replace(self._conda_source, platform=platform)
        pip_source = replace(conda_source, name=str(self.pip_file), text=self.pip_text)
        conda = EnvironmentYml().read(conda_source)
        pip = read_lines(enumerate(self.pip_text.split("\n"), 1), pip_source)
        sources = (f"{self.conda_file} (conda environment)", f"{self.pip_file} (requirements)")
        lock = replace(merge([conda, pip]), sources=sources if self.pip_text else sources[:1])
        if lock.unreadable_lines:
            raise lock.unreadable_lines[0].as_error()
        if not lock.of("conda"):
            raise InputError(self.conda_file, "lists no conda package. It must list at least python")
        # The compiler's C library has the platform in its name. One line of the spec stands for each platform's own.
        pins = [replace(pin, name=re.sub(r"^sysroot_linux-\w+", f"sysroot_{platform}", pin.name)) for pin in lock.pins]
        return replace(lock, pins=tuple(pins))

    def digest(self, platform: Platform) -> str:
        """Return a hash of what the spec asks for. Comments, line order and the folder's location do not affect it."""
        requested = self.requested(platform)
        lines = [f"channel {index} {name}" for index, name in enumerate(requested.channels)]
        lines += [spec_text(pin) for pin in requested.of("conda")]
        lines += [f"variable {name}={value}" for name, value in requested.variables]
        for pin in requested.of("pip"):
            lines.append(f"pip {pin.optional} {requirement_text(pin, self.folder.absolute())}")
            if project := local_path(pin.url):
                lines += _declared_dependencies(project)
        return digest([*lines, *requested.pip_options])

    def changed_files(self) -> dict[Path, str]:
        """Return the texts that are not yet on disk."""
        texts = {self.conda_file: self.conda_text, self.pip_file: self.pip_text}
        return {path: text for path, text in texts.items() if text != (read_text(path) if path.exists() else "")}

    @cached_property
    def _conda_source(self) -> LockFile:
        return LockFile(
            name=str(self.conda_file),
            text=self.conda_text,
            folder=self.folder,
            platform=Platform.host(),
            python="",
            choice=Choice(),
            is_spec=True,
        )

    @property
    def _document(self) -> dict[str, Any]:
        return self._conda_source.yaml_mapping

    def _line_of_key(self, key: str) -> int | None:
        match = re.search(rf"""^[ \t]*["']?{re.escape(key)}["']?[ \t]*:""", self.conda_text, re.MULTILINE | re.I)
        return self.conda_text.count("\n", 0, match.start()) + 1 if match else None

    def _list(self, key: str) -> list[str]:
        value = self._document.get(key) or []
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise InputError(
                self.conda_file, f"'{key}' must be a list, with '- ' before each name", self._line_of_key(key)
            )
        return value

    def _refuse_mistaken_keys(self) -> None:
        for key in self._document.keys() - _KEYS:
            if key == "pip":
                cause = f"'pip' has no meaning at the top level. Move its packages to {stacks.PIP_SPEC}"
                raise InputError(self.conda_file, cause, self._line_of_key(key))
            if meant := difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.8):
                cause = f"'{key}' is not a key of an environment file. Write '{meant[0]}'"
                raise InputError(self.conda_file, cause, self._line_of_key(key))
        if "dependencies" not in self._document:
            raise InputError(self.conda_file, "has no 'dependencies:' list. It must list at least python")
        self._list("channels")
        variables = self._document.get("variables") or {}
        if not isinstance(variables, dict):
            cause = "'variables' must be a mapping, with one 'NAME: value' on each line"
            raise InputError(self.conda_file, cause, self._line_of_key("variables"))
        for name in variables.keys() - dict(variables_in(variables)).keys():
            cause = f"'{name}' cannot be set. A variable has a name of letters, digits and _, and a single value"
            raise InputError(self.conda_file, cause, self._line_of_key(name))


def _declared_dependencies(project: Path) -> list[str]:
    """Return the text that declares a local project's dependencies. A change to it makes the lock stale."""
    settings = read_pyproject(project / "pyproject.toml")
    declared = [settings.get("project", {}).get(key) for key in ("dependencies", "optional-dependencies")]
    return [
        str([*declared, settings.get("build-system")]),
        read_small(project / "setup.py"),
        read_small(project / "setup.cfg"),
    ]


def read_pyproject(path: Path) -> dict[str, Any]:
    """Return the content of a pyproject.toml. The result is empty if the file does not exist."""
    try:
        return tomli.loads(read_small(path))
    except tomli.TOMLDecodeError as error:
        raise InputError(path, f"is not valid TOML: {error}") from None


def read_spec(location: Path) -> Spec:
    """Return the spec in a folder. `location` may also be a conda environment file with any name."""
    conda_file = location / stacks.CONDA_SPEC if location.is_dir() else location
    if location.is_dir() and not conda_file.exists():
        raise EnvkitError(f"the spec {conda_file} does not exist. To make one from what this folder has: envkit init")
    pip_file = conda_file.with_name(stacks.PIP_SPEC)
    pip_text = read_text(pip_file) if pip_file.exists() else ""
    return Spec(conda_file=conda_file, conda_text=read_text(conda_file), pip_text=pip_text)


def is_hand_written(path: Path) -> bool:
    """Tell whether the file exists and was not generated by envkit."""
    return path.exists() and GENERATED_MARK not in read_text(path)
