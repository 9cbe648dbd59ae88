"""Building sdists, repositories and folders against the environment that they are for."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envkit import process
from envkit.build.fetch.cache import BUILD_TOOLS, Cache, Origin, hashes_of
from envkit.build.fetch.distribution_files import is_release_of
from envkit.build.fetch.fetcher import Fetched, unpacked
from envkit.build.fetch.payload import Payload
from envkit.build.install.build_backend import call_build_backend, unpack_sdist
from envkit.build.install.build_tools import LINKED_AGAINST, build_requirements, lacking_tools
from envkit.build.install.layout import Layout
from envkit.environment.activation import activate
from envkit.environment.inventory import read_inventory
from envkit.environment.target import Target
from envkit.errors import EnvkitError, InputError
from envkit.host.resources import glibc_version
from envkit.locks.model import Pin
from envkit.locks.pip_spec import is_project, local_path, location_key, requirement_text, split_revision
from envkit.locks.writing import digest
from envkit.packages.conda_settings import adopt_site_settings
from envkit.packages.names import PackageKey, host_subdir
from envkit.packages.versions import NumericVersion

# The time limit of a build is long, because flash-attn can compile for hours.
_TIMEOUT = 12 * 3600
# These variables would make pip install to another place, or see packages from outside the environment.
_MISLEADING = "PIP_TARGET PIP_PREFIX PIP_ROOT PIP_USER PIP_REQUIRE_VIRTUALENV PYTHONPATH PYTHONHOME".split()
_NO_BUILD_TOOL = re.compile(
    r"BackendUnavailable|Backend .* is not available|invalid command 'bdist_wheel'"
    r"|build dependencies for .* (are missing|conflict)|No module named|which is another release"
)
# The variables that change what a build makes.
_BUILD_VARIABLES = re.compile(
    r"(DS_(BUILD|ACCELERATOR|SKIP)|TORCH_CUDA|FLASH_ATT|NVTE_|APEX_|XFORMERS_|CMAKE_|MPI4PY_BUILD|HOROVOD_|FORCE_).*"
    r"|CC|CXX|MPICC|CFLAGS|CXXFLAGS|LDFLAGS|CUDA_HOME"
)
# A build's prefix is replaced in the built files only if it is at least this long. A shorter path could occur in a file
# by chance, and replacing it there would damage the file.
_SHORTEST_PLACEHOLDER = 12


def build_variables(target: Target) -> dict[str, str]:
    adopt_site_settings()
    # Activate the target even if it is active already, because sync may just have added activation scripts.
    variables = activate(Target(prefix=target.prefix)).variables
    return {
        **{name: value for name, value in variables.items() if name not in _MISLEADING},
        "PYTHONNOUSERSITE": "1",
    }


def is_built_in_place(pin: Pin) -> bool:
    """A folder can change at any time, so what is built from it is never cached."""
    return pin.editable or (is_project(pin) and not pin.is_repository)


@dataclass(frozen=True, kw_only=True)
class Builder:
    target: Target
    layout: Layout
    # The version and build of each package that the environment will have.
    versions: Mapping[PackageKey, str]
    pip_options: Sequence[str]
    cache: Cache
    offline: bool
    progress: Callable[[str], None]
    # A temporary folder that holds the project's build requirements, such as setuptools, if the environment lacks them.
    tools: Path | None = None

    def find_built(self, source: Fetched) -> Fetched | None:
        """Return the cached wheel that was built from this source against the same packages."""
        pin = source.pin
        revision = split_revision(pin.url)[1]
        # A git branch may have new commits since the cached build. So for a pin without a commit hash, the cached wheel
        # is used only offline.
        may_have_moved = pin.is_repository and not re.fullmatch(r"[0-9a-f]{7,64}", revision) and not self.offline
        if is_built_in_place(pin) or may_have_moved:
            return None
        recipe = self._recipe(source)
        for entry in self.cache.entries("built", _name_in_cache(pin)):
            if entry.origin.recipe == recipe and (payload := unpacked(entry)) and self._fits(entry.origin, payload):
                entry.mark_used()
                return Fetched(pin, entry, payload)
        return None

    def _recipe(self, source: Fetched) -> str:
        pin = source.pin
        lines = [f"python {self.layout.python.abi} {host_subdir()}", *pin.options]
        if source.entry:
            lines += [value for value in source.entry.origin.hashes if value.startswith("sha256:")]
        else:
            lines += [location_key(pin.url), f"revision {split_revision(pin.url)[1]}"]
        lines.append(f"folder {pin.url.partition('#')[2]}")
        for (manager, name), version in self.versions.items():
            if manager == "conda" or (LINKED_AGAINST.search(name) and name != pin.key.name):
                lines.append(f"{manager} {name} {version}")
        return digest(
            lines + [f"{name}={value}" for name, value in os.environ.items() if _BUILD_VARIABLES.fullmatch(name)]
        )

    def _fits(self, origin: Origin, payload: Payload) -> bool:
        if not origin.file_name.endswith("-any.whl") and NumericVersion.parse(
            origin.build_glibc
        ) > NumericVersion.parse(glibc_version()):
            return False
        # conda's Python gives each extension an RPATH into the prefix that it was built in.
        tied = [file for file in payload.manifest.files if file.placeholder]
        prefix = str(self.target.prefix)
        if not tied or origin.build_prefix == prefix:
            return True
        has_room = len(os.fsencode(prefix)) <= len(os.fsencode(origin.build_prefix))
        return len(origin.build_prefix) >= _SHORTEST_PLACEHOLDER and (has_room or not any(f.is_binary for f in tied))

    def build_wheel(self, source: Fetched) -> Fetched:
        pin = source.pin
        self.progress(f"building {pin.name or pin.url}")
        with self.cache.scratch() as folder:
            if source.entry:
                if not (archive := source.entry.archive()):
                    raise InputError(self.cache.folder / source.entry.relative, "was changed during the sync")
                output = self._build_sdist(pin, archive, folder)
            else:
                output = self._pip(pin, "wheel", "--wheel-dir", folder)
            wheel = next(folder.glob("*.whl"))
            if source.entry and pin.version and not is_release_of(wheel.name, pin):
                cause = f"the sdist of {pin.name} {pin.version} built {wheel.name}, which is another release"
                raise InputError(pin.file, cause, pin.line)
            commit = re.search(r"Resolved .* to commit (\w+)", output)
            origin = Origin(
                wheel.name,
                hashes_of(wheel),
                recipe=self._recipe(source),
                source_hashes=source.entry.origin.hashes if source.entry else (),
                build_prefix=str(self.target.prefix),
                build_glibc=os.confstr("CS_GNU_LIBC_VERSION").split()[-1],  # type: ignore[union-attr]
                commit=commit[1] if commit else "",
            )
            entry = self.cache.add("built", _name_in_cache(pin), wheel, origin)
        return Fetched(pin, entry, unpacked(entry))

    def _build_sdist(self, pin: Pin, archive: Path, folder: Path) -> str:
        located = replace(pin, url=archive.as_uri() + "".join(pin.url.partition("#")[1:]))
        project = unpack_sdist(archive, folder / "source") / pin.url.partition("#subdirectory=")[2]
        with self._with_tools_for(pin, project) as builder:
            if pin.options:
                return builder._pip(located, "wheel", "--wheel-dir", folder)
            # pip would run setup.py twice, and DeepSpeed's imports torch each time.
            outcome = call_build_backend(project, folder, self.target.python, builder._variables(), _TIMEOUT)
        if wrong := [path for path in folder.glob("*.whl") if pin.version and not is_release_of(path.name, pin)]:
            # setup.py may name tools of its own. Without setuptools-scm, for example, it builds version 0.0.0.
            wrong[0].unlink()
            outcome = replace(outcome, status=1, output=f"It built {wrong[0].name}, which is another release.")
        return self._or_isolated(outcome, located, "wheel", "--wheel-dir", folder)

    @contextlib.contextmanager
    def _with_tools_for(self, pin: Pin, project: Path | None) -> Iterator["Builder"]:
        """Yield a builder that has the project's build tools. Those that the lock lacks go in a temporary folder."""
        requirements = build_requirements(project, editable=pin.editable) if project else []
        if not (lacking := lacking_tools(requirements, read_inventory(self.target))):
            yield self
            return
        name = pin.name or pin.url
        self.progress(f"warning: the lock lacks {', '.join(lacking)}, so unpinned copies are used to build {name}")
        # Drop the lock's pip options that demand hashes or forbid wheels. The unpinned build tools cannot meet them.
        options = [text for text in self.pip_options if not text.startswith(("--require-hashes", "--no-binary"))]
        with self.cache.scratch() as tools:
            outcome = replace(self, pip_options=options)._run(lacking, "install", "--no-compile", "--target", tools)
            if not outcome.ok:
                raise _failure(f"installing the build tools of {name}", outcome)
            yield replace(self, tools=tools)

    def install_under(self, pin: Pin, root: Path) -> Path:
        """Let pip install a folder or an editable under `root`. Return the folder there that stands for the prefix."""
        prefix = self.target.prefix
        arguments: list[str | Path] = ["--no-user", "--ignore-installed", "--root", root, "--prefix", prefix]
        if pin.is_repository:
            # pip would reset a checkout that is already there, and its edits would be lost.
            folders = (prefix / (f"src{number or ''}") for number in itertools.count())
            arguments += ["--src", next(folder for folder in folders if not os.path.lexists(folder / pin.key.name))]
        self.progress(f"building {pin.name or pin.url}")
        with self._with_tools_for(pin, None if pin.is_repository else local_path(pin.url)) as builder:
            builder._pip(pin, "install", *arguments)
        return root / prefix.relative_to("/")

    def download_build_tools(self, pin: Pin) -> None:
        """Cache what a folder's pyproject.toml needs for its build, which an offline sync cannot fetch."""
        folder = local_path(pin.url)
        tools = build_requirements(folder, editable=pin.editable) if folder else []
        # setuptools before 70.1 needs the `wheel` package to build a wheel.
        if any(tool.startswith("setuptools") for tool in tools):
            tools.append("wheel")
        if tools and not (outcome := self._run(tools, "download", "--dest", self.cache.writable(BUILD_TOOLS))).ok:
            raise _failure(f"downloading the build tools of {pin.name or pin.url}", outcome)

    def _pip(self, pin: Pin, *arguments: str | Path) -> str:
        return self._or_isolated(self._run_for(pin, *arguments, "--no-build-isolation"), pin, *arguments)

    def _or_isolated(self, outcome: process.Outcome, pin: Pin, *arguments: str | Path) -> str:
        """Return a build's output. If it failed for lack of a build tool, let pip fetch the tools and try again."""
        name = pin.name or pin.url
        if not outcome.ok and _NO_BUILD_TOOL.search(outcome.output):
            retry = replace(self, tools=None)._run_for(pin, *arguments)
            if retry.ok:
                self.progress(f"warning: the lock lacks build tools for {name}, so it was built with unpinned tools")
                return retry.output
            both = [*outcome.tail(), "A second build, with tools that pip fetched, also failed:", *retry.tail()]
            outcome = replace(outcome, output="\n".join(both))
        if not outcome.ok:
            raise _failure(f"building {name}", outcome)
        return outcome.output

    def _run_for(self, pin: Pin, *arguments: str | Path) -> process.Outcome:
        # pip's own cache may hold a wheel that was built against another torch.
        return self._run(
            [requirement_text(replace(pin, marker="", extras=()))], *arguments, "--no-deps", "--no-cache-dir"
        )

    def _variables(self) -> dict[str, str]:
        # Stop the build from writing .pyc files into the environment. sync would have no record of those files, and
        # could not remove them when it undoes the change.
        variables = build_variables(self.target) | {"PYTHONDONTWRITEBYTECODE": "1"}
        variables |= {"PIP_ROOT_USER_ACTION": "ignore", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
        if self.tools:
            variables |= {"PYTHONPATH": str(self.tools), "PATH": f"{variables['PATH']}:{self.tools}/bin"}
        if self.offline:
            tools = (self.cache.folder / BUILD_TOOLS).as_uri()
            variables |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": tools}
        return variables

    def _run(self, requirements: Sequence[str], *arguments: str | Path) -> process.Outcome:
        python = str(self.target.python)
        # A uv venv has no pip.
        has_pip = read_inventory(self.target).find("pip", "pip")
        pip = [python, "-m", "pip"] if has_pip else [sys.executable, "-m", "pip", "--python", python]
        options = [text for text in self.pip_options if not self.offline or text.startswith("--find-links file:")]
        with self.cache.scratch() as scratch:
            (scratch / "requirements.txt").write_text("\n".join([*options, *requirements]), encoding="utf-8")
            command = [*pip, *arguments, "--progress-bar=off", "-r", scratch / "requirements.txt"]
            return process.run(command, timeout=_TIMEOUT, env=self._variables(), cwd=scratch, may_daemonize=True)


def _name_in_cache(pin: Pin) -> str:
    return pin.key.name if pin.name else location_key(pin.url).rpartition("/")[2]


def _failure(action: str, outcome: process.Outcome) -> EnvkitError:
    return EnvkitError("\n  ".join([f"{action} failed: it {outcome.ending}:", *outcome.tail(25)]))
