"""Runs `probes/import_modules.py`, and reads how each import ended. A crash or a hang does not stop the rest."""

import ast
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import msgspec

from envkit import process
from envkit.files import read_small
from envkit.smoke.launch import PROBE_FOLDER
from envkit.smoke.modules.planning import Module

# The watchdog inside the probe finds a hang. This limit is only for a probe whose watchdog a package has turned off.
_SECONDS_FOR_EACH_MODULE = 2
_START_SECONDS = 300
# faulthandler's dump of the stacks, which lists the deepest frame first.
_DUMP = re.compile(r"^(?:Fatal Python error: .*|(Timeout) \([\d:.]+\)!)$", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Frame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str
    module: str = ""
    source: str = ""

    @property
    def is_import_system(self) -> bool:
        return self.file.startswith("<frozen importlib") or self.file.endswith("/importlib/__init__.py")


class Raised(msgspec.Struct, frozen=True):
    """One exception."""

    # The name of its class, followed by those of the base classes.
    classes: tuple[str, ...]
    message: str
    # The module that could not be imported, or that lacks an attribute.
    module: str
    # The file from which that module was loaded, or else its nearest parent.
    module_file: str
    # The file that the exception names.
    path: str
    # The deepest frame is last.
    frames: tuple[Frame, ...]
    has_explicit_cause: bool
    # The modules that define the names on the line that failed.
    modules_used: tuple[str, ...]

    def is_a(self, *classes: str) -> bool:
        return any(name in self.classes for name in classes)

    @property
    def text(self) -> str:
        return f"{self.classes[0]}: {self.message.strip()}".removesuffix(": ")

    @property
    def is_deliberate(self) -> bool:
        """Whether a `raise` statement raised it."""
        return bool(self.frames) and self.frames[-1].source.startswith("raise ")


class _Started(msgspec.Struct, tag_field="event", tag="started"):
    module: str


class _Ended(msgspec.Struct, tag_field="event", tag="ended"):
    module: str
    errors: tuple[Raised, ...] = ()
    through: str = ""
    files_read: tuple[str, ...] = ()
    outside_modules: dict[str, str] = {}


@dataclass(frozen=True, kw_only=True)
class Death:
    """An import that ended the whole process, or that hung."""

    # Words that complete "Python ...".
    ending: str
    hung: bool
    # The exit status, which is negative for a signal.
    status: int
    # The deepest frame is last.
    frames: tuple[Frame, ...]
    # The module that Python had most recently begun to load.
    newest_module: str


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """How the import of one module ended."""

    module: Module
    # The exception that ended the import, followed by the earlier ones of its chain.
    errors: tuple[Raised, ...] = ()
    death: Death | None = None
    # The module, already known to fail, through which this one failed.
    through: str = ""
    files_read: tuple[str, ...] = ()
    # The file of each top-level module that had been loaded from outside the environment.
    outside_modules: Mapping[str, str] = field(default_factory=dict)
    # What the process printed. This is kept only if the import had the process to itself.
    output: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.errors or self.death)

    @property
    def root(self) -> Raised | None:
        """The exception that tells what went wrong. Packages often catch it, and raise one with their own advice."""
        for error, earlier in pairwise(self.errors):
            # A failed lookup is only how the code found out that something is absent. Its own error says what.
            if not (error.has_explicit_cause or error.is_deliberate) or earlier.is_a("LookupError", "StopIteration"):
                return error
        return self.errors[-1] if self.errors else None

    @property
    def frames(self) -> list[Frame]:
        """The frames that lead to the failure, without those of the import system. The deepest is last."""
        if self.death:
            frames = list(self.death.frames)
        else:
            depth = self.errors.index(self.root) if self.root else 0
            frames = [frame for error in self.errors[: depth + 1] for frame in error.frames]
        return [frame for frame in frames if not frame.is_import_system]

    @property
    def signature(self) -> tuple[object, ...]:
        """A value that is equal for two imports that fail in the same way."""
        place = [(frame.file, frame.line) for frame in self.frames[-1:]]
        if self.death:
            return (self.death.hung, self.death.status, *place)
        if not self.root:
            return ()
        # A missing module or name is one fault, wherever it is used. Addresses differ from one process to the next.
        text = re.sub(r"0x[0-9a-f]+", "", self.root.text)
        return (text,) if self.root.module else (text, *place)

    @property
    def text(self) -> str:
        """All that the failure says: the output, and the chain of exceptions with the earliest first."""
        return "\n".join([self.output, *(error.text for error in reversed(self.errors))])


class PythonDidNotStart(Exception):
    def __init__(self, outcome: process.Outcome) -> None:
        super().__init__(outcome.ending)
        self.outcome = outcome


