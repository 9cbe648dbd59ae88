"""Two MPIs, or two CUDA runtimes, in one job."""

import os
import re
from collections.abc import Iterator, Sequence

from envkit.checks.discovery import Context, static_rule
from envkit.checks.fixes import first_on_path
from envkit.checks.linking.library_names import MPI_PART
from envkit.checks.loader_variables import first_override
from envkit.checks.site_modules import load_site_mpi
from envkit.checks.topics import MPIRUN, named
from envkit.environment.elf import all_needed_by
from envkit.environment.linking import MPI_LIBRARY, Linking, mpi_family
from envkit.files import is_inside
from envkit.rules import Clues, Family, Finding, Fix, Rank, Rule
from envkit.rules.shared import MIXED_MPI
from envkit.wording import first_few

MIXED_CUDA_RUNTIMES = Rule(
    id="mixed-cuda-runtimes",
    family=Family.LINKING,
    rank=Rank.LOADED_LIBRARIES,
    meaning="Two major versions of the CUDA runtime load into one process.",
    harm="An extension was built for a different CUDA from torch's, and the two cannot share streams and handles.",
    remedy="Install a build of the extension for torch's CUDA version.",
)
MPIRUN_MISMATCH = Rule(
    id="mpirun-mismatch",
    family=Family.LINKING,
    rank=Rank.LOADED_LIBRARIES,
    meaning="The first `mpirun` on `PATH` does not belong to the MPI that mpi4py loads.",
    harm="Each rank sees a world size of 1, trains alone, and exits with status 0.",
    remedy="Put the `bin` folder of mpi4py's MPI first on `PATH`.",
)

_PART_OF_MPI = re.compile(rf"{MPI_PART.pattern}|lib(fabric|uc[pst]|ucc)\.so")
_CUDA_RUNTIME = re.compile(r"libcudart\b.*\.so\.(?P<major>\d+)")


@static_rule(order=20)
def check_one_runtime_per_process(context: Context) -> Iterator[Finding]:
    if not (linking := context.facts.linking):
        return
    loaded = linking.job.loaded
    mpis = {os.path.realpath(path): path for name, path in loaded.items() if MPI_LIBRARY.match(name)}
    if len(mpis) > 1:
        yield _mixed(MIXED_MPI, "MPI libraries", list(mpis.values()), linking, context)
    runtimes = {match["major"]: path for name, path in loaded.items() if (match := _CUDA_RUNTIME.match(name))}
    if len(runtimes) > 1:
        yield _mixed(MIXED_CUDA_RUNTIMES, "CUDA runtimes", list(runtimes.values()), linking, context)


def _mixed(rule: Rule, what: str, paths: Sequence[str], linking: Linking, context: Context) -> Finding:
    names = {os.path.basename(path) for path in paths}
    reasons = []
    for package, modules in linking.extensions.items():
        if modules[0] in linking.job.roots:
            needed = names.intersection(name for module in modules for name in all_needed_by(linking.job, module))
            if needed:
                reasons.append(f"{package.name} needs {', '.join(sorted(needed))}")
    fix = Fix.say("rebuild or reinstall one of these packages, so that all of them use the same library")
    if override := first_override(paths, context.facts.variables):
        reasons.append(f"{override.variable} makes one of these libraries load")
        fix = override.fix
    message = f"{len(paths)} {what} load into one process: {' and '.join(paths)}."
    if reasons:
        message += f" {'; '.join(reasons)}."
    return rule.finding(
        subject=os.path.basename(paths[0]),
        message=message,
        fix=fix,
        clues=Clues(explains=named(*paths), follows=named(*paths)),
    )


@static_rule(order=30)
def check_site_mpi(context: Context) -> Iterator[Finding]:
    """conda's Python has a run path that makes the site's MPI load any parts that the environment has."""
    linking, inventory = context.facts.linking, context.facts.inventory
    if not linking or not linking.mpi or not (library := linking.mpi_library) or inventory.own_prefix_with(library):
        return
    parts = {name: linking.mpi.loaded.get(name, "") for name in all_needed_by(linking.mpi, library)}
    own = [path for name, path in parts.items() if _PART_OF_MPI.match(name) and inventory.own_prefix_with(path)]
    if not own:
        return
    owners = list(dict.fromkeys(linking.owners[path].name for path in own if path in linking.owners))
    yield MIXED_MPI.finding(
        # Another build of a network library may work. Another build of PMIx or of MPI's own parts does not.
        severity="error" if any(MPI_PART.match(os.path.basename(path)) for path in own) else "warning",
        subject=os.path.basename(own[0]),
        message=f"The machine's MPI, {library}, loads {first_few(own)} from the environment, in place of its own.",
        fix=Fix.say(f"remove {', '.join(owners) or 'those files'} from the environment and its lock"),
        file=own[0],
        clues=Clues(explains=named(library, *own), follows=named(*own)),
    )


@static_rule(order=40)
def check_mpirun(context: Context) -> Iterator[Finding]:
    linking, inventory = context.facts.linking, context.facts.inventory
    if not linking or not (library := linking.mpi_library) or not (mpirun := linking.mpirun):
        return
    if linking.mpi and any(map(MPI_LIBRARY.match, linking.mpi.absent)):
        return  # mpi4py does not load at all, and that has a finding of its own.
    prefix = inventory.own_prefix_with(library) or inventory.prefix
    library_family, mpirun_family = mpi_family(library), mpi_family(mpirun)
    families_differ = library_family and mpirun_family and library_family != mpirun_family
    has_own_mpirun = is_inside(library, prefix) and os.path.exists(prefix / "bin/mpirun")
    mpirun_is_outside = not is_inside(os.path.realpath(mpirun), os.path.realpath(prefix))
    # The MPIs of the MPICH family can start each other's programs. Open MPI needs the mpirun of its own installation.
    other_installation = has_own_mpirun and mpirun_is_outside and "MPICH" not in (library_family, mpirun_family)
    if not families_differ and not other_installation:
        return
    folder = os.path.dirname(os.path.dirname(library)) + "/bin"
    if not is_inside(library, prefix) and not os.path.exists(f"{folder}/mpirun"):
        fix = load_site_mpi(context.facts)
    elif mpirun_is_outside:
        fix = first_on_path(folder)
    else:
        fix = context.fixes.sync() or Fix.say("keep only one MPI in the environment")
    yield MPIRUN_MISMATCH.finding(
        subject="mpirun",
        message=f"{mpirun} ({mpirun_family or 'another MPI'}) is first on PATH, but mpi4py loads {library} "
        f"({library_family or 'unknown'}). Each rank would see a world size of 1, run alone, and exit with status 0.",
        fix=fix,
        file=mpirun,
        clues=Clues(explains=MPIRUN, follows=named(library, mpirun, "mpich", "openmpi")),
    )
