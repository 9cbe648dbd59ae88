"""The program of a job: its syntax, its imports and its arguments. The arguments are compared with the real parsers."""

import shlex
import subprocess
import sys

import pytest

from envkit.api import lint
from tests.fakes import Records
from tests.support import write

HEAD = "#!/bin/bash\n#SBATCH --nodes=1\n"
OPTIONS = """
def add_options(parser):
    group = parser.add_argument_group("data")
    group.add_argument("--data_dir", "-d", required=True)
    group.add_argument("--sizes", type=int, nargs="+")
"""
ARGPARSE = """
import argparse
from lib.options import add_options

def unused():
    argparse.ArgumentParser().add_argument("--never")

def parse(argv=None):
    parser = argparse.ArgumentParser()
    add_options(parser)
    parser.add_argument("mode", choices=["train", "test"])
    parser.add_argument("--learning-rate", type=float, default=1)
    parser.add_argument("--layers", type=int, choices=[1, 2])
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--cache", action=argparse.BooleanOptionalAction)
    parser.add_argument("--path", type=lambda text: text.split(":"), choices=[["a"]])
    return parser.parse_args(argv)

if __name__ == "__main__":
    parse()
"""
COMMAND_LINES = [
    *("train -d a", "-d a test --sizes 1 2", "train --data=a --learning 1e-4", "train -d a --fast --no-cache"),
    *("train -da --learning-rate -1", "train -d '' --layers 2 --path a", "train -d a --cache"),
    *("train", "-d a", "fit -d a", "train -d a --learning_rate 1", "train -d a --l 1", "train -d a --fast True"),
    *("train -d a --layers 3", "train -d a --layers 1.0", "train -d a --sizes 1,2", "train -d --fast", "train -d a b"),
    *("train -d a --never 1", "train -d a --fast=1", "train -d a --sizes", "train -d a -x"),
]
TRAINER = """
from dataclasses import dataclass, field
from typing import List, Optional
import transformers
from transformers import HfArgumentParser

@dataclass
class Data:
    name: str
    limit: Optional[int] = field(default=None, metadata={"help": "rows"})
    shuffle: bool = True
    columns: List[str] = field(default_factory=list)

@dataclass
class Training(transformers.TrainingArguments):
    rank: int = 8

HfArgumentParser((Data, Training)).parse_args_into_dataclasses()
"""
TRAINER_LINES = [
    "--name a --limit 3 --no_shuffle --columns a b --rank 2 --learning_rate 1e-4 --eval-strategy no --do_train",
    "--name a --shuffle False --max_steps -1 --gradient_checkpointing true",
    *("--limit 3", "--name a --limit x", "--name a --evaluation_strategy no", "--name a --max_steps 1e3"),
]


def refused_by(python, project, arguments):
    command = [python, "fit.py", *shlex.split(arguments)]
    return subprocess.run(command, cwd=project, capture_output=True, timeout=300, check=False).returncode != 0


@pytest.fixture
def with_argparse(project):
    write(project / "lib/options.py", OPTIONS)
    write(project / "fit.py", ARGPARSE)


@pytest.mark.parametrize("arguments", COMMAND_LINES)
def test_lint_agrees_with_the_real_argparse(project, problems, with_argparse, arguments):
    expected = ["error bad-arguments"] if refused_by(sys.executable, project, arguments) else []
    assert problems(f"{HEAD}python fit.py {arguments}") == expected


def test_lint_agrees_with_the_real_trainer(project, problems, cpu_stack):
    write(project / "fit.py", TRAINER)
    verdicts = [refused_by(cpu_stack / "bin/python", project, line) for line in TRAINER_LINES]
    assert verdicts == [False, False, True, True, True, True]
    for line, is_refused in zip(TRAINER_LINES, verdicts, strict=True):
        assert problems(f"{HEAD}python fit.py {line}", prefix=cpu_stack) == (
            ["error bad-arguments"] if is_refused else []
        )


def test_without_the_trainers_source_only_the_names_of_options_are_judged(project, problems):
    write(project / "fit.py", TRAINER)
    report = lint(write(project / "job.sh", f"{HEAD}python fit.py --no_use_cpu --warmup-steps a"))
    assert problems(f"{HEAD}python fit.py --nonsense") == ["warning bad-arguments"]
    assert report.findings == () and "transformers.TrainingArguments was not found" in report.checks[-2].reason


@pytest.mark.parametrize(
    ("arguments", "is_refused"),
    [("$@", False), ("train -d $1 --layers $2", False), ("train -d a *.txt", False), ("$@ --nonsense", True)],
)
def test_an_unknown_word_may_be_any_argument(problems, with_argparse, arguments, is_refused):
    assert problems(f"{HEAD}python fit.py {arguments}") == (["error bad-arguments"] if is_refused else [])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("parse_args(argv)", "parse_known_args(argv)"),
        ("parse_args(argv)", "parse_args([])"),
        ("    add_options(parser)", "    add_options(parser); Model.add_argparse_args(parser)"),
        ("    add_options(parser)", "    add_options(parser); parser.add_argument(NAME)"),
        ("    add_options(parser)", "    add_options(parser); parser.add_argument('--a', **more)"),
        ("    add_options(parser)", "    add_options(parser); sys.argv.pop()"),
        ("    add_options(parser)", "    add_options(parser); parser = library.extend()"),
        ("parser = argparse.ArgumentParser()", "parser = argparse.ArgumentParser(parents=[library.parser()])"),
        ("parser = argparse.ArgumentParser()", "parser = argparse.ArgumentParser(fromfile_prefix_chars='@')"),
        ("parser = argparse.ArgumentParser()", "parser = library.Parser()"),
        ("    add_options(parser)", "    add_options(parser); library.define(parser.add_argument)"),
        ("    parse()", "    import fire; fire.Fire(parse)"),
    ],
)
def test_a_parser_that_may_take_more_refuses_nothing(project, problems, with_argparse, old, new):
    script = f"{HEAD}python fit.py train -d a --nonsense 1"
    assert problems(script) == ["error bad-arguments"]
    write(project / "fit.py", ARGPARSE.replace(old, new))
    assert problems(script) == []


