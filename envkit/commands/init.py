"""`envkit init`."""

import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from envkit.build.fetch.channels import ChannelError
from envkit.build.lock import Solved, solve_spec, uninterrupted, write_together
from envkit.build.previous_lock import PreviousLock, Settings, read_previous_lock
from envkit.build.project import adapting, files
from envkit.build.project.from_environment import read_environment
from envkit.build.project.hardware import Hardware
from envkit.build.project.model import Project
from envkit.build.project.planning import Plan, Planner
from envkit.build.solve.conda import CondaConflictError
from envkit.build.solve.pypi import OverwriteError, PipConflictError, UnreachableError
from envkit.build.solve.workspace import open_workspace
from envkit.build.spec import read_spec
from envkit.commands.console import Console
from envkit.commands.lock import LockOptions, say_result
from envkit.environment.target import find_target
from envkit.errors import EnvkitError, InputError
from envkit.locks import stacks
from envkit.locks.model import Choice
from envkit.packages.platforms import Platform
from envkit.site_file import read_site

_log = logging.getLogger(__name__)
# A project whose code has not changed for this long is locked as of its last change.
_DORMANT = timedelta(days=365)


def init(
    console: Console,
    given: Sequence[Path],
    options: LockOptions,
    *,
    choice: Choice,
    prefix: Path | None = None,
    stack: str | None = None,
    gpu: str | None = None,
    python: str | None = None,
) -> None:
    """Write a spec and a lock in the current folder. If the project cannot be solved, no file is changed."""
    folder = Path()
    if os.path.lexists(folder / stacks.CONDA_SPEC):
        cause = (
            "already exists. To change the packages, run envkit add or envkit remove, or edit it and run envkit lock"
        )
        raise InputError(folder / stacks.CONDA_SPEC, cause)
    if prefix and (given or choice.given):
        raise EnvkitError(
            "--prefix takes the packages from an environment, so it goes with no file, --group or --extra"
        )
    if python and not re.fullmatch(r"3\.\d+", python):
        raise EnvkitError(f"--python takes a version such as 3.10, not '{python}'")
    stack = stack and stacks.spec_folder(stack).name
    settings, platforms = options.applied_to(Settings()), options.named_platforms() or [Platform.host()]
    readings = [read_environment(find_target(prefix))] if prefix else _readings(folder, given, choice)
    readings = [_with_python(adapting.without_absent_indexes(project), python) for project in readings]
    hardware = Hardware.of(gpu)
    with open_workspace(console.progress) as workspace:
        planner = Planner(
            folder=folder,
            project=readings[0],
            stack=stack,
            hardware=hardware,
            settings=settings,
            platforms=platforms,
            workspace=workspace,
        )
        if readings[0].wishes.pins or readings[0].wishes.python or prefix or settings.exclude_newer:
            may_date = options.exclude_newer is None and not (prefix or stack)
            plan = _first_that_solves(planner, readings, _dormant_since(folder) if may_date else "")
        else:
            plan = _whole_stack(planner)
    renamed = _write(plan.solved, folder)
    for line in (*plan.notes, *(f"Your {old} is now {new}." for old, new in renamed.items())):
        console.say(line)
    if reader := _stale_reader(folder, renamed):
        console.say(reader)
    if (kept := renamed.get(folder / stacks.REQUIREMENTS)) and (names := files.including_requirements(folder)):
        console.say(
            f"warning: {stacks.REQUIREMENTS} is now the lock. In {', '.join(names)}, include {kept} in its place."
        )
    if read_site().mpi.modules:
        console.say("To use this machine's own MPI in place of conda's, run: envkit lock --mpi site")
    say_result(console, plan.solved, PreviousLock(), folder)
    console.say("To install them: envkit sync --prefix ./env")


def _readings(folder: Path, given: Sequence[Path], choice: Choice) -> list[Project]:
    """Return the project as all its files describe it. Then, in case those contradict each other, as the first does."""
    chosen, others = (list(given), []) if given else files.find_files(folder)
    whole = files.read_project(folder, chosen, choice)
    included = {Path(pin.file or "") for pin in (*whole.wishes.pins, *whole.preferred)}
    whole = replace(whole, notes=(*whole.notes, *files.unread_note([path for path in others if path not in included])))
    if given or choice.given or len(whole.sources) < 2:
        return [whole]
    first = files.read_project(folder, [Path(whole.sources[0])], choice)
    note = f"Not used, because they cannot be solved together with it: {', '.join(whole.sources[1:])}."
    return [whole, replace(first, notes=(note, *first.notes))]


def _with_python(project: Project, python: str | None) -> Project:
    if not python:
        return project
    project = project.with_pins([pin for pin in project.wishes.pins if pin.key != ("conda", "python")])
    return replace(project, wishes=replace(project.wishes, python=f"=={python}.*"))


