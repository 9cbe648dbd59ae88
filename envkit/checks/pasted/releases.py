"""Looking things up in releases.toml."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tomli
from packaging.requirements import Requirement
from packaging.version import Version

from envkit.host.versions import ComputeCapability
from envkit.packages.names import version_satisfies
from envkit.packages.versions import NumericVersion

_Value = TypeVar("_Value")


class WantedTorch(NamedTuple):
    """The series of torch that an extension is built for, such as 2.4."""

    series: NumericVersion
    # An extension that uses torch's stable ABI also runs with every later torch.
    or_later: bool = False

    def accepts(self, torch: NumericVersion) -> bool:
        return torch.series == self.series or (self.or_later and torch.series > self.series)

    def __str__(self) -> str:
        return f"{self.series} or later" if self.or_later else str(self.series)


@cache
def _table() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_suffix(".toml").read_text())


def _entry_for(version: str, entries: Mapping[str, _Value]) -> _Value | None:
    """Look up a version in a table where each key is the first version to which its entry applies."""
    release = re.match(r"\d{1,9}(\.\d{1,9})*(\.post\d{1,9})?", version)
    earlier = [key for key in entries if release and Version(key) <= Version(release[0])]
    return entries[max(earlier, key=Version)] if earlier else None


def torch_for(extension: str, version: str) -> WantedTorch | None:
    """Return the torch that this release of an extension is built for, if that is known."""
    entry: str | None = _entry_for(version, _table()["torch_for"].get(extension, {}))
    return WantedTorch(NumericVersion.parse(entry), entry.endswith("+")) if entry else None


def release_for(extension: str, torch: NumericVersion) -> str | None:
    """Return the first version of an extension that is built for this torch, if that is known."""
    versions: list[str] = list(_table()["torch_for"].get(extension, {}))
    return next((v for v in versions if (wanted := torch_for(extension, v)) and wanted.accepts(torch)), None)


def cuda_on_pypi(torch: NumericVersion) -> NumericVersion:
    """Return the CUDA of this torch's wheel on PyPI, for Linux on x86-64. It is empty if it is not known."""
    return NumericVersion.parse(_entry_for(str(torch), _table()["cuda_on_pypi"]) or "")


@cache
def _needs(table: str = "needs") -> list[tuple[Requirement, str]]:
    return [(Requirement(releases), need) for releases, need in _table()[table].items()]


def packages_with_needs() -> set[str]:
    return {releases.name for releases, _ in _needs()}


def needs_of(name: str, version: str, table: str = "needs") -> tuple[str, ...]:
    """Return those requirements of a release that the table knows."""
    return tuple(
        need
        for releases, need in _needs(table)
        if releases.name == name and version_satisfies("pip", version, str(releases.specifier))
    )


def gcc_for_nvcc(cuda: NumericVersion) -> int:
    """Return the major version of GCC to install beside this nvcc."""
    return int(_entry_for(str(cuda), _table()["gcc_for_nvcc"]) or 0)


def deepspeed_accepts(deepspeed: str, nvcc: NumericVersion, cuda: NumericVersion) -> bool:
    """Tell whether this DeepSpeed compiles ops with this nvcc, for a torch that was built with this CUDA."""
    if nvcc == cuda or nvcc.major != cuda.major:
        return nvcc == cuda
    limits = [NumericVersion.parse(limit) for limit in _entry_for(deepspeed, _table()["deepspeed_mixes_up_to"]) or []]
    return not limits or any(limit.major == cuda.major and max(nvcc, cuda) <= limit for limit in limits)


def capability_of(gpu: str) -> ComputeCapability | None:
    for number, pattern in _table()["capability"].items():
        if re.search(rf"\b(?:{pattern})(?:D|Ti)?\b", gpu, re.IGNORECASE):
            return ComputeCapability.from_sm(int(number))
    return None
