"""Comparing the names that only the cluster can confirm with those in the project's other job scripts."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from envkit.jobs.launchers.script import Script
from envkit.rules import Family, Finding, Fix, Rule

DIFFERS_FROM_OTHER_JOBS = Rule(
    id="differs-from-other-jobs",
    family=Family.JOBS,
    severity="warning",
    meaning=(
        "A partition, an account, an environment, a module or a path is in none of the project's other job scripts, "
        "and several of them have one that is spelt almost the same."
    ),
    harm="If it is a slip, the job is refused, or fails in its first seconds.",
    remedy="Use the spelling of the other scripts, or silence the rule if the difference is meant.",
)

# For each kind of name: a pattern that finds it, and how alike a near match is at least.
_NAMES = {
    "partition": (r"^#(?:SBATCH +(?:-p *|--partition[= ])|(?:PBS|BSUB) +-q +)\"?([\w.-]+)", 0.72),
    "account": (r"^#(?:SBATCH +(?:-A *|--account[= ])|PBS +-A +|BSUB +-P +)\"?([\w.@-]+)", 0.85),
    "environment": (r"^\s*(?:conda|mamba|micromamba|source) +activate +([\w.-]+)\s*$", 0.8),
    "module": (r"^\s*(?:module +(?:load|add)|ml) +([\w./+-]+)\s*$", 0.9),
    "path": (r"^\s*(?:source|\.|cd) +\"?((?:/|~|\$)[\w./${}@+-]+)", 0.85),
}
_FEWEST_OTHERS = 2


def check_against_siblings(script: Script) -> Iterator[Finding]:
    source = script.sources[0]
    if not script.is_batch_job or script.is_embedded:
        return
    others = script.project.other_jobs(source.path)
    for kind, (pattern, least) in _NAMES.items():
        own = list(re.finditer(pattern, source.text, re.MULTILINE))
        counts = (
            Counter(name for text in others for name in set(re.findall(pattern, text, re.MULTILINE))) if own else {}
        )
        usual = [name for name, count in counts.items() if count >= _FEWEST_OTHERS and name not in source.text.split()]
        for found in (found for found in own if found[1] not in counts):
            close = difflib.get_close_matches(found[1], usual, 1, least)
            if close and _looks_like_a_slip(found[1], close[0]):
                message = f"No other job script names the {kind} {found[1]}, and {counts[close[0]]} name {close[0]}."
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
    lacks_a_letter = any(longer[:index] + longer[index + 1 :] == shorter for index in range(len(longer)))
    return len(shorter) > 2 and longer.isalpha() and (lacks_a_letter or sorted(shorter) == sorted(longer))
