"""Imports modules one after another, and records how each import ends.

The argument is a folder. Its file `request` holds one instruction on each line. This script appends one Python literal
for each event to its file `events`, which envkit/smoke/modules/attempts.py reads.

Only modules that Python loads at start-up are used here. Any other could be the one that is damaged or shadowed.
"""

from __future__ import annotations

import faulthandler
import os
import sys
import time

import import_errors
import import_guards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import TracebackType
    from typing import Any

_PATH_FINDER: Any = sys.modules["_frozen_importlib_external"].PathFinder
_LONGEST_NAME = 300
_FILES_REPORTED = 100


class Refused(ImportError):
    """This module is not run: it has already crashed or hung, or it is one of the user's scripts."""


class EmptyNamespace(ImportError):
    """The import raised nothing, but it gave an empty namespace package in place of the installed package."""


class Watchdog:
    """Ends the process, with a dump of its stack, when no new module has been reached for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience, self._armed_at = patience, -1.0
        # A package may replace or close standard error.
        self._output = os.dup(2)
        faulthandler.enable(self._output, all_threads=False)

    def note_progress(self) -> None:
        # Arming starts a thread, so it is done at most once a second.
        if time.monotonic() - self._armed_at > 1:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(self._patience + 1, file=self._output, exit=True)


class Gate:
    """A finder that sees each import before Python searches sys.path, and the loader for those that it stops.

    A module that has failed raises the same exception again. Python would run it a second time, on top of the half that
    is already loaded, and it could then fail in another way or seem to work.
    """

    def __init__(self, watchdog: Watchdog, folder: str, fatal: list[str], scripts: list[str]) -> None:
        self._watchdog, self._scripts = watchdog, set(scripts)
        self._script_names = {os.path.basename(path)[: -len(".py")] for path in scripts}
        self._newest = os.open(f"{folder}/newest", os.O_WRONLY | os.O_CREAT)
        self.failed: dict[str, tuple[BaseException, TracebackType | None]] = {
            name: (Refused(f"{name} crashed or hung when it was imported", name=name), None) for name in fatal
        }
        # The failed modules that the current import has asked for.
        self.requested: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        self._watchdog.note_progress()
        os.pwrite(self._newest, name.encode(errors="replace").ljust(_LONGEST_NAME), 0)
        if name not in self.failed and name not in self._script_names:
            return None
        spec: ModuleSpec | None = _PATH_FINDER.find_spec(name, path, target)
        if spec is None or not (name in self.failed or os.path.abspath(spec.origin or "") in self._scripts):
            return None
        # The error is raised by the loader, because packages call find_spec only to ask what is installed.
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        if spec.name not in self.failed:
            raise Refused(f"{spec.origin} is a script, so envkit did not run it", name=spec.name, path=spec.origin)
        self.requested.append(spec.name)
        error, traceback = self.failed[spec.name]
        raise error.with_traceback(traceback)

    def exec_module(self, module: Any) -> None:
        """Python requires this method of a loader. It is never reached."""

    def failed_dependency(self, error: BaseException) -> str:
        """Return the name of the already failed module that caused this error, or an empty string."""
        chain = import_errors.chain_of(error)
        for name in self.requested:
            # Some packages, such as pandas, copy the message of the error and drop the error itself.
            earlier = self.failed[name][0]
            if any(link is earlier for link in chain) or f"{name}:" in import_errors.message_of(error):
                return name
        return ""


def refuse_empty_namespace(name: str, own_folders: list[str]) -> None:
    """Raise an error if a plain folder of this name, such as a clone of the project, has taken the package's place."""
    spec = import_errors.attributes_of(sys.modules.get(name)).get("__spec__")
    folders = list(getattr(spec, "submodule_search_locations", None) or ())
    if not folders or getattr(spec, "origin", None) is not None:
        return
    # A folder that an uninstall left behind holds only hidden files, such as those of NFS, and bytecode.
    is_leftover = os.path.isdir(folders[0]) and all(
        entry.startswith((".", "__pycache__")) for entry in os.listdir(folders[0])
    )
    if (is_leftover and len(folders) == 1) or not folders[0].startswith(tuple(own_folders)):
        del sys.modules[name]
        raise EmptyNamespace(f"{name} is empty", name=name, path=os.path.abspath(folders[0]))


