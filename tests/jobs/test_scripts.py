"""Each rule on a script where it fires, and on the nearest one where it must not."""

import json
import re
import shutil
from pathlib import Path

import pytest

from envkit.api import lint
from envkit.report import render
from tests.support import envkit, envkit_json, write

CASES = sorted(path.parent for path in Path(__file__).parent.glob("cases/*/expected.json"))
HEAD = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gres=gpu:4\nH=$(scontrol show hostnames | head -n 1)\n"
ONE = "#!/bin/bash\n#SBATCH -N 1\n#SBATCH --gpus-per-node=v100:4\n"
STATIC = "torchrun --nnodes $SLURM_NNODES --nproc_per_node 4 --master_addr $H"
C10D = "torchrun --nnodes 2 --nproc-per-node=gpu --rdzv_backend c10d --rdzv_endpoint $H:29500"
ACCELERATE = (
    "accelerate launch --num_machines 2 --num_processes 8 --machine_rank 0 --rdzv_backend c10d --main_process_ip $H"
)
ALONE = "torchrun --nproc_per_node=4"
SIX = 'cat >z.json <<E\n{"train_batch_size": 6, "x": {"stages": 2}}\nE\n'
YAML = "cat >a.yaml <<E\ndistributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 8\n"
YAML += "deepspeed_config:\n  zero_stage: 2\nE\n"
# (rule, a script, text in it, and the replacement that fixes it)
PAIRS = [
    (
        "hostfile-invalid",
        f"{HEAD}deepspeed --num_nodes 2 --num_gpus 4 a.py",
        "deepspeed",
        "deepspeed --hostfile $HOSTS",
    ),
    (
        "missing-srun",
        f"{HEAD}{YAML}accelerate launch --config_file a.yaml a.py",
        "zero_stage: 2",
        "deepspeed_hostfile: h",
    ),
    ("missing-srun", f"{HEAD}time {C10D} a.py", "time", "srun"),
    ("missing-srun", f'{HEAD}L="{C10D}"\nCMD="$L a.py"\neval $CMD', "eval", "srun"),
    (
        "node-rank-constant",
        f'{HEAD}srun bash -c "{STATIC} --node_rank $SLURM_NODEID a.py"',
        "$SLURM_NODEID",
        "\\$SLURM_NODEID",
    ),
    ("node-rank-constant", f"{HEAD}R=$SLURM_PROCID\nsrun {STATIC} --node_rank=$R a.py", STATIC, C10D),
    (
        "node-rank-constant",
        f"{HEAD}export H\nsrun bash <<END\n{STATIC} --node_rank $SLURM_NODEID a.py\nEND",
        "<<END",
        "<<'END'",
    ),
    ("node-rank-constant", f'{HEAD}A=(--node_rank 0 # first\n)\nsrun {STATIC} "${{A[@]}}" a.py', "srun", "srun -w $H"),
    (
        "node-rank-unexpanded",
        f'{HEAD}C="{STATIC} \\\n --node_rank \\$SLURM_NODEID a.py"\nsrun $C',
        "srun $C",
        'srun bash -c "$C"',
    ),
    (
        "rendezvous-no-endpoint",
        f"{HEAD}srun {C10D.replace('rdzv_endpoint', 'master_addr')} a.py",
        "master_addr",
        "rdzv_endpoint",
    ),
    ("rendezvous-no-endpoint", f"{HEAD}srun {ACCELERATE} --same_network a.py", "--same_network", ""),
    ("rendezvous-no-endpoint", f"{HEAD}srun bash -c '{C10D} a.py'", "\nH=", "\nexport H="),
    ("master-addr-localhost", f"{HEAD}H=127.0.0.1\nsrun {C10D} a.py", "H=127.0.0.1", "H=${H:-127.0.0.1}"),
    (
        "master-addr-localhost",
        f"{HEAD}export H\nsrun bash -c 'H=$(hostname); {C10D} a.py'",
        "bash -c 'H=$(hostname);",
        "bash -c '",
    ),
    ("rendezvous-timeout", f"{HEAD}srun {C10D.replace('nnodes 2', 'nnodes 4')} a.py", "nnodes 4", "nnodes 1:4"),
    ("launcher-per-task", f"{HEAD}srun -n 8 {C10D} a.py", "-n 8", "-n 2"),
    ("more-procs-than-gpus", f"{ONE}N=$((2 * 4))\nf() {{ deepspeed --num_gpus $1 a.py; }}\nf $N", "2 * 4", "8 / 2"),
    ("gpus-left-idle", f"{ONE}torchrun --nproc_per_node=2 a.py", "=2", "=4"),
    ("accelerate-process-count", f"{HEAD}srun {ACCELERATE.replace('8', '4')} a.py", "processes 4", "processes 8"),
    ("bf16-unsupported-gpu", f"{ONE}{ALONE} a.py --bf16 --lr 1", "v100", "a100"),
    ("container-no-gpu", f"{ONE}apptainer exec $IMAGE {ALONE} a.py", "exec", "exec --nv"),
    ("container-no-gpu", f"{ONE}apptainer exec a.sif --nv python a.py", "a.sif --nv", "--nv a.sif"),
    ("container-env-cleared", f"{HEAD}srun singularity exec --nv --cleanenv a.sif python a.py", "--cleanenv", ""),
    ("deepspeed-without-launcher", f"{ONE}python a.py --deepspeed z.json", "python", "mpirun -n 4 python"),
    (
        "ds-config-ignored",
        f"{ONE}accelerate launch --multi_gpu --deepspeed_config_file z.json a.py",
        "multi_gpu",
        "use_deepspeed",
    ),
    ("conda-not-initialized", f"{ONE}: \nconda activate x", ": ", 'eval "$(conda shell.bash hook)"'),
    ("sbatch-directive-ignored", f"{ONE}cd /\n#SBATCH -t 5\n", "#SBATCH -t 5", "cat <<E\n#SBATCH -t 5\nE"),
    ("sbatch-variable-in-directive", f"{ONE}#SBATCH -t $T\n", "$T", "5 # not $T"),
    ("broken-line-continuation", f"{ONE}{ALONE} \\ \n  a.py", "\\ ", "\\"),
    ("broken-line-continuation", f"{ONE}{ALONE} a.py \\\n# --old \\\n --new 1", "# --old", "`# --old`"),
    ("nccl-debug-invalid", f"{ONE}NCCL_DEBUG=DEBUG {ALONE} a.py", "=DEBUG", "=warn"),
    ("variable-has-no-effect", f"{ONE}export NCCL_TIMEOUT=9\n{ALONE} a.py -t 9", "-t 9", "-t $NCCL_TIMEOUT"),
    ("script-syntax", f"{ONE}A=(<fill in>\n", "(<fill in>", "b"),
    (
        "ds-batch-size-mismatch",
        f'{ONE}B=6\ncat >z.json <<E\n{{"train_batch_size": $B, "x": $Y}}\nE\n{ALONE} a.py --deepspeed z.json',
        "B=6",
        "B=8",
    ),
    (
        "container-no-gpu",
        f"{ONE}ml site\nexport CUDA_CACHE=c\napptainer run a.sif {ALONE} a.py",
        "CUDA_CACHE",
        "MIOPEN_DB",
    ),
    (
        "node-rank-constant",
        f"{HEAD}srun $PY -u -m torch.distributed.run {STATIC[9:]} --node_rank 0 a.py",
        "k 0",
        "k $R",
    ),
    ("sbatch-directive-ignored", f"{ONE}#SBTACH --time=5\n", "#SBTACH", "##SBATCH"),
    ("sbatch-directive-ignored", f"#!/bin/sh\n# SBATCH -N 2\nsrun {C10D} a.py", "sh\n", "sh\n#SBATCH --nodes 2\n"),
    (
        "missing-srun",
        f'{HEAD}ssh b "cd w; ls *.py"\n{STATIC} --node_rank 0 a.py',
        "ls *.py",
        f"{STATIC} --node_rank 1 a.py",
    ),
    ("missing-srun", f"{HEAD}srun -r1 -N1 ./worker\n{STATIC} --node_rank 0 a.py", "worker", "worker &"),
    (
        "more-procs-than-gpus",
        f'{ONE}ssh -p 22 -tt localhost "cd w &&" torchrun --nproc_per_node 8 a.py',
        "node 8",
        "node 4",
    ),
    (
        "launcher-per-task",
        f"{HEAD}srun -n 8 bash -c 'true && {C10D.replace('$H', 'n1')} a.py'",
        "true",
        "[ $SLURM_LOCALID = 0 ]",
    ),
    (
        "launcher-per-task",
        f"{HEAD}export H\nsrun -n 8 bash -c 'if [ $SLURM_LOCALID != 0 ]; then date; fi; {C10D} a.py'",
        "date",
        "exit 0",
    ),
    ("launcher-per-task", f"{ONE}#SBATCH -n 4\nsrun -l {ALONE} a.py", "-l", "$STEP"),
    (
        "node-rank-constant",
        f"{HEAD}export H\nsrun bash -c 'if [ $SLURM_NNODES = 2 ]; then {STATIC} --node_rank 0 a.py; fi'",
        "$SLURM_NNODES = 2",
        "$SLURM_NODEID = 0",
    ),
    (
        "master-addr-localhost",
        f"{HEAD}srun bash -c 'true && {C10D.replace('$H', 'localhost')} a.py'",
        "true",
        "test $SLURM_NODEID = 0",
    ),
    ("master-addr-localhost", f"{HEAD}source site.sh\nH=localhost\n:\nsrun {C10D} a.py", "\n:", "\n. ./address.sh"),
    ("more-procs-than-gpus", f"{ONE}N=4\ncd w && cd x && N=8\ntorchrun --nproc_per_node $N a.py", "cd w", "[ -e big ]"),
    ("more-procs-than-gpus", f"{ONE}N=4\ncd w && N=8\ntorchrun --nproc_per_node $N a.py", "cd w", "grep -q big x"),
    ("more-procs-than-gpus", f"{ONE}N=4\nf() {{ N=8; }}\nf\ntorchrun --nproc_per_node $N a.py", "N=8", "local N=8"),
    ("more-procs-than-gpus", f"{ONE}srun --gpus=2 {ALONE} a.py", "gpus=2", "gpus=4"),
    ("more-procs-than-gpus", f"{ONE}#\n#SBATCH -N 1\n{ALONE.replace('4', '8')} a.py", "\n#\n", "\n#SBATCH hetjob\n"),
    (
        "more-procs-than-gpus",
        f"{ONE}f() {{ torchrun --nproc_per_node $1 a.py; bash -c f; }}\nexport -f f\nsrun bash -c 'f 8'",
        "f 8",
        "f 4",
    ),
    ("rendezvous-timeout", f"{HEAD}for n in a b; do\nsrun -N1 -w $n {C10D} a.py 2>&1\ndone\nwait", "&1", "&1 &"),
    (
        "rendezvous-timeout",
        f"{HEAD}for n in a b; do\nsrun -N1 -w $n sh <<E\n{C10D} a.py\nE\ndone\nwait",
        "<<E",
        "<<E &",
    ),
    ("more-procs-than-gpus", f"{ONE}ssh $W /bin/bash <<E\ntorchrun --nproc_per_node 8 a.py\nE", "node 8", "node 4"),
    ("ds-batch-size-mismatch", f"{ONE}{SIX}A=0,1 deepspeed a.py --deepspeed z.json", "A=", "CUDA_VISIBLE_DEVICES="),
    ("ds-batch-size-mismatch", f"{ONE}{SIX}{ALONE} a.py --deepspeed z.json", '"x"', '"pipeline"'),
]
WORKING = [
    f"{HEAD}for n in $(scontrol show hostnames); do\n srun -N1 -w $n {STATIC} --node_rank $i a.py &\n"
    " i=$((i+1))\ndone\nwait",
    f"{HEAD}echo $H slots=4 >hosts\ndeepspeed --hostfile hosts --num_nodes 2 a.py",
    f'{HEAD}if [ "$SLURM_NNODES" -eq 1 ]; then {ALONE} --standalone a.py; else srun {C10D} a.py; fi',
    f"{HEAD}source site.sh\nsrun uv run {C10D} $MORE a.py",
    f'{HEAD}ssh -o A=b $W "conda activate x; {STATIC} --node_rank 1 a.py" &\n{STATIC} --node_rank 0 a.py',
    f"{HEAD}ssh $W bash -s <<E &\n{STATIC} --node_rank 1 a.py\nE\n{STATIC} --node_rank 0 a.py",
    f"{HEAD}$RUN -m torch.distributed.run {C10D[9:]} a.py",
    f"{ONE}srun --gpus=2 bash -c 'torchrun --nproc_per_node=$SLURM_GPUS_ON_NODE a.py'",
    f"{ONE}# SBATCH --exclusive\n{ALONE} a.py",
    f"{HEAD}mpirun -np 8 -x MASTER_ADDR=$H bash absent.sh",
    f"{HEAD}srun -N1 -n1 ray start --head --node-ip-address=localhost &\nsrun --overlap -N1 python a.py",
    f'{HEAD}srun --container-image=a.sqsh -l bash -c "python -m torch.distributed.run {C10D[9:]} a.py"',
]


