"""`envkit explain JOBID`, with stand-ins for scontrol and sacct, and on the real cluster."""

import json
import subprocess

import pytest

from envkit.schedulers.slurm.steps import read_gpu_counts
from tests.slurm import wait_until
from tests.support import envkit, envkit_command, envkit_json, write

CRASH = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 1\n'
FORGOTTEN = "echo 'slurm_load_jobs error: Invalid job id specified'; exit 1"
NO_ACCOUNTING = "echo 'Slurm accounting storage is disabled'; exit 1"


def stand_ins(folder, scontrol=FORGOTTEN, sacct=NO_ACCOUNTING):
    for name, code in (("scontrol", scontrol), ("sacct", sacct)):
        write(folder / "bin" / name, f"#!/bin/sh\n{code}\n", 0o755)
    return {"env": {"PATH": f"{folder}/bin:/usr/bin:/bin"}, "cwd": folder}


def controller(folder, state, code="0:0"):
    return f"""echo 'JobId=77 JobName=my job
   UserId=ada(1000) GroupId=ada(1000)
   JobState={state} Reason=None Dependency=(null)
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode={code}
   RunTime=00:10:00 TimeLimit=00:10:00 TimeMin=N/A
   NodeList=n[1-2]
   WorkDir={folder}
   StdErr={folder}/my logs/%x.err
   StdOut={folder}/my logs/77.out'"""


def accounting(folder, *rows, paths=None):
    """`paths` is the answer about StdOut and StdErr, which Slurm before 24.05 refuses."""
    lines = "\n".join(f"{row}|ada|train|{folder}" for row in rows).replace("|", "\x1f")
    about_paths = f"echo '{paths}'".replace("|", "\x1f") if paths else "echo 'Invalid field requested'; exit 1"
    return f"case $* in *StdOut*) {about_paths};; *) echo '{lines}';; esac"


@pytest.mark.parametrize(
    ("state", "code", "log", "outcome", "rules"),
    [
        ("COMPLETED", "0:0", "step 1\n", "finished", []),
        ("COMPLETED", "0:0", CRASH, "failed", ["rank-crashed"]),
        ("RUNNING", "0:0", "Training complete\n", "no-ending", []),
        ("TIMEOUT", "0:15", "step 1\n", "timed-out", ["slurm-time-limit"]),
        ("TIMEOUT", "0:15", CRASH, "failed", ["rank-crashed"]),
        ("CANCELLED", "0:15", "", "cancelled", ["job-cancelled"]),
        ("OUT_OF_MEMORY", "0:125", "Terminated\n", "failed", ["host-oom"]),
        ("NODE_FAIL", "1:0", "step 1\n", "failed", ["node-failure"]),
        ("FAILED", "137:0", "step 1\n", "failed", ["host-oom"]),
        ("FAILED", "143:0", "srun: error: n2: task 1: Exited with exit code 1\n", "failed", ["unknown-failure"]),
        ("FAILED", "3:0", "Done\n", "failed", ["unknown-failure"]),
    ],
)
def test_the_record_and_the_log_together(tmp_path, state, code, log, outcome, rules):
    write(tmp_path / "my logs/my job.err", log)
    run = envkit_json("explain", "77", **stand_ins(tmp_path, controller(tmp_path, state, code)))
    assert (run.report["outcome"], [rule for rule, _ in run.problems]) == (outcome, rules)


def test_accounting_knows_a_job_that_the_controller_forgot(tmp_path):
    job = "77|77|FAILED|1:0|00:01:00|01:00:00|8G||n[1-2]"
    step = "77.0|77.0|OUT_OF_MEMORY|0:125|00:01:00|||8000000K|n2"
    write(tmp_path / "logs/train-77.out", "step 1\n")
    write(tmp_path / "logs/train-177.out", CRASH)
    write(tmp_path / "slurm-4_77.out", CRASH)
    run = envkit_json("explain", "77", **stand_ins(tmp_path, sacct=accounting(tmp_path, job, step)))
    assert (run.problems, run.report["compared_with"]) == (
        [("host-oom", "n[1-2]")],
        [f"{tmp_path}/logs/train-77.out"],
    )
    assert "largest task 8.2 GB, 8G of memory asked for" in run.findings[0]["evidence"][0]


