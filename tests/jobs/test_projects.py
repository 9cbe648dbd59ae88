"""Mistakes that show only beside the rest of a project: its folders, its other job scripts and its programs."""

import pytest

from envkit.api import lint
from tests.support import write

HEAD = "#!/bin/bash\n#SBATCH --nodes=1\n"
HERE = '"$(cd "$(dirname "${BASH_SOURCE[0]}")" &>/dev/null && pwd)"'


def found_in(path, text):
    return [finding.rule for finding in lint(write(path, text)).findings]


@pytest.mark.parametrize(
    ("rule", "text", "wrong", "right"),
    [
        ("program-not-found", f"D={HERE}\npython $D/src/fit.py", "$D/", "$D/../"),
        ("file-not-found", "source $(dirname $(realpath $0))/../env.sh", "/..", ""),
        ("program-not-found", "cd $(git rev-parse --show-toplevel)\npython src/fti.py", "fti", "fit"),
        ("program-not-found", f"{HEAD}cd $WORK/tuner\npython fit.py", "fit", "src/fit"),
        ("program-not-found", f"{HEAD}cd $WORK/copy\npython fit.py", "copy", "copy/src"),
        ("program-not-found", f"{HEAD}python /src/fit.py", "/src", "src"),
        ("file-not-found", f"{HEAD}python src/fit.py --data scratch/me/data", " scratch", " /scratch"),
        ("file-not-found", f"{HEAD}source env.sh\npython src/fit.py", "env.sh", "jobs/env.sh"),
        ("file-not-found", f"{HEAD}python src/fit.py --data $DATA/wiki_for_training.txt", "wiki_", "wiki1m_"),
        ("file-not-found", f"{HEAD}conda env create -f jobs/evn.yml", "evn", "env"),
        ("program-not-found", "ray job submit -- python src/fti.py", "fti", "fit"),
        ("program-not-found", "uv run --extra gpu -m src.fti", "fti", "fit"),
    ],
)
def test_a_path_and_its_correction(project, rule, text, wrong, right):
    for name in ("src/fit.py", "jobs/env.sh", "jobs/env.yml"):
        write(project / name, "# It needs wiki1m_for_training.txt\n")
    assert found_in(project / "jobs/job.sh", text) == [rule]
    assert found_in(project / "jobs/job.sh", text.replace(wrong, right)) == []


def test_a_package_with_the_projects_name_is_not_a_copy_of_it(project):
    write(project / "tuner/fit.py", "print()")
    assert found_in(project / "job.sh", f"{HEAD}cd $WORK\npython tuner/fit.py") == []


def test_a_line_that_was_forgotten_in_a_copy(project):
    write(project / "fit.py", "print()")
    text = f"{HEAD}python fit.py \\\n --model MODEL \\\n --name NAME"
    for size in ("small", "base"):
        write(project / f"fit_{size}.sh", text.replace("MODEL", size).replace("NAME", size))
    large = text.replace("NAME", "large")
    assert found_in(project / "fit_large.sh", large.replace("MODEL", "small")) == ["left-from-copy"]
    assert found_in(project / "fit_large.sh", large.replace("MODEL", "large")) == []


def test_a_copy_that_keeps_the_size_of_its_original(project):
    write(project / "fit.py", "print()")
    text = f"{HEAD}python fit.py \\\n --model llama-7b \\\n --steps "
    write(project / "fit_7b.sh", f"{text}1")
    assert found_in(project / "fit_13b.sh", f"{text}2") == ["left-from-copy"]
    assert found_in(project / "fit_13b.sh", f"{text}2 --teacher llama-13b") == []


def test_a_variable_that_the_other_jobs_spell_differently(project):
    text = f"{HEAD}source $SITE_HOME/env.sh\nmkdir $RESULTS_FOLDER"
    write(project / "other.sh", text)
    assert "variable-never-set" in found_in(project / "job.sh", text.replace("SULT", "SUTL"))
    assert "variable-never-set" not in found_in(project / "job.sh", text)


def test_a_copy_that_was_never_changed(project):
    write(project / "fit.py", "print()")
    write(project / "fit.sh", f"{HEAD}python fit.py")
    assert found_in(project / "fit_lora.sh", f"{HEAD}python fit.py") == ["left-from-copy"]
    assert found_in(project / "fit_lora.sh", f"{HEAD}python fit.py --lora") == []


@pytest.mark.parametrize("line", ["#SBATCH -o NAME.out", "OUT_DIR=runs/NAME"])
def test_a_copy_that_writes_over_its_original(project, line):
    write(project / "fit.py", "print()")
    text = f"{HEAD}{line}\npython fit.py ${{OUT_DIR:-}}"
    write(project / "fit.sh", text.replace("NAME", "fit"))
    assert found_in(project / "fit_lora.sh", text.replace("NAME", "fit") + " --lora") == ["output-shared"]
    assert found_in(project / "fit.sh", text.replace("NAME", "fit")) == []
    assert found_in(project / "fit_lora.sh", text.replace("NAME", "fit_lora") + " --lora") == []


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("#SBATCH -A vision", ""),
        ("#SBATCH -p long", ""),
        ("#SBATCH --gres=gpu:1", ""),
        ("export PYTHONPATH=.", ""),
        ("module load cuda", "# module load cuda"),
        ("#SBATCH --reservation=day-two", "#SBATCH --reservation=day_two"),
        ("source activate vision", "source activate base"),
    ],
)
def test_a_line_that_the_other_jobs_have(project, usual, odd):
    write(project / "fit.py", "print()")
    for name in "abc":
        write(project / f"{name}.sh", f"{HEAD}{usual}\npython fit.py")
    assert found_in(project / "job.sh", f"{HEAD}{odd}\npython fit.py") == ["differs-from-other-jobs"]
    assert found_in(project / "job.sh", f"{HEAD}{usual}\npython fit.py") == []


