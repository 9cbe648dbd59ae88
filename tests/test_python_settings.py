"""Variables that stop or disturb a Python: envkit's own survives them, and `doctor` names them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from envkit import python_settings
from envkit.build.fetch.pip_settings import pip_settings
from envkit.cluster.launchers import AgentLauncher
from envkit.site_file import Site
from tests.fakes import make_venv
from tests.support import ROOT, clean_variables, envkit_json, succeed, write

STOPPING = {
    "PYTHONHASHSEED": "abc",
    "PYTHONIOENCODING": "nope",
    "PYTHONMALLOC": "nope",
    "PYTHONUTF8": "yes",
    "PYTHONTRACEMALLOC": "many",
    "PYTHONPLATLIBDIR": "nope",
}
DISTURBING = {
    "PYTHONINTMAXSTRDIGITS": "1",
    "PYTHONEXECUTABLE": "/nowhere/python",
    "__PYVENV_LAUNCHER__": "/nowhere/python",
    "_PYTHON_SYSCONFIGDATA_NAME": "_sysconfigdata_gone",
    "PYTHON_GIL": "maybe",
    "PYTHON_CPU_COUNT": "all",
    "PYTHONWARNINGS": "error",
    "PYTHONVERBOSE": "1",
    "PYTHONINSPECT": "1",
    "PYTHONOPTIMIZE": "2",
}


@pytest.fixture
def wrapper(tmp_path):
    """A copy of bin/envkit, beside a stand-in for the entry point that pip would write."""
    code = f"import sys; sys.path[0] = {str(ROOT)!r}\nfrom envkit.cli import main\nmain()\n"
    write(tmp_path / "bin/envkit-direct", f"#!{sys.executable}\n{code}", 0o755)
    return shutil.copy(ROOT / "bin/envkit", tmp_path / "bin")


def test_envkit_starts_and_names_every_variable_that_stops_the_target(wrapper, tmp_path):
    venv = make_venv(tmp_path / "venv")
    command = [wrapper, "doctor", "-p", venv, "--only", "imports", "--format", "json"]
    variables = clean_variables(**STOPPING, PYTHONUNBUFFERED=1, PYTHONWARNINGS="error", PYTHONINSPECT=1)
    done = subprocess.run(command, env=variables, cwd="/", capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, "")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["rule"], finding["fix"]) == ("python-broken", f"unset {' '.join(sorted(STOPPING))}")
    assert "PYTHONHASHSEED=abc" in finding["message"]


def test_valid_settings_are_not_blamed(tmp_path):
    venv = make_venv(tmp_path / "venv")
    valid = {"PYTHONHASHSEED": 0, "PYTHONIOENCODING": "utf-8", "PYTHONVERBOSE": 1, "PYTHONINSPECT": 1}
    assert envkit_json("doctor", "-p", venv, "--only", "imports", env=valid).problems == []
    write(next(venv.glob("lib/*/site-packages")) / "exit.pth", "import os; os._exit(3)\n")
    (finding,) = envkit_json("doctor", "-p", venv, "--only", "imports", env=valid).findings
    assert finding["rule"] == "python-broken" and "PYTHONHASHSEED" not in json.dumps(finding)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_shell_script_hides_what_python_hides(wrapper, tmp_path, shell):
    write(tmp_path / "bin/envkit-direct", '#!/bin/sh\nexec env -0 "$@"\n', 0o755)
    awkward = {"PYTHONPATH": "a b\n'$(exit 1)' *", "PYTHONHOME": "", "NOTE": "x PYTHONUNSET=1 PYTHON}$(exit)=2"}
    given = {**STOPPING, **DISTURBING, **awkward, "PYTHONUSERBASE": "/base", "PYTHONNOUSERSITE": "1"}
    listing = succeed(shell, wrapper, env=given)
    seen = dict(entry.split("=", 1) for entry in listing.split("\0") if "PYTHON" in entry or "PYVENV" in entry)
    expected = python_settings.hidden(clean_variables(**given))
    assert seen == {name: expected[name] for name in seen}
    assert seen.keys() >= python_settings.hidden(given).keys()


def test_hidden_settings_come_back(monkeypatch):
    monkeypatch.setattr(os, "environ", python_settings.hidden({**DISTURBING, "HOME": "/"}))
    assert "PYTHON_GIL" not in os.environ
    python_settings.restore()
    assert os.environ == {**DISTURBING, "HOME": "/"}


def test_envkit_can_start_its_own_python_again(monkeypatch, tmp_path):
    write(tmp_path / "ssh", "", 0o755)
    for name, value in {**STOPPING, **DISTURBING, "PATH": str(tmp_path), "PIP_TIMEOUT": "7"}.items():
        monkeypatch.setenv(name, value)
    launcher = AgentLauncher.choose("ssh", None, None, Site())
    agent = subprocess.run([*launcher.envkit_command, "--version"], env=launcher.variables, capture_output=True)
    assert (agent.returncode, agent.stderr) == (0, b"")
    assert pip_settings()["timeout"] == "7"
