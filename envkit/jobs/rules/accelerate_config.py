"""Checking the keys and values of an Accelerate config."""

import difflib
import re
from collections.abc import Iterator

from envkit.jobs.configs.accelerate import DEEPSPEED_FILE_KEY, UNKNOWN_IN_YAML
from envkit.jobs.configs.keys import ACCELERATE_DEEPSPEED_KEYS, ACCELERATE_DEEPSPEED_SETTINGS, DEEPSPEED_TOP_LEVEL_KEYS
from envkit.jobs.configs.model import Config, KeyPath
from envkit.jobs.installed import Installed
from envkit.jobs.rules.deepspeed_config import KEY_IN_WRONG_FILE
from envkit.jobs.vocabulary import accelerate_keys, deepspeed_keys, stack_version
from envkit.rules import Family, Finding, Fix, Rule, Severity

ACCELERATE_DS_CONFIG_CONFLICT = Rule(
    id="accelerate-ds-config-conflict",
    family=Family.JOBS,
    meaning="An Accelerate config names a `deepspeed_config_file`, and also has settings that belong in that file.",
    harm="Accelerate raises a `ValueError`.",
    remedy="Keep those settings only in the DeepSpeed config.",
)
ACCELERATE_UNKNOWN_KEY = Rule(
    id="accelerate-unknown-key",
    family=Family.JOBS,
    meaning="An Accelerate config has a top-level key that Accelerate does not know, or a value that it refuses.",
    harm="Accelerate refuses the file.",
    remedy="Rename the key, or indent it under its section.",
)
ACCELERATE_PROCESS_COUNT = Rule(
    id="accelerate-process-count",
    family=Family.JOBS,
    meaning="Accelerate's `num_processes` is not the total over all machines, or `distributed_type` is `NO`.",
    harm="Accelerate divides it by the number of machines, or starts a single process. So most GPUs get no rank.",
    remedy="Set it to the number of machines times the number of GPUs in each.",
)
DS_CONFIG_IGNORED = Rule(
    id="ds-config-ignored",
    family=Family.JOBS,
    meaning="A DeepSpeed config is given to an Accelerate launch that does not use DeepSpeed.",
    harm="The job trains without ZeRO, and runs out of memory.",
    remedy="Use `--use_deepspeed`, or `distributed_type: DEEPSPEED`.",
)

# The valid values of distributed_type, including those of older Accelerate versions and of SageMaker. Any MULTI_ value
# is accepted, because new versions of Accelerate keep adding them for new devices.
_DISTRIBUTED_TYPE = re.compile(r"NO|DEEPSPEED|FSDP|XLA|TPU|MPS|MEGATRON_LM|MULTI_[A-Z]+|(DATA|MODEL)_PARALLEL")
_CHOICES = {
    ("mixed_precision",): ("no", "fp16", "bf16", "fp8"),
    ("fsdp_config", "fsdp_auto_wrap_policy"): ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    ("fsdp_config", "fsdp_backward_prefetch"): ("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"),
    ("fsdp_config", "fsdp_state_dict_type"): ("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"),
    ("deepspeed_config", "offload_optimizer_device"): ("none", "cpu", "nvme"),
    ("deepspeed_config", "offload_param_device"): ("none", "cpu", "nvme"),
}


def check_accelerate(config: Config, installed: Installed) -> Iterator[Finding]:
    """Report the faults that no option of `accelerate launch` can override."""
    if config.get("compute_environment") != "AMAZON_SAGEMAKER":
        yield from _check_top_level_keys(config, installed)
    yield from _check_distributed_type(config)
    yield from _check_choices(config)
    if isinstance(config.get("deepspeed_config"), dict):
        yield from _check_deepspeed_section(config)


def check_accelerate_without_script(config: Config) -> Iterator[Finding]:
    """Report the faults that options could override. If a script is given, its launch is checked for them instead."""
    machines, processes = config.count("num_machines"), config.count("num_processes")
    if machines and processes and processes % machines:
        # Only warn if the config has no main_process_ip. It is then probably a template, and the command line overrides
        # its counts.
        severity: Severity = "error" if config.get("main_process_ip") else "warning"
        message, fix = process_count_message(processes, machines), Fix.say(f"num_processes: {machines * processes}")
        yield config.finding(ACCELERATE_PROCESS_COUNT, ("num_processes",), message, fix, severity)
    elif processes and processes > 1 and config.get("distributed_type") in ("NO", False):
        fix = Fix.say("distributed_type: MULTI_GPU")
        yield config.finding(ACCELERATE_PROCESS_COUNT, ("distributed_type",), one_process_message(processes), fix)
    if config.get(*DEEPSPEED_FILE_KEY):
        if config.get("distributed_type") != "DEEPSPEED" and not any(_check_distributed_type(config)):
            message = (
                f"With distributed_type {config.get('distributed_type')}, Accelerate ignores the DeepSpeed config."
            )
            fix = Fix.say("distributed_type: DEEPSPEED")
            yield config.finding(DS_CONFIG_IGNORED, DEEPSPEED_FILE_KEY, message, fix, "warning")
        elif config.get("mixed_precision") is not None:
            yield conflict_with_deepspeed_file(config, ("mixed_precision",))


