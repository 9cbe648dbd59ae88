"""How `envkit init` reads a project, and what it refuses before any solver runs."""

import os

import pytest

from envkit.build.project import adapting, files
from envkit.build.project.hardware import Hardware
from envkit.build.torch_cuda import cuda_of_torch
from envkit.locks.model import Choice, Pin
from envkit.locks.pip_spec import requirement_text
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion
from tests.support import envkit, write

PACKAGE = '[build-system]\nrequires = ["setuptools"]\n'
DECLARED = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["six"]\n'


def read(folder, texts):
    for name, text in texts.items():
        write(folder / name, text)
    return files.read_project(folder, files.find_files(folder)[0], Choice())


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"requirements.txt": "six\n", "requirements-dev.txt": "pytest\n"}, ["six"]),
        ({"requirements_train.txt": "six\n", "requirements-test.txt": "pytest\n"}, ["six"]),
        ({"requirements/base.txt": "six\n", "requirements/serve.txt": "flask\n"}, ["six"]),
        ({"requirements.in": "six\n", "requirements.txt": "six==1.15.0\n"}, ["six"]),
        ({"requirements.txt": "Package Version\n------- -------\nsix     1.15.0\n"}, ["six==1.15.0"]),
        ({"requirements.txt": "six\n", "pyproject.toml": "[tool.black]\n", "setup.cfg": "[flake8]\n"}, ["six"]),
        ({"pyproject.toml": DECLARED}, ["six"]),
        ({"pyproject.toml": PACKAGE + DECLARED}, ["-e ."]),
        ({"setup.cfg": "[options]\ninstall_requires =\n  six\n"}, ["six"]),
        ({"requirements.txt": "six==1.16.0\npkg_resources==0.0.0\npywin32==306\n"}, ["six==1.16.0"]),
        (
            {"pyproject.toml": '[tool.poetry.dependencies]\ntomli = {version = "*", python = "<3.8"}\n'},
            ["tomli ; (python_full_version < '3.8')"],
        ),
        ({"setup.py": ""}, ["-e ."]),
        ({"setup.py": "open('requirements.txt')", "requirements.txt": "six\n-e .\n"}, ["six"]),
        ({"environment.yaml": "dependencies:\n- pip:\n  - -r requirements.txt\n", "requirements.txt": "six"}, ["six"]),
    ],
)
def test_which_packages_a_project_asks_for(tmp_path, texts, expected):
    assert [requirement_text(pin, tmp_path) for pin in read(tmp_path, texts).wishes.pins] == expected


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ({"requirements-a.txt": "six", "requirements-b.txt": "six"}, [], "envkit init requirements-a.txt"),
        ({"requirements.txt": "numpy scipy\nsix\ntoolz\n"}, [], "requirements.txt:1"),
        ({"environment.in.yml": "dependencies: [python]"}, [], "envkit add"),
        ({"requirements.txt": "six"}, ["--extra", "train"], "--extra selects"),
        ({}, ["--gpu", "voodoo"], "--gpu sm_90"),
        ({}, ["--exclude-newer", "2024-13-01"], "2024-06-30"),
        ({}, ["--platform", "arm"], "linux-aarch64"),
    ],
)
def test_a_refusal_says_what_to_do_and_changes_nothing(tmp_path, texts, options, message):
    for name, text in texts.items():
        write(tmp_path / name, text)
    run = envkit("init", *options, cwd=tmp_path)
    assert run.status == 2 and message in run.err, run.err
    assert {name: (tmp_path / name).read_text() for name in os.listdir(tmp_path)} == texts


def test_only_pytorchs_own_index_is_ever_replaced_by_pypi(tmp_path):
    project = read(tmp_path, {"requirements.txt": "--extra-index-url https://pypi.example/simple\nsecret==1+ours\n"})
    assert adapting.without_torchs_index(project) is None
    assert adapting.without_absent_indexes(project) == project
    project = read(tmp_path, {"requirements.txt": "-f https://index.example/pytorch.org/whl/a\ntorch==2.1.0+cu118\n"})
    assert [pin.spec for pin in adapting.without_torchs_index(project).wishes.pins] == ["==2.1.0"]


@pytest.mark.parametrize(
    ("conda", "pypi"),
    [("", ""), ("1.12.1.*", "==1.12.1"), ("2.1.*", "==2.1.*"), (">=1.20,<2", ">=1.20,<2"), ("==1.0", "==1.0")],
)
def test_a_conda_range_in_pypis_syntax(conda, pypi):
    assert adapting.pypi_specifier(conda) == pypi


@pytest.mark.parametrize(
    ("gpu", "stack", "runs_torch_2_0"),
    [("a100", "cuda12", True), ("RTX4090", "cuda12", True), ("sm_120", "cuda12", False), ("b300", "cuda13", False)],
)
def test_the_stack_and_the_torch_for_a_gpu(gpu, stack, runs_torch_2_0):
    hardware = Hardware.of(gpu)
    assert hardware.stack(Platform.parse("linux-64"))[0] == stack
    assert (hardware.conflict("2.0.1", NumericVersion.parse("11.7")) is None) == runs_torch_2_0


@pytest.mark.parametrize(
    ("version", "runtime_via", "cuda"),
    [("2.4.1", "torch", "12.1"), ("2.4.1", "tensorflow", ""), ("2.1.0+cu118", "", "11.8"), ("1.12.1", "", "10.2")],
)
def test_the_cuda_of_a_solved_torch(version, runtime_via, cuda):
    runtime = Pin(manager="pip", name="nvidia-cuda-runtime-cu12", spec="==12.1.105", via=(runtime_via,))
    pins = [Pin(manager="pip", name="torch", spec=f"=={version}"), runtime]
    assert str(cuda_of_torch(pins, Platform.parse("linux-64"))) == cuda
