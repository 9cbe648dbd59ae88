"""Walking through a script as the shell would, without running it. What only a real run can tell stays UNKNOWN."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from tree_sitter import Node

from envkit.jobs.shell.arguments import (
    expand_arguments,
    input_text,
    output_paths,
    redirects_after,
    typed_words,
    words_after_redirect,
)
from envkit.jobs.shell.branches import after_branches, possible_cases, result_of_test
from envkit.jobs.shell.expansion import Code, Expander, Variables
from envkit.jobs.shell.lexing import split_words
from envkit.jobs.shell.words import HOME_FOLDER, UNKNOWN, Word, absolute

MAX_DEPTH, MAX_STEPS = 60, 50_000
# The number of rounds of a `for` loop that are interpreted with their real values.
_MAX_ROUNDS = 12
# Matches a loop that lets the script's arguments override its defaults.
_READS_ARGUMENTS = re.compile(r"while .*(\$#|getopts|\$1)")
_PRINTF_TO = ["printf", "-v"]
_SEQUENCES = ("program", "compound_statement", "do_group", "else_clause", "negated_command", "pipeline", "ERROR")

# Matches commands that test a condition. In `A && B`, lint assumes that A succeeds and B runs. But if A is such a test,
# lint treats B as a command that may or may not run.
_CONDITION = re.compile(r"(?:^|[&|!])\s*(?:\[|\(\(|(?:test|e?grep|command|which|type|hash)\s)")


class _Ending(Enum):
    """Why the shell does not go on to the next command."""

    RETURN = auto()
    EXIT = auto()


class TooComplex(Exception):
    """The script exceeds MAX_DEPTH or MAX_STEPS."""


@dataclass(frozen=True, kw_only=True)
class Situation:
    """The conditions under which a command runs."""

    # The command is in a loop, or depends on a condition whose result is not known.
    uncertain: bool = False
    # The command depends on a condition that each task tests for itself, so only some of the tasks may run it.
    in_some_tasks: bool = False
    background: bool = False
    in_loop: bool = False
    depth: int = 0


@dataclass(frozen=True, kw_only=True)
class ShellCommand:
    words: Sequence[Word]
    # The shell's variables, and those assigned in front of the command, as in `A=1 command`.
    variables: Variables
    situation: Situation
    # The source text of each of the command's words. It is None where one expansion produced several words.
    typed: Sequence[str | None]
    first_line: int
    last_line: int
    # The text of a here-document or here-string.
    stdin: Word | None = None
    # The paths to which output is redirected, that of standard output first.
    outputs: Sequence[Word] = ()


class _Function(NamedTuple):
    code: Code
    body: Node


@dataclass(kw_only=True)
class Observer:
    """The callbacks and the state that a shell shares with all its child shells."""

    on_command: Callable[[ShellCommand], None]
    on_assignment: Callable[[str, Word], None]
    # Returns the code of the file that a `source` command names, or None if it is not to be interpreted.
    on_source: Callable[[ShellCommand], Code | None]
    steps: int = 0
    exported_functions: dict[str, _Function] = field(default_factory=dict)


class Shell:
    def __init__(self, variables: Variables, observer: Observer) -> None:
        self.variables, self._observer = variables, observer
        self._functions = dict(observer.exported_functions)
        # For each running function: the outer values of the variables that it has declared local.
        self._outer_values: list[dict[str, list[Word] | None]] = []
        self._exports_all = self._some_tasks_exited = False
        self._ending: _Ending | None = None

    def run(self, code: Code, situation: Situation) -> None:
        self.variables.values |= dict.fromkeys(("0", "BASH_SOURCE"), _path_of(code))
        self._run(code, code.root, situation)

    def _run(self, code: Code, node: Node, situation: Situation, redirects: Sequence[Node] = ()) -> None:
        if self._ending:
            return
        self._observer.steps += 1
        if situation.depth > MAX_DEPTH or self._observer.steps > MAX_STEPS:
            raise TooComplex
        is_background = node.next_sibling is not None and node.next_sibling.type == "&"
        # `A && B && C` nests in the parse tree, but not in the script.
        depth = situation.depth + (node.type != "list")
        here = replace(situation, depth=depth, background=situation.background or is_background)
        if self._some_tasks_exited:
            here = replace(here, in_some_tasks=True)
        kind, children = node.type, node.named_children
        if kind == "command":
            self._command(code, node, here, [*redirects, *redirects_after(node)])
        elif kind == "redirected_statement" and children:
            self._run(code, children[0], here)
            # tree-sitter-bash puts what follows `<<END` on its line, such as `| sbatch`, inside the redirection.
            for redirect in (child for child in children[1:] if child.type == "heredoc_redirect"):
                for piped in (child for child in redirect.named_children if child.type == "pipeline"):
                    self._run(code, piped.named_children[0], here, [redirect])
        elif kind in ("variable_assignment", "variable_assignments", "declaration_command", "unset_command"):
            self._run_all(code, _submissions_in(code, node), here)
            self._declare(code, node)
        elif kind == "function_definition":
            self._functions[code.of(children[0]).text] = _Function(code, children[-1])
        elif kind == "list" and len(children) > 1:
            self._run(code, children[0], here)
            is_or = "||" in (child.type for child in node.children)
            leaves = re.search(r"\b(exit|return)\b", code.of(children[-1]).text)
            if (holds := result_of_test(self.variables, code, children[0])) is not None:
                self._run_all(code, children[-1:] if holds != is_or else [], here)
            elif is_or or leaves or _CONDITION.search(code.of(children[0]).text):
                self._run_branches(code, [children[-1:], []], here)
            else:
                self._run(code, children[-1], here)
        elif kind == "if_statement":
            self._run_branches(code, self._possible_branches(code, node, here), here)
        elif kind == "case_statement":
            self._run_branches(code, possible_cases(self.variables, code, node), here)
        elif kind in ("for_statement", "c_style_for_statement", "while_statement") or code.of(node)[:2].text == "((":
            self._loop(code, node, here)
        elif kind == "subshell":
            before = self.variables.copy()
            self._run_all(code, children, here)
            self.variables, self._ending = before, None
        elif kind in _SEQUENCES:
            self._run_all(code, children, here)
            if kind == "pipeline" or is_background:
                self._ending = None

    def _run_all(self, code: Code, nodes: Sequence[Node], situation: Situation) -> None:
        for node in nodes:
            self._run(code, node, situation)

    def _possible_branches(self, code: Code, node: Node, situation: Situation) -> list[list[Node]]:
        """Return the branches of an `if` that may run. An empty branch means that possibly none of them runs."""
        clauses = [node, *(child for child in node.children if child.type in ("elif_clause", "else_clause"))]
        branches: list[list[Node]] = []
        for clause in clauses:
            kinds = [child.type for child in clause.children]
            start = kinds.index("then") if "then" in kinds else 0
            body = [child for child in clause.children[start:] if child.is_named and child not in clauses]
            tests = [child for child in clause.children[:start] if child.is_named]
            self._run_all(code, tests, replace(situation, uncertain=situation.uncertain or bool(branches)))
            holds = result_of_test(self.variables, code, tests[-1]) if tests else None
            if clause.type == "else_clause":
                holds = True
            if holds is not False:
                branches.append(body)
            if holds:
                return branches
        return [*branches, []]

    def _run_branches(self, code: Code, branches: Sequence[Sequence[Node]], situation: Situation) -> None:
        """Interpret every branch. Afterwards a variable is known only if all branches gave it the same value."""
        before = self.variables
        outcomes: list[Variables] = []
        endings: list[_Ending | None] = []
        if len(branches) > 1:
            situation = replace(situation, uncertain=True, in_some_tasks=situation.in_some_tasks or before.per_task)
        for branch in branches:
            self.variables, self._ending = before.copy(), None
            self._run_all(code, branch, situation)
            endings.append(self._ending)
            # The variables of a branch that ends the script reach no later command.
            if self._ending is not _Ending.EXIT:
                outcomes.append(self.variables)
        self._ending = None if None in endings else _Ending.RETURN if outcomes else _Ending.EXIT
        self.variables = after_branches(outcomes or [before])

    def _loop(self, code: Code, node: Node, situation: Situation) -> None:
        """Interpret the body, with UNKNOWN for each variable that changes from one round to the next.

        A loop over known words is interpreted for each of them. Inside another loop it is interpreted only for the
        first, so that the work does not multiply.
        """
        source, expander = code.of(node), Expander(self.variables)
        if self.variables.takes_defaults and _READS_ARGUMENTS.match(source.text) and "@" not in self.variables.values:
            # A variable that has no default is one that the arguments must set.
            for name in re.findall(r"(\w+)=", source.text):
                if not any(word.text for word in self.variables.values.get(name, ())):
                    self.variables.values[name] = [Word.at(UNKNOWN, source.line)]
            return
        values = expand_arguments(expander, typed_words(code, node.children_by_field_name("value")))[0]
        values = [word for word in values if word.text != UNKNOWN and not re.search(r"[*?{]", word.text)]
        counters = re.findall(r"\bfor\s+(\w+)\s+in\b|(\w+)(?:\+\+|--|\+=)|\(\(\s*(\w+)\s*=|(\w+)=\$\(", source.text)
        changing = {name: [Word.at(UNKNOWN, source.line)] for found in counters for name in found if name}
        self.variables.values |= changing
        if source.text.startswith("(("):
            return
        variable = node.child_by_field_name("variable")
        for value in values[: 1 if situation.in_loop else _MAX_ROUNDS] or [Word.at(UNKNOWN, source.line)]:
            if variable:
                self.variables.values[code.of(variable).text] = [value]
            self._run_branches(code, [node.named_children[-1:], []], replace(situation, in_loop=True))
            self.variables.values |= changing

    def _declare(self, code: Code, node: Node) -> None:
        """Interpret assignments, `export`, `declare`, `local` and `unset`."""
        head = code.of(node).text.split()[:2] if node.type.endswith("command") else []
        exports = head[:1] == ["export"] or "-x" in head
        is_local = head[:1] in (["local"], ["declare"], ["typeset"]) and "-g" not in head
        for child in [node] if node.type == "variable_assignment" else node.named_children:
            target = re.split(r"[=+\[]", code.of(child).text)[0]
            if is_local and self._outer_values:
                self._outer_values[-1].setdefault(target, self.variables.values.get(target))
            if exports and target in self._functions:
                self._observer.exported_functions[target] = self._functions[target]
            name = (
                self._assign(code, child, self.variables)
                if child.type == "variable_assignment"
                else code.of(child).text
            )
            if head[:1] == ["unset"]:
                self.variables.values.pop(name, None)
                self.variables.unset.add(name)
            elif exports or self._exports_all:
                self.variables.exported.add(name)

    def _assign(self, code: Code, node: Node, variables: Variables) -> str:
        """Store an assignment in `variables`, and return the name of the variable."""
        target, value, expander = node.children[0], node.child_by_field_name("value"), Expander(self.variables)
        name, line = code.of(target).text.partition("[")[0], code.of(node).line
        if value is not None and value.type == "array":
            words = expand_arguments(expander, list(split_words(code.of(value)[1:-1])))[0]
        else:
            words = [expander.joined(code.of(value)) if value is not None else Word()]
        if target.type == "subscript":
            words = [Word.at(UNKNOWN, line)]
        elif node.children[1].type == "+=":
            old = variables.values.get(name, [])
            words = [*old, *words] if value is not None and value.type == "array" else [Word.join([*old[:1], *words])]
        variables.values[name] = words[:1000]
        self._observer.on_assignment(name, Word.at(words[0].text, line) if words else Word())
        return name

    def _command(self, code: Code, node: Node, situation: Situation, redirects: Sequence[Node]) -> None:
        expander, assignments = Expander(self.variables), []
        arguments = []
        for child in node.named_children:
            if child.type == "variable_assignment":
                assignments.append(child)
            elif child.type.endswith("_redirect"):
                redirects = [*redirects, child]
            elif child.type != "comment":
                arguments.append(child)
        after_redirects = [word for redirect in redirects for word in words_after_redirect(code, redirect)[1:]]
        words, typed = expand_arguments(expander, [*typed_words(code, arguments), *after_redirects])
        variables = self.variables.copy()
        for assignment in assignments:
            variables.exported.add(self._assign(code, assignment, variables))
        if not words:
            return
        lines = code.of(node).lines
        command = ShellCommand(
            words=words,
            variables=variables,
            situation=situation,
            typed=typed,
            first_line=min(lines),
            last_line=max(lines),
            stdin=input_text(code, expander, redirects),
            outputs=output_paths(code, expander, redirects),
        )
        if not self._run_builtin(command):
            self._observer.on_command(command)

    def _run_builtin(self, command: ShellCommand) -> bool:
        """Interpret a command that changes the shell itself. Return True if the observer need not see it."""
        name, arguments, situation = command.words[0].text, list(command.words[1:]), command.situation
        texts = [word.text for word in arguments]
        if name in self._functions:
            self._call(name, arguments, situation)
        elif name == "eval" and arguments and texts != [UNKNOWN]:
            evaluated = Code(Word.join(arguments, " "))
            self._run(evaluated, evaluated.root, situation)
        elif name in ("source", ".") and arguments:
            if sourced := self._observer.on_source(command):
                self._run_with_arguments(sourced, sourced.root, arguments[1:] or None, situation)
        elif name in ("exit", "return"):
            self._some_tasks_exited |= name == "exit" and texts in ([], ["0"]) and situation.in_some_tasks
            self._ending = _Ending.EXIT if name == "exit" else _Ending.RETURN
        elif name == "set":
            self._exports_all |= any(re.fullmatch(r"-\w*a\w*|allexport", text) for text in texts)
            if texts[:1] == ["--"]:
                self.variables.values["@"] = arguments[1:]
        elif name == "shift" and not texts and not situation.in_loop and _are_known(self.variables.values.get("@")):
            self.variables.values["@"] = self.variables.values["@"][1:]
        elif name == "read" and command.stdin and texts[-3:-1] == ["-d", ""]:
            self.variables.values[texts[-1]] = [command.stdin]
        elif name in ("read", "mapfile", "readarray", "let", "shift", "getopts") or [name, *texts[:1]] == _PRINTF_TO:
            for changed in ["@"] if name == "shift" else re.findall(r"(?<![-\w])[A-Za-z_]\w*", " ".join(texts)):
                self.variables.values[changed] = [Word.at(UNKNOWN, command.first_line)]
        else:
            if name in ("cd", "pushd", "popd"):
                self._change_folder(name, [text for text in texts if text not in ("-P", "-L", "--")])
            return False
        return True

    def _change_folder(self, name: str, arguments: list[str]) -> None:
        target = arguments[0] if arguments else HOME_FOLDER
        folder = UNKNOWN if name == "popd" or target == "-" else absolute(target, self.variables.folder)
        self.variables.export("PWD", Word.at(folder, 0))

    def _call(self, name: str, arguments: list[Word], situation: Situation) -> None:
        # The function is undefined while it runs, so that a recursive call does not loop forever.
        function = self._functions.pop(name)
        exported = self._observer.exported_functions.pop(name, None)
        self._outer_values.append({})
        self._run_with_arguments(function.code, function.body, arguments, situation)
        for local, outer in self._outer_values.pop().items():
            self._restore(local, outer)
        if exported:
            self._observer.exported_functions[name] = exported
        self._functions[name] = function

    def _run_with_arguments(self, code: Code, node: Node, arguments: list[Word] | None, situation: Situation) -> None:
        """Interpret a function or a sourced file. With None for `arguments`, it sees those of its caller."""
        own = {"BASH_SOURCE": _path_of(code)} | ({} if arguments is None else {"@": arguments})
        outer = {name: self.variables.values.get(name) for name in own}
        self.variables.values |= own
        self._run(code, node, situation)
        for name, value in outer.items():
            self._restore(name, value)
        if self._ending is _Ending.RETURN:
            self._ending = None

    def _restore(self, name: str, value: list[Word] | None) -> None:
        self.variables.values.pop(name, None)
        if value is not None:
            self.variables.values[name] = value


def _submissions_in(code: Code, assignment: Node) -> list[Node]:
    """Return the command of `ID=$(sbatch ...)`. Other substitutions only compute a value, and are not interpreted."""
    value = assignment.child_by_field_name("value")
    parts = [value, *value.named_children] if value else []
    substitutions = (part for part in parts if part.type == "command_substitution")
    return [part.named_children[0] for part in substitutions if re.match(r"(\$\(|`)\s*sbatch\s", code.of(part).text)]


def _path_of(code: Code) -> list[Word]:
    # The unknown second element stands for the callers, which follow in the array BASH_SOURCE.
    return [Word.at(code.path, 0), Word.at(UNKNOWN, 0)]


def _are_known(words: Sequence[Word] | None) -> bool:
    return words is not None and all(word.text != UNKNOWN for word in words)
