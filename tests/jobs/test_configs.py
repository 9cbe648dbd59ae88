"""The config rules, and the real DeepSpeed and Accelerate on the same files."""

import json
from pathlib import Path

import pytest

from envkit.api import lint
from envkit.jobs.vocabulary import vocabulary
from tests.support import succeed, write

BATCH = '"train_micro_batch_size_per_gpu": 4'
ZERO = '{%s, "zero_optimization": {"stage": 3, %%s}}' % BATCH  # noqa: UP031
NAMED = "distributed_type: DEEPSPEED\nnum_processes: 1\ndeepspeed_config:\n  deepspeed_config_file: plain.json\n"
# (the text, the rule or None, whether the real program refuses it)
DEEPSPEED = [
    (f'{{{BATCH}, "train_batch_size": 6}}', "ds-batch-size-mismatch", True),
    (f'{{{BATCH}, "train_batch_size": 8}}', None, False),
    (f'{{{BATCH}, "train_batch_size": "8"}}', "ds-config-syntax", True),
    (f'{{{BATCH}, "train_batch_size": 8.0}}', None, False),
    (f"{{{BATCH}, {BATCH}}}", "ds-config-syntax", True),
    (f'{{{BATCH}, "fp16": {{"enabled": True}}}}', "ds-config-syntax", True),
    (f'{{{BATCH}, "bf16": {{"enabled": true}}', "ds-config-syntax", True),
    (f'{{\n# Hjson\n{BATCH},\n"_comment": "x",\n}}', None, False),
    (f'{{{BATCH}, "fp16": {{"enabled": true}}, "bf16": {{"enabled": true}}}}', "ds-fp16-bf16-both", True),
    (f'{{{BATCH}, "fp16": {{"enabled": "auto"}}, "bf16": {{"enabled": true}}}}', None, False),
    (f'{{{BATCH}, "bf16": {{"enabled": true, "loss_scale": 0}}}}', "ds-unknown-key", True),
    (f'{{{BATCH}, "elasticity": {{"enabled": true}}}}', "ds-unknown-key", True),
    (f'{{{BATCH}, "offload_optimizer": {{}}}}', "ds-unknown-key", False),
    (f'{{{BATCH}, "zero3_init_flag": true}}', "key-in-wrong-file", False),
    (ZERO % '"overlap_com": true', "ds-unknown-key", True),
    (ZERO % '"overlap_com": "auto", "prefetch_bucket_size": 5e8, "stage3_max_live_parameters": 1', None, False),
    (ZERO % '"offload_param": {"device": "cpu", "ratio": 1}', "ds-unknown-key", True),
    (ZERO % '"overlap_comm": "false"', "ds-quoted-boolean", False),
]
ACCELERATE = [
    (NAMED, None, False),
    (f"{NAMED}  zero_stage: 3\n", "accelerate-ds-config-conflict", True),
    (f"{NAMED}mixed_precision: bf16\n", "accelerate-ds-config-conflict", True),
    (f"{NAMED}  zero3_init_flag: false\n  comms_logger: {{}}\n", "key-in-wrong-file", False),
    (f"{NAMED}num_process: 2\n", "accelerate-unknown-key", True),
    (NAMED.replace("DEEPSPEED", "deepspeed"), "accelerate-unknown-key", True),
    ("compute_environment: LOCAL_MACHINE\nnum_processes: 1\n", "accelerate-unknown-key", True),
    (f"{NAMED}dynamo_backend: 'NO'\nrdzv_backend: c10d\nsame_network: true\n", None, False),
]
LOAD = """
import json, os, sys
from accelerate.commands import launch
from accelerate.utils import DeepSpeedPlugin
from deepspeed.runtime.config import DeepSpeedConfig

def in_the_job(args):
    assert (args.rdzv_backend, args.same_network) == ("static", False), "the file's values took effect"
    os.environ.update(launch.prepare_deepspeed_cmd_env(args)[1])
    DeepSpeedPlugin()

def refuses(path):
    try:
        if path.endswith(".json"):
            DeepSpeedConfig(path)
        else:
            launch.launch_command(launch.launch_command_parser().parse_args(["--config_file", path, "a.py"]))
    except Exception:
        return True
    return False

launch.deepspeed_launcher = in_the_job
print(json.dumps([refuses(path) for path in sys.argv[1:]]))
"""


