"""Checking that the scheduler accepts each directive, and reads it as it was meant."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Script
from envkit.rules import Family, Finding, Fix, Rule, Severity
from envkit.schedulers.interface import Refusal, Setting
from envkit.schedulers.known import SLURM
from envkit.wording import counted

SBATCH_DIRECTIVE_IGNORED = Rule(
    id="sbatch-directive-ignored",
    family=Family.JOBS,
    meaning="An `#SBATCH`, `#PBS` or `#BSUB` line comes after the first command, is misspelt, or is overridden.",
    harm="The line has no effect, and the job gets another setting than it asks for.",
    remedy="Start each directive with exactly `#SBATCH`, and put all of them above the first command.",
)
SBATCH_VARIABLE_IN_DIRECTIVE = Rule(
    id="sbatch-variable-in-directive",
    family=Family.JOBS,
    meaning="An `#SBATCH` line contains a shell variable.",
    harm="sbatch does not expand variables, and uses the literal text.",
    remedy="Write the value itself, use a file name pattern such as `%j`, or pass the option on sbatch's command line.",
)
SBATCH_OPTION_INVALID = Rule(
    id="sbatch-option-invalid",
    family=Family.JOBS,
    meaning="A directive or an `srun` has an option that the scheduler does not have, or a value that it refuses.",
    harm="The job is not queued, or its step does not start.",
    remedy="Correct the option. If a plugin of your site adds it, silence the rule on that line.",
)
UNIT_MISSING = Rule(
    id="sbatch-unit-missing",
    family=Family.JOBS,
    severity="warning",
    meaning="A request is smaller than it seems: `--mem=64` is 64 megabytes, and `--time=24:00` is 24 minutes.",
    harm="Where the site enforces the limit, the job is killed early.",
    remedy="Write the unit, as in `--mem=64G` or `--time=24:00:00`.",
)

# A value that a person or a program is to fill in, such as <ACCOUNT>, {nodes} or NUM_GPUS.
_TO_BE_FILLED_IN = re.compile(
    r"[<{@]|##\w+##|%[sd(]|\[[A-Za-z]|\.\.\.|\?\?|__|[=: ][A-Z]+_[A-Z_]+\b"
    r"|[=: ](TIME|NODES|GPUS|CPUS|MEM|MEMORY|NAME|TODO)\b|(?i:xx|your)"
)
_TOO_FEW_MEGABYTES = 512
# A job runs as it should without these settings, or with odd values for them.
_COSMETIC = ("job-name", "comment", "mail-type", "mail-user", "output", "error", "open-mode", "wckey")


def check_directives(script: Script) -> Iterator[Finding]:
    yield from _check_ignored(script)
    for number, line in script.directives.active.items():
        yield from _check_for_variable(script, number, line)
    for refusal in script.refusals:
        yield from _report_refusal(script, refusal)
    yield from _check_units(script)
    yield from _check_repeats(script)
    yield from _check_log_patterns(script)
    yield from _check_gres(script)
    yield from _check_placeholders(script)
    yield from _check_task_count(script)


def _check_ignored(script: Script) -> Iterator[Finding]:
    directives, scheduler = script.directives, script.scheduler
    prefix, submit = scheduler.prefix, scheduler.submit_command
    if late := directives.late:
        in_force = {(name, value) for name, value, _ in directives.read(directives.active).settings}
        lost = [name for name, value, _ in directives.read(late).settings if (name, value) not in in_force]
        is_harmful = scheduler.stops_at_first_command and not set(lost) <= set(_COSMETIC)
        verb = "stops" if scheduler.stops_at_first_command else "may stop"
        message = (
            f"{submit} {verb} reading at the command on line {directives.first_command}, which "
            f"{counted(len(late), 'directive')} {'follows' if len(late) == 1 else 'follow'}."
        )
        fix = Fix.say(f"move line {directives.first_command} below line {max(late)}")
        severity: Severity = "error" if is_harmful else "warning"
        yield script.finding(SBATCH_DIRECTIVE_IGNORED, min(late), prefix, message, fix, severity)
    if misspelt := directives.misspelt:
        message = f"A directive must start with exactly {prefix}, so {submit} ignores {counted(len(misspelt), 'line')}."
        fix = Fix.say(re.sub(r"\s*#\s*\w+:?", prefix, misspelt[min(misspelt)], count=1))
        yield script.finding(SBATCH_DIRECTIVE_IGNORED, min(misspelt), prefix, message, fix, "warning")


def _check_for_variable(script: Script, number: int, line: str) -> Iterator[Finding]:
    scheduler = script.scheduler
    arguments = " ".join(word.text for word in script.directives.arguments(line, number))
    if not (variable := re.search(r"\$(\{\w+\}|\w+|\()", arguments)):
        return
    read, name = script.directives.read({number: line}), variable[1].strip("{}")
    is_log = any(setting.name in ("output", "error") for setting in read.settings)
    if is_log and name in scheduler.log_placeholders:
        fix = Fix.say(line.replace(variable[0], scheduler.log_placeholders[name]))
    else:
        fix = Fix.say(f"write the value itself, or submit with: {scheduler.submit_command} {arguments} SCRIPT")
    is_in_folder = is_log and "/" in arguments[variable.start() :]
    is_harmful = is_in_folder or any(setting.name not in _COSMETIC for setting in read.settings)
    # Options on the command line that submits the job replace its directives.
    is_harmful = is_harmful and not script.project.index.is_submitted(script.sources[0].path.name)
    if scheduler is not SLURM and (is_log or not read.settings):
        # Torque expands variables in the paths of logs, and so do some sites of the others.
        return
    message = f"No shell reads this line, so {scheduler.submit_command} uses {variable[0]} as literal text."
    severity: Severity = "error" if is_harmful else "warning"
    yield script.finding(SBATCH_VARIABLE_IN_DIRECTIVE, number, scheduler.prefix, message, fix, severity)


def _report_refusal(script: Script, refusal: Refusal) -> Iterator[Finding]:
    directive = re.sub(r"\s#.*", "", script.directives.active.get(refusal.line, ""))
    if "$" in directive and script.scheduler is SLURM:
        # That line has a finding of its own, which names the cause.
        return
    message, is_certain = refusal.message, refusal.is_certain
    if _TO_BE_FILLED_IN.search(directive[len(script.scheduler.prefix) :]):
        message, is_certain = f"{message} It looks like a placeholder that is still to be filled in.", False
    severity: Severity = "error" if is_certain else "warning"
    yield script.finding(SBATCH_OPTION_INVALID, refusal.line, refusal.option, message, Fix.say(refusal.fix), severity)


def _check_repeats(script: Script) -> Iterator[Finding]:
    """Report an option that a later directive sets to something else."""
    submission = script.directives.read(script.directives.active)
    last: dict[str, Setting] = {}
    for setting in reversed(submission.settings) if submission.has_counts and script.scheduler is SLURM else ():
        if (later := last.setdefault(setting.name, setting)).value != setting.value and setting.name != "mail-type":
            message = f"Line {later.line} sets --{setting.name} again, and only the last value counts."
            fix = Fix.say("keep one of the two lines")
            yield script.finding(SBATCH_DIRECTIVE_IGNORED, setting.line, setting.name, message, fix, "warning")


def _check_log_patterns(script: Script) -> Iterator[Finding]:
    options = script.allocation.options
    for option in filter(None, map(options.get, ("output", "error"))) if script.scheduler is SLURM else ():
        unknown = re.search(r"%\d*[c-ik-mo-qvwyz]\w*", option.value.text.replace("%%", ""))
        if unknown and "\\" not in option.value.text:
            message = f"Slurm has no file name pattern {unknown[0]}, so it is not replaced."
            fix = Fix.say("use %j for the job's id, or %x for its name")
            yield script.finding(SBATCH_OPTION_INVALID, option.line, unknown[0], message, fix, "warning")
    name = options.get("job_name") if script.scheduler is SLURM else None
    if name and (pattern := re.search(r"%[aAjJ]", name.value.text)):
        message = f"Slurm replaces {pattern[0]} only in the names of logs, and not in the job's name."
        fix = Fix.say(f"move {pattern[0]} to --output")
        yield script.finding(SBATCH_OPTION_INVALID, name.line, pattern[0], message, fix, "warning")


def _check_gres(script: Script) -> Iterator[Finding]:
    """Report a GPU's model in place of the resource's name. A site may name a resource as it likes."""
    option = script.allocation.options.get("gres")
    found = re.fullmatch(r"(?i)(gpus|(?:[ahvplbt]\d{1,3}\w*|rtx\w+)):(\d+)", option.value.text) if option else None
    if option and found:
        right = f"gpu:{found[2]}" if found[1] == "gpus" else f"gpu:{found[0]}"
        message = f"On most sites the resource is named gpu, and sbatch refuses {found[1]}."
        yield script.finding(SBATCH_OPTION_INVALID, option.line, "gres", message, Fix.say(f"--gres={right}"), "warning")


def _check_placeholders(script: Script) -> Iterator[Finding]:
    """Report a name that only the site can confirm, if it is plainly one that is still to be filled in."""
    for name in ("account", "partition", "qos"):
        option = script.allocation.options.get(name)
        if option and re.fullmatch(r"(?i)<.+>|your[_-]\w+|x{3,}|todo|change_?me", option.value.text):
            message, fix = (
                f"{option.value.text} looks like a placeholder.",
                Fix.say(f"put your own {name} in its place"),
            )
            yield script.finding(SBATCH_OPTION_INVALID, option.line, name, message, fix, "warning")


def _check_task_count(script: Script) -> Iterator[Finding]:
    options = script.allocation.options
    option, tasks, nodes = options.get("ntasks"), options.number("ntasks"), options.number("nodes")
    if script.scheduler is SLURM and option and tasks and nodes and tasks < nodes:
        message = f"With {counted(tasks, 'task')}, sbatch gives the job {counted(tasks, 'node')}, and not {nodes}."
        fix = Fix.say("write --ntasks-per-node in place of --ntasks")
        yield script.finding(SBATCH_DIRECTIVE_IGNORED, option.line, "ntasks", message, fix, "warning")


def _check_units(script: Script) -> Iterator[Finding]:
    time = script.allocation.options.get("time")
    if time and re.fullmatch(r"(12|24|36|48|72|96):00", time.value.text):
        message = f"Slurm reads {time.value.text} as minutes and seconds."
        yield script.finding(UNIT_MISSING, time.line, "time", message, Fix.say(f"write {time.value.text}:00 for hours"))
    elif time and re.fullmatch(r"(0+:)?0?1:00|0+:0+:(?!00)\d\d|1", time.value.text) and script.launches:
        message = "The job may run for a minute at most, and importing torch can take that long."
        yield script.finding(UNIT_MISSING, time.line, "time", message, Fix.say("write HOURS:MINUTES:SECONDS"))
    for name in ("mem", "mem_per_cpu", "mem_per_gpu"):
        option = script.allocation.options.get(name)
        if option and (amount := option.value.number):
            # Half a gigabyte for each of many CPUs is a real request.
            limit = _TOO_FEW_MEGABYTES // 8 if name == "mem_per_cpu" else _TOO_FEW_MEGABYTES
            if amount <= limit or script.scheduler is not SLURM:
                unit, suffix = ("megabyte", "G") if script.scheduler is SLURM else ("byte", "gb")
                message = f"With no unit, {script.scheduler.name} reads this as {counted(amount, unit)}."
                fix = Fix.say(f"write {amount}{suffix}, if gigabytes are meant")
                yield script.finding(UNIT_MISSING, option.line, name.replace("_", "-"), message, fix)
