"""Reading a spec strictly, and editing it. No solver runs here."""

import os
from pathlib import Path

import pytest

from envkit.build.spec import Spec
from envkit.build.spec_editing import parse_request, with_conda_package, with_pip_package, without_package
from envkit.errors import EnvkitError
from envkit.locks.model import Pin
from envkit.packages.platforms import Platform
from tests.support import envkit, write

CONDA = "# Mine\nchannels: [conda-forge]\ndependencies:\n    - python=3.11  # as the cluster's\n    - zlib\n"
PIP = "# Models\nTransformers[torch]==4.40  # the paper's\n\ntqdm\n"
SPEC = Spec(conda_file=Path("environment.in.yml"), conda_text=CONDA, pip_text=PIP)


@pytest.mark.parametrize(
    ("conda", "pip", "place", "cause"),
    [
        (CONDA, "numpy scipy\ntqdm\n", "requirements.in:1", "not a requirement"),
        (CONDA, "pip install torch\ntqdm\n", "requirements.in:1", "not a requirement"),
        (CONDA, "numpy=1.26\n", "requirements.in:1", "pip writes =="),
        (CONDA, "tqdm\nflash-attn --no-build-isolation\n", "requirements.in:2", "--no-build-isolation has no effect"),
        (CONDA.replace("dependencies", "dependancies"), "", "environment.in.yml", "dependencies"),
        (CONDA.replace("channels", "channel"), "", "environment.in.yml:2", "Write 'channels'"),
        (CONDA.replace("[conda-forge]", "conda-forge"), "", "environment.in.yml:2", "must be a list"),
        (CONDA + "pip:\n- tqdm\n", "", "environment.in.yml:6", "requirements.in"),
        (CONDA + "    - numpy: 1.26\n", "", "environment.in.yml:6", "colon"),
        (CONDA + "platforms:\n- linux-arm\n", "", "environment.in.yml:7", "linux-aarch64"),
        (CONDA + "variables:\n- A=1\n", "", "environment.in.yml:6", "mapping"),
        (CONDA + "variables:\n  A: 1\n  B C: 2\n", "", "environment.in.yml:8", "'B C' cannot be set"),
    ],
)
def test_a_mistake_is_an_error_with_its_line(tmp_path, conda, pip, place, cause):
    write(tmp_path / "environment.in.yml", conda)
    write(tmp_path / "requirements.in", pip)
    run = envkit("lock", cwd=tmp_path)
    assert run.status == 2
    assert f"envkit: {place}" in run.err and cause in run.err, run.err
    assert sorted(os.listdir(tmp_path)) == ["environment.in.yml", "requirements.in"]


def test_a_key_of_another_tool_is_named_and_ignored():
    spec = Spec(conda_file=Path("e.yml"), conda_text=CONDA + "category: dev\nprefix: /envs/mine\n")
    assert spec.warnings == ["e.yml:6: 'category' is ignored, and will not be in the lock"]
    assert len(spec.requested().pins) == 2


def test_each_platform_gets_its_own_lines_and_its_own_sysroot():
    spec = Spec(conda_file=Path("e.yml"), conda_text=CONDA + "    - mkl  # [x86_64]\n    - sysroot_linux-64=2.28\n")
    names = [[pin.name for pin in spec.requested(Platform.parse(p)).pins[2:]] for p in ("linux-64", "linux-aarch64")]
    assert names == [["mkl", "sysroot_linux-64"], ["sysroot_linux-aarch64"]]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("peft>=0.12", PIP + "peft>=0.12\n"),
        ("transformers", PIP),
        ("transformers>=4.44", PIP.replace("Transformers[torch]==4.40", "transformers[torch]>=4.44")),
        ("transformers[audio]", PIP.replace("[torch]", "[audio,torch]")),
        ('tqdm<4; python_version < "3"', PIP + 'tqdm<4 ; python_version < "3"\n'),
        ("https://git.example/a/b.git@v1", PIP + "git+https://git.example/a/b.git@v1\n"),
        ("git@git.example:a/b.git", PIP + "git+ssh://git@git.example/a/b.git\n"),
        ("https://github.com/a/b", PIP + "git+https://github.com/a/b\n"),
        ("https://github.com/a/b/archive/main.zip", PIP + "https://github.com/a/b/archive/main.zip\n"),
    ],
)
def test_adding_on_pypis_side(typed, expected):
    edited = with_pip_package(SPEC, parse_request(typed, "pip"))
    assert (edited.conda_text, edited.pip_text) == (CONDA, expected)


def test_adding_on_condas_side_keeps_indentation_and_comments():
    edited = with_conda_package(with_conda_package(SPEC, "python=3.12"), "ffmpeg>=6")
    assert edited.conda_text == CONDA.replace("3.11", "3.12") + "    - ffmpeg>=6\n"
    assert with_conda_package(SPEC, "python") == SPEC


def test_removing_looks_on_pypis_side_first():
    both = with_conda_package(SPEC, "tqdm")
    assert without_package(both, "tqdm", (), only_conda=True) == SPEC
    edited = without_package(both, "TQDM", (), only_conda=False)
    assert (edited.conda_text, edited.pip_text) == (both.conda_text, PIP.removesuffix("tqdm\n"))
    assert without_package(SPEC, "zlib", (), only_conda=False).conda_text == CONDA.removesuffix("    - zlib\n")


def test_a_repository_is_removed_by_the_name_that_the_lock_gives_it():
    added = with_pip_package(SPEC, parse_request("git+https://git.example/a/b.git", "pip"))
    locked = [Pin(manager="pip", name="kernels", url="git+https://git.example/a/b.git@0123abc")]
    assert without_package(added, "kernels", locked, only_conda=False) == SPEC


def test_a_pip_block_in_the_conda_file_is_edited_in_place():
    spec = Spec(conda_file=Path("e.yml"), conda_text=CONDA + "    - pip:\n        - six\n        - toolz\n")
    spec = with_pip_package(without_package(spec, "six", (), only_conda=False), parse_request("toolz<1", "pip"))
    assert (spec.conda_text, spec.pip_text) == (CONDA + "    - pip:\n        - toolz<1\n", "")
    assert without_package(spec, "toolz", (), only_conda=False).conda_text == CONDA


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda: parse_request("a\nb", "pip"), "line break"),
        (lambda: with_pip_package(SPEC, parse_request("git+https://me:hunter2@git.example/a.git", "pip")), "password"),
        (lambda: without_package(SPEC, "six", (), only_conda=False), "neither the spec nor the lock"),
        (lambda: without_package(SPEC, "six", [Pin(manager="pip", name="six")], only_conda=False), "another package"),
        (lambda: with_conda_package(Spec(conda_file=Path("e"), conda_text="dependencies: [python]"), "a"), "its own"),
    ],
)
def test_what_cannot_be_edited_is_refused(edit, cause):
    with pytest.raises(EnvkitError, match=cause):
        edit()
