"""Judging 4,096 simulated ranks, and what `run --watch` costs a real job."""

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

RANKS = 4096
# A count of steps varies between runs by more than the watcher costs, so its two costs are measured directly.
TRAIN = """
import time, timeit, psutil, torch, torch.distributed as dist
dist.init_process_group("gloo")
alone, _ = dist.new_subgroups(1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
above_torchrun, stop = psutil.Process().parent().parent(), torch.zeros(1)
before, until = sum(above_torchrun.cpu_times()[:4]), time.monotonic() + 60
while not stop:
    model(torch.ones(512, 512)).sum().backward()
    stop.fill_(time.monotonic() > until)
    dist.all_reduce(stop)
if dist.get_rank() == 0:
    share = (sum(above_torchrun.cpu_times()[:4]) - before) / 60
    seconds = min(timeit.repeat(lambda: dist.all_reduce(stop, group=alone), number=1000, repeat=50)) / 1000
    print("costs", share, seconds)
dist.barrier()
dist.destroy_process_group()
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

        def costs(*options, env=None):
            output = succeed(*installed_envkit("run", "-p", stack("cpu"), *options, *job), cwd=folder, env=env)
            return map(float, output.split("costs")[-1].split())

        # A recent torch has the flight recorder on by default, which would hide its cost.
        _, plain = costs(env={"TORCH_FR_BUFFER_SIZE": "0"})
        share, watched = costs("--watch", "10")
        table(
            ("The watcher's share of one core", "The smallest collective", "With `--watch 10`"),
            (f"{share:.2%}", f"{plain * 1e6:.0f} microseconds", f"{watched * 1e6:.0f} microseconds"),
        )


if __name__ == "__main__":
    main()
