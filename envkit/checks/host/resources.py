"""Limits of this node that would stop a job: its glibc, shared memory and locked memory."""

from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.checks.facts import Facts
from envkit.host.network import nccl_selects
from envkit.packages.names import version_satisfies
from envkit.rules import Family, Finding, Fix, Rule
from envkit.rules.shared import GLIBC_TOO_OLD
from envkit.wording import first_few

SHM_TOO_SMALL = Rule(
    id="shm-too-small",
    family=Family.HOST,
    meaning="`/dev/shm` has less than 256 MiB free.",
    harm='NCCL and data loaders fail with "No space left" or a bus error.',
    remedy="Start the container with `--shm-size=16g` or `--ipc=host`, or delete old files in `/dev/shm`.",
)
MEMLOCK_LIMIT = Rule(
    id="memlock-limit",
    family=Family.HOST,
    meaning="Locked memory is limited on a node where NCCL has an active InfiniBand or RoCE port.",
    harm="NCCL cannot register its buffers with the network adapter.",
    remedy="Run `ulimit -l unlimited`, or start Docker with `--ulimit memlock=-1`.",
)

_MIB = 2**20
# Docker's default for /dev/shm is 64 MiB, and NCCL uses about 10 MiB of it for each connection.
MINIMUM_SHARED_MEMORY = 256 * _MIB
_MINIMUM_LOCKED_MEMORY = 1024 * _MIB


@static_rule(order=10)
def check_glibc(context: Context) -> Iterator[Finding]:
    glibc = context.facts.resources.glibc
    unmet = [
        f"{package.name} needs {spec.partition(' ')[2].partition(',')[0]}"
        for package in context.facts.inventory.all_conda
        for spec in package.depends
        if spec.startswith("__glibc ") and not version_satisfies("conda", str(glibc), spec.split()[1])
    ]
    if glibc and unmet:
        advice = "use an Apptainer image, or lock for this host"
        yield GLIBC_TOO_OLD.finding(
            subject="glibc",
            message=f"This host has glibc {glibc}, but {first_few(unmet)}.",
            fix=Fix.run("envkit", "lock", "--glibc", str(glibc), intro=advice),
        )


@static_rule(order=130)
def check_shared_memory(context: Context) -> Iterator[Finding]:
    shared = context.facts.resources.shared_memory
    if not context.facts.torch or not shared or not shared.total_bytes or shared.free_bytes >= MINIMUM_SHARED_MEMORY:
        return
    if shared.total_bytes < MINIMUM_SHARED_MEMORY:
        fix = Fix.say("start the container with --shm-size=16g or --ipc=host")
    else:
        fix = Fix.say("delete your old files in /dev/shm")
    yield SHM_TOO_SMALL.finding(
        severity="error" if len(context.facts.driver.gpus) > 1 else "warning",
        subject="/dev/shm",
        message=f"/dev/shm has {shared.free_bytes // _MIB} MiB free, of {shared.total_bytes // _MIB} MiB. "
        "NCCL and data loaders pass their data through it.",
        fix=fix,
    )


@static_rule(order=140)
def check_locked_memory(context: Context) -> Iterator[Finding]:
    if not context.facts.torch or not _nccl_uses_infiniband(context.facts):
        return
    limit = context.facts.resources.locked_memory
    if limit.soft is None or limit.soft >= _MINIMUM_LOCKED_MEMORY:
        return
    if limit.hard is None:
        fix = Fix.run("ulimit", "-l", "unlimited")
    else:
        fix = Fix.say("give Docker --ulimit memlock=-1, or srun --propagate=NONE; or ask the administrators to lift it")
    # A job on a single GPU sends nothing, so the limit cannot stop it.
    gpus = len(context.facts.driver.gpus)
    has_other_nodes = context.facts.variables.get("SLURM_JOB_NUM_NODES", "1") != "1"
    yield MEMLOCK_LIMIT.finding(
        severity="error" if gpus > 1 or (gpus and has_other_nodes) else "warning",
        subject="ulimit -l",
        message=f"Locked memory is limited to {limit.soft // 1024:,} KiB, but InfiniBand must lock its buffers in RAM.",
        fix=fix,
    )


def _nccl_uses_infiniband(facts: Facts) -> bool:
    variables, adapters = facts.nccl_settings, facts.resources.active_infiniband
    network = variables.get("NCCL_NET", "").lower()
    if network == "socket":
        return False
    # NCCL_IB_DISABLE and NCCL_IB_HCA do not bind a network plugin, such as AWS's for EFA.
    if network not in ("", "ib") or not all(adapter.startswith("mlx") for adapter in adapters):
        return bool(adapters)
    if variables.get("NCCL_IB_DISABLE") == "1":
        return False
    wanted = variables.get("NCCL_IB_HCA")
    return bool(nccl_selects(wanted, adapters) if wanted else adapters)
