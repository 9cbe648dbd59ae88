"""The table of causes, and the matching of one line against it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

import tomli
from ahocorasick_rs import AhoCorasick

# What starts or ends a traceback. These mean nothing by themselves.
_TRACEBACK_LITERALS = ("Traceback (most recent call", "Error: ", "Error\x1b", "Exception: ", "what():")
_LEADING_LITERAL = re.compile(r"(?:(?:[^\\.*+?()\[\]{}|^$]|\\\W)(?![*?{]))+")


class Tier(IntEnum):
    """Which of two failures in one log is the cause: the lower."""

    NODE = 0  # The machine or the scheduler gives the reason.
    KNOWN = 1
    VAGUE = 2  # Known, but itself the result of something that the log may show.
    APPLICATION = 3
    SIGNAL = 4
    LINK = 5  # What a rank sees when another is gone, or was never there.
    TIMEOUT = 6
    STOPPED = 7
    SYMPTOM = 8
    FACT = 9


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    tier: Tier
    rule: str = ""
    message: str = ""
    fix: str = ""
    check: str = ""
    confirm: str = ""
    explains: str = ""


@dataclass(frozen=True, kw_only=True)
class Sign:
    cause: Cause
    pattern: str
    condition: str
    is_hint: bool
    order: int

    @property
    def literal(self) -> str:
        leading = _LEADING_LITERAL.match(self.pattern)
        return re.sub(r"\\(.)", r"\1", leading[0]) if leading else ""


APPLICATION = Cause(name="application", tier=Tier.APPLICATION)


class Table:
    def __init__(self) -> None:
        raw = tomli.loads(Path(__file__).with_name("causes.toml").read_text(encoding="utf-8"))
        entries = {name: {"tier": "fact", "hints": patterns} for name, patterns in raw.pop("facts").items()}
        self.causes: dict[str, Cause] = {}
        self.signs: list[Sign] = []
        for name, entry in (raw | entries).items():
            patterns = [(text, kind == "hints") for kind in ("signs", "hints") for text in entry.pop(kind, ())]
            rule = entry.pop("rule", name if "fix" in entry else "")
            cause = self.causes[name] = Cause(name=name, tier=Tier[entry.pop("tier").upper()], rule=rule, **entry)
            for text, is_hint in patterns:
                pattern, _, condition = text.partition(" && ")
                self.signs.append(
                    Sign(cause=cause, pattern=pattern, condition=condition, is_hint=is_hint, order=len(self.signs))
                )
        self._by_literal: dict[str, list[Sign]] = {literal: [] for literal in _TRACEBACK_LITERALS}
        for sign in self.signs:
            self._by_literal.setdefault(sign.literal, []).append(sign)
        self.literals = list(self._by_literal)
        self._matcher = AhoCorasick(self.literals)
        self._compiled = cache(re.compile)

    def is_only_a_fact(self, literal: str) -> bool:
        return {sign.cause.tier for sign in self._by_literal[literal]} == {Tier.FACT}

    def matches(self, line: str, body: str, traceback: str) -> Iterator[tuple[Sign, re.Match[str]]]:
        """In the table's order. `body` is the line without its prefixes."""
        found = {index for index, _, _ in self._matcher.find_matches_as_indexes(line, overlapping=True)}
        signs = [sign for index in found for sign in self._by_literal[self.literals[index]]]
        for sign in sorted(signs, key=lambda sign: sign.order):
            if match := self._compiled(sign.pattern).search(line):
                condition = self._compiled(sign.condition)
                if condition.search(body) or condition.search(line) or condition.search(f"{traceback}\n{body}"):
                    yield sign, match


@cache
def table() -> Table:
    return Table()
