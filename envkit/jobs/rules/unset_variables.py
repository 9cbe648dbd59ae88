"""Checking that each variable which a script reads has been set."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator

from envkit.jobs.launchers.script import LINES_PER_FILE, Script
from envkit.jobs.launchers.variable_use import VariableUse
from envkit.jobs.programs.reading import Program
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.spelling import is_one_slip
from envkit.rules import Family, Finding, Fix, Rule, Severity

VARIABLE_NEVER_SET = Rule(
    id="variable-never-set",
    family=Family.JOBS,
    meaning="The script reads a variable that nothing has set. A near match shows that it is misspelt.",
    harm="The variable is empty, so an option loses its value, or a path starts at the root folder.",
    remedy="Correct the name, or set the variable before it is used.",
)

# The shell, the system and many sites set these.
USUALLY_INHERITED = re.compile(
    r"(SLURM|PBS|LSB|LS|SGE|COBALT|CUDA|NCCL|OMP|OMPI|PMIX?|PALS|MPI|CONDA|MAMBA|BASH|XDG|SSH|LC|HF|WANDB|EB|CRAY)\w*"
    r"|\w*(HOME|ROOT|PREFIX|SCRATCH|WORK|STORE|PROJECT|TMP|TEMP|USER|GROUP|HOST|TOKEN|KEY|ENV|FLAGS|RANK)\w*"
    r"|(PYTHON|MAN|C|MODULE|CLASS|\w*LIBRARY_|\w*INCLUDE_|PKG_CONFIG_)?PATH|(OLD)?PWD|E?UID|PPID|RANDOM|SECONDS|LINENO"
    r"|SHELL|IFS|OPT(ARG|IND)|REPLY|PIPESTATUS|FUNCNAME|OSTYPE|LANG|LOGNAME|DATA|FAST|CFS|DISPLAY|TERM|NCPUS|NSLOTS"
    r"|MASTER_(ADDR|PORT)|WORLD_SIZE|_"
)
_NEAR = 0.84
_SHORTEST_TELLING_NAME = 8
_OF_LAUNCHERS = ("LOCAL_RANK", "RANK", "WORLD_SIZE")
# The variables that sbatch sets only for a job that has one of these options.
_SET_ONLY_WITH = {
    "SLURM_CPUS_PER_GPU": ("cpus_per_gpu",),
    "SLURM_CPUS_PER_TASK": ("cpus_per_task", "tres_per_task"),
    "SLURM_GPUS": ("gpus",),
    "SLURM_GPUS_PER_NODE": ("gpus_per_node",),
    "SLURM_GPUS_PER_TASK": ("gpus_per_task", "tres_per_task"),
    "SLURM_NTASKS_PER_NODE": ("ntasks_per_node",),
}


def check_unset_variables(script: Script, use: VariableUse) -> Iterator[Finding]:
    reads = [read for read in use.reads if read.name not in use.optional and read.line < LINES_PER_FILE]
    # A variable that is only printed does no harm, so another line that reads it is preferred.
    reads.sort(key=lambda read: (not _only_prints(script, read.line), -read.line))
    for name, line in {read.name: read.line for read in reads}.items():
        if name in use.first_set and not _is_set_by_a_later_script(script, use, name, line):
            yield from _check_order(script, use, name, line)
        elif name not in script.scheduler.job_variables:
            yield from _report_never_set(script, use, name, line)
        elif not _only_prints(script, line):
            yield from _check_option_of_variable(script, name, line)


def _check_option_of_variable(script: Script, name: str, line: int) -> Iterator[Finding]:
    """Report a variable that Slurm sets only if the job has a certain option."""
    options, asked = _SET_ONLY_WITH.get(name, ()), script.allocation.options
    if options and script.is_batch_job and not asked.incomplete and not asked.get(*options):
        option = f"--{options[0].replace('_', '-')}"
        # The option may be given on the command line, and a comment or the submitting script then shows it.
        is_given_elsewhere = option in script.text or script.project.index.is_submitted(script.sources[0].path.name)
        if not is_given_elsewhere:
            message = f"Slurm sets {name} only if the job has {option}, so it is empty."
            fix = Fix.say(f"add #SBATCH {option}=N, or write ${{{name}:-N}}")
            yield script.finding(VARIABLE_NEVER_SET, line, name, message, fix, "warning")


def check_required_variables(context: LaunchContext, program: Program, use: VariableUse) -> Iterator[Finding]:
    """Report an `os.environ[NAME]` that always runs, if nothing sets that variable."""
    script = context.script
    if script.sourcing_lines or program.findall("dotenv"):
        return
    for name in program.required_variables:
        is_inherited = USUALLY_INHERITED.fullmatch(name) or name in script.project.index.variables_set
        may_be_set = name in use.first_set or program.findall(rf"""["']{name}["'](?:\] *=|,| in )""")
        if name in _OF_LAUNCHERS and not may_be_set and _runs_alone(context):
            message, fix = f"The program reads {name}, which only a launcher sets.", "start it with torchrun"
        elif not is_inherited and not may_be_set and script.is_batch_job:
            message = f"The program reads the variable {name}, which nothing in the script or the project sets."
            fix = f"export {name} before this line"
        else:
            continue
        yield script.finding(VARIABLE_NEVER_SET, context.launch.line, name, message, Fix.say(fix), "warning")


def _runs_alone(context: LaunchContext) -> bool:
    return not (context.launch.launcher or context.launch.place.is_wrapped)


def _is_set_by_a_later_script(script: Script, use: VariableUse, name: str, line: int) -> bool:
    """Tell whether only another script sets the variable, and the job script starts none above this line."""
    if use.first_set[name] <= LINES_PER_FILE:
        return False
    before = itertools.takewhile(lambda command: command.line < LINES_PER_FILE, script.commands)
    starts = [command.line for command in before if command.name in ("source", ".")]
    has_functions = any(start < line for start, _ in script.nodes("function_definition"))
    return bool(starts) and line <= starts[0] and not has_functions


def _only_prints(script: Script, line: int) -> bool:
    return bool(re.match(r"\s*(echo|printf)\b[^>|]*$", script.excerpt(line)))


def _report_never_set(script: Script, use: VariableUse, name: str, line: int) -> Iterator[Finding]:
    scheduler, index = script.scheduler, script.project.index
    of_scheduler = _near_match(name, scheduler.job_variables) if script.is_batch_job else None
    severity: Severity = "warning"
    if of_scheduler and name.upper().startswith(of_scheduler[:3]):
        message, fix = f"{scheduler.name} sets no variable {name}, so it is empty.", f"write ${of_scheduler}"
    elif unread := _near_match(name, use.unread.keys() - use.exported) or _partner(name, use):
        message, fix = f"Nothing sets {name}. The script sets {unread}, and never reads it.", f"write ${unread}"
        may_be_set = script.sourcing_lines or name in index.variables_set or USUALLY_INHERITED.fullmatch(name)
        if _near_match(name, [unread]) and not (may_be_set or unread in use.exported or _only_prints(script, line)):
            severity = "error"
    elif (meant := _near_match(name, use.assigned)) and _is_one_slip(name, meant) and name not in index.variables_set:
        message, fix = f"Nothing sets {name}, and the script has a variable {meant}.", f"write ${meant}"
    elif usual := _spelling_of_other_jobs(script, name):
        message, fix = f"Nothing sets {name}, and the project's other jobs read {usual}.", f"write ${usual}"
    elif USUALLY_INHERITED.fullmatch(name) or script.sourcing_lines:
        return
    elif start := next((other for other in use.assigned if name.startswith(f"{other}_") and name[-1].islower()), None):
        message = f"The shell takes all of {name} for the name of a variable, and nothing sets that one."
        fix = f"write ${{{start}}}{name.removeprefix(start)}, or set {name}"
    elif not _is_job(script) and not any(other.startswith(f"{name}_") for other in use.assigned):
        # A script that is run by hand often gets its variables from the command line.
        return
    elif index.has_python and name not in index.variables_set and not _only_prints(script, line):
        similar = _near_match(name, use.assigned)
        message = f"Nothing in the script or the project sets {name}. It is empty, unless the job inherits it."
        fix = f"write ${similar}, or set {name}" if similar else f"set {name} before this line"
    else:
        return
    yield script.finding(VARIABLE_NEVER_SET, line, name, message, Fix.say(fix), severity)


def _spelling_of_other_jobs(script: Script, name: str) -> str | None:
    """Return the variable that other job scripts read, if none of them has this one, and it is one slip away."""
    if len(name) < _SHORTEST_TELLING_NAME:
        return None
    texts = "\n".join(script.project.other_jobs(script.sources[0].path))
    if name in texts or name in script.project.index.variables_set:
        return None
    return next((other for other in re.findall(r"\$\{?(\w+)", texts) if is_one_slip(name, other)), None)


def _is_job(script: Script) -> bool:
    """Tell whether a scheduler runs the script. Its options may all be on the command line that submits it."""
    return script.is_batch_job or f"${{{script.scheduler.array_variable}}}" in script.text


def _near_match(name: str, names: Iterable[str]) -> str | None:
    by_spelling = {other.upper(): other for other in sorted(names) if other != name}
    close = difflib.get_close_matches(name.upper(), by_spelling, 1, _NEAR)
    return by_spelling[close[0]] if close else None


def _is_one_slip(name: str, meant: str) -> bool:
    """Tell whether a name that no login sets differs from another only by case, or by one letter."""
    return not USUALLY_INHERITED.fullmatch(name) and is_one_slip(name.upper(), meant.upper())


def _partner(name: str, use: VariableUse) -> str | None:
    """Return an unread variable whose name holds this one's words, or the reverse, as SCRIPT_ARGS holds ARGS."""
    if USUALLY_INHERITED.fullmatch(name):
        return None
    words = set(name.upper().split("_"))
    unread = {other: set(other.upper().split("_")) for other in use.unread if not USUALLY_INHERITED.fullmatch(other)}
    return next(
        (other for other, own in unread.items() if words <= own or own <= words or _near_match(name, [other])),
        # Names with the same last word, such as CURRENT_DIR and SCRIPT_DIR, stand for the same kind of thing.
        next((other for other in unread if other not in use.exported and _last_word(other) == _last_word(name)), None),
    )


def _last_word(name: str) -> str:
    return name.upper().rpartition("_")[2]


def _check_order(script: Script, use: VariableUse, name: str, line: int) -> Iterator[Finding]:
    """Report a variable that is read above the line that first sets it."""
    first = use.first_set[name]
    if not line < first < LINES_PER_FILE or use.assigned.get(name) != first or USUALLY_INHERITED.fullmatch(name):
        return
    blocks = script.nodes("function_definition", "do_group")
    may_run_later = any(start <= line <= start + text.count("\n") for start, text in blocks)
    if not may_run_later and not any(other < line for other in script.sourcing_lines):
        message, fix = f"{name} is read here, but is set only on line {first}.", f"move line {first} above this one"
        yield script.finding(VARIABLE_NEVER_SET, line, name, message, Fix.say(fix), "warning")
