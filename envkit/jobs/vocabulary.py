"""The config keys and command-line options that the stacks' DeepSpeed, Accelerate and torchrun accept."""

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def vocabulary() -> Any:
    """Return the content of vocabulary.json. tests/jobs/ask_the_stack.py generates it, and a test keeps it current."""
    return json.loads(Path(__file__).with_name("vocabulary.json").read_text(encoding="utf-8"))


def stack_version(package: str) -> str:
    """Return the version of "deepspeed" or "accelerate" that the vocabulary was taken from."""
    return str(vocabulary()[package])


def deepspeed_sections() -> list[str]:
    """Return the dotted names of the config sections that DeepSpeed validates."""
    return list(vocabulary()["sections"])


def deepspeed_keys(section: str) -> list[str]:
    """Return the keys of a validated section, or an empty list for any other section."""
    return [key for keys in vocabulary()["sections"].get(section, {}).values() for key in keys.split()]


def is_deepspeed_boolean(section: str, key: str) -> bool:
    return key in vocabulary()["sections"].get(section, {}).get("bool", "").split()


def is_removed_from_deepspeed(dotted_key: str) -> bool:
    return dotted_key in vocabulary()["removed"].split()


def accelerate_keys() -> list[str]:
    """Return the top-level keys of an Accelerate config."""
    return str(vocabulary()["accelerate_keys"]).split()


def options_with_values(launcher: str) -> list[str]:
    return str(vocabulary()["options"][launcher]["values"]).split()


def flags_of(launcher: str) -> list[str]:
    """Return the launcher's options that take no value."""
    return str(vocabulary()["options"][launcher]["flags"]).split()
