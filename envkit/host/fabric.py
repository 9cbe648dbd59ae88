"""The fast network between the nodes, as this node's devices show it."""

import os
from enum import Enum

from envkit.files import list_folder, read_small
from envkit.site_file import Site


class Fabric(Enum):
    INFINIBAND = "InfiniBand"
    ROCE = "RoCE"
    SLINGSHOT = "Slingshot"
    EFA = "EFA"

    @property
    def needs_plugin(self) -> bool:
        """Whether NCCL reaches it only through the aws-ofi-nccl plugin. For the others, NCCL uses libibverbs itself."""
        return self in (Fabric.SLINGSHOT, Fabric.EFA)


def fabric_of(site: Site) -> Fabric | None:
    """Return the fabric that the site file states, or else this node's. A login node often has none of its own."""
    if site.fabric.kind == "ethernet":
        return None
    return Fabric[site.fabric.kind.upper()] if site.fabric.kind else detect_fabric()


def detect_fabric(root: str = "") -> Fabric | None:
    """Return the fastest fabric that has a device here. `root` is put before /sys and /dev."""
    if any(name.startswith("cxi") for folder in ("dev", "sys/class/cxi") for name in list_folder(f"{root}/{folder}")):
        return Fabric.SLINGSHOT
    adapters = f"{root}/sys/class/infiniband"
    found = {_fabric_of_adapter(f"{adapters}/{name}") for name in list_folder(adapters)}
    return next((fabric for fabric in (Fabric.EFA, Fabric.INFINIBAND, Fabric.ROCE) if fabric in found), None)


def _fabric_of_adapter(folder: str) -> Fabric | None:
    if os.path.basename(os.path.realpath(f"{folder}/device/driver")) == "efa":
        return Fabric.EFA
    # An iWARP adapter also has Ethernet ports, but NCCL does not support it.
    if "RNIC" in read_small(f"{folder}/node_type"):
        return None
    ports = [f"{folder}/ports/{port}" for port in list_folder(f"{folder}/ports")]
    # NCCL skips a port that is not active.
    layers = {read_small(f"{port}/link_layer").strip() for port in ports if "ACTIVE" in read_small(f"{port}/state")}
    if "InfiniBand" in layers:
        return Fabric.INFINIBAND
    return Fabric.ROCE if "Ethernet" in layers else None
