"""Grouping the compiled files that a job loads into one process, and tracing each group with the dynamic loader."""

import logging
import os
import platform
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from envkit.environment.loader import Trace, library_path, trace
from envkit.environment.manifest import RecordedFile
from envkit.environment.model import Inventory, Package
from envkit.environment.target import Target
from envkit.files import is_elf, list_folder
from envkit.locks.pip_spec import local_path
from envkit.packages.names import pypi_name
from envkit.packages.versions import NumericVersion
from envkit.parallel import THREADS, thread_map

_log = logging.getLogger(__name__)
MPI_LIBRARY = re.compile(r"lib(mpi|mpich|mpi_cray|mpi_ibm|mpi_gnu\w*)\.so")
_MPI4PY_NAMES = ("libmpi.so", "libmpi.so.12", "libmpi.so.40")
_EXTENSION = re.compile(r"\.(?:cpython-(\d+)\w*-[\w-]+|abi3)\.so$")
# The files of one trace are passed in LD_PRELOAD, and the kernel limits an environment variable to 128 KiB.
_ROOTS_PER_TRACE = 400


@dataclass(frozen=True, kw_only=True)
class Linking:
    """The loader's traces for all the extension modules of an environment."""

    # The trace of a training process: torch, the packages that require torch, and mpi4py.
    job: Trace
    # The trace of mpi4py together with the plugins of its MPI library.
    mpi: Trace | None
    # The traces of all remaining extension modules.
    others: tuple[Trace, ...]
    # Each recorded shared library, with the package that installed it.
    owners: dict[str, Package]
    # Each package's extension modules for this Python version.
    extensions: dict[Package, list[str]]
    # The extension modules of packages that were built only for another Python version.
    foreign_extensions: dict[Package, list[str]]
    mpirun: str | None
    # Libraries that are loaded later with dlopen: each name, with the copy on LD_LIBRARY_PATH that would be found.
    opened_later: dict[str, str]

    @property
    def traces(self) -> list[Trace]:
        return [one for one in (self.job, self.mpi, *self.others) if one]

    @property
    def mpi_library(self) -> str | None:
        """The path of the MPI library that mpi4py loads."""
        loaded = self.mpi.loaded if self.mpi else {}
        return next((path for name, path in reversed(loaded.items()) if MPI_LIBRARY.match(name)), None)


def survey_linking(
    target: Target,
    inventory: Inventory,
    recorded: Sequence[tuple[Package, list[RecordedFile]]],
    variables: Mapping[str, str],
) -> Linking:
    """Trace every extension module of the target, with the environment variables that a job would have."""

    def run(roots: Sequence[str]) -> Trace:
        return trace(target.python, target.prefix, roots, variables)

    # The system's package manager renames files after a wheel's RECORD was written, so that list cannot be used.
    recorded = [(package, files) for package, files in recorded if not package.from_system]
    owners = {file.path: package for package, files in recorded for file in files if ".so" in file.path}
    modules = {path: package for path, package in owners.items() if "-packages/" in path or package.editable}
    on_torch = {inventory.installer_of(d) for d in inventory.distributions if _is_built_on_torch(d)}
    extensions, foreign = sort_extensions(modules, inventory, on_torch)
    mpi4py = next((package for package in extensions if package.key.name == "mpi4py"), None)
    mpi_roots = _mpi4py_roots(extensions[mpi4py], inventory, variables, run) if mpi4py else []
    torch_first = sorted(on_torch & extensions.keys(), key=lambda package: "torch" not in package.topics)
    torch = inventory.find("pip", "torch")
    global_deps = f"{os.path.dirname(torch.record)}/torch/lib/libtorch_global_deps.so" if torch else ""
    job_roots = [global_deps] if global_deps in owners else []
    job_roots += [path for package in torch_first for path in extensions[package]] + mpi_roots
    rest = [path for package, paths in extensions.items() if package not in (*on_torch, mpi4py) for path in paths]
    batches = [rest[start : start + _ROOTS_PER_TRACE] for start in range(0, len(rest), _ROOTS_PER_TRACE)]
    _log.info("tracing %d compiled files of a training job, and %d others", len(job_roots), len(rest))
    job, *others = thread_map(run, [job_roots, *batches], at_once=THREADS)
    mpi = run([*mpi_roots, *_plugins(run(mpi_roots), inventory)]) if mpi_roots else None
    # A damaged file can crash the loader. Tracing each package separately shows which package has that file.
    for failed in [one for one in (job, *others) if one.failure]:
        roots_by_package: dict[Package | None, list[str]] = {}
        for root in failed.roots:
            roots_by_package.setdefault(owners.get(root), []).append(root)
        if len(roots_by_package) < 2:
            continue
        _log.info("the loader failed, so %d packages are traced separately", len(roots_by_package))
        parts = thread_map(run, roots_by_package.values())
        if failed is job:
            job, *parts = parts
        others = [one for one in others if one is not failed] + parts
    path = variables.get("PATH")
    return Linking(
        job=job,
        mpi=mpi,
        others=tuple(others),
        owners=owners,
        extensions=extensions,
        foreign_extensions=foreign,
        mpirun=shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path),
        opened_later=_opened_later(owners, variables),
    )


def _is_built_on_torch(distribution: Package) -> bool:
    """Tell whether the distribution is torch, or requires torch without any extra."""
    required = (
        pypi_name(re.split(r"[^\w.-]", text, maxsplit=1)[0]) for text in distribution.depends if "extra" not in text
    )
    return distribution.key.name == "torch" or "torch" in required


