"""Checking that the launcher, Python and the user's program accept their arguments."""

import ast
import difflib
import re
from collections.abc import Iterator, Sequence

from envkit.jobs.installed import Installed
from envkit.jobs.launchers.names import Launcher
from envkit.jobs.programs.modules import dotted_name
from envkit.jobs.programs.parameters import Signature, rejection_of
from envkit.jobs.programs.reading import Program
from envkit.jobs.rules.context import LaunchContext
from envkit.jobs.shell.options import Option, candidates
from envkit.jobs.shell.words import UNKNOWN, Word, printable
from envkit.jobs.vocabulary import flags_of, options_with_values
from envkit.rules import Finding, Fix, Severity
from envkit.rules.shared import BAD_ARGUMENTS
from envkit.wording import counted

_PYTHON_OPTIONS = {*"bBcdEhiImOPqRsStuvVWxX3", "", "help", "version", "check-hash-based-pycs"}
_COLLECTS_VALUES = r"""action *= *["'](?:append|extend)|action *= *[A-Z]|multiple *= *True|DEFINE_multi|List\[|list\["""
_NUMBERS = ("nproc_per_node", "nnodes", "node_rank", "num_gpus", "num_processes", "num_machines", "machine_rank")
# Options of torch.distributed.launch, and of releases before those that envkit's vocabulary describes.
_OF_OLDER_RELEASES = ("use_env", "fp16", "use_mps_device", "ipex", "use_xpu", "num_cpu_threads_per_process")


def check_launcher_arguments(context: LaunchContext) -> Iterator[Finding]:
    launch = context.launch
    yield from _check_module_name(context)
    if not launch.launcher:
        yield from _check_python_options(context)
        return
    yield from _check_for_program(context)
    known = [*flags_of(launch.program), *options_with_values(launch.program)]
    # A word of unknown value may be the program, and the options after it are then the program's.
    values = {position for option in launch.options.given.values() for position in option.positions}
    unknown = [index for index, word in enumerate(launch.words) if word.text == UNKNOWN and index not in values]
    for name, option in launch.options.given.items():
        if option.positions.start < min(unknown, default=len(launch.words)):
            yield from _check_launcher_option(context, name, option, known)
    if launch.launcher is not Launcher.ACCELERATE:
        yield from _check_abbreviations(context, known)


def _check_for_program(context: LaunchContext) -> Iterator[Finding]:
    launch = context.launch
    may_have_one = launch.target or launch.options.incomplete or context.script.unparsed_line
    may_be_a_value = any(word.text == UNKNOWN or word.text.endswith(".py") for word in launch.words)
    if not (may_have_one or may_be_a_value or launch.options.get("h", "help")):
        fix = Fix.say("put the program on this line, or end the line with a backslash")
        yield context.finding(BAD_ARGUMENTS, f"{launch.program} gets no program.", fix, severity="warning")


def _check_launcher_option(context: LaunchContext, name: str, option: Option, known: list[str]) -> Iterator[Finding]:
    launcher, longer = context.launch.program, [other for other in known if other.startswith(name)]
    severity: Severity = "warning"
    if name in _NUMBERS and name in known and not option.value.text:
        message, fix, severity = f"{launcher} gets no value for --{name}.", "give it a value", "error"
    elif name in known and (joined := re.match(r"\w+(--[a-z][\w-]+)", option.value.text)):
        message, fix = f"With no space before it, {joined[1]} is a part of the value of --{name}.", "add the space"
    elif name in (*known, *_OF_OLDER_RELEASES) or not re.fullmatch(r"\w+", name):
        return
    elif longer:
        if context.launch.launcher is not Launcher.ACCELERATE:
            return
        message, fix = f"Recent releases of Accelerate refuse an abbreviation such as --{name}.", f"write --{longer[0]}"
    elif similar := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.85):
        message, fix = f"{launcher} has no option --{name}.", f"write --{similar[0]}"
        # Accelerate has had many options whose names are close to each other.
        severity = "warning" if name.startswith(("fsdp", "megatron", "fp8", "parallelism", "mpirun")) else "error"
    else:
        message = f"{launcher} has no option --{name} in the release that envkit knows."
        fix = "if it is your program's, put it after the program"
    yield context.finding(BAD_ARGUMENTS, message, Fix.say(fix), line=option.line, severity=severity)


