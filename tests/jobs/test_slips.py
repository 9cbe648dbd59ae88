"""Slips in shell code and in commands: each one, the same script without it, and what the real programs do."""

import subprocess

import pytest

from envkit.api import lint
from tests.support import write

HEAD = "#!/bin/bash\n#SBATCH --nodes=1\n"
FIT = "python fit.py"
SYNTAX, MISUSED, UNSET = "warning script-syntax", "warning variable-misused", "warning variable-never-set"
SETUP, ARGUMENTS, OPTION = "warning setup-has-no-effect", "warning bad-arguments", "warning sbatch-option-invalid"
CUT, ADDRESS = "warning broken-line-continuation", "warning master-unreachable"
# (the finding, commands that bash can run, text in them, and the replacement that fixes it)
IN_BASH = [
    (SYNTAX, "set -e\nn=0\n((n++))\necho $n", "((n++))", "n=$((n + 1))"),
    (SYNTAX, "set -e\nread -r -d '' A <<E\na\nE\necho $A", "<<E", "<<E || true"),
    (SYNTAX, 'set -eo pipefail\nA=$(ls a* | head -1)\nif [ -z "$A" ]; then echo none; fi', "-1)", "-1 || true)"),
    (SYNTAX, "set -eo pipefail\nyes | head -1\necho a", "-eo pipefail", "-e"),
    (SYNTAX, "#\nfalse | tee a.log\nS=$?\necho $S", "#\n", "set -o pipefail\n"),
    (SYNTAX, "{{\necho a\n}}", "{{\necho a\n}}", "{\necho a\n}"),
    (SYNTAX, "A=b --c\nexport A; echo $A", "b --c", '"b --c"'),
    (SYNTAX, "N=2\nfor i in {1..$N}; do echo $i; done", "{1..$N}", "$(seq $N)"),
    (SYNTAX, 'for a in "b c"; do echo $a; done', '"b c"', "b c"),
    (SYNTAX, "set -- 1 2 3 4 5 6 7 8 9 a\nexport B=$10\necho $B", "$10", "${10}"),
    (SYNTAX, 'readarray -td , A <<< "a,b"\necho "${A[1]}."', "readarray -td , A", "IFS=, read -r -a A"),
    (SYNTAX, "set -- -a b\nwhile getopts a o; do case $o in\n a) echo $OPTARG;;\nesac; done", "a o", "a: o"),
    (SYNTAX, "set -- -b\nwhile getopts a o; do case $o in\n b) echo b;;\nesac; done", "a o", "ab o"),
    (SYNTAX, "if false; then\n  ls \\\nelse\n  echo a\nfi", " \\", ""),
    (SYNTAX, "set -- a\nexport B=${1:/data}\necho $B", ":/", ":-/"),
    (MISUSED, "set -- 1\nN=$1\nN=2\nseq $N", "N=2\n", ""),
    (SYNTAX, 'declare -a seeds=(1, 2)\necho "${seeds[@]}"', ",", ""),
    (SYNTAX, 'A=("a" "b", "c")\necho "${A[@]}"', ",", ""),
    (SYNTAX, 'bash -c "\necho "a b"\necho c\n"', '"a b"', "a b"),
    (SYNTAX, "nice A=1 printenv A", "nice A=1", "A=1 nice"),
    (UNSET, 'set -u\nif [ -z "$RATE" ]; then echo none; fi', "$RATE", "${RATE:-}"),
    (UNSET, "RUN_PATH=a\nmkdir -p $RUN_PATH\nls -d ./$RUN_PATNH", "PATNH", "PATH"),
    (MISUSED, "A=2\nB=3\nseq $(A*B)", "$(A*B)", "$((A*B))"),
    (MISUSED, "RATE=1\nbash -c 'seq 0$RATE'", "RATE=1", "export RATE=1"),
]
OTHERS = [
    (SYNTAX, "run-name=a", "-", "_"),
    (SYNTAX, "mv logs/%j.out old/", "%j", "$SLURM_JOB_ID"),
    (SYNTAX, f"{FIT} --data /path/to/data", "/path/to", "$SCRATCH"),
    (SYNTAX, f'{FIT} --data "/project/<group>/data"', "<group>", "vision"),
    ("warning program-not-found", f"Train the model\n{FIT}", "Train", "# Train"),
    ("warning program-not-found", f"srun A=1 {FIT}", "srun A=1", "A=1 srun"),
    (CUT, f"srun --ntasks=1\n{FIT}", "=1\n", "=1 "),
    (CUT, f'{FIT} \\\n  # --fast \\\n  "$@"', "  # --fast \\\n", ""),
    (CUT, f'A=1\n{FIT} \\\n  "$A" \\\nS=$?\nexit $S', '" \\', '"'),
    (SETUP, "conda env install -p a", "install", "create"),
    (SETUP, "module load >/dev/null", "load", "load cuda"),
    (ARGUMENTS, f"date | {FIT} 2>a.log --rate 1 --rate 2", "--rate 2", "--steps 2"),
    (ADDRESS, f"export MASTER_ADDR=$(hostname -I)\n{FIT}", "-I", "-I | cut -d ' ' -f 1"),
    (ADDRESS, f"export MASTER_ADDR=${{SLURM_SUBMIT_HOST}}\n{FIT}", "${SLURM_SUBMIT_HOST}", "$(hostname)"),
    (MISUSED, f'SIZE="--depth 2"\nRUN_DIR=runs/a$SIZE\n{FIT} --out $RUN_DIR', "$RUN_DIR", '"$RUN_DIR"'),
    ("warning file-not-found", f"mkdir /lus/a/b/c\n{FIT} -o ./lus/a/b/c", "./lus", "/lus"),
    (CUT, f"{FIT} \\\n  --fast\n  > a.log", "--fast", "--fast \\"),
    (MISUSED, f"for i in 1 2; do {FIT} --name {{i}} > $i.log; done", " {i}", " ${i}"),
    (MISUSED, f'#SBATCH -a 0-3\n{FIT} $(sed -n "${{SLURM_ARRAY_TASK_ID}}p" names)', "0-3", "1-4"),
    (SYNTAX, f"{FIT} --name %1", "%", "$"),
    (SETUP, "PyTorch/2.1.2-foss-2023a", "Py", "module load Py"),
    (
        "warning file-not-found",
        'F=$(readlink -f "$0")\ncd "$(dirname $F)"',
        '$(readlink -f "$0")',
        "$SLURM_SUBMIT_DIR/a",
    ),
    (SYNTAX, f"SBATCH --gres=gpu:1\n{FIT}", "SBATCH", "#SBATCH"),
    (OPTION, f"#SBATCH --account=YOUR_ACCOUNT\n{FIT}", "YOUR_ACCOUNT", "vision"),
    (SETUP, "module laod cuda", "laod", "load"),
    (SETUP, "pip install deepseed", "deepseed", "deepspeed"),
    (SETUP, "pip install sklearn", "sklearn", "scikit-learn"),
    (SETUP, "pip install numpy=1.26", "=1.", "==1."),
    (SETUP, "git clone https://git.example/a/tools.git\ncd helpers", ".git\n", ".git helpers\n"),
    (ARGUMENTS, "accelerate launch", "launch", "launch fit.py"),
    (ARGUMENTS, "torchrun --nproc_per_node=1--standalone fit.py", "1--", "1 --"),
    (ARGUMENTS, f'{FIT} --out"runs/a"', '"runs', ' "runs'),
    (ARGUMENTS, f"{FIT} --rate = 1", " = ", "="),
    (ARGUMENTS, f"{FIT} ---rate 1", "---", "--"),
    (ARGUMENTS, f"{FIT} --rate 1 --rate 2", "--rate 2", "--steps 2"),
    (ARGUMENTS, f"{FIT} --data=~/a", "~", "$HOME"),
    (ARGUMENTS, f"{FIT} -optim.rate 1", " -o", " --o"),
    (ARGUMENTS, "torchrun --nproc_per_node=6 fit.py --tensor-model-parallel-size 4", "=6", "=8"),
    (MISUSED, f'RATE="--rate 1"\n{FIT} 1', "py 1", "py $RATE"),
    (MISUSED, f'SEED=1\necho "seed $SEED"\n{FIT} 2', "py 2", "py $SEED"),
    (MISUSED, f"#SBATCH -a 0-1\nA=(a b c)\n{FIT} ${{A[$SLURM_ARRAY_TASK_ID]}}", "0-1", "0-2"),
    (UNSET, f"SCRIPT_DIR=a\n{FIT} $CURRENT_DIR", "$CURRENT", "$SCRIPT"),
    (UNSET, f"#SBATCH --mem=9G\n{FIT} $SLURM_CPUS_PER_TASK", "--mem=9G", "-c 4"),
    ("warning variable-has-no-effect", f"export PYTHONPAHT=a\n{FIT}", "PAHT", "PATH"),
    ("warning variable-has-no-effect", f"srun --export=ALL,NCLL_DEBUG {FIT}", "NCLL", "NCCL"),
    (OPTION, f"#SBATCH -J run-%j\n{FIT}", "-J", "-o"),
    (OPTION, f"#SBATCH --gres=h100:1\n{FIT}", "=h", "=gpu:h"),
    ("warning sbatch-directive-ignored", f"#SBTAHC -c 2\n{FIT}", "SBTAHC", "SBATCH"),
    ("warning sbatch-unit-missing", f"#SBATCH -t 00:01:00\n{FIT}", "00:01", "01:00"),
    ("warning file-not-found", f"#SBATCH -o %j/out.txt\n{FIT}", "%j/out", "%j"),
    ("warning output-shared", f"#SBATCH -a 0-3 -o a.out\n{FIT} $SLURM_ARRAY_TASK_ID", "a.out", "%a.out"),
    ("warning output-shared", f"for s in 1 2; do {FIT} --seed $s --output a.csv; done", "a.csv", "$s.csv"),
    (
        "warning output-shared",
        f"{FIT} --seed 1 --output a.csv\n{FIT} --seed 2 --output a.csv",
        "2 --output a",
        "2 --output b",
    ),
]


