"""A real job on gloo that goes wrong on rank 1, in the way that its first argument names.

Each fault lasts until the file `go` exists. A comment marks the line that envkit should name.
"""

import os
import pathlib
import signal
import sys
import time

import torch
import torch.distributed as dist

kind = sys.argv[1]
password = "hunter2-in-a-local"
dist.init_process_group("gloo")
rank = dist.get_rank()


def until_go():
    while not os.path.exists("go"):
        time.sleep(0.5)  # asleep


def load_shard():
    with open("shard.fifo") as stream:  # reading
        return stream.read()


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.5)  # loader
        return index


def save():
    import deepspeed

    model = torch.nn.Linear(4, 4)
    stage = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": stage, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]
    ready()
    if rank == 0:
        engine.save_16bit_model("saved")  # save
    dist.barrier()


def ready():
    dist.barrier()
    pathlib.Path(f"ready{rank}").write_text(str(os.getpid()))


if kind == "save":
    save()
if kind == "lock":
    from torch.utils.cpp_extension import load
# This imports much, so it comes before the job says that it is ready to be sampled.
trains = kind in ("healthy", "slow", "sleepy")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)) if trains else None
ready()
if kind == "asleep" and rank == 1:
    until_go()
elif kind == "reading" and rank == 1:
    load_shard()
elif kind == "loader":
    list(torch.utils.data.DataLoader(Shards(), num_workers=2))
elif kind == "stopped" and rank == 1:
    os.kill(os.getpid(), signal.SIGSTOP)  # stopped
elif kind == "lock" and rank == 1:
    try:
        load("op", ["op.cpp"])  # lock
    except ImportError:
        print("there is no such op")
elif kind == "mismatch" and rank == 1:
    dist.broadcast(torch.ones(1), 0)  # mismatch
elif kind == "computing" and rank == 1:
    while not os.path.exists("go"):
        sum(range(10**6))
while model:
    if kind == "slow" and rank == 1:
        time.sleep(3)  # slow
    model(torch.ones(4)).sum().backward()
    time.sleep({"healthy": 0.02, "sleepy": 2}.get(kind, 0))
    stop = torch.tensor(float(os.path.exists("go")))
    dist.all_reduce(stop)
    if stop:
        break
dist.all_reduce(torch.ones(1))
print(f"rank {rank} is through", flush=True)
dist.destroy_process_group()
# With gloo, a rank sometimes aborts while Python shuts down, also when envkit has not touched it.
os._exit(0)
