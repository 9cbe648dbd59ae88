"""Network interfaces, and the one that NCCL would choose."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Mapping, Sequence

from envkit.files import read_small

_GET_FLAGS, _GET_ADDRESS = 0x8913, 0x8915
_UP = 0x1
# ncclFindInterfaces tries these in turn.
_NCCL_ORDER = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")


def interface_addresses() -> dict[str, list[str]]:
    """Of each interface that is up and has one. IPv4 comes first."""
    found: dict[str, list[str]] = {}
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with contextlib.suppress(OSError):
                if struct.unpack_from("H", fcntl.ioctl(handle, _GET_FLAGS, request), 16)[0] & _UP:
                    found[name] = [socket.inet_ntoa(fcntl.ioctl(handle, _GET_ADDRESS, request)[20:24])]
    for digits, *_, name in map(str.split, read_small("/proc/net/if_inet6").splitlines()):
        if not (address := ipaddress.IPv6Address(int(digits, 16))).is_link_local:
            found.setdefault(name, []).append(str(address))
    return found


def nccl_selects(value: str, names: Sequence[str]) -> list[str]:
    """NCCL's own matching: by prefix; = for exact names; ^ to exclude."""
    exclude, value = value.startswith("^"), value.removeprefix("^")
    exact, value = value.startswith("="), value.removeprefix("=")
    wanted = [word.partition(":")[0] for word in value.split(",") if word]
    return [name for name in names if any(name == w if exact else name.startswith(w) for w in wanted) != exclude]


def nccl_interface(setting: str, addresses: Mapping[str, Sequence[str]]) -> str | None:
    """`setting` is NCCL_SOCKET_IFNAME."""
    choices = (nccl_selects(value, list(addresses)) for value in ([setting] if setting else _NCCL_ORDER))
    return next((names[0] for names in choices if names), None)
