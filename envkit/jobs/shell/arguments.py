"""The words and the redirections of one simple command."""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from envkit.jobs.shell.expansion import Code, Expander
from envkit.jobs.shell.lexing import split_words
from envkit.jobs.shell.words import Word

_WRITES = (">", ">>", "&>", "&>>")
_CHAINS = ("list", "pipeline", "negated_command")


def typed_words(code: Code, nodes: Sequence[Node]) -> list[Word]:
    """Return the words that these nodes of one command cover, as they are typed."""
    spans: list[list[int]] = []
    for node in nodes:
        if spans and node.prev_named_sibling is not None and node.prev_named_sibling.end_byte == spans[-1][1]:
            spans[-1][1] = node.end_byte
        else:
            spans.append([node.start_byte, node.end_byte])
    return [word for start, end in spans for word in split_words(code.between(start, end))]


def expand_arguments(expander: Expander, typed: Sequence[Word]) -> tuple[list[Word], list[str | None]]:
    """Return a command's words, and the source text of each. That is None where it did not give exactly one word."""
    words: list[Word] = []
    sources: list[str | None] = []
    for word in typed:
        fields = expander.fields(word)
        words += fields
        sources += [word.text] if len(fields) == 1 else [None] * len(fields)
    return words, sources


def redirects_after(command: Node) -> list[Node]:
    """Return the redirections that end a command. In `A || B >FILE`, tree-sitter-bash gives them to the whole list."""
    node = command
    while node.parent and node.parent.type in _CHAINS and node.next_named_sibling is None:
        node = node.parent
    is_redirected = node.parent is not None and node.parent.type == "redirected_statement"
    return node.parent.named_children[1:] if node.parent and is_redirected else []


def words_after_redirect(code: Code, redirect: Node) -> list[Word]:
    """Return the file of a redirection, and the arguments after it, which tree-sitter-bash takes for further files."""
    return typed_words(code, redirect.children_by_field_name("destination"))


def input_text(code: Code, expander: Expander, redirects: Sequence[Node]) -> Word | None:
    """Return the here-document or here-string that a command gets."""
    text = None
    for node in _with_nested(redirects):
        parts = {child.type: child for child in node.children}
        if "heredoc_body" in parts and "heredoc_start" in parts:
            text = code.of(parts["heredoc_body"])
            if not re.search(r"""['"\\]""", code.of(parts["heredoc_start"]).text):
                text = expander.here_document(text)
        elif node.type == "herestring_redirect" and node.named_children:
            text = expander.joined(code.of(node.named_children[-1]))
    return text


def output_paths(code: Code, expander: Expander, redirects: Sequence[Node]) -> list[Word]:
    """Return the files to which a command's output goes, that of standard output first."""
    writing = [node for node in _with_nested(redirects) if any(child.type in _WRITES for child in node.children)]
    writing.sort(key=lambda node: node.child_by_field_name("descriptor") is not None)
    return [expander.joined(word) for node in writing for word in words_after_redirect(code, node)[:1]]


def _with_nested(redirects: Sequence[Node]) -> Iterator[Node]:
    """Yield each redirection. In `cat <<END >FILE`, the second one is inside the first."""
    return (inner for outer in redirects for inner in (outer, *outer.named_children))
