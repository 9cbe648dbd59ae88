"""Shell code that is valid, and does something else than its author meant."""

import difflib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from envkit.jobs.launchers.programs import SHELLS, SUBMITTERS, UTILITIES, is_known_program
from envkit.jobs.launchers.script import Command, Script
from envkit.jobs.rules.shell_code import SCRIPT_SYNTAX
from envkit.jobs.shell.words import UNKNOWN, printable
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.rules.shared import PROGRAM_NOT_FOUND

BACKGROUND_WITHOUT_WAIT = Rule(
    id="background-without-wait",
    family=Family.JOBS,
    severity="warning",
    meaning="The job starts its program in the background, and the script then ends.",
    harm="The scheduler ends the job with its script, and kills the program.",
    remedy="Put `wait` at the end of the script, or remove the `&`.",
)

_STATEMENTS = """command declaration_command variable_assignment if_statement elif_clause for_statement
    compound_statement ERROR""".split()
_LEFT_TO_FILL_IN = re.compile(
    r"(?i)(^|[=/])(path[/_]to|your[_-]?(user\w*|name|\w*id|path|project)|<\w+>(?=/))(/|_\w+/|$)"
)
_NO_ASSIGNMENTS = ("nohup", "nice", "timeout", "mpirun", "exec")
_ITEM = r"""("[^",]*"|'[^',]*'|[\w.-]+)"""
_LONGEST_LINE = 2000
_COMMON_COMMANDS = "python python3 srun source module export conda torchrun deepspeed accelerate mpirun mkdir".split()


class _Slip(NamedTuple):
    # Matches from the start of a line on which a statement begins.
    pattern: str
    message: str
    fix: str
    severity: Severity = "error"


_SLIPS = (
    _Slip(
        r"(export +)?[A-Za-z_]\w* +=(?!=)",
        "With a space before the =, this sets no variable.",
        "remove the spaces around the =",
    ),
    _Slip(
        r"""(export +)?[A-Za-z_]\w*= +["'$/\d]\S*\s*(#.*)?$""",
        "With a space after the =, the variable is empty.",
        "remove the space after the =",
        "warning",
    ),
    _Slip(
        r"(export +)?\$\{?\w+\}?=", "An assignment takes the variable's name without a $.", "remove the $", "warning"
    ),
    _Slip(
        r"""(export +)?(\w+)=["']?\$\{\2:(?![-=?+ ]|\d{1,2}[:}]|[$(])|[^'#]*(?<!\\)\$\{\w+:([/~]|\.+/)""",
        "A default needs :- after the name. With a colon alone, the shell takes a part of the variable's value.",
        "write :- in place of the colon",
        "warning",
    ),
    _Slip(r"\{\{\s*$", "The shell takes {{ for the name of a command.", "write { and } once", "warning"),
    _Slip(
        r"""(export +)?[A-Za-z_]\w*=[\w./-]+ +--?[a-z]""",
        "The value ends at the first space, and the shell runs the rest as a command.",
        "put the whole value in double quotes",
        "warning",
    ),
    _Slip(
        r"""(export +)?[A-Za-z_]\w*-[\w-]*=""",
        "A variable's name cannot have a dash.",
        "write _ in place of the dash",
        "warning",
    ),
    _Slip(
        r"""for +\w+ +in +(\{(\$\S+\.\.\S+|\d+\.\.\$\S+|\d+-\d+|\d+\.\.\.\d+)\}|"\w[\w.-]*( \w[\w.-]*)+") *(;|$)""",
        "The shell makes one word of this, so the loop runs once.",
        "list the words without quotes, or write $(seq FIRST LAST)",
        "warning",
    ),
    _Slip(
        r"""(?!awk|echo|sed)[^'#]*(?<!\\)\$[1-9]\d""",
        "$10 is the first argument followed by a 0.",
        "write ${10}, and likewise for later arguments",
        "warning",
    ),
    _Slip(
        r"(readarray|mapfile) .*-t?d *[^ ]*[,:;| ].* <<<",
        "A here-string ends in a newline, which stays in the last item.",
        "write IFS=, read -r -a NAME <<< ...",
        "warning",
    ),
    _Slip(
        r"(SBATCH|PBS|BSUB) +-",
        "With no # in front, the scheduler ignores this directive, and the shell runs it as a command.",
        "start the line with #",
        "warning",
    ),
    _Slip(r"for +\$", "A loop takes its variable's name without a $.", "remove the $"),
    _Slip(
        r"""(el)?if +(\[\[?[$"\w-]|\[ .*[^\s\]]\] *(;|$)(?<!\]\]))""",
        "A test needs a space after its [ and before its ].",
        "add the space",
        "warning",
    ),
    _Slip(
        r"""(el)?if +\[\[? +"?\$\{?\w+\}?"?[!=]?=\S+ +\]""",
        "With no spaces around its operator, this test is always true.",
        "put a space on each side of the operator",
        "warning",
    ),
    _Slip(
        rf"""((declare|local) +(-\w+ +)?)?(\w+ ?= ?[(\[]|for +\w+ +in +\[?) *({_ITEM} +)*{_ITEM}, +\S""",
        "The shell separates the items of a list by spaces alone, so each comma becomes a part of its item.",
        "remove the commas",
        "warning",
    ),
    _Slip(
        r"(bash +|sh +|\./)[^\s;]*bin/activate\b|source +conda +activate",
        "This does not activate the environment in the job's own shell.",
        "write source PATH/bin/activate, or conda activate NAME",
        "warning",
    ),
)


