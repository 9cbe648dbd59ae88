"""`envkit pack`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from envkit.build.pack.packing import make_pack
from envkit.environment.target import find_target
from envkit.rules import Report


def pack(
    output: Path,
    *,
    prefix: Path | None = None,
    name: str | None = None,
    strict: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Write an environment as one file, and report what cannot travel in it."""
    return replace(make_pack(find_target(prefix, name), output, progress), strict=strict).finished()
