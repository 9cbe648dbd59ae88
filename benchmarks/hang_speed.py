"""Judging 4,096 simulated ranks, and what `run --watch` costs a real job."""

import statistics
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks._common import alternate, installed_envkit, stack, table
from envkit.hang.judging import judge
from envkit.hang.model import NodeView
from envkit.report import render
from tests.hang.simulated import LOADING, collective, large_job, views
from tests.support import succeed

RANKS, ROUNDS = 4096, 3
TRAIN = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
steps, until = 0, time.monotonic() + 30
stop = torch.zeros(1)
while not stop:
    model(torch.ones(512, 512)).sum().backward()
    steps += 1
    stop.fill_(time.monotonic() > until)
    dist.all_reduce(stop)
if dist.get_rank() == 0:
    print("steps", steps)
"""


def main():
    deep = tuple(collective("all_reduce")[-1:]) * 40
    encoded = msgspec.json.encode(
        views([LOADING if rank == 17 else collective("all_reduce") + deep for rank in range(RANKS)])
    )
    started = time.perf_counter()
    lines = render(judge(msgspec.json.decode(encoded, type=list[NodeView]), source="job 1"), "text").count("\n")
    rows = [("Stacks of 43 frames", f"{time.perf_counter() - started:.1f} s", lines)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        explain = installed_envkit("explain", large_job(folder / "dumps", RANKS))
        lines = succeed("sh", "-c", '"$@" || true', "-", *explain).count("\n")
        rows.append(("Dumps of 52 entries", f"{alternate({'': explain}, runs=3)[''][0]:.1f} s", lines))
        table((f"{RANKS:,} ranks", "Time", "Lines of the report"), *rows)

        (folder / "train.py").write_text(TRAIN)
        job = ["--", "torchrun", "--standalone", "--nproc-per-node=2", "train.py"]
        steps = {(): [], ("--watch", "10"): []}
        for _ in range(ROUNDS):
            for options, counts in steps.items():
                output = succeed(*installed_envkit("run", "-p", stack("cpu"), *options, *job), cwd=folder)
                counts.append(int(output.split("steps")[-1]))
        plain, watched = map(statistics.median, steps.values())
        spread = f"{min(steps[()])} to {max(steps[()])}"
        table(
            ("Steps in 30 s", "Their range", "With `--watch 10`", "Ratio"),
            (plain, spread, watched, f"{watched / plain:.3f}"),
        )


if __name__ == "__main__":
    main()
