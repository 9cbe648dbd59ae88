"""Checking that the value of each variable arrives where it is meant to be used."""

import itertools
import re
from collections.abc import Iterator, Sequence

from envkit.jobs.launchers.programs import UTILITIES
from envkit.jobs.launchers.script import LINES_PER_FILE, Script
from envkit.jobs.launchers.variable_use import VariableUse
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.rules.unset_variables import USUALLY_INHERITED
from envkit.jobs.shell.options import find_argument
from envkit.jobs.shell.words import PLACEHOLDER
from envkit.rules import Family, Finding, Fix, Rule

VARIABLE_MISUSED = Rule(
    id="variable-misused",
    family=Family.JOBS,
    severity="warning",
    meaning=(
        "A variable is set, but its value does not arrive. Its `$` is missing, it is not exported, it is meant for the "
        "program and never passed, or it is an array that is read without an index or past its end."
    ),
    harm="The job runs with another value than the script seems to give it.",
    remedy="Make the change that the finding names.",
)

# Libraries read these from the environment, and no login exports them.
_READ_BY_LIBRARIES = re.compile(
    r"NCCL_[A-Z0-9_]+|(OMP|MKL)_NUM_THREADS|HF_(HOME|HUB_OFFLINE|DATASETS_CACHE|DATASETS_OFFLINE)|CUDA_LAUNCH_BLOCKING"
    r"|TRANSFORMERS_(CACHE|OFFLINE)|WANDB_(MODE|API_KEY|PROJECT)|PYTORCH_CUDA_ALLOC_CONF|TOKENIZERS_PARALLELISM"
    r"|PYTHON(PATH|UNBUFFERED)"
)
_LOOKS_UP_A_VARIABLE = r"""(?:environ|getenv)[\w.(\[ ]{1,8}["'](\w+)["'](?!\] *=)"""
# A loop with such a variable may be meant only to repeat its body.
_COUNTS_ROUNDS = re.compile(r"(?i)_|[a-z]|idx|.*(run|rep|iter|trial|attempt|try|round|count).*")


def check_misused_variables(script: Script, use: VariableUse) -> Iterator[Finding]:
    for line, name, message, fix in (
        *_missing_dollars(script, use),
        *_whole_arrays(script, use),
        *_ignored(script, use),
        *_hidden_from_child(script, use),
        *_overwritten(script),
        *_split_paths(script, use),
    ):
        yield script.finding(VARIABLE_MISUSED, line, name, message, Fix.say(fix))


def _missing_dollars(script: Script, use: VariableUse) -> Iterator[tuple[int, str, str, str]]:
    """Find a variable's name that is not read as one, as in `mkdir OUTPUT`, `--name {NAME}` or `$(NAME)`."""
    takes_paths = [command for command in script.commands if command.name in ("mkdir", "cd", "cp", "mv", "source")]
    words = [word for command in takes_paths for word in command.words[1:]]
    of_loops = re.findall(r"(?m)^\s*for +(?:\(\( *)?(\w+)", script.text)
    for word in [*words, *(word for launch in script.launches for word in launch.words)]:
        found = re.search(r"(?:^|[=/])([A-Z][A-Z\d_]+)(?:$|/)|(?<![$\w])\{(\w+)\}|^-?-?\w*=?([a-z]+_\w+)$", word.text)
        name, code = found[found.lastindex or 0] if found else "", script.excerpt(word.line)
        if found and found[2] in of_loops and re.search(rf"(?<!\$)\{{{name}\}}", code):
            yield word.line, name, f"This is the literal text {name}, and not the variable.", f"write ${{{name}}}"
        if name not in use.assigned or word.line == use.assigned[name] or re.search(rf"<|\$\{{?{name}\b", code):
            continue
        # A word in lower case is often meant as it stands, so it counts only if the variable has no other use.
        if (name.isupper() or name in use.unread) and re.search(rf"(?<![\w$-]){name}\b(?!=)", code):
            yield word.line, name, f"This is the literal text {name}, and not the variable.", f"write ${{{name}}}"
    for line, text in script.nodes("command_substitution"):
        name = text.removeprefix("$(").removesuffix(")")
        if (name in use.assigned and name not in UTILITIES and len(name) > 2) or name in script.scheduler.job_variables:
            yield line, name, f"{text} runs a command of that name, and reads no variable.", f"write ${{{name}}}"
        elif (found := re.fullmatch(r" *\$?\{?(\w+)\}? *[*+] *\$?\{?\w+\}? *", name)) and found[1] not in UTILITIES:
            yield line, name, f"{text} runs a command, and computes nothing.", f"write $(({name}))"


