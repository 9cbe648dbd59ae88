"""Checking that the user's program compiles, and that the job's environment has what it imports."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from envkit.environment.import_path import ModuleFinder
from envkit.jobs.installed import Installed
from envkit.jobs.launchers.script import Launch
from envkit.jobs.programs.modules import Import, Module, imports_of, source_in
from envkit.jobs.programs.reading import Program
from envkit.jobs.project import FileIndex, as_shown
from envkit.jobs.sources import LintedFile
from envkit.packages.well_known import WELL_KNOWN_MODULES
from envkit.rules import Finding, Fix, Severity
from envkit.rules.shared import MODULE_NOT_FOUND, PROGRAM_SYNTAX

# Syntax that a Python newer than envkit's own may accept, and that of Python 2.
_OF_ANOTHER_PYTHON = re.compile(
    r"""\b[rR]?[fFtT][rR]?["']|^\s*(type|lazy) \w|\b(def|class) \w+\[|\bexcept ?\*|\bexcept [\w.]+, |\[\*"""
    r"|^\s*(print|exec) [^(=]|\braise \w+, |\b0\d+\b|\dL\b|<>|`"
)
# These exist without a file of their name.
_ADDED_AT_START = {"__main__", "distutils", "pkg_resources", *sys.builtin_module_names}


def check_compiles(program: Program, installed: Installed, severity: Severity) -> Iterator[Finding]:
    """Check the program, and each of the project's modules that it certainly imports."""
    imported = (other for module, one in program.certain_imports() for other in program.own.imported(one, module))
    for module in dict.fromkeys([program.module, *imported]):
        if error := module.error or _error_in_older_python(module, installed):
            is_same_python = installed.python and installed.python[0] == 3 and installed.python <= sys.version_info[:2]
            is_doubtful = "f-string" in error.msg or _OF_ANOTHER_PYTHON.search(error.text or "")
            if is_doubtful and not is_same_python:
                continue
            python = f"Python {'.'.join(map(str, installed.python))}" if installed.python else "Python"
            message = f"{python} cannot compile this file: {error.msg}."
            fix = Fix.say("correct this line")
            yield _source(module).finding(PROGRAM_SYNTAX, error.lineno or 1, module.path.name, message, fix, severity)


def _error_in_older_python(module: Module, installed: Installed) -> SyntaxError | None:
    if module.tree.body and (3, 7) <= installed.python < sys.version_info[:2]:
        try:
            ast.parse(module.source, feature_version=(3, installed.python[1]))
        except SyntaxError as error:
            return error
    return None


def check_imports(program: Program, installed: Installed, index: FileIndex, severity: Severity) -> Iterator[Finding]:
    """Report each module that the program certainly imports, and that is neither installed nor on its path."""
    finder = ModuleFinder(".".join(map(str, installed.python)))
    user_site = Path.home() / f".local/lib/python{'.'.join(map(str, installed.python))}/site-packages"
    entries = [str(folder) for folder in (*program.import_path, *installed.folders, user_site)]
    seen = {*_ADDED_AT_START, *installed.hooked_modules, *sys.stdlib_module_names}
    for module, one in program.certain_imports():
        name = one.module.partition(".")[0]
        if one.level or name in seen:
            continue
        seen.add(name)
        if finder.find([name], entries) or any(os.path.isdir(f"{entry}/{name}") for entry in entries):
            continue
        in_project = [*index.ending_with([name]), *index.ending_with([f"{name}.py"])]
        if in_project and program.changes_import_path:
            continue
        message = f"The program imports {name}, which is not installed in {installed.prefix}."
        if in_project:
            fix = Fix.export("PYTHONPATH", str(in_project[0].parent), intro="install the project, or in the job script")
        else:
            fix = Fix.say(f"install the package that provides {name}, or activate the environment that has it")
        is_doubtful = program.changes_import_path
        yield _source(module).finding(
            MODULE_NOT_FOUND, one.line, name, message, fix, "warning" if is_doubtful else severity
        )


def check_own_imports(
    program: Program, launch: Launch, index: FileIndex, severity: Severity, *, may_set_path: bool
) -> Iterator[Finding]:
    """Report a program that cannot import its own project, because it is started by its path and not with -m."""
    module = program.module
    if launch.runs_module or program.changes_import_path or "__package__" in module.text:
        return
    is_installable = any(index.ending_with([name]) for name in ("setup.py", "pyproject.toml", "setup.cfg"))
    for one in (one for node in module.tree.body for one in imports_of(node)):
        name = one.module.partition(".")[0]
        on_path = any(source_in(folder, name) or os.path.isdir(folder / name) for folder in program.import_path)
        if one.level:
            message = "A relative import fails in a program that is started by its path."
        elif not on_path and not is_installable and not may_set_path and _is_at_top(one, module, index.root):
            message = f"Python puts the program's own folder on its path, and not the project's, so it finds no {name}."
            severity = "warning"
        else:
            continue
        dotted = ".".join(as_shown(module.path).with_suffix("").parts)
        yield _source(module).finding(
            MODULE_NOT_FOUND, one.line, name or ".", message, Fix.say(f"start it with -m {dotted}"), severity
        )
        return


def _is_at_top(one: Import, importer: Module, root: Path) -> bool:
    """Tell whether an import means a package in the project's top folder, and not an installed one of that name."""
    package, dot, _ = one.module.partition(".")
    is_there = source_in(root, one.module if dot else f"{package}.{one.attribute}") if dot or one.attribute else None
    return importer.path.is_relative_to(root / package) or bool(is_there and package not in WELL_KNOWN_MODULES)


def _source(module: Module) -> LintedFile:
    return LintedFile(path=module.path, name=str(as_shown(module.path)), text=module.text)
