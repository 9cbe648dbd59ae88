"""Resolving PyPI's packages with pip-compile, for which all of pip's configuration counts."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from envkit import process, python_settings
from envkit.build.fetch.cache import hashes_of
from envkit.build.fetch.distribution_files import PythonBuild, preference, version_in
from envkit.build.fetch.index import Link, PackageIndexes
from envkit.build.install.build_backend import unpack_sdist
from envkit.build.solve.interpreter import solver_python
from envkit.build.solve.resolver import ANSWER_FILE, CONSTRAINTS_FILE, TIMEOUT, TOOLS_FILE, Question, Resolver
from envkit.environment.activation import activate
from envkit.errors import EnvkitError
from envkit.locks import stacks
from envkit.locks.model import Pin
from envkit.locks.pip_spec import expand_variables, is_project, local_path, pin_from_requirement, split_revision
from envkit.packages.conda_settings import adopt_site_settings
from envkit.packages.names import version_satisfies
from envkit.packages.platforms import Platform
from envkit.parallel import thread_map

_PIP_TOOLS = "pip-tools>=7.4,<8"
_BEING_PREPARED = re.compile(r"^\s*(?:Collecting|Obtaining|Processing) (\S+(?: @ \S+)?)", re.MULTILINE)
_GIT_TIMEOUT = 300


@dataclass(frozen=True, kw_only=True)
class PipTools(Resolver):
    _links: dict[tuple[str, str], list[Link]] = field(default_factory=dict)

    def resolve(self, question: Question) -> process.Outcome:
        if self.platform != Platform.host():
            raise EnvkitError(
                f"pip-tools locks only for the machine that it runs on. For {self.platform}, use --resolver uv"
            )
        versions = {pin.key: pin.version or "" for pin in question.preferred}
        moved = [
            pin
            for pin in question.requirements
            if pin.key in versions and not version_satisfies("pip", versions[pin.key], pin.spec)
        ]
        new = [pin for pin in question.requirements if pin.name and pin.key not in versions]
        if versions and (moved or new):
            # pip-compile keeps an earlier pin at any price, even that of a release ten years old of what was asked for.
            # So what was asked for gets the version that it would have without earlier pins, and those give way to it.
            if not (outcome := self._compile(replace(question, preferred=()))).ok:
                return outcome
            asked = {pin.key for pin in (*moved, *new)}
            chosen = [f"{pin.name}=={pin.version}" for pin in self.answer() if pin.key in asked and not pin.url]
            question = replace(question, constraints=[*question.constraints, *chosen])
        return self._compile(question)

    def _compile(self, question: Question) -> process.Outcome:
        self.write_question(question)
        environment = question.build_environment
        python = environment and environment.python
        python = python or solver_python(self.minor, self.requested.channels, self.settings, self.workspace)
        adopt_site_settings()
        variables = python_settings.hidden(activate(environment).variables if environment else os.environ)
        variables |= {"TMPDIR": str(self.folder), "PYTHONNOUSERSITE": "1", "PIP_NO_INPUT": "1"}
        variables["PYTHONPATH"] = str(self._installed_for(python, variables))
        command: list[str | Path] = [python, "-m", "piptools", "compile", stacks.PIP_SPEC, TOOLS_FILE]
        command += ["-c", CONSTRAINTS_FILE, "-o", ANSWER_FILE, "--cache-dir", self.workspace.kept("pip-tools")]
        command += ["--verbose", "--no-config", "--no-header", "--annotation-style=line", "--allow-unsafe"]
        command += ["--strip-extras", "--no-emit-options", *(f"--upgrade-package={name}" for name in question.upgrade)]
        if self.settings.exclude_newer:
            command += ["--uploaded-prior-to", self.settings.cutoff]
        if environment:
            command.append("--no-build-isolation")
        return process.run(command, timeout=TIMEOUT, env=variables, cwd=self.folder, may_daemonize=True)

    def _installed_for(self, python: Path, variables: dict[str, str]) -> Path:
        """Return a folder with pip-tools for the lock's Python. It resolves only for the Python that runs it."""
        folder = self.workspace.kept("pip-tools") / f"for-python{self.minor}"
        if not folder.exists():
            self.workspace.progress("fetching pip-tools")
            partial = self.workspace.new_folder()
            command: list[str | Path] = [python, "-m", "pip", "install", "--no-user", "--target", partial, _PIP_TOOLS]
            if not (outcome := process.run(command, timeout=TIMEOUT, env=variables, cwd=self.folder)).ok:
                raise EnvkitError("\n  ".join(["pip cannot install pip-tools:", *outcome.tail(10)]))
            shutil.move(partial, folder)
        return folder

    def failed_build(self, outcome: process.Outcome) -> Pin | None:
        before, failure, _ = outcome.output.partition("finished with status 'error'")
        prepared = _BEING_PREPARED.findall(before)
        return pin_from_requirement(prepared[-1], self.folder) if failure and prepared else None

    def source_folder(self, pin: Pin) -> Path | None:
        link = None if is_project(pin) else self._best_link(pin)
        if not link or link.file_name.endswith(".whl"):
            return None
        return unpack_sdist(self._file(link), self.workspace.new_folder())

    def with_hashes(self, pins: Sequence[Pin]) -> list[Pin]:
        # pip-compile's own --generate-hashes downloads the wheels of every platform from an index that is not PyPI.
        return thread_map(self._exact, pins)

    def _exact(self, pin: Pin) -> Pin:
        if pin.url.startswith("git+"):
            return self._at_commit(pin)
        if is_project(pin):
            return pin
        best = self._best_link(pin)
        if not best:
            raise EnvkitError(f"pip-compile chose {pin.name} {pin.version}, but no index lists a file of it")
        hashes = {value for link in self._files_of(pin) for value in link.hashes if value.startswith("sha256:")}
        if hashes.isdisjoint(best.hashes):
            hashes.update(hashes_of(self._file(best)))
        return replace(pin, hashes=tuple(sorted(hashes)))

    def _at_commit(self, pin: Pin) -> Pin:
        """Replace a branch or a tag by its commit. pip-compile leaves it as it was written."""
        address, revision = split_revision(pin.url)
        names = [revision or "HEAD", f"{revision}^{{}}"]
        command = ["git", "ls-remote", "--", expand_variables(address.removeprefix("git+")), *names]
        commits = re.findall(r"^([0-9a-f]{40,})\t", process.run(command, timeout=_GIT_TIMEOUT).output, re.MULTILINE)
        if not commits and not re.fullmatch(r"[0-9a-f]{7,64}", revision):
            raise EnvkitError(f"git cannot tell which commit {pin.url} is. Name the commit in {stacks.PIP_SPEC}")
        fragment = "".join(pin.url.partition("#")[1:])
        return replace(pin, url=f"{address}@{commits[-1]}{fragment}") if commits else pin

    @cached_property
    def _indexes(self) -> PackageIndexes:
        return PackageIndexes(self.requested.pip_options)

    def _files_of(self, pin: Pin) -> list[Link]:
        if pin.url:
            return [Link(expand_variables(pin.url), pin.hashes)]
        release = (pin.key.name, pin.spec)
        if release not in self._links:
            # "==1.0" also matches 1.0+cpu, which is another build.
            links = self._indexes.search(pin)[0]
            self._links[release] = [
                link for link in links if ("+" in str(version_in(link.file_name, pin.key.name))) == ("+" in pin.spec)
            ]
        return self._links[release]

    def _best_link(self, pin: Pin) -> Link | None:
        """Return the file that `sync` will install."""
        if pin.url:
            return self._files_of(pin)[0]
        python, options = self._python_build, self.requested.pip_options
        ranked = [
            (key, link) for link in self._files_of(pin) if (key := preference(link.file_name, pin, python, options))
        ]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    @cached_property
    def _python_build(self) -> PythonBuild:
        return PythonBuild(self.python)

    def _file(self, link: Link) -> Path:
        if not (path := local_path(link.url)):
            path = self.workspace.new_folder() / link.file_name
            self._indexes.http.download(link.url, path)
        return path
