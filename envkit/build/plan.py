"""What `sync` must remove and install to make an environment equal to its lock."""

from collections.abc import Collection
from dataclasses import dataclass

from envkit.checks.comparison import applicable_pins, compare, overwritten
from envkit.installed.contents import promised_files
from envkit.installed.model import Inventory, Package
from envkit.locks.model import Lock, Pin
from envkit.names import numbers

Key = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Plan:
    install: tuple[Pin, ...] = ()
    remove: tuple[Package, ...] = ()
    # Paths in the prefix that no package owns and that do harm. They are moved, not deleted.
    set_aside: tuple[str, ...] = ()
    # The environment that it was made for. Another sync may change that before this one gets its turn.
    basis: Inventory

    def __bool__(self) -> bool:
        return bool(self.install or self.remove or self.set_aside)

    def describe(self) -> list[str]:
        leaving = {package.key: package for package in self.remove}
        lines = []
        for pin in self.install:
            old = leaving.pop(pin.key, None)
            new = " ".join(filter(None, [pin.version or pin.url, pin.build]))
            was = f"{old.version} {old.build}".strip() if old else ""
            verb = "install" if not old else "reinstall" if was == new else "change"
            lines.append(f"{verb:<10}{pin.manager:<6}{pin.name} {f'{was} -> ' * (verb == 'change')}{new}")
        lines += [f"{'remove':<10}{package.manager:<6}{package.label}" for package in leaving.values()]
        return lines + [f"{'set aside':<10}{path}" for path in self.set_aside]


def wanted_pins(lock: Lock, python: str) -> dict[Key, Pin]:
    """For each package, the pin that says the most about it."""
    python = next((pin.version for pin in lock.of("conda") if pin.name == "python" and pin.version), python)
    exact = [pin for pin in applicable_pins(lock, python) if pin.is_exact and not pin.optional]
    return {pin.key: pin for pin in sorted(exact, key=lambda pin: (bool(pin.hashes), bool(pin.url)))}


def make_plan(lock: Lock, inventory: Inventory, damaged: Collection[Key], strays: Collection[str]) -> Plan:
    wanted = wanted_pins(lock, inventory.python)
    own = [package for package in (*inventory.conda, *inventory.pip) if package.record]
    redo: set[Key] = set(damaged)
    drop: set[Key] = set()
    for difference in compare(lock, inventory):
        pin, package = difference.pin, difference.package
        # The user's own checkout stays, unless the lock asks for another checkout.
        if package and package.editable and not (pin and pin.editable):
            continue
        if pin:
            redo.add(pin.key)
        if package and package.owner and ("conda", package.owner) in wanted:
            redo.add(("conda", package.owner))
        elif package:
            drop.add(("conda", package.owner) if package.owner and difference.kind == "manager" else package.key)
    for conda, pip in overwritten(inventory):
        if pip.key in wanted or pip.editable:
            # conda's files are gone for a reason, and putting them back would break pip's copy.
            redo.discard(conda.key)
        elif conda.key in wanted:
            redo.add(conda.key)
            drop.add(pip.key)
    python = wanted.get(("conda", "python"))
    if python and inventory.python and numbers(python.version or "")[:2] != numbers(inventory.python)[:2]:
        # Everything in site-packages moves.
        redo |= {key for key in wanted if key[0] == "pip" or key[1] in inventory.provided}
    # A stray record beside conda's own: both go, and conda's comes back.
    drop |= {key for key in damaged if any(d.key == key and d.owner for d in inventory.distributions)}
    redo &= wanted.keys()
    redo |= _sharing_files(own, redo | drop, inventory) & wanted.keys()
    return Plan(
        install=tuple(pin for key, pin in sorted(wanted.items()) if key in redo),
        remove=tuple(package for package in own if package.key in redo | drop),
        basis=inventory,
        set_aside=tuple(sorted(set(strays))),
    )


def _sharing_files(packages: list[Package], leaving: set[Key], inventory: Inventory) -> set[Key]:
    """Packages that would lose a file when those go, and so on."""
    if not any(package.key in leaving for package in packages):
        return set()
    files = [
        (package.key, {p.path for p in promised_files(package, inventory.prefix) if p.kind != "folder"})
        for package in packages
    ]
    affected = set(leaving)
    while True:
        going = set().union(*(paths for key, paths in files if key in affected))
        if not (more := {key for key, paths in files if key not in affected and not paths.isdisjoint(going)}):
            return affected
        affected |= more
