"""Starting `program.py`, and letting it go on."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from tests.slurm import wait_until
from tests.support import clean_variables, envkit, envkit_command, envkit_json, write

PROGRAM = Path(__file__).with_name("program.py")


def line_of(mark):
    return next(number for number, line in enumerate(PROGRAM.read_text().split("\n"), 1) if line.endswith(f"# {mark}"))


def torchrun(stack, kind, ranks=3):
    return [stack / "bin/torchrun", "--standalone", f"--nproc-per-node={ranks}", PROGRAM, kind]


@contextlib.contextmanager
def running(command, folder, ranks=3, env=None):
    """Yield the process once its ranks are ready. Its output is in `folder/log`."""
    write(folder / "ops/op/lock", "")
    write(folder / "op.cpp", "")
    os.mkfifo(folder / "shard.fifo")
    variables = clean_variables(TORCH_EXTENSIONS_DIR=folder / "ops", DS_ACCELERATOR="cpu", **(env or {}))
    variables["PATH"] += f":{Path(command[-5]).parent}"
    with open(folder / "log", "w") as log:
        child = subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=log)
    try:
        wait_until(lambda: len(list(folder.glob("ready*"))) == ranks or child.poll() is not None, 240)
        assert child.poll() is None, (folder / "log").read_text()
        yield child
    finally:
        with contextlib.suppress(psutil.Error):
            for member in [*psutil.Process(child.pid).children(recursive=True), child]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
        child.wait()


def finishes(child, folder, ranks=3):
    """End the fault, and tell whether the job then runs to its end."""
    (folder / "go").touch()
    (folder / "ops/op/lock").unlink()
    with contextlib.suppress(OSError):
        os.close(os.open(folder / "shard.fifo", os.O_WRONLY | os.O_NONBLOCK))
    os.kill(int((folder / "ready1").read_text()), signal.SIGCONT)
    return child.wait(120) == 0 and (folder / "log").read_text().count("is through") == ranks


def check_on_cluster(slurm, folder, *environment):
    """Rank 1 is on the first node, so the watcher of the second sees only victims."""
    program, script = shutil.copy(PROGRAM, folder), folder / "job.sbatch"

    def submit(*options):
        for path in [*folder.glob("ready*"), *folder.glob("go"), *folder.glob("log")]:
            path.unlink()
        made = envkit(
            "sbatch", "-N2", "--gpus-per-node=2", *environment, *options, "-o", script, "--", program, "asleep"
        )
        assert made.status == 0, made.err
        assert envkit_json("lint", script).problems == []
        job = slurm.shell("login", f"cd {folder}; sbatch --parsable --output=log {script}").strip()
        wait_until(lambda: len(list(folder.glob("ready*"))) == 4 or has_ended(job), 400, pause=1)
        return job

    def has_ended(job):
        return not slurm.shell("login", f"squeue -h -j {job}")

    job = submit()
    try:
        command = envkit_command("hang", job, "--seconds=4", "--format=json")
        run = slurm.finish(slurm.spawn(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        assert (run.status, run.problems) == (1, [("rank-absent", "rank 1 on n1")]), run.out + run.err
        assert run.findings[0]["line"] == line_of("asleep")
        assert run.findings[0]["symptoms"][0].startswith("3 ranks (0,2-3) wait in all_reduce")
        (folder / "go").touch()
        wait_until(lambda: has_ended(job), 120, pause=1)
        assert (folder / "log").read_text().count("is through") == 4

        job = submit("--watch=0.2", "--end-on-hang")
        wait_until(lambda: has_ended(job), 300, pause=1)
        log = (folder / "log").read_text()
        assert log.count("rank-absent  rank 1 on n1") == 1 and "3 ranks (0,2-3) wait" in log, log
        assert "ending the job" in log and "rank 1 is through" not in log
        assert envkit_json("explain", folder / "log").problems[0][0] == "ended-on-hang"
    finally:
        slurm.shell("login", f"scancel {job}")