def _hidden_from_child(script: Script, use: VariableUse) -> Iterator[tuple[int, str, str, str]]:
    """Find a variable that a further shell reads, as in `bash -c '... $NAME'`, and that is not exported to it."""
    for name, line in script.unexported_reads.items():
        is_passed = name in use.exported or re.search(rf"ENV_{name}\b", script.text)
        # A launcher's empty address has a rule of its own.
        is_exempt = re.search(rf"^\s*echo\b|(endpoint|addr|_ip)[= ]\W*{name}", script.excerpt(line))
        if line and not (is_passed or is_exempt or name in use.optional or USUALLY_INHERITED.fullmatch(name)):
            message = f"Another shell reads {name} here, and it is empty there, because it is not exported."
            yield line, name, message, f"write export before {name} where it is set"


def _overwritten(script: Script) -> Iterator[tuple[int, str, str, str]]:
    """Find an argument of the script that the very next line replaces with a fixed value."""
    for (line, text), (next_line, following) in itertools.pairwise(script.nodes("variable_assignment")):
        given = re.fullmatch(r"""(\w+)=["']?\$\{?[1-9].*""", text)
        are_whole_lines = [script.excerpt(number).strip() for number in (line, line + 1)] == [text, following]
        if given and are_whole_lines and re.fullmatch(rf"{given[1]}=[^$`]*", following):
            message = f"This replaces the argument that the line above has put in {given[1]}."
            yield next_line, given[1], message, "remove one of the two lines"


def _split_paths(script: Script, use: VariableUse) -> Iterator[tuple[int, str, str, str]]:
    """Find a path with a space in it that reaches a program as several arguments."""
    for launch in script.launches:
        for name, values in launch.command.in_shell.variables.values.items():
            is_path = re.search(r"(?i)(path|dir|folder)$", name) and len(values) == 1
            pieces = values[0].text.split() if is_path and name in use.assigned else []
            is_split = len(pieces) > 1 and any(word.text.endswith(pieces[0]) for word in launch.words)
            # A list of paths is meant to be split.
            if is_split and "/" in pieces[0] and not any(PLACEHOLDER.match(p) or "/" in p[:2] for p in pieces[1:]):
                message = f"The path in {name} has a space in it, so the program gets it as several arguments."
                yield use.assigned[name], name, message, f'remove the space, or write "${name}" in quotes'


def _whole_arrays(script: Script, use: VariableUse) -> Iterator[tuple[int, str, str, str]]:
    """Find an array of several elements that is read as if it were a plain variable."""
    pattern = re.compile(r"(\w+)\+?=(\(\s*[^\s()$`]+\s+[^\s)])?")
    assignments = list(filter(None, (pattern.match(text) for _, text in script.nodes("variable_assignment"))))
    arrays = {found[1] for found in assignments if found[2]} - {found[1] for found in assignments if not found[2]}
    arrays -= set(re.findall(r"\bfor +(\w+)", script.text))
    for line, name, is_plain in use.reads:
        if is_plain and name in arrays and not re.match(r"\s*echo\b", script.excerpt(line)):
            message = f"{name} is an array, and ${name} is only its first element."
            yield line, name, message, f'write "${{{name}[@]}}" for all of them, or give an index'


def _ignored(script: Script, use: VariableUse) -> Iterator[tuple[int, str, str, str]]:
    """Find a choice that has no effect: an argument of the script, or the values of a loop, that nothing reads."""
    for name, line in (use.unread | use.only_printed).items():
        is_argument = re.match(rf"""\s*{name}=["']?\$(\{{?[1-9@]|\{{{name}:?-)""", script.excerpt(line))
        if (
            is_argument
            and name not in use.exported
            and not (script.sourcing_lines or script.unfollowed)
            and not any(name in launch.variables.values for launch in script.launches)
        ):
            yield (
                line,
                name,
                f"{name} takes a choice of the script's user, and nothing uses it.",
                "use it, or remove it",
            )
    for name, line in use.unread.items():
        holds_options = re.match(rf"""\s*{name}=["'(] *--[a-z]""", script.excerpt(line))
        if holds_options and _is_for_this_script(script, use, name) and not _has_alternative(name, use):
            yield line, name, f"{name} holds options, and no command gets them.", f"pass ${name}, or remove it"
    for name, line in use.only_printed.items():
        is_setting = re.match(rf"""\s*{name}=["']?\d[\w.-]*["']?\s*(#|$)""", script.excerpt(line))
        is_set_once = len(re.findall(rf"\b{name}=", script.text)) == 1
        if is_setting and is_set_once and name not in use.unread and _is_for_this_script(script, use, name):
            yield line, name, f"The script prints {name}, and gives it to no command.", f"pass ${name}, or remove it"
    for line, text in script.nodes("for_statement"):
        name = text.split()[1]
        is_unread = not re.search(rf"(?<![\w-]){name}\b", text.partition(name)[2]) and name not in use.exported
        if name.isidentifier() and is_unread and not _COUNTS_ROUNDS.fullmatch(name) and name not in use.may_be_read:
            yield line, name, f"Nothing reads {name}, so each round of this loop does the same.", f"use ${name} in it"


