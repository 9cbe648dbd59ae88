"""Generated scripts, and the fixes that lint prints. Those marked `cluster` run on real Slurm."""

import json
import re
import shutil
from pathlib import Path

import pytest

from envkit.api import lint
from envkit.errors import EnvkitError
from envkit.files import refuse_device
from tests.fakes import make_venv
from tests.support import ROOT, envkit, succeed, write

LAUNCHERS = ["torchrun", "accelerate", "deepspeed", "srun"]
AWKWARD = ["a b", "it's", '"q"', "$HOME", "$$ ${local_rank}", "`id`", "*", "", "x\ny", "--n", "--upgrade", '{"a": 1}']
TRAIN = """
import json, os, sys, deepspeed, torch
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
model = torch.nn.Linear(4, 1)
optimizer = {"type": "Adam", "params": {"lr": 0.1, "torch_adam": True}}
config = {"train_micro_batch_size_per_gpu": 2, "optimizer": optimizer, "zero_optimization": {"stage": 1}}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
for _ in range(3):
    engine.backward(engine(torch.ones(2, 4)).square().mean())
    engine.step()
gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
seen = {"gpu": f"{os.uname().nodename}:{gpu}", "world": torch.distributed.get_world_size(), "arguments": sys.argv[1:]}
seen["cpus"] = int(os.environ["SLURM_CPUS_ON_NODE"]) / int(os.environ["SLURM_GPUS_ON_NODE"])
with open(f"rank{torch.distributed.get_rank()}.json", "w") as stream:
    json.dump(seen, stream)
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
    # One of the awkward arguments is the literal text $HOME, which few people mean.
    assert {(finding.severity, finding.subject) for finding in lint(script).findings} <= {("warning", "$HOME")}
    succeed(program("shellcheck"), script)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.py"], "after --"),
        (["--ntasks=8", "--", "a.py"], "contradict"),
        (["--", "a.py", ":"], "lone ':'"),
        (["-J", "a\nrm x", "--", "a.py"], "line break"),
    ],
)
def test_what_it_refuses(records, arguments, words):
    run = envkit("sbatch", "--prefix", records.prefix, *arguments)
    assert run.status == 2 and words in run.err


def generate(prefix, folder, launcher, *command, options=("--nodes", 2)):
    options = [*options, "--launcher", launcher, "--prefix", prefix, "--time", 10, "-o", folder / "job.sbatch"]
    assert envkit("sbatch", *options, "--", *command).status == 0
    return folder / "job.sbatch"


# Another job holds GPUs 0 and 1 of n1, and GPU 0 of n2. Each way of asking comes with the GPUs that it then gets.
WAYS_OF_ASKING = {
    "-N2 --gpus-per-node a100:2": "n1:2 n1:3 n2:1 n2:2",
    "--nodes=2 --gres=gpu:a100:1 --export=NONE": "n1:2 n2:1",
    "-N 2 --ntasks-per-node=2 --gpus-per-task=1": "n1:2 n1:3 n2:1 n2:2",
    "--gpus=5": "n1:2 n1:3 n2:1 n2:2 n2:3",
}


@pytest.mark.cluster
@pytest.mark.parametrize("options", WAYS_OF_ASKING)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_it_trains_on_shared_nodes_with_a_gpu_for_each_rank(slurm, cpu_stack, tmp_path, launcher, options):
    write(tmp_path / "train.py", TRAIN)
    script = generate(cpu_stack, tmp_path, launcher, "train.py", *AWKWARD, options=options.split())
    with slurm.other_job("--nodelist=n1", "--gres=gpu:2"), slurm.other_job("--nodelist=n2", "--gres=gpu:1"):
        status, log = slurm.sbatch(script)
    assert status == 0, log
    gpus = WAYS_OF_ASKING[options].split()
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("rank*.json")]
    assert sorted(rank["gpu"] for rank in ranks) == gpus
    assert all((rank["world"], rank["arguments"]) == (len(gpus), AWKWARD) and rank["cpus"] >= 4 for rank in ranks)
    assert re.search(rf"passed +gpus +all {len(gpus)} of the job's", log), log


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


def test_no_earlier_script_is_ever_lost(tmp_path):
    script = write(tmp_path / "job.sbatch", b"mine \xe9\r\n")
    for minutes in (1, 2, 2, 1, 2):
        assert envkit("sbatch", "--prefix", tmp_path, "--time", minutes, "-o", script, "--", "a.py").status == 0
    assert sorted(path.name for path in tmp_path.glob("*.bak*")) == [f"job.sbatch.bak{n}" for n in ("", ".2", ".3")]
    assert (tmp_path / "job.sbatch.bak").read_bytes() == b"mine \xe9\r\n" and "--time=2" in script.read_text()


def test_a_pattern_for_the_log_is_not_the_name_of_the_script(tmp_path):
    run = envkit("sbatch", "--prefix", tmp_path, "-o", "slurm-%j.out", "--", "a.py", cwd=tmp_path)
    assert (run.status, list(tmp_path.iterdir())) == (2, []) and "--output=slurm-%j.out" in run.err


def directives(*options, **variables):
    run = envkit("sbatch", "--prefix", "/env", *options, "--", "a.py", env=variables)
    assert run.status == 0, run.err
    return " ".join(re.findall(r"^#SBATCH (.*)", run.out, re.MULTILINE))


ONE_TASK = "--ntasks-per-node=1"


@pytest.mark.parametrize(("options", "written"), [
    ("", f"--nodes=1 {ONE_TASK} --gpus-per-node=1 --cpus-per-task=4 --mem=32G"),
    ("--gpus-per-node 0", f"--nodes=1 {ONE_TASK} --cpus-per-task=4 --mem=32G"),
    ("-N2 --gres=gpu:1g.5gb:4,tmp:9G", f"-N2 {ONE_TASK} --gres=gpu:1g.5gb:4,tmp:9G --cpus-per-task=16 --mem=128G"),
    ("-N 2-4 --gres gpu -c 9 --mem 0", f"--nodes=2-4 {ONE_TASK} --gres=gpu -c 9 --mem=0"),
    ("--gpus-per-node=a:1,b:2 --cpus-per-gpu=2",
     f"--nodes=1 {ONE_TASK} --gpus-per-node=a:1,b:2 --cpus-per-task=6 --mem=96G"),
    ("--gpus-per-node=4 --launcher srun",
     "--nodes=1 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --mem=128G"),
    ("--gres=gpu:4 --ntasks-per-node=4 -c3", f"--nodes=1 {ONE_TASK} --gres=gpu:4 --cpus-per-task=12 --mem=128G"),
    ("--gpus=8 --gres=gpu:4", f"--nodes=2 {ONE_TASK} --gres=gpu:4 --cpus-per-task=16 --mem=128G"),
    ("-G a:8 -N2 --ntasks-per-node=4", f"--nodes=2 {ONE_TASK} --gpus-per-node=a:4 --cpus-per-task=16 --mem=128G"),
    ("--gres=gpu:4 -n8 --ntasks-per-node=4", f"--nodes=2 {ONE_TASK} --gres=gpu:4 --cpus-per-task=16 --mem=128G"),
    ("-w m,n[1-2,7]", f"--nodes=4 {ONE_TASK} --gpus-per-node=1 --cpus-per-task=4 --mem=32G -w m,n[1-2,7]"),
    ("-G a100:6", "-G a100:6 --cpus-per-gpu=4 --mem-per-gpu=32G"),
    ("-N2 -n8 --gpus-per-task=a100:1 -c8", f"-N2 {ONE_TASK} --gpus-per-node=a100:4 --cpus-per-task=32 --mem=128G"),
    ("-n5 --gpus-per-task=1 -c8", "--gpus=5 --cpus-per-gpu=8 --mem-per-gpu=32G"),
])  # fmt: skip
def test_the_options_are_taken_as_sbatch_spells_them(options, written):
    assert directives(*options.split()) == written


@pytest.mark.parametrize(
    "options",
    [
        "--gres=gpu:a100:many",
        "--gpus-per-node=",
        "-N0",
        "-N4 --gpus=2",
        "--module=-x",
        "--gpu-bind=single:1",
        "-G6 --gres=gpu:4",
    ],
)
def test_a_value_that_cannot_work_is_refused(options):
    run = envkit("sbatch", "--prefix", "/env", *options.split(), "--", "a.py")
    assert (run.status, run.out) == (2, "")


def test_the_sites_options_are_defaults(tmp_path):
    text = '[jobs]\noptions = ["-p gpu", "--account=a", "--mem-per-gpu=9G"]\ncpus_per_gpu = 7'
    site = write(tmp_path / "site.toml", text)
    written = directives("--partition=debug", "--mem=5G", ENVKIT_SITE=site)
    assert written.endswith("--cpus-per-task=7 --mem=5G --account=a --partition=debug")


@pytest.mark.parametrize(
    ("site", "own", "line"),
    [
        ("nvme:9", "gpu:4", "nvme:9,gpu:4"),
        ("gpu:4", "nvme:9", "gpu:4,nvme:9"),
        ("gpu:1,nvme:9", "gpu:4", "nvme:9,gpu:4"),
    ],
)
def test_the_sites_resources_and_the_users_share_one_gres_line(tmp_path, site, own, line):
    site_file = write(tmp_path / "site.toml", f'jobs.options = ["#SBATCH --gres={site}"]')
    assert re.findall(r"--gres=(\S+)", directives(f"--gres={own}", ENVKIT_SITE=site_file)) == [line]


def test_the_script_is_written_through_a_link_and_never_onto_a_device(tmp_path):
    (tmp_path / "link").symlink_to(write(tmp_path / "real", "mine"))
    assert envkit("sbatch", "--prefix", tmp_path, "-o", tmp_path / "link", "--", "a.py").status == 0
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real.bak").read_text() == "mine"
    with pytest.raises(EnvkitError, match="is a device"):
        refuse_device(Path("/dev/stdout"))


@pytest.mark.parametrize("example", sorted((ROOT / "docs/sites").iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_script_for_unequal_nodes_at_a_site_passes_lint_and_shellcheck(program, tmp_path, launcher, example):
    options = ["--gpus=6", "--launcher", launcher, "--module", "a/1", "--prefix", make_venv(tmp_path / "env")]
    script = write(tmp_path / "job.sh", envkit("sbatch", *options, "--", "a.py", env={"ENVKIT_SITE": example}).out)
    assert lint(script).findings == ()
    succeed(program("shellcheck"), script)


@pytest.mark.parametrize(("installed", "site", "runtime"), [
    ("singularity", "", "singularity exec --nv /a.sif"),
    ("apptainer", '[container]\ncommand = "singularity"\nbinds = ["/my data"]',
     "singularity exec --nv --bind '/my data'"),
    ("neither", "", "apptainer exec --nv /a.sif"),
])  # fmt: skip
def test_the_container_command_is_the_machines_own(tmp_path, installed, site, runtime):
    write(tmp_path / installed, "", 0o755)
    env = {"PATH": tmp_path, "ENVKIT_SITE": write(tmp_path / "site.toml", site)}
    assert f" {runtime} " in envkit("sbatch", "--image", "/a.sif", "--", "a.py", env=env).out


@pytest.mark.cluster
def test_it_trains_from_a_pack_with_one_unpacking_on_each_node(slurm, cpu_stack, big, tmp_path):
    pack, disk = big / "job.tar.zst", big / "node-disks"
    assert envkit("pack", "-p", cpu_stack, "-o", pack).status == 0
    # The nodes share this machine's disk, so a folder for each stands in for its own.
    site = write(tmp_path / "site.toml", f'scratch = "{disk}/$SLURMD_NODENAME"\n')
    write(tmp_path / "train.py", TRAIN + "print('runs from', sys.prefix, os.stat(sys.prefix).st_ino)")
    script, options = tmp_path / "job.sbatch", ["-N", 2, "--gpus-per-node=2", "--launcher=srun", "--pack", pack]
    assert envkit("sbatch", *options, "-o", script, "--", "train.py", env={"ENVKIT_SITE": site}).status == 0
    assert lint(script).findings == ()
    try:
        status, log = slurm.sbatch(script)
        assert status == 0 and re.search(r"passed +nodes", log), log
        assert len(list(tmp_path.glob("rank*.json"))) == 4
        copies = [path for path in disk.glob("*/envkit-*/*") if path.is_dir()]
        assert sorted(path.parts[-3] for path in copies) == ["n1", "n2"]
        # The check at the job's start has unpacked it, and the ranks have used those very folders.
        assert "unpacking" not in log
        assert set(re.findall(r"runs from (\S+) (\d+)", log)) == {(str(c), str(c.stat().st_ino)) for c in copies}
        check = slurm.envkit("--pack", pack, "--only", "mpi.world", env={"ENVKIT_SITE": site})
        assert check.statuses["mpi.world"] == "passed", check.out
    finally:
        shutil.rmtree(disk, ignore_errors=True)
        pack.unlink()
