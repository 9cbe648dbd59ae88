"""What a script's directives and srun's options ask for. Every scheduler's options have Slurm's names here."""

import math
import re
from dataclasses import dataclass, replace

from envkit.jobs.shell.options import Option, Options
from envkit.schedulers.interface import Submission

# Each tuple lists options that set the same thing.
_NODES = ("nodes",)
_TASKS = ("ntasks",)
_TASKS_PER_NODE = ("ntasks_per_node",)
GPU_OPTIONS = ("gpus_per_node", "gres", "gpus", "gpus_per_task")
_GPU_REQUEST = re.compile(r"(?:(?P<model>[\w.-]*[A-Za-z][\w.-]*)(?::|$))?(?P<count>\d{1,4})?")


@dataclass(frozen=True, kw_only=True)
class _GpuRequest:
    # The option that asks for the GPUs. It decides whether `count` is for a node, a task or the whole job.
    option_name: str
    model: str | None
    count: int


def options_of(submission: Submission) -> Options:
    """Return the settings by name. Of an option that is given twice, the last one counts."""
    given = {name.replace("-", "_"): Option.at(value, line) for name, value, line in submission.settings}
    return Options(given=given, incomplete=not submission.has_counts)


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The resources of a job or of one srun step. A count is None if the options do not determine it."""

    options: Options

    @classmethod
    def of_job(cls, submission: Submission) -> "Allocation":
        options = options_of(submission)
        counts = (*_NODES, *_TASKS, *_TASKS_PER_NODE, *GPU_OPTIONS, "cpus_per_task", "mincpus")
        kept = {name: option for name, option in options.given.items() if submission.has_counts or name not in counts}
        return cls(options=replace(options, given=kept))

    def for_step(self, step: Options) -> "Allocation":
        """Return the allocation of an srun step, in which srun's options replace those of the job."""
        replaced = {
            name for group in (_NODES, _TASKS, _TASKS_PER_NODE, GPU_OPTIONS) if step.get(*group) for name in group
        }
        if step.get(*_TASKS_PER_NODE) or step.get("nodelist") or step.get(*_NODES):
            replaced |= set(_TASKS)
        if step.get("nodelist") and not step.get(*_NODES):
            replaced |= set(_NODES)
        kept = {name: option for name, option in self.options.given.items() if name not in replaced}
        return Allocation(
            options=replace(step, given=kept | step.given, incomplete=step.incomplete or self.options.incomplete)
        )

    @property
    def nodes(self) -> int | None:
        tasks, per_node = self.options.number(*_TASKS), self.options.number(*_TASKS_PER_NODE)
        if not self.options.get(*_NODES):
            if tasks == 1:
                return 1
            return math.ceil(tasks / per_node) if tasks and per_node else None
        nodes = self.options.number(*_NODES)
        return min(nodes, tasks) if nodes and tasks else nodes

    @property
    def tasks_per_node(self) -> int | None:
        if self.options.incomplete:
            return None
        if tasks := self.options.get(*_TASKS):
            return math.ceil(tasks.value.number / self.nodes) if tasks.value.number and self.nodes else None
        if self.options.get("ntasks_per_gpu"):
            return None
        return self.options.number(*_TASKS_PER_NODE) if self.options.get(*_TASKS_PER_NODE) else 1

    @property
    def tasks_line(self) -> int | None:
        """The line of the option that sets the number of tasks."""
        option = self.options.get(*_TASKS, *_TASKS_PER_NODE)
        return option.line if option else None

    def _gpu_request(self) -> _GpuRequest | None:
        for name in GPU_OPTIONS:
            if option := self.options.get(name):
                text = option.value.text
                if name == "gres":
                    if not (gres := re.search(r"(?:^|,)(?:gres[:/])?gpu(?::([^,]*)|$|,)", text)):
                        continue
                    text = gres[1] or ""
                if match := _GPU_REQUEST.fullmatch(text):
                    return _GpuRequest(option_name=name, model=match["model"], count=int(match["count"] or 1))
        return None

    @property
    def has_gpus(self) -> bool:
        return self._gpu_request() is not None and self.gpus_per_node != 0

    @property
    def gpus_per_node(self) -> int | None:
        if not (request := self._gpu_request()):
            return None
        name, count = request.option_name, request.count
        if name == "gpus":
            return count // self.nodes if self.nodes and count % self.nodes == 0 else None
        if name == "gpus_per_task":
            return count * self.tasks_per_node if self.tasks_per_node else None
        return count

    @property
    def gpus_of_each_task(self) -> int | None:
        """The number of GPUs to which srun confines each task. None if each sees all that the job has on its node."""
        return None if self.options.text("gpu_bind").endswith("none") else self.options.number("gpus_per_task")

    @property
    def cpus_per_node(self) -> int | None:
        """The number of CPUs on each node, if the options state it. A site's default is not known."""
        if self.options.get("exclusive", "cpus_per_gpu"):
            return None
        per_task, has_tasks = self.options.number("cpus_per_task"), self.tasks_per_node
        return self.options.number("mincpus") or (per_task * has_tasks if per_task and has_tasks else None)

    def array_indexes(self) -> list[int]:
        """Return the lowest and the highest index of a job array, or nothing if the job is not one."""
        indexes = []
        for low, high, step in re.findall(
            r"(?:^|,)(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", self.options.text("array")
        ):
            indexes += [int(low), *range(int(low), int(high or low) + 1, int(step or 1))[-1:]]
        return sorted({min(indexes), max(indexes)}) if indexes else []

    def gpu_models(self) -> list[str]:
        """Return names that may contain the job's GPU model: from its GPU request, constraint or partitions."""
        request = self._gpu_request()
        if request and request.model:
            return [request.model]
        features = self.options.text("constraint")
        if re.search(r"[A-Za-z]\d|volta", features):
            return features.split("|")
        return self.options.text("partition").split(",")

    def variables(self) -> dict[str, str]:
        """Return the SLURM_ variables whose values follow from the request."""
        asked = self.options.get(*_TASKS, *_TASKS_PER_NODE)
        tasks = self.options.number(*_TASKS) or (asked and self.nodes and (self.tasks_per_node or 0) * self.nodes)
        values = {
            **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), self.nodes),
            **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), tasks),
            "SLURM_NTASKS_PER_NODE": self.options.number(*_TASKS_PER_NODE),
            "SLURM_GPUS_ON_NODE": None if self.options.get("exclusive") else self.gpus_per_node,
            "SLURM_GPUS_PER_NODE": self.options.text("gpus_per_node"),
            "SLURM_GPUS_PER_TASK": self.options.text("gpus_per_task"),
            "SLURM_GPUS": self.options.text("gpus"),
        }
        return {name: str(value) for name, value in values.items() if value}
