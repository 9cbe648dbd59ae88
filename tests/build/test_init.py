"""`envkit init`, with the real solvers."""

import os
import shutil

import pytest

from envkit.locks import stacks
from envkit.locks.reading import read_lock
from tests.fakes import make_venv
from tests.support import envkit, envkit_json, succeed, write

pytestmark = pytest.mark.usefixtures("big")


def init(folder, *options, **more):
    """Return what init said, and the locked versions."""
    run = envkit("init", *options, cwd=folder, **more)
    assert run.status == 0, run.err
    assert envkit("lock", "--check", cwd=folder).status == 0
    files = [folder / name for name in stacks.GENERATED if name != stacks.ENVIRONMENT and (folder / name).exists()]
    return run.out, {pin.key.name: pin.version for file in files for pin in read_lock(file).pins}


def test_a_loose_requirements_file_becomes_a_working_environment(tmp_path, big):
    text = "# What the paper used\r\nsix\r\npackaging==23.2  # conda's wheel brings a newer one\r\n"
    (tmp_path / "requirements.txt").write_bytes(text.encode())
    write(tmp_path / "requirements.original.txt", "taken")
    prefix = big / "from-init"
    for command in (["sync", "-p", prefix], ["lock"]):
        assert "envkit init" in envkit(*command, cwd=tmp_path).err
    said, locked = init(tmp_path)
    assert "No CUDA" in said and "Your requirements.txt is now requirements.original2.txt." in said
    assert locked["packaging"] == "23.2" and not {"gxx", "cuda-version", "torch"} & locked.keys()
    assert (tmp_path / "requirements.original2.txt").read_bytes() == text.encode()
    assert (tmp_path / "requirements.original.txt").read_text() == "taken"
    assert (tmp_path / "requirements.in").read_text() == text.replace("\r", "")
    assert envkit("sync", "-p", prefix, cwd=tmp_path).status == 0
    assert envkit_json("doctor", "--live", "-p", prefix).problems == []

    (copy := tmp_path / "copy").mkdir()
    assert init(copy, "--prefix", prefix)[1] == locked
    shutil.rmtree(prefix)


def test_an_empty_folder_gets_the_default_stack_as_it_is_tested(tmp_path):
    assert "The cuda12 stack, the default" in init(tmp_path)[0]
    assert envkit("diff", tmp_path, "--against", stacks.lock_folder("cuda12")).status == 0


@pytest.mark.parametrize(
    ("requirements", "options", "expected"),
    [
        ("torchaudio\n", ["--gpu", "a100"], {"torch": "2.10.0", "torchaudio": "2.10", "cuda-nvcc-impl": "12.8"}),
        ("torch>=2\n", ["--gpu", "b300"], {"torch": "2.14.1", "deepspeed": "0.20.3", "cuda-nvcc-impl": "13.0"}),
        ("torch==2.2.2\nnumpy\n", [], {"cuda-nvcc-impl": "12.1", "gxx": "12", "numpy": "1.26"}),
        ("torch==2.0.1+cu118\nnumpy==1.21.6\n", [], {"torch": "2.0.1", "python": "3.10", "gxx": "11"}),
        ("accelerate\n", ["--stack", "cpu"], {"pytorch": "2.13.0", "deepspeed": "0.20.3"}),
    ],
)
def test_the_stack_is_matched_to_the_projects_torch(tmp_path, requirements, options, expected):
    write(tmp_path / "requirements.txt", requirements)
    said, locked = init(tmp_path, *options)
    assert {name: locked[name][: len(start)] for name, start in expected.items()} == expected, said
    assert "warning" not in said


def test_a_torch_that_cannot_run_on_the_named_gpu_is_a_conflict(tmp_path):
    write(tmp_path / "requirements.txt", "torch==2.1.2\n")
    run = envkit("init", "--gpu", "b200", cwd=tmp_path)
    assert run.status == 2 and "torch 2.1.2 is built for CUDA 12.1, and has no kernels for the B200" in run.err
    assert os.listdir(tmp_path) == ["requirements.txt"]


def test_an_environment_file_whose_channel_is_gone(tmp_path):
    text = "channels: [pytorch, conda-forge]\ndependencies: [python=3.10, pytorch=2.1.2, pytorch-cuda=12.1, tqdm]\n"
    write(tmp_path / "environment.yml", text + "variables:\n  NCCL_DEBUG: WARN\n")
    settings = write(tmp_path / "condarc", f"custom_channels:\n  pytorch: {tmp_path.as_uri()}/gone\n")
    said, locked = init(tmp_path, env={"CONDARC": settings})
    assert "These come from PyPI, in the same versions: torch." in said
    assert (locked["torch"], locked["cuda-version"], locked["python"][:4]) == ("2.1.2", "12.1", "3.10")
    assert read_lock(tmp_path / "environment.yml").variables == (("NCCL_DEBUG", "WARN"),)
    assert (tmp_path / "environment.original.yml").read_text().startswith(text)


def test_a_dormant_project_is_locked_as_of_its_last_change(tmp_path):
    write(tmp_path / "requirements.txt", "tqdm\n")
    commit = ["-c", "user.name=test", "-c", "user.email=test@host.example", "commit", "-m", "start"]
    for command in (["init"], ["add", "."], commit):
        succeed("git", *command, cwd=tmp_path, env={"GIT_COMMITTER_DATE": "2024-06-01T12:00:00Z"})
    said, locked = init(tmp_path)
    assert "Packages are those of 2024-06-01" in said
    assert (locked["tqdm"], locked["pip"]) == ("4.66.4", "24.0")
    assert envkit("add", "idna", cwd=tmp_path).out.startswith("pip   idna: absent -> 3.7\n")
    assert "tqdm: 4.66.4 -> " in envkit("lock", "--upgrade", "--exclude-newer", "none", cwd=tmp_path).out


def test_a_venv_gives_its_own_packages_and_keeps_the_versions_of_the_rest(tmp_path):
    make_venv(venv := tmp_path / "venv", pip=True)
    succeed(venv / "bin/python", "-m", "pip", "install", "python-dateutil==2.8.2", "six==1.15.0")
    (project := tmp_path / "project").mkdir()
    assert init(project, "--prefix", venv)[1]["six"] == "1.15.0"
    assert (project / "requirements.in").read_text() == "python-dateutil==2.8.2\n"


def test_an_export_from_another_channel_keeps_its_python_packages_and_lets_go_of_its_libraries(tmp_path):
    pins = "libgcc-ng=11.2.0=h1234567_1, python=3.10.14=h955ad1f_1, zlib=1.2.13=h5eee18b_1, six=1.16.0=pyhd3eb1b0_1"
    write(tmp_path / "environment.yml", f"channels: [defaults]\ndependencies: [{pins}]\n")
    settings = write(tmp_path / "condarc", f"default_channels: [{tmp_path.as_uri()}/gone]\n")
    locked = init(tmp_path, env={"CONDARC": settings})[1]
    assert (locked["six"], locked["python"][:4]) == ("1.16.0", "3.10")
