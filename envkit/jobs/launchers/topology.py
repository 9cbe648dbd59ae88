"""A launch in the same terms for every launcher: how many nodes and ranks it has, and how they find each other."""

import re
from dataclasses import dataclass
from enum import Enum

from envkit.jobs.configs.accelerate import UNKNOWN_IN_YAML
from envkit.jobs.configs.model import Config
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import Launch, Spawner
from envkit.jobs.shell.options import Option
from envkit.jobs.shell.words import UNKNOWN, Word


class AccelerateMode(Enum):
    """How `accelerate launch` starts the ranks. Each value but the last two is the flag that selects the mode."""

    MULTI_GPU = "multi_gpu"
    DEEPSPEED = "use_deepspeed"
    FSDP = "use_fsdp"
    MEGATRON_LM = "use_megatron_lm"
    CPU = "cpu"
    TPU = "tpu"
    # One process, with no rank variables.
    SIMPLE = "simple"
    UNKNOWN = "unknown"


_MODES_WITH_A_FLAG = [mode for mode in AccelerateMode if mode not in (AccelerateMode.SIMPLE, AccelerateMode.UNKNOWN)]
_MODE_BY_DISTRIBUTED_TYPE = {
    "DEEPSPEED": AccelerateMode.DEEPSPEED,
    "FSDP": AccelerateMode.FSDP,
    "MULTI_GPU": AccelerateMode.MULTI_GPU,
    "NO": AccelerateMode.SIMPLE,
    # YAML reads NO without quotes as a boolean.
    "False": AccelerateMode.SIMPLE,
}


@dataclass(frozen=True, kw_only=True)
class Topology:
    # Each count is None if it is not known.
    nodes: int | None = None
    ranks_per_node: int | None = None
    # Accelerate's num_processes, which is the total over all nodes.
    total_ranks: int | None = None
    # The option that gives the number of ranks.
    count_option: Option | None = None
    # `node_rank` and `address` are None if the launch certainly does not set them. If lint cannot tell whether it does,
    # they hold an option whose value is UNKNOWN.
    node_rank: Option | None = None
    address: Option | None = None
    rendezvous_backend: str = "static"
    # The launcher starts its ranks on the other nodes by itself, as `deepspeed` does over ssh.
    starts_other_nodes: bool = False
    # The launcher needs a hostfile to reach other nodes, and certainly has none.
    lacks_hostfile: bool = False
    # The mode in which Accelerate runs. None if the launcher is not Accelerate.
    accelerate_mode: AccelerateMode | None = None

    @property
    def world_size(self) -> int | None:
        return self.nodes * self.ranks_per_node if self.nodes and self.ranks_per_node else None


def topology_of(launch: Launch, accelerate: Config | None, slots: dict[str, int | None] | None) -> Topology:
    """Return the topology of a launch. `accelerate` is its config file, and `slots` comes from its hostfile."""
    if launch.launcher is Launcher.TORCHRUN:
        return _of_torchrun(launch)
    if launch.launcher is Launcher.DEEPSPEED:
        return _of_deepspeed(launch, slots or {})
    if launch.launcher is Launcher.ACCELERATE:
        return _of_accelerate(launch, accelerate)
    if launch.place.spawner is Spawner.SRUN:
        return Topology(nodes=launch.place.step.nodes, ranks_per_node=launch.place.step.tasks_per_node)
    return Topology()


def _of_torchrun(launch: Launch) -> Topology:
    nodes, count, backend = (_setting(launch, name) for name in ("nnodes", "nproc_per_node", "rdzv_backend"))
    # An elastic job gives MIN:MAX, and then the number of nodes is not known.
    fewest, _, most = (nodes.value.text if nodes else "1").partition(":")
    backend_name = backend.value.text if backend else "static"
    address = _setting(launch, "rdzv_endpoint")
    if not address and backend_name == "static":
        address = _setting(launch, "master_addr")
    uses_every_gpu = count and count.value.text in ("gpu", "auto")
    return Topology(
        nodes=Word.at(fewest, 0).number if most in ("", fewest) else None,
        ranks_per_node=_visible_gpus(launch) if uses_every_gpu else _number(count, default=1),
        count_option=count,
        node_rank=_setting(launch, "node_rank"),
        address=address,
        rendezvous_backend=backend_name,
    )


