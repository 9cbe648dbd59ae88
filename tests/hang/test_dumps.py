"""`envkit explain` on simulated dumps of the flight recorder."""

import json
import os
import pickle

import pytest

from tests.hang.simulated import entry, large_job, write_dumps
from tests.support import envkit, envkit_json, write

GROUPS = {"0": range(4), "1": [0, 1], "2": [2, 3]}
DONE, WAITS = [entry("0", 1)], [entry("0", 1), entry("0", 2, "started")]
TIMEOUT = (
    "[rank0]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for 600001 milliseconds\n"
)


@pytest.mark.parametrize(
    ("entries", "problems"),
    [
        ([DONE] * 4, []),
        ([WAITS, WAITS, [*DONE, entry("2", 1, "started")], DONE], [("rank-absent", "rank 3")]),
        ([WAITS, None, WAITS, WAITS], [("rank-absent", "rank 1")]),
        (
            [[*DONE, entry("1", 1, "started")], [*DONE, entry("1", 1), entry("0", 2, "started")], WAITS, WAITS],
            [("rank-absent", "rank 0")],
        ),
        ([WAITS] * 4, [("collective-stuck", "ranks 0-3")]),
        ([WAITS] * 3 + [[*DONE, entry("0", 2, "started", "broadcast")]], [("collective-mismatch", "rank 3")]),
        ([WAITS] * 3 + [[*DONE, entry("0", 2, "started", size=5)]], [("collective-mismatch", "rank 3")]),
        ([WAITS] * 3 + [[*DONE, entry("2", 1, "started")]], [("collective-mismatch", "rank 3")]),
    ],
)
def test_waits_are_followed_to_their_cause(tmp_path, entries, problems):
    run = envkit_json("explain", write_dumps(tmp_path, entries, GROUPS))
    assert (run.status, run.problems) == (1 if problems else 0, problems)


def test_a_timeout_in_the_log_is_a_symptom_and_another_failure_comes_first(tmp_path):
    write_dumps(tmp_path / "dumps", [WAITS, WAITS, WAITS, DONE], GROUPS)
    log = write(tmp_path / "slurm-1.out", TIMEOUT)
    run = envkit_json("explain", tmp_path)
    assert run.problems == [("rank-absent", "rank 3")]
    assert run.findings[0]["symptoms"][-1].startswith("in the log, ")
    write(log, "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n" + TIMEOUT)
    assert [rule for rule, _ in envkit_json("explain", log, tmp_path / "dumps").problems][1:] == ["rank-absent"]


def test_json_dumps_and_one_that_was_cut_short(tmp_path):
    write_dumps(tmp_path, [WAITS] * 4, GROUPS)
    for path in tmp_path.iterdir():
        text = json.dumps(pickle.loads(path.read_bytes()))
        path.write_text(text[:90] if path.name.endswith("2") else text)
    assert envkit_json("explain", tmp_path).problems == [("rank-absent", "rank 2")]


def test_dumps_with_nothing_in_them_prove_nothing(tmp_path):
    assert envkit_json("explain", write_dumps(tmp_path, [[]] * 4, GROUPS)).statuses == {"dumps": "skipped"}


class Code:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_with_code_is_refused_and_not_run(tmp_path, protocol):
    dumps = write_dumps(tmp_path / "dumps", [WAITS] * 4, GROUPS)
    (dumps / "nccl_trace_rank_2").write_bytes(pickle.dumps({"entries": Code(tmp_path / "ran")}, protocol))
    run = envkit("explain", dumps)
    assert run.status == 2 and "nccl_trace_rank_2" in run.err and "mkdir" in run.err
    assert not (tmp_path / "ran").exists()


def test_another_pickle_beside_a_log_is_left_alone(tmp_path):
    (tmp_path / "features_0.pkl").write_bytes(pickle.dumps(Code(tmp_path / "ran")))
    write(tmp_path / "slurm-1.out", TIMEOUT)
    assert list(envkit_json("explain", tmp_path).checks) == ["logs"]


def test_the_report_on_many_ranks_fits_on_a_screen(tmp_path):
    run = envkit("explain", large_job(tmp_path, 256))
    assert "rank-absent  rank 17\n" in run.out and len(run.out.splitlines()) <= 24
