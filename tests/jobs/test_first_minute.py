"""The shell code, the paths and the GPUs of a script in a project: each mistake, and the same script without it."""

import json
import os

import pytest

from envkit.api import lint
from envkit.errors import InputError
from tests.support import envkit, succeed, write

HEAD = "#!/bin/bash\n#SBATCH --nodes=1\n#SBATCH --gpus-per-node=4\n"
FIT = "python fit.py"
FOUR = "torchrun --nproc_per_node=4 fit.py"
BOUND = "#!/bin/bash\n#SBATCH -N 1 --ntasks-per-node=4 --gpus-per-task=1\n"
ARRAY = f"{HEAD}#SBATCH --array=0-2\n"
YAML = "echo 'distributed_type: NO\nnum_processes: 4' > a.yaml\n"
# (the finding, a script's commands, text in them, and the replacement that fixes it)
MISTAKES = [
    ("error script-syntax", f"RATE = 3\n{FIT} $RATE", " = ", "="),
    ("error script-syntax", f"export RATE =3\n{FIT}", " =", "="),
    ("warning script-syntax", f'RATE= "3"\n{FIT} $RATE', "= ", "="),
    ("error script-syntax", f"for $a in 1 2; do date; done\n{FIT}", "$a", "a"),
    ("warning script-syntax", f"A=1\nif [ $A==2 ]; then date; fi\n{FIT}", "==", " == "),
    ("warning script-syntax", f'A=(1, 2)\n{FIT} "${{A[@]}}"', "1,", "1"),
    ("warning script-syntax", f"{FIT} \u2013-rate 1", "\u2013", "-"),
    ("error script-syntax", f"cat <<E\na\n  E\n{FIT}", "  E", "E"),
    ("error broken-line-continuation", f"{FIT} a.b=1\n  c.d=2", "1\n", "1 \\\n"),
    ("warning broken-line-continuation", f"{FIT} --rate 1 \\\necho done", " \\", ""),
    ("warning bad-arguments", f"{FIT} --rate 1\\\n--steps 2", "1\\", "1 \\"),
    ("warning bad-arguments", f"{FIT} --data '$SCRATCH/a'", "'", '"'),
    ("error bad-arguments", "python --rate=1 fit.py", "--rate=1", "-u"),
    ("warning bad-arguments", "python -m fit.py", "-m fit.py", "-m fit"),
    (
        "error bad-arguments",
        FOUR.replace("per_node", "per_nodes").replace(
            "torchrun", "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES torchrun"
        ),
        "per_nodes",
        "per_node",
    ),
    ("warning bad-arguments", f"{FOUR} --log a", "fit.py", "-- fit.py"),
    ("error variable-never-set", f"RUN_DIR=a\n{FIT} $RUNS_DIR", "$RUNS_DIR", "$RUN_DIR"),
    ("warning variable-never-set", f"{FIT} $SLURM_JOBNAME", "JOBNAME", "JOB_NAME"),
    ("warning variable-never-set", f"{FIT} $RATE", "$RATE", "${RATE:?}"),
    ("warning variable-never-set", f"B=$RATE/a\nRATE=1\n{FIT} $B", "B=$RATE/a\nRATE=1", "RATE=1\nB=$RATE/a"),
    ("warning variable-misused", f"OUT=a\nmkdir -p OUT\n{FIT} $OUT", "p OUT", "p $OUT"),
    ("warning variable-misused", f"RATE=1\n{FIT} $(RATE)", "(RATE)", "{RATE}"),
    ("warning variable-misused", f"A=(1 2)\nfor a in $A; do {FIT} $a; done", "$A", "${A[@]}"),
    ("warning variable-misused", f"NCCL_DEBUG=INFO\n{FIT}", "NCCL", "export NCCL"),
    ("warning variable-misused", f"SEED_FILE=a\n{FIT}", "a\npython", "a python"),
    ("warning variable-misused", f"RATE=1\n{FIT} --rate 2", "rate 2", "rate $RATE"),
    ("warning variable-misused", f"{ARRAY}A=(1 2)\n{FIT} ${{A[$SLURM_ARRAY_TASK_ID]}}", "0-2", "0-1"),
    ("warning tasks-repeat-work", f"{ARRAY}{FIT} 1", "py 1", "py $SLURM_ARRAY_TASK_ID"),
    ("warning tasks-repeat-work", f"srun -n 4 {FIT}", "-n 4", "-n 1"),
    ("warning array-not-requested", f"#\n{FIT} $SLURM_ARRAY_TASK_ID", "#\n", "#SBATCH -a 1-2\n"),
    ("warning variable-misused", f"RATE=$1\n{FIT} 1", "py 1", "py $RATE"),
    ("warning variable-misused", f"for seed in 1 2; do {FIT} 1; done", "py 1", "py $seed"),
    ("warning variable-never-set", f"FIT_ARGS=a\n{FIT} $ARGS", "$ARGS", "$FIT_ARGS"),
    ("warning script-syntax", f"set -eu\n{FIT} \\\n 1\nS=$?\nexit $S", "-eu", "-u"),
    ("warning broken-line-continuation", f"{FIT} 1 \\\nS=$?\nexit $S", " \\", ""),
    (
        "warning setup-has-no-effect",
        f"module load conda\nconda activate conda activate a\n{FIT}",
        "e conda activate",
        "e",
    ),
    ("warning setup-has-no-effect", f"ml conda\nconda activate $A_HOME/bin/activate\n{FIT}", "/bin/activate", ""),
    ("warning setup-has-no-effect", f"module cuda/12\n{FIT}", "cuda", "load cuda"),
    ("warning setup-has-no-effect", f"module load a\nmodule purge\n{FIT}", "purge", "list"),
    ("warning setup-has-no-effect", f"{FIT}\nsource activate a", FIT, f"source activate a\n{FIT}"),
    ("warning setup-has-no-effect", f"source activate a\nconda deactivate\n{FIT}", "conda deactivate", ""),
    (
        "warning variable-never-set",
        f"set -eu\nexport PYTHONPATH=a:$PYTHONPATH\n{FIT}",
        "$PYTHONPATH",
        "${PYTHONPATH:-}",
    ),
    ("warning variable-never-set", f"set -euo pipefail\nsource ~/.bashrc\n{FIT}", "-euo", "-eo"),
    ("warning variable-misused", f"HEAT=${{HEAT:-1}}\n{FIT} 1", "py 1", "py $HEAT"),
    ("warning variable-never-set", f"RUN=a\n{FIT} $RUN $RUN_log", "$RUN_log", "${RUN}_log"),
    ("warning variable-never-set", f"#!/bin/bash\nMODEL_ARG=a\n{FIT} $MODEL_ARG $MODEL.", "$MODEL.", "."),
    ("warning sbatch-directive-ignored", f"#12SBATCH -t 5\n{FIT}", "#12", "#"),
    ("warning sbatch-option-invalid", f"#SBATCH -e %output\n{FIT}", "%output", "%x"),
    ("warning program-not-found", f"cd ~/\n{FIT}", "cd ~/", ""),
    ("warning file-not-found", f"cd ../$SLURM_SUBMIT_DIR\n{FIT}", "../", ""),
    ("warning bad-arguments", "deepspeed --module tools.convert.py", "convert.py", "convert"),
    ("warning port-in-use", f"{FOUR} &\n{FOUR}\nwait", " fit.py &", " --master_port 1234 fit.py &"),
    (
        "warning port-in-use",
        f"{ARRAY}#SBATCH --gpus-per-node=2\ntorchrun --nproc_per_node=2 fit.py $SLURM_ARRAY_TASK_ID".replace(
            "#SBATCH --gpus-per-node=4\n", ""
        ),
        "run ",
        "run --standalone ",
    ),
    (
        "warning tasks-repeat-work",
        f"{HEAD}srun {FOUR}".replace("nodes=1", "nodes=2"),
        "run torchrun",
        "run torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint a",
    ),
    ("warning file-not-found", f"C=a\nif [ $1 ]; then C=configs/bsae.yaml; fi\n{FIT} $C", "bsae", "base"),
    (
        "warning accelerate-unknown-key",
        f"{YAML}accelerate launch --config_file a.yaml fit.py".replace("NO", "FSDP\nmixed_precision: bfloat16"),
        "bfloat16",
        "bf16",
    ),
    ("warning background-without-wait", f"if [ $1 ]; then\n  srun {FIT} &\nfi", "&", ""),
    ("warning ds-precision-conflict", f"{FIT} --fp16 --bf16 true", "true", "false"),
    ("warning script-syntax", f"A=${{A:localhost}}\n{FIT} $A", ":l", ":-l"),
    ("note variable-never-set", f"set -u\nsource activate a\n{FIT}", "-u", "-e"),
    ("warning variable-misused", f"RATE=$1\necho $RATE\n{FIT} 1", "py 1", "py $RATE"),
    ("warning bad-arguments", f"srun python\n{FIT}", "python\n", "python --version\n"),
    ("warning file-not-found", f"A=$(python configs/convert.py)\n{FIT} $A", "configs", "tools"),
    ("warning broken-line-continuation", f"date\n --wait: how long to wait\n{FIT}", " --wait", "# --wait"),
    ("warning script-syntax", f"{FIT}\necho done\nS=$?\nexit $S", "echo done\n", ""),
    ("warning broken-line-continuation", f'{FIT} \\\n  a\n  "$@"', "a\n", "a \\\n"),
    ("warning program-not-found", f'C="{FIT}"\nsrun "$C"', 'srun "$C"', "srun $C"),
    ("warning bad-arguments", "accelerate launch --num_proc 4 fit.py", "proc ", "processes "),
    ("warning background-without-wait", f"{FIT} &\ndate", "date", "wait"),
    ("warning program-not-found", f"modul load a\n{FIT}", "modul", "module"),
    ("error program-not-found", "python fitt.py", "fitt", "fit"),
    ("error program-not-found", "python fit", "fit", "fit.py"),
    ("error program-not-found", "python tools/absent.py", "absent", "convert"),
    ("error program-not-found", "cd tools\nbash nodde.sh", "nodde", "node"),
    ("error program-not-found", "python fitt.py", "python", "cp a fitt.py\npython"),
    ("error program-not-found", 'python "~/fit.py"', '"~/fit.py"', "fit.py"),
    ("warning program-not-found", "python convert.py", "python", "cd tools\npython"),
    ("warning program-not-found", "python -m tools.converter", "converter", "convert"),
    ("warning program-not-found", "python /far/away/tuner/fitt.py", "fitt", "fit"),
    ("warning program-not-found", "tools/node.sh", "tools", "bash tools"),
    ("error file-not-found", f"{FOUR} --deepspeed configs/zero2.json", "zero2", "zero3"),
    ("warning file-not-found", f"{FIT} --config configs/bsae.yaml", "bsae", "base"),
    ("warning file-not-found", f"{FIT} --config ../configs/base.yaml", "../", ""),
    ("warning file-not-found", f"{FIT} --data configs/base.yml", "--data", "--output"),
    ("warning file-not-found", f"source venv/bin/activate\n{FIT}", "source", "python -m venv venv\nsource"),
    ("warning file-not-found", f"source /far/away/bin/activate\n{FIT}", "/far/away", "$SCRATCH"),
    ("error file-not-found", f"source HERE/envs/a/bin/activate\n{FIT}", "envs/a", "envs/b"),
    ("error file-not-found", f"apptainer exec --nv HERE/a.sif {FIT}", "a.sif", "envs/b.sif"),
    ("warning file-not-found", f"{FIT} > logs/a.txt", "python", "mkdir -p logs\npython"),
    ("warning file-not-found", f'cd "$(dirname "$0")"\n{FIT}', '$(dirname "$0")', "$SLURM_SUBMIT_DIR"),
    ("error more-procs-than-gpus", f"export CUDA_VISIBLE_DEVICES=0\n{FOUR}", "=0", "=0,1,2,3"),
    ("error more-procs-than-gpus", f"export CUDA_VISIBLE_DEVICES=0\n{FOUR}", "torchrun", "srun torchrun"),
    (
        "error more-procs-than-gpus",
        f"{BOUND}srun bash -c 'LOCAL_RANK=$SLURM_LOCALID python fit.py'",
        "task=1",
        "node=4",
    ),
    ("error more-procs-than-gpus", f"{BOUND}srun -n 1 {FOUR}", "-n 1", "-n 1 --gpus-per-task=4"),
    ("warning more-procs-than-gpus", f"{FIT} --num_gpus 8", "gpus 8", "gpus 4"),
    ("error accelerate-process-count", f"{YAML}accelerate launch --config_file a.yaml fit.py", "NO", "MULTI_GPU"),
    ("warning gpu-outside-job", f"CUDA_VISIBLE_DEVICES=5 {FIT}", "=5", "=3"),
    ("warning too-few-cpus", f"#SBATCH -c 2\n{FOUR}", "-c 2", "-c 16"),
    ("warning gpus-left-idle", f"#!/bin/sh\n#SBATCH -N 2\n{FIT}", "-N 2", "-N 1"),
    ("warning gpu-not-requested", f"#!/bin/sh\n#SBATCH --mem=9G\n{FIT} --device cuda", "9G", "9G -G 1"),
]


