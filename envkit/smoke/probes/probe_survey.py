"""What the runner must know before it starts any launcher. Imports no package."""

from __future__ import annotations

import importlib.util
import os
import re

from probekit import driver_gpu_count, emit


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    try:
        with open(os.path.join(os.path.dirname(spec.origin or "") if spec else "", "version.py")) as stream:
            return bool(re.search(r"^cuda\b.*= *['\"]\d", stream.read(), re.MULTILINE))
    except OSError:
        return False


if __name__ == "__main__":
    present = [name for name in ("torch", "deepspeed", "mpi4py") if importlib.util.find_spec(name)]
    emit("survey", "fact", present=present, torch_has_cuda=torch_has_cuda())
    # Last, because a broken driver can crash or hang.
    emit("survey", "fact", gpus=driver_gpu_count())
