"""Describes the exception of a failed import as plain data, for import_modules.py. It imports no further module."""

from __future__ import annotations

import os
import sys

OWN_FOLDER = os.path.dirname(os.path.abspath(__file__))
_LONGEST_CHAIN = 8
_DEEPEST_FRAMES = 60
_LONGEST_MESSAGE = 3000
_LONGEST_LINE = 300


def chain_of(error: BaseException) -> list[BaseException]:
    """Return the exception, then the one that caused it or that was being handled, and so on."""
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        earlier = chain[-1].__cause__ or chain[-1].__context__
        if earlier is None or any(earlier is link for link in chain):
            break
        chain.append(earlier)
    return chain


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:_LONGEST_MESSAGE]
    except Exception:
        return ""


def describe(error: BaseException) -> list[dict[str, object]]:
    """Return the fields of `Raised`, in envkit/smoke/modules/attempts.py, for each exception of the chain."""
    return [_describe_one(link) for link in chain_of(error)]


def _describe_one(error: BaseException) -> dict[str, object]:
    frames: list[dict[str, object]] = []
    source, variables, traceback = "", {}, error.__traceback__
    while traceback:
        code, line = traceback.tb_frame.f_code, traceback.tb_lineno or 0
        if not code.co_filename.startswith(OWN_FOLDER + os.sep):
            source = _source_line(code.co_filename, line)
            variables = {**traceback.tb_frame.f_globals, **traceback.tb_frame.f_locals}
            module = _text(traceback.tb_frame.f_globals.get("__name__"))
            frames.append(
                {"file": code.co_filename, "line": line, "function": code.co_name, "module": module, "source": source}
            )
        traceback = traceback.tb_next
    if isinstance(error, SyntaxError) and error.filename:
        # A file that does not compile has no frame of its own.
        source = _source_line(error.filename, error.lineno or 0)
        frames.append({"file": error.filename, "line": error.lineno or 0, "function": "<module>", "source": source})
    path = getattr(error, "path" if isinstance(error, ImportError) else "filename", None)
    module = _module_named_by(error)
    if isinstance(error, AttributeError) and frames and _is_made_at_run_time(module):
        module = _module_that_holds(getattr(error, "obj", None), _text(frames[-1].get("module"))) or module
    if frames and frames[-1]["function"] == "_compile_bytecode":
        # The error of a damaged .pyc does not name the file. The import system's own variables do.
        path, module = variables.get("bytecode_path"), _text(variables.get("name"))
    return {
        "classes": [kind.__name__ for kind in type(error).__mro__],
        "message": message_of(error),
        "module": module,
        "module_file": file_of(module),
        "path": _text(path),
        "frames": frames[-_DEEPEST_FRAMES:],
        "has_explicit_cause": error.__cause__ is not None,
        "modules_used": _modules_used(source, variables),
    }


def file_of(module: str) -> str:
    """Return the file of a loaded module. For one that was not found, return that of the nearest parent."""
    while module and module not in sys.modules:
        module = module.rpartition(".")[0]
    return _text(attributes_of(sys.modules.get(module)).get("__file__"))


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _module_named_by(error: BaseException) -> str:
    """Return the module that could not be imported, or that lacks an attribute."""
    if isinstance(error, ImportError):
        return _text(error.name)
    if not isinstance(error, AttributeError):
        return ""
    message = message_of(error)
    if message.startswith(("module '", "partially initialized module '")):
        return message.split("'")[1]
    owner = getattr(error, "obj", None)
    return "" if owner is None else _module_of(owner)


def _is_made_at_run_time(module: str) -> bool:
    """Tell whether a module has no file or folder of its own, and is not a part of Python itself."""
    has_place = file_of(module) or "__path__" in attributes_of(sys.modules.get(module))
    return not has_place and module not in sys.builtin_module_names


def _module_that_holds(value: object, user: str) -> str:
    """Return a module outside the user's package that has this object, such as the `lib` that cffi makes."""
    top = user.partition(".")[0]
    for name, module in list(sys.modules.items()) if value is not None else ():
        attributes = attributes_of(module)
        is_elsewhere = attributes.get("__file__") and name.partition(".")[0] != top
        if is_elsewhere and any(held is value for held in attributes.values()):
            return name
    return ""


def attributes_of(module: object) -> dict[str, object]:
    """Return a module's attributes. Asking a lazy module for one would make it import more."""
    return dict(object.__getattribute__(module, "__dict__")) if issubclass(type(module), type(sys)) else {}


def _module_of(value: object) -> str:
    """Return the name of a module, or of the module that defines a class, a function or an object's class."""
    if issubclass(type(value), type(sys)):
        return _text(attributes_of(value).get("__name__"))
    if issubclass(type(value), (type, type(_module_of))):
        return _text(getattr(value, "__module__", None))
    return _text(type(value).__module__)


def _modules_used(source: str, variables: dict[str, object]) -> list[str]:
    """Return the modules behind the names on a line. A call with wrong arguments leaves no frame of the callee."""
    words = "".join(letter if letter.isalnum() or letter == "_" else " " for letter in source).split()
    return [_module_of(variables[word]) for word in words if word in variables]


def _source_line(path: str, number: int) -> str:
    try:
        with open(path, "rb") as stream:
            return stream.read().split(b"\n")[number - 1].decode(errors="replace").strip()[:_LONGEST_LINE]
    except (OSError, IndexError, ValueError):
        return ""
