"""Failures that are provoked with the real torchrun, DeepSpeed, MPI and conda. Slurm's are in tests/cluster."""

import socket
import subprocess

import pytest

from envkit.api import explain
from envkit.smoke.launch import free_port
from tests.support import clean_variables, write

pytestmark = pytest.mark.jobs

GROUP = """import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("LIMIT", 60))))
"""
DEEPSPEED = """import deepspeed, torch
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
deepspeed.init_distributed("gloo")
deepspeed.initialize(model=torch.nn.Linear(2, 2), config=%r)
"""
TWO = "torchrun --nproc_per_node 2 --master_port $PORT job.py"
ONE = "torchrun --master_port $PORT job.py"
REDUCE = "dist.all_reduce(torch.ones(1))"
FAILURES = {
    "rank-crashed": (TWO, f"{GROUP}assert dist.get_rank() != 1, 'bad shard'\n{REDUCE}"),
    "collective-timeout": (f"LIMIT=15 {TWO}", f"{GROUP}time.sleep(60 * dist.get_rank())\n{REDUCE}"),
    "port-in-use": ("torchrun --master_port $TAKEN job.py", ""),
    "rendezvous-timeout": (
        "torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint localhost:$PORT --rdzv_conf join_timeout=2 job.py",
        "",
    ),
    "master-unreachable": ("torchrun --nnodes 2 --node_rank 1 --master_port $PORT --rdzv_conf timeout=2 job.py", ""),
    "nccl-socket-interface": (f"GLOO_SOCKET_IFNAME=hsn7 {ONE}", GROUP),
    "host-oom": ("ulimit -v 8000000; python job.py", "import torch\ntorch.ones(10**10)"),
    "disk-full": ("python job.py", "import torch\ntorch.save(torch.ones(10**6), '/dev/full')"),
    "shm-too-small": (
        "unshare -rm sh -c 'mount -t tmpfs -o size=1m none /dev/shm; python job.py'",
        "import torch\nlist(torch.utils.data.DataLoader(torch.ones(4, 10**6), num_workers=1, timeout=10))",
    ),
    "torch-without-cuda": ("python job.py", "import torch\ntorch.ones(1).cuda()"),
    "ds-batch-size-mismatch": (
        "deepspeed --master_port $PORT --num_gpus 1 job.py",
        DEEPSPEED % {"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
    ),
    "ds-auto-unresolved": (ONE, DEEPSPEED % {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}),
    "ds-unknown-key": (ONE, DEEPSPEED % {"train_batch_size": 1, "zero_optimization": {"stag": 3}}),
    "mpi-init-failed": ("OMPI_MCA_pml=yalla python job.py", DEEPSPEED % {}),
    "node-rank-unexpanded": ("torchrun --node_rank '$SLURM_NODEID' job.py", ""),
    "conda-not-initialized": ("PATH=$CONDA_BIN:/usr/bin:/bin; conda activate x; python job.py", "import torch"),
}


@pytest.mark.parametrize("rule", FAILURES)
def test_a_real_failure_is_named(cpu_stack, conda_tools, tmp_path, rule):
    command, code = FAILURES[rule]
    write(tmp_path / "job.py", code)
    with socket.create_server(("", 0)) as taken, open(tmp_path / "log", "w") as log:
        variables = clean_variables(PORT=free_port(), TAKEN=taken.getsockname()[1], CONDA_BIN=conda_tools)
        script = f"source {cpu_stack}/bin/activate.sh; export PYTHONDONTWRITEBYTECODE=1; {command}"
        done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, stdout=log, stderr=log, timeout=300)
    assert done.returncode
    assert [finding.rule for finding in explain(tmp_path / "log").findings] == [rule], (tmp_path / "log").read_text()
