"""The fix for a fault that one of the site's modules would cure."""

from collections.abc import Sequence

from envkit.checks.facts import Facts
from envkit.rules import Fix


def load_modules(facts: Facts, modules: Sequence[str]) -> Fix:
    """Return the command that loads those of the modules that this shell lacks. It is empty if there are none."""
    loaded = facts.variables.get("LOADEDMODULES", "").split(":")
    # A module that is named without its version is loaded under its full name.
    absent = [name for name in modules if not any(f"{full}/".startswith(f"{name}/") for full in loaded)]
    return Fix.run("module", "load", *absent) if absent else Fix()


def load_site_mpi(facts: Facts) -> Fix:
    advice = "load the module of this machine's MPI, and no other MPI's; on a Cray, that is cray-mpich-abi"
    return load_modules(facts, facts.site.mpi.modules) or Fix.say(advice)
