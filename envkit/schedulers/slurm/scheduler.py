"""Slurm, as a reader of job scripts sees it."""

from collections.abc import Mapping, Sequence

from envkit.schedulers.interface import Argument, Refusal, Scheduler, Submission
from envkit.schedulers.slurm.command_line import read_command_line

_VARIABLES = """
    ARRAY_JOB_ID ARRAY_TASK_COUNT ARRAY_TASK_ID ARRAY_TASK_MAX ARRAY_TASK_MIN ARRAY_TASK_STEP CLUSTER_NAME CONF
    CPUS_ON_NODE CPUS_PER_GPU CPUS_PER_TASK DISTRIBUTION EXPORT_ENV GPU_BIND GPUS GPUS_ON_NODE GPUS_PER_NODE
    GPUS_PER_SOCKET GPUS_PER_TASK GTIDS HET_SIZE JOB_ACCOUNT JOB_CPUS_PER_NODE JOB_DEPENDENCY JOB_END_TIME JOB_GID
    JOB_GPUS JOB_ID JOB_NAME JOB_NODELIST JOB_NUM_NODES JOB_PARTITION JOB_QOS JOB_RESERVATION JOB_START_TIME JOB_UID
    JOB_USER JOBID LAUNCH_NODE_IPADDR LOCALID MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE NNODES NODEID NODELIST NPROCS NTASKS
    NTASKS_PER_CORE NTASKS_PER_GPU NTASKS_PER_NODE NTASKS_PER_SOCKET PROCID RESTART_COUNT SRUN_COMM_HOST SRUN_COMM_PORT
    STEP_GPUS STEP_ID STEP_NODELIST STEP_NUM_NODES STEP_NUM_TASKS STEP_TASKS_PER_NODE STEPID SUBMIT_DIR SUBMIT_HOST
    TASK_PID TASKS_PER_NODE THREADS_PER_CORE TOPOLOGY_ADDR TRES_PER_TASK
""".split()


class Slurm(Scheduler):
    name = "Slurm"
    submit_command = "sbatch"
    prefix = "#SBATCH"
    needs_shebang = True
    submit_folder_variable = "SLURM_SUBMIT_DIR"
    array_variable = "SLURM_ARRAY_TASK_ID"
    job_variables = frozenset({"SLURMD_NODENAME", *(f"SLURM_{name}" for name in _VARIABLES)})
    log_placeholders: Mapping[str, str] = {
        "USER": "%u",
        "SLURM_JOB_ID": "%j",
        "SLURM_JOBID": "%j",
        "SLURM_JOB_NAME": "%x",
        "SLURM_ARRAY_JOB_ID": "%A",
        "SLURM_ARRAY_TASK_ID": "%a",
    }
    without_log_folder = "Slurm before 23.02 does not create it, and the job then fails with no log."
    first_node = '"$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"'
    start_on_each_node = (
        'write --{option}=\\$SLURM_NODEID, and start it as: srun --ntasks-per-node=1 bash -c "$COMMAND"'
    )

    def read_directives(self, arguments: Sequence[Argument]) -> Submission:
        components: list[list[Argument]] = [[]]
        for argument in arguments:
            if argument.text.lower() in ("hetjob", "packjob"):
                components.append([])
            else:
                components[-1].append(argument)
        # Each component of a heterogeneous job has its own counts, and a command may run in any of them.
        submission = Submission(has_counts=len(components) == 1)
        for component in components:
            while component:
                read, component = read_command_line("sbatch", component)
                submission.settings += read.settings
                submission.refusals += read.refusals
                submission.has_counts &= read.has_counts
                if component:
                    stray = component[0]
                    submission.refusals += [_stray_word(stray)] if stray.is_known else []
                    component = [argument for argument in component if argument.line > stray.line]
        return submission

    def nodes_of_job(self, variables: Mapping[str, str]) -> str:
        return variables.get("SLURM_JOB_NODELIST", "")


def _stray_word(word: Argument) -> Refusal:
    return Refusal(
        line=word.line,
        option=word.text,
        message=f"sbatch refuses the script, because '{word.text}' is neither an option nor the value of one.",
        fix="write --option=value with plain dashes and no spaces, quote a value that has spaces, "
        "and start a comment with #",
    )
