"""The compilers that an op build would use."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

_USUAL_TOOLKIT = "/usr/local/cuda"


def find_nvcc(variables: Mapping[str, str]) -> Path | None:
    """Where torch's extension builder would look for nvcc. The file may not exist."""
    home = variables.get("CUDA_HOME") or variables.get("CUDA_PATH")
    if not home and (on_path := shutil.which("nvcc", path=variables.get("PATH"))):
        home = os.path.dirname(os.path.dirname(on_path))
    if not home and os.path.exists(_USUAL_TOOLKIT):
        home = _USUAL_TOOLKIT
    return Path(home, "bin/nvcc") if home else None
