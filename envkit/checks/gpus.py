"""The driver and the GPUs, against the torch that is installed."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from envkit.checks.displacement import fix_for_outsider
from envkit.checks.fixes import Fixes
from envkit.findings import Clues, Finding
from envkit.host import compatibility
from envkit.host.driver import NO_DEVICE, Driver
from envkit.installed.builds import TorchBuild
from envkit.names import numbers

_NVML_VERSION_MISMATCH = 18
_CUDA_STUB, _CUDA_VERSION_MISMATCH, _CUDA_COMPAT_UNSUPPORTED = 34, 803, 804
_CUDA_ERRORS = {802: " The fabric manager is not running.", 999: " The nvidia-uvm module may not be loaded."}
_FOR_THE_SITE = "exclude this node, and ask the administrators to"


def reason_for_no_gpu(driver: Driver) -> str | None:
    if driver.gpus or driver.failure or driver.cuda_status not in (None, 0, NO_DEVICE, _CUDA_STUB):
        return None
    if driver.cuda_library and driver.cuda_status != _CUDA_STUB:
        return "the driver sees no GPU here"
    return None if driver.has_device_files else "no NVIDIA driver here; run this on a GPU node too"


def check_driver(driver: Driver, variables: Mapping[str, str], fixes: Fixes) -> Iterator[Finding]:
    library = driver.cuda_library or driver.nvml_library or ""
    outsider = fix_for_outsider(library, variables)
    file_version = re.search(r"\.so\.(\d+\.\d+[.\d]*)$", driver.nvml_library or "")
    differs = file_version and driver.kernel_module and numbers(file_version[1]) != numbers(driver.kernel_module)
    rule, fix = "driver-unusable", f"{_FOR_THE_SITE} look at its driver"
    if driver.cuda_status == _CUDA_STUB or "/stubs/" in library:
        yield Finding(
            rule="driver-stub-loaded",
            severity="error" if driver.gpus or driver.has_device_files else "warning",
            subject="libcuda.so.1",
            message=f"{library} is the toolkit's stub, which is only for linking. It hides the real driver.",
            fix=outsider[1] if outsider else fixes.delete(library),
            file=library,
        )
        return
    if (
        differs
        or driver.nvml_status == _NVML_VERSION_MISMATCH
        or driver.cuda_status in (_CUDA_VERSION_MISMATCH, _CUDA_COMPAT_UNSUPPORTED)
    ):
        rule, fix = "driver-library-mismatch", f"{_FOR_THE_SITE} reboot it"
        module = f" ({driver.kernel_module})" if driver.kernel_module else ""
        message = f"The kernel module{module} and the driver's library {library} are of different versions."
    elif driver.failure:
        message = f"The driver cannot be asked: {driver.failure}."
    elif driver.cuda_status not in (None, 0, NO_DEVICE):
        hint = _CUDA_ERRORS.get(driver.cuda_status or 0, "")
        message = f"The driver does not start: cuInit gives error {driver.cuda_status}.{hint}"
    elif driver.has_device_files and not driver.cuda_library:
        message, fix = "This node has GPUs, but libcuda.so.1 is not found.", "in a container, give --nv or --gpus all"
    else:
        return
    if outsider:
        message += f" {outsider[0]} puts that library first."
    yield Finding(
        rule=rule, subject="driver", message=message, fix=outsider[1] if outsider else fix, file=library or None
    )


def check_fit(driver: Driver, torch: TorchBuild, architectures: Sequence[str], fixes: Fixes) -> Iterator[Finding]:
    capabilities = [gpu.capability for gpu in driver.gpus if gpu.capability]
    stack = compatibility.stack_for(capabilities, driver.cuda_version, driver.version)
    other_stack = stack and f"envkit sync --stack {stack} --prefix {os.path.dirname(fixes.target.prefix)}/{stack}"
    clues = Clues(follows=torch.package.topics)
    label = f"torch {torch.package.version}"
    if not torch.cuda:
        message = f"This node has a GPU, but {label} is not a CUDA build."
        yield Finding(
            rule="torch-without-cuda",
            severity="warning",
            subject="torch",
            message=message,
            fix=other_stack,
            clues=clues,
        )
        return
    if compatibility.driver_runs(torch.cuda, driver.cuda_version, driver.version) is False:
        lowest = compatibility.lowest_driver(torch.cuda) or "of that family"
        has = " ".join(filter(None, [driver.version, driver.cuda_version and f"(CUDA {driver.cuda_version})"]))
        yield Finding(
            rule="driver-too-old",
            subject="driver",
            message=f"{label} is built for CUDA {torch.cuda}, which needs driver {lowest} or later. "
            f"This node has {has}.",
            fix=other_stack
            or "install a torch built for this driver's CUDA, or ask the administrators for a newer driver",
            clues=clues,
        )
    unserved = {
        f"{gpu.name or 'a GPU'} (sm_{gpu.capability[0]}{gpu.capability[1]})"
        for gpu in driver.gpus
        if gpu.capability and architectures and not compatibility.has_kernels_for(gpu.capability, architectures)
    }
    if unserved:
        yield Finding(
            rule="gpu-arch-unsupported",
            subject="torch",
            message=f"{label} has no kernels for {', '.join(sorted(unserved))}. It has {' '.join(architectures)}.",
            fix=other_stack or "install a torch built for this GPU; for Maxwell and Pascal, a CUDA 12.6 build",
            clues=clues,
        )
