"""Changing a project's packages where they cannot be had as they are written. Each change leaves a note."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rattler import RepoDataRecord

from envkit.build.project.model import TORCH_FAMILY, Project
from envkit.build.solve.conda import CUDA_VERSION_PACKAGES, CondaSolver
from envkit.locks.conda_spec import dependency_name
from envkit.locks.model import Pin
from envkit.packages.names import channel_name, likely_pypi_name, version_satisfies
from envkit.wording import first_few

# What torch's wheels bring themselves, and what only a channel's own builds need.
_LEFT_OUT = re.compile(
    rf"{'|'.join(CUDA_VERSION_PACKAGES)}|cuda-.*|cudatoolkit-dev|cudnn|nccl|lib(cu(?!rl|ps)|npp|nv).*|magma.*|cpuonly"
    r"|pytorch-mutex|torchtriton|mkl([-_].*)?|intel-openmp|blas|numpy-base|brotlipy|(ana)?conda(-.*)?|_.*"
    r"|pip|setuptools|wheel"
)
_TORCHS_INDEX = re.compile(r"pytorch\.org/whl/")
_PUBLIC_CHANNELS = {
    *("conda-forge", "defaults", "anaconda", "bioconda", "pytorch", "pytorch-nightly", "nvidia"),
    *("huggingface", "pyg", "xformers", "fastai", "dglteam"),
}
# An environment file with this many packages, all at fixed versions, was exported. So was one with every build.
_EXPORT_SIZE = 20


def without_absent_indexes(project: Project) -> Project:
    """Take torch==2.1.0+cu118 as torch==2.1.0 if the project names no index. PyPI never has a version with a "+"."""
    labelled = [pin for pin in project.wishes.of("pip") if "+" in pin.spec and not pin.url]
    if not labelled or any(re.search("index-url|find-links", option) for option in project.wishes.pip_options):
        return project
    pins = [
        replace(pin, spec=re.sub(r"\+[\w.]+", "", pin.spec)) if pin in labelled else pin for pin in project.wishes.pins
    ]
    names = first_few([f"{pin.name}{pin.spec}" for pin in labelled])
    note = f"PyPI's builds stand in for {names}, because the project names no index that has those."
    return project.with_pins(pins, note)


def without_torchs_index(project: Project) -> Project | None:
    """Return the project with PyPI in place of PyTorch's own index, or None if it does not use that.

    No other index is replaced. A private package must never be taken from PyPI, where anyone may have its name.
    """
    options = tuple(option for option in project.wishes.pip_options if not _TORCHS_INDEX.search(option))
    if options == project.wishes.pip_options:
        return None
    notes = (*project.notes, "PyTorch's own index does not answer, so it is left out.")
    return without_absent_indexes(
        replace(project, wishes=replace(project.wishes, pip_options=options), pip_text="", notes=notes)
    )


def has_only_public_channels(project: Project) -> bool:
    """Tell whether every conda package of the project is known to be public, so that PyPI's namesake is the same."""
    channels = [*project.wishes.channels, *(pin.channel for pin in project.wishes.pins if pin.channel)]
    return all(channel_name(channel).partition("/")[0] in _PUBLIC_CHANNELS for channel in channels)


def names_its_torch_build(project: Project) -> bool:
    """Tell whether the project's conda packages say which CUDA its torch has. If not, conda picks a CPU build."""
    torch = project.conda_torch
    names = {pin.name for pin in project.wishes.of("conda")}
    return bool(torch and (torch.build or torch.name != "pytorch" or names & {*CUDA_VERSION_PACKAGES, "cpuonly"}))


def on_conda_forge(project: Project, solver: CondaSolver) -> Project:
    """Return the project for conda-forge and PyPI alone, with torch from PyPI as in envkit's stacks."""
    pins = project.wishes.of("conda")
    records: dict[str, list[RepoDataRecord]] = {pin.name: [] for pin in pins}
    for record in solver.records(list(records)):
        records[record.name.normalized].append(record)
    is_export = all(pin.build for pin in pins) or (len(pins) >= _EXPORT_SIZE and all(pin.spec for pin in pins))
    needed = {name for found in records.values() for name in _dependencies(found)}
    kept, moved, loosened, left_out = [], [], [], []
    for pin in pins:
        found, depends = records[pin.name], _dependencies(records[pin.name])
        is_offered = any(version_satisfies("conda", str(record.version), pin.spec) for record in found)
        pypi = _on_pypi(pin) if "python" in depends or (not found and has_only_public_channels(project)) else None
        if pin.name == "python":
            kept.append(replace(pin, spec=re.sub(r"^==(\d+\.\d+)\..*|^(\d+\.\d+)\..*", r"\1\2.*", pin.spec), build=""))
        elif _LEFT_OUT.fullmatch(pin.name) or (
            is_export and not _is_python_build(pin, depends) and (pin.name in needed or not found)
        ):
            left_out.append(pin.name)
        elif pypi and (TORCH_FAMILY.fullmatch(pin.name) or "pytorch" in depends or is_export or not is_offered):
            moved.append(pypi)
        elif is_offered and not is_export:
            kept.append(replace(pin, build="", channel=""))
        else:
            kept.append(Pin(manager="conda", name=pin.name))
            loosened.append(pin.name)
    on_pip_side = {pin.key for pin in project.wishes.of("pip") if pin.spec or pin.url}
    sentences = {
        "These come from PyPI, in the same versions": [pin.name for pin in moved],
        "These are taken in any version": loosened,
        "These are left to the packages that need them": left_out,
    }
    notes = [f"{start}: {first_few(names, 8)}." for start, names in sentences.items() if names]
    project = replace(project, wishes=replace(project.wishes, channels=("conda-forge",)))
    moved = [pin for pin in moved if pin.key not in on_pip_side]
    return project.with_pins([*kept, *moved, *project.wishes.of("pip")], *notes)


def _dependencies(records: Sequence[RepoDataRecord]) -> set[str]:
    """Return the names that the newest of these records depends on."""
    return {dependency_name(spec) for record in records[-1:] for spec in record.depends}


def _is_python_build(pin: Pin, depends: set[str]) -> bool:
    return bool(likely_pypi_name(pin.name)) and ("python" in depends or pin.build.startswith("py"))


def _on_pypi(pin: Pin) -> Pin | None:
    name = likely_pypi_name(re.sub(r"^pytorch-[gc]pu$", "pytorch", pin.name))
    return Pin(manager="pip", name=name, spec=pypi_specifier(pin.spec)) if name else None


def pypi_specifier(conda_spec: str) -> str:
    """Return conda's range of versions in PyPI's syntax. Of alternatives, which pip cannot write, the last is taken."""
    parts = filter(None, conda_spec.rpartition("|")[2].split(","))
    # To conda, =2.1.0 means 2.1.0.*, but the author meant one release.
    parts_in_full = (re.sub(r"^(\d+\.\d+\.\d+)\.\*$", r"\1", part) for part in parts)
    return ",".join(f"=={part}" if part[0].isdigit() else part for part in parts_in_full)
