"""Checking the keys and values of a DeepSpeed config."""

import difflib
import re
from collections.abc import Iterator

from envkit.jobs.configs.keys import ACCELERATE_DEEPSPEED_KEYS, DEEPSPEED_TOP_LEVEL_KEYS
from envkit.jobs.configs.model import Config, KeyPath
from envkit.jobs.installed import Installed
from envkit.jobs.rules.batch_size import check_batch_size
from envkit.jobs.rules.deepspeed_syntax import check_quoted_batch_sizes, check_syntax
from envkit.jobs.shell.words import UNKNOWN
from envkit.jobs.vocabulary import (
    deepspeed_keys,
    deepspeed_sections,
    is_deepspeed_boolean,
    is_removed_from_deepspeed,
    stack_version,
)
from envkit.packages.versions import NumericVersion
from envkit.rules import Family, Finding, Fix, Rule, Severity

DS_FP16_BF16_BOTH = Rule(
    id="ds-fp16-bf16-both",
    family=Family.JOBS,
    meaning="A DeepSpeed config enables both fp16 and bf16.",
    harm="DeepSpeed stops with a failed assertion.",
    remedy="Enable only one of them.",
)
DS_QUOTED_BOOLEAN = Rule(
    id="ds-quoted-boolean",
    family=Family.JOBS,
    meaning="A boolean in a DeepSpeed config has quotes around it, so it is text.",
    harm='`"false"` counts as true for Transformers, and in every section that DeepSpeed does not validate.',
    remedy="Remove the quotes.",
)
DS_NVME_PATH_MISSING = Rule(
    id="ds-nvme-path-missing",
    family=Family.JOBS,
    meaning="A DeepSpeed config offloads to NVMe, but has no `nvme_path`.",
    harm="DeepSpeed fails when it sets up the optimizer.",
    remedy="Set `nvme_path` to a folder on the node's own disk.",
)
DS_UNKNOWN_KEY = Rule(
    id="ds-unknown-key",
    family=Family.JOBS,
    meaning="A key of a DeepSpeed config is misspelt, is in the wrong section, or was removed from DeepSpeed.",
    harm="DeepSpeed refuses the key in a section that it validates, and silently ignores it at the top level.",
    remedy="Rename, move or remove the key, as the finding says.",
)
KEY_IN_WRONG_FILE = Rule(
    id="key-in-wrong-file",
    family=Family.JOBS,
    severity="warning",
    meaning="An Accelerate key is in the DeepSpeed config, or a DeepSpeed key is in the Accelerate config.",
    harm="The key is silently ignored.",
    remedy="Move the key to the other file.",
)

_ACCELERATE_KEYS = (*ACCELERATE_DEEPSPEED_KEYS, "mixed_precision", "num_processes", "num_machines", "distributed_type")
# Names of attributes in DeepSpeed's code that people mistake for keys, each with the key that they need.
_INTERNAL_NAMES = {"comms_config": "comms_logger", "monitor_config": "tensorboard", "zero_config": "zero_optimization"}
# DeepSpeed takes these keys without their prefix too.
_FILLED_IN_WITH_PREFIX = (
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
    "stage3_gather_16bit_weights_on_model_save",
)
_PRECISION_SECTIONS = ("fp16", "bf16", "bfloat16")
# The first version of DeepSpeed that validates the precision sections.
_VALIDATES_PRECISION = NumericVersion.parse("0.17.1")


def check_deepspeed(config: Config, installed: Installed) -> Iterator[Finding]:
    """Run every check that needs only the config itself."""
    yield from check_syntax(config)
    for path, value in config.walk():
        if isinstance(value, str) and value.lower() in ("true", "false") and path not in config.unquoted:
            yield _quoted_boolean(config, path, value, installed)
        if UNKNOWN not in path[-1] and value != "auto":
            yield from _check_key(config, path, installed)
        elif value == "auto" and f"stage3_{path[-1]}" in _FILLED_IN_WITH_PREFIX:
            message = f'The Trainer and Accelerate fill in "auto" only under the name stage3_{path[-1]}.'
            fix = Fix.say(f'rename the key to "stage3_{path[-1]}"')
            yield config.finding(DS_UNKNOWN_KEY, path, message, fix, "warning")
    yield from _check_one_precision(config)
    yield from _check_nvme_paths(config)
    yield from check_quoted_batch_sizes(config)
    yield from check_batch_size(config)


def _check_one_precision(config: Config) -> Iterator[Finding]:
    uses_bf16 = True in (config.get("bf16", "enabled"), config.get("bfloat16", "enabled"))
    if uses_bf16 and config.get("fp16", "enabled") is True:
        path = ("bf16" if config.get("bf16") else "bfloat16", "enabled")
        message = "fp16 and bf16 are both enabled, so DeepSpeed stops with an error."
        yield config.finding(DS_FP16_BF16_BOTH, path, message, Fix.say('"fp16": {"enabled": false}'))


