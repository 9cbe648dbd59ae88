"""What differs between two locks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from envkit.locks.by_platform import pins_for
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import local_path
from envkit.packages.names import PackageKey, same_channel, version_satisfies
from envkit.packages.platforms import Platform

ABSENT = "absent"


class Change(NamedTuple):
    # "conda", "pip", or "env" for an environment variable.
    kind: str
    name: str
    old: str
    new: str
    # The platforms that the change is limited to. It is empty if the change is the same on all.
    platforms: tuple[Platform, ...] = ()

    @property
    def text(self) -> str:
        where = f" ({', '.join(map(str, self.platforms))})" if self.platforms else ""
        return f"{self.name}: {self.old} -> {self.new}{where}"

    def __str__(self) -> str:
        return f"{self.kind:<6}{self.text}"


def changes(before: Mapping[Platform, Lock], after: Mapping[Platform, Lock]) -> list[Change]:
    """Return each package and variable that was added, removed or changed."""
    platforms = list(dict.fromkeys([*after, *before]))
    found: dict[Change, list[Platform]] = {}
    for platform in platforms:
        for change in _changes_on(platform, before.get(platform, Lock()), after.get(platform, Lock())):
            found.setdefault(change, []).append(platform)
    return [
        change if found[change] == platforms else change._replace(platforms=tuple(found[change]))
        for change in sorted(found)
    ]


def _changes_on(platform: Platform, before: Lock, after: Lock) -> list[Change]:
    old, new = _required(before, platform), _required(after, platform)
    found = [
        Change(key.manager, key.name, *labels)
        for key in old.keys() | new.keys()
        if (labels := _labels(old.get(key), new.get(key)))
    ]
    old_values, new_values = dict(before.variables), dict(after.variables)
    for name in old_values.keys() | new_values.keys():
        if old_values.get(name) != new_values.get(name):
            # A value may be a secret.
            labels = ("set" if name in old_values else ABSENT, "set" if name in new_values else ABSENT)
            found.append(Change("env", name, labels[0], "another value" if labels[0] == labels[1] else labels[1]))
    return found


def _required(lock: Lock, platform: Platform) -> dict[PackageKey, Pin]:
    return {_key(pin): pin for pin in pins_for(lock, platform) if not pin.optional}


def _key(pin: Pin) -> PackageKey:
    # Two copies of a project each have their own folder as a pin. That is no difference between their locks.
    return PackageKey("pip", "the local project") if not pin.name and _is_own_folder(pin) else pin.key


def _is_own_folder(pin: Pin) -> bool:
    path = local_path(pin.url)
    return bool(path and pin.file and path == Path(os.path.abspath(pin.file)).parent)


def _labels(old: Pin | None, new: Pin | None) -> tuple[str, str] | None:
    """Describe each side by what tells it from the other. Return None if they are the same package."""
    if not old or not new:
        return _label(old), _label(new)
    is_same_version = bool(old.version and new.version) and all(
        version_satisfies(old.manager, str(one.version), other.spec) for one, other in ((old, new), (new, old))
    )
    if _label(old) != _label(new) and not (is_same_version and old.build == new.build):
        return _label(old), _label(new)
    if old.channel and new.channel and not same_channel(old.channel, new.channel):
        return f"{_label(old)} from {old.channel}", f"{_label(new)} from {new.channel}"
    kinds = [{value.partition(":")[0] for value in pin.hashes} for pin in (old, new)]
    if kinds[0] & kinds[1] and set(old.hashes).isdisjoint(new.hashes):
        return _label(old), f"{_label(new)} with another hash"
    return None


def _label(pin: Pin | None) -> str:
    if not pin:
        return ABSENT
    location = "" if _is_own_folder(pin) else pin.url
    text = pin.version or location or pin.spec or ("from its folder" if pin.url else "any version")
    return f"{text} {pin.build}".strip()
