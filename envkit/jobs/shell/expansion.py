"""Expanding variables, quotes and arithmetic in shell text, as the shell would. Nothing is run."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from envkit.jobs.shell.lexing import CAT_OF_HERE_DOCUMENT, parts_of, split_words
from envkit.jobs.shell.words import (
    HOME_FOLDER,
    OWN_HOST,
    PROJECT_FOLDER,
    UNKNOWN,
    Word,
    absolute,
    arithmetic,
    folder_of,
)

# tree-sitter-bash may end a word at the second $ of `$a/$b`. So it is given a letter in place of that one.
_INNER_DOLLAR = re.compile(rb"(?<=[\w/.-])\$(?=[A-Za-z_])")
_PARAMETER = re.compile(r"\$\{?(#(?=\w))?(\w+|[@*#])(?:\[([^\]]*)\])?(?:(:?[-=?])(.*?))?\}?", re.DOTALL)
# A command that prints a path which follows from its one argument.
_PRINTS_A_PATH = re.compile(
    r"(?P<name>dirname|realpath|readlink +-[fem]) +(?:-- +)?(?P<path>[^|;&]+)"
    r"|cd +(?:-[-P] +)*(?P<folder>[^|;]+?)(?: *[&\d]?>\S* ?(?:/dev/null)?)* *(?:&&|;) *pwd(?: -[LP])?"
)


class Code:
    """Shell text and its parse tree.

    The text may be put together from variables that were set on different lines, as for `bash -c "$COMMAND"`.
    So the line of each byte is stored, and is not taken from the tree.
    """

    def __init__(self, source: Word) -> None:
        # The path of the file from which the shell reads this code, as in $BASH_SOURCE.
        self.path = UNKNOWN
        self._bytes = source.text.encode(errors="replace")
        pairs = zip(source.text, source.lines, strict=True)
        self._lines = [line for character, line in pairs for _ in character.encode(errors="replace")]
        self.root = Parser(Language(tree_sitter_bash.language())).parse(_INNER_DOLLAR.sub(b"_", self._bytes)).root_node

    def between(self, start: int, end: int) -> Word:
        """Return the text between two byte offsets."""
        text = self._bytes[start:end].decode(errors="ignore")
        # Skip UTF-8 continuation bytes, to get one line number for each character.
        starts = (index for index in range(start, end) if self._bytes[index] & 0xC0 != 0x80)
        return Word(text, tuple(self._lines[index] for index, _ in zip(starts, text, strict=False)))

    def of(self, node: Node) -> Word:
        return self.between(node.start_byte, node.end_byte)


class MissingElement(NamedTuple):
    """A read past the end of an array."""

    array: str
    position: int
    length: int
    line: int


@dataclass(kw_only=True)
class Variables:
    # Every value is stored as an array, so a plain variable has one element. "@" holds the positional parameters.
    values: dict[str, list[Word]] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    # Variables that are certainly unset: by `unset`, or because the parent shell did not export them.
    unset: set[str] = field(default_factory=set)
    # True in a shell that srun, mpirun or ssh started.
    per_task: bool = False
    # Assume that the job inherits none of the variables for which the script has a default, as in ${NAME:-DEFAULT}.
    takes_defaults: bool = False
    # The variables that the parent shell has set and not exported.
    not_exported: frozenset[str] = frozenset()
    # All copies share these. The second has the line on which each of the variables above is first read.
    missing_elements: list[MissingElement] = field(default_factory=list)
    unexported_reads: dict[str, int] = field(default_factory=dict)

    def copy(self) -> "Variables":
        return replace(self, values=dict(self.values), exported=set(self.exported), unset=set(self.unset))

    def for_child(self) -> "Variables":
        """Return the variables that a child process inherits."""
        values = {name: value for name, value in self.values.items() if name in self.exported}
        hidden = frozenset(self.values.keys() - values.keys() - {"@", "0", "BASH_SOURCE"})
        return replace(self, values=values, exported=set(values), unset=self.unset | hidden, not_exported=hidden)

    def export(self, name: str, value: Word) -> None:
        self.values[name] = [value]
        self.exported.add(name)

    def get(self, name: str) -> Word | None:
        return next(iter(self.values.get(name, ())), None)

    @property
    def folder(self) -> str:
        """The shell's working folder."""
        return (self.get("PWD") or Word.at(UNKNOWN, 0)).text


