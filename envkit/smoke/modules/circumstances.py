"""Finds the variable, folder or start-up hook that makes an import fail, by importing without it."""

import os
import re
import resource
import tempfile
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envkit.files import is_inside
from envkit.rules import Fix
from envkit.smoke.modules.attempts import Attempt, Importer, PythonDidNotStart
from envkit.smoke.modules.planning import Module

# This stands for the working folder among the names of variables. No variable's name can hold an equals sign.
_WORKING_FOLDER = "=working folder"
# The first attempt has brought the files into the page cache, so a hang is recognised sooner in the trials.
_PATIENCE = 8
_MOST_HOOKS = 6
_MOST_CULPRITS = 4
_NO_MEMORY = re.compile(
    r"MemoryError|failed to map segment|[Cc]annot allocate memory(?! in static)|bad_alloc|alloc\w* .*fail"
)
_NO_THREAD = re.compile(r"start new thread|pthread_create|Resource temporarily unavailable")
_LIMITS = (
    (resource.RLIMIT_AS, "-v", re.compile(f"{_NO_MEMORY.pattern}|{_NO_THREAD.pattern}")),
    (resource.RLIMIT_DATA, "-d", _NO_MEMORY),
    (resource.RLIMIT_NPROC, "-u", _NO_THREAD),
    (resource.RLIMIT_NOFILE, "-n", re.compile("Too many open files")),
)


@dataclass(frozen=True, kw_only=True)
class Circumstance:
    """Something outside the environment, without which the import works."""

    names: tuple[str, ...]
    explanation: str
    fix: Fix

    @property
    def is_variable(self) -> bool:
        return self.names[0] != "HOME" and self.names[0].isidentifier()


class Trials:
    """Imports modules with parts of the user's shell left out. `own_variables` are envkit's, which always stay."""

    def __init__(self, importer: Importer, own_variables: Collection[str], hooks: Sequence[str]) -> None:
        self._hooks = hooks[:_MOST_HOOKS]
        self._importer = replace(importer, patience=min(importer.patience, _PATIENCE))
        self._suspects = [*sorted(set(importer.variables) - set(own_variables)), _WORKING_FOLDER]
        self._found: list[Circumstance] = []

    def culprit(self, failure: Attempt, *, may_search: bool) -> Circumstance | None:
        """Return what makes the import fail, or None if no variable, folder, limit or start-up hook does.

        Without `may_search`, only the culprits of earlier failures are tried.
        """
        if limit := _limit_that_was_reached(failure):
            return limit
        for earlier in self._found:
            if self._works_without(failure, earlier.names):
                return earlier
        if not may_search:
            return None
        if found := self._part_of_shell(failure) or self._startup_hook(failure):
            self._found.append(found)
        return found

    def _startup_hook(self, failure: Attempt) -> Circumstance | None:
        hook = next((hook for hook in self._hooks if self._works_without(failure, [hook])), None)
        if not hook:
            return None
        explanation = f"The import works if Python does not run {hook} as it starts."
        return Circumstance(names=(hook,), explanation=explanation, fix=Fix.say(f"correct {hook}, or move it away"))

    def _part_of_shell(self, failure: Attempt) -> Circumstance | None:
        if self._fails_alike_without(failure, self._suspects):
            return None
        # Bisect for the suspect that brings the failure back, and then show that the import works without that one.
        low, high = 0, len(self._suspects)
        while high - low > 1:
            middle = (low + high) // 2
            if self._fails_alike_without(failure, self._suspects[middle:]):
                high = middle
            else:
                low = middle
        name = self._suspects[low]
        if self._works_without(failure, [name]):
            return self._describe(name, failure)
        parts = [self._describe(name, failure) for name in self._fewest_to_leave_out(failure)]
        return _together(parts) if parts else None

    def _fewest_to_leave_out(self, failure: Attempt) -> list[str]:
        """Return the suspects that must all go for the import to work. There are none if no few of them are enough."""
        needed: list[str] = []
        rest = self._suspects
        if not self._works_without(failure, rest):
            return []
        while rest and len(needed) < _MOST_CULPRITS:
            # The shortest run of suspects that cures the import ends with one that is needed.
            last = bisect_left(
                range(len(rest) - 1), True, key=lambda end: self._works_without(failure, [*needed, *rest[: end + 1]])
            )
            needed, rest = [rest[last], *needed], rest[:last]
            if self._works_without(failure, needed):
                return needed
        return []

    def suspect_settings(self, failure: Attempt) -> str | None:
        """Return a file in the home or working folder that the failure may come from, if the import read one.

        That is a file that it read last of all, or one without which it fails in another way.
        """
        folders = {"HOME": self._importer.variables.get("HOME", "/"), _WORKING_FOLDER: self._importer.working_folder}
        for name, folder in folders.items():
            files = _settings_files(failure.files_read, self._importer, folder) if folder != "/" else []
            if files and _settings_files(failure.files_read[-1:], self._importer, folder):
                return files[-1]
            if files and not self._fails_alike_without(failure, [name]):
                return files[-1]
        return None

    def working_in_bare_shell(self, modules: Sequence[Module]) -> list[Module]:
        """Return those of the modules that import with none of the user's variables and folders."""
        return [attempt.module for attempt in self._import_all_without(modules, self._suspects) if not attempt.failed]

    def _works_without(self, failure: Attempt, names: Sequence[str]) -> bool:
        attempt = self._import_without(failure, names)
        return attempt is not None and not attempt.failed

    def _fails_alike_without(self, failure: Attempt, names: Sequence[str]) -> bool:
        attempt = self._import_without(failure, names)
        return attempt is not None and attempt.signature == failure.signature

    def _import_without(self, failure: Attempt, names: Sequence[str]) -> Attempt | None:
        return next(iter(self._import_all_without([failure.module], names)), None)

    def _import_all_without(self, modules: Sequence[Module], names: Sequence[str]) -> list[Attempt]:
        """Return the attempts. There are none if Python itself needs one of the variables."""
        importer = replace(self._importer, hook_left_out=next((name for name in names if name in self._hooks), ""))
        with tempfile.TemporaryDirectory(prefix="envkit-", ignore_cleanup_errors=True) as empty:
            # With these two unset, programs would fall back on the user's real home and on the system's commands alone.
            neutral = {"HOME": empty, "PATH": f"{importer.python.parent}:{os.defpath}"}
            variables = {name: value for name, value in importer.variables.items() if name not in names}
            folder = empty if _WORKING_FOLDER in names else importer.working_folder
            variables |= {name: value for name, value in neutral.items() if name in names}
            try:
                return replace(importer, variables=variables, working_folder=folder).import_all(modules)
            except PythonDidNotStart:
                return []

    def _describe(self, name: str, failure: Attempt) -> Circumstance:
        importer = self._importer
        if name == "PATH":
            explanation = "The import works with only the environment's and the system's folders on PATH."
            fix = Fix.say(f"see that PATH has {os.defpath}, and no other copy of the program that the error is about")
            return Circumstance(names=(name,), explanation=explanation, fix=fix)
        if name not in ("HOME", _WORKING_FOLDER):
            explanation = f"The import works without the variable {name}."
            fix = Fix.unset(name).otherwise(Fix.say("correct its value"))
            return Circumstance(names=(name,), explanation=explanation, fix=fix)
        folder, kind = (importer.variables[name], "home") if name == "HOME" else (importer.working_folder, "working")
        explanation = f"The import works with an empty {kind} folder in place of {folder}."
        if link := _dangling_link(failure):
            explanation += f" {link} is a link to {os.readlink(link)}, which does not exist."
            return Circumstance(names=(name,), explanation=explanation, fix=Fix.say(f"restore or remove {link}"))
        inside = _settings_files(failure.files_read, importer, folder)
        if not inside:
            fix = Fix.say(f"look in {folder} for the file that the error is about, and check that you can write there")
            return Circumstance(names=(name,), explanation=explanation, fix=fix)
        explanation += f" The last file that it read there is {inside[-1]}."
        return Circumstance(names=(name,), explanation=explanation, fix=Fix.say(f"correct or move {inside[-1]}"))


