"""Explains the errors that most jobs die of: a missing module, a wrong path, a refused argument, a bug."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace

from envkit.logs.explanation import Explanation, Need, NeedKind, quoted, values_of
from envkit.logs.mistakes import general_fix, specific_fix
from envkit.logs.model import Block, Frame, Log, Raised
from envkit.logs.signatures import APPLICATION, table
from envkit.logs.tracebacks import innermost, own_frame, package_of, position, python_of
from envkit.packages.removed_modules import requirement_for
from envkit.packages.well_known import DISTRIBUTION_OF_MODULE, WELL_KNOWN_MODULES
from envkit.rules import Family, Fix, Rule
from envkit.rules.shared import API_VERSION_MISMATCH, IMPORT_FAILED, MODULE_NOT_FOUND

RANK_CRASHED = Rule(
    id="rank-crashed",
    family=Family.LOGS,
    meaning="The application raised an exception, and its process died.",
    harm="Any other ranks then print NCCL errors and timeouts, which hide the exception.",
    remedy="Fix the code or the data at the line that the finding names.",
)

_LAUNCHERS = {"torchrun": "torch", "deepspeed": "deepspeed", "accelerate": "accelerate"}
# Names that projects give to their own folders. PyPI has unrelated packages with most of them.
_PROJECT_MODULE = re.compile(
    r"(?:src|lib|libs|core|common|utils?|tools|scripts|models?|modules|data|dataset|configs?|train\w*|tests?|main)"
    r"|\w+_utils?"
)
_MODULE_NAME = re.compile(r"[A-Za-z_]\w*")


def explain_ordinary(block: Block, log: Log, *, is_one_of_many_ranks: bool) -> Explanation:
    """Explain a block of the tier APPLICATION by its class, its message and its frames."""
    values = values_of(block.naming)
    describe = _DESCRIBERS.get(block.cause.name)
    if block.cause.name == "file-not-found" and is_one_of_many_ranks and _has_trained(log):
        # Training had started and only one rank lacks the file, so the job's settings are not at fault.
        path = values.get("path", "a file")
        message = f"One rank died in the middle of training, because {path} is missing."
        return Explanation(RANK_CRASHED, message, Fix.say(f"make {path} readable on that rank's node"))
    return (describe and describe(block, values)) or from_signature(block)


def explain_caught(block: Block) -> Explanation:
    """Explain an exception of which the program has printed only the message."""
    message = "The program caught an exception, printed its message with no traceback, and did no more work."
    locate = Fix.say("to see where it is raised, call traceback.print_exc() in the except clause that prints this line")
    specific = specific_fix(Raised(kind="", line=block.line, frames=[]))
    return Explanation(RANK_CRASHED, message, specific + locate if specific else locate)


def from_signature(block: Block) -> Explanation:
    """Return the message and the fix of the block's signature, filled in with what its line says."""
    cause, values = block.cause, values_of(block.naming)

    def filled(text: str) -> str:
        return re.sub(r"<([a-z]+)>", lambda found: values.get(found[1], found[1].upper()), text)

    if cause.rule and cause.rule is not RANK_CRASHED:
        return Explanation(cause.rule, filled(cause.message), cause.fix.with_text(filled))
    specific = None if values or cause.is_wrapper else specific_fix(_named_exception(block))
    return _crash(block, filled(cause.message), specific or cause.fix.with_text(filled))


def _named_exception(block: Block) -> Raised:
    """Return the exception of the chain that names the cause. The ones after it only pass it on."""
    last = block.chain[-1] if block.chain else Raised(kind="", line=block.line, frames=[])
    named = next((raised for raised in block.chain if raised.line == block.naming.line), last)
    is_passed_on = any(sign.cause.is_wrapper for sign, _ in table().matches(last.line.text, last.line.text, ""))
    return last if block.cause is APPLICATION and not is_passed_on else named


def _has_trained(log: Log) -> bool:
    return any(not mark.is_bar for file in log.files.values() for mark in file.progress)


def _crash(block: Block, diagnosis: str = "", advice: Fix | None = None) -> Explanation:
    raised = _named_exception(block)
    what = raised.kind if raised.kind.lstrip("_")[:1].isupper() else "an exception"
    frames = raised.frames if own_frame(raised.frames) else [*block.frames, *raised.frames]
    raised = replace(raised, frames=frames)
    own, inner = own_frame(frames), innermost(frames)
    package = package_of(inner.path) if inner else ""
    if own and package:
        message = f"{package} raised {what} in a call that the program makes at {position(own)}."
    elif own:
        message = f"The program's own code raised {what} at {position(own)}."
    else:
        message = f"{package or 'The program'} raised {what}."
    if not advice:
        advice = specific_fix(raised) or general_fix(raised, package)
    start = (
        Fix.say(f"start at {position(own)}" + (f": {quoted(own.source, 120)}" if own.source else "")) if own else None
    )
    return Explanation(RANK_CRASHED, f"{message} {diagnosis}".strip(), advice + start)


