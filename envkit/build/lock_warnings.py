"""What is known not to work in a lock, although it meets every declared requirement."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from envkit.build.torch_cuda import cuda_of_torch
from envkit.checks.pasted.releases import gcc_for_nvcc, needs_of
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import pin_from_requirement
from envkit.packages.names import version_satisfies
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion


def lock_warnings(locks: Mapping[Platform, Lock]) -> Iterator[str]:
    for platform, lock in locks.items():
        yield from _nvcc_and_torch(lock, platform)
        locked = {pin.key.name: pin for pin in lock.pins if pin.version}
        for pin in lock.of("pip"):
            for need in known_needs(pin):
                if (other := locked.get(need.name)) and not version_satisfies("pip", str(other.version), need.spec):
                    option = " --conda" if other.manager == "conda" else ""
                    yield (
                        f"parts of {pin.name} {pin.version} do not work with {other.name} {other.version}. "
                        f"Run: envkit add{option} '{need.name}{need.spec}'"
                    )


def known_needs(pin: Pin) -> list[Pin]:
    """Return what a release needs of other packages, if they are installed, whether or not it declares that."""
    texts = (
        text for table in ("needs", "undeclared_needs") for text in needs_of(pin.key.name, str(pin.version), table)
    )
    return [pin_from_requirement(text, Path()) for text in texts] if pin.version else []


def _nvcc_and_torch(lock: Lock, platform: Platform) -> Iterator[str]:
    nvcc = next((pin.version for pin in lock.of("conda") if pin.name == "cuda-nvcc-impl"), None)
    cuda = cuda_of_torch(lock.of("pip"), platform)
    if not nvcc or cuda is None or cuda == NumericVersion.parse(nvcc).series:
        return
    if not cuda:
        yield f"this torch's wheel for {platform} has no CUDA. Pin a torch that has, or name another index."
        return
    fix = f"Run: envkit add --conda cuda-version={cuda} gxx={gcc_for_nvcc(cuda)}"
    # conda-forge has nvcc only from CUDA 12 on.
    fix = fix if cuda >= (12,) else f"Use your site's module for CUDA {cuda.major}"
    yield f"torch is built for CUDA {cuda} and nvcc is {nvcc}, so DeepSpeed's ops may not compile. {fix}"
