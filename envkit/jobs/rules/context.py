"""What the checks of one launch have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from envkit.jobs.launchers.corrections import Correction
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
    def is_the_only_launch(self) -> bool:
        """Whether nothing else in the script can be using the job's nodes and GPUs."""
        situation = self.launch.situation
        launches = [other for other in self.script.launches if other.launcher or other.place.spawner]
        return len(launches) <= 1 and not (self.script.unfollowed or situation.uncertain or situation.background)