def _distribution(module: str) -> str:
    return DISTRIBUTION_OF_MODULE.get(module, module.replace("_", "-"))


def _user_of(frame: Frame | None) -> str:
    """Return who runs a frame: an installed package, or a place in the program."""
    return (package_of(frame.path) or position(frame)) if frame else "the program"


def _missing_module(block: Block, values: dict[str, str]) -> Explanation:
    module = values.get("module", "")
    top = module.partition(".")[0]
    python = python_of(block.frames) or "the Python that ran"
    frame = innermost(block.frames)
    activate = Fix.say("activate the environment that has it in the job script, before Python starts")
    if not _MODULE_NAME.fullmatch(module.replace(".", "_").replace("-", "_")):
        fix = Fix.say("install the package that the error names").otherwise(activate)
        return Explanation(MODULE_NOT_FOUND, f"A package that the job needs is not installed in {python}.", fix)
    folders = {part for f in block.frames if not package_of(f.path) for part in f.path.split("/")[:-1]}
    if _PROJECT_MODULE.fullmatch(top) or (top in folders and not python_of(block.frames).count(f"/{top}")):
        message = f"{_user_of(frame)} imports {module}, which seems to be part of the project. Python cannot find it."
        fix = Fix.say(
            f'check that it exists, and add the folder that holds {top} to the path: export PYTHONPATH="$PWD"'
        )
        return Explanation(MODULE_NOT_FOUND, message, fix.otherwise(Fix.say("install the project: pip install -e .")))
    if top in ("os", "encodings"):
        message = "Python cannot find its own standard library, because it is given the folders of another Python."
        fix = Fix.say("start the Python that belongs to the loaded modules, or unset PYTHONHOME and PYTHONPATH")
        return Explanation(MODULE_NOT_FOUND, message, fix)
    if top in sys.stdlib_module_names or top in ("distutils", "imp"):
        message = f"{python} lacks {module}, which is part of other versions or builds of Python."
        return Explanation(MODULE_NOT_FOUND, message, Fix.say(f"use a Python that has {top}, such as conda's"))
    if module != top:
        # Python names the first part of an import that it cannot find. So the parent is installed.
        return _wrong_version(top, f"the module {module}", frame)
    message = f"{module} is not installed in {python}. It is imported by {_user_of(frame)}."
    requirement = requirement_for(top, frame.source if frame else "") or _distribution(top)
    install = Fix.run("python", "-m", "pip", "install", requirement, intro="in the job's environment")
    if not (top in DISTRIBUTION_OF_MODULE or top in WELL_KNOWN_MODULES or (frame and package_of(frame.path))):
        # Anyone can publish a package under the name of a project's own module, so do not just say to install it.
        own = Fix.say(f"if {top} is part of your project or of a repository that it uses, add its folder to PYTHONPATH")
        install = own.otherwise(Fix.say("if it is a published package, install it in the job's environment"))
    fix = install.otherwise(activate)
    return Explanation(MODULE_NOT_FOUND, message, fix, need=Need(NeedKind.MODULE, top, requirement))


def _wrong_version(module: str, lacking: str, frame: Frame | None) -> Explanation:
    package, user = _distribution(module), _user_of(frame)
    message = f"{user} uses {lacking}, which the installed version of {package} lacks."
    if frame and package_of(frame.path) == module:
        fix = Fix.run("python", "-m", "pip", "install", "--force-reinstall", "--no-deps", package)
        message = f"{package} lacks {lacking}, which it uses itself. Its files may come from two versions."
    elif module in sys.stdlib_module_names:
        message = f"{user} uses {lacking}, which this version of Python lacks."
        fix = Fix.say(f"use the version of Python that {user} was written for, or update that code")
    else:
        fix = Fix.say(f"install the version of {package} that {user} was written for")
        if frame and package_of(frame.path):
            fix = fix.otherwise(Fix.run("python", "-m", "pip", "install", "--upgrade", _distribution(user)))
        else:
            fix = fix.otherwise(Fix.say(f"change that line to fit the installed {package}"))
    return Explanation(API_VERSION_MISMATCH, message, fix, need=Need(NeedKind.VERSION, module, package))


def _missing_name(block: Block, values: dict[str, str]) -> Explanation | None:
    name, module, path = values.get("name", "a name"), values.get("module", ""), values.get("path", "")
    top = module.partition(".")[0]
    is_own = bool(own_frame([Frame(path, 0, "")])) if path.startswith("/") else bool(_PROJECT_MODULE.fullmatch(top))
    if is_own or not top:
        advice = Fix.say(f"define {name} in {path or module or 'that module'}, or correct the name where it is used")
        return _crash(block, f"The program's own module {module} has no {name}.", advice)
    return _wrong_version(top, f"{module}.{name}", innermost(block.frames))


