"""The probes, and how each is started."""

from dataclasses import dataclass
from typing import Literal

Launch = Literal["alone", "torchrun", "mpirun", "spawn"]


@dataclass(frozen=True, kw_only=True)
class Probe:
    script: str
    checks: tuple[str, ...]
    launch: Launch = "alone"
    # Packages whose absence skips the probe, because even its launcher could not start.
    needs: tuple[str, ...] = ()
    ranks: Literal["one", "two", "per-device"] = "per-device"
    needs_gpu: bool = False
    on_request: bool = False
    deeper: bool = False
    timeout: float = 180


DRIVER = Probe(script="probe_driver.py", checks=("driver.start", "driver.gpus"), timeout=90)
COLLECTIVES = Probe(
    script="probe_collectives.py",
    checks=("nccl.all_reduce", "nccl.all_gather", "nccl.reduce_scatter"),
    launch="torchrun",
    needs=("torch",),
    needs_gpu=True,
)
SAVE = Probe(
    script="probe_save.py",
    checks=("save.timeout", "save.round_trip", "save.estimate"),
    launch="spawn",
    needs=("deepspeed", "torch"),
    deeper=True,
)
PROBES = (
    DRIVER,
    Probe(
        script="probe_torch.py",
        checks=tuple(f"torch.{name}" for name in ("import", "matmul", "convolution", "attention", "backward", "copy")),
        needs=("torch",),
    ),
    COLLECTIVES,
    Probe(script="probe_mpi.py", checks=("mpi.alone",), needs=("mpi4py",), timeout=60),
    Probe(
        script="probe_mpi.py",
        checks=("mpi.mpirun",),
        launch="mpirun",
        needs=("mpi4py",),
        ranks="two",
        timeout=60,
    ),
    Probe(
        script="probe_deepspeed.py",
        checks=("deepspeed.launcher",),
        launch="torchrun",
        needs=("deepspeed", "torch"),
    ),
    Probe(
        script="probe_deepspeed.py",
        checks=("deepspeed.mpi",),
        launch="mpirun",
        needs=("deepspeed", "torch", "mpi4py"),
    ),
    Probe(script="probe_nvcc.py", checks=("ops.nvcc", "ops.kernel")),
    Probe(
        script="probe_ops.py",
        checks=("ops.fused_adam", "ops.fused_adam.step", "ops.cpu_adam", "ops.async_io"),
        needs=("deepspeed", "torch"),
        on_request=True,
        timeout=1800,
    ),
    SAVE,
    Probe(
        script="probe_nvme.py",
        checks=("nvme.io", "nvme.offload"),
        launch="spawn",
        needs=("deepspeed", "torch"),
        ranks="one",
        deeper=True,
        timeout=1800,
    ),
    Probe(
        script="probe_health.py",
        checks=("health.peer", "health.memory", "health.speed", "health.state"),
        needs=("torch",),
        needs_gpu=True,
        deeper=True,
        timeout=600,
    ),
)
SMOKE_CHECKS = tuple(name for probe in PROBES for name in probe.checks)
