"""Resolving PyPI's packages with `uv pip compile`."""

import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.parser import HeaderParser
from pathlib import Path

from envkit import process, python_settings
from envkit.build.fetch.pip_settings import remote_extra_indexes
from envkit.build.solve.interpreter import solver_python
from envkit.build.solve.resolver import ANSWER_FILE, CONSTRAINTS_FILE, TIMEOUT, TOOLS_FILE, Question, Resolver
from envkit.build.spec import read_pyproject
from envkit.environment.activation import activate
from envkit.environment.target import Target
from envkit.errors import EnvkitError
from envkit.files import read_small
from envkit.locks import stacks
from envkit.locks.model import Pin
from envkit.locks.pip_spec import pin_from_requirement, split_revision
from envkit.packages.conda_settings import adopt_site_settings
from envkit.packages.names import pypi_name

_BUILD_FAILED = re.compile(r"Failed to (?:download and )?build `([^`]+)`")
_OTHER_SYSTEMS = {"osx-64": "x86_64-apple-darwin", "osx-arm64": "aarch64-apple-darwin", "win-64": "windows"}


@dataclass(frozen=True, kw_only=True)
class Uv(Resolver):
    # For each sdist that is not to be run, by name and version: its requirements.
    _stated: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    def resolve(self, question: Question) -> process.Outcome:
        self.write_question(question)
        arguments = [stacks.PIP_SPEC, TOOLS_FILE, "-c", CONSTRAINTS_FILE, "-o", ANSWER_FILE, "--generate-hashes"]
        arguments += ["--no-header", "--annotation-style=line", *self._target()]
        arguments += [f"--upgrade-package={name}" for name in question.upgrade]
        if all(pin.name for pin in question.needing_torch):
            arguments += [f"--no-build-isolation-package={pin.name}" for pin in question.needing_torch]
        else:
            arguments.append("--no-build-isolation")
        return self._run("compile", *arguments, environment=question.build_environment)

    def install(self, environment: Target, requirements: list[str]) -> process.Outcome:
        """Install into a temporary environment. The downloads are large, and so are not kept."""
        self.write("install.in", [*self.requested.pip_options, *requirements])
        return self._run("install", "-r", "install.in", "--no-cache", environment=environment)

    def unpack_wheel(self, pin: Pin) -> Path:
        """Return a folder in which the pin's wheel is installed alone. It is empty if there is no wheel."""
        folder = self.workspace.new_folder()
        options = ["--no-deps", "--only-binary=:all:", "--prefix", str(folder), *self._target()]
        self._run("install", *options, f"{pin.name}=={pin.version}")
        return folder

    def failed_build(self, outcome: process.Outcome) -> Pin | None:
        failed = _BUILD_FAILED.search(outcome.output)
        return pin_from_requirement(failed[1], self.folder) if failed else None

    def source_folder(self, pin: Pin) -> Path | None:
        cache = self.workspace.kept("uv")
        if pin.is_repository:
            commit = split_revision(pin.url)[1]
            found = [path for path in cache.glob("git-*/checkouts/*/*/") if commit.startswith(path.name)]
            found = [path / pin.url.partition("#subdirectory=")[2] for path in found]
        elif pin.url:
            archives = [*cache.glob("sdists-*/url/*/*/src"), *cache.glob("sdists-*/path/*/*/src")]
            found = [path for path in archives if _name_of(path) == pin.key.name]
        else:
            release = f"{pin.key.name}/{pin.version}/*/src"
            found = [*cache.glob(f"sdists-*/pypi/{release}"), *cache.glob(f"sdists-*/index/*/{release}")]
        return max(found, key=os.path.getmtime, default=None)

    def trust_stated_dependencies(self, pin: Pin) -> bool:
        release = (pin.key.name, str(pin.version))
        source = None if release in self._stated or pin.url else self.source_folder(pin)
        if source and (requirements := _stated_requirements(source)) is not None:
            self._stated[release] = requirements
            return True
        return False

    def _target(self) -> list[str]:
        linux = f"{self.platform.architecture}-manylinux_{self.settings.glibc.replace('.', '_')}"
        options = ["--python-version", self.python, "--python-platform", _OTHER_SYSTEMS.get(str(self.platform), linux)]
        return options + (["--exclude-newer", self.settings.cutoff] if self.settings.exclude_newer else [])

    def _run(self, *arguments: str, environment: Target | None = None) -> process.Outcome:
        """Run `uv pip` with pip's index settings."""
        try:
            uv = importlib.import_module("uv").find_uv_bin()
        except ImportError:
            raise EnvkitError(
                "locking needs envkit's [lock] extra. In a clone of envkit, run: pip install '.[lock]'"
            ) from None
        if environment:
            python = environment.python
        elif self.minor == "{}.{}".format(*sys.version_info):
            python = Path(sys.executable)
        else:
            python = solver_python(self.minor, self.requested.channels, self.settings, self.workspace)
        adopt_site_settings()
        variables = _index_variables(self.workspace.pip_settings.result())
        variables |= python_settings.hidden(activate(environment).variables if environment else os.environ)
        variables |= {"UV_CACHE_DIR": str(self.workspace.kept("uv")), "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        variables["TMPDIR"] = str(self.folder)
        self.write("uv.toml", [_metadata_table(*release, needs) for release, needs in self._stated.items()])
        common = ["--quiet", "--config-file", "uv.toml", "--no-sources", "--system-certs", "--python", str(python)]
        # pip takes the best version from all of its indexes. By default, uv would stop at the first that has the name.
        common += ["--index-strategy", "unsafe-best-match"]
        command = [uv, "pip", *arguments, *common]
        return process.run(command, timeout=TIMEOUT, env=variables, cwd=self.folder, may_daemonize=True)


def _metadata_table(name: str, version: str, requirements: list[str]) -> str:
    fields = {"name": name, "version": version, "requires-dist": requirements}
    return "\n".join(["[[dependency-metadata]]", *(f"{key} = {json.dumps(value)}" for key, value in fields.items())])


def _name_of(source: Path) -> str:
    stated = HeaderParser().parsestr(read_small(source / "PKG-INFO"))["Name"]
    return pypi_name(stated or read_pyproject(source / "pyproject.toml").get("project", {}).get("name", ""))


def _stated_requirements(source: Path) -> list[str] | None:
    """Return the requirements that setup.py gave on its author's machine, or None if the sdist does not record them."""
    if stated := HeaderParser().parsestr(read_small(source / "PKG-INFO")).get_all("Requires-Dist"):
        return stated
    for folder in [*source.glob("*.egg-info"), *source.glob("*/*.egg-info")]:
        return importlib.metadata.PathDistribution(folder).requires or []
    return None


def _index_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """Return pip's index settings as environment variables for uv, which does not read pip's configuration."""
    variables = {
        "UV_INDEX_URL": settings.get("index-url"),
        "UV_EXTRA_INDEX_URL": " ".join(remote_extra_indexes(settings)),
        "UV_INSECURE_HOST": settings.get("trusted-host"),
        "SSL_CERT_FILE": settings.get("cert"),
    }
    return {name: value for name, value in variables.items() if value}