@pytest.mark.parametrize(
    ("source", "wrong", "right"),
    [
        ("p.add_argument('--epochs')\np.parse_known_args()", "python fit.py --epoch_s 1", "python fit.py --other 1"),
        ("p.add_argument('--a', type=bool)\np.parse_args()", "python fit.py --a False", "python fit.py --a True"),
        ("p.add_argument('--a')\np.parse_args()", "python fit.py --a 1 --a 2", "python fit.py --a 1"),
        ("add = p.add_argument\nadd('--a')\np.parse_args()", "python fit.py --b 1", "python fit.py --a 1"),
        ("flags.DEFINE_string('log_dir', '', '')", "python fit.py --logdir a", "python fit.py --log_dir a"),
        ("import sys\nprint(sys.argv[2])", "python fit.py a", "python fit.py a b"),
        ("p.parse_args()", "deepspeed fit.py", "deepspeed --no_local_rank fit.py"),
        ("p.parse_args()", "python -m torch.distributed.launch fit.py", "python -m torch.distributed.run fit.py"),
    ],
)
def test_other_mistakes_in_arguments(project, problems, source, wrong, right):
    write(project / "fit.py", f"import argparse\np = argparse.ArgumentParser()\n{source}")
    assert [problem.split()[1] for problem in problems(HEAD + wrong)] == ["bad-arguments"]
    assert problems(HEAD + right) == []


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("model=larg", "model=large"), ("optim.rat=1", "+optim.rat=1"), ("--rate 1", "optim.rate=1 -m"),
     ("--config-name bse", "--config-name base")],
)  # fmt: skip
def test_hydras_overrides(project, problems, wrong, right):
    write(
        project / "fit.py",
        "import hydra\n@hydra.main(config_path='conf', config_name='base')\ndef main(c): pass\nmain()",
    )
    write(project / "conf/base.yaml", "optim:\n  rate: 2\n")
    write(project / "conf/model/large.yaml", "")
    assert problems(f"{HEAD}python fit.py {wrong}") == ["warning bad-arguments"]
    assert problems(f"{HEAD}python fit.py {right}") == []


def test_a_program_that_does_not_compile(project):
    write(project / "fit.py", "import helper\nopen('ran', 'w')\n")
    script = write(project / "job.sh", f"{HEAD}python fit.py")
    write(project / "helper.py", "def f():\n    pass\n  x = 1\n")
    assert [(f.rule, f.severity, f.file, f.line) for f in lint(script).findings] == [
        ("program-syntax", "error", "helper.py", 3)
    ]
    write(project / "helper.py", "print 'for another Python'\n")
    assert lint(script).findings == () and not (project / "ran").exists()


def test_syntax_that_is_too_new_for_the_environment(project, problems, tmp_path):
    write(project / "fit.py", "if (a := 1): pass\n")
    old, new = Records(tmp_path / "old", python="3.7.9"), Records(tmp_path / "new", python="3.9.1")
    assert problems(f"{HEAD}python fit.py", prefix=old.prefix) == ["error program-syntax"]
    assert problems(f"{HEAD}python fit.py", prefix=new.prefix) == []


def test_an_import_that_the_environment_lacks(project, problems, tmp_path):
    records = Records(tmp_path / "env")
    records.pip("present", "1", files={"present/__init__.py": ""})
    write(records.prefix / "bin/activate", "")
    write(project / "fit.py", "import os, present, helper\ntry:\n    import optional\nexcept ImportError:\n    pass\n")
    write(project / "helper.py", "def later():\n    import lazy_one\n")
    assert problems(f"{HEAD}python fit.py", prefix=records.prefix) == []
    write(project / "helper.py", "from absent.part import name\n")
    assert problems(f"{HEAD}python fit.py", prefix=records.prefix) == ["error module-not-found"]
    assert problems(f"{HEAD}source {records.prefix}/bin/activate\npython fit.py") == ["error module-not-found"]
    assert problems(f"{HEAD}pip install a\npython fit.py", prefix=records.prefix) == ["warning module-not-found"]
    assert problems(f"{HEAD}python fit.py") == []


@pytest.mark.parametrize(("source", "severity"), [("from . import a", "error"), ("from lib import a", "warning")])
def test_a_module_that_is_started_by_its_path(project, problems, source, severity):
    write(project / "lib/fit.py", source)
    assert problems(f"{HEAD}python lib/fit.py") == [f"{severity} module-not-found"]
    assert problems(f"{HEAD}python -m lib.fit") == []


def test_flags_against_the_deepspeed_config(project, problems):
    write(project / "fit.py", TRAINER)
    write(project / "z.json", '{"bf16": {"enabled": true}, "gradient_accumulation_steps": 2}')
    start = f"{HEAD}torchrun fit.py --deepspeed z.json"
    assert problems(f"{start} --fp16") == ["error ds-precision-conflict"]
    assert problems(f"{start} --gradient_accumulation_steps 4") == ["error ds-batch-size-mismatch"]
    assert problems(f"{start} --bf16 --fp16 False --gradient_accumulation_steps 2") == []
