"""What can be checked without building."""

import pytest

from tests.support import ROOT, succeed, write


def test_the_default_label_is_the_hash_of_the_default_stack():
    assert succeed("sh", ROOT / "docker/lock-hash.sh", ROOT).strip() in (ROOT / "docker/Dockerfile").read_text()


def test_the_shell_scripts_pass_shellcheck(program):
    assert succeed(program("shellcheck"), *ROOT.glob("docker/*.sh"), *ROOT.glob(".ci/*"), ROOT / "bin/envkit") == ""


@pytest.mark.parametrize("own_code", [False, True])
def test_own_code_is_kept_out_of_the_stacks_layer(tmp_path, own_code):
    write(tmp_path / "mine/conda-lock.yml", "")
    write(tmp_path / "mine/train.py", "")
    write(tmp_path / "mine/requirements-source.txt", "flash-attn==2\n" + "-e .\n" * own_code)
    succeed("sh", ROOT / "docker/select-lock.sh", "mine", tmp_path / "out", cwd=tmp_path)
    assert (tmp_path / "out/lock/requirements-source.txt").read_text() == "flash-attn==2\n"
    assert (tmp_path / "out/project/train.py").exists() == own_code


def test_enroot_finds_the_variable_that_asks_for_the_driver():
    assert "NVIDIA_VISIBLE_DEVICES=all" in (ROOT / "docker/Dockerfile").read_text().rpartition("\nFROM ")[2]
