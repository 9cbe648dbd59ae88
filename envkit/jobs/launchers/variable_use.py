"""Where the text of a script sets and reads its variables, whichever of its branches run."""

import re
from typing import NamedTuple

from envkit.jobs.launchers.script import LINES_PER_FILE, Script

_READ = re.compile(r"(?<!\\)\$(?:\{([A-Za-z_]\w*)(\}?)|([A-Za-z_]\w*))")
_MAY_SET = re.compile(
    r"(?<![\w$/.-])(\w+)(?:\[[^\]\n]*\])?(?:\+?=| += |\+\+|--(?!\w))|\$\{(\w+):?=|\b(?:for|select|setenv|set) +\$?(\w+)"
)
_SETS_EACH_NAME = re.compile(r"\b(?:read|mapfile|readarray|getopts|local|declare|export|printf -v|let)\b([^\n;|<]*)")
_LONGEST_LINE = 2000


class Read(NamedTuple):
    line: int
    name: str
    # It is $NAME or ${NAME}, with no index and no operator.
    is_plain: bool


class VariableUse:
    def __init__(self, script: Script) -> None:
        text = script.text
        # The first line that may set each variable. Anything that looks like an assignment counts, even in a comment.
        self.first_set: dict[str, int] = {}
        for index, source in enumerate(script.sources):
            for number, line in enumerate(source.lines, index * LINES_PER_FILE + 1):
                for name in _names_set_by(line[:_LONGEST_LINE]):
                    self.first_set.setdefault(name, number)
        # The line of the first assignment that lint reached, for each variable.
        self.assigned = {name: value.line for name, value in reversed(script.assignments)}
        # The reads that the script's own shell makes.
        self.reads = [
            Read(line + code.count("\n", 0, found.start()), found[1] or found[3], bool(found[2] or found[3]))
            for line, code in script.nodes("simple_expansion", "expansion", "word", "string_content")
            for found in _READ.finditer(code)
        ]
        # Every variable that may be read, also by another shell, in arithmetic, or on a line that is commented out.
        arithmetic = " ".join(re.findall(r"\(\(.*\)\)|\[[^\]\n]*\]|\$\{[#!]\w+|\blet .*", text))
        without_defaults = re.sub(r"""\b(\w+)=["']?\$\{\1:?[-=]""", "", text)
        self.may_be_read = {*re.findall(r"\$\{?(\w+)", without_defaults), *re.findall(r"\w+", arithmetic)}
        printing = r"(?m)^\s*echo\b[^>|;&\n]*$"
        used = set(re.findall(r"\w+", re.sub(r"(?<![$\w{])\w+=", "", re.sub(printing, "", without_defaults))))
        # The variables that the job script itself sets, and then does nothing with but print, each with its line.
        self.only_printed = {
            name: line for name, line in self.assigned.items() if name not in used and 0 < line < LINES_PER_FILE
        }
        # A variable that is given a default, or tested, anywhere is expected to come from outside.
        self.optional = {*re.findall(r"""-[znv] +["']?\$?\{?(\w+)""", text), *re.findall(r"\$\{(\w+):?[-=?+]", text)}
        self.exported = set(re.findall(r"\w+", " ".join(re.findall(r"(?:\bexport\b| -x |--env\b).*", text))))

    @property
    def unread(self) -> dict[str, int]:
        """The variables that the job script itself sets and that nothing reads, each with its line."""
        own = {name: line for name, line in self.assigned.items() if 0 < line < LINES_PER_FILE}
        return {name: line for name, line in own.items() if name not in self.may_be_read}


def _names_set_by(line: str) -> list[str]:
    listed = " ".join(_SETS_EACH_NAME.findall(line))
    names = [name for found in _MAY_SET.findall(line) for name in found if name]
    return [*names, *re.findall(r"(?<![\w$/{-])[A-Za-z_]\w*", listed)]