def _is_for_this_script(script: Script, use: VariableUse, name: str) -> bool:
    is_exported = name in use.exported or any(name in command.variables.values for command in script.commands)
    return bool(script.launches) and not script.sourcing_lines and not is_exported


def _has_alternative(name: str, use: VariableUse) -> bool:
    """Tell whether the variable is one of a family, such as DS_Z2 and DS_Z3, from which the script uses another."""
    return any(other != name and other.split("_")[0] == name.split("_")[0] for other in use.assigned)


def check_array_range(script: Script) -> Iterator[Finding]:
    """Report a job array that leaves out some elements of the shell array from which each task takes one."""
    array = script.allocation.options.get("array")
    bounds = re.fullmatch(r"([01])-(\d{1,6})(%\d+)?", array.value.text) if array else None
    indexed = re.findall(rf"\$\{{(\w+)\[\$?\{{?{script.scheduler.array_variable}\}}?\]", script.text)
    if not (array and bounds and indexed and script.launches):
        return
    name = indexed[0]
    values = script.launches[0].command.in_shell.variables.values.get(name, [])
    if all(word.is_known and word.text for word in values) and len(values) > int(bounds[2]) + 1:
        message = f"{name} has {len(values)} elements, and the job array has tasks only up to {bounds[2]}."
        fix = Fix.say(f"write --array=0-{len(values) - 1}, unless the others are left out on purpose")
        yield script.finding(VARIABLE_MISUSED, array.line, name, message, fix)


def check_array_job(script: Script, index: int) -> Iterator[Finding]:
    """Report what the task of a job array with this index reads outside a shell array, or outside a file's lines."""
    picks_line = rf"""\bsed +(-n +)?["']?\$\{{?{script.scheduler.array_variable}\}}?["']*(p|q;d)"""
    for line, text in script.nodes("command") if index == 0 else ():
        if re.match(picks_line, text):
            message = "Task 0 of the job array asks sed for line 0, and sed counts lines from 1."
            yield script.finding(VARIABLE_MISUSED, line, "sed", message, Fix.say("start the job array at 1"))
    for array, position, length, line in script.missing_elements[:1]:
        message = f"Task {index} of the job array reads element {position} of {array}, which ends at {length - 1}."
        fix = Fix.say("make the range of the job array fit; a shell array starts at 0")
        yield script.finding(VARIABLE_MISUSED, line, array, message, fix)


def check_variables_for_program(context: LaunchContext, use: VariableUse, options: Sequence[str]) -> Iterator[Finding]:
    """Report the variables that are meant for the program and do not reach it. `options` are the program's."""
    script, launch, unread = context.script, context.launch, use.unread
    looked_up = context.program.findall(_LOOKS_UP_A_VARIABLE) if context.program else []
    option_names = {option[2:].replace("-", "_") for option in options}
    for name, line in use.assigned.items():
        if name not in launch.command.in_shell.variables.values or not 0 < line < LINES_PER_FILE:
            continue
        is_exported = name in launch.variables.values or name in use.exported
        if _READ_BY_LIBRARIES.fullmatch(name) or name in looked_up:
            is_own = name in looked_up and not USUALLY_INHERITED.fullmatch(name)
            is_needed = not _is_passed(script, name) if is_own else name in unread
            if is_needed and not is_exported:
                message = f"{name} is not exported, so the program does not see it."
                yield script.finding(VARIABLE_MISUSED, line, name, message, Fix.say(f"write export before {name}"))
        elif name in unread and not (is_exported and _may_be_read_from_environment(context, name)):
            given = find_argument(context.arguments, name.lower())
            if given or name.lower() in option_names:
                how = "is given a value of its own" if given else "is not given"
                message = f"{name} is set and never read, and the program's option --{name.lower()} {how}."
                yield script.finding(VARIABLE_MISUSED, line, name, message, Fix.say(f'pass "${name}", or remove it'))


def _may_be_read_from_environment(context: LaunchContext, name: str) -> bool:
    return not context.program or bool(USUALLY_INHERITED.fullmatch(name)) or name in context.program.text


def _is_passed(script: Script, name: str) -> bool:
    """Tell whether the variable's value may be given to a program as an argument."""
    typed = (word for launch in script.launches for word in launch.command.in_shell.typed)
    return any(word is None or re.search(rf"\$\{{?{name}\b", word) for word in typed)
