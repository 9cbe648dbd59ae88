"""For each cause, lines that show it and lines that must not. All are model-written."""

import re

import pytest

from envkit.api import explain
from envkit.logs.signatures import table
from tests.support import write

STOP = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***"
WAITING = "Using /home/u/.cache/torch_extensions/py311_cu128 as PyTorch extensions root..."
NO_DRIVER = "RuntimeError: Found no NVIDIA driver on your system."
FAILURES = {
    "glibc-too-old": "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found (required by a.so)",
    "driver-too-old": "UserWarning: The NVIDIA driver on your system is too old\nValueError: no GPUs found",
    "driver-unusable": "RuntimeError: cudaGetDeviceCount(). Error 802: system not yet initialized",
    "gpu-arch-unsupported": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "jit-cuda-lib-missing": "ld: cannot find -lcurand\nRuntimeError: Error building extension 'cpu_adam'",
    "op-build-failed": "a.cu:3: error: expected a ;\nRuntimeError: Error building extension 'cpu_adam'",
    "build-tool-missing": "RuntimeError: Ninja is required to load C++ extensions",
    "library-missing": "ImportError: libcudart.so.11.0: cannot open shared object file: No such file or directory",
    "jit-stale-lock": f"{WAITING}\n{WAITING}\n{STOP}",
    "slurm-time-limit": f"{WAITING}\nLoading extension module cpu_adam...\n{STOP}",
    "job-cancelled": "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 ***\nKilled",
    "node-failure": STOP.replace("TIME LIMIT", "NODE FAILURE"),
    "pydantic-mismatch": "AttributeError: 'FieldInfo' object has no attribute 'required'",
    "conda-not-initialized": "CondaError: Run 'conda init' before 'conda activate'\nModuleNotFoundError: No module",
    "container-no-gpu": f"+ apptainer exec a.sif python a.py\n{NO_DRIVER}",
    "no-gpu-visible": NO_DRIVER,
    "torch-without-cuda": "AssertionError: Torch not compiled with CUDA enabled",
    "memlock-limit": "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory\nRuntimeError: NCCL error",
    "infiniband-error": "NCCL WARN NET/IB : Got completion from peer 192.0.2.1<4> with error 12, opcode 0",
    "nccl-duplicate-gpu": "RuntimeError: NCCL error\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 7",
    "more-procs-than-gpus": "[rank4]: RuntimeError: CUDA error: invalid device ordinal",
    "port-in-use": "RuntimeError: The server socket has failed to bind (errno: 98 - Address already in use)",
    "master-unreachable": "torch.distributed.DistNetworkError: The client socket has timed out after 60s",
    "host-oom": "E failed (exitcode: -9) local_rank: 0 (pid: 5) of binary: python",
    "node-rank-unexpanded": "torchrun: error: argument --node-rank: invalid int value: '$SLURM_NODEID'",
    "ds-fp16-bf16-both": "AssertionError: bfloat16 and fp16 modes cannot be simultaneously enabled",
    "accelerate-ds-config-conflict": "ValueError: When using `deepspeed_config_file`, the following accelerate config "
    "variables will be ignored",
    "unknown-failure": "train.sh: line 4: 512 Segmentation fault (core dumped) python a.py",
}
WENT_ON = "\nstep 10 loss 2.1\nstep 20 loss 2.0\nstep 30 loss 1.9\nstep 40 loss 1.8\ntraining complete\n"
HARMLESS = [
    "NVRM: Xid (PCI:0000:3b:00): 63, Row remapper event",
    " [WARNING]  async_io requires the dev libaio .so object and headers but these were not found.",
    "CUDA 12.4 does not match the version torch was compiled with 12.1 but since the APIs are compatible",
    "[n1:5] pmix_mca_base_component_repository_open: unable to open mca_gds_ds21: a.so: undefined symbol: x (ignored)",
    'Exception ignored in: <function A.__del__>\nTraceback (most recent call last):\n  File "a", line 1\nOSError: x',
    f"{WAITING}\nTime to load cpu_adam op: 2 seconds",
    "[W socket.cpp:426] The server socket has failed to bind to [::]:29400 (errno: 98 - Address already in use).",
    "NCCL INFO Channel 00 : 0[0] -> 1[1] via P2P/IPC",
]


def rules(tmp_path, text):
    return [finding.rule for finding in explain(write(tmp_path / "log", text)).findings]


@pytest.mark.parametrize("rule", FAILURES)
def test_it_fires(tmp_path, rule):
    assert rules(tmp_path, FAILURES[rule]) == [rule]


@pytest.mark.parametrize("rule", [rule for rule, text in FAILURES.items() if "CANCELLED" not in text])
def test_it_is_no_cause_when_the_job_went_on(tmp_path, rule):
    assert rules(tmp_path, FAILURES[rule] + WENT_ON) == []


@pytest.mark.parametrize("text", HARMLESS)
def test_a_harmless_line_is_neither_a_failure_nor_the_cause_of_one(tmp_path, text):
    assert rules(tmp_path, text) == []
    assert rules(tmp_path, f"{text}\n[rank1]: KeyError: 'label'") == ["rank-crashed"]


def test_an_error_that_was_survived_does_not_outrank_the_end(tmp_path):
    assert rules(tmp_path, f"RuntimeError: CUDA out of memory\nstep 1 loss 2\nstep 2 loss 1\n{STOP}") == [
        "slurm-time-limit"
    ]


def test_every_sign_starts_with_a_literal():
    for sign in table().signs:
        assert len(sign.literal) >= 5, sign.pattern
        outside_groups = re.sub(r"\\.|\[[^\]]*\]", "", sign.pattern)
        while (shorter := re.sub(r"\([^()]*\)", "", outside_groups)) != outside_groups:
            outside_groups = shorter
        assert "|" not in outside_groups, sign.pattern
        assert re.compile(sign.pattern) and re.compile(sign.condition) and re.compile(sign.cause.explains)
