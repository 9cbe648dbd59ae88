"""Solving the conda packages of a spec with rattler. Earlier pins are kept where possible."""

import asyncio
import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import rattler
from rattler.exceptions import SolverError
from rattler.package import BuildString

from envkit.build.fetch.channels import ChannelError, channel_urls, pin_of_record, query_records
from envkit.build.previous_lock import Settings
from envkit.build.solve.workspace import Workspace
from envkit.errors import EnvkitError
from envkit.locks import stacks
from envkit.locks.conda_spec import dependency_name, spec_text
from envkit.locks.model import Lock, Pin
from envkit.packages.names import build_satisfies, same_channel, version_satisfies
from envkit.packages.platforms import Platform

_log = logging.getLogger(__name__)
CUDA_VERSION_PACKAGES = ("cuda-version", "cudatoolkit", "pytorch-cuda", "cuda", "cuda-toolkit")
# These install the PyPI packages, and build those that have no wheel.
_PYTHON_TOOLS = ("python", "pip", "setuptools", "wheel")
_LONGEST_EXPLANATION = 40


class CondaConflictError(EnvkitError):
    """No set of conda packages meets the spec."""


@dataclass(frozen=True, kw_only=True)
class CondaSolver:
    requested: Lock
    platform: Platform
    settings: Settings
    workspace: Workspace

    def still_valid(self, previous: Sequence[Pin]) -> list[Pin] | None:
        """Return those of the previous pins that the spec needs, if they meet it. This uses no network."""
        by_name = {pin.name: pin for pin in previous}
        if not all(root.name in by_name and self._allows(by_name[root.name]) for root in self._roots()):
            return None
        needed = self._needed(previous)
        wanted = {dependency_name(spec) for pin in needed for spec in pin.depends or ()}
        return needed if all(name in by_name or name.startswith("__") for name in wanted) else None

    def solve(self, previous: Sequence[Pin] = (), upgrade: Collection[str] = ()) -> list[Pin]:
        """Return the solved pins. A previous pin changes only if it is named in `upgrade`, or causes a conflict."""
        kept = self._records_of([pin for pin in previous if self._allows(pin)])
        newest = []
        if kept.keys() & set(upgrade):
            # Fix each upgraded package at the version that a solve without earlier pins chooses.
            newest = [record for record in self._run([], []) if record.name.normalized in upgrade]
            kept = {name: record for name, record in kept.items() if name not in upgrade}
        preferred = list(kept.values())
        # A new Python changes almost every package, so it is the last pin to be released.
        for fixed in (preferred, [kept["python"]] if "python" in kept else []):
            try:
                if fixed:
                    return self._pins(self._run([*newest, *fixed], preferred))
            except CondaConflictError:
                _log.info("the spec cannot be solved with %d earlier pins fixed", len(fixed))
        return self._pins(self._run(newest, preferred))

    def records(self, specs: Sequence[str]) -> list[rattler.RepoDataRecord]:
        """Return the records in the spec's channels that match, without those that are too new."""
        found = query_records(self.workspace.gateway, self._channels(), specs, self.platform)
        cutoff = self._cutoff()
        return [record for record in found if not (cutoff and record.timestamp and record.timestamp > cutoff)]

    def _records_of(self, pins: Sequence[Pin]) -> dict[str, rattler.RepoDataRecord]:
        wanted = {pin.name: pin for pin in pins}
        records = self.records([spec_text(replace(pin, channel="")) for pin in pins]) if pins else []
        # The same build may be in two channels or two formats. The file that was locked comes last, and so wins.
        records.sort(key=lambda r: not set(pin_of_record(r).hashes).isdisjoint(wanted[r.name.normalized].hashes))
        return {record.name.normalized: record for record in records}

    def _allows(self, pin: Pin) -> bool:
        """Tell whether the spec still allows a previous pin."""
        return all(
            version_satisfies("conda", str(pin.version), request.spec)
            and build_satisfies(pin.build, request.build)
            and (not request.channel or same_channel(request.channel, pin.channel))
            for request in self.requested.of("conda")
            if request.name == pin.name
        )

    def _roots(self) -> list[Pin]:
        """Return the conda packages to ask the solver for."""
        roots = self.requested.of("conda")
        names = {pin.name for pin in roots}
        tools = _PYTHON_TOOLS if "python" in names or self.requested.of("pip") else ()
        return roots + [Pin(manager="conda", name=name) for name in tools if name not in names]

    def _channels(self) -> list[str]:
        own = (pin.channel for pin in self._roots() if pin.channel)
        return list(dict.fromkeys([*(self.requested.channels or ["conda-forge"]), *own]))

    def _cutoff(self) -> datetime | None:
        return datetime.fromisoformat(self.settings.cutoff) if self.settings.exclude_newer else None

    def _pins(self, records: Sequence[rattler.RepoDataRecord]) -> list[Pin]:
        pins = [pin_of_record(record) for record in records]
        # conda adds pip to every Python that it installs. The lock does the same, so that the two agree.
        return self._needed(
            [replace(pin, depends=(*(pin.depends or ()), "pip")) if _lacks_pip(pin) else pin for pin in pins]
        )

    def _needed(self, pins: Sequence[Pin]) -> list[Pin]:
        """Return the pins that the spec needs, directly or indirectly, each with what asked for it."""
        by_name = {pin.name: pin for pin in pins}
        asked = {pin.name for pin in self.requested.of("conda")}
        via: dict[str, set[str]] = {}
        waiting = [(pin.name, stacks.CONDA_SPEC if pin.name in asked else "envkit") for pin in self._roots()]
        for name, asker in waiting:
            if name in by_name and name not in via:
                waiting += [(dependency_name(spec), name) for spec in by_name[name].depends or ()]
            via.setdefault(name, set()).add(asker)
        return [
            replace(pin, via=tuple(sorted(via[name], key=lambda asker: (asker != stacks.CONDA_SPEC, asker))))
            for name, pin in by_name.items()
            if name in via
        ]

    def _run(
        self, fixed: Sequence[rattler.RepoDataRecord], preferred: Sequence[rattler.RepoDataRecord]
    ) -> list[rattler.RepoDataRecord]:
        fixed_names = {record.name.normalized for record in fixed}
        try:
            return asyncio.run(
                rattler.solve(
                    channel_urls(self._channels()),
                    [_match_spec(pin) for pin in self._roots()],
                    gateway=self.workspace.gateway,
                    platforms=[rattler.Subdir(str(self.platform)), "noarch"],
                    pinned_packages=fixed,
                    locked_packages=[record for record in preferred if record.name.normalized not in fixed_names],
                    virtual_packages=self._virtual_packages(),
                    # This is conda's default.
                    channel_priority=rattler.ChannelPriority.Flexible,
                    exclude_newer=self._cutoff(),
                    timestamp_policy="allow-missing",
                    add_pip_as_python_dependency=True,
                )
            )
        except SolverError as error:
            lines = str(error).removeprefix("Cannot solve the request because of: ").splitlines()
            day = f" as of {self.settings.exclude_newer}" if self.settings.exclude_newer else ""
            title = f"conda's packages cannot be solved for {self.platform}{day}:"
            advice = "Loosen or remove the packages that are named above."
            raise CondaConflictError("\n  ".join([title, *lines[:_LONGEST_EXPLANATION], advice])) from None
        except Exception as error:  # rattler's errors share no base class.
            raise ChannelError(self._channels(), error) from None

    def _virtual_packages(self) -> list[rattler.GenericVirtualPackage]:
        """Describe the compute nodes. To detect this here would be wrong, because a login node has no GPU."""
        versions = {
            "linux": {"__glibc": self.settings.glibc, "__unix": "0", "__linux": "4.18", **self._cuda()},
            "osx": {"__osx": "13.0", "__unix": "0"},
        }.get(self.platform.system, {"__win": "10", **self._cuda()})
        return [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), BuildString("0"))
            for name, version in versions.items()
        ]

    def _cuda(self) -> dict[str, str]:
        """Return the virtual package __cuda that the spec implies, or nothing if the spec needs no GPU."""
        if override := os.environ.get("CONDA_OVERRIDE_CUDA"):
            return {"__cuda": override}
        for pin in self._roots():
            version = re.search(r"\d+(\.\d+)?", pin.spec)
            if pin.name in CUDA_VERSION_PACKAGES and version:
                return {"__cuda": version[0] if version[1] else f"{version[0]}.99"}
        wants_gpu = any(re.search("cuda|gpu", f"{pin.name} {pin.build}") for pin in self._roots())
        return {"__cuda": "12.99"} if wants_gpu else {}


def _lacks_pip(pin: Pin) -> bool:
    return pin.name == "python" and "pip" not in map(dependency_name, pin.depends or ())


def _match_spec(pin: Pin) -> str:
    """Return the pin as a match spec. rattler knows nothing of the site's mirror, so a channel is given by its URL."""
    return spec_text(replace(pin, url="", channel=channel_urls([pin.channel])[0] if pin.channel else ""))
