"""Installing exact PyPI pins with pip: wheels first, then whatever is built against them."""

import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from envkit import process
from envkit.build.downloads import adopt_site_settings
from envkit.errors import EnvkitError
from envkit.installed.activation import activate
from envkit.installed.inventory import read_inventory
from envkit.installed.target import Target
from envkit.locks.model import Pin
from envkit.locks.pip_spec import is_project, requirement_text
from envkit.names import pypi_name

# flash-attn can compile for hours.
_TIMEOUT = 12 * 3600
# These would send the packages elsewhere, or let another copy count as installed.
_MISLEADING = (
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_USER",
    "PIP_REQUIRE_VIRTUALENV",
    "PYTHONPATH",
    "PYTHONHOME",
)
_NO_WHEEL = re.compile(r"No matching distribution found for ([\w.-]+)")
_NO_BUILD_TOOL = re.compile(r"BackendUnavailable|build dependencies for .* (are missing|conflict)|No module named")
_SHOWN = ("Collecting", "Obtaining", "Building wheel for", "Building editable", "Installing collected")


def build_variables(target: Target) -> dict[str, str]:
    adopt_site_settings()
    # As it would be once activated, even if it is: sync may just have added activation scripts.
    variables = activate(Target(prefix=target.prefix)).variables
    return {
        **{name: value for name, value in variables.items() if name not in _MISLEADING},
        "PYTHONNOUSERSITE": "1",
    }


def install_pins(target: Target, pins: Sequence[Pin], options: Sequence[str], progress: Callable[[str], None]) -> None:
    pip = _Pip(target, options, progress)
    last = [pin for pin in pins if pin.built_last or is_project(pin)]
    wheels = [pin for pin in pins if pin not in last and (not pin.url or ".whl" in pin.url)]
    sources = [pin for pin in pins if pin not in last and pin not in wheels]
    # One hash puts pip in hash mode for all that it is given.
    for batch in ([pin for pin in wheels if pin.hashes], [pin for pin in wheels if not pin.hashes]):
        while batch and not (outcome := pip.install(batch, "--only-binary=:all:")).ok:
            # A lock does not say which packages have no wheel. pip does.
            named = {pypi_name(name) for name in _NO_WHEEL.findall(outcome.output)}
            if not (without_wheel := [pin for pin in batch if pin.key[1] in named]):
                raise _failure(outcome)
            sources += without_wheel
            batch = [pin for pin in batch if pin not in without_wheel]
    for pin in sources + sorted(last, key=lambda pin: pin.editable):
        # No cache: it may hold a wheel that was built against another torch.
        outcome = pip.install([pin], "--no-build-isolation", "--no-cache-dir")
        if not outcome.ok and _NO_BUILD_TOOL.search(outcome.output):
            retry = pip.install([pin], "--no-cache-dir")
            if retry.ok:
                progress(f"warning: the lock lacks build tools for {pin.name or pin.url}, so unpinned ones built it")
                continue
        if not outcome.ok:
            raise _failure(outcome)


def _failure(outcome: process.Outcome) -> EnvkitError:
    return EnvkitError("\n  ".join([f"pip {outcome.ending}:", *outcome.tail(25)]))


class _Pip:
    def __init__(self, target: Target, options: Sequence[str], progress: Callable[[str], None]) -> None:
        self._target, self._options, self._progress = target, options, progress
        self._variables = build_variables(target)

    def install(self, pins: Sequence[Pin], *arguments: str) -> process.Outcome:
        python = str(self._target.python)
        # A uv venv has no pip, and a damaged one has just been removed.
        has_pip = read_inventory(self._target).find("pip", "pip")
        pip = [python, "-m", "pip"] if has_pip else [sys.executable, "-m", "pip", "--python", python]
        lines = [" ".join([requirement_text(pin), *(f"--hash={value}" for value in pin.hashes)]) for pin in pins]
        with tempfile.TemporaryDirectory(prefix="envkit-") as scratch:
            listing = Path(scratch, "requirements.txt")
            listing.write_text("\n".join([*self._options, *lines]), encoding="utf-8")
            common = ["--no-deps", "--no-user", "--no-input", "--ignore-installed", "--progress-bar=off"]
            return process.run(
                [*pip, "install", *common, "--prefix", self._target.prefix, *arguments, "-r", listing],
                timeout=_TIMEOUT,
                env={
                    **self._variables,
                    "PIP_ROOT_USER_ACTION": "ignore",
                    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
                },
                cwd=scratch,
                on_line=self._show,
                may_daemonize=True,
            )

    def _show(self, line: str) -> None:
        if line.strip().startswith(_SHOWN):
            self._progress("  " + line.strip().partition(" (from ")[0][:110])
