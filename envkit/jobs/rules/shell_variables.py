"""Checking that each shell variable reaches the place where it is meant to be used."""

import difflib
import re
from collections.abc import Iterator

from envkit.jobs.launchers.programs import UTILITIES
from envkit.jobs.launchers.script import LINES_PER_FILE, Script
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import find_argument
from envkit.rules import Family, Finding, Fix, Rule, Severity

VARIABLE_NEVER_SET = Rule(
    id="variable-never-set",
    family=Family.JOBS,
    meaning="The script reads a variable that nothing has set. A near match shows that it is misspelt.",
    harm="The variable is empty, so an option loses its value, or a path starts at the root folder.",
    remedy="Correct the name, or set the variable before it is used.",
)
VARIABLE_MISUSED = Rule(
    id="variable-misused",
    family=Family.JOBS,
    severity="warning",
    meaning=(
        "A variable is set, but its value does not arrive. Its `$` is missing, it is not exported, an option of the "
        "same name ignores it, or it is an array that is read without an index or past its end."
    ),
    harm="The job runs with another value than the script seems to give it.",
    remedy="Make the change that the finding names.",
)

_READ = re.compile(r"\$\{?([A-Za-z_]\w*)(?!\w)(:?[-=?+])?")
_MAY_SET = re.compile(
    r"(?<![\w$/.-])(\w+)(?:\[[^\]\n]*\])?(?:\+?=| += |\+\+|--(?!\w))|\$\{(\w+):?=|\b(?:for|select|setenv|set) +\$?(\w+)"
    r"|\b(?:read|mapfile|readarray|getopts|local|declare|export|printf -v|let)\b([^\n;|<]*)"
)
# The shell, the system and many sites set these.
_USUALLY_INHERITED = re.compile(
    r"(SLURM|PBS|LSB|LS|SGE|COBALT|CUDA|NCCL|OMP|OMPI|PMIX?|PALS|MPI|CONDA|MAMBA|BASH|XDG|SSH|LC|HF|WANDB|EB|CRAY)D?_?\w*"
    r"|\w*(HOME|ROOT|PATH|PREFIX|SCRATCH|WORK|STORE|PROJECT|TMP|TEMP|USER|GROUP|HOST|TOKEN|KEY|ENV|FLAGS|RANK)\w*"
    r"|(OLD)?PWD|E?UID|PPID|RANDOM|SECONDS|LINENO|SHELL|IFS|OPT(ARG|IND)|REPLY|PIPESTATUS|FUNCNAME|OSTYPE|LANG|LOGNAME"
    r"|DATA|FAST|CFS|SLURM|DISPLAY|TERM|NCPUS|NSLOTS|MASTER_(ADDR|PORT)|WORLD_SIZE|_"
)
# Libraries read these from the environment, and no login exports them.
_READ_BY_LIBRARIES = re.compile(
    r"NCCL_[A-Z0-9_]+|(OMP|MKL)_NUM_THREADS|HF_(HOME|HUB_OFFLINE|DATASETS_CACHE|DATASETS_OFFLINE)|CUDA_LAUNCH_BLOCKING"
    r"|TRANSFORMERS_(CACHE|OFFLINE)|WANDB_(MODE|API_KEY|PROJECT)|PYTORCH_CUDA_ALLOC_CONF|TOKENIZERS_PARALLELISM"
)
_LOOKS_UP_A_VARIABLE = r"""(?:environ|getenv)[\w.(\[ ]{1,8}["'](\w+)["'](?!\] *=)"""
_NEAR = 0.84