def test_a_variable_that_only_a_later_script_sets(project):
    write(project / "run.sh", "job_name=$1\nmkdir $job_name")
    text = f"{HEAD}jobname=a\nsource run.sh $job_name"
    assert found_in(project / "job.sh", text) == ["variable-never-set"]
    assert found_in(project / "job.sh", text.replace("jobname", "job_name")) == []


SETTINGS = "c.optim.rate, c.optim.decay, c.data.path, c.data.size, c.model.depth, c.model.width"
GIVEN = "optim.decay=1 data.path=a data.size=1 model.depth=1 model.width=1"
PARSER = "import own\nparser = own.Parser()\nparser.add_argument('--log-dir')\n"


@pytest.mark.parametrize(
    ("rule", "source", "wrong", "right"),
    [
        ("bad-arguments", f"print({SETTINGS})", f"{GIVEN} optim.speed=1", f"{GIVEN} optim.rate=1"),
        ("bad-arguments", f"{PARSER}f(logdir=1)", "--logdir a", "--log-dir a"),
        ("bad-arguments", "TrlParser()", "--lr_scheduler a", "--lr_scheduler_type a"),
        ("bad-arguments", "a.model == 'resnet' or a.model == 'unet'", "--model resent", "--model resnet"),
        ("bad-arguments", "a.model == 'resnet' or a.model == 'unet' or b.startswith('c')", "--model resent", ""),
        ("variable-never-set", "import os\nos.environ['CORPUS']", "", "# CORPUS=a is passed to sbatch"),
    ],
)
def test_what_the_programs_source_shows(project, rule, source, wrong, right):
    write(project / "fit.py", source)
    assert found_in(project / "job.sh", f"{HEAD}python fit.py {wrong}") == [rule]
    assert found_in(project / "job.sh", f"{HEAD}python fit.py {right}") == []


def test_a_parser_that_takes_dashes_and_underscores_alike(project):
    write(project / "fit.py", f"{PARSER}name.replace('_', '-')")
    assert found_in(project / "job.sh", f"{HEAD}python fit.py --log_dir a") == []


def test_a_program_that_needs_a_launcher(project):
    write(project / "fit.py", "import os\nos.environ['LOCAL_RANK']")
    assert found_in(project / "job.sh", f"{HEAD}python fit.py") == ["variable-never-set"]
    assert found_in(project / "job.sh", f"{HEAD}torchrun fit.py") == []


def test_a_program_that_imports_from_the_top_folder(project):
    write(project / "scripts/fit.py", "from src import model")
    write(project / "src/model.py", "")
    assert found_in(project / "job.sh", f"{HEAD}python scripts/fit.py") == ["module-not-found"]
    assert found_in(project / "job.sh", f"{HEAD}PYTHONPATH=. python scripts/fit.py") == []


@pytest.mark.parametrize(
    ("rule", "name", "text", "wrong", "right"),
    [
        (
            "ds-batch-size-mismatch",
            "ds.json",
            '{"zero_optimization": {}, "gradient_clipping": "auto"}',
            "gradient_clipping",
            "train_batch_size",
        ),
        (
            "ds-unknown-key",
            "ds.json",
            '{"train_batch_size": 8, "zero_optimization": {"prefetch_bucket_size": "auto"}}',
            "prefetch",
            "stage3_prefetch",
        ),
        (
            "accelerate-unknown-key",
            "a.yaml",
            "distributed_type: MULTI_GPU\nnum_processes: 2\ndynamo_backend: no",
            ": no",
            ": 'NO'",
        ),
        (
            "accelerate-unknown-key",
            "a.yaml",
            "distributed_type: MULTI_GPU\nnum_processes: 2\ndynamo_config:\n  dynamo_backend: no",
            ": no",
            ": 'NO'",
        ),
    ],
)
def test_a_config_and_its_correction(project, rule, name, text, wrong, right):
    assert found_in(project / name, text) == [rule]
    assert found_in(project / name, text.replace(wrong, right)) == []


def test_a_config_that_the_script_writes_is_not_taken_for_another_of_that_name(project):
    write(project / "fit.py", "print()")
    write(project / "tests/ds.json", '{"train_batch_size": 8, "fp16": {"enabled": true}}')
    writing = 'cat <<E > ./ds.json\n{"train_batch_size": 8, "bf16": {"enabled": true}}\nE\n'
    text = f"{HEAD}{writing}deepspeed fit.py --bf16 --deepspeed_config ds.json"
    assert found_in(project / "job.sh", text) == []
    assert found_in(project / "job.sh", text.replace('"bf16"', '"fp16"')) == ["ds-precision-conflict"]


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("source jobs/absent.sh", ["error file-not-found"]),
        ("source jobs/.env.sh", ["warning file-not-found"]),
        ("torchrun --nproc_per_node=2 fit.py", ["error more-procs-than-gpus"]),
        (
            "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=2 fit.py",
            ["warning more-procs-than-gpus", "warning gpu-outside-job"],
        ),
    ],
)
def test_what_may_work_on_the_cluster_is_only_a_warning(project, problems, commands, expected):
    write(project / "fit.py", "print()")
    write(project / "jobs/setup.sh", "date")
    assert problems(f"{HEAD}#SBATCH --gres=gpu:1\n{commands}") == expected