def conflict_with_deepspeed_file(config: Config, path: KeyPath) -> Finding:
    message = f"Accelerate stops with a ValueError when {path[-1]} is set together with deepspeed_config_file."
    fix = Fix.say("remove this line, and put the setting in the DeepSpeed config")
    return config.finding(ACCELERATE_DS_CONFIG_CONFLICT, path, message, fix)


def one_process_message(processes: int) -> str:
    return f"With distributed_type NO, Accelerate starts one process, and ignores that num_processes is {processes}."


def process_count_message(processes: int, machines: int) -> str:
    return (
        f"num_processes is the total over all machines, so {processes} on {machines} machines starts "
        f"{processes // machines} on each."
    )


def _check_top_level_keys(config: Config, installed: Installed) -> Iterator[Finding]:
    # Older versions of Accelerate wrote the keys fp16 and dynamo_backend, and current versions still accept them.
    known = [*accelerate_keys(), "fp16", "dynamo_backend"]
    version = installed.accelerate or stack_version("accelerate")
    for key in map(str, config.data):
        if key in known or re.search(rf"^ +{re.escape(key)}: ", installed.accelerate_source, re.MULTILINE):
            continue
        if key in ACCELERATE_DEEPSPEED_KEYS:
            fix = Fix.say("indent the key under deepspeed_config")
        elif similar := difflib.get_close_matches(key.lower(), known, 1):
            fix = Fix.say(f"rename the key to {similar[0]}")
        else:
            fix = Fix.say("remove the key")
        message = f"Accelerate {version} does not know this key, and refuses the file."
        yield config.finding(ACCELERATE_UNKNOWN_KEY, (key,), message, fix)


def _check_distributed_type(config: Config) -> Iterator[Finding]:
    path, value = ("distributed_type",), config.get("distributed_type")
    if "distributed_type" not in config.data:
        message = "Accelerate refuses a config that has no distributed_type."
        yield config.finding(ACCELERATE_UNKNOWN_KEY, path, message, Fix.say("distributed_type: MULTI_GPU"))
    elif isinstance(value, str) and UNKNOWN_IN_YAML not in value and not _DISTRIBUTED_TYPE.fullmatch(value):
        common_types = ["NO", "DEEPSPEED", "FSDP", "MULTI_GPU", "MEGATRON_LM"]
        (closest,) = difflib.get_close_matches(value.upper(), common_types, n=1, cutoff=0)
        message = f"Accelerate refuses the distributed_type {value}."
        yield config.finding(ACCELERATE_UNKNOWN_KEY, path, message, Fix.say(f"distributed_type: {closest}"))


def _check_choices(config: Config) -> Iterator[Finding]:
    for backend in (("dynamo_backend",), ("dynamo_config", "dynamo_backend")):
        if config.get(*backend) is False:
            message = "YAML reads this as a boolean, and Accelerate needs the text NO."
            yield config.finding(ACCELERATE_UNKNOWN_KEY, backend, message, Fix.say("dynamo_backend: 'NO'"), "warning")
    for path, choices in _CHOICES.items():
        value = config.get(*path)
        # Older releases wrote some of these as numbers.
        is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w+", value) and UNKNOWN_IN_YAML not in value
        if is_word and value.upper() not in map(str.upper, (*choices, "none")):
            (closest,) = difflib.get_close_matches(value, choices, n=1, cutoff=0)
            message = f"Accelerate knows no {path[-1]} {value}. It knows {', '.join(choices)}."
            yield config.finding(ACCELERATE_UNKNOWN_KEY, path, message, Fix.say(f"{path[-1]}: {closest}"), "warning")


def _check_deepspeed_section(config: Config) -> Iterator[Finding]:
    section = config.get("deepspeed_config")
    for key in map(str, section):
        belongs_to_deepspeed = (
            key in DEEPSPEED_TOP_LEVEL_KEYS or deepspeed_keys(key) or key in deepspeed_keys("zero_optimization")
        )
        if belongs_to_deepspeed and key not in ACCELERATE_DEEPSPEED_KEYS:
            message = "This key belongs in DeepSpeed's own config. Accelerate ignores it."
            fix = Fix.say("move the key to the DeepSpeed config")
            yield config.finding(KEY_IN_WRONG_FILE, ("deepspeed_config", key), message, fix)
    if config.get(*DEEPSPEED_FILE_KEY) and config.get("distributed_type") == "DEEPSPEED":
        for key in ACCELERATE_DEEPSPEED_SETTINGS:
            if key in section:
                yield conflict_with_deepspeed_file(config, ("deepspeed_config", key))
