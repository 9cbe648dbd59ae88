"""The command that runs a program in an Apptainer image on this machine."""

import shutil
from pathlib import Path

from envkit.site_file import Site

# Apptainer was called Singularity, and many sites still have only that command.
_RUNTIMES = ("apptainer", "singularity")


def container_command(site: Site, image: Path) -> list[str]:
    """Return the words to put before a program. The runtime is the site's, or else the one that is on PATH."""
    runtime = site.container.command or next(filter(shutil.which, _RUNTIMES), _RUNTIMES[0])
    binds = [word for bind in site.container.binds for word in ("--bind", bind)]
    return [runtime, "exec", "--nv", *binds, str(image.absolute())]
