"""The stacks that ship with envkit, built with sync, conda and conda-lock."""

import shutil
import sys
from pathlib import Path

import pytest

from envkit.environment.builds import read_torch
from envkit.environment.inventory import read_inventory
from envkit.environment.target import Target
from envkit.host.compatibility import table
from envkit.locks.stacks import lock_folder
from envkit.packages.conda_settings import channel_alias
from tests.support import envkit, envkit_json, succeed

OPS = ("ops.fused_adam", "ops.cpu_adam", "ops.async_io")
BARE_SHELL = {"PATH": "/usr/bin:/bin", "CONDA_CHANNEL_ALIAS": None}


def test_the_cpu_stack_verifies(cpu_stack):
    run = envkit_json("verify", "-p", cpu_stack)
    assert (run.status, run.findings, run.report["gpu_tested"]) == (0, [], False)
    for name, check in run.checks.items():
        if name.startswith(("packages", "modules", "torch", "mpi", "deepspeed", "compile.torch")):
            assert check["status"] == "passed"
        elif name.startswith("nccl"):
            assert check["status"] == "skipped" and check["reason"]
    assert "Nothing to do" in envkit("sync", "-p", cpu_stack).out


def test_it_activates_without_conda_and_is_an_ordinary_conda_environment(cpu_stack, conda_tools):
    script = f"set -eu; source {cpu_stack}/bin/activate.sh; command -v python mpirun c++ ninja"
    assert {Path(line).parent for line in succeed("bash", "-c", script).split()} == {cpu_stack / "bin"}
    listing = succeed(conda_tools / "conda", "list", "-p", cpu_stack, "--explicit")
    assert f"{channel_alias()}/conda-forge/linux-64/openmpi-5" in listing
    assert "No broken" in succeed(cpu_stack / "bin/python", "-B", "-m", "pip", "check")


def test_another_version_from_pip_is_reported_and_repaired(breakable):
    succeed(breakable / "bin/python", "-m", "pip", "install", "einops==0.7.0")
    run = envkit_json("diff", "-p", breakable)
    assert (run.status, run.problems) == (1, [("package-version-mismatch", "einops")])
    assert "change    pip   einops 0.7.0 ->" in envkit("sync", "-p", breakable, "--yes").out
    assert envkit("diff", "-p", breakable).status == 0


@pytest.fixture
def prefix(big):
    yield big / "stack"
    shutil.rmtree(big / "stack", ignore_errors=True)


def verifies_and_compiles(stack, prefix, *locks):
    run = envkit_json("verify", *(locks or ["--stack", stack]), "-p", prefix, "--deep", "--build-ops", env=BARE_SHELL)
    assert (run.status, run.findings) == (0, [])
    assert [run.statuses[name] for name in OPS] == ["passed"] * 3


@pytest.mark.stacks
@pytest.mark.parametrize("stack", ["cuda12", "cuda13", "cpu"])
def test_built_by_sync(stack, prefix):
    run = envkit("sync", "--stack", stack, "-p", prefix)
    assert run.status == 0, run.err
    verifies_and_compiles(stack, prefix)
    if stack != "cpu":
        torch = read_torch(read_inventory(Target(prefix=prefix)))
        facts = table()["stacks"][stack]
        assert (facts["cuda"], facts["architectures"]) == (torch.cuda, torch.architectures())


@pytest.mark.stacks
def test_built_by_conda_env_create(prefix, conda_tools):
    folder = lock_folder("cuda12")
    succeed(conda_tools / "conda", "env", "create", "-f", "environment.yml", "-p", prefix, cwd=folder, env=BARE_SHELL)
    assert envkit_json("diff", folder / "environment.yml", "-p", prefix).findings == []
    verifies_and_compiles("cuda12", prefix)


@pytest.mark.stacks
def test_built_by_conda_lock_and_pip(prefix, conda_tools):
    folder = lock_folder("cuda12")
    install = [sys.executable, "-m", "conda_lock", "install", "--conda", conda_tools / "conda", "-p", prefix]
    succeed(*install, folder / "conda-lock.yml", env={"CONDA_CHANNEL_ALIAS": channel_alias()})
    succeed(prefix / "bin/python", "-m", "pip", "install", "--require-hashes", "-r", folder / "requirements.txt")
    assert envkit_json("diff", "--stack", "cuda12", "-p", prefix).findings == []


@pytest.mark.stacks
@pytest.mark.parametrize("resolver", ["uv", "pip-tools"])
def test_each_resolver_locks_the_cpu_stack_anew(resolver, prefix, tmp_path):
    run = envkit("lock", "--from", "cpu", "--upgrade", "--resolver", resolver, cwd=tmp_path)
    assert run.status == 0, run.err
    assert envkit("sync", tmp_path, "-p", prefix).status == 0
    run = envkit_json("verify", tmp_path, "-p", prefix)
    assert (run.status, run.findings) == (0, [])


@pytest.mark.stacks
def test_what_init_writes_is_built_by_conda_env_create(prefix, conda_tools, tmp_path):
    text = "dependencies: [python=3.11, pip, {pip: [accelerate]}]\nvariables: {NCCL_DEBUG: WARN}\n"
    (tmp_path / "environment.yml").write_text(text)
    assert envkit("init", "--stack", "cpu", cwd=tmp_path).status == 0
    succeed(conda_tools / "conda", "env", "create", "-f", "environment.yml", "-p", prefix, cwd=tmp_path, env=BARE_SHELL)
    assert envkit_json("diff", tmp_path, "--live", "-p", prefix).findings == []
    assert succeed(conda_tools / "conda", "run", "-p", prefix, "printenv", "NCCL_DEBUG").strip() == "WARN"
