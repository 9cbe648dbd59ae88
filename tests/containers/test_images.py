import json
import os
import re
import shutil

import pytest

from envkit.locks.stacks import lock_folder
from envkit.packages.conda_settings import channel_alias
from tests.hang.jobs import check_on_cluster
from tests.support import ROOT, envkit, succeed, write

pytestmark = pytest.mark.containers
STACK = os.environ.get("ENVKIT_TEST_STACK", "cpu")
SHOW = "import json, os, sys; print(json.dumps({'prefix': sys.prefix, 'path': sys.path, **os.environ}))"


def shown(result):
    assert result[0] == 0, result[1]
    return json.loads(result[1][result[1].index("{") :])


def assert_verified(result):
    report = shown(result)
    assert (report["ok"], report["findings"]) == (True, [])
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert {"packages", "torch.matmul", "mpi.mpirun", "deepspeed.launcher", "deepspeed.mpi"} <= passed


def assert_compiles(result):
    assert shown(result)["checks"][0]["status"] == "passed"


def lock_hash():
    return succeed("sh", ROOT / "docker/lock-hash.sh", lock_folder(STACK)).strip()


def small_stack(workshop, name):
    """A user's own lock, with their own code."""
    folder = workshop.context / name
    if not folder.exists():
        write(folder / "requirements.txt", "six\n-e .\n")
        write(folder / "pyproject.toml", '[project]\nname = "mine"\nversion = "1"\n')
        write(folder / "mine.py", "print('first')\n")
        run = envkit("init", cwd=folder)
        assert run.status == 0, run.err
    return folder


def test_docker_verifies_as_any_user_on_a_read_only_root(workshop, docker_image):
    assert_verified(workshop.in_docker(docker_image, "envkit", "verify", "--format", "json"))
    labels = succeed("podman", *workshop.store, "image", "inspect", "--format", "{{json .Labels}}", docker_image)
    assert json.loads(labels)["envkit.lock.sha256"] == lock_hash()


def test_docker_is_active_without_its_entry_point(workshop, docker_image):
    seen = shown(workshop.in_docker(docker_image, "-c", SHOW, options=["--entrypoint", "python"]))
    assert seen["prefix"] == seen["CONDA_PREFIX"] == "/opt/envkit/stack"
    assert re.fullmatch(rf"/tmp/envkit-{lock_hash()[:12]}-\w+-4242/torch_extensions", seen["TORCH_EXTENSIONS_DIR"])


def test_fused_adam_compiles_in_docker(workshop, docker_image):
    assert_compiles(workshop.in_docker(docker_image, "envkit", "smoke", "--only", "ops.fused_adam", "--format", "json"))


def test_docker_keeps_the_stack_when_own_code_changes_and_forgets_the_build_host(workshop):
    folder = small_stack(workshop, "own")
    # The same server under another spelling stands in for a mirror.
    mirror = re.sub(r"^(https://[^/:]+)(/|$)", r"\1:443\2", channel_alias())
    option = f"--build-arg CONDA_CHANNEL_ALIAS={mirror}"
    status, output = workshop.build_docker("own", "localhost/own", option)
    assert status == 0, output[-5000:]
    write(folder / "mine.py", "print('second')\n")
    write(workshop.context / "README.md", "changed")
    status, output = workshop.build_docker("own", "localhost/own", option)
    assert status == 0, output[-5000:]
    assert "conda packages" not in output
    assert workshop.in_docker("localhost/own", "python", "-c", "import six, mine") == (0, "second\n")

    address = option.partition("//")[2]
    search = f"grep -rlF {address} /opt/envkit /etc 2>/dev/null; find /opt/envkit /root -name '*.conda' -o -name .cache"
    assert workshop.in_docker("localhost/own", "sh", "-c", search, options=["--user", "0"])[1] == ""
    described = succeed("podman", *workshop.store, "image", "inspect", "localhost/own")
    assert address not in described
    assert "PIP_CERT" not in described


