"""Which branches of a script may run, and what is known about its variables after them."""

import operator
import re
from collections.abc import Sequence

from tree_sitter import Node

from envkit.jobs.shell.expansion import Code, Expander, Variables
from envkit.jobs.shell.words import UNKNOWN, Word

_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-gt": operator.gt,
    "-ge": operator.ge,
    "-lt": operator.lt,
    "-le": operator.le,
}
# Matches a value that holds a command which starts Python.
_STARTS_PYTHON = re.compile(r"\b(python[\d.]*|torchrun|accelerate|deepspeed|srun)(\s|$)|\.py\b")


def possible_cases(variables: Variables, code: Code, node: Node) -> list[list[Node]]:
    """Return the branches of a `case` that may run. An empty branch means that possibly none of them runs."""
    subject = node.child_by_field_name("value")
    value = Expander(variables).joined(code.of(subject)) if subject else Word.at(UNKNOWN, 0)
    branches: list[list[Node]] = []
    for item in (child for child in node.named_children if child.type == "case_item"):
        patterns = [code.of(pattern).text.strip("\"'") for pattern in item.children_by_field_name("value")]
        is_decided = value.is_known and all(re.fullmatch(r"[\w.-]*", pattern) for pattern in patterns)
        if "*" in patterns or (is_decided and value.text in patterns):
            return [*branches, item.named_children]
        if not is_decided:
            branches.append(item.named_children)
    return [*branches, []]


def result_of_test(variables: Variables, code: Code, test: Node) -> bool | None:
    """Return the result of a simple `[ ... ]` test, or None if it is not known."""
    parts = test.named_children[0].children if test.type == "test_command" and test.named_children else []
    words = [Expander(variables).joined(code.of(part)) for part in parts]
    if len(words) == 2 and words[0].text in ("-z", "-n") and UNKNOWN not in words[1].text:
        return bool(words[1].text) == (words[0].text == "-n")
    if len(words) == 3 and words[1].text in _COMPARISONS and None not in (words[0].number, words[2].number):
        return bool(_COMPARISONS[words[1].text](int(words[0].text), int(words[2].text)))
    if (
        len(words) == 3
        and words[1].text in ("=", "==", "!=")
        and all(re.fullmatch(r"[\w.-]*", w.text) for w in words[::2])
    ):
        return (words[0].text == words[2].text) != (words[1].text == "!=")
    return None


def after_branches(outcomes: Sequence[Variables]) -> Variables:
    """Return the variables after branches that ended with these."""
    merged = outcomes[0]
    for other in outcomes[1:]:
        merged.exported |= other.exported
        for name in merged.values.keys() | other.values.keys():
            ours, theirs = merged.values.get(name), other.values.get(name)
            if ours is theirs or [word.text for word in ours or ()] == [word.text for word in theirs or ()]:
                continue
            either = ours or theirs or []
            # Where assumptions are allowed, one of the possible commands says more than none.
            is_kept = merged.takes_defaults and _STARTS_PYTHON.search(Word.join(either, " ").text)
            merged.values[name] = either if is_kept else [Word.at(UNKNOWN, next(iter(either), Word()).line)]
    return merged
