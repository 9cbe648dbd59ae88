"""The GPUs that a project is locked for."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from envkit.checks.pasted.releases import capability_of
from envkit.environment.target import Target
from envkit.errors import EnvkitError
from envkit.host import compatibility
from envkit.host.driver import Driver, Gpu, query_driver
from envkit.host.stack_choice import stack_for
from envkit.host.versions import ComputeCapability
from envkit.locks import stacks
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion


@dataclass(frozen=True)
class Hardware:
    driver: Driver
    # The user named the GPU. Otherwise it is this host's, which may not be the one to train on.
    is_named: bool

    @classmethod
    def of(cls, gpu: str | None) -> "Hardware":
        """Return the GPU with this name or compute capability, or else those of this host."""
        if not gpu:
            return cls(query_driver(Target(prefix=Path(sys.prefix)), os.environ), is_named=False)
        number = re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)", gpu, re.IGNORECASE)
        spaced = re.sub(r"(?i)^([rg]tx)[-_]?(?=\w)", r"\1 ", gpu).replace("_", " ")
        capability = ComputeCapability.from_sm(int(number[1] + number[2])) if number else capability_of(spaced)
        if not capability:
            raise EnvkitError(f"envkit does not know the GPU '{gpu}'. Give its compute capability, as in --gpu sm_90")
        return cls(Driver(gpus=(Gpu(name=gpu if number else gpu.upper(), capability=capability),)), is_named=True)

    def stack(self, platform: Platform) -> tuple[str, str]:
        """Return the stack to start from, and the reason for it as the end of a sentence."""
        if platform.machine == "aarch64":
            return "cuda13", "because PyPI's torch for Arm has CUDA only from version 13 on"
        if not self.driver.gpus:
            return stacks.DEFAULT_STACK, "the default, because this host has no GPU. To choose for one, give --gpu"
        name = self.driver.gpus[0].name
        if stack := stack_for(self.driver, Platform.parse("linux-64")):
            return stack, f"because it serves {'the' if self.is_named else 'the driver and the'} {name}"
        return stacks.DEFAULT_STACK, f"although none of the stacks serves the {name} as it is"

    def conflict(self, torch: str, cuda: NumericVersion) -> str | None:
        """Return why this torch will not run here, or None if nothing is known against it."""
        architectures = compatibility.wheel_architectures(NumericVersion.parse(torch), cuda)
        for gpu in self.driver.gpus:
            if gpu.capability and not _runs_on(gpu.capability, cuda, architectures):
                return f"torch {torch} is built for CUDA {cuda}, and has no kernels for the {gpu.name}"
        if compatibility.is_too_old(self.driver, cuda):
            return f"torch {torch} is built for CUDA {cuda}, for which this host's driver is too old"
        return None


def _runs_on(capability: ComputeCapability, cuda: NumericVersion, architectures: list[str]) -> bool:
    if architectures:
        return compatibility.has_kernels_for(capability, architectures)
    return compatibility.first_cuda_for(capability) <= cuda and not compatibility.has_dropped(cuda, capability)
