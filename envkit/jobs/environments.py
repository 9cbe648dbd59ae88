"""Which environment a launch runs in."""

import os
import re
from pathlib import Path

from envkit.errors import EnvkitError
from envkit.jobs.installed import Installed, read_installed
from envkit.jobs.launchers.programs import RUNNERS
from envkit.jobs.launchers.script import Command, Launch, Script


class Environments:
    """Finds the environments that scripts activate, and reads each once."""

    def __init__(self, default: Installed) -> None:
        # The environment that the user named, or else the active one.
        self.default = default
        self._read: dict[tuple[Path | None, str | None], Installed] = {}

    def of(self, script: Script, launch: Launch) -> Installed:
        """Return the launch's environment. It is empty if the launch runs in one that lint cannot see."""
        if self.default.is_chosen:
            return self.default
        if launch.place.may_see_other_files or set(launch.place.through) & RUNNERS:
            return Installed()
        if "/" in launch.command.name and not launch.command.name.endswith(".py"):
            return self._at(script, launch.command, os.path.dirname(os.path.dirname(launch.command.name)))
        for command in reversed(script.commands[: script.commands.index(launch.command)]):
            words = [os.path.basename(command.name), *command.texts]
            script_path = words[1] if words[0] in ("source", ".") and words[1:] else ""
            if (found := re.fullmatch(r"(.*)/bin/activate(\.sh)?", script_path)) and not words[2:]:
                return self._at(script, command, found[1])
            if words[1:2] == ["activate"] or script_path.endswith("/activate"):
                named = words[-1] if words[2:] else "base"
                return self._at(script, command, named) if "/" in named else self._load(None, named)
        changes_path = any(name == "PATH" for name, _ in script.assignments)
        return Installed() if script.has_unknown_setup or changes_path else self.default

    def _at(self, script: Script, command: Command, prefix: str) -> Installed:
        found = script.project.find(prefix, command.variables.folder)
        return self._load(found.path, None) if found and found.is_exact else Installed()

    def _load(self, prefix: Path | None, name: str | None) -> Installed:
        if (prefix, name) not in self._read:
            try:
                self._read[prefix, name] = read_installed(prefix, name)
            except EnvkitError:
                self._read[prefix, name] = Installed()
        return self._read[prefix, name]


def may_add_modules(script: Script, launch: Launch) -> bool:
    """Tell whether the job may import more than its environment has now."""
    python_path = launch.variables.get("PYTHONPATH")
    installs = any({"install", "sync", "develop"} & set(command.texts[:4]) for command in script.commands)
    return installs or script.has_unknown_setup or bool(python_path) or "PYTHONPATH" in os.environ