def _unknown_keyword(block: Block, values: dict[str, str]) -> Explanation | None:
    name, frame = values.get("name", "an argument"), innermost(block.frames)
    callee = re.search(r"([\w.<>]+)\(\) got an", block.line.text)
    function = callee[1] if callee else "a function"
    if function == "_forward_unimplemented":
        # torch calls this stand-in for a module that defines no forward.
        return _crash(block)
    if function.endswith("forward"):
        return _crash(block, f"{function} has no parameter {name}.", Fix.say(f"remove {name} from the call, or add it"))
    message = f"{_user_of(frame)} passes {name} to {function}, which has no such parameter."
    fix = Fix.say(f"if {function} belongs to a package, install the version of it that takes {name}")
    own = own_frame(block.frames)
    rename = Fix.say(f"remove or rename {name}" + (f", starting at {position(own)}" if own else ""))
    return Explanation(API_VERSION_MISMATCH, message, fix.otherwise(rename))


def _failed_import(block: Block, values: dict[str, str]) -> Explanation | None:
    imported = (package_of(frame.path) for frame in reversed(block.frames[1:]) if frame.function == "<module>")
    if not (module := next(filter(None, imported), "")):
        return _crash(block)
    package = _distribution(module)
    fix = Fix.say(f"install a version of {package} that fits this Python and the other packages")
    fix = fix.otherwise(Fix.run("python", "-m", "pip", "install", "--force-reinstall", "--no-deps", package))
    message = f"{module} is installed, but raises an exception while it is imported."
    return Explanation(IMPORT_FAILED, message, fix, need=Need(NeedKind.VERSION, module, package))


def _missing_file(block: Block, values: dict[str, str]) -> Explanation | None:
    path, own = values.get("path", ""), own_frame(block.frames)
    source = "\n".join(f"{frame.function}( {frame.source}" for frame in block.frames[-3:])
    if path and "_execute_child" in source:
        return _missing_program(block, {"program": path})
    is_created = "create file" in block.line.text
    message = f"{path or 'A file that the job needs'} does not exist."
    if own:
        message += f" The program asks for it at {position(own)}."
    if re.search(r"""['"][wa]b?\+?['"]|\b(?:save\w*|to_csv|mkdir|FileHandler)\(""", source) or is_created:
        fix = Fix.say("if the job writes this file, create its folder first; otherwise correct the path")
    else:
        fix = Fix.say("correct the path, or put the file there, on a file system that the job's nodes mount")
    if unexpanded := re.search(r"^~|\$\{?[A-Za-z_]\w*\}?", path):
        fix = Fix.say(f"Python does not expand {unexpanded[0]}: use os.path.expandvars or expanduser, or the full path")
    elif path and not path.startswith("/"):
        fix += Fix.say("the path is relative, so check which folder the job starts in")
    return Explanation(table().causes["file-not-found"].rule or RANK_CRASHED, message, fix)


def _missing_program(block: Block, values: dict[str, str]) -> Explanation | None:
    shell = re.search(
        r"([^\s:\uff1a]+)(?:: |\uff1a)(?:command not found|not found|未找到命令|No such file)", block.text
    )
    program = values.get("program") or (quoted(shell[1]) if shell else "a command")
    rule = table().causes["program-not-found"].rule or RANK_CRASHED
    if " " in program and values.get("program"):
        fix = Fix.say("remove the quotes, or give the text to bash -c")
        return Explanation(rule, "Several words are quoted as one, and taken for the name of a program.", fix)
    if "/" in program or program.endswith((".py", ".sh")):
        fix = Fix.say("correct the path, or change to its folder in the job script before the command")
        return Explanation(rule, f"The job starts {program}, which does not exist.", fix)
    fix = Fix.say(f"activate the environment or load the module that provides {program}, in the job script itself")
    fix = fix.otherwise(Fix.say("install it, or correct its name"))
    need = Need(NeedKind.PROGRAM, program, _LAUNCHERS.get(program, ""))
    return Explanation(rule, f"{program} is not on the job's PATH.", fix, need=need)


def _syntax_error(block: Block, values: dict[str, str]) -> Explanation | None:
    if not block.frames or not block.cause.rule:
        return None
    frame = block.frames[-1]
    python = python_of(block.frames) or "the Python that ran"
    newer = Fix.say("if the code is valid, it needs a newer Python: check which one the job script activates")
    if block.chain[-1].kind != "SyntaxError":
        fix = Fix.say(f"correct the indentation at {position(frame)}, and use only spaces for it")
        return Explanation(block.cause.rule, f"{position(frame)} does not compile.", fix)
    fix = newer if package_of(frame.path) else Fix.say(f"correct the syntax at {position(frame)}") + newer
    return Explanation(block.cause.rule, f"{position(frame)} does not compile under {python}.", fix)


_DESCRIBERS: dict[str, Callable[[Block, dict[str, str]], Explanation | None]] = {
    "module-not-found": _missing_module,
    "name-not-found": _missing_name,
    "unknown-keyword": _unknown_keyword,
    "import-failed": _failed_import,
    "file-not-found": _missing_file,
    "program-not-found": _missing_program,
    "command-not-found": _missing_program,
    "program-syntax": _syntax_error,
}
