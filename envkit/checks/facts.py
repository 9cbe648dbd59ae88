"""The facts about one environment and its host. Each is read when a check first asks for it, and only once."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from envkit.environment.activation import Activation, activate
from envkit.environment.builds import DeepSpeedBuild, TorchBuild, read_deepspeed, read_torch, search_binary
from envkit.environment.disk import Disk, read_recorded_files, survey_disk
from envkit.environment.editables import Editable, read_editables
from envkit.environment.inventory import read_inventory
from envkit.environment.linking import Linking, survey_linking
from envkit.environment.manifest import RecordedFile
from envkit.environment.model import Inventory, Package
from envkit.environment.target import Target
from envkit.environment.target_python import Interpreter, ask_interpreter
from envkit.files import is_elf, list_folder
from envkit.host.driver import Driver, query_driver
from envkit.host.fabric import Fabric, fabric_of
from envkit.host.nccl import nccl_settings
from envkit.host.resources import Resources, read_resources
from envkit.host.toolchain import Toolchain, read_toolchain
from envkit.site_file import Site, read_site

_Fact = TypeVar("_Fact")
# The N in libmpi.so.N: 40 for Open MPI, and 12 for MPICH.
_MPI_ABIS = (40, 12)
_NCCL = "libnccl.so.2"


class _read_once(Generic[_Fact]):
    """A cached property that is safe in threads: a second thread waits for the value that the first is reading."""

    def __init__(self, read: "Callable[[Facts], _Fact]") -> None:
        self._read, self._lock = read, threading.Lock()

    def __get__(self, facts: "Facts", owner: object) -> _Fact:
        with self._lock:
            if self._read.__name__ not in vars(facts):
                setattr(facts, self._read.__name__, self._read(facts))
        fact: _Fact = vars(facts)[self._read.__name__]
        return fact


class Facts:
    """What the static rules judge.

    With `deep`, every recorded file is hashed. With `reads_code`, which `deep` implies, Python's source files are
    hashed, and bytecode and the folders of packages are examined. `--live` needs that for the modules that it
    does not import.
    """

    def __init__(self, target: Target, *, deep: bool = False, reads_code: bool = False) -> None:
        self.target, self.deep, self.reads_code = target, deep, deep or reads_code

    @_read_once
    def inventory(self) -> Inventory:
        return read_inventory(self.target)

    @_read_once
    def site(self) -> Site:
        return read_site()

    @_read_once
    def activation(self) -> Activation:
        return activate(self.target)

    @_read_once
    def variables(self) -> dict[str, str]:
        """The environment variables that a job would see after activating the environment."""
        return self.activation.variables

    @_read_once
    def recorded_files(self) -> list[tuple[Package, list[RecordedFile]]]:
        """Each package of every layer, with the files that its record lists."""
        return read_recorded_files(self.inventory)

    @_read_once
    def disk(self) -> Disk:
        return survey_disk(self.inventory, self.recorded_files, deep=self.deep, hashes_source=self.reads_code)

    @_read_once
    def has_python(self) -> bool:
        """Whether the environment is meant to have a Python. That Python may be broken."""
        return bool(self.inventory.python) or os.path.lexists(self.target.python)

    @_read_once
    def interpreter(self) -> Interpreter:
        return ask_interpreter(self.target, self.inventory, self.variables)

    @_read_once
    def editables(self) -> list[Editable]:
        return read_editables(self.recorded_files)

    @_read_once
    def has_traceable_python(self) -> bool:
        return is_elf(self.target.python) and os.access(self.target.python, os.X_OK)

    @_read_once
    def linking(self) -> Linking | None:
        """The dynamic loader's traces, or None when the environment's Python is not an ELF executable."""
        if not self.has_traceable_python:
            return None
        built_in_place = [(editable.package, editable.compiled_files()) for editable in self.editables]
        return survey_linking(self.target, self.inventory, [*self.recorded_files, *built_in_place], self.variables)

    @_read_once
    def torch(self) -> TorchBuild | None:
        return read_torch(self.inventory)

    @_read_once
    def deepspeed(self) -> DeepSpeedBuild | None:
        return read_deepspeed(self.inventory)

    @_read_once
    def driver(self) -> Driver:
        return query_driver(self.target, self.variables)

    @_read_once
    def toolchain(self) -> Toolchain:
        return read_toolchain(self.target, self.inventory, self.variables)

    @_read_once
    def resources(self) -> Resources:
        return read_resources()

    @_read_once
    def fabric(self) -> Fabric | None:
        return fabric_of(self.site)

    @_read_once
    def nccl_settings(self) -> dict[str, str]:
        """The variables that NCCL sees, with those of its config files."""
        return nccl_settings(self.variables)

    @_read_once
    def asks_for_nccl_plugin(self) -> bool:
        network, plugin = (self.nccl_settings.get(name, "").lower() for name in ("NCCL_NET", "NCCL_NET_PLUGIN"))
        return network not in ("", "ib", "socket") or plugin not in ("", "none")

    @_read_once
    def nccl_library(self) -> str | None:
        """The path of the libnccl that a job loads. Some builds of torch have NCCL inside them, and load none."""
        if not self.linking:
            return None
        installed = (path for path in self.linking.owners if path.endswith(f"/{_NCCL}") and os.path.exists(path))
        return self.linking.job.loaded.get(_NCCL) or next(installed, None)

    @_read_once
    def mpi_library(self) -> str | None:
        """The path of the MPI library that mpi4py loads, or else of the one in the environment."""
        if self.linking and self.linking.mpi_library:
            return self.linking.mpi_library
        candidates = (f"{prefix}/lib/libmpi.so.{abi}" for prefix in self.inventory.own_prefixes for abi in _MPI_ABIS)
        return next(filter(os.path.exists, candidates), None)

    @_read_once
    def open_mpi_components(self) -> set[str]:
        """The MCA components, such as pml_ob1, that are built into Open MPI's libraries or installed as plugins."""
        folder = os.path.dirname(os.path.realpath(self.mpi_library or ""))
        names = [name for name in list_folder(folder) if name.startswith(("libmpi.so", "libopen-pal.so"))]
        libraries = {os.path.realpath(f"{folder}/{name}") for name in names}
        built_in = {name for library in libraries for name in search_binary(library, rb"mca_(\w+)_component\0")}
        files = [*list_folder(f"{folder}/openmpi"), *list_folder(f"{folder}/openmpi/lib/openmpi3")]
        return built_in | {name.removeprefix("mca_").removesuffix(".so") for name in files if name.endswith(".so")}
