"""Generated scripts, and the fixes that lint prints. Those marked `cluster` run on real Slurm."""

import json
import re

import pytest

from envkit.api import lint
from tests.fakes import make_venv
from tests.support import envkit, succeed, write

LAUNCHERS = ["torchrun", "accelerate", "deepspeed", "srun"]
AWKWARD = ["a b", "it's", '"q"', "$HOME", "$$ ${local_rank}", "`id`", "*", "", "x\ny", "--n", "--upgrade", '{"a": 1}']
TRAIN = """
import json, os, sys, deepspeed, torch
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
assert torch.distributed.get_world_size() == 2
model = torch.nn.Linear(4, 1)
optimizer = {"type": "Adam", "params": {"lr": 0.1, "torch_adam": True}}
config = {"train_micro_batch_size_per_gpu": 2, "optimizer": optimizer, "zero_optimization": {"stage": 1}}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
for _ in range(3):
    engine.backward(engine(torch.ones(2, 4)).square().mean())
    engine.step()
with open(os.uname().nodename, "w") as stream:
    json.dump(sys.argv[1:], stream)
"""


@pytest.mark.parametrize("where", ["conda", "venv", "image"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_script_passes_lint_and_shellcheck(program, tmp_path, records, launcher, where):
    places = {"conda": records.prefix, "venv": make_venv(tmp_path / "my venv"), "image": write(tmp_path / "a.sif", "")}
    options = [
        "--image" if where == "image" else "--prefix",
        places[where],
        "-p",
        "gpu",
        "--job-name",
        "my job",
        "--exclusive",
    ]
    script = tmp_path / "job.sbatch"
    run = envkit(
        "sbatch", "-N", 2, "--gpus-per-node=4", "--launcher", launcher, *options, "-o", script, "--", "a.py", *AWKWARD
    )
    assert (run.status, run.out) == (0, "")
    assert ("warning" in run.err) == (where == "conda" or (where == "venv" and launcher != "srun"))
    assert '#SBATCH -p gpu\n#SBATCH --job-name="my job"\n#SBATCH --exclusive\n' in script.read_text()
    assert lint(script).findings == ()
    succeed(program("shellcheck"), script)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.py"], "after --"),
        (["--ntasks=8", "--", "a.py"], "contradict"),
        (["-J", "a\nrm x", "--", "a.py"], "line break"),
    ],
)
def test_what_it_refuses(records, arguments, words):
    run = envkit("sbatch", "--prefix", records.prefix, *arguments)
    assert run.status == 2 and words in run.err


def generate(prefix, folder, launcher, *command):
    options = ["--nodes", 2, "--launcher", launcher, "--prefix", prefix, "--time", 10, "-o", folder / "job.sbatch"]
    assert envkit("sbatch", *options, "--", *command).status == 0
    return folder / "job.sbatch"


@pytest.mark.cluster
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_it_trains_on_both_nodes(slurm, cpu_stack, tmp_path, launcher):
    write(tmp_path / "train.py", TRAIN)
    status, log = slurm.sbatch(generate(cpu_stack, tmp_path, launcher, "train.py", *AWKWARD))
    assert status == 0, log
    assert [json.loads((tmp_path / node).read_text()) for node in ("n1", "n2")] == [AWKWARD] * 2


@pytest.mark.cluster
def test_one_failed_task_ends_all_and_is_explained(slurm, cpu_stack, tmp_path):
    code = "import os, sys, time\nif os.environ['RANK'] == '1':\n"
    code += "    print('OSError: No space left on device')\n    sys.exit(200)\n"
    write(tmp_path / "train.py", code + "time.sleep(500)")
    status, log = slurm.sbatch(generate(cpu_stack, tmp_path, "srun", "python", "train.py"))
    # srun gives the status of either task: the one that failed, or the one that it then terminated.
    assert status in (200, 143) and "error  disk-full" in log, log


WORLD = "import torch.distributed as d\nd.init_process_group('gloo')\nassert d.get_world_size() == 2\nd.barrier()"
LAUNCH = "torchrun --nnodes 2 --rdzv_conf timeout=20,join_timeout=20"
BROKEN = {
    "missing-srun": f"{LAUNCH} --master_addr $H \\\n --node_rank $SLURM_NODEID w.py",
    "node-rank-constant": f"srun {LAUNCH} --master_addr $H --node_rank $SLURM_NODEID w.py",
    "node-rank-unexpanded": f'srun {LAUNCH} --master_addr "$H" --node_rank \\$SLURM_NODEID w.py',
    "rendezvous-no-endpoint": f"srun {LAUNCH} --rdzv_backend c10d --master_addr $H w.py",
}


@pytest.mark.cluster
@pytest.mark.parametrize("rule", BROKEN)
def test_a_script_really_fails_and_works_after_the_printed_fix(slurm, cpu_stack, tmp_path, rule):
    write(tmp_path / "w.py", WORLD)
    head = f"#!/bin/bash\n#SBATCH --nodes=2 --time=2\nsource {cpu_stack}/bin/activate.sh\nH=$(hostname)\n"
    script = write(tmp_path / "job.sbatch", head + BROKEN[rule])
    (finding,) = lint(script).findings
    assert finding.rule == rule
    assert slurm.sbatch(script)[0] != 0
    where, _, correction = finding.fix.partition("\n")
    assert re.search(r"lines? 5\b", where)
    assert lint(write(script, head + correction)).findings == ()
    status, log = slurm.sbatch(script)
    assert status == 0, log


@pytest.mark.parametrize(("words", "cause"), [
    (["--", "torchrun", "a.py"], "give --launcher"), (["--gpu-per-node", "4", "--", "a.py"], "mean --gpus-per-node"),
])  # fmt: skip
def test_a_script_that_could_not_run_is_not_written(tmp_path, words, cause):
    run = envkit("sbatch", "--prefix", tmp_path, *words)
    assert (run.status, run.out) == (2, "") and cause in run.err


def test_an_earlier_script_is_kept(tmp_path):
    script = write(tmp_path / "job.sbatch", "mine")
    assert envkit("sbatch", "--prefix", tmp_path, "--time", "1", "-o", script, "--", "a.py").status == 0
    assert (tmp_path / "job.sbatch.bak").read_text() == "mine" and "a.py" in script.read_text()