def _of_deepspeed(launch: Launch, slots: dict[str, int | None]) -> Topology:
    options, count = launch.options, _setting(launch, "num_gpus")
    has_hostfile = bool(options.get("hostfile", "H"))
    if options.get("i", "include", "e", "exclude"):
        nodes = ranks_per_node = None
    elif has_hostfile:
        slot_counts = set(slots.values())
        nodes = _number(_setting(launch, "num_nodes"), default=len(slots) or None)
        ranks_per_node = _number(count, default=slot_counts.pop() if len(slot_counts) == 1 else None)
    else:
        nodes = _number(_setting(launch, "num_nodes"), default=1)
        ranks_per_node = _number(count, default=_visible_gpus(launch))
    return Topology(
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        count_option=count,
        node_rank=_setting(launch, "node_rank"),
        # Without --master_addr, the deepspeed launcher chooses an address itself, so the address is never missing.
        address=_setting(launch, "master_addr") or Option.at(UNKNOWN, launch.line),
        starts_other_nodes=not options.get("no_ssh"),
        lacks_hostfile=not (has_hostfile or options.incomplete),
    )


def _of_accelerate(launch: Launch, config: Config | None) -> Topology:
    options, mode = launch.options, _accelerate_mode(launch, config)
    # Without --config_file, Accelerate reads the user's default config, which may give any number of machines.
    machines = _number(_setting(launch, "num_machines", config), default=1 if config else None)
    count = _setting(launch, "num_processes", config)
    total = _number(count, default=None)
    multinode_launcher = options.text("deepspeed_multinode_launcher")
    lacks_hostfile = False
    if config:
        multinode_launcher = multinode_launcher or config.get("deepspeed_config", "deepspeed_multinode_launcher")
        hostfile = _setting(launch, "deepspeed_hostfile", config)
        has_hostfile = hostfile or config.get("deepspeed_config", "deepspeed_hostfile")
        lacks_hostfile = mode is AccelerateMode.DEEPSPEED and multinode_launcher != "standard" and not has_hostfile
    may_use_deepspeed = mode is AccelerateMode.DEEPSPEED or (
        mode is AccelerateMode.UNKNOWN and _has_unread_settings(launch, config)
    )
    return Topology(
        nodes=machines,
        ranks_per_node=total // machines if total and machines else None,
        total_ranks=total,
        count_option=count,
        node_rank=_setting(launch, "machine_rank", config),
        address=_setting(launch, "main_process_ip", config),
        # Accelerate ignores rdzv_backend in its config file, so only the command line counts.
        rendezvous_backend=options.text("rdzv_backend") or (UNKNOWN if options.incomplete else "static"),
        starts_other_nodes=may_use_deepspeed and multinode_launcher not in ("standard", "nossh"),
        lacks_hostfile=lacks_hostfile,
        accelerate_mode=mode,
    )


def _accelerate_mode(launch: Launch, config: Config | None) -> AccelerateMode:
    for mode in _MODES_WITH_A_FLAG:
        if launch.options.get(mode.value):
            return mode
    if declared := _setting(launch, "distributed_type", config):
        return _MODE_BY_DISTRIBUTED_TYPE.get(declared.value.text, AccelerateMode.UNKNOWN)
    return AccelerateMode.UNKNOWN


def _setting(launch: Launch, name: str, config: Config | None = None) -> Option | None:
    """Look a setting up on the command line, then in torchrun's PET_ variables, then in Accelerate's config."""
    if option := launch.options.get(name):
        return option
    if launch.launcher is Launcher.TORCHRUN and (word := launch.variables.get(f"PET_{name.upper()}")):
        return Option(value=word, line=word.line)
    if _has_unread_settings(launch, config):
        return Option.at(UNKNOWN, launch.line)
    if not config or (value := config.get(name)) is None:
        return None
    return Option.at(str(value).replace(UNKNOWN_IN_YAML, UNKNOWN), launch.line)


def _has_unread_settings(launch: Launch, config: Config | None) -> bool:
    """Tell whether an unknown word, or a config file that was not found, may hold further settings."""
    return launch.options.incomplete or (bool(launch.options.get("config_file")) and not config)


def _number(option: Option | None, *, default: int | None) -> int | None:
    return option.value.number if option else default


def _visible_gpus(launch: Launch) -> int | None:
    # The script may have set CUDA_VISIBLE_DEVICES without `export`. That counts, because Slurm has exported it.
    variables, step = launch.variables, launch.place.step
    if "CUDA_VISIBLE_DEVICES" in variables.values or "CUDA_VISIBLE_DEVICES" in variables.unset:
        return len(chosen_gpus(launch)) or None
    return (step.gpus_of_each_task if launch.place.spawner is Spawner.SRUN else None) or step.gpus_per_node


def chosen_gpus(launch: Launch) -> list[int]:
    """Return the GPUs that the script puts in CUDA_VISIBLE_DEVICES, or nothing if they are not known."""
    chosen = launch.variables.get("CUDA_VISIBLE_DEVICES")
    is_list = chosen and re.fullmatch(r"\d{1,3}(, ?\d{1,3})*,?", chosen.text)
    return [int(number) for number in re.findall(r"\d+", chosen.text)] if chosen and is_list else []
