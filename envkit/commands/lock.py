"""`envkit lock`."""

from collections.abc import Sequence
from pathlib import Path

from envkit.build import lock as locking
from envkit.build.site_mpi import MpiSource, choose_mpi
from envkit.build.spec import read_spec, staleness_report
from envkit.commands.console import Console
from envkit.errors import EnvkitError
from envkit.files import write_atomically
from envkit.locks.conda_spec import dependency_name
from envkit.locks.model import Lock
from envkit.packages.versions import NumericVersion
from envkit.rules import Report
from envkit.site_file import read_site


def lock(
    console: Console,
    spec: Path,
    *,
    output: Path | None = None,
    start_from: str | None = None,
    upgrade: Sequence[str] = (),
    check: bool = False,
    glibc: str | None = None,
    mpi: MpiSource | None = None,
) -> Report | None:
    """Solve a spec and write its lock. With `check`, write nothing and return a report on whether the lock is stale."""
    if check and (start_from or upgrade or glibc or mpi):
        raise EnvkitError("--check changes nothing, so it does not go with --from, --upgrade, --glibc or --mpi")
    if glibc and (len(NumericVersion.parse(glibc)) != 2 or not glibc.replace(".", "").isdigit()):
        raise EnvkitError(f"--glibc takes a version such as 2.17, not '{glibc}'")
    if start_from:
        locking.start_from(start_from, spec, output or spec)
        if not mpi and read_site().mpi.modules:
            console.say("To use this machine's own MPI in place of conda's, run: envkit lock --mpi site")
        if not (upgrade or glibc or mpi):
            console.say(
                f"Started from {start_from}. Add to environment.in.yml or requirements.in, then run envkit lock."
            )
            return None
    wishes = read_spec(spec)
    output = output or wishes.folder
    if check:
        return staleness_report(wishes, output)
    names = [name for value in upgrade for name in value.split(",")]
    earlier_texts = choose_mpi(spec, mpi) if mpi else {}
    try:
        wishes = read_spec(spec) if earlier_texts else wishes
        before, after = locking.make_lock(wishes, output, upgrade=names, glibc=glibc, progress=console.progress)
    except BaseException:
        for path, text in earlier_texts.items():
            write_atomically(path, text)
        raise
    if mpi == "site" and (users := _users_of_conda_mpi(after)):
        console.say(f"warning: the lock still has an MPI from conda, because of {', '.join(users)}.")
    for line in locking.changes(before, after) if before.pins else ():
        console.say(line)
    console.say(
        f"Locked {len(after.of('conda'))} conda and {len(after.of('pip'))} PyPI packages in {output.absolute()}."
    )
    return None


def _users_of_conda_mpi(locked: Lock) -> list[str]:
    libraries = {"openmpi", "mpich", "mvapich", "impi_rt"}
    pins = (pin for pin in locked.of("conda") if pin.name not in libraries)
    return [pin.name for pin in pins if libraries.intersection(map(dependency_name, pin.depends or ()))]
