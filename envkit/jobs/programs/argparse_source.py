"""Reading a program's argparse parameters from its source. Whatever could add an unseen one makes it unreadable."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from envkit.jobs.programs.dataclass_source import parameters_of_dataclasses
from envkit.jobs.programs.modules import FUNCTIONS, Sources, dotted_name, full_name
from envkit.jobs.programs.parameters import Parameter, Signature, Unreadable, parser_for
from envkit.jobs.programs.reach import Reached

_PLAIN_PARSER = "argparse.ArgumentParser"
_TRAINER_PARSER = re.compile(r"transformers\.(hf_argparser\.)?HfArgumentParser")
_OTHER_LIBRARIES = re.compile(
    r"(hydra\.main|fire\.Fire|(click|typer|tyro|docopt|sacred|simple_parsing|jsonargparse|configargparse|draccus)\.\w+"
    r"|absl\.app\.run|(omegaconf\.)?OmegaConf\.from_cli|.*\.(LightningCLI|TrlParser))"
)
_PARSE_METHODS = ("parse_args", "parse_intermixed_args", "parse_args_into_dataclasses")
_LENIENT_PARSE_METHODS = ("parse_known_args", "parse_known_intermixed_args")
_MAKES_A_PART = ("add_argument_group", "add_mutually_exclusive_group", "add_subparsers", "add_parser")
_INTERNALS = ("_actions", "_add_action", "_option_string_actions", "_add_container_actions")
_FLAG_ACTIONS = ("store_true", "store_false", "store_const", "append_const", "count", "help", "version")
_CONVERTERS: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "str": str, "bool": bool}
# What deepspeed.add_config_arguments adds, in any release.
_OF_DEEPSPEED = [
    *(Parameter(names=(name,), nargs=0) for name in ("--deepspeed", "--deepscale", "--deepspeed_mpi")),
    *(Parameter(names=(name,)) for name in ("--deepspeed_config", "--deepscale_config")),
]
_NOT_LITERAL = object()


def read_signature(code: Sequence[Reached], own: Sources, with_installed: Sources) -> Signature:
    """Return what the program accepts. `own` has the project's modules, and `with_installed` the environment's too."""
    if own.is_exhausted:
        raise Unreadable("it has too many modules to read")
    signature = _Reader(code, own, with_installed).read()
    parser_for(signature, is_open=False)
    return signature


class _Reader:
    def __init__(self, code: Sequence[Reached], own: Sources, with_installed: Sources) -> None:
        self._code, self._own, self._with_installed = code, own, with_installed
        self._calls = [(place, place.node) for place in code if isinstance(place.node, ast.Call)]
        self._signature = Signature()

    def read(self) -> Signature:
        self._refuse_other_readers()
        parsers = [(place, call) for place, call in self._calls if self._makes_parser(place, call)]
        parses = [(place, call) for place, call in self._calls if self._parses_command_line(place, call)]
        if not parsers or not parses:
            raise Unreadable("no use of argparse was found in it")
        for place, call in parsers:
            self._read_parser(place, call)
        self._follow_parser()
        aliases = self._aliases_of_add_argument()
        for place, call in self._calls:
            if _method(call) == "add_argument" or dotted_name(call.func) in aliases:
                self._signature.parameters += _parameters(place, call)
        self._signature.is_union |= len(parsers) > 1 or any(_method(call) == "add_parser" for _, call in self._calls)
        self._signature.allows_others |= any(_is_lenient(call) for _, call in parses)
        if all(place.is_conditional for place, _ in parses) or self._reads_argv():
            # The program may do without its parser for some command lines, such as one that names only a file.
            self._signature.is_union = True
        return self._signature

    def _aliases_of_add_argument(self) -> set[str]:
        """Return the names that stand for the method, as after `add = parser.add_argument`."""
        accounted_for = {call.func for _, call in self._calls}
        aliases: set[str] = set()
        for node in (place.node for place in self._code):
            if isinstance(node, ast.Assign) and getattr(node.value, "attr", "") == "add_argument":
                accounted_for.add(node.value)
                aliases.update(map(dotted_name, node.targets))
        for place in self._code:
            attribute = getattr(place.node, "attr", "")
            if attribute in _INTERNALS or (attribute == "add_argument" and place.node not in accounted_for):
                raise Unreadable(f"it uses its parser's {attribute} in a way that lint cannot follow")
        return aliases - {""}

    def _refuse_other_readers(self) -> None:
        for place in self._code:
            node = place.node
            if isinstance(node, ast.Call):
                name = full_name(dotted_name(node.func), place.module)
                if _OTHER_LIBRARIES.fullmatch(name) and not name.endswith(("echo", "style")):
                    raise Unreadable(f"it reads its command line with {name}")
                is_changed = re.fullmatch(r"sys\.argv\.(append|extend|insert|pop|remove|clear)", name) is not None
            else:
                targets = [node.target] if isinstance(node, ast.AugAssign) else getattr(node, "targets", ())
                is_changed = any(dotted_name(part) == "sys.argv" for target in targets for part in ast.walk(target))
            if is_changed:
                raise Unreadable("it changes sys.argv")

    def _reads_argv(self) -> bool:
        return any(
            dotted_name(place.node) == "sys.argv" and place.module is self._code[0].module for place in self._code
        )

    def _makes_parser(self, place: Reached, call: ast.Call) -> bool:
        name = self._class_of(place, call)
        return name == _PLAIN_PARSER or bool(_TRAINER_PARSER.fullmatch(name))

    def _class_of(self, place: Reached, call: ast.Call) -> str:
        """Return the full name of what is called. A subclass that only adds methods of its own counts as its base."""
        name = dotted_name(call.func)
        found = self._own.resolve(name, place.module) if "Parser" in name else None
        if found and isinstance(found.node, ast.ClassDef) and len(found.node.bases) == 1:
            methods = [item.name for item in found.node.body if isinstance(item, FUNCTIONS)]
            is_used = any(_method(other) in methods for _, other in self._calls if not _is_on_self(other))
            if not is_used and not any(method.startswith("_") or method.endswith("known_args") for method in methods):
                return full_name(dotted_name(found.node.bases[0]), found.module)
        return full_name(name, place.module)

    def _parses_command_line(self, place: Reached, call: ast.Call) -> bool:
        if _method(call) not in (*_PARSE_METHODS, *_LENIENT_PARSE_METHODS):
            return False
        if self._own.resolve(dotted_name(call.func), place.module):
            return False
        given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "args")]
        if given and ast.unparse(given[0]) not in ("None", "sys.argv[1:]") and not self._is_passed_on(place, given[0]):
            raise Unreadable(f"it parses a list of its own, on line {call.lineno} of {place.module.path.name}")
        return True

    def _is_passed_on(self, place: Reached, given: ast.expr) -> bool:
        """Tell whether the list is the `argv=None` of a function to which every caller gives nothing, or sys.argv."""
        function = place.scope
        if not isinstance(function, FUNCTIONS) or dotted_name(given) not in (arg.arg for arg in function.args.args):
            return False
        assigned = (target for node in ast.walk(function) if isinstance(node, ast.Assign) for target in node.targets)
        is_parsed_into = [dotted_name(target) for target in assigned].count(dotted_name(given))
        callers = [call for _, call in self._calls if dotted_name(call.func).rpartition(".")[2] == function.name]
        passed = [ast.unparse(value) for call in callers for value in (*call.args, *call.keywords)]
        return bool(callers) and is_parsed_into <= (dotted_name(given) == "args") and set(passed) <= {"sys.argv[1:]"}

    def _read_parser(self, place: Reached, call: ast.Call) -> None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if keywords.keys() & {None, "prefix_chars", "fromfile_prefix_chars"}:
            raise Unreadable("its parser has a syntax of its own")
        for parent in getattr(keywords.get("parents"), "elts", [keywords["parents"]] if "parents" in keywords else []):
            self._require_own(place, parent)
        self._signature.allows_abbreviations &= _literal(keywords.get("allow_abbrev")) is not False
        if self._class_of(place, call) != _PLAIN_PARSER:
            classes = [*call.args[:1], *([keywords["dataclass_types"]] if "dataclass_types" in keywords else [])]
            self._signature.is_trainer = True
            for given in classes:
                self._signature.parameters += parameters_of_dataclasses(given, place.module, self._with_installed)

    def _require_own(self, place: Reached, value: ast.expr) -> None:
        """Refuse a parser that comes from anywhere but argparse itself and the functions that were read."""
        if isinstance(value, ast.Call):
            name = dotted_name(value.func)
            definition = self._own.resolve(name, place.module)
            is_read = definition and isinstance(definition.node, FUNCTIONS)
            is_known = self._makes_parser(place, value) or _method(value) in _MAKES_A_PART or _is_of_deepspeed(value)
            if not is_read and not is_known:
                raise Unreadable(f"its parser comes from {name or 'an expression'}, which lint cannot read")

    def _follow_parser(self) -> None:
        """Check that every parser is made by code that was read, and is handed to no other code."""
        names = set()
        for place, call in self._calls:
            uses_parser = _method(call) in ("add_argument", *_MAKES_A_PART) or self._parses_command_line(place, call)
            if uses_parser and isinstance(call.func, ast.Attribute):
                self._require_own(place, call.func.value)
                names.add(dotted_name(call.func.value))
        assignments = [(place, place.node) for place in self._code if isinstance(place.node, ast.Assign)]
        for place, assignment in assignments:
            if isinstance(assignment.value, ast.Call) and self._makes_parser(place, assignment.value):
                names.update(map(dotted_name, assignment.targets))
        names.discard("")
        with_parser = {place.scope or place.module for place, call in self._calls if self._touches_parser(place, call)}
        for place, assignment in assignments:
            if (place.scope or place.module) in with_parser and names & set(map(dotted_name, assignment.targets)):
                self._require_own(place, assignment.value)
        for place, call in self._calls:
            passed = [*call.args, *(keyword.value for keyword in call.keywords)]
            if any(dotted_name(value) in names or self._is_new_parser(place, value) for value in passed):
                self._read_receiver(place, call, is_surely_parser=(place.scope or place.module) in with_parser)

    def _touches_parser(self, place: Reached, call: ast.Call) -> bool:
        methods = ("add_argument", *_MAKES_A_PART, *_PARSE_METHODS, *_LENIENT_PARSE_METHODS)
        return _method(call) in methods or self._makes_parser(place, call)

    def _is_new_parser(self, place: Reached, value: ast.expr) -> bool:
        return isinstance(value, ast.Call) and self._makes_parser(place, value)

    def _read_receiver(self, place: Reached, call: ast.Call, *, is_surely_parser: bool) -> None:
        """Account for a call that gets a parser, and so may add parameters to it."""
        name = dotted_name(call.func)
        if _is_of_deepspeed(call):
            self._signature.parameters += _OF_DEEPSPEED
            return
        is_read = (
            name in ("print", "hasattr", "isinstance")
            or self._own.resolve(name, place.module)
            or self._makes_parser(place, call)
        )
        # Away from the code that uses a parser, a name as short as `p` or `group` is more likely something else.
        if not is_read and (is_surely_parser or "parser" in ast.unparse(call)):
            raise Unreadable(f"it hands its parser to {name or 'a function'}, which lint cannot read")


def _method(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _is_on_self(call: ast.Call) -> bool:
    return dotted_name(call.func).startswith("self.")


def _is_of_deepspeed(call: ast.Call) -> bool:
    return dotted_name(call.func) == "deepspeed.add_config_arguments"


def _is_lenient(call: ast.Call) -> bool:
    returns_others = any(keyword.arg == "return_remaining_strings" for keyword in call.keywords)
    return returns_others or _method(call) in _LENIENT_PARSE_METHODS


def _literal(node: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(node) if node else None
    except (ValueError, TypeError, RecursionError):
        return _NOT_LITERAL


def _parameters(place: Reached, call: ast.Call) -> list[Parameter]:
    """Return what one call of add_argument adds."""
    names = tuple(map(_literal, call.args))
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if not names or not all(isinstance(name, str) and name for name in names) or None in keywords:
        raise Unreadable(f"it computes a parameter, on line {call.lineno} of {place.module.path.name}")
    action, nargs, choices = (_literal(keywords.get(name)) for name in ("action", "nargs", "choices"))
    if "action" in keywords and dotted_name(keywords["action"]).endswith("BooleanOptionalAction"):
        return [Parameter(names=(*names, *(f"--no-{name[2:]}" for name in names if name.startswith("--"))), nargs=0)]
    if action in _FLAG_ACTIONS:
        nargs = 0
    elif nargs is _NOT_LITERAL and dotted_name(keywords["nargs"]).endswith("REMAINDER"):
        nargs = "..."
    elif _NOT_LITERAL in (action, nargs) or not isinstance(nargs, int | str | None):
        return [Parameter(names=names, nargs="*", may_repeat=True)]
    convert = _CONVERTERS.get(dotted_name(keywords["type"])) if "type" in keywords else str
    parameter = Parameter(
        names=names,
        nargs=nargs,
        convert=convert,
        choices=list(choices) if convert and isinstance(choices, list | tuple | set) else None,
        is_required=_literal(keywords.get("required")) is True,
        may_repeat=action in ("append", "extend"),
    )
    if place.is_conditional:
        # The program may add the parameter in another form, or not at all.
        return [replace(parameter, nargs="*", convert=None, choices=None, is_required=False)]
    return [parameter]
