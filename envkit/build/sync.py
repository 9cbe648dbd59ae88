"""Making an environment equal to a lock."""

import contextlib
import errno
import fcntl
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envkit import process
from envkit.build.plan import Plan, make_plan, wanted_pins
from envkit.build.removal import remove_paths, set_aside
from envkit.build.venvs import find_python
from envkit.checks.facts import Facts
from envkit.checks.fixes import Fixes
from envkit.checks.runner import gather
from envkit.errors import EnvkitError, InputError
from envkit.files import is_inside, list_folder, read_small, write_atomically
from envkit.findings.model import counted
from envkit.findings.selection import Selection
from envkit.host.resources import glibc_version
from envkit.installed.activation import standalone_script
from envkit.installed.contents import promised_files
from envkit.installed.inventory import read_inventory
from envkit.installed.journal import begin_work, finish_work, unfinished_work
from envkit.installed.target import Target
from envkit.locks.model import Lock, Pin
from envkit.locks.writing import render_files, write_files
from envkit.names import version_satisfies

ACTIVATION_SCRIPT = "bin/activate.sh"
_HELPER_TIMEOUT = 1800


@dataclass(frozen=True, kw_only=True)
class Sync:
    target: Target
    lock: Lock
    deep: bool = False
    progress: Callable[[str], None]

    def plan(self) -> Plan:
        self._refuse_the_impossible()
        facts = Facts(self.target, deep=self.deep)
        fixes = Fixes.for_lock(self.target, self.lock, ())
        inside = Selection(only=("packages", "files", "imports", "linking"))
        clues = [finding.clues for finding in gather(facts, None, fixes, inside)[1]] if self.target.exists else []
        damaged = [*(unfinished_work(self.target) or ()), *(key for clue in clues for key in clue.damaged)]
        plan = make_plan(self.lock, facts.inventory, damaged, [path for clue in clues for path in clue.strays])
        if plan.remove and os.path.realpath(sys.prefix) == os.path.realpath(self.target.prefix):
            raise EnvkitError("envkit runs from this environment, and would remove what it needs. Install it elsewhere")
        return plan

    def apply(self, plan: Plan) -> None:
        from envkit.build.downloads import fetch_archives, find_urls

        names = {pin.name for pin in plan.install if pin.manager == "conda"}
        every = [pin for pin in wanted_pins(self.lock, "").values() if pin.manager == "conda"]
        located = find_urls(every, self.lock.channels) if names else every
        _refuse_newer_glibc(located)
        if names:
            self.progress(f"fetching {counted(len(names), 'conda package')}")
        archives = fetch_archives([pin for pin in located if pin.name in names], self.progress)
        with self._exclusively():
            if read_inventory(self.target) != plan.basis:
                raise EnvkitError(f"{self.target.prefix} changed since the plan was made. Run sync again")
            begin_work(self.target, [pin.key for pin in plan.install])
            try:
                self._change(plan, archives)
            except BaseException:
                self.progress(f"{self.target.prefix} is half changed. The same sync command finishes the job.")
                raise
            self._write_own_files()
            finish_work(self.target)

    def record(self) -> None:
        """For an environment that is already equal to the lock."""
        if os.access(self.target.prefix, os.W_OK) and (self._outdated_files() or unfinished_work(self.target) == []):
            with self._exclusively():
                self._write_own_files()
                finish_work(self.target)

    def _change(self, plan: Plan, archives: Sequence[tuple[Pin, Path]]) -> None:
        from envkit.build.conda_install import link_archives
        from envkit.build.confinement import confine_archives, confine_wheels
        from envkit.build.pip_install import install_pins

        prefix, sites = self.target.prefix, plan.basis.site_folders
        if plan.set_aside:
            self.progress(
                f"moving what does not belong to {set_aside(prefix, plan.set_aside, self.target.state_folder)}"
            )
        files = [promise.path for package in plan.remove for promise in promised_files(package, prefix)]
        remove_paths(prefix, files, [package.record for package in plan.remove])
        if archives:
            self.progress(f"linking {counted(len(archives), 'conda package')}")
            confine_archives(prefix, sites, [path for _, path in archives])
            link_archives(self.target, archives)
            self._point_torch_at_cuda_headers()
            self._compile_bytecode()
        if pip_pins := [pin for pin in plan.install if pin.manager == "pip"]:
            if not self.target.exists:
                _check(
                    process.run([find_python(self.lock.python), "-I", "-m", "venv", prefix], timeout=_HELPER_TIMEOUT),
                    "making a venv",
                )
            self.progress(f"installing {counted(len(pip_pins), 'PyPI package')}")
            confine_wheels(prefix, sites, pip_pins)
            install_pins(self.target, pip_pins, self.lock.pip_options, self.progress)

    def _point_torch_at_cuda_headers(self) -> None:
        """conda keeps them under targets/, where nvcc looks and the C++ compiler does not."""
        for folder in list_folder(self.target.prefix / "targets")[:1]:
            script = f'export CUDA_INC_PATH="$CONDA_PREFIX"/{shlex.quote(f"targets/{folder}/include")}\n'
            write_atomically(self.target.prefix / "etc/conda/activate.d/envkit.sh", script)
            write_atomically(self.target.prefix / "etc/conda/deactivate.d/envkit.sh", "unset CUDA_INC_PATH\n")

    def _compile_bytecode(self) -> None:
        """As conda does. Without it, every rank of a job compiles the same files. Failures are harmless."""
        if sites := read_inventory(self.target).site_folders:
            command = [str(self.target.python), "-I", "-m", "compileall", "-qq", "-j4", *sites]
            process.run(command, timeout=_HELPER_TIMEOUT)

    def _outdated_files(self) -> dict[str, str]:
        inventory = read_inventory(self.target)
        installed = {package.key: package for package in inventory.conda}
        pins = [
            replace(pin, url=package.url, hashes=package.hashes, channel=package.channel, depends=package.depends)
            if not pin.url and (package := installed.get(pin.key))
            else pin
            for pin in wanted_pins(self.lock, inventory.python).values()
        ]
        header = "It is the lock that sync last installed here."
        files = render_files(replace(self.lock, pins=tuple(pins)), None, name=self.target.prefix.name, header=header)
        unchanged = all(read_small(self.target.state_folder / name) == text for name, text in files.items())
        return {} if unchanged else files

    def _write_own_files(self) -> None:
        write_files(self.target.state_folder, self._outdated_files())
        if self.target.is_conda:
            write_atomically(self.target.prefix / ACTIVATION_SCRIPT, standalone_script(self.target.prefix))

    def _refuse_the_impossible(self) -> None:
        prefix, lock = self.target.prefix, self.lock
        if not lock.installable:
            raise EnvkitError(f"{lock.sources[0]} does not say which of its packages to install. Export it first")
        if not lock.of("conda") and not self.target.exists:
            find_python(lock.python)
        if obstacles := lock.obstacles:
            pin = obstacles[0]
            needed = "version and build" if pin.manager == "conda" else "version"
            raise InputError(pin.file, f"is not exact: {pin.name} has no fixed {needed}. Run envkit lock", pin.line)
        for remark in lock.remarks:
            if remark.rule == "lock-line-unreadable":
                raise InputError(remark.file, remark.message.partition(": ")[2], remark.line)
        _refuse_newer_glibc(lock.of("conda"))
        if os.path.lexists(prefix) and not os.path.isdir(prefix):
            raise InputError(prefix, "is not a folder")
        is_environment = self.target.is_conda or self.target.is_venv or os.path.isdir(self.target.state_folder)
        if os.path.isdir(prefix) and os.listdir(prefix) and not is_environment:
            raise InputError(prefix, "is neither empty nor a conda environment or venv, so sync leaves it alone")
        if self.target.is_venv and lock.of("conda"):
            raise InputError(prefix, "is a venv, which cannot hold the lock's conda packages. Give a new --prefix")
        if not is_inside(os.path.realpath(self.target.state_folder), os.path.realpath(prefix)):
            raise InputError(self.target.state_folder, "is a link that leads out of the environment")

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        self.target.state_folder.mkdir(parents=True, exist_ok=True)
        with open(self.target.state_folder / "sync.lock", "w") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise EnvkitError(f"another sync is changing {self.target.prefix}. Wait for it") from None
                self.progress("warning: this file system has no locks, so do not run two syncs at once")
            yield


def _check(outcome: process.Outcome, what: str) -> None:
    if not outcome.ok:
        raise EnvkitError("\n  ".join([f"{what} {outcome.ending}:", *outcome.tail()]))


def _refuse_newer_glibc(pins: Sequence[Pin]) -> None:
    glibc = glibc_version()
    for pin in pins:
        for spec in (text.removeprefix("__glibc").strip() for text in pin.depends or () if text.startswith("__glibc")):
            if glibc and not version_satisfies("conda", glibc, spec):
                raise EnvkitError(
                    f"this host has glibc {glibc}, but {pin.name} {pin.version} needs {spec.split(',')[0]}. "
                    f"Use the Apptainer image, which brings its own, or lock for this host: envkit lock --glibc {glibc}"
                )
