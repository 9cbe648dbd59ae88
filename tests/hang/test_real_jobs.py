"""`envkit hang --pid` and `envkit run --watch`, on real torch jobs."""

import shutil

import pytest

from tests.hang.jobs import PROGRAM, finishes, line_of, running, torchrun
from tests.slurm import wait_until
from tests.support import envkit_command, envkit_json, write

pytestmark = pytest.mark.jobs


@pytest.fixture
def forbidding(tmp_path):
    """A stand-in for py-spy on a system that lets it trace nothing."""
    return {"ENVKIT_PY_SPY": write(tmp_path / "py-spy", "#!/bin/sh\necho Permission Denied; exit 1\n", 0o755)}


def hang(child, seconds=3, **options):
    run = envkit_json("hang", "--pid", child.pid, "--seconds", seconds, **options)
    assert "hunter2" not in run.out
    return run, [(f["rule"], f["subject"].partition(" on ")[0], f["line"]) for f in run.findings]


@pytest.mark.parametrize(
    ("kind", "rule", "said"),
    [
        ("reading", "rank-absent", "in load_shard, at program.py:{line}, on the file {folder}/shard.fifo"),
        ("loader", "loader-stuck", "__getitem__, at program.py:{line}"),
        ("stopped", "rank-stopped", "kill -CONT"),
        ("lock", "jit-stale-lock", "rm {folder}/ops/op/lock"),
    ],
)
def test_the_rank_and_its_line_are_named_and_the_job_goes_on(cpu_stack, tmp_path, kind, rule, said):
    with running(torchrun(cpu_stack, kind), tmp_path) as child:
        run, found = hang(child, 4)
        assert (run.status, found) == (1, [(rule, "rank 1", line_of(kind))]), run.out
        assert run.findings[0]["file"] == str(PROGRAM)
        assert said.format(line=line_of(kind), folder=tmp_path) in run.out
        assert run.findings[0]["symptoms"][0].startswith("2 ranks (0,2) wait in all_reduce")
        assert finishes(child, tmp_path)


@pytest.mark.parametrize(
    ("kind", "rule", "who"), [("save", "save-on-some-ranks", "rank 0"), ("mismatch", "collective-mismatch", "rank 1")]
)
def test_ranks_that_wait_for_each_other(cpu_stack, tmp_path, kind, rule, who):
    with running(torchrun(cpu_stack, kind), tmp_path) as child:
        run, found = hang(child)
        assert (run.status, found) == (1, [(rule, who, line_of(kind))]), run.out
        assert child.poll() is None


@pytest.mark.parametrize(
    ("kind", "status"), [("healthy", "passed"), ("sleepy", "passed"), ("slow", "passed"), ("computing", "skipped")]
)
def test_a_job_that_works_is_not_called_hung(cpu_stack, tmp_path, kind, status):
    with running(torchrun(cpu_stack, kind), tmp_path) as child:
        run, found = hang(child, 5 if kind == "computing" else 30)
        assert (run.status, run.statuses["progress"]) == (0, status), run.out
        assert [finding[:2] for finding in found] == (
            [] if kind in ("healthy", "sleepy") else [("rank-slow", "rank 1")]
        )
        assert finishes(child, tmp_path)


def test_where_tracing_is_forbidden_proc_names_the_rank_and_the_watcher_its_line(cpu_stack, tmp_path, forbidding):
    with running(torchrun(cpu_stack, "asleep"), tmp_path) as child:
        assert hang(child)[1] == [("rank-absent", "rank 1", line_of("asleep"))]
        run, found = hang(child, env=forbidding)
        assert found == [("job-stalled", "rank 1", None)]
        assert "the system forbids it" in run.checks["stacks"]["reason"] and "envkit run --watch" in run.out
        assert finishes(child, tmp_path)

    (work := tmp_path / "watched").mkdir()
    command = envkit_command("run", "-p", cpu_stack, "--watch", "0.1", "--", *torchrun(cpu_stack, "asleep"))
    with running(command, work, env=forbidding) as child:
        wait_until(lambda: "to read the flight recorder" in (work / "log").read_text(), 90)
        assert f"in until_go, at program.py:{line_of('asleep')}" in (work / "log").read_text()
        assert finishes(child, work)
    (dumps,) = work.glob("envkit-watch-*")
    run = envkit_json("explain", dumps)
    assert run.problems == [("rank-absent", "rank 1")]
    assert run.findings[0]["symptoms"][0].startswith("ranks 0,2 wait in all_reduce")


def test_the_watcher_ends_a_stuck_job_on_request_and_leaves_a_working_one(cpu_stack, tmp_path):
    watch = envkit_command("run", "-p", cpu_stack, "--watch", "0.1", "--end-on-hang", "--")
    with running([*watch, *torchrun(cpu_stack, "mismatch")], tmp_path) as child:
        assert child.wait(120) == 124
    assert "collective-mismatch  rank 1" in (tmp_path / "log").read_text()
    assert envkit_json("explain", *tmp_path.glob("envkit-watch-*")).problems == [("collective-mismatch", "rank 1")]

    shutil.rmtree(tmp_path)
    with running([*watch, *torchrun(cpu_stack, "computing")], tmp_path) as child:
        wait_until(lambda: "rank-slow  rank 1" in (tmp_path / "log").read_text(), 90)
        assert finishes(child, tmp_path)
