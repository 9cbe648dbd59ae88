"""The note that `sync` leaves while it works, so that a killed one is noticed and finished."""

import os
from collections.abc import Iterable

from envkit.files import read_small, write_atomically
from envkit.installed.target import Target

_NAME = "unfinished"


def begin_work(target: Target, keys: Iterable[tuple[str, str]]) -> None:
    write_atomically(target.state_folder / _NAME, "".join(f"{manager} {name}\n" for manager, name in keys))


def finish_work(target: Target) -> None:
    (target.state_folder / _NAME).unlink(missing_ok=True)


def unfinished_work(target: Target) -> list[tuple[str, str]] | None:
    """The packages that an unfinished sync was installing. None when there is no such sync."""
    if not os.path.exists(target.state_folder / _NAME):
        return None
    lines = (line.partition(" ") for line in read_small(target.state_folder / _NAME).splitlines())
    return [(manager, name) for manager, _, name in lines]