class VariableUse:
    """Where the text of a script sets and reads its variables, whichever of its branches run."""

    def __init__(self, script: Script) -> None:
        # The first line that may set each variable. Anything that looks like an assignment counts, even in a comment.
        self.first_set: dict[str, int] = {}
        for index, source in enumerate(script.sources):
            for number, line in enumerate(source.lines, index * LINES_PER_FILE + 1):
                for found in _MAY_SET.finditer(line[:2000]):
                    for name in re.findall(r"(?<![\w$/{-])[A-Za-z_]\w*", found[found.lastindex or 0]):
                        self.first_set.setdefault(name, number)
                    if found[4]:
                        for inner in _MAY_SET.finditer(found[4]):
                            self.first_set.setdefault(inner[inner.lastindex or 0], number)
        self.assigned = {name: value.line for name, value in reversed(script.assignments)}
        arithmetic = re.findall(r"\(\(.*\)\)|\[[^\]\n]*\]|\$\{[#!]\w+|\blet .*", script.text)
        self.read = {name for name, _ in _READ.findall(script.text)} | set(re.findall(r"\w+", " ".join(arithmetic)))
        # A variable that is given a default, or tested, anywhere is expected to come from outside.
        tested = re.findall(r"""-[znv] +["']?\$?\{?(\w+)""", script.text)
        self.optional = {*tested, *(name for name, test in re.findall(r"\$\{(\w+)(:?[-=?+])", script.text) if test)}
        self.exported = set(re.findall(r"\w+", " ".join(re.findall(r"(?:\bexport\b| -x |--env\b).*", script.text))))


def check_shell_variables(script: Script, use: VariableUse) -> Iterator[Finding]:
    first_reads: dict[str, int] = {}
    for line, text in script.nodes("simple_expansion", "expansion"):
        if (found := _READ.match(text)) and found[1] not in use.optional:
            first_reads.setdefault(found[1], line)
    for name, line in first_reads.items():
        if name not in use.first_set:
            yield from _never_set(script, use, name, line)
        elif line < use.first_set[name] < LINES_PER_FILE:
            yield from _set_too_late(script, use, name, line)
    for line, text in script.nodes("command_substitution"):
        name = text.removeprefix("$(").removesuffix(")")
        if (name in use.assigned and name not in UTILITIES and len(name) > 2) or name in script.scheduler.job_variables:
            message = f"{text} runs a command of that name, and does not read the variable."
            yield script.finding(VARIABLE_MISUSED, line, name, message, Fix.say(f"write ${{{name}}}"))
    yield from _check_dollar_signs(script, use)
    yield from _check_arrays(script)


def _never_set(script: Script, use: VariableUse, name: str, line: int) -> Iterator[Finding]:
    scheduler = script.scheduler
    if name in scheduler.job_variables or line >= LINES_PER_FILE:
        return
    is_printed = re.match(r"\s*(echo|printf)\b[^>|]*$", script.excerpt(line))
    similar = _near_match(name, list(use.assigned))
    of_scheduler = _near_match(name, list(scheduler.job_variables)) if script.is_batch_job else None
    may_be_inherited = script.sourcing_lines or _USUALLY_INHERITED.fullmatch(name)
    if similar and similar not in use.read:
        if name not in script.project.index.variables_set:
            # The script sets one name and never reads it, and reads the other and never sets it.
            is_proved = not (script.sourcing_lines or is_printed or similar in use.exported)
            severity: Severity = "error" if is_proved else "warning"
            message = f"Nothing sets {name}. The script sets {similar}, and never reads it."
            yield script.finding(VARIABLE_NEVER_SET, line, name, message, Fix.say(f"write ${similar}"), severity)
    elif of_scheduler and name.upper().startswith(of_scheduler[:3]):
        message = f"{scheduler.name} sets no variable {name}, so it is empty."
        yield script.finding(VARIABLE_NEVER_SET, line, name, message, Fix.say(f"write ${of_scheduler}"), "warning")
    elif (similar or not (may_be_inherited or is_printed)) and script.is_batch_job and not script.sourcing_lines:
        index = script.project.index
        if index.has_python and name not in index.variables_set:
            message = f"Nothing in the script or the project sets {name}. It is empty, unless the job inherits it."
            fix = Fix.say(f"write ${similar}, or set {name}" if similar else f"set {name} before this line")
            yield script.finding(VARIABLE_NEVER_SET, line, name, message, fix, "warning")


def _near_match(name: str, names: list[str]) -> str | None:
    by_spelling = {other.upper(): other for other in names if other != name}
    close = difflib.get_close_matches(name.upper(), by_spelling, 1, _NEAR)
    return by_spelling[close[0]] if close else None


def _set_too_late(script: Script, use: VariableUse, name: str, line: int) -> Iterator[Finding]:
    blocks = script.nodes("function_definition", "do_group")
    may_run_later = any(first <= line <= first + text.count("\n") for first, text in blocks)
    is_inherited = _USUALLY_INHERITED.fullmatch(name) or any(other < line for other in script.sourcing_lines)
    if use.assigned.get(name) == use.first_set[name] and not may_run_later and not is_inherited:
        message = f"{name} is read here, but is set only on line {use.first_set[name]}."
        fix = Fix.say(f"move line {use.first_set[name]} above this one")
        yield script.finding(VARIABLE_NEVER_SET, line, name, message, fix, "warning")


