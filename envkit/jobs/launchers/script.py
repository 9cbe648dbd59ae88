"""The facts about a job script: what it asks the scheduler for, and what it starts, where and with which variables."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from envkit.jobs.batch.allocation import Allocation
from envkit.jobs.batch.directives import Directives
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.project import Project
from envkit.jobs.shell.expansion import MissingElement, Variables
from envkit.jobs.shell.interpreter import ShellCommand, Situation
from envkit.jobs.shell.options import Options
from envkit.jobs.shell.syntax import ParsedScript
from envkit.jobs.shell.words import Word
from envkit.jobs.sources import LintedFile
from envkit.rules import Finding, Fix, Rule, Severity
from envkit.schedulers.interface import Refusal, Scheduler

# A job script may run other scripts. So that one number identifies both the file and the line,
# line L of `Script.sources[N]` is numbered N * LINES_PER_FILE + L.
LINES_PER_FILE = 10**6


class Spawner(Enum):
    """A program that runs a command on other nodes."""

    SRUN = auto()
    # mpirun, or a scheduler's own program of that kind, such as jsrun or pbsdsh.
    MPIRUN = auto()
    SSH = auto()


@dataclass(frozen=True, kw_only=True)
class Container:
    runtime: str
    options: Options
    line: int
    # The command that runs inside the container: the words that follow the image's name.
    command: Sequence[Word]

    @property
    def is_docker(self) -> bool:
        return self.runtime in ("docker", "podman")


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a command runs."""

    # What starts the command, such as srun or ssh. None if the command runs in the batch shell itself.
    spawner: Spawner | None = None
    # The resources of the srun step, or of the whole job outside srun.
    step: Allocation
    container: Container | None = None
    # The programs through which the command is started, outermost first.
    through: tuple[str, ...] = ()
    # One of those is a program that lint does not know, such as a site's wrapper. It may reach other nodes.
    is_wrapped: bool = False
    # The outermost command, as it stands in the job script.
    origin: ShellCommand | None = None

    @property
    def may_see_other_files(self) -> bool:
        """Whether a path may lead to something else here than in the batch shell."""
        return bool(self.container or self.is_wrapped or self.step.options.get("container_image", "environment"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Command:
    """A program that the script starts, directly or through others."""

    words: Sequence[Word]
    variables: Variables
    place: Place
    # The command of the innermost shell, of which `words` are the end.
    in_shell: ShellCommand

    @property
    def name(self) -> str:
        return self.words[0].text

    @property
    def line(self) -> int:
        return self.words[0].line or self.in_shell.first_line

    @property
    def texts(self) -> list[str]:
        """The text of each argument."""
        return [word.text for word in self.words[1:]]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A command that starts a launcher, or starts Python directly."""

    # The launcher that the command starts. None if the command runs Python directly.
    launcher: Launcher | None
    # The launcher is torch.distributed.launch, the predecessor of torchrun.
    is_legacy: bool = False
    command: Command
    options: Options
    # All the words after the launcher's name.
    words: Sequence[Word]

    @property
    def line(self) -> int:
        return self.command.line

    @property
    def variables(self) -> Variables:
        return self.command.variables

    @property
    def situation(self) -> Situation:
        return self.command.in_shell.situation

    @property
    def place(self) -> Place:
        return self.command.place

    @property
    def program(self) -> str:
        return self.launcher.value if self.launcher else "python"

    @property
    def runs_module(self) -> bool:
        return bool(self.options.get("m", "module"))

    @property
    def target(self) -> Word | None:
        """The user's script or module. None if Python gets its code in another way, as with -c."""
        has_own_code = self.options.get("c", "") and not self.launcher
        return self.options.rest[0] if self.options.rest and not has_own_code else None

    @property
    def rank_option(self) -> str:
        """The name of the launcher's option for the node rank."""
        return "machine_rank" if self.launcher is Launcher.ACCELERATE else "node_rank"


class Assignment(NamedTuple):
    name: str
    value: Word


class Unfollowed(NamedTuple):
    """A command that may start training, but that lint could not follow."""

    line: int
    what: str
    # It is a step in the foreground, so it has ended before the next command starts.
    has_ended: bool = False


@dataclass(kw_only=True)
class Script:
    # The job script, followed by the scripts that it runs or sources, and the parse of each.
    sources: list[LintedFile]
    parses: list[ParsedScript]
    # The job script is a here-document of `sources[0]`.
    is_embedded: bool
    directives: Directives
    allocation: Allocation
    project: Project
    # The options of the directives, and those of srun, that the scheduler does not accept.
    refusals: list[Refusal]
    commands: list[Command] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    missing_elements: list[MissingElement] = field(default_factory=list)
    # The line on which a further shell first reads each variable that its parent has set and not exported.
    unexported_reads: dict[str, int] = field(default_factory=dict)
    # The files that the script writes: the content of each, by its path. It is empty if it is not known.
    written_files: dict[str, Word] = field(default_factory=dict)
    # The job scripts that this script holds as here-documents.
    embedded_jobs: list[Word] = field(default_factory=list)
    unfollowed: list[Unfollowed] = field(default_factory=list)
    # The other programs that lint does not know. They matter only if the script starts nothing else.
    other_programs: list[Unfollowed] = field(default_factory=list)
    # True once the script has run `source`, `module` or a similar command, which may set any variable.
    has_unknown_setup: bool = False
    # The lines that source a file which lint did not read. It may overwrite variables set before it.
    sourcing_lines: list[int] = field(default_factory=list)
    # The first line that runs conda before anything could have set up conda's shell function.
    uninitialized_conda_line: int | None = None

    @property
    def scheduler(self) -> Scheduler:
        return self.directives.scheduler

    @property
    def is_batch_job(self) -> bool:
        return bool(self.directives.active)

    @property
    def unparsed_line(self) -> int | None:
        """The first line that lint could not parse. It may have misread what follows."""
        return next((parse.unparsed_line for parse in self.parses if parse.unparsed_line), None)

    @property
    def text(self) -> str:
        return "\n".join(source.text for source in self.sources)

    def written_text(self, path: str) -> Word | None:
        """Return what the script writes to this file. None means that it does not write it."""
        return self.written_files.get(os.path.normpath(path))

    def nodes(self, *types: str) -> list[tuple[int, str]]:
        """Return the line and the text of each node of these types in the parse trees, whether it is reached or not."""
        words = (p.code.of(node) for p in self.parses for node in p.nodes if node.type in types)
        stripped = (word[len(word.text) - len(word.text.lstrip()) :] for word in words)
        return sorted((word.line, word.text) for word in stripped)

    def excerpt(self, line: int) -> str:
        index, line_in_file = divmod(line, LINES_PER_FILE)
        return self.sources[index].excerpt(line_in_file)

    def describe_line(self, line: int) -> str:
        index, line_in_file = divmod(line, LINES_PER_FILE)
        return f"line {line_in_file} of {self.sources[index].name}" if index else f"line {line}"

    def finding(
        self, rule: Rule, line: int, subject: str, message: str, fix: Fix, severity: Severity | None = None
    ) -> Finding:
        """Return a finding at a line of the job script, or of a script that it runs."""
        index, line_in_file = divmod(line, LINES_PER_FILE)
        return self.sources[index].finding(rule, line_in_file, subject, message, fix, severity)
