"""Parsing a script, and finding its broken line continuations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tree_sitter import Node

from envkit.jobs.shell.expansion import Code
from envkit.jobs.shell.interpreter import MAX_DEPTH, TooComplex
from envkit.jobs.shell.words import Word

_BROKEN_CONTINUATION = re.compile(r"(?<!\\)\\(?:[ \t]+(?:#.*)?|(?<=\s\\)#.*)$")
_NESTING = frozenset(
    """command_substitution process_substitution expansion arithmetic_expansion parenthesized_expression subshell
    compound_statement if_statement case_statement do_group""".split()
)
# In a script that does not parse, these stand in the tree as bare tokens.
_OPENING, _CLOSING = ("$(", "${", "$((", "(", "{", "<("), (")", "}", "))")


@dataclass(frozen=True, kw_only=True)
class ParsedScript:
    code: Code
    # The lines on which a space or a comment follows the final backslash.
    broken_continuations: list[int]
    # The first line that tree-sitter-bash could not parse. bash may still accept it.
    unparsed_line: int | None

    @cached_property
    def nodes(self) -> list[Node]:
        return descendants(self.code.root)

    @cached_property
    def literal_lines(self) -> set[int]:
        """The lines that start inside a here-document or a quoted string."""
        kinds = ("heredoc_body", "raw_string", "string")
        spans = ((node.type, self.code.of(node).lines) for node in self.nodes if node.type in kinds)
        return {line for kind, lines in spans for line in lines if kind == "heredoc_body" or line > lines[0]}


def parse_script(lines: Sequence[str], first_line: int) -> ParsedScript:
    """Parse the lines of a script, and number them from `first_line`."""
    lines = [_without_parser_traps(line) for line in lines]
    code = _parse(lines, first_line)
    _refuse_deep_nesting(code.root)
    literals = [node for node in descendants(code.root) if node.type in ("raw_string", "heredoc_body")]
    literal_lines = {number for node in literals for number in code.of(node).lines[:-1]}
    broken = []
    for index, line in enumerate(lines):
        found = _BROKEN_CONTINUATION.search(line)
        if found and not re.search(r"(^|\s)#", line[: found.start()]) and first_line + index not in literal_lines:
            # Record the broken line continuation, and remove what follows the backslash. The command then parses as its
            # author intended, and this one mistake causes no further findings.
            broken.append(first_line + index)
            lines[index] = line[: found.start() + 1]
    if broken:
        code = _parse(lines, first_line)
    errors = [node for node in descendants(code.root) if node.is_error or node.is_missing]
    unparsed_line = first_line + min(node.start_point[0] for node in errors) if errors else None
    return ParsedScript(code=code, broken_continuations=broken, unparsed_line=unparsed_line)


def descendants(node: Node) -> list[Node]:
    found = [node]
    for item in found:
        found += item.children
    return found


def _without_parser_traps(line: str) -> str:
    """Remove what bash accepts, tree-sitter-bash cannot parse, and lint does not need."""
    # A comment in backticks is the usual way to comment a continued line.
    line = re.sub(r"`#[^`]*`", "", line)
    # Arithmetic with a base, as in $((10#$A)), and arithmetic inside a default.
    line = re.sub(r"(?<=\$\(\()( *)10#", r"\1", line)
    line = re.sub(r"(?<=:-)\$\(\([^\"]*\)\)(?=\})", "$(:)", line)
    # The & of `<<END &`.
    return re.sub(r"""(<<-?\s*['"\\]?\w+['"]?[^<&]*(?:>&\d\s*)?)&\s*$""", r"\1", line)


def _parse(lines: Sequence[str], first_line: int) -> Code:
    return Code(Word.numbered("\n".join(lines) + "\n", first_line))


def _refuse_deep_nesting(root: Node) -> None:
    waiting = [(root, 0)]
    for node, depth in waiting:
        for child in node.children:
            if node.is_error:
                depth += (child.type in _OPENING) - (child.type in _CLOSING)
            if depth > MAX_DEPTH:
                raise TooComplex
            waiting.append((child, depth + (child.type in _NESTING)))
