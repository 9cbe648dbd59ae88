"""Finding a script's directives, such as its #SBATCH lines, including those that the scheduler will ignore."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from envkit.jobs.shell.expansion import Code
from envkit.jobs.shell.words import UNKNOWN, Word
from envkit.schedulers.interface import Argument, Scheduler, Submission
from envkit.schedulers.known import SCHEDULERS, SLURM

DIRECTIVE = re.compile(rf"^[ \t]*({'|'.join(scheduler.prefix for scheduler in SCHEDULERS)})\b", re.MULTILINE)
_WORD = re.compile(r"""(?:\\.|"[^"]*"|'[^']*'|[^\s#])+|#.*""")
_DIRECTIVE_LIKE = re.compile(r"\s*#[#!]?\s*\d*([A-Za-z]{3,7}):?\s+--?\w")


@dataclass(frozen=True, kw_only=True)
class Directives:
    """Each dictionary maps a line number to the text of that line."""

    # Slurm, if the script has no directive at all.
    scheduler: Scheduler
    # The directives that the scheduler reads.
    active: dict[int, str] = field(default_factory=dict)
    # The directives after the first command, where the scheduler stops reading.
    late: dict[int, str] = field(default_factory=dict)
    misspelt: dict[int, str] = field(default_factory=dict)
    # The line of the first command, or 0 if there is none.
    first_command: int = 0

    @property
    def are_present(self) -> bool:
        """Whether the script is meant for a scheduler, even if that reads none of its directives."""
        return bool(self.active or self.late)

    def read(self, lines: Mapping[int, str]) -> Submission:
        """Return what the scheduler makes of these directives."""
        arguments = [word for number, line in lines.items() for word in self.arguments(line, number)]
        return self.scheduler.read_directives(arguments)

    def arguments(self, line: str, number: int) -> Iterator[Argument]:
        """Yield the words of a directive, without quotes and without its trailing comment."""
        for word in _WORD.findall(line.lstrip()[len(self.scheduler.prefix) :]):
            if not word.startswith("#") and word != "\\":
                text = re.sub(r"""\\(.)|["']""", r"\1", word)
                yield Argument(text, number, is_known=Word.at(text, 0).is_known)


def read_directives(text: Word, code: Code) -> Directives:
    """Sort the directives of a script. Its parsed `code` tells a comment from a line of a here-document."""
    comments = {code.of(node).line for node in code.root.children if node.type == "comment"}
    lines = {line.line: line.text for line in text.split_lines() if line.text.strip(f" \t{UNKNOWN}")}
    commands = (number for number, line in lines.items() if not line.lstrip().startswith(("#", UNKNOWN)))
    first_command = next(commands, 0)
    head = {number: line for number, line in lines.items() if not first_command or number < first_command}
    tail = {number: line for number, line in lines.items() if number in comments and number not in head}
    # A script may serve several schedulers. It is read for the one that it says most to.
    scheduler = max(SCHEDULERS, key=lambda known: sum(line.startswith(known.prefix) for line in (head | tail).values()))
    active, late = ({n: line for n, line in part.items() if line.startswith(scheduler.prefix)} for part in (head, tail))
    if not active and not late:
        scheduler = next((known for known in SCHEDULERS if _misspelt(head, known, is_alone=True)), SLURM)
    misspelt = _misspelt(head, scheduler, is_alone=not active and not late)
    return Directives(scheduler=scheduler, active=active, late=late, misspelt=misspelt, first_command=first_command)


def _misspelt(lines: Mapping[int, str], scheduler: Scheduler, *, is_alone: bool) -> dict[int, str]:
    """Return the lines that were probably meant as directives. `is_alone` says that there is no correct one."""
    found = {}
    for number, line in lines.items():
        word = _DIRECTIVE_LIKE.match(line)
        if not word or line.startswith(scheduler.prefix) or re.match(r"\s*#[#!]", line):
            continue
        # People write "# SBATCH" to turn a directive off. It is a mistake only if the script has no correct directive.
        if re.match(r"\s*#\s", line) and not (is_alone and word[1].isupper()):
            continue
        # Some sites have a wrapper with directives of its own, such as #YBATCH.
        if re.fullmatch(r"[A-RT-Z]BATCH", word[1]):
            continue
        typed, meant = word[1].upper(), scheduler.prefix[1:]
        if sorted(typed) == sorted(meant) or difflib.get_close_matches(typed, [meant], cutoff=0.8):
            found[number] = line
    return found