def test_the_rules_agree_with_the_real_programs(cpu_stack, tmp_path):
    write(tmp_path / "plain.json", ZERO % '"overlap_comm": true')
    cases = [*DEEPSPEED, *ACCELERATE]
    files = [
        write(tmp_path / f"{n}.{'json' if case in DEEPSPEED else 'yaml'}", case[0]) for n, case in enumerate(cases)
    ]
    refused = json.loads(succeed(cpu_stack / "bin/python", "-Bc", LOAD, *files, cwd=tmp_path).splitlines()[-1])
    reports = [lint(file, prefix=cpu_stack) for file in files]
    found = [
        (text, next((f.rule for f in r.findings), None), not r.ok)
        for (text, _, _), r in zip(cases, reports, strict=True)
    ]
    assert found == cases
    assert refused == [refuses for _, _, refuses in cases]


def test_the_vocabulary_is_the_stacks(cpu_stack):
    asked = succeed(cpu_stack / "bin/python", "-B", Path(__file__).with_name("ask_the_stack.py"))
    assert json.loads(asked) == vocabulary()


@pytest.mark.parametrize(
    ("name", "text", "wrong", "right", "rule", "line"),
    [
        (
            "z.json",
            ZERO % '\n"offload_param": {"device": "nvme"}',
            "}}}",
            ', "nvme_path": "/x"}}}',
            "ds-nvme-path-missing",
            2,
        ),
        ("z.json", f'{{{BATCH},\n"wall_clock_breakdown": "false"}}', '"false"', "false", "ds-quoted-boolean", 2),
        (
            "a.py",
            "c = {'zero_optimization': {\n'stag': 3, 'overlap_comm': True, **more}}",
            "stag",
            "stage",
            "ds-unknown-key",
            2,
        ),
        ("hostfile", "a slots=8\nb\n", "b", "b slots=8", "hostfile-invalid", 2),
        ("a.yaml", NAMED.replace("DEEPSPEED", "MULTI_GPU"), "MULTI_GPU", "DEEPSPEED", "ds-config-ignored", 4),
        (
            "a.yaml",
            "distributed_type: FSDP\nnum_machines: '2'\nnum_processes: '3'",
            "3",
            "4",
            "accelerate-process-count",
            3,
        ),
        ("z.json", f'{{{BATCH},\n"train_batch_size": "tbd"}}', "tbd", "auto", "ds-config-syntax", 2),
    ],
)
def test_a_rule_and_its_near_miss(tmp_path, name, text, wrong, right, rule, line):
    assert [(f.rule, f.line) for f in lint(write(tmp_path / name, text)).findings] == [(rule, line)]
    assert lint(write(tmp_path / name, text.replace(wrong, right))).findings == ()


def test_the_targets_own_release_decides(tmp_path, records):
    records.pip("deepspeed", "0.14.0", files={"deepspeed/runtime/compiler.py": "backend: str = 'inductor'\n"})
    config = write(tmp_path / "z.json", f'{{{BATCH}, "compile": {{"backend": "inductor"}}, "elasticity": {{}}}}')
    assert not lint(config).ok
    assert lint(config, prefix=records.prefix).findings == ()


@pytest.mark.parametrize("text", ["lr: 1\nnum_processes: 4\n", "lr: 1\nlauncher:\n  distributed_type: FSDP\n"])
def test_a_programs_own_yaml_is_not_taken_for_accelerates(tmp_path, text):
    report = lint(write(tmp_path / "train.yaml", text), write(tmp_path / "a.json", '{"distributed_type": "NO"}'))
    assert report.findings == ()
    assert {check.name: check.status for check in report.checks} == {"other": "skipped", "accelerate": "passed"}
