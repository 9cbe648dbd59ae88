"""Checking that a program's flags agree with its DeepSpeed config."""

from collections.abc import Iterator

from envkit.jobs.configs.model import Config
from envkit.jobs.rules.batch_size import DS_BATCH_SIZE_MISMATCH
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import Option, find_argument
from envkit.jobs.shell.words import UNKNOWN
from envkit.rules import Family, Finding, Fix, Rule

DS_PRECISION_CONFLICT = Rule(
    id="ds-precision-conflict",
    family=Family.JOBS,
    meaning="The program's `--fp16` or `--bf16` contradicts the other, or its DeepSpeed config.",
    harm="The Trainer and Megatron refuse to start. Another program trains in a precision that it was not asked for.",
    remedy='Use the same precision in both, or write `"enabled": "auto"` in the config for the Trainer.',
)

# The Trainer refuses a config in which one of these keys is neither "auto" nor equal to its flag.
_KEY_OF_FLAG = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
}


def check_precision_flags(context: LaunchContext) -> Iterator[Finding]:
    if (flag := _turned_on(context, "fp16")) and _turned_on(context, "bf16"):
        message = "The program gets both --fp16 and --bf16. The Trainer and Megatron refuse that."
        yield context.finding(DS_PRECISION_CONFLICT, message, Fix.say("keep one"), line=flag.line, severity="warning")


def check_flags_against_config(context: LaunchContext, deepspeed: Config) -> Iterator[Finding]:
    uses_trainer = context.program and context.program.findall("HfArgumentParser|TrlParser")
    for precision, other in (("fp16", "bf16"), ("bf16", "fp16")):
        flag = _turned_on(context, precision)
        if flag and deepspeed.get(other, "enabled") is True and not _turned_on(context, other):
            message = f"The program gets --{precision}, but {deepspeed.source.name} turns on {other}."
        elif flag and uses_trainer and deepspeed.get(precision, "enabled") is False:
            message = f"The program gets --{precision}, but {deepspeed.source.name} turns {precision} off."
        else:
            continue
        fix = Fix.say(f"use {precision} in the config too, or remove the flag")
        yield context.finding(DS_PRECISION_CONFLICT, message, fix, line=flag.line)
    # An unknown word may give the flag again, and the last one counts.
    if uses_trainer and all(word.text != UNKNOWN for word in context.arguments[-1:]):
        for name, key in _KEY_OF_FLAG.items():
            flag, in_config = find_argument(context.arguments, name), deepspeed.count(key)
            if flag and flag.value.number and in_config and flag.value.number != in_config:
                message = f"The Trainer refuses {in_config} for {key}, because it gets --{name} {flag.value.number}."
                yield deepspeed.finding(DS_BATCH_SIZE_MISMATCH, (key,), message, Fix.say(f'"{key}": "auto"'))


def _turned_on(context: LaunchContext, name: str) -> Option | None:
    flag = find_argument(context.arguments, name)
    return flag if flag and flag.value.text.lower() in ("", "true", "1", "yes") else None