def _check_nvme_paths(config: Config) -> Iterator[Finding]:
    for name in ("offload_optimizer", "offload_param"):
        section = config.get("zero_optimization", name)
        if not isinstance(section, dict) or UNKNOWN in section or "nvme_path" in config.set_by_program:
            continue
        if section.get("device") == "nvme" and section.get("nvme_path") in (None, "", "none"):
            message = f"{name} offloads to NVMe, but has no nvme_path."
            fix = Fix.say('"device": "nvme", "nvme_path": "/local/nvme"')
            yield config.finding(DS_NVME_PATH_MISSING, ("zero_optimization", name, "device"), message, fix)


def _is_unvalidated_precision(path: KeyPath, version: str) -> bool:
    """Tell whether the key is in a precision section, and this version of DeepSpeed does not validate those."""
    return path[0] in _PRECISION_SECTIONS and NumericVersion.parse(version) < _VALIDATES_PRECISION


def _quoted_boolean(config: Config, path: KeyPath, value: str, installed: Installed) -> Finding:
    is_boolean_key = is_deepspeed_boolean(".".join(path[:-1]), path[-1])
    is_converted = is_boolean_key and not _is_unvalidated_precision(path, installed.deepspeed)
    line = config.source.excerpt(config.lines.get(path, 1)).strip()
    fix = Fix.say(re.sub(rf"""["']{value}["']""", value.lower(), line))
    if value.lower() == "true" or is_converted:
        message = (
            f'"{value}" is text, not a boolean. It works here, but the text "false" counts as true for Transformers '
            "and in many other places."
        )
        return config.finding(DS_QUOTED_BOOLEAN, path, message, fix, "warning")
    where = " for Transformers, and for DeepSpeed before 0.17" if is_boolean_key else ""
    return config.finding(DS_QUOTED_BOOLEAN, path, f'"{value}" is text, so it counts as true{where}.', fix)


def _check_key(config: Config, path: KeyPath, installed: Installed) -> Iterator[Finding]:
    """Check that DeepSpeed knows a key in the section where it stands."""
    key, section = path[-1], ".".join(path[:-1])
    version = installed.deepspeed or stack_version("deepspeed")
    if section:
        known = deepspeed_keys(section)
    else:
        known = [*DEEPSPEED_TOP_LEVEL_KEYS, *(name for name in deepspeed_sections() if "." not in name)]
    if not known or key in known:
        return
    remove = Fix.say("remove the key")
    if is_removed_from_deepspeed(".".join(path)):
        if NumericVersion.parse(version) >= NumericVersion.parse(stack_version("deepspeed")):
            message = f"DeepSpeed {version} no longer has this feature, and refuses the key."
            yield config.finding(DS_UNKNOWN_KEY, path, message, remove, "error" if installed.deepspeed else "warning")
    elif not section:
        if key in _ACCELERATE_KEYS:
            message = "This key belongs in Accelerate's config. DeepSpeed ignores it."
            fix = Fix.say("move the key to the Accelerate config, or remove it")
            yield config.finding(KEY_IN_WRONG_FILE, path, message, fix)
        elif _sections_with(key) or _similar_key(key, known):
            message = "DeepSpeed ignores this key at the top level."
            yield config.finding(DS_UNKNOWN_KEY, path, message, _key_fix(key, known) or remove, "warning")
    elif not re.search(rf"\b{re.escape(key)}\b", installed.deepspeed_source):
        is_ignored = _is_unvalidated_precision(path, version)
        # Without an environment, the job may well run a release from before the precision sections were validated.
        may_be_ignored = path[0] in _PRECISION_SECTIONS and not installed.deepspeed
        severity: Severity = "warning" if is_ignored or may_be_ignored else "error"
        message = f"DeepSpeed {version} has no such key in {section}, and {'ignores' if is_ignored else 'refuses'} it."
        yield config.finding(DS_UNKNOWN_KEY, path, message, _key_fix(key, known) or remove, severity)


def _sections_with(key: str) -> list[str]:
    sections = [name for name in deepspeed_sections() if key in deepspeed_keys(name)]
    if key in DEEPSPEED_TOP_LEVEL_KEYS:
        sections.append("the top level")
    return sections


def _similar_key(key: str, known: list[str]) -> str | None:
    similar = difflib.get_close_matches(key.strip().lower(), known, cutoff=0.85)
    return _INTERNAL_NAMES.get(key) or next(iter(similar), None)


def _key_fix(key: str, known: list[str]) -> Fix | None:
    """Return where to move an unknown key, or how to spell it, if that is clear."""
    sections = _sections_with(key)
    if len(sections) == 1:
        return Fix.say(f"move the key to {sections[0]}")
    if similar := _similar_key(key, known):
        return Fix.say(f'rename the key to "{similar}"')
    return None
