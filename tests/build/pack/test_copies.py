"""`envkit run --pack`, and the copies that it runs from."""

import os
import random
import signal
import subprocess

import pytest

from tests.slurm import wait_until
from tests.support import clean_variables, envkit, envkit_command, small_disk, write


@pytest.fixture
def variables(tmp_path):
    return {"ENVKIT_PACK_DIR": tmp_path / "disk", "ENVKIT_CACHE_DIR": tmp_path / "cache"}


def copies(folder):
    return [path for path in folder.glob("envkit-*/*") if path.is_dir()]


def start(pack, variables, *command, before=()):
    arguments = [*before, *envkit_command("run", "--pack", pack, "--", *command)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(arguments, env=clean_variables(**variables), text=True, **pipes)


@pytest.fixture
def large_pack(original, tmp_path):
    for number in range(3000):
        write(original.prefix / f"share/{number % 30}/{number}", "data")
    write(original.prefix / "share/large", random.Random(1).randbytes(2**20) * 70)
    assert envkit("pack", "-p", original.prefix, "-o", tmp_path / "large").status == 0
    return tmp_path / "large"


@pytest.mark.slow
def test_eight_ranks_that_start_together_unpack_once(large_pack, variables, tmp_path):
    ranks = [start(large_pack, variables, "tool") for _ in range(8)]
    outputs = [rank.communicate(timeout=120) for rank in ranks]
    [copy] = copies(tmp_path / "disk")
    assert [out for out, _ in outputs] == [f"tool {copy}\n"] * 8
    assert sum(err.count("unpacking") for _, err in outputs) == 1


@pytest.mark.slow
def test_an_unpacking_that_is_killed_is_never_used(large_pack, variables, tmp_path):
    with start(large_pack, variables, "tool") as first:
        wait_until(lambda: any(map(os.listdir, copies(tmp_path / "disk"))), pause=0.002)
        first.send_signal(signal.SIGKILL)
    assert [".partial-" in path.name for path in copies(tmp_path / "disk")] == [True]
    run = envkit("run", "--pack", large_pack, "--", "tool", env=variables)
    [copy] = copies(tmp_path / "disk")
    assert run.out == f"tool {copy}\n" and (copy / "share/large").stat().st_size == 70 * 2**20


@pytest.mark.slow
def test_a_disk_that_is_full_or_fills(large_pack, tmp_path):
    with small_disk(tmp_path / "disk") as (inside, disk):
        variables = {"ENVKIT_PACK_DIR": tmp_path / "disk"}
        write(disk / "other", bytes(50 * 2**20))
        for command in (["run", "--pack", large_pack, "--", "tool"], ["sync", large_pack, "-p", tmp_path / "disk/e"]):
            arguments, env = [*inside, *envkit_command(*command)], clean_variables(**variables)
            done = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=60)
            assert done.returncode == 2 and "free, and the pack needs" in done.stderr
        (disk / "other").unlink()
        # A limit on the size of a file stands in for a disk that another job fills after the check for room.
        limited = start(large_pack, variables, "tool", before=[*inside, "prlimit", "--fsize=5000000"])
        assert "cannot be unpacked" in limited.communicate(timeout=60)[1] and limited.returncode == 2
        assert not copies(disk)
        assert start(large_pack, variables, "tool", before=inside).communicate(timeout=60)[0].startswith("tool")


def test_a_copy_is_reused_until_it_has_lost_a_file(pack, variables, tmp_path):
    def is_unpacked():
        run = envkit("run", "--pack", pack, "--", "tool", env=variables)
        assert run.status == 0, run.err
        return "unpacking" in run.err

    assert [is_unpacked(), is_unpacked()] == [True, False]
    [copy] = copies(tmp_path / "disk")
    os.utime(f"{copy}.checked", (0, 0))
    assert not is_unpacked()
    os.utime(f"{copy}.checked", (0, 0))
    (copy / "share/notes.txt").unlink()
    assert is_unpacked() and (copy / "share/notes.txt").exists()


def test_the_place_comes_from_the_site_then_the_scheduler_then_tmpdir(pack, tmp_path):
    site = write(tmp_path / "site.toml", f'scratch = "{tmp_path}/site/$SLURM_JOB_ID"')
    variables = {"ENVKIT_SITE": site, "SLURM_JOB_ID": 7, "SLURM_TMPDIR": tmp_path / "job", "TMPDIR": tmp_path / "tmp"}
    for place, unset in (("site/7", "SLURM_JOB_ID"), ("job", "SLURM_TMPDIR"), ("tmp", "TMPDIR")):
        (tmp_path / place).mkdir(parents=True)
        assert envkit("run", "--pack", pack, "tool", env=variables).out.startswith(f"tool {tmp_path}/{place}/envkit-")
        variables[unset] = None


def test_a_folder_that_others_can_change_is_refused(pack, variables, tmp_path):
    (folder := tmp_path / f"disk/envkit-{os.getuid()}").mkdir(parents=True)
    folder.chmod(0o777)
    run = envkit("run", "--pack", pack, "--", "tool", env=variables)
    assert run.status == 2 and "only you can change" in run.err


def test_pruning_leaves_a_copy_that_is_recent_or_in_use(pack, variables, tmp_path):
    with start(pack, variables, "sh", "-c", "echo started; cat") as job:
        assert job.stdout.readline() == "started\n"
        assert "copies on this node (1)" in envkit("cache", "prune", "--all", env=variables).out
    assert "copies on this node (1)" in envkit("cache", "prune", env=variables).out
    assert "copies" not in envkit("cache", "prune", "--unpacked", env=variables).out
    assert not copies(tmp_path / "disk")