def worth_reporting(paths: list[str]) -> list[str]:
    """Return the last files that were read, and the earlier ones that may be settings. They keep their order."""
    earlier = [path for path in paths[:-_FILES_REPORTED] if not path.endswith(".py")]
    return earlier[-_FILES_REPORTED:] + paths[-_FILES_REPORTED:]


def modules_from_outside(own_folders: list[str]) -> dict[str, str]:
    """Return the file of each loaded top-level module that lies outside the environment."""
    folders = (*own_folders, import_errors.OWN_FOLDER)
    files = {name: import_errors.file_of(name) for name in list(sys.modules) if "." not in name}
    return {name: os.path.abspath(file) for name, file in files.items() if file and not file.startswith(folders)}


def read_request(folder: str) -> dict[str, list[str]]:
    keys = ("import", "main", "regular", "fatal", "script", "protect", "patience", "hook")
    request: dict[str, list[str]] = {key: [] for key in keys}
    with open(f"{folder}/request", "rb") as stream:
        for line in stream.read().split(b"\n"):
            key, _, value = os.fsdecode(line).partition(" ")
            request[key].append(value)
    return request


def start_without(hook: str) -> None:
    """Do the start-up work that -S has left out, except for one .pth, sitecustomize or usercustomize file."""
    site: Any = __import__("site")
    add_path_file = site.addpackage
    site.addpackage = lambda folder, name, known: (
        known if os.path.join(folder, name) == hook else add_path_file(folder, name, known)
    )
    if hook.endswith("customize.py"):
        setattr(site, f"exec{os.path.basename(hook)[: -len('.py')]}", lambda: None)
    site.main()


def behave_like_python_c() -> None:
    """Search for modules in the working folder first, unless the user has turned that off, and run no script."""
    if os.environ.pop("ENVKIT_SAFE_PATH", "") and sys.version_info >= (3, 11):
        del sys.path[0]
    else:
        sys.path[0] = ""
    # Some packages look for their settings beside the main script, and otherwise in the working folder.
    del sys.modules["__main__"].__file__


def main(folder: str) -> None:
    request = read_request(folder)
    if request["hook"][0]:
        start_without(request["hook"][0])
    behave_like_python_c()
    events = os.open(f"{folder}/events", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    watchdog = Watchdog(float(request["patience"][0]))
    gate = Gate(watchdog, folder, request["fatal"], request["script"])
    sys.meta_path.insert(sys.meta_path.index(_PATH_FINDER), gate)
    guard = import_guards.Guard(request["protect"])
    main_modules, regular_packages = set(request["main"]), set(request["regular"])
    own_process, working_folder = os.getpid(), os.getcwd()

    for name in request["import"]:
        os.write(events, b"%a\n" % {"event": "started", "module": name})
        watchdog.note_progress()
        gate.requested.clear()
        guard.files_read.clear()
        ending: dict[str, object] = {"event": "ended", "module": name}
        try:
            __import__(name)
            if name in regular_packages:
                refuse_empty_namespace(name, request["protect"])
        except BaseException as error:
            ending["files_read"] = worth_reporting(guard.files_read)
            ending["outside_modules"] = modules_from_outside(request["protect"])
            ending["errors"] = import_errors.describe(error)
            ending["through"] = gate.failed_dependency(error)
            if name in main_modules:
                gate.failed.setdefault(name, (error, error.__traceback__))
        if os.getpid() != own_process:
            break  # The module forked, and this is the child.
        os.write(events, b"%a\n" % ending)
        if os.getcwd() != working_folder:
            os.chdir(working_folder)
    # The exit handlers and threads of hundreds of packages could crash or hang, and no job loads them all.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv.pop())
