"""The code that may run when a program starts: its top level, and every function that this code names."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from envkit.jobs.programs.modules import FUNCTIONS, Module, Sources, dotted_name, imports_of, is_main_guard

_CONDITIONAL = (ast.If, ast.IfExp, ast.For, ast.While, ast.Try, ast.Match, ast.comprehension, ast.Lambda)
_OF_INTEREST = (
    ast.Call,
    ast.Assign,
    ast.AugAssign,
    ast.Delete,
    ast.Import,
    ast.ImportFrom,
    ast.Attribute,
    ast.Subscript,
)


class Reached(NamedTuple):
    module: Module
    node: ast.AST
    # The node runs only on some paths through the program.
    is_conditional: bool
    # The function or class in which the node stands. None at the top level.
    scope: ast.AST | None


def reachable_code(program: Module, sources: Sources) -> list[Reached]:
    """Return the calls, assignments, look-ups and imports that the program may run, in the modules that are there."""
    reached = []
    looked_up: set[tuple[Module, str]] = set()
    queued: set[ast.AST] = {program.tree}
    waiting: list[tuple[Module, ast.AST, bool]] = [(program, program.tree, False)]
    for module, scope, is_scope_conditional in waiting:
        for node, is_conditional in _nodes_of(scope, is_scope_conditional, is_main=module is program):
            if isinstance(node, _OF_INTEREST):
                reached.append(Reached(module, node, is_conditional, None if scope is module.tree else scope))
            named: list[tuple[Module, ast.AST]] = [
                (other, other.tree) for one in imports_of(node) for other in sources.imported(one, module)
            ]
            if (name := dotted_name(node)) and (module, name) not in looked_up:
                looked_up.add((module, name))
                named += filter(None, [sources.resolve(name, module)])
            for other, body in named:
                if body not in queued:
                    queued.add(body)
                    waiting.append((other, body, is_conditional))
    return reached


def _nodes_of(scope: ast.AST, is_conditional: bool, *, is_main: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yield the nodes of a module, class or function in source order, each with whether it is conditional."""
    is_top_level = isinstance(scope, ast.Module)
    waiting = [(node, is_conditional) for node in reversed(list(ast.iter_child_nodes(scope)))]
    while waiting:
        node, is_conditional = waiting.pop()
        is_guard = is_top_level and is_main_guard(node)
        if is_guard and not is_main:
            continue
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            # A function at the top level runs only if something names it. Of a class, any method may be called.
            children = [*node.decorator_list] if is_top_level else children
            is_conditional |= not is_top_level
        yield node, is_conditional
        is_conditional |= isinstance(node, _CONDITIONAL) and not is_guard
        waiting += [(child, is_conditional) for child in reversed(children)]