@pytest.mark.parametrize("file", ["conda-lock.yml", "requirements.txt"])
@pytest.mark.parametrize("recipe", ["docker", "apptainer"])
def test_a_wrong_hash_fails_the_build(workshop, recipe, file):
    folder = workshop.context / "tampered"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(small_stack(workshop, "own"), folder)
    write(folder / file, re.sub(r"(sha256: ?)[0-9a-f]{4}", r"\1beef", (folder / file).read_text()))
    if recipe == "docker":
        status, output = workshop.build_docker("tampered", "localhost/tampered")
    else:
        status, output = workshop.build_apptainer("tampered", workshop.home / "tampered.sif")
    assert status != 0
    assert "wrong hash for" in output, output[-3000:]


def test_apptainer_builds_what_init_wrote(workshop):
    small_stack(workshop, "from-init")
    status, output = workshop.build_apptainer("from-init", image := workshop.home / "own.sif")
    assert status == 0, output[-6000:]
    assert workshop.as_user("apptainer", "build", "--sandbox", unpacked := workshop.home / "own", image)[0] == 0
    assert workshop.in_apptainer(unpacked, "python", "-Ic", "import six, mine") == (0, "first\n")


def test_apptainer_verifies_as_an_ordinary_user(workshop, apptainer_image):
    assert_verified(workshop.in_apptainer(apptainer_image, "envkit", "verify", "--format", "json"))
    labels = json.loads((apptainer_image / ".singularity.d/labels.json").read_text())
    assert labels["envkit.lock.sha256"] == lock_hash()


def test_fused_adam_compiles_in_apptainer(workshop, apptainer_image):
    command = ["envkit", "smoke", "--only", "ops.fused_adam", "--format", "json"]
    assert_compiles(
        workshop.in_apptainer(apptainer_image, *command, env=["CC=/no/gcc", "CXX=/no/g++", "CUDA_HOME=/no"])
    )


@pytest.mark.parametrize("verb", ["exec", "run", "shell"])
def test_the_host_does_not_leak_into_apptainer(workshop, apptainer_image, verb):
    for folder in (workshop.home / ".local/lib/python3.11/site-packages", workshop.home / "stray"):
        write(folder / "einops.py", "raise SystemExit('the host leaked in')")
    passing = {"SLURM_PROCID": "3", "PMIX_RANK": "3", "NCCL_DEBUG": "INFO"}
    leaking = {
        "PYTHONPATH": workshop.home / "stray",
        "CC": "icc",
        "CONDA_PREFIX": "/host",
        "TRITON_CACHE_DIR": "/tmp/t",
    }
    script = write(workshop.home / "show.py", f"import einops\n{SHOW}")
    env = [f"{name}={value}" for name, value in (passing | leaking).items()]
    if verb == "shell":
        typed = f"echo python {script} | apptainer shell --home {workshop.home} {apptainer_image}"
        seen = shown(workshop.as_user("sh", "-c", typed, env=env))
    else:
        seen = shown(workshop.in_apptainer(apptainer_image, "python", script, verb=verb, env=env))
    assert seen["prefix"] == seen["CONDA_PREFIX"] == "/opt/envkit/stack"
    assert passing.items() <= seen.items()
    assert not {"PYTHONPATH", "CC", "CXX"} & seen.keys()
    assert seen["TORCH_EXTENSIONS_DIR"].startswith(f"{workshop.home}/.cache/envkit-{lock_hash()[:12]}")
    assert seen["TRITON_CACHE_DIR"].startswith(f"/tmp/t/envkit-{lock_hash()[:12]}")


@pytest.fixture
def apptainer_on_cluster(workshop, slurm):
    # As root, Apptainer would ask for privileges that a test machine may not have.
    write(
        slurm.folder / "bin/apptainer",
        f'#!/bin/sh\nverb=$1; shift\nPATH={workshop.path} exec apptainer "$verb" --no-privs "$@"\n',
        0o755,
    )


@pytest.mark.cluster
def test_a_hang_is_found_through_the_image(apptainer_on_cluster, apptainer_image, slurm, tmp_path):
    check_on_cluster(slurm, tmp_path, "--image", apptainer_image)


@pytest.mark.cluster
def test_the_cluster_check_runs_through_the_image(apptainer_on_cluster, apptainer_image, slurm):
    run = slurm.envkit("--image", apptainer_image, "--skip", "deepspeed,ops")
    assert (run.status, run.problems) == (0, []), run.out + run.err
    assert {run.statuses[name] for name in ("packages", "mpi.world", "collectives.all_reduce", "save.round_trip")} == {
        "passed"
    }
