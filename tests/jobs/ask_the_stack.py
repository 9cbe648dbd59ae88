"""Prints envkit/jobs/vocabulary.json: the keys and options that a stack's programs know. Run it with that Python."""

import contextlib
import json
import sys
import typing

with contextlib.redirect_stdout(sys.stderr):
    import accelerate
    import deepspeed
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.commands.launch import launch_command_parser
    from deepspeed.launcher import runner
    from deepspeed.runtime import config
    from deepspeed.runtime.config_utils import DeepSpeedConfigModel
    from torch.distributed.run import get_args_parser

    loaded = config.DeepSpeedConfig({"train_batch_size": 1})

MODELS = {
    "zero_optimization": loaded.zero_config,
    "fp16": loaded.float16_config,
    "bf16": loaded.bfloat16_config,
    "bfloat16": loaded.bfloat16_config,
    "compile": loaded.compile_config,
    "tensor_parallel": loaded.tensor_parallel_config,
    **{name: getattr(loaded.monitor_config, name) for name in ("tensorboard", "wandb", "csv_monitor", "comet")},
    "comms_logger": sys.modules["deepspeed.comm.config"].CommsLoggerConfig(),
}


def describe(path, model, sections):
    keys = sections[path] = {}
    for name, field in model.model_fields.items():
        kinds = set(typing.get_args(field.annotation) or [field.annotation]) - {type(None)}
        for key in filter(None, (name, field.alias)):
            keys[key] = "bool" if kinds == {bool} else "number" if kinds <= {int, float} else ""
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, DeepSpeedConfigModel):
                describe(f"{path}.{name}", kind, sections)
    return sections


def options(parser):
    """Those that take no value, and those that do."""
    return {
        kind: " ".join(
            sorted(
                {
                    o.lstrip("-").replace("-", "_")
                    for a in parser._actions
                    for o in a.option_strings
                    if (a.nargs == 0) == bare
                }
            )
        )
        for kind, bare in (("flags", True), ("values", False))
    }


def deepspeeds_parser():
    runner.argparse.ArgumentParser.parse_args = lambda parser, args: parser
    return runner.parse_args([])


sections = {}
for name, instance in MODELS.items():
    describe(name, type(instance), sections)
vocabulary = {
    "deepspeed": deepspeed.__version__,
    "accelerate": accelerate.__version__,
    "sections": {
        path: {kind or "other": " ".join(sorted(k for k in keys if keys[k] == kind)) for kind in ("bool", "number", "")}
        for path, keys in sections.items()
    },
    "removed": " ".join(
        sorted(
            [
                *config._REMOVED_TOP_LEVEL_CONFIG_KEYS,
                *(f"zero_optimization.{k}" for k in config._REMOVED_ZERO_CONFIG_KEYS),
            ]
        )
    ),
    "accelerate_keys": " ".join(sorted(ClusterConfig.__dataclass_fields__)),
    "options": {
        "torchrun": options(get_args_parser()),
        "accelerate": options(launch_command_parser()),
        "deepspeed": options(deepspeeds_parser()),
    },
}
print(json.dumps(vocabulary, indent=1))
