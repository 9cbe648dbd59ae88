"""Checking that a DeepSpeed config parses, and that its values have the types that the user meant."""

import re
from collections.abc import Iterator

from envkit.jobs.configs.keys import BATCH_SIZE_KEYS
from envkit.jobs.configs.model import Config
from envkit.jobs.shell.words import UNKNOWN
from envkit.rules import Family, Finding, Fix, Rule

DS_CONFIG_SYNTAX = Rule(
    id="ds-config-syntax",
    family=Family.JOBS,
    meaning="A DeepSpeed config does not parse, repeats a key, or parses to something that was not meant.",
    harm=(
        "DeepSpeed reads the file as Hjson, in which Python's `False,` is text and so counts as true. Accelerate "
        "reads it as strict JSON."
    ),
    remedy="Write plain JSON.",
)

_TEMPLATE_PLACEHOLDER = re.compile(r"[A-Z][A-Z\d_]+,?|\w*_\w*,?$|\$\{?\w+\}?,?|<.*>,?|\{\{.*")


def check_syntax(config: Config) -> Iterator[Finding]:
    for problem in config.syntax_problems:
        yield config.source.finding(DS_CONFIG_SYNTAX, problem.line, "syntax", problem.message, problem.fix)
    yield from _check_unquoted_values(config)


def check_strict_json(config: Config) -> Iterator[Finding]:
    """Check a config that Accelerate loads, because Accelerate does not accept Hjson."""
    if config.json_error_line and not config.unquoted:
        message = (
            "Accelerate and Transformers read this file as strict JSON, which allows no comments and no comma before "
            "a closing bracket."
        )
        fix = Fix.say("write plain JSON")
        yield config.source.finding(DS_CONFIG_SYNTAX, config.json_error_line, "syntax", message, fix)


def check_quoted_batch_sizes(config: Config) -> Iterator[Finding]:
    for key in BATCH_SIZE_KEYS:
        value = config.get(key)
        is_text = isinstance(value, str) and value != "auto" and UNKNOWN not in value
        if is_text and (key,) not in config.unquoted and key not in config.set_by_program:
            message = f'"{value}" is text, so DeepSpeed stops when it computes the batch size.'
            if number := config.count(key):
                yield config.finding(DS_CONFIG_SYNTAX, (key,), message, Fix.say(f'"{key}": {number}'))
            else:
                # Text that is not a number is probably a placeholder, which the training program replaces.
                fix = Fix.say("write a number, without quotes")
                yield config.finding(DS_CONFIG_SYNTAX, (key,), message, fix, "warning")


def _check_unquoted_values(config: Config) -> Iterator[Finding]:
    """Report values without quotes, which Hjson reads as text up to the end of the line."""
    placeholders = []
    for path in sorted(config.unquoted, key=lambda path: config.lines[path]):
        value, line = config.get(*path), config.source.excerpt(config.lines[path]).strip()
        if literal := re.match(r"(True|False|None|TRUE|FALSE)\b", value):
            in_json = literal[1].lower().replace("none", "null")
            message = f'DeepSpeed reads Python\'s {literal[1]} as the text "{value}".'
            yield config.finding(DS_CONFIG_SYNTAX, path, message, Fix.say(line.replace(literal[1], in_json)))
        elif _TEMPLATE_PLACEHOLDER.fullmatch(value):
            placeholders.append(path)
        elif re.search(r"[,}]", value) or re.match(r"(true|false|\d[\d.e]*)\s", value):
            fix = Fix.say("put quotes around text, and a comma after each value")
            yield config.finding(DS_CONFIG_SYNTAX, path, f'DeepSpeed reads this value as the text "{value}".', fix)
    if placeholders:
        message = f"This config is a template with {len(placeholders)} placeholders. DeepSpeed would read each as text."
        fix = Fix.say("fill in the placeholders before the job reads the file")
        yield config.finding(DS_CONFIG_SYNTAX, placeholders[0], message, fix, "warning")
