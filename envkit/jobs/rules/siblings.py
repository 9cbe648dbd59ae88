"""Comparing the names that only the cluster can confirm with those in the project's other job scripts."""

import difflib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator

from envkit.jobs.launchers.script import Script
from envkit.jobs.spelling import is_one_slip
from envkit.rules import Family, Finding, Fix, Rule

DIFFERS_FROM_OTHER_JOBS = Rule(
    id="differs-from-other-jobs",
    family=Family.JOBS,
    severity="warning",
    meaning=(
        "A partition, an account, an environment, a module or a path is in none of the project's other job scripts, "
        "and they have one that is spelt almost the same. Or this job lacks a line that the others have, such as an "
        "activation."
    ),
    harm="If it is a slip, the job is refused, or fails in its first seconds.",
    remedy="Use the spelling of the other scripts, or silence the rule if the difference is meant.",
)

# For each kind of name: a pattern that finds it, and how alike a near match is at least.
_NAMES = {
    "partition": (r"^#(?:SBATCH +(?:-p *|--partition[= ])|(?:PBS|BSUB) +-q +)\"?([\w.-]+)", 0.72),
    "account": (r"^#(?:SBATCH +(?:-A *|--account[= ])|PBS +-A +|BSUB +-P +)\"?([\w.@-]+)", 0.85),
    "reservation": (r"^#SBATCH +--reservation[= ]\"?([\w.-]+)", 0.85),
    "quality of service": (r"^#SBATCH +(?:-q *|--qos[= ])\"?([\w.-]+)", 0.8),
    "feature": (r"^#SBATCH +(?:-C *|--constraint[= ])\"?([\w.-]+)", 0.8),
    "resource": (r"^#SBATCH +--gres[= ]\"?([\w.:-]+?)(?::\d+)?\"?\s", 0.8),
    "environment": (r"^\s*(?:conda|mamba|micromamba|source) +activate +([\w.-]+)\s*$", 0.8),
    "module": (r"^\s*(?:module +(?:load|add)|ml) +([\w./+-]+)\s*$", 0.9),
    "path": (r"^[^#\n]*?(?:^|[\s=\"':])((?:/|~|\$)[\w.${}@+-]*/[\w./${}@+-]+)", 0.85),
}
# Any of these may choose the Python that a job runs.
_CHOOSES_PYTHON = re.compile(
    r"^[^#\n]*(activate|workon|\bmodule |\bml |\bsource |^\s*\. |PATH=|/bin/python|\b(uv|pixi|poetry|conda|pipenv) run"
    r"|apptainer|singularity|docker|container|--environment|--export|-V\b)",
    re.MULTILINE,
)
_ACTIVATION = re.compile(r"^ *((?:conda|mamba|source) +activate +\S+|(?:source|\.) +\S+/activate)\s*$", re.MULTILINE)
_FEWEST_OTHERS = 2
# What a job may lack. For each: a pattern for the line that provides it, and one for anything that may stand in.
_USUAL_LINES = {
    "names no account": (r"^#SBATCH +(?:-A|--account).*", r"-A\b|--account"),
    "names no partition": (r"^#SBATCH +(?:-p|--partition).*", r"SBATCH.* -p|--partition"),
    "loads no CUDA module": (r"^ *(?:module +load|ml) .*\b(?:cuda|CUDA)\b.*", r"(?m)^[^#\n]*(module|ml) .*(?i:cuda)"),
    "does not set PYTHONPATH": (r"^ *export +PYTHONPATH=.*", r"(?m)^[^#\n]*(PYTHONPATH|pip install)"),
    "asks for no GPU": (r"^#SBATCH +(?:--gres[= ]gpu|--gpus|-G).*", r"(?m)^#SBATCH.*(gpu:|gres|--gpus|-G)|(?i:cpu\b)"),
}
_FEWEST_USERS = 3


def check_against_siblings(script: Script) -> Iterator[Finding]:
    source = script.sources[0]
    if not script.is_batch_job or script.is_embedded:
        return
    others = script.project.other_jobs(source.path)
    yield from _check_spellings(script, others)
    if script.launches:
        yield from _check_lack_of_activation(script, others)
        yield from _check_usual_lines(script, others)


