"""The watcher as a plain parent process. No torch is needed."""

import os
import signal
import subprocess
import sys

import pytest

from tests.slurm import wait_until
from tests.support import clean_variables, envkit, envkit_command, write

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