@pytest.fixture(autouse=True)
def program(project):
    write(project / "fit.py", "print()\n")


@pytest.mark.parametrize(("problem", "commands", "wrong", "right"), IN_BASH + OTHERS)
def test_a_slip_and_its_correction(problems, problem, commands, wrong, right):
    assert problems(HEAD + commands) == [problem]
    assert problems(HEAD + commands.replace(wrong, right)) == []


@pytest.mark.parametrize(("problem", "commands", "wrong", "right"), IN_BASH)
def test_the_correction_changes_what_bash_does(problem, commands, wrong, right):
    runs = [
        subprocess.run(["bash", "-c", text], capture_output=True, timeout=30, check=False)
        for text in (commands, commands.replace(wrong, right))
    ]
    assert runs[1].returncode == 0
    assert (runs[0].stdout, runs[0].stderr) != (runs[1].stdout, runs[1].stderr)


@pytest.mark.parametrize(
    "commands",
    [
        f'A=${{A:-~/a}}\n{FIT} "$A"',
        "module load 2>/dev/null apptainer || true",
        "command -v apptainer || module load 2>/dev/null apptainer || true",
        "set -e\ncat > other.sh <<'E'\nn=0\n((n++))\nE",
        "cat > other.sh <<'E'\nset -e\nE\nn=0\n((n++))\necho $n",
        "bash -c '\nset -e\ndate\n'\nn=0\n((n++))\necho $n",
        f'FLAGS="--threads 4" \\\n  {FIT}',
        "uv run fit.py",
        f"bash -c '\n{FIT} \"$@\"' job 'two\nlines'",
        f"export MASTER_ADDR=$SLURM_JOB_NODELIST\n{FIT}",
        f"MASTER_ADDR=$(hostname -I)\nexport MASTER_ADDR=${{MASTER_ADDR%% *}}\n{FIT}",
        f'DATA_PATH="$SCRATCH/a $SCRATCH/b"\n{FIT} $DATA_PATH',
        f"HOSTS=a\n{FIT} $HOSTS $HOST",
        f"# sbatch --cpus-per-task=4 job.sh\n{FIT} $SLURM_CPUS_PER_TASK",
        f"for s in 1 2; do {FIT} --seed $s --output_dir runs; done",
        "pip install torch torchx transformers==4.46",
        'for pair in "a --fast"; do echo $pair; done',
    ],
)
def test_what_is_meant_is_quiet(problems, commands):
    assert problems(HEAD + commands) == []


