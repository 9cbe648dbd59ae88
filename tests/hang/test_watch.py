"""The watcher as a plain parent process. No torch is needed."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.slurm import wait_until
from tests.support import clean_variables, envkit, envkit_command, envkit_json, write

WATCH = ("run", "-p", sys.prefix, "--watch", "5", "--")


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -KILL $$", -signal.SIGKILL)])
def test_it_ends_as_the_command_does_and_leaves_nothing(tmp_path, script, status):
    assert envkit(*WATCH, "sh", "-c", script, cwd=tmp_path, new_process=True).status == status
    assert os.listdir(tmp_path) == []


def test_a_signal_reaches_the_command(tmp_path):
    script = "trap 'exit 42' USR1; touch started; while :; do sleep 0.05; done"
    with subprocess.Popen(envkit_command(*WATCH, "sh", "-c", script), cwd=tmp_path, env=clean_variables()) as child:
        wait_until((tmp_path / "started").exists)
        child.send_signal(signal.SIGUSR1)
    assert child.returncode == 42


def test_the_flight_recorder_is_on_and_the_users_own_settings_and_sitecustomize_stay(tmp_path):
    write(tmp_path / "lib/sitecustomize.py", "mine = 'ran'")
    code = "import os, sitecustomize as s; e = os.environ; print(s.mine, e['TORCH_NCCL_DUMP_ON_TIMEOUT'], "
    code += "e.get('TORCH_FR_BUFFER_SIZE'), e['TORCH_FR_DUMP_TEMP_FILE'].startswith(os.getcwd()))"
    env = {"PYTHONPATH": tmp_path / "lib", "TORCH_NCCL_TRACE_BUFFER_SIZE": "5"}
    run = envkit(*WATCH, "python", "-c", code, cwd=tmp_path, env=env, new_process=True)
    assert (run.out, run.err) == ("ran 1 None True\n", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hang"], "name either"),
        (["hang", "slurm-1.out"], "envkit explain"),
        (["hang", "--pid", "99999999"], "no process"),
        (["run", "--end-on-hang", "--", "true"], "needs --watch"),
    ],
)
def test_refusals(arguments, cause):
    run = envkit(*arguments)
    assert run.status == 2 and cause in run.err


@pytest.mark.slow
def test_a_program_that_holds_the_gil_and_does_nothing_is_named_and_ended(tmp_path):
    write(tmp_path / "held.py", "import ctypes\nctypes.PyDLL(None).sleep(600)\n")
    options = ("run", "-p", sys.prefix, "--watch", "0.05", "--end-on-hang", "--")
    run = envkit(*options, "python", "held.py", cwd=tmp_path, new_process=True, timeout=120)
    assert run.status == 124 and "at held.py:2" in run.err, run.err


def test_explain_knows_that_the_watcher_ended_the_job(tmp_path):
    ending = "slurmstepd: error: *** STEP 2.1 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***\n"
    log = write(tmp_path / "job.out", "envkit: ending the job, because of --end-on-hang.\n" + ending)
    assert [rule for rule, _ in envkit_json("explain", log).problems] == ["ended-on-hang"]
    assert [rule for rule, _ in envkit_json("explain", write(log, ending)).problems] == ["job-cancelled"]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "status"), [("print(flush=True)", 0), ("pass", 1)])
def test_a_program_that_sleeps_between_steps_is_not_stuck_if_it_prints(step, status):
    code = f"import time\nwhile True: time.sleep(0.7); {step}"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL) as child:
        try:
            time.sleep(0.3)
            assert envkit("hang", "--pid", child.pid, "--seconds=2").status == status
        finally:
            child.kill()
