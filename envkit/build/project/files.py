"""Finding and reading the files in which a project lists its packages."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from envkit import process
from envkit.build.project.model import Project
from envkit.build.spec import read_pyproject
from envkit.errors import EnvkitError, InputError
from envkit.files import list_folder, read_small, read_text
from envkit.locks import stacks
from envkit.locks.formats.project import NoPackagesError
from envkit.locks.formats.requirements import read_lines
from envkit.locks.lock_file import LockFile
from envkit.locks.model import Choice, Lock, Pin, merge
from envkit.locks.pip_spec import local_path
from envkit.locks.reading import read_lock
from envkit.packages.platforms import Platform
from envkit.wording import first_few

_DECLARATIONS = ("pyproject.toml", "setup.cfg", "Pipfile")
_OTHER_LOCKS = ("uv.lock", "poetry.lock", "pylock.toml", "Pipfile.lock", "pixi.lock", stacks.CONDA_LOCK)
_REQUIREMENTS = re.compile(r"(.*[-_.])?requirements?([-_.].*)?\.txt", re.IGNORECASE)
_ENVIRONMENT = re.compile(r"(environment|conda[-_]env)([-_.].*)?\.ya?ml|(env|conda)\.ya?ml", re.IGNORECASE)
_NOT_FOR_TRAINING = re.compile(r"(?<![a-z])(dev|test|doc|lint|style|build|ci(?![a-z])|optional|original)", re.I)
# What `pip freeze` lists on Ubuntu, Windows or macOS, and what cannot be installed from PyPI on Linux.
_LEFTOVER = re.compile(r"pkg-resources|pywin32|pypiwin32|pywinpty|windows-curses|pyobjc(-.*)?")
_UV_SETTINGS = ("constraint-dependencies", "override-dependencies", "sources", "index")
_GIT_TIMEOUT = 30


def find_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the files to read, the most important first, and those of the same kinds that are left alone."""
    names = [name for name in sorted(list_folder(folder)) if os.path.isfile(folder / name)]
    environments = [folder / name for name in names if _ENVIRONMENT.fullmatch(name)]
    requirements = [folder / name for name in names if _REQUIREMENTS.fullmatch(name) or name == stacks.PIP_SPEC]
    requirements += sorted(folder.glob("requirements/*.txt"))
    declarations = [folder / name for name in _DECLARATIONS if name in names]
    declares = any(_read(path, Choice()).pins for path in declarations)
    chosen = _main_file(
        environments, (stacks.ENVIRONMENT, "environment.yaml"), may_leave=declares or bool(requirements)
    )
    usual = (stacks.PIP_SPEC, stacks.REQUIREMENTS, "base.txt", "main.txt")
    chosen += _main_file(requirements, usual, may_leave=declares or bool(chosen))
    others = [path for path in (*environments, *requirements) if path not in chosen]
    return chosen + declarations, others


def _main_file(candidates: Sequence[Path], usual: Sequence[str], *, may_leave: bool) -> list[Path]:
    if named := [path for name in usual for path in candidates if path.name.lower() == name]:
        return named[:1]
    rest = [path for path in candidates if not _NOT_FOR_TRAINING.search(path.stem)]
    if len(rest) > 1 and not may_leave:
        listed = ", ".join(map(str, rest))
        raise EnvkitError(f"it is not clear which of {listed} to use. Name one or more, as in: envkit init {rest[0]}")
    return rest if len(rest) == 1 else []


def read_project(folder: Path, files: Sequence[Path], choice: Choice) -> Project:
    """Return all that the files ask for."""
    read = {path: _read(path, choice) for path in files}
    for option in choice.given:
        if not any(option in lock.choice_options for lock in read.values()):
            raise EnvkitError(f"--{option} selects a part of a pyproject.toml or setup.cfg, and none was read")
    declared = [pin for path, lock in read.items() if path.name in _DECLARATIONS for pin in lock.pins]
    wishes = merge(list(read.values()))
    leftovers = [pin for pin in wishes.of("pip") if not pin.marker and _LEFTOVER.fullmatch(pin.key.name)]
    pins, notes = [pin for pin in wishes.pins if pin not in leftovers], list(_notes_on(wishes, leftovers, files))
    is_listed = any(_is_folder(pin, folder) for pin in pins)
    if (folder / "setup.py").exists() or _builds_a_package(folder):
        if reader := reader_of_requirements(folder):
            pins = [pin for pin in pins if not _is_folder(pin, folder)]
            notes.append(f"The project itself is not installed, because {reader} reads {stacks.REQUIREMENTS}.")
        elif not is_listed and (declared or not pins):
            # The project's own file stays the one place where its dependencies are written.
            own = Pin(manager="pip", name="", url=folder.absolute().as_uri(), editable=True, extras=choice.extras)
            pins = [*(pin for pin in pins if choice.groups or pin not in declared), own]
            notes.append("The project itself is installed as an editable (-e .).")
        elif not is_listed:
            notes.append("To install the project itself too, run: envkit add -e .")
    version_file = re.match(r"3\.\d+", read_small(folder / ".python-version").strip())
    python = ",".join(filter(None, [wishes.python, version_file and f"=={version_file[0]}.*"]))
    return Project(
        wishes=replace(wishes, pins=tuple(pins), python=python),
        sources=tuple(str(path) for path, lock in read.items() if lock.pins) or (("setup.py",) if pins else ()),
        pip_text=_reusable_text(folder, [path for path in files if read[path].of("pip")], pins),
        declared=tuple(declared),
        preferred=_locked_by_other_tools(folder, files),
        notes=tuple(notes),
    )


