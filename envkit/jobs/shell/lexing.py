"""Finding where the quotes, expansions and words of shell text end.

tree-sitter-bash gives the structure of a script, but misreads some words, such as `$a/$b.pt` before a line
continuation, and misses expansions in here-documents. So words are read from their text.
"""

import re
from collections.abc import Iterator

from envkit.jobs.shell.words import Word

# $(cat <<END ... END), whose text may hold any quotes and brackets.
CAT_OF_HERE_DOCUMENT = re.compile(
    r"""\$\(\s*cat *<<-? *(?P<quote>['"\\]?)(?P<end>\w+)['"]? *\n(?P<body>(?:.*\n)*?)[ \t]*(?P=end)\s*\)"""
)
_CLOSERS = {'"': '"', "`": "`", "$(": ")", "<(": ")", ">(": ")", "(": ")", "${": "}", "$[": "]"}
_SIMPLE = re.compile(r"""\\.|\$'(?:\\.|[^'\\])*'|'[^']*'|\$(?:[A-Za-z_]\w*|[\d@*#?$!-])""", re.DOTALL)
_OPENER = re.compile(r"""\$[({\[]|[<>]?\(|["`]""")
_GAP = re.compile(r"(?:\s|\\\n|(?<!\S)#.*)*")
_PLAIN = re.compile(r"""[^\s\\'"`$<>()\]}]+|.""", re.DOTALL)


def end_of_part(text: str, start: int, *, is_quoted: bool = False) -> int:
    """Return the end of the escape, quoted string, expansion or plain text at `start`.

    With `is_quoted`, the text stands inside double quotes or a here-document, where quotes and brackets are plain.
    """
    if is_quoted and (text[start] not in "\\$`" or text.startswith("$'", start)):
        return _end(_PLAIN, text, start)
    if whole := CAT_OF_HERE_DOCUMENT.match(text, start) or _SIMPLE.match(text, start):
        return whole.end()
    if not (opener := _OPENER.match(text, start)):
        return _end(_PLAIN, text, start)
    position, closer = opener.end(), _CLOSERS[opener[0]]
    while position < len(text) and text[position] != closer:
        position = end_of_part(text, position, is_quoted=closer in '"`')
    return min(position + 1, len(text))


def parts_of(source: Word, *, is_quoted: bool = False) -> Iterator[Word]:
    position = 0
    while position < len(source.text):
        start, position = position, end_of_part(source.text, position, is_quoted=is_quoted)
        yield source[start:position]


def split_words(source: Word) -> Iterator[Word]:
    """Yield each word as it is typed. Comments are left out."""
    text = source.text
    position = _end(_GAP, text, 0)
    while position < len(text):
        start = position
        while position < len(text) and not text[position].isspace():
            position = end_of_part(text, position)
        word = source[start:position]
        while word.text.endswith("\\\n"):
            word = word[:-2]
        yield word
        position = _end(_GAP, text, position)


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
