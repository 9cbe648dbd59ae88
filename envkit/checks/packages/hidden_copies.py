"""Where a required package may have come from, before a setting or a moved folder took it off the import path."""

import os
from typing import NamedTuple

from envkit.checks.facts import Facts
from envkit.environment.distributions import read_distributions
from envkit.environment.layers import added_folders, base_prefix
from envkit.environment.model import Package
from envkit.packages.versions import NumericVersion
from envkit.rules import Fix


class HiddenCopy(NamedTuple):
    explanation: str
    fix: Fix


def hidden_copy(name: str, facts: Facts) -> HiddenCopy | None:
    """Return why the environment may once have seen this PyPI package, and how to see it again."""
    prefix, python = facts.target.prefix, facts.inventory.python
    for folder, file in added_folders(facts.inventory.all_site_folders).items():
        if folder.endswith("-packages") and not os.path.isdir(folder):
            explanation = f"{file} adds {folder} to the import path, and that folder is gone."
            return HiddenCopy(explanation, Fix.say(f"correct {file}"))
    packages_folder = f"lib/python{NumericVersion.parse(python).series}/site-packages"
    if (base := base_prefix(prefix, python)) and _has(name, f"{base}/{packages_folder}"):
        return HiddenCopy(
            f"The venv's base, {base}, has it, but pyvenv.cfg says include-system-site-packages = false.",
            Fix.say(f"set include-system-site-packages = true in {prefix}/pyvenv.cfg"),
        )
    user_site = f"{facts.variables.get('HOME', '')}/.local/{packages_folder}"
    if facts.variables.get("PYTHONNOUSERSITE") and _has(name, user_site):
        return HiddenCopy(f"It is in {user_site}, which PYTHONNOUSERSITE hides.", Fix.unset("PYTHONNOUSERSITE"))
    return None


def _has(name: str, folder: str) -> bool:
    return any(isinstance(found, Package) and found.key.name == name for found in read_distributions([folder]))
