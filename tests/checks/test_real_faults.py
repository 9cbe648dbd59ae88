"""A real conda + pip + Open MPI environment, broken and repaired."""

import json
import os
import shlex
import subprocess

import pytest

from tests.fakes import SITE, create_with, make_venv
from tests.faults import FAULTS, Scene
from tests.support import Run, clean_variables, envkit, envkit_command, envkit_json, succeed, write


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_one_fault_gives_one_finding_and_is_repaired(breakable, tmp_path, fault):
    scene = Scene(breakable, tmp_path)
    variables = scene.variables() | (fault.apply(scene) or {})
    run = envkit_json("diff", "--deep", env=variables)
    assert [rule for rule, _ in run.problems] == [fault.rule], run.findings
    first = run.findings[0]
    assert fault.culprit in f"{first['subject']} {first['message']} {first['fix']}"
    assert run.statuses[fault.check] == ("failed" if first["severity"] == "error" else "passed")
    outside = sorted(tmp_path.rglob("*.py"))

    if fault.mended_by == "sync":
        assert first["fix"].startswith("envkit sync")
        repaired = envkit(*shlex.split(first["fix"])[1:], "--yes", env={**variables, "HOME": os.environ["HOME"]})
        assert repaired.status == 0, repaired.out + repaired.err
        assert repaired.out.count("reinstall") <= 2, repaired.out
    script = f'{first["fix"] if fault.mended_by == "fix" else ":"}\nexec "$@"'
    command = ["/bin/bash", "-ec", script, "-", *envkit_command("diff", "--deep", "--format", "json")]
    after = subprocess.run(command, env=clean_variables(**variables), cwd="/", capture_output=True, text=True)
    assert Run(after.returncode, after.stdout, after.stderr).problems == []
    assert sorted(tmp_path.rglob("*.py")) == outside


def test_a_moved_environment_is_one_finding_and_is_repaired(breakable):
    moved = breakable.rename(breakable.with_name("moved"))
    try:
        assert envkit_json("diff", "-p", moved).problems == [("environment-moved", str(moved))]
        assert envkit("sync", "-p", moved, "--yes").status == 0
        assert envkit_json("verify", "-p", moved, "--deep", "--skip", "torch,deepspeed,ops,compile").problems == []
    finally:
        moved.rename(breakable)


def test_sync_leaves_an_editable_install_alone(breakable, tmp_path):
    write(tmp_path / "pyproject.toml", '[project]\nname = "mine"\nversion = "1"\n')
    write(tmp_path / "mine.py", "")
    Scene(breakable, tmp_path).pip("install", "--no-build-isolation", "-e", tmp_path)
    assert "Nothing to do" in envkit("sync", "-p", breakable).out
    assert envkit_json("diff", "-p", breakable).problems == []
    tmp_path.rename(tmp_path.with_name("gone"))
    assert envkit_json("diff", "-p", breakable).problems == [("editable-source-missing", "mine")]


def test_diff_writes_nothing_and_works_on_a_read_only_target(breakable):
    succeed("find", breakable / "lib/python3.11", "-name", "__pycache__", "-prune", "-exec", "rm", "-r", "{}", "+")

    def listing():
        return succeed("find", breakable, "-printf", "%p %s %C@\n")

    before = listing()
    assert envkit_json("diff", "-p", breakable, "--deep").findings == []
    assert listing() == before
    # Root ignores file modes, so the mount itself is made read-only.
    script = 'mount --bind -o ro "$0" "$0" && ! touch "$0/x" && exec "$@"'
    command = envkit_command("diff", "-p", breakable, "--deep", "--strict")
    assert "OK" in succeed("unshare", "--map-root-user", "--mount", "sh", "-c", script, breakable, *command, cwd="/")


def test_mixed_open_mpi_is_one_finding_with_the_file_and_the_symbol(make_conda_env):
    """A library of Open MPI 4.1.6 over 4.0.5's. Python still exits 0."""
    old = make_conda_env("openmpi-4.0", "openmpi ==4.0.5 h*", "mpi4py", "python")
    new = make_conda_env("openmpi-4.1", "openmpi ==4.1.6 h*", "mpi4py", "python 3.11.*")
    for prefix in (old, new):
        assert envkit_json("doctor", "-p", prefix, "--deep").problems == []
    name = "lib/libmca_common_dstore.so.1"
    write((old / name).resolve(), (new / name).read_bytes(), 0o755)
    (finding,) = envkit_json("doctor", "-p", old).findings
    assert finding["rule"] == "mpi-init-failed"
    assert all(
        word in finding["message"] for word in ("libmca_common_dstore.so.1", "symbol pmix_", "mca_pmix_pmix3x.so")
    )