def _check_dollar_signs(script: Script, use: VariableUse) -> Iterator[Finding]:
    """Report an argument that is the bare name of a variable, as in `mkdir OUTPUT` or `--name {NAME}`."""
    names = [name for name in use.assigned if len(name) > 1]
    takes_paths = [command for command in script.commands if command.name in ("mkdir", "cd", "cp", "mv", "source")]
    words = [word for command in takes_paths for word in command.words[1:]]
    for word in [*words, *(word for launch in script.launches for word in launch.words)]:
        found = re.search(r"(?:^|[=/])([A-Z][A-Z\d_]+)(?:$|/)|(?<![$\w])\{(\w+)\}", word.text)
        name = (found[1] or found[2]) if found else ""
        is_typed = re.search(rf"(?<![\w${{])\{{?{name}\b(?!=)", script.excerpt(word.line))
        if name in names and is_typed and word.line != use.assigned[name] and "<" not in script.excerpt(word.line):
            message = f"This is the literal text {name}, and not the variable of that name."
            yield script.finding(VARIABLE_MISUSED, word.line, name, message, Fix.say(f"write ${{{name}}}"))


def _check_arrays(script: Script) -> Iterator[Finding]:
    assignments = [
        re.match(r"(\w+)\+?=(\(\s*[^\s()$]+\s+[^\s)])?", text) for _, text in script.nodes("variable_assignment")
    ]
    arrays = {found[1] for found in assignments if found and found[2]}
    arrays -= {found[1] for found in assignments if found and not found[2]}
    for line, text in script.nodes("simple_expansion", "expansion") if arrays else ():
        name = text.strip("${}")
        if name in arrays and not re.match(r"\s*echo\b", script.excerpt(line)):
            message = f"{name} is an array, and {text} is only its first element."
            yield script.finding(
                VARIABLE_MISUSED, line, name, message, Fix.say(f'write "${{{name}[@]}}" for all of them')
            )


def check_array_job(script: Script, index: int) -> Iterator[Finding]:
    """Report what the task of a job array with this index reads past the end of a shell array."""
    for array, position, length, line in script.missing_elements[:1]:
        message = f"Task {index} of the job array reads element {position} of {array}, which ends at {length - 1}."
        fix = Fix.say("make the range of the job array fit; a shell array starts at 0")
        yield script.finding(VARIABLE_MISUSED, line, array, message, fix)


def check_unused_variables(context: LaunchContext, use: VariableUse, options: list[str]) -> Iterator[Finding]:
    """Report the variables that are meant for the program and do not reach it. `options` are the program's."""
    script, launch = context.script, context.launch
    looked_up = context.program.findall(_LOOKS_UP_A_VARIABLE) if context.program else []
    for name, line in use.assigned.items():
        if name not in launch.command.in_shell.variables.values or name in launch.variables.values or not line:
            continue
        if name in use.exported or line >= LINES_PER_FILE:
            continue
        is_looked_up = name in looked_up
        if _READ_BY_LIBRARIES.fullmatch(name) or (is_looked_up and not _USUALLY_INHERITED.fullmatch(name)):
            if name not in use.read or (is_looked_up and not _is_passed(script, name)):
                message = f"{name} is not exported, so the program does not see it."
                yield script.finding(VARIABLE_MISUSED, line, name, message, Fix.say(f"write export before {name}"))
        elif name not in use.read:
            option = f"--{name.lower()}"
            given = find_argument(context.arguments, name.lower())
            if given or option in ("--" + known[2:].replace("-", "_") for known in options):
                how = "is given a value of its own" if given else "is not given"
                message = f"{name} is set and never read, and the program's option {option} {how}."
                yield script.finding(VARIABLE_MISUSED, line, name, message, Fix.say(f'pass "${name}", or remove it'))


def _is_passed(script: Script, name: str) -> bool:
    """Tell whether the variable's value is given to a program as an argument."""
    return any(
        re.search(rf"\$\{{?{name}\b", typed or f"${name}")
        for launch in script.launches
        for typed in launch.command.in_shell.typed
    )
