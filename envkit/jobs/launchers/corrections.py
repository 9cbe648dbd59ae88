"""Correcting the command of a launch, while keeping the user's other words as they were typed."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import LINES_PER_FILE, Launch
from envkit.rules import Fix
from envkit.schedulers.interface import Scheduler
from envkit.schedulers.known import SLURM

_PROGRAM = re.compile(r"(torchrun|accelerate|deepspeed|python[\d.]*)\W*$")


@dataclass(frozen=True)
class Correction:
    fix: Fix
    # True if the fix is a whole command to paste, and False if it only describes the change.
    replaces_command: bool = False


class _TypedCommand(NamedTuple):
    # The words up to and including the launcher's name.
    start: list[str]
    arguments: list[str]


def with_rank_per_node(launch: Launch, scheduler: Scheduler) -> Correction:
    """Return the launch as started by srun, with a shell on each node that expands the node rank."""
    option = launch.rank_option
    if scheduler is not SLURM or not (typed := _as_typed(launch)):
        return Correction(Fix.say(scheduler.start_on_each_node.format(option=option)))
    programs = [index for index, word in enumerate(typed.start) if _PROGRAM.search(word)]
    program_index = programs[-1] if programs else len(typed.start) - 1
    srun = [] if launch.place.spawner else ["srun", "--ntasks-per-node=1"]
    program = " ".join(typed.start[program_index:]).replace("'", "")
    shell = ["bash", "-c", f"""'exec {program} --{option}="$SLURM_NODEID" "$@"'""", launch.program]
    arguments = _without_options(launch, typed.arguments, option)
    return _replacement(launch, [*srun, *typed.start[:program_index], *shell, *arguments])


def with_address(launch: Launch, scheduler: Scheduler, *, is_static: bool) -> Correction:
    """Return the launch with the job's first node as its main address. `is_static` tells the rendezvous backend."""
    first_node = scheduler.first_node
    if launch.launcher is Launcher.ACCELERATE:
        added, removed = f"--main_process_ip={first_node}", ["same_network", "main_process_ip"]
    else:
        added = f"--master_addr={first_node}" if is_static else f"--rdzv_endpoint={first_node}:29500"
        removed = ["standalone", "rdzv_endpoint", "master_addr"]
    if typed := _as_typed(launch):
        return _replacement(launch, [*typed.start, added, *_without_options(launch, typed.arguments, *removed)])
    if launch.options.get("same_network"):
        return Correction(Fix.say(f"pass {added}, and remove --same_network"))
    return Correction(Fix.say(f"pass {added}"))


def _as_typed(launch: Launch) -> _TypedCommand | None:
    """Return the command as it stands in the script, or None if it is put together from variables."""
    origin = launch.place.origin
    if not origin or not launch.words or None in origin.typed or origin.words[-1] is not launch.words[-1]:
        return None
    split = len(origin.words) - len(launch.words)
    if split <= 0 or origin.words[split] is not launch.words[0]:
        return None
    typed = [str(word) for word in origin.typed]
    return _TypedCommand(typed[:split], typed[split:])


def _without_options(launch: Launch, arguments: list[str], *names: str) -> list[str]:
    dropped = {position for name in names if (option := launch.options.get(name)) for position in option.positions}
    return [word for position, word in enumerate(arguments) if position not in dropped]


def _replacement(launch: Launch, words: list[str]) -> Correction:
    origin = launch.place.origin
    assert origin
    first, last = origin.first_line % LINES_PER_FILE, origin.last_line % LINES_PER_FILE
    rows = [""]
    for word in words:
        if word.startswith("--") and len(rows[-1]) > 50:
            rows.append("")
        rows[-1] += f" {word}"
    where = f"line {first}" if first == last else f"lines {first}-{last}"
    command = " \\\n   ".join(rows).lstrip()
    return Correction(Fix.say(f"replace the command on {where} with:", *command.split("\n")), replaces_command=True)
