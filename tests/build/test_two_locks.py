"""`envkit diff NEW --against OLD`, for locks."""

import shutil

from envkit.locks import stacks
from tests.support import envkit, envkit_json, write


def test_two_folders_are_compared_with_no_environment(tmp_path):
    old, new = stacks.lock_folder("cpu"), shutil.copytree(stacks.lock_folder("cpu"), tmp_path / "new")
    same = envkit_json("diff", new, "--against", old)
    assert (same.status, same.findings) == (0, [])
    text = (new / "requirements.txt").read_text()
    write(new / "requirements.txt", text.replace("deepspeed==0.20.3", "DeepSpeed==0.20.2") + "peft==1.0\n")
    run = envkit_json("diff", new, "--against", old)
    assert run.status == 1
    assert [finding["message"] for finding in run.findings] == [
        "pip   deepspeed: 0.20.3 -> 0.20.2",
        "pip   peft: absent -> 1.0",
    ]


def test_another_file_under_the_same_version_differs_and_another_spelling_does_not(tmp_path):
    old = write(tmp_path / "a/requirements.txt", f"six==1.0 --hash=sha256:{'a' * 64}\ntoolz==1.0\n-e .\n")
    new = write(tmp_path / "b/requirements.txt", f"six==1.0 --hash=sha256:{'b' * 64}\ntoolz==1.0.0\n-e .\n")
    messages = [finding["message"] for finding in envkit_json("diff", new, "--against", old).findings]
    assert messages == ["pip   six: 1.0 -> 1.0 with another hash"]


def test_a_variable_differs_without_its_value_being_shown(tmp_path):
    old, new = (write(tmp_path / f"{v}.yml", f"dependencies: [python]\nvariables: {{A: {v}x9}}\n") for v in "pq")
    run = envkit("diff", new, "--against", old)
    assert run.status == 1 and "another value" in run.out and "x9" not in run.out


def test_a_line_that_was_not_compared_is_not_passed_over(tmp_path):
    lock = write(tmp_path / "requirements.txt", "six==1.0\ntoolz==1.0\nnumpy=1\n")
    assert [f["rule"] for f in envkit_json("diff", lock, "--against", lock).findings] == ["lock-line-unreadable"]
