"""What envkit needs from a batch scheduler in order to write a job script for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from envkit.site_file import Jobs


class TaskLayout(Enum):
    """What the scheduler starts."""

    # One task on each node, which runs a launcher such as torchrun.
    PER_NODE = auto()
    # One task for each GPU, which is itself a rank.
    PER_GPU = auto()


@dataclass(frozen=True, kw_only=True)
class TaskVariables:
    """The names of the variables that the scheduler sets for a job and its tasks."""

    job_id: str
    node_count: str
    node_rank: str
    gpus_on_node: str
    task_count: str
    task_rank: str
    local_rank: str


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """The parts of a job script that depend on the scheduler. Each string is shell code."""

    directives: list[str]
    # The GPUs of each node, or None if the scheduler may give the nodes different numbers.
    gpus_per_node: int | None
    has_one_rank: bool
    # A command that prints the name of the first node.
    first_node: str
    # A command that prints one line for each node, in order: its name, a space, and its number of ranks.
    nodes_with_ranks: str
    # The lines to run before the tasks start.
    preparation: list[str]
    # The start of a command that runs the rest of its line as the job's tasks, and ends them all if one fails.
    start_tasks: str


class Planner(ABC):
    variables: TaskVariables

    @abstractmethod
    def plan(self, options: Sequence[str], layout: TaskLayout, defaults: Jobs) -> JobPlan:
        """Return the plan for a job with these options, spelt as the scheduler's own submit command takes them."""