def check_slips(script: Script) -> Iterator[Finding]:
    last_reached = max((command.line for command in script.commands), default=0)
    for line, statements in itertools.groupby(script.nodes(*_STATEMENTS), key=lambda node: node[0]):
        code = script.excerpt(line).strip()[:_LONGEST_LINE]
        first_word = code.partition(" ")[0]
        starts_line = any(code.startswith(text.partition("\n")[0].strip()[:3]) for _, text in statements)
        # In `echo = done`, the first word is a command.
        if starts_line and (first_word not in UTILITIES or first_word in ("export", "source", "declare")):
            for number, slip in enumerate(slip for slip in _SLIPS if re.match(slip.pattern, code)):
                severity: Severity = slip.severity if line <= last_reached else "warning"
                subject = f"{first_word} ({number + 1})" if number else first_word
                yield script.finding(SCRIPT_SYNTAX, line, subject, slip.message, Fix.say(slip.fix), severity)
    for command in script.commands:
        yield from _check_name(script, command)
        yield from _check_typography(script, command)
        yield from _check_literal_words(script, command)
        yield from _check_cut_code(script, command)
    yield from _check_getopts(script)
    yield from _check_background(script)


def _check_getopts(script: Script) -> Iterator[Finding]:
    """Compare the letters that `getopts` is given with the branches that handle them."""
    for line, text in script.nodes("while_statement"):
        if not (found := re.match(r"""while +getopts +["']?([\w:]+)""", text)):
            continue
        for letter, branch in re.findall(r"(?ms)^\s*(\w) *\)(.*?);;", text):
            if letter not in found[1]:
                message, fix = f"getopts is not told of -{letter}, and refuses it.", f"add {letter} to {found[1]}"
            elif "OPTARG" in branch and f"{letter}:" not in found[1]:
                message, fix = f"getopts gives -{letter} no value, so OPTARG is empty.", f"write {letter}: in its list"
            else:
                continue
            yield script.finding(SCRIPT_SYNTAX, line, f"-{letter}", message, Fix.say(fix), "warning")


def _check_name(script: Script, command: Command) -> Iterator[Finding]:
    """Report a command whose name is one slip of the finger from a common one."""
    name = command.name
    if re.search(r"\s", name.strip()) and "/" not in name.split()[0].removeprefix("./")[1:] and UNKNOWN not in name[:1]:
        if command.place.is_wrapped or command.place.container:
            return
        message = "These words are quoted, so they are all taken as the name of one program."
        fix = Fix.say("remove the quotes, or give the words to bash -c; start a comment with #")
        yield script.finding(PROGRAM_NOT_FOUND, command.in_shell.first_line, "quotes", message, fix, "warning")
    if command.place.through[-1:] == ("srun",) and re.match(r"[A-Za-z_]\w*=", name):
        message, fix = "srun takes this assignment for the name of a program.", Fix.say("put it before srun")
        yield script.finding(PROGRAM_NOT_FOUND, command.line, "assignment", message, fix, "warning")
    if re.fullmatch(r"[A-Z][a-z]+( [A-Za-z,.:]+){2,}", script.excerpt(command.line).strip()) and name != "Rscript":
        message, fix = "The shell runs this sentence as a command.", Fix.say("start the line with #")
        yield script.finding(PROGRAM_NOT_FOUND, command.line, name, message, fix, "warning")
    if not re.fullmatch(r"[A-Za-z]{4,12}3?", name) or name in (*_COMMON_COMMANDS, *UTILITIES):
        return
    if is_known_program(command.words[0]):
        return
    swapped = [known for known in _COMMON_COMMANDS if sorted(known) == sorted(name.lower())]
    if close := swapped or difflib.get_close_matches(name.lower(), _COMMON_COMMANDS, 1, 0.87):
        message, fix = f"There is probably no command {name}.", Fix.say(f"write {close[0]}")
        yield script.finding(PROGRAM_NOT_FOUND, command.line, name, message, fix, "warning")


