"""Finding the program of a launch, and reading it together with the project's modules that it imports."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from envkit.jobs.installed import Installed
from envkit.jobs.launchers.script import Launch
from envkit.jobs.programs.argparse_source import read_signature
from envkit.jobs.programs.modules import Import, Module, Sources, dotted_name, imports_of
from envkit.jobs.programs.parameters import Signature, Unreadable
from envkit.jobs.programs.reach import Reached, reachable_code
from envkit.jobs.project import Found, Project


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    module: Module
    # The project's modules, and the same together with the environment's.
    own: Sources
    with_installed: Sources
    # The folders of the project that are certainly on the import path.
    import_path: tuple[Path, ...]
    _matches: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def code(self) -> list[Reached]:
        return reachable_code(self.module, self.own)

    @cached_property
    def text(self) -> str:
        """The source of the program and of the project's modules that it reaches."""
        return "".join(module.text for module in dict.fromkeys([self.module, *(place.module for place in self.code)]))

    @cached_property
    def signature(self) -> Signature | Unreadable:
        """The program's command line, or why that is not certain."""
        try:
            return read_signature(self.code, self.own, self.with_installed)
        except Unreadable as reason:
            return reason

    @cached_property
    def required_variables(self) -> list[str]:
        """The NAME of each `os.environ["NAME"]` that is read whenever the program runs."""
        keys = (
            node.slice.value
            for _, node, is_conditional, _ in self.code
            if isinstance(node, ast.Subscript) and dotted_name(node.value) == "os.environ"
            if isinstance(node.ctx, ast.Load) and isinstance(node.slice, ast.Constant) and not is_conditional
        )
        return [key for key in keys if isinstance(key, str) and re.fullmatch(r"\w+", key)]

    def certain_imports(self) -> Iterator[tuple[Module, Import]]:
        """Yield the imports that run whenever the program starts: those at a top level, outside any `if` or `try`."""
        waiting = [self.module]
        for module in waiting:
            for one in (one for node in module.tree.body for one in imports_of(node)):
                yield module, one
                waiting += [other for other in self.own.imported(one, module) if other not in waiting]

    def findall(self, pattern: str) -> list[str]:
        """Return the matches of a pattern in `text`. Each pattern is searched once, for all launches."""
        if pattern not in self._matches:
            self._matches[pattern] = re.findall(pattern, self.text)
        return self._matches[pattern]

    @property
    def changes_import_path(self) -> bool:
        return bool(self.findall(r"sys\.path\b|addsitedir|rootutils|sys\.modules\["))


def find_program(project: Project, launch: Launch) -> Found | None:
    """Return the script of a launch, or the source of its module."""
    if not (target := launch.target):
        return None
    if not launch.runs_module:
        return project.find_file(target.text, launch.variables.folder)
    stem = target.text.replace(".", "/")
    found = [project.find_file(f"{stem}{end}", launch.variables.folder) for end in ("/__main__.py", ".py")]
    # A file deep in the project that only shares its name with an installed module is not the one that runs.
    return next((one for one in found if one and (one.is_exact or "." in target.text)), None)


class ProgramReader:
    """Reads each program once, however many launches start it."""

    def __init__(self) -> None:
        self._parsed: dict[Path, Module] = {}
        self._programs: dict[tuple[object, ...], Program] = {}

    def read(self, project: Project, launch: Launch, path: Path, installed: Installed) -> Program:
        target = launch.target.text if launch.target else ""
        depth = target.count(".") + (path.name == "__main__.py") if launch.runs_module else 0
        extra = launch.variables.get("PYTHONPATH")
        entries = [project.find(entry, launch.variables.folder) for entry in (extra.text.split(":") if extra else [])]
        import_path = (path.parents[min(depth, len(path.parents) - 1)], *(found.path for found in entries if found))
        key = (path, import_path, installed.folders)
        if key not in self._programs:
            # The project may be installed too, so that its packages can be imported from anywhere.
            root = project.index.root
            above = [folder for folder in path.parents if folder.is_relative_to(root)]
            folders = list(filter(os.path.isdir, dict.fromkeys([*import_path, *above, root / "src"])))
            own = Sources(folders, self._parsed)
            self._programs[key] = Program(
                module=own.at(path),
                own=own,
                with_installed=Sources([*folders, *installed.folders], self._parsed),
                import_path=import_path,
            )
        return self._programs[key]
