"""What the checks of one launch have in common."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from envkit.jobs.launchers.corrections import Correction
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.launchers.script import Launch, Script, Spawner
from envkit.jobs.launchers.topology import Topology
from envkit.jobs.programs.reading import Program
from envkit.jobs.shell.words import Word
from envkit.rules import Finding, Fix, Rule, Severity


@dataclass(kw_only=True)
class LaunchContext:
    script: Script
    launch: Launch
    topology: Topology
    # The source of the program that the launch starts, if it was found.
    program: Program | None
    _has_offered_replacement: bool = field(default=False, init=False)

    def finding(
        self, rule: Rule, message: str, fix: Fix, *, line: int | None = None, severity: Severity | None = None
    ) -> Finding:
        """Return a finding about this launch, at the given line or else at the launch's own."""
        return self.script.finding(rule, line or self.launch.line, self.launch.program, message, fix, severity)

    def corrected(
        self,
        rule: Rule,
        message: str,
        correction: Correction,
        *,
        line: int | None = None,
        severity: Severity | None = None,
    ) -> Finding:
        """Return a finding whose fix corrects the command. Two replacements cannot both be pasted, so it says that."""
        if correction.replaces_command:
            if self._has_offered_replacement:
                message += " Each replacement for this command fixes one mistake: paste one, then run lint again."
            self._has_offered_replacement = True
        return self.finding(rule, message, correction.fix, line=line, severity=severity)

    @property
    def arguments(self) -> Sequence[Word]:
        """The arguments of the user's program."""
        return self.launch.options.rest[1:]

    @property
    def is_on_several_nodes(self) -> bool:
        """Whether a single srun starts this launch on several nodes."""
        step, nodes = self.launch.place.step, self.topology.nodes
        if self.launch.place.spawner is not Spawner.SRUN or step.nodes == 1 or nodes == 1:
            return False
        if step.nodes is not None:
            return True
        # lint cannot tell how many nodes Slurm gives this step. Use the launcher's node count instead, unless the step
        # has a --nodes or --nodelist option, which might disagree with it.
        return bool(nodes) and not step.options.get("nodes", "nodelist")

    @property
    def is_alone_on_each_node(self) -> bool:
        """Whether srun starts the launcher on several nodes, and nothing tells it of the others."""
        launch = self.launch
        has_default_config = launch.launcher is Launcher.ACCELERATE and not launch.options.get("config_file")
        is_one_node = self.topology.nodes == 1 or (has_default_config and not launch.options.incomplete)
        is_told = launch.options.get("nnodes", "num_machines", "num_nodes", "standalone")
        is_shared_out = re.search("PROCID|NODEID", self.script.text) and not has_default_config
        is_spread = launch.place.spawner is Spawner.SRUN and (launch.place.step.nodes or 0) > 1
        return is_spread and is_one_node and not is_told and not is_shared_out

    @property
    def is_the_only_launch(self) -> bool:
        """Whether nothing else in the script can be using the job's nodes and GPUs."""
        situation = self.launch.situation
        launches = [other for other in self.script.launches if other.launcher or other.place.spawner]
        return len(launches) <= 1 and not (self.script.unfollowed or situation.uncertain or situation.background)
