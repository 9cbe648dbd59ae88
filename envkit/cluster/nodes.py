"""Lists of nodes: ranges, hostfiles, and the scheduler's allocation."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from envkit.errors import EnvkitError, InputError
from envkit.files import display_name, read_text
from envkit.jobs.configs.hostfile import read_hosts
from envkit.schedulers.known import SCHEDULERS

MAX_NODES = 20_000
# A node's name must not start with a dash, because ssh would read it as an option.
_NAME = re.compile(r"\w[\w.@:-]*")
# One item of a list such as "a[1,3],b2". A comma inside brackets does not end the item.
_ITEM = re.compile(r"(?:[^,\s\[]|\[[^\]]*\]?)+")
_NUMBER_RANGE = re.compile(r"(\d+)-(\d+)(?=[,\]/])")


def expand(text: str) -> list[str]:
    """Return the names in a list such as "n[01-04],m1". The items keep their order, since the first node is special."""
    too_many = EnvkitError(f"'{text[:60]}' is more than the limit of {MAX_NODES:,} nodes")
    names: list[str] = []
    for item in _ITEM.findall(text):
        try:
            # Measure the ranges first: ClusterShell would fill the memory with a huge one.
            if sum(abs(int(high) - int(low)) for low, high in _NUMBER_RANGE.findall(item)) > MAX_NODES:
                raise too_many
            nodes = NodeSet(item, resolver=RESOLVER_NOGROUP)
            if len(names) + len(nodes) > MAX_NODES:
                raise too_many
        except (NodeSetException, ValueError) as error:
            raise EnvkitError(f"'{item}' is not a range of nodes, such as node[01-04]: {error}") from None
        names += nodes
    return _valid_names(names)


def _valid_names(names: Iterable[str]) -> list[str]:
    """Return the names without repeats. Raise an error if one cannot be the name of a node."""
    unique = list(dict.fromkeys(names))
    if invalid := [name for name in unique if not _NAME.fullmatch(name)]:
        raise EnvkitError(f"'{invalid[0]}' is not the name of a node")
    return unique


def fold(names: Iterable[str]) -> str:
    """Return the names as ranges, such as "n[01-04]", which is the form that Slurm's --exclude takes."""
    return str(NodeSet.fromlist(list(names), resolver=RESOLVER_NOGROUP))


def abbreviate(names: Iterable[str], width: int = 70) -> str:
    """Return the names as ranges for a message. If that is too wide, return their count and the first ranges."""
    names = list(names)
    text = fold(names)
    return text if len(text) <= width else f"{len(names):,} nodes ({text[: width - 20]}...)"


def choose_nodes(ranges: str | None, hostfile: Path | None) -> list[str]:
    """Return the nodes that --nodes or --hostfile names, or else those of the job that envkit runs in."""
    if ranges and hostfile:
        raise EnvkitError("give --nodes or --hostfile, not both")
    if hostfile:
        hosts, problems = read_hosts(read_text(hostfile), strict=False)
        if problems or not hosts:
            line, cause = problems[0] if problems else (None, "names no host")
            raise InputError(display_name(hostfile), cause, line)
        return _valid_names(hosts)
    of_job = (scheduler.nodes_of_job(os.environ) for scheduler in SCHEDULERS)
    if not (nodes := expand(ranges or next(filter(None, of_job), ""))):
        raise EnvkitError(
            "there is no Slurm allocation, PBS job or LSF job here: run this inside one, or give --nodes or --hostfile"
        )
    return nodes
