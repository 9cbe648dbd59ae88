"""The kinds of hang. Those that other commands find too are in `envkit.rules.shared`."""

from envkit.rules import Family, Rule

RANK_DEAD = Rule(
    id="rank-dead",
    family=Family.HANGS,
    meaning="A rank of a running job has no process any more, and the others wait for it.",
    harm="They wait until the collective's timeout, and then fail with errors that hide the first one.",
    remedy="Cancel the job, and run `envkit explain` on its log. Give `srun` the option `--kill-on-bad-exit=1`.",
)
RANK_STOPPED = Rule(
    id="rank-stopped",
    family=Family.HANGS,
    meaning="A rank, or one of its data loader's workers, was stopped by a signal or is held by a debugger.",
    harm="All other ranks wait for it.",
    remedy="Continue it with `kill -CONT PID` on its node, or detach the debugger.",
)
RANK_SLOW = Rule(
    id="rank-slow",
    family=Family.HANGS,
    severity="warning",
    meaning="A few ranks are working, while the others spend most or all of their time waiting for them.",
    harm="The job runs at the speed of those ranks. One wait that is longer than the collective's timeout ends it.",
    remedy="During a save or a compile, nothing is needed. Otherwise, share that work out or leave out that node.",
)
SAVE_ON_SOME_RANKS = Rule(
    id="save-on-some-ranks",
    family=Family.HANGS,
    meaning="Only some ranks called a save that gathers weights from all of them, as under ZeRO-3 or FSDP.",
    harm="The gather never ends, and the job times out with nothing saved.",
    remedy="Call the save on every rank, and not under `if rank == 0`. The library makes sure that only one writes.",
)
LOADER_STUCK = Rule(
    id="loader-stuck",
    family=Family.HANGS,
    meaning="A rank waits for a batch, and the workers of its data loader are doing nothing.",
    harm="All other ranks wait for it. By default, a data loader waits forever.",
    remedy="Look at the worker's line and file. `DataLoader(timeout=600)` turns such a wait into an error.",
)
COLLECTIVE_STUCK = Rule(
    id="collective-stuck",
    family=Family.HANGS,
    meaning="Every rank is in the same collective, and it does not finish.",
    harm="No rank is late, so the cause is usually the network, a GPU, or tensors of different sizes.",
    remedy="Run `envkit cluster` on the same nodes, and rerun the job with `NCCL_DEBUG=INFO`.",
)
JOB_STALLED = Rule(
    id="job-stalled",
    family=Family.HANGS,
    meaning="No rank is doing anything, and none is known to wait for another.",
    harm="The job holds its GPUs, and makes no progress.",
    remedy="Look at the line and the file that the ranks wait on. A common cause is a file system that hangs.",
)
ENDED_ON_HANG = Rule(
    id="ended-on-hang",
    family=Family.HANGS,
    meaning="`envkit run --watch --end-on-hang` found the job stuck, and ended it.",
    harm="The errors that follow in the log come from that, and say nothing of the cause.",
    remedy="Read the diagnosis that the watcher wrote into the log.",
)