def _check_python_options(context: LaunchContext) -> Iterator[Finding]:
    launch = context.launch
    if launch.command.name.endswith("ipython"):
        return
    is_bare = not launch.words and re.search(r"^[^|<#]*python[\d.]*\s*$", context.script.excerpt(launch.line))
    if is_bare and context.script.is_batch_job and launch.line == launch.command.in_shell.last_line:
        fix = Fix.say("put the program on this line, or end the line with a backslash")
        yield context.finding(BAD_ARGUMENTS, "Python gets no program, so it does nothing.", fix, severity="warning")
    for name, option in launch.options.given.items():
        if name not in _PYTHON_OPTIONS and Word.at(name, 0).is_known:
            message = f"Python itself gets the option {'-' * min(len(name), 2)}{name}, and refuses it."
            fix = Fix.say("put the option after the name of the program")
            yield context.finding(BAD_ARGUMENTS, message, fix, line=option.line)
            return


def _check_module_name(context: LaunchContext) -> Iterator[Finding]:
    launch, target = context.launch, context.launch.target
    if target and launch.runs_module and re.search(r"/|\.py$", target.text) and target.is_known:
        module = target.text.removeprefix("./").removesuffix(".py")
        message = f"-m takes the name of a module, and {target.text} is a path."
        fix = Fix.say(f"write -m {module.replace('/', '.')}, or leave -m out")
        # Python imports a.b before it finds that a.b.py is no module, and accepts a/b.
        yield context.finding(BAD_ARGUMENTS, message, fix, line=target.line, severity="warning")


def _check_abbreviations(context: LaunchContext, known: Sequence[str]) -> Iterator[Finding]:
    """Report an option of the program that the launcher's argparse takes for an abbreviation of several of its own."""
    if any(word.text == "--" for word in context.launch.words):
        return
    # torchrun has each option in two spellings, and Python before 3.12 counts those as two.
    has_two_spellings = context.launch.launcher is Launcher.TORCHRUN
    for word in context.arguments:
        name = word.text.partition("=")[0].removeprefix("--")
        matches = [other for other in known if other.startswith(name) and len(other) > 1]
        is_abbreviation = word.text.startswith("--") and name and name not in known and "_" not in name
        if is_abbreviation and (len(matches) > 1 or (has_two_spellings and matches and "_" in matches[0])):
            message = (
                f"In many releases of Python, {context.launch.program} takes the program's --{name} for an "
                f"ambiguous abbreviation of its own --{matches[0]}, and stops."
            )
            fix = Fix.say("put -- before the program's name, or rename its option")
            yield context.finding(BAD_ARGUMENTS, message, fix, line=word.line, severity="warning")


def check_program_arguments(
    context: LaunchContext, signature: Signature, installed: Installed, severity: Severity
) -> Iterator[Finding]:
    """Try the arguments on the program's parser."""
    arguments = context.arguments
    name = context.program.module.path.name if context.program else ""
    texts = [_as_the_program_gets_it(context, word.text) for word in arguments]
    rank_option = _rank_option(context, installed)
    if rank_option and not signature.allows_others and not any(map(signature.accepts, rank_option)):
        launcher = "torch.distributed.launch" if context.launch.is_legacy else "deepspeed"
        message = f"{launcher} passes {rank_option[0]} to {name}, which has no such option."
        advice = "use torchrun" if context.launch.is_legacy else "pass --no_local_rank to deepspeed"
        fix = Fix.say(f"{advice}, and read the variable LOCAL_RANK; or add the option to the program")
        yield context.finding(BAD_ARGUMENTS, message, fix, severity=severity)
    elif rank_option:
        texts = [*(f"{option}=0" for option in rank_option if option in signature.options), *texts]
    if rejection := rejection_of(signature, texts):
        at_fault = rejection.argument
        line = next((word.line for word in arguments if word.text.partition("=")[0] == at_fault), None)
        given = {text.partition("=")[0] for text in texts}
        similar = difflib.get_close_matches(at_fault, set(signature.options) - given, 1, cutoff=0.7)
        if similar and at_fault.startswith("-") and not signature.accepts(at_fault):
            fix = Fix.say(f"write {similar[0]}")
        else:
            fix = Fix.say(f"correct the arguments; `python {name} --help` lists them")
        if re.search(r"(: '|arguments: )([A-Z][A-Z_]{2,}\b|[<{\[@%])", rejection.message):
            # That looks like a placeholder, which something may fill in before the script runs.
            severity = "warning"
        message = f"{name} refuses its arguments: {printable(rejection.message)[:300]}"
        yield _about_program(context, line, message, fix, severity)


