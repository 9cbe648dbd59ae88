"""The command line that a program accepts, and trying a job's arguments on it with the real argparse."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from envkit.jobs.shell.words import PLACEHOLDER, UNKNOWN

_ANY_ONE_WORD = f"{UNKNOWN}."


class Unreadable(Exception):
    """The program's parameters cannot all be read from its source. The argument is the reason."""


class TrainerNotFound(Unreadable):
    """The parameters include those of Transformers' Trainer, whose source is not at hand."""


@dataclass(frozen=True, kw_only=True)
class Parameter:
    # The option's spellings, or the name of a positional argument.
    names: tuple[str, ...]
    # As argparse takes it, with 0 for a flag.
    nargs: int | str | None = None
    convert: Callable[[str], Any] | None = None
    choices: Sequence[Any] | None = None
    is_required: bool = False
    # Each use of the option adds a value.
    may_repeat: bool = False

    @property
    def is_option(self) -> bool:
        return self.names[0].startswith("-")


@dataclass(kw_only=True)
class Signature:
    parameters: list[Parameter] = field(default_factory=list)
    # The program ignores arguments that it does not know, or hands them on.
    allows_others: bool = False
    allows_abbreviations: bool = True
    # The parameters are those of several parsers or subcommands, so only the names of options can be judged.
    is_union: bool = False
    # The parameters are the fields of dataclasses, read by Transformers' HfArgumentParser.
    is_trainer: bool = False

    @property
    def options(self) -> list[str]:
        return [name for parameter in self.parameters if parameter.is_option for name in parameter.names]

    def accepts(self, option: str) -> bool:
        may_shorten = self.allows_abbreviations
        return any(name == option or (may_shorten and name.startswith(option)) for name in [*self.options, "--help"])


@dataclass(frozen=True)
class Rejection:
    # As argparse words it.
    message: str
    # The argument at fault. Empty if one is missing.
    argument: str = ""


class _Refused(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _Refused(message)


def rejection_of(signature: Signature, arguments: Sequence[str]) -> Rejection | None:
    """Return why the program certainly refuses these arguments, whatever their placeholders stand for."""
    first = _first_rejection(signature, arguments)
    # argparse stops at the first bad value, and the user would learn of the next one only from the next job.
    if first and (bad := re.search(r"invalid (?:\w+ value|choice): '([^']+)'", first.message)):
        rest = [re.sub(rf"(^|=){re.escape(bad[1])}$", rf"\1{_ANY_ONE_WORD}", word) for word in arguments]
        if rest != list(arguments) and (further := rejection_of(signature, rest)):
            return Rejection(f"{first.message}; {further.message}", first.argument)
    return first


def _first_rejection(signature: Signature, arguments: Sequence[str]) -> Rejection | None:
    # The shell may turn such an argument into any number of words, options among them.
    is_open = any(argument == UNKNOWN or re.search(r"[*?]|\{.*(,|\.\.).*\}", argument) for argument in arguments)
    options = [word for word in arguments if re.fullmatch(r"--[A-Za-z][^\s=]*(=.*)?", word, re.DOTALL)]
    names = [word.partition("=")[0] for word in options]
    has_open_name = any(map(PLACEHOLDER.search, names))
    if signature.is_union or has_open_name:
        unknown = [name for name in names if not PLACEHOLDER.search(name) and not signature.accepts(name)]
        return _unrecognized(unknown, signature) if "--" not in arguments else None
    try:
        _, others = parser_for(signature, is_open).parse_known_args(arguments)
    except _Refused as refusal:
        message = str(refusal)
        if is_open and not message.startswith("ambiguous option"):
            unknown = [name for name in names if not signature.accepts(name)]
            has_no_value = message.endswith("expected one argument")
            if not has_no_value and not ("invalid" in message and message.startswith("argument -")):
                return _unrecognized(unknown, signature)
        named = re.search(r"-[\w-]+", message) if "required" not in message else None
        return Rejection(message, named[0] if named else "")
    return _unrecognized([word for word in others if not is_open or word in options], signature)


def _unrecognized(arguments: list[str], signature: Signature) -> Rejection | None:
    if not arguments or signature.allows_others:
        return None
    return Rejection(f"unrecognized arguments: {' '.join(arguments)}", arguments[0].partition("=")[0])


def parser_for(signature: Signature, is_open: bool) -> argparse.ArgumentParser:
    """Return a parser with these parameters. With `is_open`, it requires no option."""
    parser = _Parser(add_help=False, allow_abbrev=signature.allows_abbreviations, conflict_handler="resolve")
    parser.add_argument("-h", "--help", action="store_true")
    for parameter in signature.parameters:
        settings: dict[str, Any] = {"action": "store_true"}
        if parameter.nargs != 0:
            settings = {"nargs": parameter.nargs, "type": _checker(parameter)}
        if parameter.is_option:
            settings["required"] = parameter.is_required and not is_open
        try:
            parser.add_argument(*parameter.names, **settings)
        except (ValueError, TypeError) as error:
            raise Unreadable(f"argparse does not take its parameter {parameter.names[0]}: {error}") from None
    return parser


def _checker(parameter: Parameter) -> Callable[[str], str]:
    """Return a function that refuses what the parameter's type and choices refuse, and accepts unknown text."""

    def check(text: str) -> str:
        if PLACEHOLDER.search(text) or re.search(r"[*?{]", text):
            return text
        try:
            value = parameter.convert(text) if parameter.convert else text
        except ValueError:
            kind = getattr(parameter.convert, "__name__", "")
            raise argparse.ArgumentTypeError(f"invalid {kind} value: '{text}'") from None
        if parameter.choices is not None and value not in parameter.choices:
            choices = ", ".join(map(str, parameter.choices))
            raise argparse.ArgumentTypeError(f"invalid choice: '{text}' (choose from {choices})")
        return text

    return check
