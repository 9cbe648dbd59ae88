"""Python modules as source files, and what the names in them stand for."""

import ast
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from envkit.files import read_head
from envkit.jobs.sources import MAX_BYTES

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MAX_MODULES = 400
# The number of modules in which one name is looked for.
_MAX_LOOKUPS = 60


class Import(NamedTuple):
    """One imported name. `from a import b` has the module a and the attribute b."""

    module: str
    attribute: str
    # The number of leading dots of a relative import.
    level: int
    # The name under which the importing module has it.
    bound_as: str
    line: int


@dataclass(frozen=True, eq=False)
class Module:
    path: Path
    source: bytes
    # Empty if the source does not parse.
    tree: ast.Module
    error: SyntaxError | None = None

    @property
    def text(self) -> str:
        return self.source.decode(errors="replace")

    @cached_property
    def imports(self) -> dict[str, Import]:
        """What the module imports anywhere, by the name that it binds. Each `import *` has a key of its own."""
        found = (one for node in ast.walk(self.tree) for one in imports_of(node))
        return {f"*{one.line}" if one.attribute == "*" else one.bound_as: one for one in found}

    @cached_property
    def definitions(self) -> dict[str, ast.stmt]:
        """The module's functions and classes by name, also those under an `if` or a `try`."""
        found = {}
        waiting: list[ast.AST] = list(self.tree.body)
        for node in waiting:
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                found[node.name] = node
            elif isinstance(node, ast.stmt | ast.ExceptHandler):
                waiting += ast.iter_child_nodes(node)
        return dict(found)


class Definition(NamedTuple):
    module: Module
    node: ast.stmt


def imports_of(node: ast.AST) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield Import(alias.name, "", 0, alias.asname or alias.name, node.lineno)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield Import(node.module or "", alias.name, node.level, alias.asname or alias.name, node.lineno)


def dotted_name(node: ast.AST) -> str:
    """Return "a.b.c" for the expression a.b.c, and "" for an expression of any other form."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := dotted_name(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(dotted_name(part) == "__name__" for part in ast.walk(node.test))


def parse_module(path: Path) -> Module:
    empty = ast.Module(body=[], type_ignores=[])
    if len(source := read_head(path, MAX_BYTES)) == MAX_BYTES:
        return Module(path, source, empty)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Module(path, source, ast.parse(source))
    except SyntaxError as error:
        return Module(path, source, empty, error)
    except (ValueError, RecursionError, MemoryError):
        return Module(path, source, empty)


def source_in(folder: Path, name: str) -> Path | None:
    """Return the source file of a module, whose name may be dotted or empty, under one folder."""
    base = folder.joinpath(*name.split("."))
    candidates = [base / "__init__.py", *([Path(f"{base}.py")] if name else [])]
    return next(filter(os.path.isfile, candidates), None)


class Sources:
    """The modules that can be imported from some folders. Each is parsed once."""

    def __init__(self, folders: Sequence[Path], parsed: dict[Path, Module]) -> None:
        self._folders, self._parsed = folders, parsed
        self._seen: set[Path] = set()
        self._paths: dict[tuple[str, int, Path | None], Path | None] = {}

    @property
    def is_exhausted(self) -> bool:
        """Whether the limit on modules was reached, so that some were taken to be absent."""
        return len(self._seen) >= _MAX_MODULES

    def at(self, path: Path) -> Module:
        self._seen.add(path)
        if path not in self._parsed:
            self._parsed[path] = parse_module(path)
        return self._parsed[path]

    def find(self, name: str, level: int, importer: Module) -> Module | None:
        key = (name, level, importer.path if level else None)
        if key not in self._paths:
            folders = importer.path.parents[level - 1 : level] if level else self._folders
            self._paths[key] = next(filter(None, (source_in(folder, name) for folder in folders)), None)
        path = self._paths[key]
        return self.at(path) if path and (path in self._seen or not self.is_exhausted) else None

    def imported(self, one: Import, importer: Module) -> list[Module]:
        """Return the modules that an import runs: each package on the way, and the module itself."""
        parts = [part for part in (*one.module.split("."), one.attribute) if part and part != "*"]
        names = [".".join(parts[:length]) for length in range(not one.level, len(parts) + 1)]
        return [module for name in names if (module := self.find(name, one.level, importer))]

    def resolve(self, name: str, module: Module) -> Definition | None:
        """Return the function, class or method that a dotted name stands for in a module, if its source is there."""
        waiting = [(name, module)]
        for dotted, place in itertools.islice(waiting, _MAX_LOOKUPS):
            first, _, member = dotted.partition(".")
            if node := place.definitions.get(first):
                members = (item for item in getattr(node, "body", ()) if getattr(item, "name", None) == member)
                found = next(members, None) if member else node
                return Definition(place, found) if found else None
            waiting += [origin for origin in self._origins(dotted, place) if origin not in waiting]
        return None

    def _origins(self, name: str, module: Module) -> Iterator[tuple[str, Module]]:
        """Yield each module from which this one may have imported a name, with the name that it has there."""
        named = [(one, name[len(key) :]) for key, one in module.imports.items() if f"{name}.".startswith(f"{key}.")]
        for one, rest in named or [(one, name) for one in module.imports.values() if one.attribute == "*"]:
            parts = [
                part for part in (*one.module.split("."), one.attribute, *rest.split(".")) if part not in ("", "*")
            ]
            for length in range(len(parts) - 1, -bool(one.level), -1):
                if other := self.find(".".join(parts[:length]), one.level, module):
                    yield ".".join(parts[length:]), other
                    break


def full_name(name: str, module: Module) -> str:
    """Return a dotted name with its import spelt out, such as argparse.ArgumentParser for ArgumentParser."""
    first, dot, rest = name.partition(".")
    one = module.imports.get(first)
    return ".".join(filter(None, [one.module, one.attribute])) + dot + rest if one else name
