"""Splitting a command line into its options and the words that follow them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from envkit.jobs.shell.words import UNKNOWN, Word


@dataclass(frozen=True, kw_only=True)
class Option:
    value: Word
    line: int
    # The indexes of the option and its value among the command's arguments.
    positions: range = range(0)

    @classmethod
    def at(cls, text: str, line: int) -> "Option":
        """Return an option whose value does not come from the command line."""
        return cls(value=Word.at(text, line), line=line)


@dataclass(frozen=True, kw_only=True)
class Options:
    # The keys are normalized: --nproc-per-node is stored as "nproc_per_node".
    given: dict[str, Option] = field(default_factory=dict)
    # The words after the last option.
    rest: Sequence[Word] = ()
    # True if an unknown word, such as $EXTRA_ARGS, stands among the options and may expand to further ones.
    incomplete: bool = False

    def get(self, *names: str) -> Option | None:
        """Return the first of these options that is given."""
        return next((self.given[name] for name in names if name in self.given), None)

    def text(self, *names: str) -> str:
        option = self.get(*names)
        return option.value.text if option else ""

    def number(self, *names: str) -> int | None:
        option = self.get(*names)
        return option.value.number if option else None


def parse_options(words: Sequence[Word], flags: Collection[str]) -> Options:
    """Read options up to the first word that is not one. The options named in `flags` take no value."""
    given: dict[str, Option] = {}
    index, incomplete = 0, False
    while index < len(words):
        word, start = words[index], index
        index += 1
        if word.text == UNKNOWN and index < len(words):
            incomplete = True
            continue
        if word.text == "--" or not word.text.startswith("-"):
            rest = words[index:] if word.text == "--" else words[start:]
            return Options(given=given, rest=rest, incomplete=incomplete)
        name, has_value = word.text.lstrip("-").partition("=")[0], "=" in word.text
        value = word[word.text.index("=") + 1 :] if has_value else Word()
        if not word.text.startswith("--") and len(name) > 1:
            # A short option with its value attached, as in -N2.
            name, has_value, value = name[0], True, word[2:]
        name = name.replace("-", "_")
        if not has_value and name not in flags and index < len(words) and not words[index].text.startswith("--"):
            value, index = words[index], index + 1
        given[name] = Option(value=value, line=word.line, positions=range(start, index))
    return Options(given=given, incomplete=incomplete)


def parse_python_options(words: Sequence[Word]) -> Options:
    """Read the interpreter's own options. They end at the script, or at -c or -m, whose value starts `rest`."""
    given: dict[str, Option] = {}
    index = 0
    while index < len(words) and words[index].text.startswith("-"):
        word = words[index]
        index += 1
        if word.text.startswith("--") or word.text == "-":
            given[word.text.lstrip("-").partition("=")[0]] = Option(value=Word(), line=word.line)
            continue
        for end, letter in enumerate(word.text[1:], 2):
            given[letter] = Option(value=Word(), line=word.line)
            if letter in "cm":
                return Options(given=given, rest=[*([word[end:]] if word.text[end:] else []), *words[index:]])
            if letter in "WX":
                index += not word.text[end:]
                break
    return Options(given=given, rest=words[index:])


class Candidate(NamedTuple):
    """A word among a program's arguments, read as if it were an option that takes a value."""

    word: Word
    name: str
    # What follows the word's =, or else the next word.
    value: str
    following: Word


def candidates(words: Sequence[Word]) -> Iterator[Candidate]:
    for word, following in itertools.pairwise([*words, Word()]):
        name, equals, attached = word.text.partition("=")
        yield Candidate(word, name, attached if equals else following.text, following)


def find_argument(words: Sequence[Word], *names: str) -> Option | None:
    """Find a long option anywhere among the words. This is for the training program, whose options are not known."""
    for index, word in enumerate(words):
        name, has_value, _ = word.text.partition("=")
        if name.startswith("--") and name[2:].replace("-", "_") in names:
            following = [other for other in words[index + 1 : index + 2] if not other.text.startswith("-")]
            return Option(value=word[len(name) + 1 :] if has_value else next(iter(following), Word()), line=word.line)
    return None
