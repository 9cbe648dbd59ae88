"""Which CUDA the torch of a lock is built for."""

import re
from collections.abc import Sequence

from envkit.locks.model import Pin
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion

_RUNTIME = re.compile(r"nvidia-cuda-runtime(-cu\d+)?")
# Before this release, the wheel on PyPI had CUDA 10 inside it, and did not depend on NVIDIA's wheels.
_FIRST_WITH_NVIDIA_WHEELS = (1, 13)


def cuda_of_torch(pins: Sequence[Pin], platform: Platform) -> NumericVersion | None:
    """Return the CUDA of the torch among these PyPI pins. It is empty for a CPU build, and None without a torch."""
    torch = next((pin for pin in pins if pin.key == ("pip", "torch")), None)
    if not torch or not torch.version:
        return None
    if tag := re.search(r"\+cu(\d+)(\d)", torch.version):
        return NumericVersion.parse(f"{tag[1]}.{tag[2]}")
    if NumericVersion.parse(torch.version) < _FIRST_WITH_NVIDIA_WHEELS:
        return NumericVersion.parse("10.2" if str(platform) == "linux-64" and "+" not in torch.version else "")
    # Another package, such as TensorFlow, may bring the runtime of another CUDA.
    runtimes = (pin for pin in pins if _RUNTIME.fullmatch(pin.key.name) and {"torch", "cuda-toolkit"} & set(pin.via))
    return NumericVersion.parse(next((str(pin.version) for pin in runtimes), "")).series