def _check_cut_code(script: Script, command: Command) -> Iterator[Finding]:
    """Report a quote inside `bash -c "..."` that ends the code, so that its later lines become arguments."""
    if command.name in SHELLS and command.texts[:1] == ["-c"] and any("\n" in text for text in command.texts[2:]):
        code = command.words[2]
        pairs = zip(command.in_shell.words, command.in_shell.typed, strict=True)
        typed = next((text for word, text in pairs if word is code), None)
        # Code that is meant to end here ends with its quote, and not with the first word of an inner string.
        if "\n" in code.text and typed and typed[0] in "\"'" and typed[-1] not in "\"'":
            message = f"A quote on this line ends the code of {command.name} -c, so the lines below it never run."
            fix = Fix.say("escape the inner quotes, or use the other kind of quote")
            yield script.finding(SCRIPT_SYNTAX, code.lines[-1], "quotes", message, fix, "warning")


def _check_typography(script: Script, command: Command) -> Iterator[Finding]:
    """Report the dashes and quotes that a word processor or a web page puts in place of plain ones."""
    for word in () if command.name in ("echo", "printf") else command.words:
        if re.match("-?[\u2010-\u2015\u2212]-?[A-Za-z]|(-*[\\w-]+=)?[\u2018\u201c\u201d]|\u00a0", word.text):
            message = "This line has a typographic dash, quote or space, which the shell takes for a letter."
            yield script.finding(SCRIPT_SYNTAX, word.line, "character", message, Fix.say("type it again"), "warning")


def _check_literal_words(script: Script, command: Command) -> Iterator[Finding]:
    """Report a word that something was expected to fill in or to act on, and that stays as it is."""
    takes_any_text = command.name in ("echo", "printf", "sed", "date", "git", "grep", "ssh", *SUBMITTERS)
    is_outermost = command.words[0] is command.in_shell.words[0]
    for before, word in itertools.pairwise(command.words):
        if word.text in ("else", "fi", "done") and script.excerpt(word.line).strip() == word.text:
            message, fix = f"The backslash above makes {word.text} an argument.", "remove that backslash"
        elif takes_any_text:
            continue
        elif command.name in UTILITIES and re.search(r"(?<![%+])%[jxA]\b", word.text) and "/" in word.text:
            message, fix = "Only Slurm replaces %j and the like, in the names of logs.", "write $SLURM_JOB_ID for %j"
        elif re.fullmatch(r"%[1-9]", word.text) and is_known_program(command.words[0]):
            message, fix = f"Only Windows puts an argument in place of {word.text}.", f"write ${word.text[1]}"
        elif is_outermost and _LEFT_TO_FILL_IN.search(word.text):
            message, fix = f"{printable(word.text)[:100]} looks like a placeholder.", "put the real path in its place"
        elif before is command.words[0] and command.name in _NO_ASSIGNMENTS and re.match(r"[A-Z]\w*=", word.text):
            message = f"{command.name} takes this assignment for the name of a program."
            fix = f"put the assignment before {command.name}"
        else:
            continue
        yield script.finding(SCRIPT_SYNTAX, word.line or command.line, "word", message, Fix.say(fix), "warning")
        return


def _check_background(script: Script) -> Iterator[Finding]:
    is_job = script.is_batch_job or "SLURM_JOB" in script.text
    last = script.launches[-1] if script.launches and is_job else None
    if last and last.situation.background and last.target and not script.unfollowed:
        later = script.commands[script.commands.index(last.command) + 1 :]
        if not re.search(r"\b(wait|sleep|tail|fg)\b", script.text) and all(other.name in UTILITIES for other in later):
            message = "This runs in the background, and nothing waits for it. The job ends as soon as the script does."
            yield script.finding(
                BACKGROUND_WITHOUT_WAIT, last.line, last.program, message, Fix.say("add a last line: wait")
            )
