"""Shell text that keeps the line of each character, with placeholders for values that only the running job knows."""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# Each placeholder below stands for a value that exists only when the job runs. They are Unicode private-use characters,
# which the bash grammar parses as letters. UNKNOWN is any such value, like the output of a command.
UNKNOWN = "\ue000"
# $SLURM_NODEID, $SLURM_PROCID or $SLURM_LOCALID when the batch shell expands it. There it is always 0.
BATCH_RANK = "\ue001"
# $SLURM_NODEID, $SLURM_PROCID or $SLURM_LOCALID when a shell inside each task expands it, so it can differ by task.
TASK_RANK = "\ue002"
# The output of `hostname` in a task, which differs from node to node.
OWN_HOST = "\ue003"
# The folder from which the job is submitted, and the user's home folder.
SUBMIT_FOLDER = "\ue004"
HOME_FOLDER = "\ue005"
# The top folder of the project, which a script reaches from its own path or by asking git.
PROJECT_FOLDER = "\ue006"
PLACEHOLDER = re.compile("[\ue000-\ue006]")
_MAX_WORD_LENGTH = 200_000
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: operator.mod,
}


@dataclass(frozen=True)
class Word:
    text: str = ""
    # The line on which each character of the text was written.
    lines: tuple[int, ...] = ()

    @classmethod
    def at(cls, text: str, line: int) -> "Word":
        """Return text that stands on one line."""
        return cls(text, (line,) * len(text))

    @classmethod
    def numbered(cls, text: str, first_line: int = 1) -> "Word":
        """Return text of several lines, which are numbered from `first_line`."""
        numbers = (number for number, line in enumerate(text.split("\n"), first_line) for _ in range(len(line) + 1))
        return cls(text, tuple(numbers)[: len(text)])

    @classmethod
    def join(cls, words: Iterable["Word"], gap: str = "") -> "Word":
        text = ""
        lines: tuple[int, ...] = ()
        for index, word in enumerate(words):
            between = gap if index else ""
            text, lines = text + between + word.text, lines + (word.line,) * len(between) + word.lines
            if len(text) > _MAX_WORD_LENGTH:
                return cls.at(UNKNOWN, word.line)
        return cls(text, lines)

    def __getitem__(self, part: slice) -> "Word":
        return Word(self.text[part], self.lines[part])

    @property
    def line(self) -> int:
        return self.lines[0] if self.lines else 0

    @property
    def is_known(self) -> bool:
        return not PLACEHOLDER.search(self.text)

    @property
    def number(self) -> int | None:
        return int(self.text) if re.fullmatch(r"[0-9]{1,9}", self.text) else None

    def split_lines(self) -> list["Word"]:
        """Return the lines that are not empty."""
        return [self[found.start() : found.end()] for found in re.finditer(r".+", self.text)]

    def unescape(self, pattern: str) -> "Word":
        """Return the word with each match of the pattern replaced by its first group."""
        parts, position = [], 0
        for match in re.finditer(pattern, self.text):
            parts += [self[position : match.start()], self[match.start(1) : match.end(1)] if match[1] else Word()]
            position = match.end()
        return Word.join([*parts, self[position:]])


def printable(text: str) -> str:
    """Return the text as people would write it, with "..." for each value that is not known."""
    text = text.replace(PROJECT_FOLDER, SUBMIT_FOLDER).replace(f"{SUBMIT_FOLDER}/", "")
    return PLACEHOLDER.sub("...", text.replace(SUBMIT_FOLDER, ".").replace(HOME_FOLDER, "~"))


def absolute(path: str, folder: str) -> str:
    """Return the path as seen from a working folder. A path that starts with a placeholder may be absolute already."""
    return path if path.startswith("/") or PLACEHOLDER.match(path) else f"{folder}/{path}"


def folder_of(path: str) -> str:
    """Return what `dirname` prints."""
    folder, slash, name = path.rstrip("/").rpartition("/")
    if UNKNOWN in name:
        return UNKNOWN
    if PLACEHOLDER.search(name) or name in (".", ".."):
        return f"{path}/.."
    return (folder or "/") if slash else "."


def arithmetic(expression: str) -> str:
    """Return the value of an expression whose variables are already expanded, or UNKNOWN if it cannot be computed."""
    if expression.strip() in (BATCH_RANK, TASK_RANK):
        return expression.strip()

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError

    try:
        return str(value(ast.parse(expression.strip(), mode="eval").body)) if len(expression) < 200 else UNKNOWN
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        return UNKNOWN