def _notes_on(wishes: Lock, leftovers: Sequence[Pin], files: Sequence[Path]) -> Iterator[str]:
    """Yield a sentence for each thing in the files that the spec will not have as it is written."""
    if leftovers:
        yield f"Left out, because they exist only on another system: {first_few([pin.name for pin in leftovers], 6)}."
    for path in (path for path in files if path.suffix == ".txt"):
        yield from (f"{path}: {caveat.message}" for caveat in _as_pip_reads(path).caveats)
    if names := [pin.name for pin in wishes.of("pip") if "|" in pin.spec]:
        yield f"pip cannot write alternatives with ||, so only the last is kept for {first_few(names, 6)}."
    for path in (path for path in files if path.name == "pyproject.toml"):
        if keys := [key for key in _UV_SETTINGS if key in read_pyproject(path).get("tool", {}).get("uv", {})]:
            yield f"warning: not read from [tool.uv]: {', '.join(keys)}. Put what you need in {stacks.PIP_SPEC}."


def including_requirements(folder: Path) -> list[str]:
    """Return the files beside requirements.txt that include it."""
    include = re.compile(r"^\s*(-r|--requirement|-c|--constraint)[ =]*(\./)?requirements\.txt\b", re.MULTILINE)
    return [
        name
        for name in sorted(list_folder(folder))
        if name.endswith(".txt") and include.search(read_small(folder / name))
    ]


def _read(path: Path, choice: Choice) -> Lock:
    if path.suffix == ".in" or _REQUIREMENTS.fullmatch(path.name):
        lock = _as_pip_reads(path)
        # People also save the output of `pip list` or `conda list` under such a name.
        listing = _read_any(path, choice) if len(lock.unreadable_lines) > len(lock.pins) else None
        lock = listing if listing and listing.pins else lock
    else:
        lock = _read_any(path, choice)
    if lock.unreadable_lines:
        raise lock.unreadable_lines[0].as_error()
    return lock


def _as_pip_reads(path: Path) -> Lock:
    text = read_text(path)
    source = LockFile(
        name=str(path), text=text, folder=path.parent, platform=Platform.host(), python="", choice=Choice()
    )
    return read_lines(enumerate(text.split("\n"), 1), source)


def _read_any(path: Path, choice: Choice) -> Lock:
    # Many projects have these files only for the settings of a formatter or a linter.
    if path.name == "setup.cfg" and not re.search(r"^\[options", read_text(path), re.MULTILINE):
        return Lock()
    if path.name == "pyproject.toml" and not read_pyproject(path):
        return Lock()
    try:
        return read_lock(path, choice=choice, is_spec=path.name in _DECLARATIONS)
    except NoPackagesError as error:
        return Lock(python=error.python)


def _is_folder(pin: Pin, folder: Path) -> bool:
    return local_path(pin.url) == Path(os.path.abspath(folder))


def _builds_a_package(folder: Path) -> bool:
    settings = read_pyproject(folder / "pyproject.toml")
    tools = settings.get("tool", {})
    is_only_scripts = (
        tools.get("poetry", {}).get("package-mode") is False or tools.get("uv", {}).get("package") is False
    )
    return "build-system" in settings and not is_only_scripts


def reader_of_requirements(folder: Path) -> str | None:
    """Return the build file that reads requirements.txt. The lock's file of that name would break it."""
    mention = re.compile(r"^[^#\n]*(?<![\w-])(?<!\w/)requirements\.txt", re.MULTILINE)
    names = ("setup.py", "pyproject.toml", "setup.cfg")
    return next((name for name in names if mention.search(read_small(folder / name))), None)


def _reusable_text(folder: Path, files: Sequence[Path], pins: Sequence[Pin]) -> str:
    """Return the text of the only requirements file, if it means the same under the name requirements.in."""
    if not files or files[0].suffix not in (".txt", ".in") or files[0].absolute().parent != folder.absolute():
        return ""
    own = _as_pip_reads(files[0])
    is_included = any(Path(pin.file or "").name == stacks.REQUIREMENTS for pin in own.pins if pin.file != str(files[0]))
    text = read_text(files[0])
    is_plain = not (own.unreadable_lines or own.caveats or is_included or re.search(r"--hash|\S\s+--\w| @ file:", text))
    return text if is_plain and set(own.pins) <= set(pins) else ""


def _locked_by_other_tools(folder: Path, files: Sequence[Path]) -> tuple[Pin, ...]:
    compiled = [stacks.REQUIREMENTS] if folder / stacks.PIP_SPEC in files else []
    pins: list[Pin] = []
    for path in (folder / name for name in (*compiled, *_OTHER_LOCKS) if (folder / name).exists()):
        # These versions are only preferences, so a lock for another platform is no reason to stop.
        with suppress(InputError):
            pins += [pin for pin in read_lock(path).pins if pin.version]
    return tuple(replace(pin, marker="") for pin in pins)


def unread_note(others: Sequence[Path]) -> list[str]:
    names = [str(path) for path in others]
    return [f"Not read: {first_few(names, 6)}. To use such a file, name it after envkit init."] if names else []


def last_changed(folder: Path) -> str:
    """Return the day of the last commit that changed the project's code or its packages, or "" if git does not know."""
    patterns = ["*.py", "*.toml", "*.cfg", "*requirements*", "*environment*"]
    command = ["git", "-c", "log.showSignature=false", "log", "-1", "--format=%cs", "--", *patterns]
    outcome = process.run(command, timeout=_GIT_TIMEOUT, cwd=folder)
    day = re.fullmatch(r"\d{4}-\d\d-\d\d", outcome.output.strip())
    return day[0] if day and outcome.ok else ""