def _dormant_since(folder: Path) -> str:
    day = files.last_changed(folder)
    return day if day and date.today() - date.fromisoformat(day) > _DORMANT else ""


def _first_that_solves(planner: Planner, readings: Sequence[Project], dormant_since: str) -> Plan:
    """Return the first plan that can be solved. The later ones depart further from what the project wrote."""
    if not readings[0].wishes.pins:
        planner = replace(planner, stack=planner.stack or planner.hardware.stack(planner.platforms[0])[0])
    failures: dict[tuple[int, str], EnvkitError] = {}
    for (index, project), day in itertools.product(enumerate(readings), dict.fromkeys([dormant_since, ""])):
        attempt = replace(planner, project=project)
        notes = [f"Read {', '.join(project.sources)}."] if project.sources else []
        if day:
            attempt = replace(attempt, settings=replace(planner.settings, exclude_newer=day))
            notes.append(
                f"Packages are those of {day}, when the project's code was last changed. "
                "For today's: envkit lock --upgrade --exclude-newer none"
            )
        try:
            plan = _as_written_or_adapted(attempt)
            return Plan(plan.solved, [*notes, *plan.notes])
        except UnreachableError as error:
            if not (others := [other for one in readings if (other := adapting.without_torchs_index(one))]):
                raise EnvkitError(f"{error}\nNo file was changed.") from None
            return _first_that_solves(planner, others, dormant_since)
        except EnvkitError as error:
            _log.info("%s cannot be solved as of %s: %s", ", ".join(project.sources), day or "today", error)
            failures[index, day] = error
    # The first reading without a date is the project as its owner knows it.
    raise EnvkitError(f"{failures[0, '']}\nNo file was changed.")


def _as_written_or_adapted(planner: Planner) -> Plan:
    project = planner.project
    if not project.wishes.of("conda"):
        return planner.plan()
    notes: tuple[str, ...] = ()
    if not project.conda_torch or adapting.names_its_torch_build(project):
        try:
            return planner.plan()
        except ChannelError:
            channels = ", ".join(project.wishes.channels)
            notes = (f"Only conda-forge is used, because one of the channels {channels} cannot be read.",)
        except (CondaConflictError, PipConflictError, OverwriteError) as error:
            if isinstance(error, PipConflictError) and not error.involved:
                raise
            _log.info("the project's conda packages cannot be solved as written: %s", error)
            notes = ("Only conda-forge is used, because the project's conda packages cannot be solved as written.",)
    project = replace(project, notes=(*project.notes, *notes))
    return replace(planner, project=adapting.on_conda_forge(project, planner.conda_solver())).plan()


def _whole_stack(planner: Planner) -> Plan:
    stack, reason = (planner.stack, "as asked for") if planner.stack else planner.hardware.stack(planner.platforms[0])
    spec = replace(read_spec(stacks.spec_folder(stack)), conda_file=planner.folder / stacks.CONDA_SPEC)
    previous = read_previous_lock(stacks.lock_folder(stack))
    solved = solve_spec(spec, previous, planner.workspace, settings=planner.settings, platforms=planner.platforms)
    return Plan(solved, ["This folder lists no packages.", f"The {stack} stack, {reason}.", *planner.project.notes])


def _write(solved: Solved, folder: Path) -> dict[Path, Path]:
    """Write the spec and the lock. Return the new name of each file that was in their way."""
    spec = solved.spec
    texts = solved.texts(folder) | {spec.conda_file: spec.conda_text, spec.pip_file: spec.pip_text}
    # A requirements-source.txt that is not this lock's would be read as a part of it.
    in_the_way = [
        path for path in dict.fromkeys([*texts, folder / stacks.SOURCE_REQUIREMENTS]) if os.path.lexists(path)
    ]
    renamed: dict[Path, Path] = {}
    with uninterrupted():
        try:
            for path in in_the_way:
                renamed[path] = path.rename(next(name for name in _other_names(path) if not os.path.lexists(name)))
            write_together(texts)
        except BaseException:
            for path, kept in renamed.items():
                kept.replace(path)
            raise
    return renamed


def _other_names(path: Path) -> Iterator[Path]:
    for number in itertools.count(1):
        yield path.with_name(f"{path.stem}.original{number if number > 1 else ''}{path.suffix}")


def _stale_reader(folder: Path, renamed: dict[Path, Path]) -> str | None:
    kept = renamed.get(folder / stacks.REQUIREMENTS)
    reader = files.reader_of_requirements(folder)
    if not kept or not reader:
        return None
    return (
        f"warning: {reader} reads {stacks.REQUIREMENTS}, which is now the lock. Make it read {kept}. "
        "Then, to install the project itself: envkit add -e ."
    )