def check_argument_count(context: LaunchContext, program: Program) -> Iterator[Finding]:
    """Report a program that takes sys.argv[N] without looking, and gets fewer arguments."""
    positions = [
        node.slice.value
        for module, node, is_conditional, _ in program.code
        if isinstance(node, ast.Subscript) and dotted_name(node.value) == "sys.argv"
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, int)
        if module is program.module and not is_conditional
    ]
    is_open = any(word.text == UNKNOWN or "*" in word.text or "{" in word.text for word in context.arguments)
    given = len(context.arguments) + bool(_rank_option(context, Installed()))
    if max(positions, default=0) > given and not is_open:
        message = f"The program reads sys.argv[{max(positions)}], but gets {counted(given, 'argument')}."
        yield _about_program(context, None, message, Fix.say("pass the missing arguments"), "warning")


def check_argument_text(context: LaunchContext, signature: Signature | None) -> Iterator[Finding]:
    """Report arguments that the program accepts, and that are not what their author meant."""
    parameters = (
        {name: parameter for parameter in signature.parameters for name in parameter.names} if signature else {}
    )
    last: dict[str, str] = {}
    may_collect = not context.program or context.program.findall(_COLLECTS_VALUES)
    for word, name, value, following in candidates(context.arguments):
        parameter = parameters.get(name)
        takes_one_value = not parameter.may_repeat and parameter.nargs != 0 if parameter else not may_collect
        is_setting = re.match(r"--\w", name) and value and not value.startswith("--")
        if _is_joined_to_next_line(context, word):
            message, fix = "With no space before the backslash, two arguments become one.", "add a space before it"
        elif re.fullmatch(r"--[a-z][\w-]+[^\s=]*(/|,$)[^=]*", word.text) and not context.launch.place.is_wrapped:
            message, fix = f"{printable(word.text)} is one word, and no option's name.", "put a space after the name"
        elif re.fullmatch(r"--[a-z][\w-]+", word.text) and re.match(r"=(\w|$)", following.text):
            message, fix = f"With a space before it, the = is a part of the value of {name}.", "remove the spaces"
        elif re.match(r"---+[a-z]", word.text) or (word.text == "-" and re.match("-[a-z]{2}", following.text)):
            message, fix = "An option starts with exactly two dashes.", "correct the dashes"
        elif re.match(r"(-*[\w.-]+=)?~/", word.text) and context.program and not context.program.findall("expanduser"):
            if context.launch.place.is_wrapped or context.launch.launcher is Launcher.DEEPSPEED:
                continue
            message, fix = "The shell does not expand this ~, and neither does the program.", "write $HOME in its place"
        elif (variable := re.search(r"\$\{?([A-Z_]{3,})\b", word.text)) and not context.launch.place.is_wrapped:
            if "RANK" in variable[1] and context.launch.launcher:
                continue
            message, fix = f"No shell expands ${variable[1]} here, so the program gets it as text.", "use double quotes"
        elif parameter and parameter.convert is bool and value.lower() in ("false", "0", "no"):
            message = f"The program reads {name} with type=bool, for which '{value}' is true, as any text is."
            fix = "leave the option out, or make it a flag in the program"
        elif takes_one_value and is_setting and last.setdefault(name, value) != value:
            message, fix = f"{name} is given twice, and only the last value counts.", "keep one of the two"
        else:
            continue
        yield context.script.finding(BAD_ARGUMENTS, word.line, printable(name), message, Fix.say(fix), "warning")


def _is_joined_to_next_line(context: LaunchContext, word: Word) -> bool:
    joint = re.search(r"[^\s-](?=--[a-z])", word.text)
    if not joint or " " in word.text or len(set(word.lines)) == 1:
        return False
    return context.script.excerpt(word.lines[joint.end()]).startswith("--")


def _about_program(context: LaunchContext, line: int | None, message: str, fix: Fix, severity: Severity) -> Finding:
    name = context.program.module.path.name if context.program else ""
    return context.script.finding(BAD_ARGUMENTS, line or context.launch.line, name, message, fix, severity)


def _as_the_program_gets_it(context: LaunchContext, text: str) -> str:
    """A wrapper, or torchrun itself, may expand a variable that the shell has left."""
    return UNKNOWN if "$" in text and (context.launch.place.is_wrapped or "local_rank" in text) else text


def _rank_option(context: LaunchContext, installed: Installed) -> tuple[str, ...]:
    """Return the spellings in which the launcher may give the program its local rank."""
    launch = context.launch
    if launch.options.incomplete or launch.options.get("use_env", "no_local_rank"):
        return ()
    if launch.is_legacy:
        # The spelling changed in torch 2.0.
        if installed.torch:
            return ("--local-rank",) if installed.torch >= (2,) else ("--local_rank",)
        return ("--local-rank", "--local_rank")
    return ("--local_rank",) if launch.launcher is Launcher.DEEPSPEED else ()