def rules(tmp_path, text):
    return [finding.rule for finding in lint(write(tmp_path / "job.sbatch", text)).findings]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_cases(tmp_path, case):
    expected = json.loads((case / "expected.json").read_text())
    (name,) = expected["inputs"]
    shutil.copytree(case, tmp_path / "case")
    report = lint(tmp_path / "case" / name)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert {finding.rule for finding in errors} >= {expected["rule"]} - {None} and bool(errors) == bool(
        expected["rule"]
    )
    assert all(finding.fix and finding.evidence for finding in report.findings)
    if "lines" in expected or case.name.startswith("healthy"):
        assert all(found.rule == expected["rule"] and found.line in expected["lines"] for found in report.findings)
    if "skipped" in expected:
        assert (expected["skipped"], "skipped") in [(check.name, check.status) for check in report.checks]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_dos_line_endings_are_the_only_further_finding(tmp_path, case):
    (name,) = json.loads((case / "expected.json").read_text())["inputs"]
    path = shutil.copytree(case, tmp_path / "case") / name
    clean = lint(path).findings
    findings = lint(write(path, path.read_text().replace("\n", "\r\n"))).findings
    assert tuple(finding for finding in findings if finding.subject != "line endings") == clean
    assert len(findings) - len(clean) == path.read_text().startswith("#!")


