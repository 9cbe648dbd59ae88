"""The parts of a job script that are Slurm's: its #SBATCH lines, and the srun that starts its tasks."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from envkit.errors import EnvkitError
from envkit.schedulers.planning import JobPlan, Planner, TaskLayout, TaskVariables
from envkit.schedulers.slurm.options import CPU_OPTIONS, MEMORY_OPTIONS, Option, parse_options, with_defaults
from envkit.site_file import Jobs

_TASK_OPTIONS = ("--ntasks", "--ntasks-per-node", "--ntasks-per-gpu")
_REFUSED_OPTIONS = (
    "--wrap",
    "--ntasks-per-socket",
    "--ntasks-per-core",
    "--gpus-per-socket",
    "--tres-per-task",
    "--gpu-bind",
)
_HOSTNAMES = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
# Only a step knows how many GPUs each node has given the job.
_SURVEY = (
    """srun --ntasks-per-node=1 bash -c 'echo "$SLURM_NODEID $SLURMD_NODENAME $SLURM_GPUS_ON_NODE"' |\n"""
    "    sort -n | cut -d ' ' -f 2-"
)


class SlurmPlanner(Planner):
    variables = TaskVariables(
        job_id="SLURM_JOB_ID",
        node_count="SLURM_NNODES",
        node_rank="SLURM_NODEID",
        gpus_on_node="SLURM_GPUS_ON_NODE",
        task_count="SLURM_NTASKS",
        task_rank="SLURM_PROCID",
        local_rank="SLURM_LOCALID",
    )

    def plan(self, options: Sequence[str], layout: TaskLayout, defaults: Jobs) -> JobPlan:
        site_options = [option for text in defaults.options for option in _read_default(text)]
        request = _Request(with_defaults(parse_options(options), site_options))
        if refused := request.find(*_REFUSED_OPTIONS):
            raise _contradiction(refused)
        request = (
            request.with_gpus_by_node_or_job().with_nodes().with_tasks(layout).with_cpus_and_memory(layout, defaults)
        )
        per_node, total = request.gpus_per_node, request.total_gpus
        # Without this, sbatch --export=NONE would also keep the script's own variables from its steps.
        preparation = ["export SLURM_EXPORT_ENV=ALL"]
        srun = ["srun", "--kill-on-bad-exit=1"]
        if request.find("--cpus-per-task"):
            # Some releases of srun do not take this from the job.
            srun.append('--cpus-per-task="$SLURM_CPUS_PER_TASK"')
        if per_node is None and layout is TaskLayout.PER_NODE:
            srun.append("--ntasks-per-node=1")
        elif per_node is None:
            preparation += [
                "# The nodes may have different numbers of GPUs, so list a node once for each of its tasks.",
                "# shellcheck disable=SC2016",
                f"task_nodes=$({_SURVEY} | awk '{{ while ($2--) print $1 }}' | paste -s -d ,)",
            ]
            srun += [f"--ntasks={total}", "--distribution=arbitrary", '--nodelist="$task_nodes"']
        return JobPlan(
            directives=[f"#SBATCH {option.text}" for option in request.in_order()],
            gpus_per_node=per_node,
            has_one_rank=total == 1 or (request.nodes == 1 and per_node in (0, 1)),
            first_node=f"{_HOSTNAMES} | head -n 1",
            nodes_with_ranks=_SURVEY if per_node is None else f"{_HOSTNAMES} | sed 's/$/ {max(per_node, 1)}/'",
            preparation=preparation,
            start_tasks=" ".join(srun),
        )


def _read_default(text: str) -> list[Option]:
    try:
        return parse_options(shlex.split(text.removeprefix("#SBATCH")))
    except (ValueError, EnvkitError):
        raise EnvkitError(f"the site file has {text!r} in jobs.options, which is not an option of sbatch") from None


def _count_nodes(option: Option) -> int:
    # Count the ranges without expanding them.
    counts = [
        math.prod(sum(map(_length_of_range, group.split(","))) for group in re.findall(r"\[([^\]]*)\]", item))
        for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", option.value)
    ]
    return max(sum(counts), 1)


def _length_of_range(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9})-(\d{1,9})", text)
    return int(found[2]) - int(found[1]) + 1 if found else 1


def _contradiction(option: Option) -> EnvkitError:
    where = ", from jobs.options in the site file," if option.is_default else ""
    return EnvkitError(
        f"{option.text}{where} would contradict the lines that envkit writes, which start one rank for each GPU and "
        "show it all the GPUs of its node. Leave that option out"
    )


@dataclass(frozen=True)
class _Request:
    options: list[Option]

    def find(self, *names: str) -> Option | None:
        """Return the last of these options, as sbatch does. --gres counts only if it asks for GPUs."""
        named = (option for option in reversed(self.options) if option.name in names)
        return next((option for option in named if option.name != "--gres" or option.gpus), None)

    def changed(self, *added: Option, without: Sequence[str] = ()) -> "_Request":
        return replace(self, options=[*(option for option in self.options if option.name not in without), *added])

    def in_order(self) -> list[Option]:
        """Return the options with those about resources first."""
        first = ("--nodes", "--ntasks-per-node", "--gpus-per-node", CPU_OPTIONS[0], MEMORY_OPTIONS[0])
        return sorted(self.options, key=lambda o: first.index(o.setting) if o.setting in first else len(first))

    @property
    def nodes(self) -> int | None:
        """The number of nodes, or None if Slurm chooses it."""
        option = self.find("--nodes")
        if not option or re.fullmatch(r"[1-9]\d{0,5}-[1-9]\d{0,5}", option.value):
            return None
        return option.number

    @property
    def total_gpus(self) -> int | None:
        return option.gpu_count if (option := self.find("--gpus")) else None

    @property
    def gpus_per_node(self) -> int | None:
        if option := self.find("--gpus-per-node", "--gres"):
            return option.gpu_count
        if not self.total_gpus:
            return 0
        return self.total_gpus if self.nodes == 1 or self.total_gpus == 1 else None

    def with_gpus_by_node_or_job(self) -> "_Request":
        """Return the request with a count of GPUs for each node or for the job, and with none for each task.

        --gpus-per-task hides the other GPUs of a node from each task. A launcher then has one GPU for all its ranks,
        and NCCL cannot connect the GPUs directly.
        """
        request = self
        if per_task := self.find("--gpus-per-task"):
            request = self._without_gpus_per_task(per_task)
        elif not self.find("--gpus-per-node", "--gres", "--gpus"):
            request = self.changed(Option.of("--gpus-per-node", 1))
        return replace(request, options=[option for option in request.options if option.gpu_count or not option.gpus])

    def with_nodes(self) -> "_Request":
        """Return the request with its number of nodes, and with GPUs by node alone, where the options imply them."""
        total, per_node = self.find("--gpus"), self.find("--gpus-per-node", "--gres")
        tasks, tasks_per_node = self.find("--ntasks"), self.find("--ntasks-per-node")
        if total and not per_node and tasks_per_node and tasks_per_node.number > 1 and len(total.gpus) == 1:
            kind = total.gpus[0][0]
            per_node = Option.of(
                "--gpus-per-node", f"{kind}:{tasks_per_node.number}" if kind else tasks_per_node.number
            )
            return self.changed(per_node).with_nodes()
        if total and per_node:
            nodes, rest = divmod(total.gpu_count, per_node.gpu_count)
            if rest or self.nodes not in (None, nodes):
                raise EnvkitError(f"{total.text} is not the number of nodes times {per_node.gpu_count} GPUs on each")
            return self.changed(Option.of("--nodes", nodes), without=("--gpus", "--nodes"))
        if total and total.gpu_count < (self.nodes or 1):
            raise EnvkitError(f"--gpus counts the whole job's GPUs, and {self.nodes} nodes need at least one each")
        if total or self.find("--nodes", "--nodefile"):
            return self
        if listed := self.find("--nodelist"):
            # With a slash, the value names a file, which Slurm counts.
            return self if "/" in listed.value else self.changed(Option.of("--nodes", _count_nodes(listed)))
        nodes = math.ceil(tasks.number / tasks_per_node.number) if tasks and tasks_per_node else 1
        return self.changed(Option.of("--nodes", nodes))

    def _without_gpus_per_task(self, per_task: Option) -> "_Request":
        tasks_per_node, tasks = self.find("--ntasks-per-node"), self.find("--ntasks")
        if self.find("--gpus-per-node", "--gres", "--gpus"):
            name, factor = None, 1
        elif tasks and not tasks_per_node and (not self.nodes or tasks.number % self.nodes):
            name, factor = "--gpus", tasks.number
        elif tasks_per_node:
            name, factor = "--gpus-per-node", tasks_per_node.number
        else:
            name, factor = "--gpus-per-node", tasks.number // (self.nodes or 1) if tasks else 1
        value = ",".join(f"{kind}:{count * factor}" if kind else str(count * factor) for kind, count in per_task.gpus)
        added = [Option.of(name, value)] if name else []
        if tasks and tasks_per_node and not self.find("--nodes"):
            added.append(Option.of("--nodes", math.ceil(tasks.number / tasks_per_node.number)))
        removed = ["--gpus-per-task", *_TASK_OPTIONS]
        if cpus := self.find("--cpus-per-task"):
            removed.append(cpus.name)
            added.append(Option.of("--cpus-per-gpu", math.ceil(cpus.number / max(per_task.gpu_count, 1))))
        return self.changed(*added, without=removed)

    def with_tasks(self, layout: TaskLayout) -> "_Request":
        """Return the request with the tasks that the launcher needs, in place of those that were asked for."""
        per_node, request = self.gpus_per_node, self
        total = self.total_gpus or (per_node or 0) * (self.nodes or 0)
        one_for_each_gpu = {"--ntasks": total, "--ntasks-per-node": per_node, "--ntasks-per-gpu": 1}
        one_for_each_node = {"--ntasks": self.nodes, "--ntasks-per-node": 1}
        asked = [option for option in self.options if option.name in _TASK_OPTIONS]
        for option in asked:
            if option.number not in (one_for_each_gpu[option.name], one_for_each_node.get(option.name)):
                raise _contradiction(option)
        # The CPUs that were given for each of the user's tasks stay with the GPU that this task would have had.
        is_by_gpu = any(option.number != one_for_each_node.get(option.name) for option in asked)
        if (cpus := self.find("--cpus-per-task")) and per_node != 0:
            if is_by_gpu or (layout is TaskLayout.PER_GPU and not asked):
                request = self.changed(Option.of("--cpus-per-gpu", cpus.number), without=[cpus.name])
            elif layout is TaskLayout.PER_GPU:
                raise _contradiction(asked[0])
        if per_node is None:
            # Slurm refuses --gpus with --ntasks-per-node unless it also knows the nodes. srun sets the tasks instead.
            return request.changed(without=_TASK_OPTIONS)
        tasks = max(per_node, 1) if layout is TaskLayout.PER_GPU else 1
        return request.changed(Option.of("--ntasks-per-node", tasks), without=_TASK_OPTIONS)

    def with_cpus_and_memory(self, layout: TaskLayout, defaults: Jobs) -> "_Request":
        """Unless a job asks, Slurm gives each task one CPU and the memory of one CPU."""
        per_node, request = self.gpus_per_node, self
        if not self.find("--cpus-per-task"):
            per_gpu = self.find("--cpus-per-gpu")
            cpus = per_gpu.number if per_gpu else defaults.cpus_per_gpu
            if per_node is None:
                option = Option.of("--cpus-per-gpu", cpus)
            else:
                # --cpus-per-gpu with --ntasks-per-node gives too few CPUs in some releases of Slurm.
                option = Option.of("--cpus-per-task", cpus * (max(per_node, 1) if layout is TaskLayout.PER_NODE else 1))
            request = request.changed(option, without=CPU_OPTIONS)
        if self.find(*MEMORY_OPTIONS):
            return request
        amount, unit = int(defaults.memory_per_gpu[:-1]), defaults.memory_per_gpu[-1].upper()
        if per_node is None:
            return request.changed(Option.of("--mem-per-gpu", f"{amount}{unit}"))
        return request.changed(Option.of("--mem", f"{amount * max(per_node, 1)}{unit}"))
