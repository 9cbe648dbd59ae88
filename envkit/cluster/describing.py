"""What an agent tells the coordinator about its node: its GPUs, its MPI and its network."""

import msgspec

from envkit.checks.facts import Facts
from envkit.cluster.messages import NodeFacts
from envkit.environment.linking import mpi_family
from envkit.environment.site_setup import uses_site_mpi
from envkit.host.nccl import ask_for_interface
from envkit.host.network import interface_addresses, nccl_interface
from envkit.schedulers.slurm.steps import gpus_of_step

_NCCL_TIMEOUT = 10


def describe_node(facts: Facts) -> NodeFacts:
    has_cuda, driver, granted = bool(facts.torch and facts.torch.cuda), facts.driver, len(gpus_of_step())
    # An activation script may hide some of the GPUs on purpose. A process sees only one MIG slice, however many it has.
    listed = [name for name in facts.variables.get("CUDA_VISIBLE_DEVICES", "0," * granted).split(",") if name]
    expected = min(granted, sum(name.isdigit() or name.startswith("GPU-") for name in listed))
    # A driver that does not start has its own finding, and with another maker's GPUs there is none to ask.
    is_counted = not driver.failure and not driver.fails_to_start and (has_cuda or bool(driver.gpus))
    described = NodeFacts(
        gpus=len(driver.gpus) if has_cuda else 0,
        granted_gpus=granted,
        visible_gpus=len(driver.gpus) if is_counted else None,
        expected_gpus=expected,
        packages=tuple(name for name in ("torch", "deepspeed", "mpi4py") if facts.inventory.find("pip", name)),
        mpi_family=mpi_family(facts.mpi_library) if facts.mpi_library else None,
        uses_site_mpi=uses_site_mpi(facts.target),
        fabric=facts.fabric,
        addresses=interface_addresses(),
    )
    return _with_interface(described, facts)


def _with_interface(described: NodeFacts, facts: Facts) -> NodeFacts:
    """Add the interface that the real NCCL picks. Only if there is no library to ask, work it out by NCCL's rules."""
    library = facts.nccl_library
    if library and (chosen := ask_for_interface(facts.target.python, library, facts.variables, _NCCL_TIMEOUT)):
        return msgspec.structs.replace(described, interface=chosen.name, nccl_address=chosen.address, asked_nccl=True)
    setting = facts.nccl_settings.get("NCCL_SOCKET_IFNAME", "")
    name = nccl_interface(setting, described.addresses)
    return msgspec.structs.replace(
        described,
        interface=name,
        nccl_address=described.addresses[name][0] if name else None,
        interface_is_guess=not setting and not (library or (facts.torch and facts.torch.cuda)),
    )
