"""What is installed in the environment that a job will run with. Its files are read, and its Python is not started."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from envkit.environment.editables import hooked_modules
from envkit.environment.inventory import read_inventory
from envkit.environment.layers import added_folders, base_prefix
from envkit.environment.model import Inventory
from envkit.environment.target import find_target
from envkit.errors import EnvkitError
from envkit.files import read_small
from envkit.jobs.vocabulary import stack_version
from envkit.packages.versions import NumericVersion

logger = logging.getLogger(__name__)

# The modules in which each package defines its config keys.
_CONFIG_MODULES = {
    "deepspeed": (
        "runtime/zero/config.py runtime/zero/offload_config.py runtime/precision_config.py compile/config.py "
        "runtime/compiler.py runtime/zenflow/zenflow_config.py runtime/tensor_parallel/config.py monitor/config.py"
    ),
    "accelerate": "commands/config/config_args.py",
}


@dataclass(frozen=True, kw_only=True)
class Installed:
    # The installed versions. A version is empty if the package is absent or there is no environment.
    deepspeed: str = ""
    accelerate: str = ""
    # The source code of DeepSpeed's and Accelerate's config modules. It is read only if the installed version is not
    # the one that envkit's built-in list of config keys describes.
    deepspeed_source: str = ""
    accelerate_source: str = ""
    # The rest is empty if there is no environment.
    prefix: Path | None = None
    # The user named this environment, so the job certainly runs in it.
    is_chosen: bool = False
    python: tuple[int, ...] = ()
    torch: tuple[int, ...] = ()
    # The folders from which its Python imports, and the modules that the import hooks of editable installs add.
    folders: tuple[Path, ...] = ()
    hooked_modules: frozenset[str] = frozenset()


def read_installed(prefix: str | Path | None, name: str | None) -> Installed:
    """Read the given environment, or else the active one. Return an empty `Installed` if there is neither."""
    try:
        inventory = read_inventory(find_target(prefix, name))
    except EnvkitError as error:
        if prefix or name:
            raise
        logger.info("checking config keys against the stacks' versions, because no environment was read: %s", error)
        return Installed()
    found = {}
    for package, modules in _CONFIG_MODULES.items():
        if installed := inventory.find("pip", package):
            logger.info("checking config keys against the installed %s %s", package, installed.version)
            found[package] = installed.version
            if installed.version != stack_version(package):
                folder = f"{os.path.dirname(installed.record)}/{package}"
                found[f"{package}_source"] = "".join(read_small(f"{folder}/{module}") for module in modules.split())
    return replace(_importable(inventory), is_chosen=bool(prefix or name), **found)  # type: ignore[arg-type]


def _importable(inventory: Inventory) -> Installed:
    series, sites = NumericVersion.parse(inventory.python).series, inventory.all_site_folders
    library = (base_prefix(inventory.prefix, inventory.python) or inventory.prefix) / f"lib/python{series}"
    torch = inventory.find("pip", "torch")
    return Installed(
        prefix=inventory.prefix,
        python=tuple(series),
        torch=tuple(NumericVersion.parse(torch.version)) if torch else (),
        folders=(library, library / "lib-dynload", *map(Path, [*sites, *added_folders(sites)])),
        hooked_modules=frozenset(hooked_modules(sites)),
    )
