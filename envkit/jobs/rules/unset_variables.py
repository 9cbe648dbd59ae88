"""Checking that each variable which a script reads has been set."""

import difflib
import re
from collections.abc import Iterable, Iterator

from envkit.jobs.launchers.script import LINES_PER_FILE, Script
from envkit.jobs.launchers.variable_use import VariableUse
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


def check_unset_variables(script: Script, use: VariableUse) -> Iterator[Finding]:
    reads = [read for read in use.reads if read.name not in use.optional and read.line < LINES_PER_FILE]
    # A variable that is only printed does no harm, so another line that reads it is preferred.
    reads.sort(key=lambda read: (not _only_prints(script, read.line), -read.line))
    for name, line in {read.name: read.line for read in reads}.items():
        if name in use.first_set:
            yield from _check_order(script, use, name, line)
        elif name not in script.scheduler.job_variables:
            yield from _report_never_set(script, use, name, line)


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
    elif USUALLY_INHERITED.fullmatch(name) or script.sourcing_lines:
        return
    elif start := next((other for other in use.assigned if name.startswith(f"{other}_") and name[-1].islower()), None):
        message = f"The shell takes all of {name} for the name of a variable, and nothing sets that one."
        fix = f"write ${{{start}}}{name.removeprefix(start)}, or set {name}"
    elif not script.is_batch_job and not any(other.startswith(f"{name}_") for other in use.assigned):
        # A script that is run by hand often gets its variables from the command line.
        return
    elif index.has_python and name not in index.variables_set and not _only_prints(script, line):
        similar = _near_match(name, use.assigned)
        message = f"Nothing in the script or the project sets {name}. It is empty, unless the job inherits it."
        fix = f"write ${similar}, or set {name}" if similar else f"set {name} before this line"
    else:
        return
    yield script.finding(VARIABLE_NEVER_SET, line, name, message, Fix.say(fix), severity)


def _near_match(name: str, names: Iterable[str]) -> str | None:
    by_spelling = {other.upper(): other for other in sorted(names) if other != name}
    close = difflib.get_close_matches(name.upper(), by_spelling, 1, _NEAR)
    return by_spelling[close[0]] if close else None


def _partner(name: str, use: VariableUse) -> str | None:
    """Return an unread variable whose name holds this one's words, or the reverse, as SCRIPT_ARGS holds ARGS."""
    if USUALLY_INHERITED.fullmatch(name):
        return None
    words = set(name.upper().split("_"))
    unread = {other: set(other.upper().split("_")) for other in use.unread if not USUALLY_INHERITED.fullmatch(other)}
    return next(
        (other for other, own in unread.items() if words <= own or own <= words or _near_match(name, [other])), None
    )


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
