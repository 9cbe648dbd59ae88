"""Locks for several platforms. conda-lock.yml has rows for each, and the requirements files have markers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.markers import Marker

from envkit.errors import InputError
from envkit.files import read_text
from envkit.locks import stacks
from envkit.locks.model import Lock, Pin, merge
from envkit.locks.pip_spec import requirement_text
from envkit.locks.reading import read_lock
from envkit.packages.names import marker_environment
from envkit.packages.platforms import Platform

_ROW_PLATFORM = re.compile(r"""^[ -]+platform: *["']?([\w-]+)""", re.MULTILINE)


def platforms_in(files: Iterable[Path]) -> list[Platform]:
    """Return the platforms of the conda-lock file among these, in its order. Without one, the list is empty."""
    texts = (read_text(file) for file in files if file.name.endswith(stacks.CONDA_LOCK))
    return [Platform.parse(name) for name in dict.fromkeys(n for text in texts for n in _ROW_PLATFORM.findall(text))]


def read_by_platform(files: Sequence[Path]) -> dict[Platform, Lock]:
    """Return what the files hold for each of their platforms. Files that name none are taken to be for this one."""
    return {
        platform: merge([read_lock(file, str(platform)) for file in files])
        for platform in platforms_in(files) or [Platform.host()]
    }


def pins_for(lock: Lock, platform: Platform, python: str = "") -> list[Pin]:
    """Return the pins whose markers hold on the platform, without those markers. The lock's Python is the default."""
    variables = marker_environment(python or python_of(lock.pins)) | platform.marker_variables
    pins = []
    for pin in lock.pins:
        try:
            if not pin.marker or Marker(pin.marker).evaluate(variables):
                pins.append(replace(pin, marker="") if pin.marker else pin)
        except (ValueError, KeyError) as error:
            raise InputError(pin.file, f"the marker of {pin.name} cannot be evaluated: {error}", pin.line) from None
    return pins


def python_of(pins: Iterable[Pin]) -> str:
    """Return the version of conda's Python, or "" if the pins do not fix it."""
    return next((pin.version or "" for pin in pins if pin.key == ("conda", "python")), "")


def joined_pip_pins(locks: Mapping[Platform, Lock]) -> list[Pin]:
    """Return the PyPI pins of all platforms as one list. A pin that some platform lacks gets a marker."""
    copies: dict[str, dict[Platform, Pin]] = {}
    for platform, lock in locks.items():
        for pin in lock.of("pip"):
            copies.setdefault(requirement_text(pin), {})[platform] = pin
    return [
        replace(
            next(iter(pins.values())),
            hashes=tuple(sorted({value for pin in pins.values() for value in pin.hashes})),
            via=tuple(sorted({name for pin in pins.values() for name in pin.via})),
            marker="" if len(pins) == len(locks) else str(Marker(" or ".join(map(_marker, pins)))),
        )
        for pins in copies.values()
    ]


def _marker(platform: Platform) -> str:
    return " and ".join(f'{key} == "{platform.marker_variables[key]}"' for key in ("sys_platform", "platform_machine"))
