"""Tells a dead node from a slow one, by starting an empty command on it."""

import math
from collections.abc import Sequence

from envkit import process
from envkit.cluster.launchers import AgentLauncher
from envkit.parallel import thread_map

# Thousands of srun steps would overload Slurm's controller, so a large group of nodes is first tried in parts.
_MOST_AT_ONCE = 32
# A healthy node may need this long, so a shorter try shows nothing.
_FEWEST_SECONDS = 4


def dead_nodes(launcher: AgentLauncher, suspects: Sequence[str], healthy: Sequence[str], timeout: float) -> set[str]:
    """Return the suspects that cannot run an empty command. `healthy` are tried too, as a control."""
    if timeout < _FEWEST_SECONDS:
        return set()

    def ping(groups: Sequence[Sequence[str]]) -> list[process.Outcome]:
        def run(nodes: Sequence[str]) -> process.Outcome:
            return process.run(launcher.ping_command(nodes), timeout=timeout, env=launcher.variables)

        return thread_map(run, groups, at_once=_MOST_AT_ONCE + len(healthy))

    size = math.ceil(len(suspects) / _MOST_AT_ONCE) if launcher.kind == "srun" else 1
    groups = [suspects[start : start + size] for start in range(0, len(suspects), size)]
    outcomes = ping([*groups, *([node] for node in healthy)])
    failures = [(group, outcome) for group, outcome in zip(groups, outcomes, strict=False) if not outcome.ok]
    if not any(outcome.ok for outcome in outcomes):
        # The fault may be the controller's, or lie in srun's options. But if ssh is refused, so is the job's own ssh.
        is_refused = launcher.kind != "srun"
        return {node for group, outcome in failures if is_refused and not outcome.timed_out for node in group}
    failed = [node for group, _ in failures for node in group]
    if size == 1:
        return set(failed)
    failed = failed[: 2 * max(size, _MOST_AT_ONCE)]
    return {node for node, outcome in zip(failed, ping([[node] for node in failed]), strict=True) if not outcome.ok}
