"""What envkit needs from a batch scheduler in order to read its job scripts and to find a job's nodes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Argument(NamedTuple):
    """One word of a directive or of a command line."""

    text: str
    line: int
    # False if a part of the word is filled in only later. Its value is then not judged.
    is_known: bool = True


class Setting(NamedTuple):
    """Something that a job asks for. For every scheduler, `name` is that of Slurm's long option with this meaning."""

    name: str
    value: str
    line: int


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """An option or a value that the scheduler does not accept."""

    line: int
    option: str
    message: str
    fix: str
    # False if some sites or releases may accept it.
    is_certain: bool = True


@dataclass(kw_only=True)
class Submission:
    """A job's options, as the scheduler reads them."""

    settings: list[Setting] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    # False if the options do not tell how many nodes, tasks and GPUs a command has.
    has_counts: bool = True


class Scheduler(ABC):
    name: str
    submit_command: str
    # The start of each directive, such as "#SBATCH".
    prefix: str
    # The submit command refuses a script that does not start with #!.
    needs_shebang: bool = False
    # The submit command is known to ignore the directives that follow the script's first command.
    stops_at_first_command: bool = True
    # A job starts in the user's home folder, and not in the folder from which it was submitted.
    starts_at_home: bool = False
    # The variable that holds the folder from which the job was submitted.
    submit_folder_variable: str
    # The variable that holds the index of a task of a job array.
    array_variable: str
    # The names of the variables that the scheduler sets for a job.
    job_variables: frozenset[str]
    # The placeholders that the scheduler expands in the name of a log, by the variable that each replaces.
    log_placeholders: Mapping[str, str] = {}
    # What happens to a job whose log is in a folder that does not exist, as a sentence.
    without_log_folder: str
    # Shell code for the name of the job's first node.
    first_node: str
    # Advice on how to start a launcher once on each node, with `{option}` for the launcher's option for the node rank.
    start_on_each_node: str

    @abstractmethod
    def read_directives(self, arguments: Sequence[Argument]) -> Submission:
        """Read the words of all directives of a script, in order."""

    @abstractmethod
    def nodes_of_job(self, variables: Mapping[str, str]) -> str:
        """Return the nodes of the job that has these variables, as names or ranges. Return "" outside a job."""
