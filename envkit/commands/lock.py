"""`envkit lock`, `add` and `remove`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envkit.build import lock as locking
from envkit.build import spec_editing
from envkit.build.lock_warnings import lock_warnings
from envkit.build.previous_lock import PreviousLock, ResolverName, Settings, is_day, read_previous_lock
from envkit.build.site_mpi import CONDA_MPIS, MpiSource, with_mpi
from envkit.build.solve.workspace import open_workspace
from envkit.build.spec import PLATFORMS, Spec, read_spec
from envkit.build.staleness import staleness_report
from envkit.commands.console import Console
from envkit.errors import EnvkitError
from envkit.locks import stacks
from envkit.locks.changes import changes
from envkit.locks.conda_spec import dependency_name
from envkit.locks.model import Lock, Pin
from envkit.packages.names import PackageKey
from envkit.packages.platforms import Platform
from envkit.packages.versions import NumericVersion
from envkit.rules import Report
from envkit.rules.selection import words
from envkit.site_file import read_site
from envkit.wording import first_few

NO_DATE = "none"


@dataclass(frozen=True, kw_only=True)
class LockOptions:
    """The options that `lock` and `init` share. None leaves a setting as it was."""

    glibc: str | None = None
    resolver: ResolverName | None = None
    exclude_newer: str | None = None
    platforms: Sequence[str] = ()

    def applied_to(self, settings: Settings) -> Settings:
        glibc, day = self.glibc, self.exclude_newer
        if glibc and (len(NumericVersion.parse(glibc)) != 2 or not glibc.replace(".", "").isdigit()):
            raise EnvkitError(f"--glibc takes a version such as 2.17, not '{glibc}'")
        if day is not None and day.lower() != NO_DATE and not is_day(day):
            raise EnvkitError(f"--exclude-newer takes a date such as 2024-06-30, or '{NO_DATE}', not '{day}'")
        return Settings(
            glibc=glibc or settings.glibc,
            resolver=self.resolver or settings.resolver,
            exclude_newer=settings.exclude_newer if day is None else day if is_day(day) else "",
        )

    def named_platforms(self) -> list[Platform]:
        for name in words(self.platforms):
            if name not in PLATFORMS:
                raise EnvkitError(f"there is no platform '{name}'. Choose from {', '.join(PLATFORMS)}")
        return [Platform.parse(name) for name in dict.fromkeys(words(self.platforms))]


def lock(
    console: Console,
    location: Path,
    options: LockOptions,
    *,
    output: Path | None = None,
    start_from: str | None = None,
    upgrade: Sequence[str] = (),
    check: bool = False,
    mpi: MpiSource | None = None,
) -> Report | None:
    """Solve a spec and write its lock. With `check`, write nothing and return a report on whether the lock is stale."""
    asks_for_a_change = upgrade or mpi or options != LockOptions()
    if check and (start_from or asks_for_a_change):
        raise EnvkitError(
            "--check changes nothing, so it does not go with --from, --upgrade or any option of the solve"
        )
    # A mistyped option must be refused before --from copies anything.
    options.applied_to(Settings())
    options.named_platforms()
    if start_from:
        locking.start_from(start_from, location, output or location)
        if not mpi and read_site().mpi.modules:
            console.say("To use this machine's own MPI in place of conda's, run: envkit lock --mpi site")
        if not asks_for_a_change:
            console.say(f"Started from {start_from}. To add a package: envkit add NAME")
            return None
    spec = read_spec(location)
    if check:
        return staleness_report(spec, output or spec.folder)
    names = [name for value in upgrade for name in value.split(",")]
    solved = _lock(console, output or spec.folder, lambda _: with_mpi(spec, mpi) if mpi else spec, options, names)
    if mpi == "site" and (users := _users_of_conda_mpi(next(iter(solved.locks.values())))):
        console.say(f"warning: the lock still has an MPI from conda, because of {', '.join(users)}.")
    return None


def add(console: Console, folder: Path, packages: Sequence[str], *, editables: Sequence[str], conda: bool) -> None:
    """Add packages to the spec, and lock it. If that fails, no file is changed."""
    if not packages and not editables:
        raise EnvkitError("name a package to add, as in: envkit add peft")
    if conda and editables:
        raise EnvkitError("--editable is for a Python project, and does not go with --conda")
    requests = [spec_editing.parse_request(text, "conda" if conda else "pip") for text in packages]
    requests += [spec_editing.parse_request(text, "pip", editable=True) for text in editables]
    original = read_spec(folder)

    def edit(locked: Sequence[Pin]) -> Spec:
        spec = original
        for text in packages if conda else ():
            spec = spec_editing.with_conda_package(spec, text)
        for pin in () if conda else requests:
            spec = spec_editing.with_pip_package(spec, pin, locked)
        return spec

    _lock(console, original.folder, edit, LockOptions())


def remove(console: Console, folder: Path, packages: Sequence[str], *, conda: bool) -> None:
    """Remove packages from the spec, and lock it. If that fails, no file is changed."""
    original = read_spec(folder)

    def edit(locked: Sequence[Pin]) -> Spec:
        spec = original
        for text in dict.fromkeys(packages):
            spec = spec_editing.without_package(spec, text, locked, only_conda=conda)
        return spec

    solved = _lock(console, original.folder, edit, LockOptions())
    for pin in next(iter(solved.locks.values())).pins:
        if any(pin.key == PackageKey.of(pin.manager, text) for text in packages):
            needing = [name for name in pin.via if name != "envkit"] or ["pip"]
            console.say(f"{pin.name} stays in the lock, because of {first_few(needing)}.")


def _lock(
    console: Console,
    output: Path,
    edit: Callable[[Sequence[Pin]], Spec],
    options: LockOptions,
    upgrade: Sequence[str] = (),
) -> locking.Solved:
    """Solve the spec that `edit` returns, given the previous pins. Then write both, and say what changed."""
    locking.refuse_replacing(output)
    with open_workspace(console.progress) as workspace:
        previous = read_previous_lock(output)
        spec = edit([pin for one in previous.locks.values() for pin in one.pins])
        solved = locking.solve_spec(
            spec,
            previous,
            workspace,
            settings=options.applied_to(previous.settings),
            platforms=locking.platforms_to_lock(spec, previous, options.named_platforms()),
            upgrade=upgrade,
        )
    solved.write(output, previous)
    say_result(console, solved, previous, output)
    return solved


def say_result(console: Console, solved: locking.Solved, previous: PreviousLock, output: Path) -> None:
    for sentence in dict.fromkeys(lock_warnings(solved.locks)):
        console.say(f"warning: {sentence}")
    # A project's own folder is recognised by the file that names it.
    file = str(output / stacks.REQUIREMENTS)
    locks = {
        where: replace(one, pins=tuple(replace(pin, file=file) for pin in one.pins))
        for where, one in solved.locks.items()
    }
    for change in changes(previous.locks, locks) if previous.locks else ():
        console.say(str(change))
    day = f", as of {solved.settings.exclude_newer}," if solved.settings.exclude_newer else ""
    for platform, one in solved.locks.items():
        where = "" if list(solved.locks) == [Platform.host()] else f" for {platform}"
        counts = f"{len(one.of('conda'))} conda and {len(one.of('pip'))} PyPI packages"
        console.say(f"Locked {counts}{where}{day} in {output.absolute()}.")


def _users_of_conda_mpi(locked: Lock) -> list[str]:
    pins = (pin for pin in locked.of("conda") if pin.name not in CONDA_MPIS)
    return [pin.name for pin in pins if set(CONDA_MPIS).intersection(map(dependency_name, pin.depends or ()))]
