"""Verdicts on simulated stacks."""

import pytest

from envkit.hang.judging import judge
from envkit.hang.model import Frame
from envkit.report import render
from tests.hang.simulated import LOADING, MAIN, SITE, collective, views

REDUCE = collective("all_reduce")
# With NCCL, a rank waits, at full CPU, in the first call that needs a result.
ITEM = (Frame("step", "/work/train.py", 60), MAIN)


def verdict(seen, **options):
    report = judge(seen, source="job 1", **options)
    return report.checks[-1].status, [(finding.rule, finding.subject) for finding in report.findings]


@pytest.mark.parametrize(
    ("seen", "status", "found"),
    [
        (views([REDUCE] * 4), "failed", [("collective-stuck", "ranks 0-3 on n1")]),
        (views([REDUCE] * 3, world=4), "failed", [("rank-dead", "rank 3")]),
        (views([LOADING] * 2), "failed", [("job-stalled", "ranks 0-1 on n1")]),
        (views([REDUCE, collective("barrier", 70)]), "failed", [("collective-mismatch", "ranks 0-1 on n1")]),
        (views([ITEM, ITEM, LOADING], gpu=True, waiting_call="item"), "failed", [("rank-absent", "rank 2 on n1")]),
        (views([ITEM] * 2, gpu=True, waiting_call="item"), "failed", [("collective-stuck", "ranks 0-1 on n1")]),
        (views([ITEM, ITEM, LOADING]), "failed", [("rank-absent", "rank 2 on n1")]),
        (views([REDUCE] * 2, rank0={"waits_ended": True}, rank1={"waits_ended": True}), "passed", []),
        (views([REDUCE, LOADING], rank1={"bytes_moved": 10**9}), "skipped", [("rank-slow", "rank 1 on n1")]),
        (views([LOADING], rank0={"cpu": 1}), "skipped", []),
        ([], "skipped", []),
    ],
)
def test_verdicts(seen, status, found):
    assert verdict(seen) == (status, found)


def test_a_rank_that_was_not_seen_is_not_called_dead():
    assert verdict(views([REDUCE] * 8, world=16), is_whole=False) == ("skipped", [("rank-absent", "ranks 8-15")])
    assert verdict(views([REDUCE] * 8, world=16), silent=["n2"]) == ("failed", [("rank-absent", "ranks 8-15")])


def test_a_gpu_rank_that_spins_in_an_unknown_call_proves_no_progress():
    assert verdict(views([ITEM, ITEM, LOADING], gpu=True)) == ("failed", [("rank-absent", "rank 2 on n1")])


@pytest.mark.parametrize("scattered", [False, True])
def test_the_report_on_thousands_of_ranks_fits_on_a_screen(scattered):
    stacks = [collective("all_reduce", rank if scattered else 50) for rank in range(4096)]
    stacks[17] = LOADING
    text = render(judge(views(stacks), source="job 1"), "text")
    assert "Rank 17 on n3 is in load_shard, at data.py:88" in text
    assert len(text.splitlines()) <= 24


def test_a_stopped_rank_a_stuck_loader_and_a_save_on_one_rank():
    assert verdict(views([REDUCE] * 2, rank1={"is_stopped": True}))[1] == [("rank-stopped", "rank 1 on n1")]
    batch = (Frame("_MultiProcessingDataLoaderIter._get_data", f"{SITE}/torch/utils/data/dataloader.py", 1), MAIN)
    assert verdict(views([REDUCE, batch]))[1] == [("loader-stuck", "rank 1 on n1")]
    gather = (*collective("all_gather")[:1], Frame("save_model", f"{SITE}/transformers/trainer.py", 1), MAIN)
    assert verdict(views([gather, REDUCE]))[1] == [("save-on-some-ranks", "rank 0 on n1")]
    assert verdict(views([gather, gather]))[1] == [("collective-stuck", "ranks 0-1 on n1")]