@pytest.mark.parametrize(
    ("problem", "commands", "wrong", "right"),
    [
        (ADDRESS, "export MASTER_ADDR=$SLURM_JOB_NODELIST", "$SLURM_JOB_NODELIST", "$(hostname)"),
        (ADDRESS, "export MASTER_ADDR=$(scontrol show hostnames)", "names", "names | head -n 1"),
        ("warning sbatch-directive-ignored", "#SBATCH --ntasks=1", "ntasks", "ntasks-per-node"),
    ],
)
def test_a_slip_in_a_job_on_two_nodes(problems, problem, commands, wrong, right):
    head = HEAD.replace("=1", "=2")
    assert problems(head + commands) == [problem]
    assert problems(head + commands.replace(wrong, right)) == []


def test_a_task_of_an_array_is_a_job_even_with_no_directive(problems):
    text = f"#!/bin/bash\nmkdir -p $target\n{FIT} ${{SLURM_ARRAY_TASK_ID}}"
    assert problems(text) == [UNSET]
    assert problems(text.replace("${SLURM_ARRAY_TASK_ID}", "1")) == []


@pytest.mark.parametrize(
    ("commands", "status"),
    [
        (f"{FIT}\nlm_eval --model hf --tasks a --device cuda", "passed"),
        ("lm_eval --model hf --tasks a --device cuda", "skipped"),
        ("pyinstrument fit.py", "passed"),
    ],
)
def test_evaluators_and_profilers(project, commands, status):
    report = lint(write(project / "job.sh", HEAD + commands))
    assert [check.status for check in report.checks if check.name == "launch"] == [status]