@pytest.mark.parametrize(("rule", "script", "wrong", "right"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_a_rule_and_its_near_miss(tmp_path, rule, script, wrong, right):
    assert rules(tmp_path, script) == [rule]
    assert rules(tmp_path, script.replace(wrong, right)) == []


@pytest.mark.parametrize("script", WORKING)
def test_working_idioms_are_quiet(tmp_path, script):
    assert rules(tmp_path, script) == []


@pytest.mark.parametrize(
    ("script", "fatal", "mild"),
    [
        (f"{ONE}date\n#SBATCH --mail-type=END\n#SBATCH --mem=9G", "--mem=9G", "-J name"),
        (f"{HEAD}export A=1\nsrun apptainer exec --nv -e a.sif python a.py", "A=1", "APPTAINERENV_WORLD_SIZE=2"),
    ],
)
def test_what_may_well_run_is_only_a_warning(tmp_path, script, fatal, mild):
    reports = [lint(write(tmp_path / "job.sbatch", text)) for text in (script, script.replace(fatal, mild))]
    assert [[finding.severity for finding in report.findings] for report in reports] == [["error"], ["warning"]]


@pytest.mark.parametrize(
    "start",
    [
        *("srun ./worker &", "sbatch <<E\n#!/bin/sh\ntorchrun a.py\nE", 'eval "$COMMAND"', "python $PROGRAM --lr 1"),
        *("python -c 'import torch'\nllamafactory-cli train a.yaml", "wandb agent sweep", "date", "trainer"),
    ],
)
def test_a_launch_that_is_not_followed_is_called_unchecked(tmp_path, start):
    report = lint(write(tmp_path / "job.sbatch", HEAD + start))
    assert [(check.name, check.status) for check in report.checks] == [("script", "passed"), ("launch", "skipped")]
    assert "A launch was not understood" in render(report)
    assert start == "date" or re.search(r"on line [56]", report.checks[1].reason)


@pytest.mark.parametrize(
    ("start", "through"),
    [
        ("srun site_wrapper exec {}", "srun site_wrapper torchrun"),
        ('C="{}"\neval "$C"', "torchrun"),
        ("python submit.py --account x -- {}", "python torchrun"),
        ("srun --a-plugins-flag {}", "srun torchrun"),
        ("srun -Kl --cpu-bind none --overlap {}", "srun torchrun"),
        ('C=({})\n"${{C[@]}}"', "torchrun"),
        ('run() {{ "$@"; }}\nrun {}', "torchrun"),
        ("source common.sh\ntrain {}", "srun torchrun"),
        ('C=$(cat <<E\n{}\nE\n)\nbash -c "$C"', "torchrun"),
        ("read -r -d '' C <<E\n  {}\nE\n$C", "torchrun"),
        ("if ! {}; then exit 1; fi", "torchrun"),
        ("uv run --python python3.11 {} > log 2>&1", "uv torchrun"),
    ],
)
def test_a_launch_is_seen_through(tmp_path, start, through):
    write(tmp_path / "common.sh", 'train() { srun "$@"; }')
    report = lint(write(tmp_path / "job.sbatch", ONE + start.format("torchrun --nproc_per_node=8 a.py")))
    (launch,) = (check for check in report.checks if check.name == "launch")
    assert launch.detail.endswith(f": {through} a.py (nodes 1, processes per node 8, GPUs per node 4)")
    assert "more-procs-than-gpus" in [finding.rule for finding in report.findings]


def test_what_holds_only_with_the_defaults_is_a_warning(tmp_path):
    report = lint(write(tmp_path / "job.sbatch", ONE + "${RUN:-torchrun} --nproc_per_node=${N:-8} a.py"))
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("more-procs-than-gpus", "warning")]
    assert report.checks[1].detail.endswith("if the script's defaults hold")


def test_a_job_in_a_here_document_is_checked(tmp_path):
    text = f"#!/bin/bash\nN=8\nsbatch <<E\n{ONE}$SETUP\n#SBATCH -t $T\ntorchrun --nproc_per_node=$N a.py\nE\n"
    report = lint(write(tmp_path / "submit.sh", text))
    assert [(finding.rule, finding.line) for finding in report.findings] == [("more-procs-than-gpus", 9)]


def test_a_second_script_is_followed_or_called_unchecked(tmp_path):
    job = write(tmp_path / "job.sbatch", f"{HEAD}srun bash node.sh 8")
    assert envkit_json("lint", job).statuses == {"script": "passed", "launch": "skipped"}
    node = write(tmp_path / "node.sh", "\n" + C10D.replace("=gpu", "=$1").replace("$H", "$HEAD") + " a.py")
    assert [(f.rule, f.file, f.line) for f in lint(job).findings] == [("more-procs-than-gpus", str(node), 2)]


def test_a_comment_silences_a_rule(tmp_path):
    script = ONE + "{}\ntorchrun \\\n  --nproc_per_node=8 a.py\n{}"
    assert rules(tmp_path, script.format("# envkit: ignore=more-procs-than-gpus", "")) == []
    assert rules(tmp_path, script.format("", "# envkit: ignore-file=more-procs-than-gpus")) == []
    assert rules(tmp_path, script.format("# envkit: ignore=missing-srun", "")) == ["more-procs-than-gpus"]


def test_the_script_is_never_run(tmp_path):
    script = write(tmp_path / "job.sh", f"A=$(touch {tmp_path}/ran)\n`touch {tmp_path}/ran`\nB=$((A[$(touch ran)]))\n")
    assert envkit("lint", script, cwd=tmp_path).status == 0
    assert not (tmp_path / "ran").exists()


def test_six_mistakes_across_a_script_and_two_configs(tmp_path):
    write(tmp_path / "z.json", '{"train_batch_size": "auto", "deepspeed_multinode_launcher": "standard"}')
    section = "  deepspeed_config_file: z.json\n  comms_logger: {enabled: true}\n"
    write(tmp_path / "a.yaml", f"distributed_type: DEEPSPEED\ndeepspeed_config:\n{section}")
    launch = "accelerate launch --multi_gpu --config_file a.yaml --num_machines 2 --num_processes 8 --same_network"
    script = f"{HEAD}export NCCL_DEBUG=DEBUG\n{launch} --rdzv_backend c10d --machine_rank $SLURM_NODEID a.py"
    assert sorted(rules(tmp_path, script)) == [
        *("ds-config-ignored", "key-in-wrong-file", "key-in-wrong-file"),
        *("missing-srun", "nccl-debug-invalid", "rendezvous-no-endpoint"),
    ]


def test_an_unexpanded_command_substitution_is_quoted_whole(tmp_path):
    script = tmp_path / "job.sh"
    write(script, f"{HEAD}srun {STATIC} --node_rank '$(cat rank)' a.py")
    (finding,) = (finding for finding in lint(script).findings if finding.rule == "node-rank-unexpanded")
    assert "the literal text $(cat rank) for --node_rank" in finding.message