def sort_extensions(
    owners: Mapping[str, Package], inventory: Inventory, on_torch: set[Package]
) -> tuple[dict[Package, list[str]], dict[Package, list[str]]]:
    """Return the extension modules by package: those for this Python, and those of packages that have none for it."""
    tag = "".join(map(str, NumericVersion.parse(inventory.python).series))
    native: dict[Package, list[str]] = {}
    foreign: dict[Package, list[str]] = {}
    for path, package in owners.items():
        name = os.path.basename(path)
        match = _EXTENSION.search(name)
        # torchvision and xformers load a file named _C.so, which has no Python version tag.
        untagged = package in on_torch and re.fullmatch(r"_\w+\.so", name)
        root = local_path(package.url) if package.editable else package.layer or inventory.prefix
        is_test_file = "/test" in path.removeprefix(os.path.dirname(package.record)).removeprefix(str(root))
        if not (match or untagged) or is_test_file:
            continue
        if match and (match[1] not in (None, tag) or (name.endswith("-musl.so") and platform.libc_ver()[0] == "glibc")):
            foreign.setdefault(package, []).append(path)
        else:
            native.setdefault(package, []).append(path)
    # Some wheels have modules for several CPUs, and Python loads only those for its own.
    for package, paths in native.items():
        native[package] = [path for path in paths if not _is_for_another_cpu(path)] or paths
    return native, {package: paths for package, paths in foreign.items() if package not in native}


def _is_for_another_cpu(path: str) -> bool:
    return path.endswith("-linux-gnu.so") and ("-x86_64-" in os.path.basename(path)) != (os.uname().machine == "x86_64")


def _mpi4py_roots(
    extensions: list[str], inventory: Inventory, variables: Mapping[str, str], run: Callable[[Sequence[str]], Trace]
) -> list[str]:
    """Return the files that `from mpi4py import MPI` would load."""
    modules = [path for path in extensions if os.path.basename(path).startswith("MPI.")]
    if len(modules) < 2:
        return modules
    # mpi4py's wheels have one module for each MPI family. This follows its _mpiabi.py, which first loads a library.
    if abi := variables.get("MPI4PY_MPIABI"):
        family = "openmpi" if re.sub("[ _-]", "", abi.lower()) == "openmpi" else "mpich"
        return [path for path in modules if f"MPI.{family}." in path]
    if not (library := _library_for_mpi4py(inventory, variables, run)):
        return modules[:1]
    family = "openmpi" if mpi_family(library) == "Open MPI" else "mpich"
    return [library, *(path for path in modules if f"MPI.{family}." in path)]


def _library_for_mpi4py(
    inventory: Inventory, variables: Mapping[str, str], run: Callable[[Sequence[str]], Trace]
) -> str | None:
    """Return the first MPI library in the environment, or else the first that the dynamic loader finds by name."""
    chosen = variables.get("MPI4PY_LIBMPI")
    places = chosen.split(":") if chosen else [*(f"{prefix}/lib" for prefix in inventory.own_prefixes), ""]
    for place in places:
        is_folder = not place or os.path.isdir(place)
        for name in [os.path.join(place, name) for name in _MPI4PY_NAMES] if is_folder else [place]:
            found = name if "/" in name else run([name]).loaded.get(name)
            # mpi4py goes on past a file that does not load, such as the linker script libmpi.so of Open MPI's wheel.
            if found and is_elf(found):
                return found
    return None


def _plugins(mpi: Trace, inventory: Inventory) -> list[str]:
    """Return the Open MPI and PMIx plugins of the traced MPI library, if that library is inside the environment."""
    library = next((path for name, path in mpi.loaded.items() if MPI_LIBRARY.match(name)), "")
    folders = [f"{os.path.dirname(library)}/{name}" for name in ("openmpi", "pmix")]
    plugins = [
        f"{folder}/{name}"
        for folder in folders
        for name in list_folder(folder)
        if re.fullmatch(r"(pmix_)?mca_\w+\.so", name)
    ]
    # OpenSHMEM's plugins are in the same folder, and MPI never loads them.
    plugins = [path for path in plugins if not re.search("/mca_(atomic|memheap|scoll|spml|sshmem)_", path)]
    return plugins if inventory.own_prefix_with(library) else []


def _opened_later(owners: Mapping[str, Package], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the cuDNN libraries on LD_LIBRARY_PATH that would be loaded instead of those in the cuDNN wheel.

    cuDNN loads its sub-libraries with dlopen, so no trace shows them. LD_LIBRARY_PATH wins over the wheel's RUNPATH.
    """
    names = {os.path.basename(path) for path in owners if "/nvidia/cudnn/lib/libcudnn_" in path}
    folders = library_path(variables) if names else []
    return {
        name: f"{folder}/{name}" for folder in reversed(folders) for name in names.intersection(list_folder(folder))
    }


def mpi_family(path: str) -> str | None:
    """Return "MPICH" or "Open MPI" for an MPI library or launcher, or None if the file names do not show which."""
    real = os.path.realpath(path)
    names = f"{os.path.basename(path)} {os.path.basename(real)}"
    if re.search(r"hydra|libmpich|libmpi\.so\.12", names):
        return "MPICH"
    if re.search(r"orterun|prte|openmpi|libmpi\.so\.(20|40)", names):
        return "Open MPI"
    siblings = set(list_folder(os.path.dirname(real)))
    families = [name for name, tool in (("MPICH", "hydra_pmi_proxy"), ("Open MPI", "ompi_info")) if tool in siblings]
    return families[0] if len(families) == 1 else None