def _check_spellings(script: Script, others: list[str]) -> Iterator[Finding]:
    source = script.sources[0]
    for kind, (pattern, least) in _NAMES.items():
        own = list(re.finditer(pattern, source.text, re.MULTILINE))
        counts = (
            Counter(name for text in others for name in set(re.findall(pattern, text, re.MULTILINE))) if own else {}
        )
        # The paths of a project often differ by a letter on purpose, so one other script proves little about them.
        fewest = 2 if kind == "path" else 1
        usual = [name for name, count in counts.items() if count >= fewest and name not in source.text.split()]
        for found in (found for found in own if found[1] not in counts):
            close = difflib.get_close_matches(found[1], usual, 1, least)
            if close and _looks_like_a_slip(found[1], close[0]):
                message = (
                    f"No other job script names the {kind} {found[1]}, and {close[0]} is in {counts[close[0]]} of them."
                )
                line = source.text.count("\n", 0, found.start(1)) + 1
                yield script.finding(DIFFERS_FROM_OTHER_JOBS, line, found[1], message, Fix.say(f"write {close[0]}"))


def _looks_like_a_slip(name: str, usual: str) -> bool:
    """Tell a slip from a deliberate variant. In a slip, one word has a letter too many, too few or out of place."""
    words, usual_words = (re.split(r"[/_-]+", text.lower().rstrip("/")) for text in (name, usual))
    different = [(one, other) for one, other in itertools.zip_longest(words, usual_words, fillvalue="") if one != other]
    if len(different) != 1:
        # Only the letter case or the separators differ, if no word does.
        return not different and name.rstrip("/") != usual.rstrip("/")
    shorter, longer = sorted(different[0], key=len)
    return len(shorter) > 2 and longer.isalpha() and is_one_slip(shorter, longer)


def _check_lack_of_activation(script: Script, others: list[str]) -> Iterator[Finding]:
    """Report a job that chooses no Python, in a project whose other jobs nearly all activate an environment."""
    if _CHOOSES_PYTHON.search(script.text) or "/" in script.launches[0].command.name:
        return
    activations = [found[1] for found in map(_ACTIVATION.search, others) if found]
    if len(activations) >= max(_FEWEST_OTHERS, 0.7 * len(others)):
        message = f"This job activates no environment, and {len(activations)} other job scripts of the project do."
        fix = Fix.say(f"set it up as they do: {max(activations, key=activations.count)}")
        yield script.finding(DIFFERS_FROM_OTHER_JOBS, script.launches[0].line, "activation", message, fix)


def _check_usual_lines(script: Script, others: list[str]) -> Iterator[Finding]:
    """Report what every other job that starts the same program has, and this one lacks or does differently."""
    launch = script.launches[-1]
    program = os.path.basename(launch.target.text) if launch.target else ""
    users = [text for text in others if program and re.search(rf"(?<![\w-]){re.escape(program)}(?!\w)", text)]
    if len(users) < _FEWEST_USERS or script.sourcing_lines:
        return
    start = f"The {len(users)} other job scripts that start {program}"
    for lack, (usual, stand_in) in _USUAL_LINES.items():
        lines = [found[0].strip() for text in users if (found := re.search(usual, text, re.MULTILINE))]
        if len(lines) == len(users) and not re.search(stand_in, script.text):
            fix = Fix.say(f"add a line such as: {script.sources[0].hide_secrets(max(lines, key=lines.count))}")
            yield script.finding(
                DIFFERS_FROM_OTHER_JOBS, launch.line, lack, f"This job {lack}. {start} have such a line.", fix
            )
    activations = {found[1].split()[-1] if (found := _ACTIVATION.search(text)) else "" for text in users}
    own = _ACTIVATION.search(script.sources[0].text)
    if own and len(activations) == 1 and all(activations) and not any(own[1].split()[-1] in text for text in others):
        line, usual = script.sources[0].text.count("\n", 0, own.start(1)) + 1, activations.pop()
        message = f"No other job script activates this environment. {start} activate {usual}."
        yield script.finding(DIFFERS_FROM_OTHER_JOBS, line, own[1].split()[-1], message, Fix.say(f"write {usual}"))
