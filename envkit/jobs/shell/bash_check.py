"""Asking bash whether a script's syntax is valid. With -n, bash reads the script and runs none of it."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass

from envkit import process

_TIMEOUT_SECONDS = 20
_COMPLAINT = re.compile(r": line (\d+): (?!`)(.*)")
_OPEN_HERE_DOCUMENT = re.compile(r"here-document at line (\d+) delimited by end-of-file \(wanted `(.*)'\)")
_OPEN_QUOTE = re.compile(r"""looking for matching `(["'`])'""")
# A comment, an escaped character, or a quote.
_QUOTING = re.compile(r"""(?:^|(?<=\s))#.*|\\.|["'`]""")


class NotChecked(Exception):
    """bash gave no answer. The argument is the reason."""


@dataclass(frozen=True, kw_only=True)
class Complaint:
    line: int
    # What bash said.
    text: str
    # For a here-document that never ends: its end marker. bash only warns about that.
    end_marker: str = ""


def ask_bash(text: str) -> Complaint | None:
    """Return bash's first complaint about a script, or None if it has none."""
    if not (bash := shutil.which("bash", path=f"{os.defpath}:{os.environ.get('PATH', '')}")):
        raise NotChecked("there is no bash here to check the script's syntax")
    # bash -n does not run `shopt`, so the script cannot turn this syntax on by itself.
    options = ["-O", "extglob"] if "extglob" in text else []
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as copy:
            copy.write(text + "\n")
            copy.flush()
            outcome = process.run([bash, *options, "-n", copy.name], timeout=_TIMEOUT_SECONDS, env={"LC_ALL": "C"})
    except OSError as error:
        raise NotChecked(f"a copy of the script for bash -n could not be written: {error.strerror}") from None
    if open_document := _OPEN_HERE_DOCUMENT.search(outcome.output):
        return Complaint(line=int(open_document[1]), text=open_document[0], end_marker=open_document[2])
    if found := next((found for found in _COMPLAINT.finditer(outcome.output) if "warning:" not in found[2]), None):
        return Complaint(line=_line_at_fault(text, int(found[1]), found[2]), text=found[2])
    if not outcome.ok:
        raise NotChecked(f"bash -n {outcome.ending}")
    return None


def _line_at_fault(text: str, reported: int, complaint: str) -> int:
    """Return the line to correct. bash reports where it gave up, which for an open quote or block is much later."""
    lines = text.split("\n")
    if (quote_line := _unclosed_quote(text)) and (_OPEN_QUOTE.search(complaint) or quote_line < reported):
        return quote_line
    if "unexpected end of file" in complaint:
        return _unclosed_block(lines) or min(reported, len(lines))
    return min(reported, len(lines))


def _unclosed_quote(text: str) -> int | None:
    """Return the line of the first quote that runs over lines, to the end or to a quote that looks like an opening."""
    position = 0
    while found := _QUOTING.search(text, position):
        position = found.end()
        if found[0] in "\"'`":
            inside = "[^']*'" if found[0] == "'" else rf"(?:\\.|[^\\{found[0]}])*{found[0]}"
            closed = re.compile(inside, re.DOTALL).match(text, position)
            if not closed or ("\n" in closed[0] and re.match(r"[ =(].[\w$/.-]", text[closed.end() - 2 :][:3])):
                return text.count("\n", 0, position) + 1
            position = closed.end()
    return None


def _unclosed_block(lines: list[str]) -> int | None:
    """Return the line of an `if`, a loop, a `case` or a function that is not closed at its own indentation."""
    closers = {"if": "fi", "for": "done", "while": "done", "until": "done", "case": "esac", "{": "}"}
    open_blocks: list[tuple[int, str, int]] = []
    for number, line in enumerate(lines, 1):
        if number > 1 and lines[number - 2].endswith("\\"):
            # This line holds further arguments, whatever they look like.
            line = f": {line}"
        indentation = len(line) - len(line.lstrip())
        code = re.sub(r"""(^|\s)#.*|"[^"]*"|'[^']*'|\$\{[^}]*\}""", "", line)
        for word in re.findall(
            r"(?:^|[;&|)]|\bdo|\bthen)\s*(if|for|while|until|case|fi|done|esac|[{}])(?![\w=])", code
        ):
            if word in closers:
                open_blocks.append((number, closers[word], indentation))
            elif matching := [block for block in open_blocks if block[1] == word]:
                aligned = [block for block in matching if block[2] == indentation or block[0] == number]
                open_blocks.remove((aligned or matching)[-1])
    return open_blocks[-1][0] if open_blocks else None
