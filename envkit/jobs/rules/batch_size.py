"""Checking that DeepSpeed's batch sizes agree with each other, and with the number of ranks."""

import re
from collections.abc import Iterator

from envkit.jobs.configs.keys import BATCH_SIZE_KEYS
from envkit.jobs.configs.model import Config
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.words import UNKNOWN
from envkit.rules import Family, Finding, Fix, Rule

DS_BATCH_SIZE_MISMATCH = Rule(
    id="ds-batch-size-mismatch",
    family=Family.JOBS,
    meaning=(
        "`train_batch_size` is not the product of the micro-batch size, the gradient accumulation steps and the "
        "number of data-parallel ranks."
    ),
    harm="DeepSpeed stops with a failed assertion.",
    remedy="Leave `train_batch_size` out, so that DeepSpeed computes it.",
)

_MODEL_PARALLEL = re.compile(
    r"(tensor|pipe\w*|sequence|context|model|expert)[-_]?(model[-_])?parallel"
    r"|\b(tp|pp|sp|mp)[-_]size|PipelineModule|\bmpu\b|--(tp|pp)\b"
)


def check_batch_size(config: Config, ranks: int | None = None) -> Iterator[Finding]:
    """Check the batch sizes of a config. `ranks` is the number of data-parallel ranks, if it is known."""
    total, micro, steps = (None if key in config.set_by_program else config.count(key) for key in BATCH_SIZE_KEYS)
    is_for_the_trainer = any(value == "auto" for _, value in config.walk())
    if is_for_the_trainer and not {*BATCH_SIZE_KEYS[:2], UNKNOWN} & {*config.data, *config.set_by_program}:
        message = 'DeepSpeed needs a batch size, and the Trainer fills one in only where the config has "auto".'
        fix = Fix.say('"train_micro_batch_size_per_gpu": "auto"')
        yield config.finding(DS_BATCH_SIZE_MISMATCH, BATCH_SIZE_KEYS[1:2], message, fix, "warning")
    if not total:
        return
    product = (micro or 1) * (steps or 1) * (ranks or 1)
    if micro and steps and ranks:
        relation, correct = "is not", product
    else:
        relation, correct = "is not a multiple of", max(round(total / product), 1) * product
    if total == correct:
        return
    factors = [f"{n} {what}" for n, what in ((micro, "per GPU"), (steps, "accumulation steps"), (ranks, "ranks")) if n]
    message = f"train_batch_size {total} {relation} {' x '.join(factors)}."
    advice = "leave train_batch_size out, so that DeepSpeed computes it" if micro else f'"train_batch_size": {correct}'
    yield config.finding(DS_BATCH_SIZE_MISMATCH, ("train_batch_size",), message, Fix.say(advice))


def check_batch_size_of_launch(context: LaunchContext, deepspeed: Config) -> Iterator[Finding]:
    """Check the batch sizes against the launch's ranks."""
    program_text = context.program.text if context.program else ""
    arguments = " ".join(word.text for word in context.launch.words)
    # With model parallelism, only some of the ranks are data-parallel, and lint cannot tell how many.
    splits_model = (
        _MODEL_PARALLEL.search(f"{arguments} {deepspeed.source.text} {program_text}") or "pipeline" in deepspeed.data
    )
    if context.topology.world_size and not splits_model and not context.launch.situation.uncertain:
        yield from check_batch_size(deepspeed, context.topology.world_size)
