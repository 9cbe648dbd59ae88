"""The check `launch`: what lint understood a script to start, or which line it could not follow."""

from collections.abc import Sequence

from envkit.jobs.launchers.script import Launch, Script
from envkit.jobs.launchers.topology import Topology
from envkit.jobs.shell.words import UNKNOWN, printable
from envkit.wording import first_few


def why_not_understood(script: Script) -> str | None:
    """Return why lint cannot say what the script starts, or None if it can."""
    if not script.launches and script.embedded_jobs:
        return None
    gaps = [(launch.line, "the name of the program") for launch in script.launches if _has_unknown_program(launch)]
    gaps += [(line, what) for line, what, _ in script.unfollowed]
    if not any(launch.target for launch in script.launches):
        gaps += [(line, what) for line, what, _ in script.other_programs]
    if script.unparsed_line and not script.launches:
        gaps.append((script.unparsed_line, "the shell code"))
    if gaps:
        lines = dict.fromkeys(f"{what} on {script.describe_line(line)}" for line, what in sorted(gaps))
        return f"lint could not follow {first_few(list(lines))}"
    return None if script.launches else "lint found no line that starts Python or a launcher"


def _has_unknown_program(launch: Launch) -> bool:
    if launch.target:
        return launch.target.text == UNKNOWN
    return bool(launch.launcher) and not launch.options.get("h", "help")


def describe_launches(script: Script, launches: Sequence[tuple[Launch, Topology]]) -> str:
    """Return the main launch in words, with the number of the others."""
    with_program = [pair for pair in launches if pair[0].target] or launches
    # The launch with a launcher, or else the last one, is most likely the training.
    ordered = sorted(with_program, key=lambda pair: (not pair[0].launcher, -pair[0].line))
    return first_few(list(dict.fromkeys(_describe(script, *pair) for pair in ordered)), shown=1)


def _describe(script: Script, launch: Launch, topology: Topology) -> str:
    target = [f"{'-m ' if launch.runs_module else ''}{printable(launch.target.text)}"] if launch.target else []
    command = " ".join([*launch.place.through, launch.program, *target])
    is_single = not (launch.launcher or launch.place.spawner or launch.place.is_wrapped)
    nodes, ranks = (1, 1) if is_single else (topology.nodes, topology.ranks_per_node)
    gpus = launch.place.step.gpus_per_node
    counts = {"nodes": nodes, "processes per node": ranks, "GPUs per node": gpus}
    known = ", ".join(f"{name} {'not known' if count is None else count}" for name, count in counts.items())
    return f"{script.describe_line(launch.line)}: {command} ({known})"