@dataclass(frozen=True, kw_only=True)
class Importer:
    """The Python, variables and working folder in which modules are imported."""

    python: Path
    variables: Mapping[str, str]
    working_folder: str
    # An import has hung when it reaches no new module for this many seconds.
    patience: float
    # The folders that imported code may not change.
    protected: tuple[str, ...] = ()
    # The user's scripts in the working folder. They are never run, even where Python would import one.
    scripts: tuple[str, ...] = ()
    # A .pth, sitecustomize or usercustomize file that Python is not to run as it starts.
    hook_left_out: str = ""

    def import_all(self, modules: Sequence[Module]) -> list[Attempt]:
        """Import the modules in one process. After a crash or a hang, a new process goes on with the rest."""
        attempts: list[Attempt] = []
        fatal: dict[str, str] = {}
        while len(attempts) < len(modules):
            new, _ = self._run(modules[len(attempts) :], list(fatal))
            attempts += (replace(attempt, through=fatal.get(attempt.through, attempt.through)) for attempt in new)
            if death := new[-1].death:
                # Without this, each of the fifty packages that import the same module would crash or hang in turn.
                name = new[-1].module.name
                fatal |= dict.fromkeys([name, *_module_that_was_running(death)], name)
        return attempts

    def import_alone(self, module: Module) -> Attempt:
        attempts, output = self._run([module], [])
        return replace(attempts[0], output=output)

    def _run(self, modules: Sequence[Module], fatal: Sequence[str]) -> tuple[list[Attempt], str]:
        """Return the attempts that one process made, of which there is at least one, and the process's output."""
        request = {
            "patience": [str(self.patience)],
            "protect": self.protected,
            "script": self.scripts,
            "hook": [self.hook_left_out],
            "fatal": fatal,
            "import": [module.name for module in modules],
            "main": [module.name for module in modules if module.is_main],
            "regular": [module.name for module in modules if module.has_code],
        }
        lines = (f"{key} {value}" for key, values in request.items() for value in values if "\n" not in value)
        # The probe imports its sibling files, so Python must put its folder on sys.path. The probe then removes it.
        safe_path = {"PYTHONSAFEPATH": "", "ENVKIT_SAFE_PATH": self.variables.get("PYTHONSAFEPATH", "")}
        with tempfile.TemporaryDirectory(prefix="envkit-", ignore_cleanup_errors=True) as folder:
            Path(folder, "request").write_bytes(os.fsencode("\n".join(lines)))
            Path(folder, "events").touch()
            outcome = process.run(
                [self.python, "-BuS" if self.hook_left_out else "-Bu", PROBE_FOLDER / "import_modules.py", folder],
                timeout=_START_SECONDS + self.patience + _SECONDS_FOR_EACH_MODULE * len(modules),
                env={**self.variables, **safe_path},
                cwd=self.working_folder,
                may_daemonize=True,
            )
            # The last piece is empty, or is half of a line that a crash cut off.
            written = Path(folder, "events").read_text().split("\n")[:-1]
            newest_module = read_small(f"{folder}/newest").strip()
        events = [msgspec.convert(ast.literal_eval(line), _Started | _Ended) for line in written]
        if not events:
            raise PythonDidNotStart(outcome)
        endings = (event for event in events if isinstance(event, _Ended))
        attempts = [
            Attempt(
                module=module,
                errors=ending.errors,
                through=ending.through,
                files_read=ending.files_read,
                outside_modules=ending.outside_modules,
            )
            for module, ending in zip(modules, endings, strict=False)
        ]
        if isinstance(events[-1], _Started):
            attempts.append(Attempt(module=modules[len(attempts)], death=self._death(outcome, newest_module)))
        return attempts, _DUMP.split(outcome.output)[0]

    def _death(self, outcome: process.Outcome, newest_module: str) -> Death:
        dump = next(_DUMP.finditer(outcome.output), None)
        hung = outcome.timed_out or bool(dump and dump[1])
        # After a hang, every thread is listed. The one that imports is the one that runs the probe.
        stacks = outcome.output[dump.end() :].split("\n\n") if dump else []
        stack = next((stack for stack in stacks if "import_modules.py" in stack), "\n".join(stacks))
        frames = [Frame(file, int(line), function) for file, line, function in reversed(_DUMPED_FRAME.findall(stack))]
        return Death(
            ending=f"hung, and was stopped after {self.patience:.0f} s with no progress" if hung else outcome.ending,
            hung=hung,
            status=outcome.status,
            frames=tuple(frame for frame in frames if not frame.file.startswith(f"{PROBE_FOLDER}/")),
            newest_module=newest_module,
        )


def _module_that_was_running(death: Death) -> list[str]:
    """Return the module whose own code crashed or hung, if that is known."""
    if death.frames and death.frames[-1].is_import_system:
        return [death.newest_module]  # Python was loading a compiled module, which has no frames of its own.
    files = [frame.file for frame in death.frames if frame.function == "<module>" and "-packages/" in frame.file]
    paths = (file.rpartition("-packages/")[2].removesuffix(".py").removesuffix("/__init__") for file in files[-1:])
    return [path.replace("/", ".") for path in paths]
