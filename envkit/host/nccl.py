"""NCCL's settings, and the network interface that the real library picks."""

import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from envkit import process
from envkit.files import read_small

_SYSTEM_CONFIG = "/etc/nccl.conf"
# ncclGetUniqueId makes NCCL read its settings and choose its bootstrap interface. It needs no GPU. The process exits
# at once, because NCCL has started a thread that waits for ranks.
_ASK = """
import ctypes, os, sys
status = ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128))
ctypes.CDLL(None).fflush(None)
os._exit(status)
"""
_LOG_EVERYTHING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL", "NCCL_DEBUG_FILE": "/dev/stdout"}
# Before NCCL 2.8 the line lists every interface with its number, and the first is used.
_CHOSEN = re.compile(r"Bootstrap ?: Using (?:\[0\])?(?P<name>[^\s:]+):(?P<address>[\w.:%]+)<\d+>")
_FOUND_NONE = re.compile(r"no socket interface found|No usable listening interface found")


@dataclass(frozen=True, kw_only=True)
class ChosenInterface:
    """Both fields are None if NCCL finds no interface that it may use."""

    name: str | None = None
    address: str | None = None


def nccl_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with those of NCCL's config files added. As in NCCL, the first value of a name wins."""
    settings = dict(variables)
    # Most releases of NCCL take the home folder from the user's account. The newest take it from HOME.
    homes = (_home_of_account(), variables.get("HOME", ""))
    named = variables.get("NCCL_CONF_FILE")
    for path in [*([named] if named else (f"{home}/.nccl.conf" for home in homes)), _SYSTEM_CONFIG]:
        for line in read_small(path).splitlines():
            name, equals, value = line.partition("=")
            if equals and not name.startswith("#"):
                settings.setdefault(name, value)
    return settings


def _home_of_account() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return ""  # A container may run under an id that has no account.


def ask_for_interface(
    python: Path, library: str, variables: Mapping[str, str], timeout: float
) -> ChosenInterface | None:
    """Load this libnccl in the environment's Python, and return its choice. Return None if it does not answer."""
    command = [str(python), "-I", "-S", "-c", _ASK, library]
    outcome = process.run(command, timeout=timeout, env={**variables, **_LOG_EVERYTHING})
    if chosen := _CHOSEN.search(outcome.output):
        return ChosenInterface(name=chosen["name"], address=chosen["address"])
    return ChosenInterface() if _FOUND_NONE.search(outcome.output) else None
