"""The shell commands that load a site's modules and set its variables, before an environment is activated."""

import shlex
from collections.abc import Sequence

from envkit.environment.target import Target
from envkit.site_file import Site


def uses_site_mpi(target: Target) -> bool:
    """Tell whether the environment has mpi4py and no MPI library, so that mpi4py loads the machine's own."""
    has_mpi4py = any(target.prefix.glob("lib/python*/site-packages/mpi4py"))
    return has_mpi4py and not any(target.prefix.glob("lib/libmpi.so*"))


def site_modules(site: Site, target: Target) -> list[str]:
    """Return the modules for this environment. The site's MPI is left out where it would mix with another."""
    return [*site.modules, *(site.mpi.modules if site.mpi.modules and uses_site_mpi(target) else ())]


def setup_lines(site: Site, modules: Sequence[str], *, on_failure: str = "exit") -> list[str]:
    """Return bash commands that load these modules, and then set the site's variables."""
    lines = []
    if modules:
        lines += [
            # A job that was submitted with --export=NONE, or a shell that ssh started, lacks the module function.
            "# shellcheck source=/dev/null",
            "command -v module >/dev/null || source /etc/profile",
            *(shlex.join(["module", "use", folder]) for folder in site.module_paths),
            f"{shlex.join(['module', 'load', *modules])} || {on_failure}",
        ]
    if site.library_paths:
        folders = shlex.quote(":".join(site.library_paths))
        lines.append(f"export LD_LIBRARY_PATH={folders}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}")
    # The site's values are defaults, so a variable that is set already keeps its value.
    lines += (f"export {name}=${{{name}-{shlex.quote(str(value))}}}" for name, value in site.variables.items())
    return lines