def _together(parts: Sequence[Circumstance]) -> Circumstance:
    """Return one circumstance for several, each of which is enough to make the import fail."""
    if len(parts) == 1:
        return parts[0]
    names = tuple(name for part in parts for name in part.names)
    words = {_WORKING_FOLDER: "the working folder", "HOME": "the home folder"}
    listed = " and ".join(words.get(name, f"the variable {name}") for name in names)
    fix = sum(
        (Fix.unset(*part.names) if part.is_variable and part.names != ("PATH",) else part.fix for part in parts), Fix()
    )
    return Circumstance(names=names, explanation=f"The import works only without all of these: {listed}.", fix=fix)


def _dangling_link(failure: Attempt) -> Path | None:
    """Return the broken link on the way to a file that the errors name."""
    paths = [Path(error.path) for error in failure.errors if error.path]
    places = (place for path in paths for place in (path, *path.parents))
    return next((place for place in places if os.path.islink(place) and not os.path.exists(place)), None)


def _settings_files(files_read: Sequence[str], importer: Importer, folder: str) -> list[str]:
    """Return those of the files that are in the folder, and that are neither code nor a part of the environment."""
    paths = (os.path.join(importer.working_folder, path) for path in files_read if not path.endswith(".py"))
    of_user = (path for path in paths if not any(is_inside(path, own) for own in importer.protected))
    return [path for path in of_user if is_inside(path, folder) and os.path.isfile(path)]


def _limit_that_was_reached(failure: Attempt) -> Circumstance | None:
    """Return the shell's limit that the error points to. It cannot be tried without, as it is often a hard limit."""
    for limit, option, signs in _LIMITS:
        value = resource.getrlimit(limit)[0]
        if value != resource.RLIM_INFINITY and signs.search(failure.text):
            shown = value // 1024 if option in ("-v", "-d") else value
            explanation = f"This shell has the limit ulimit {option} {shown}, which is the likely cause."
            fix = Fix.say(f"raise ulimit {option}, or run on a compute node")
            return Circumstance(names=(f"ulimit {option}",), explanation=explanation, fix=fix)
    return None
