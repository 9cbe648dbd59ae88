"""Looking for the names and values of a program's options in its source, where its parser cannot be read whole."""

import difflib
import re
from collections.abc import Iterator

from envkit.jobs.programs.parameters import TrainerNotFound
from envkit.jobs.programs.reading import Program
from envkit.jobs.programs.trainer_fields import TRAINER_FIELDS
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import candidates
from envkit.jobs.shell.words import Word
from envkit.jobs.spelling import differ_only_in_digits
from envkit.rules import Finding, Fix
from envkit.rules.shared import BAD_ARGUMENTS

_FLAG_OR_FIELD = r"""DEFINE_\w+\(\s*["'](\w+)|\n {4}(\w{5,}): \w"""
# With one of these, a program has options that its own source does not list, or hands the others on.
_TAKES_OTHER_OPTIONS = (
    r"known_args|REMAINDER|sys\.argv|add_\w*arg\w+s\(|_arguments\(|parents=|[a-z]ArgumentParser|Parser\((?=[A-Z(\[])"
    r"|absl|fire\b|tyro|typer|jsonargparse|simple_parsing|draccus|pyrallis|CLI|megatron|fairseq|_parser\("
    r"""|add_argument\([^"'\s]|add_argument\(.*[%+{]"""
)
_USES_TRAINER = "TrainingArguments|TrlParser"
# Such a parser takes --a-b and --a_b alike.
_CONVERTS_SEPARATORS = (
    r"""replace\(["'][-_]["'], *["'][-_]["']\)|Flexible\w*Parser|\b(?:fire|tyro|HfArgumentParser)\b"""
)
# If the project knows this many of a command's options, and all but a few, no library brings in options of its own.
_FEWEST_KNOWN, _MOST_UNKNOWN = 5, 2


def check_option_names(context: LaunchContext, program: Program) -> Iterator[Finding]:
    """Report options that are near misses of the program's, or that the whole project never mentions."""
    spelt_out = set(program.findall(r"""["'](--[A-Za-z][\w-]+)[/"']"""))
    # Libraries such as absl, Fire and tyro make options from flags, fields and parameters.
    derived = {f"--{''.join(names)}" for names in program.findall(_FLAG_OR_FIELD)}
    given = {word.text.partition("=")[0]: word for word in context.arguments}
    spells_out_all = len(spelt_out) > 2 and not program.findall(_TAKES_OTHER_OPTIONS)
    if isinstance(program.signature, TrainerNotFound) and not program.findall(r"\btrl\b|remaining_strings|known_args"):
        spells_out_all = True
    if uses_trainer := bool(program.findall(_USES_TRAINER)):
        spelt_out |= {
            f"--{form}" for field in TRAINER_FIELDS for form in (field, field.replace("_", "-"), f"no_{field}")
        }
    if program.findall(_CONVERTS_SEPARATORS):
        spelt_out |= {f"--{name[2:].replace(*change)}" for name in spelt_out for change in ("-_", "_-")}
    foreign = _foreign_options(context, program, spelt_out)
    for name, word in given.items():
        longer = sorted(option for option in spelt_out if option.startswith(name))
        if re.fullmatch(r"-[a-z][\w.-]{3,}", name) and not program.findall(f"""["']{re.escape(name)}["']|absl|fire"""):
            if f"-{name}" in spelt_out | derived or "." in name:
                yield _finding(context, word, f"{name} has only one dash.", f"write -{name}")
        elif uses_trainer and name[2:] not in TRAINER_FIELDS and _is_ambiguous(name, longer, program):
            yield _finding(context, word, f"{name} is only the start of several options.", f"write {longer[-1]}")
        elif re.fullmatch(r"--[A-Za-z][\w-]+", name) and not longer:
            is_in_source = program.findall(rf"\b{name[2:].replace('-', '_')}\b")
            # The Trainer's own options are not in the program's source, and some are close to those that are.
            others = set() if is_in_source or uses_trainer else derived
            close = difflib.get_close_matches(name, (spelt_out | others) - given.keys(), 1, 0.87)
            is_named = program.findall(
                rf"(?i)\b(?:no[-_])?{re.sub('[-_]', '[-_]?', re.sub('^no[-_]', '', name[2:]))}\b"
            )
            if close and (not is_in_source or re.sub("[-_]", "", name) == re.sub("[-_]", "", close[0])):
                message = f"The program has an option {close[0]}, but no {name}."
                yield _finding(context, word, message, f"write {close[0]}")
            elif not is_named and (spells_out_all or name in foreign):
                yield _finding(context, word, f"The program seems to have no option {name}.")
        elif name in foreign:
            yield _finding(context, word, f"No program or config of the project has the setting {name}.")


def _is_ambiguous(name: str, longer: list[str], program: Program) -> bool:
    different = {option.replace("-", "_") for option in longer}
    return name not in longer and len(different) > 1 and not program.findall(rf"\b{re.escape(name[2:])}: ")


def _foreign_options(context: LaunchContext, program: Program, spelt_out: set[str]) -> list[str]:
    """Return the few options and KEY=VALUE settings whose names the project lacks, if it has all the others."""
    names = {
        found[1] or found[2]
        for word in context.arguments
        if (found := re.fullmatch(r"(--[A-Za-z][\w.-]+)(?:=.*)?|([A-Za-z]\w*(?:\.\w+)+)=.*", word.text))
    }
    if len(names) <= _FEWEST_KNOWN:
        return []
    keys = {name: name.lstrip("-").rpartition(".")[2] for name in names - spelt_out}
    keys = {name: re.sub(r"^no[-_]", "", key) for name, key in keys.items() if not key.isdigit()}
    unknown = [name for name, key in keys.items() if not program.findall(rf"\b{key.replace('-', '[-_]')}\b")]
    foreign = [name for name in unknown if context.script.project.index.lacks_word(keys[name])]
    return foreign if len(foreign) <= _MOST_UNKNOWN and len(names) - len(foreign) >= _FEWEST_KNOWN else []


def check_option_values(context: LaunchContext, program: Program) -> Iterator[Finding]:
    """Report a value that is nearly one of those with which the program compares its option."""
    for word, name, value, _ in candidates(context.arguments):
        if not (re.fullmatch(r"--[\w-]+", name) and re.fullmatch(r"[A-Za-z][\w-]{2,}", value)):
            continue
        attribute = name[2:].replace("-", "_")
        compared = program.findall(rf"""\b{attribute}\W{{0,2}} *== *["']([\w-]+)["']""")
        by_lower_case = {text.lower(): text for text in reversed(compared)}
        close = difflib.get_close_matches(value.lower(), by_lower_case, 1, 0.8)
        if (
            close
            and len(set(compared)) > 1
            and not program.findall(rf"\b{value}\b|{attribute}\W*(?:lower|upper|startswith)")
        ):
            meant = by_lower_case[close[0]]
            if not differ_only_in_digits(meant, value) and meant not in value:
                message = f"The program compares {name} with '{meant}', and nowhere mentions '{value}'."
                yield _finding(context, word, message, f"write {meant}")


def _finding(context: LaunchContext, word: Word, message: str, fix: str = "remove it, or correct its name") -> Finding:
    subject, line = word.text.partition("=")[0], word.line or context.launch.line
    return context.script.finding(BAD_ARGUMENTS, line, subject, message, Fix.say(fix), "warning")