def test_an_array_is_many_jobs(tmp_path):
    rows = ("77_1|78|FAILED|1:0|00:01:00|01:00:00|8G||n1", "77_2|77|CANCELLED by 0|0:0|00:01:00|01:00:00|8G||n2")
    write(tmp_path / "train.77.001", CRASH)
    sacct = accounting(tmp_path, *rows, paths="77_1|%x.%A.%3a|\n77_2|%x.%A.%3a|")
    run = envkit_json("explain", "77", **stand_ins(tmp_path, sacct=sacct))
    assert run.problems == [("rank-crashed", "job 77_1"), ("job-cancelled", "job 77_2")]
    assert run.findings[1]["message"] == "The job was cancelled by root."


def test_with_no_record_it_says_what_to_pass_and_a_file_wins(tmp_path):
    options = stand_ins(tmp_path)
    run = envkit("explain", "77", **options)
    assert run.status == 2 and "pass its log, such as slurm-77.out" in run.err
    assert "no Slurm here" in envkit("explain", "77", env={"PATH": "/absent"}, cwd=tmp_path).err
    write(tmp_path / "77", CRASH)
    assert envkit_json("explain", "77", **options).problems[0][0] == "rank-crashed"


ON_SECOND_NODE = """srun -K sh -c '[ $SLURMD_NODENAME = n1 ] && exec sleep 500; python3 -c "{}[0]"'"""


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("command", "outcome", "rule", "subject"),
    [
        ("scontrol update job=$SLURM_JOB_ID timelimit=1; srun sleep 500", "timed-out", "slurm-time-limit", "n1"),
        ("(sleep 2; scancel $SLURM_JOB_ID) & srun sleep 500", "cancelled", "job-cancelled", "n1"),
        (ON_SECOND_NODE, "failed", "rank-crashed", "n2"),
        ("kill -9 $$", "failed", "host-oom", "n[1-2]"),
        ("srun true", "finished", None, None),
    ],
    ids=["time limit", "cancellation", "crash on the second node", "killed in silence", "healthy"],
)
def test_on_the_real_cluster(slurm, tmp_path, command, outcome, rule, subject):
    script = write(tmp_path / "job.sh", f"#!/bin/bash\n#SBATCH --nodes=2 --time=5\n{command}\n")
    job = slurm.shell("login", f"sbatch --parsable --chdir={tmp_path} {script}").strip()
    wait_until(lambda: not slurm.shell("login", f"squeue --noheader --jobs={job}").strip(), 200)
    arguments = envkit_command("explain", job, "--format", "json")
    report = json.loads(slurm.finish(slurm.spawn(*arguments, stdout=subprocess.PIPE)).out)
    assert report["outcome"] == outcome
    assert [(finding["rule"], finding["subject"]) for finding in report["findings"]] == (
        [(rule, subject)] if rule else []
    )


def test_the_gpus_of_each_node_are_counted_in_every_releases_wording():
    output = """JobId=8 ArrayJobId=7
     Nodes=other CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)
JobId=7 JobName=a
     Nodes=n[1-2] CPU_IDs=0 Mem=1 GRES=gpu:a100:3(IDX:0,2-3),nvme(CNT:5)
     Nodes=n3 CPU_IDs=0 Mem=1 GRES=shard:a100:2(2/4,0/4),gpu:a:1(IDX:0),gpu:b:1(IDX:1)
     Nodes=n4 CPU_IDs=0 Mem=1 GRES_IDX=gpu(IDX:1)
     Nodes=n5 CPU_IDs=0 Mem=1 GRES=
"""
    assert read_gpu_counts(output, "7") == {"n1": 3, "n2": 3, "n3": 2, "n4": 1, "n5": 0}
    assert read_gpu_counts(output, "9") is None
