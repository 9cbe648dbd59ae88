"""Locks of PyPI packages alone are installed into a venv."""

import platform
import re
import shutil
import sys
from dataclasses import replace

from envkit import process
from envkit.errors import EnvkitError
from envkit.locks.model import Coverage, Lock
from envkit.names import version_satisfies

_TIMEOUT = 60
_MINORS = range(20, 6, -1)


def for_venv(lock: Lock) -> Lock:
    """A frozen venv asks conda for nothing but a Python of its version."""
    conda = lock.of("conda")
    if not conda or not lock.of("pip") or any(pin.is_exact or pin.name not in ("python", "pip") for pin in conda):
        return lock
    minor = next(
        (found[0] for pin in conda if pin.name == "python" and (found := re.search(r"\d+\.\d+", pin.spec))), ""
    )
    return replace(lock, pins=tuple(lock.of("pip")), conda=Coverage.NOTHING, python=minor and f"=={minor}.*")


def find_python(wanted: str) -> str:
    """envkit's own if it fits, or else one on PATH. The last number of the version may differ."""
    wanted = re.sub(r"^(==\d+\.\d+)\.\d.*", r"\1.*", wanted)
    if version_satisfies("pip", platform.python_version(), wanted):
        return sys.executable
    for path in filter(None, (shutil.which(f"python3.{minor}") for minor in _MINORS)):
        answer = process.run([path, "-I", "-c", "import platform; print(platform.python_version())"], timeout=_TIMEOUT)
        if answer.ok and version_satisfies("pip", answer.output.strip(), wanted):
            return path
    raise EnvkitError(
        f"the lock is for Python {wanted}, and none on PATH fits. Install one, such as with uv python install"
    )