@pytest.fixture(autouse=True)
def files(project):
    write(project / "fit.py", "import os\nprint(os.getenv('SEED_FILE'))\n")
    for name in ("tools/convert.py", "tools/node.sh", "configs/base.yaml", "../envs/b/bin/activate", "../envs/b.sif"):
        write(project / name, "# A file.\n")
    write(project / "configs/zero3.json", '{"train_batch_size": "auto"}')


@pytest.mark.parametrize(("problem", "commands", "wrong", "right"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_a_mistake_and_its_correction(project, problems, problem, commands, wrong, right):
    script = (commands if commands.startswith("#!") else HEAD + commands).replace("HERE", str(project.parent))
    assert problems(script) == [problem]
    assert problems(script.replace(wrong, right)) == []


@pytest.mark.parametrize(
    ("commands", "line"),
    [
        ('A="x \\\n  y\nB="z"\ndate', 4),
        ("A='x\nB='z'\ndate", 4),
        ('A="x\ny"\necho "z\ndate', 6),
        ("for a in 1; do\n  if true; then\n    date\n  fi\ndate", 4),
        ("for a in 1; do\n  for b in 2; do\n    date \\\n  done\ndone", 5),
        ("date\nfi", 5),
        ("date\nA=<your path>\ndate", 5),
    ],
)
def test_what_bash_refuses_is_an_error_at_the_line_to_correct(project, commands, line):
    report = lint(write(project / "job.sh", HEAD + commands))
    assert [(found.rule, found.line) for found in report.findings if found.severity == "error"] == [
        ("script-syntax", line)
    ]


@pytest.mark.parametrize(
    "commands",
    [
        "shopt -s extglob\nls !(a)",
        "A=$((10#$SLURM_JOB_ID))\necho $A",
        "exit\npython absent.py",
        "if [ -f setup.sh ]; then source setup.sh; fi",
        "conda env remove -p $CONDA_PREFIX --yes",
        " && ".join(["date"] * 100),
        "source ~/.bashrc\nsource activate a",
    ],
)
def test_working_idioms_are_quiet(problems, commands):
    assert problems(HEAD + commands) == []


def test_what_may_never_run_as_it_stands_is_only_a_warning(problems):
    assert problems(f"{HEAD}exit 0\nnotes (old") == ["warning script-syntax"]
    assert set(problems(f"{HEAD}{{% if a %}}\npython fitt.py (\n")) == {
        "warning script-syntax",
        "warning program-not-found",
    }


def test_words_are_expanded_as_bash_expands_them(project):
    """The same text is given to the real bash, and to lint as the name of a program."""
    setup = "a=x; b='y z'; c=(1 2); e=; n=3\n"
    for word in ["$a/$a.pt", '"$b"_$a', r"\$a'$a'", "${e:-$a}", "${c[1]}${#c[@]}", "$((n * 2))", '"a\\"b"', "p\\\nq"]:
        expected = succeed("bash", "-c", f"{setup}printf %s {word}")
        report = lint(write(project / "job.sh", f"{HEAD}{setup}python {word} \\\n --rate 1"))
        assert f"python {expected} (" in report.checks[1].detail


@pytest.mark.parametrize(
    ("usual", "slip", "variant"),
    [
        ("#SBATCH -p CPUQ", "#SBATCH -p CPU", "#SBATCH -p debug"),
        ("ml a\nconda activate tuner", "ml a\nconda activate tunre", "ml a\nconda activate tuner2"),
        ("cd $WORK/projects/tuner", "cd $WORK/project/tuner", "cd $WORK/projects/tuner/tools"),
    ],
)
def test_a_name_that_the_other_jobs_spell_differently(project, problems, usual, slip, variant):
    for name in ("a.sh", "b.sh"):
        write(project / name, HEAD + usual)
    assert problems(HEAD + slip) == ["warning differs-from-other-jobs"]
    assert problems(HEAD + variant) == problems(HEAD + usual) == []


def test_a_script_for_another_machine_is_not_drowned(project):
    paths = "source /far/env/bin/activate\nsource /far/a.sh\ncd /far/work\napptainer exec --nv /far/a.sif python run.py"
    (project / "fit.py").unlink()
    (project / "tools/convert.py").unlink()
    report = lint(write(project / "job.sh", HEAD + paths))
    assert report.findings == () and [check.name for check in report.checks if check.status == "skipped"] == [
        "program",
        "paths",
    ]


@pytest.mark.parametrize("text", ["$(" * 20_000, "$(" * 20_000 + ")" * 20_000, "A=" + "${A:-" * 99 + "}" * 99])
def test_deep_nesting_is_refused(project, text):
    with pytest.raises(InputError, match="60 levels of nesting"):
        lint(write(project / "job.sh", HEAD + text))


@pytest.mark.parametrize("output_format", ["text", "json", "markdown", "junit", "github"])
def test_no_secret_is_shown(project, output_format):
    script = (
        "#!/bin/bash\n#SBATCH -N 2\nsource keys.env\n"
        f"WANDB_KEY=first0secret0value torchrun --nnodes 2 fit.py -p {'x' * 235} --hub_token second0secret0value \\\n"
        "  --password \\\n  third0secret0value $API_TOKEN\npython $API_TOKEN.py"
    )
    write(project / "keys.env", "API_TOKEN=fourth0secret0value\n")
    run = envkit("lint", write(project / "job.sh", script), "--format", output_format, cwd=project)
    assert run.status == 1 and "missing-srun" in run.out and "0secret" not in run.out and "second0" not in run.out


def test_a_folder(project):
    write(project / "jobs/train", f"{HEAD}bash tools/worker.sh")
    write(project / "tools/worker.sh", "torchrun --nproc_per_node=8 fit.py")
    write(project / "jobs/local.sh", "python fitt.py --rate 1")
    write(project / "configs/ds.json", '{"zero_optimization": {"stge": 1}}')
    write(project / "configs/acc.yaml", "distributed_type: NO\na: [")
    for other in ("README.md", "venv/job.sh", ".cache/job.sh"):
        write(project / other, f"{HEAD}python fitt.py")
    write(project / "venv/pyvenv.cfg", "")
    report = json.loads(envkit("lint", ".", "--format", "json", cwd=project).out)
    assert sorted((finding["file"], finding["rule"]) for finding in report["findings"]) == [
        ("configs/ds.json", "ds-unknown-key"),
        ("jobs/local.sh", "program-not-found"),
        ("tools/worker.sh", "more-procs-than-gpus"),
    ]
    assert any("configs/acc.yaml" in (check["reason"] or "") for check in report["checks"])
    run = envkit("lint", project / ".git")
    assert run.status == 2 and "holds no job script" in run.err


def test_annotations_for_github(project):
    write(project / "a,b.sh", f"{HEAD}python fitt.py\nsrun '%0A::error::x'")
    run = envkit("lint", project / "a,b.sh", "--format", "github", cwd=project)
    annotation, notice, verdict = run.out.splitlines()
    assert annotation == (
        "::error file=a%2Cb.sh,line=4,title=program-not-found::"
        "The program fitt.py was not found.%0Afix: did you mean fit.py?"
    )
    assert (
        notice.startswith("::notice title=launch not checked::") and "%250A" in notice and verdict.startswith("FAILED")
    )


@pytest.mark.parametrize(
    ("request_", "launch", "expected"),
    [
        ("--ntasks-per-node=4", "srun", []),
        ("--ntasks=4", "srun", ["warning rendezvous-timeout"]),
        ("--ntasks-per-node=4", "", ["warning rendezvous-timeout"]),
        ("--ntasks-per-node=1", "srun", ["warning gpus-left-idle"]),
        ("--ntasks-per-node=1", "SLURM_JOB_NAME=bash", []),
    ],
)
def test_lightning_needs_a_task_for_each_gpu(project, problems, request_, launch, expected):
    write(project / "fit.py", "import lightning\nlightning.Trainer()\n")
    assert problems(f"{HEAD}#SBATCH {request_}\n{launch} {FIT}") == expected


def test_the_only_job_that_activates_no_environment(project, problems):
    write(project / "a.sh", f"{HEAD}source activate tuner\n{FIT}")
    assert problems(HEAD + FIT) == []
    write(project / "b.sh", f"{HEAD}source activate tuner\n{FIT}")
    assert problems(HEAD + FIT) == ["warning differs-from-other-jobs"]


def test_bash_code_under_sh_matters_where_sh_is_dash(problems):
    script = f"{HEAD}A=(1 2)\n{FIT} ${{A[1]}}"
    is_dash = os.path.realpath("/bin/sh").endswith("dash")
    assert problems(script.replace("bash", "sh")) == (["warning script-syntax"] if is_dash else [])
    assert problems(script) == []


def test_an_option_that_a_program_with_an_unreadable_parser_never_mentions(project, problems):
    options = "".join(f"parser.add_argument('--{name}')\n" for name in ("rate", "steps", "data"))
    write(project / "fit.py", f"import argparse\nparser = argparse.ArgumentParser()\n{options}parser.parse_args(a())\n")
    assert problems(f"{HEAD}{FIT} --rate 1 --corpus a") == ["warning bad-arguments"]
    assert problems(f"{HEAD}{FIT} --rate 1 --data a") == []


def test_every_bad_value_is_reported_at_once_also_by_a_subclass_of_the_parser(project):
    code = "import argparse\nclass Parser(argparse.ArgumentParser):\n    def extra(self): pass\nparser = Parser()\n"
    write(project / "fit.py", f"{code}parser.add_argument('--steps', type=int)\nparser.parse_args()\n")
    [finding] = lint(write(project / "job.sh", f"{HEAD}{FIT} --steps 0.5 --fast")).findings
    assert "invalid int value: '0.5'; unrecognized arguments: --fast" in finding.message