def healthy_venv(folder, make_conda_env, conda_tools):
    succeed(make_venv(folder, pip=True) / "bin/pip", "install", "numpy", "pyyaml", "protobuf", "mpi4py", "openmpi")
    return folder


def healthy_uv_venv(folder, make_conda_env, conda_tools):
    from uv import find_uv_bin

    succeed(find_uv_bin(), "venv", "--python", make_venv(folder.with_name("base")) / "bin/python", folder)
    options = ["--system-certs", "--cache-dir", folder.with_name("cache"), "--python", folder]
    succeed(find_uv_bin(), "pip", "install", *options, "scipy", "numba", "pydantic", "pillow")
    return folder


def healthy_mpich_by_conda(folder, make_conda_env, conda_tools):
    create_with(conda_tools / "conda", folder, "python=3.12", "mpich", "mpi4py")
    succeed(folder / "bin/python", "-m", "pip", "install", "requests")
    return folder


def healthy_old_python_by_micromamba(folder, make_conda_env, conda_tools):
    create_with(conda_tools / "micromamba", folder, "python=3.7", "numpy", "pip")
    return folder


def healthy_base(folder, make_conda_env, conda_tools):
    return conda_tools.parent


@pytest.mark.parametrize(
    "make", [healthy_venv, healthy_uv_venv, healthy_mpich_by_conda, healthy_old_python_by_micromamba, healthy_base]
)
def test_doctor_raises_nothing_on_a_healthy_environment(tmp_path, make_conda_env, conda_tools, make):
    prefix = make(tmp_path / "env", make_conda_env, conda_tools)
    run = envkit_json("doctor", "-p", prefix, "--deep")
    assert run.problems == [], run.findings
    assert [run.statuses[name] for name in ("packages", "files", "imports", "linking", "host")] == ["passed"] * 5
    if make is healthy_mpich_by_conda:
        for provider, problems in (("tcp", []), ("psm2", [("mpi-init-failed", "FI_PROVIDER")])):
            assert envkit_json("doctor", "-p", prefix, env={"FI_PROVIDER": provider}).problems == problems
    succeed("rm", "-rf", tmp_path)


def test_harmless_neighbours_raise_nothing(cpu_stack, tmp_path):
    scene = Scene(cpu_stack, tmp_path)
    write(tmp_path / f"home/.local/{SITE}/unrelated.py", "")
    write(tmp_path / "code/torch/notes.txt", "a folder with no __init__.py does not win")
    write(tmp_path / "code/tests/__init__.py", "")
    harmless = {
        "PYTHONPATH": f"{tmp_path}/code:{scene.site}",
        "LD_LIBRARY_PATH": f"{cpu_stack}/lib:{scene.copy_out('lib/libgomp.so.1').parent}",
        "NCCL_SOCKET_IFNAME": "^docker",
        "OPAL_PREFIX": str(cpu_stack),
        "NCCL_DEBUG": "info",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader,tcp",
    }
    assert envkit_json("diff", env=scene.variables() | harmless, cwd=tmp_path / "code").findings == []


def test_requirements_are_checked_even_against_a_solved_lock(breakable):
    record = next(breakable.glob("conda-meta/mpi4py-*.json"))
    write(record, json.dumps({**json.loads(record.read_text()), "depends": ["openmpi <2"]}))
    run = envkit_json("diff", "--stack", "cpu", "-p", breakable, "--only", "packages")
    assert run.problems == [("requirement-unmet", "openmpi")]


def test_against_a_pip_listing_pips_copy_on_condas_is_still_the_cause(breakable, tmp_path):
    listing = write(tmp_path / "listing", succeed(breakable / "bin/python", "-m", "pip", "list"))
    Scene(breakable, tmp_path).pip("install", "--no-deps", "numpy==1.26.4")
    run = envkit_json("diff", listing, "-p", breakable)
    assert run.problems[0] == ("pip-overwrote-conda", "numpy") and len(run.problems) <= 2, run.problems
    assert "envkit sync" in run.findings[0]["fix"]


def test_a_projects_own_requirements_do_not_replace_the_stack(breakable, tmp_path):
    write(tmp_path / "requirements.txt", "six==1.17.0\n")
    assert envkit_json("diff", "-p", breakable, cwd=tmp_path).findings[-1]["rule"] == "lock-not-the-recorded"
    run = envkit("sync", "-p", breakable, "--yes", cwd=tmp_path)
    assert run.status == 2 and "a lock of its own" in run.err
    named = envkit_json("diff", "requirements.txt", "-p", breakable, cwd=tmp_path)
    assert "lock-not-the-recorded" not in [finding["rule"] for finding in named.findings]