def test_a_directive_that_the_submitting_script_may_replace(project, problems):
    text = f"{HEAD}#SBATCH -p $QUEUE\n{FIT}"
    assert problems(text) == ["error sbatch-variable-in-directive"]
    write(project / "submit.sh", "sbatch -p long job.sh")
    assert problems(text) == ["warning sbatch-variable-in-directive"]


def test_a_placeholder_between_hash_signs(problems):
    assert problems(f"{HEAD}#SBATCH --array=0-##count##\n{FIT}") == [OPTION]


def test_a_tilde_in_a_quoted_default_stays(problems):
    assert problems(f'{HEAD}{FIT} "${{A:-~/a}}"') == [ARGUMENTS]


@pytest.mark.parametrize(
    ("problem", "commands", "wrong", "right"),
    [
        (OPTION, "sbatch --time=1:00:00:00 run.sh a", "1:00:00:00", "1:00:00"),
        ("error file-not-found", "ID=$(sbatch ./jobs/rnu.sh a)", "rnu", "run"),
        (ARGUMENTS, "sbatch run.sh a --time=5", "run.sh a --time=5", "--time=5 run.sh a"),
        (ARGUMENTS, "sbatch run.sh", "run.sh", 'run.sh "$A"'),
        (MISUSED, "sbatch --export=ALL,SEEDS=1,2 run.sh a", "1,2", "1"),
        (MISUSED, "sbatch --export=ALL,RATE=1 run.sh a", "RATE", "SEEDS"),
        (MISUSED, "ID=$(sbatch run.sh a)\nsbatch -d afterok:$ID run.sh b", "(sbatch", "(sbatch --parsable"),
    ],
)
def test_a_script_that_submits_jobs(project, problems, problem, commands, wrong, right):
    for name in ("run.sh", "jobs/run.sh"):
        write(project / name, f"{HEAD}{FIT} $1 $SEEDS")
    assert problems(f"#!/bin/bash\n{commands}") == [problem]
    assert problems(f"#!/bin/bash\n{commands.replace(wrong, right)}") == []


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("variable", "option"),
    [
        ("SLURM_CPUS_PER_TASK", "--cpus-per-task=2"),
        ("SLURM_NTASKS_PER_NODE", "--ntasks-per-node=1"),
        ("SLURM_GPUS", "--gpus=1"),
        ("SLURM_GPUS_PER_NODE", "--gpus-per-node=1"),
        ("SLURM_GPUS_PER_TASK", "--ntasks=1 --gpus-per-task=1"),
        ("SLURM_CPUS_PER_GPU", "--gres=gpu:1 --cpus-per-gpu=1"),
    ],
)
def test_lint_knows_when_the_real_slurm_sets_a_variable(slurm, tmp_path, variable, option):
    for request, is_set in (("--gres=gpu:1", False), (option, True)):
        script = write(tmp_path / "job.sh", f"{HEAD}#SBATCH {request}\nseq 0${variable}\n")
        assert bool(slurm.sbatch(script)[1].strip()) == is_set == (not lint(script).findings)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("options", "command", "printed"),
    [
        ("--nodes=2 --ntasks=1", "printenv SLURM_JOB_NUM_NODES", "1"),
        ("--job-name=run-%j", "printenv SLURM_JOB_NAME", "run-%j"),
        ("--export=ALL,SEEDS=1,2", "printenv SEEDS", "1"),
    ],
)
def test_the_real_slurm_does_what_a_warning_says(slurm, tmp_path, options, command, printed):
    script = write(tmp_path / "job.sh", f"#!/bin/bash\n#SBATCH {options}\n{command}\n")
    assert slurm.sbatch(script)[1].strip() == printed
    assert lint(write(tmp_path / "submit.sh", f"sbatch {options} job.sh")).findings or lint(script).findings