class _Part(NamedTuple):
    """An expanded part of a shell word."""

    # Only an array gives more than one word.
    words: list[Word]
    # The shell splits the result of an unquoted expansion at whitespace.
    is_split: bool = False


class Expander:
    """Expands words, which it gets as they are typed."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def joined(self, source: Word) -> Word:
        """Expand to one word, as the shell expands the right side of an assignment."""
        return _joined(self._parts(source))

    def fields(self, source: Word) -> list[Word]:
        """Expand a command's argument, which may give any number of words."""
        done: list[Word] = []
        current: Word | None = None
        for part in self._parts(source):
            for piece in _pieces(part):
                if piece is not None:
                    current = Word.join([current or Word(), piece])
                elif current is not None:
                    done.append(current)
                    current = None
        return done if current is None else [*done, current]

    def here_document(self, body: Word) -> Word:
        """Expand the text of a here-document. Each value takes the line on which it is used."""
        parts = []
        for typed in parts_of(body, is_quoted=True):
            value = _joined([self._quoted_part(typed, escapable="$`\\")])
            parts.append(Word.at(value.text, typed.line) if typed.text[0] in "$`" else value)
        return Word.join(parts)

    def _parts(self, source: Word) -> Iterator[_Part]:
        if re.match(r"~(/|$)", source.text):
            yield _Part([self._variables.get("HOME") or Word.at(HOME_FOLDER, source.line)])
            source = source[1:]
        for typed in parts_of(source):
            text = typed.text
            if text[0] == '"':
                inside = list(parts_of(typed[1:-1], is_quoted=True))
                yield from (
                    (self._quoted_part(part, escapable='$`"\\') for part in inside) if inside else [_Part([Word()])]
                )
            elif text[0] == "'":
                yield _Part([typed[1:-1]])
            elif text[0] == "\\":
                yield _Part([] if text == "\\\n" else [typed[1:]])
            elif len(text) > 1 and text[0] in "$`<>":
                yield _Part(self._expansion(typed), is_split=True)
            else:
                yield _Part([typed])

    def _quoted_part(self, typed: Word, *, escapable: str) -> _Part:
        text = typed.text
        if text == "\\\n":
            return _Part([Word()])
        if len(text) > 1 and text[0] in "$`":
            # Inside quotes, the shell does not expand the ~ of a default value.
            tilde = re.match(r"\$\{\w+:?[-=](?=~)", text)
            escaped = (
                Word.join([typed[: tilde.end()], Word.at("\\", typed.line), typed[tilde.end() :]]) if tilde else typed
            )
            words = self._expansion(escaped)
            # An empty "${ARRAY[@]}" gives no argument at all, and any other empty value gives an empty one.
            return _Part(words if words or "@" in text else [Word()])
        return _Part([typed[1:] if text[0] == "\\" and text[1:] and text[1] in escapable else typed])

    def _expansion(self, source: Word) -> list[Word]:
        text = source.text
        if text.startswith(("$((", "$[")):
            return [Word.at(self.calculate(text[3:-2] if text.startswith("$((") else text[2:-1]), source.line)]
        if text.startswith(("$(", "`")):
            return [self._output(source)]
        return self._parameter(source)

    def _output(self, source: Word) -> Word:
        """Return what a command substitution prints, for the few commands whose output is certain."""
        if document := CAT_OF_HERE_DOCUMENT.fullmatch(source.text):
            body = source[document.start("body") : document.end("body")]
            return body if document["quote"] else self.here_document(body)
        command, output = source.text[1 if source.text[0] == "`" else 2 : -1].strip(), UNKNOWN
        if command.startswith("expr "):
            output = self.calculate(command[5:].replace("\\*", "*"))
        elif re.fullmatch(r"hostname( -\w+)*", command) and self._variables.per_task:
            output = OWN_HOST
        elif re.fullmatch(r"pwd( -[LP])?", command):
            output = self._variables.folder
        elif found := re.fullmatch(r"(?:which|command -v) ([\w.-]+)", command):
            output = f"{UNKNOWN}/{found[1]}"
        elif command == "git rev-parse --show-toplevel":
            output = PROJECT_FOLDER
        elif found := _PRINTS_A_PATH.fullmatch(command):
            output = self._path(found["name"], Word.at(found["path"] or found["folder"], source.line))
        return Word.at(output, source.line)

    def _path(self, command: str | None, argument: Word) -> str:
        words = list(split_words(argument))
        if len(words) != 1 or not (path := self.joined(words[0]).text):
            return UNKNOWN
        return folder_of(path) if command == "dirname" else absolute(path, self._variables.folder)

    def _parameter(self, source: Word) -> list[Word]:
        """Expand $NAME, ${NAME[INDEX]}, ${#NAME[@]} or ${NAME:-DEFAULT}. Any other form is unknown."""
        text, unknown = source.text, [Word.at(UNKNOWN, source.line)]
        if not (match := _PARAMETER.fullmatch(text)):
            return unknown
        length, name, index, operator, _ = match.groups()
        if name == "#":
            length, name, index = "#", "@", "@"
        if name.isdigit() and int(name[:9]):
            arguments = self._variables.values.get("@")
            words = arguments[int(name[:9]) - 1 : int(name[:9])] if arguments is not None else None
        else:
            words = self._variables.values.get(name.replace("*", "@"), [] if name in self._variables.unset else None)
        if name in self._variables.not_exported and name not in self._variables.values and not operator:
            self._variables.unexported_reads.setdefault(name, source.line)
        if words is None:
            # The script does not set this variable, but may inherit it from the shell that submits the job. So its
            # value is unknown, even in ${NAME:-DEFAULT}.
            is_the_schedulers = name.startswith(("SLURM_", "PBS_", "LSB_"))
            if not operator or not self._variables.takes_defaults or is_the_schedulers:
                return unknown
            words = []
        if length:
            return (
                [Word.at(str(len(words)), source.line)] if index == "@" and all(w.is_known for w in words) else unknown
            )
        if "@" not in (name, index) and "*" not in (name, index):
            position = self.calculate(index or "0")
            # An array element of unknown value may expand to several words, so the indexes after it are uncertain.
            is_sure = position.isdigit() and all(word.text != UNKNOWN for word in words[: int(position)])
            if is_sure and index and not operator and 0 < len(words) <= int(position):
                self._variables.missing_elements.append(MissingElement(name, int(position), len(words), source.line))
            words = words[int(position) :][:1] if is_sure else unknown
        if operator and not any(word.text for word in words):
            if "?" in operator:
                return unknown
            words = [self.joined(source[match.start(5) : match.end(5)])]
            if "=" in operator:
                self._variables.values[name] = words
        return [Word.join(words, " ")] if "*" in (name, index) else words

    def calculate(self, expression: str) -> str:
        """Return the value of an arithmetic expression, or UNKNOWN."""

        def value(match: re.Match[str]) -> str:
            word = self._variables.get(match[1])
            return word.text if word else UNKNOWN

        return arithmetic(re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", value, expression.replace('"', "")))


def _joined(parts: Iterable[_Part]) -> Word:
    return Word.join(Word.join(part.words, " ") for part in parts)


def _pieces(part: _Part) -> Iterator[Word | None]:
    """Yield the text of a part, with None wherever one argument ends and the next begins."""
    for index, word in enumerate(part.words):
        if index:
            yield None
        if not part.is_split:
            yield word
            continue
        for match in re.finditer(r"\s+|\S+", word.text):
            yield None if match[0].isspace() else word[match.start() : match.end()]
