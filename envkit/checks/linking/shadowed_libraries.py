"""Libraries that load in place of the environment's own copies."""

import os
import re
import shlex
from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.checks.linking.library_names import CUDA_LIBRARY, DRIVER_LIBRARY, MPI_PART, stem
from envkit.checks.loader_variables import override_for
from envkit.checks.topics import named, symbol_versions_of
from envkit.environment.elf import all_needed_by
from envkit.environment.linking import Linking
from envkit.environment.loader import preloads
from envkit.environment.site_setup import uses_site_mpi
from envkit.rules import Clues, Family, Finding, Fix, Rank, Rule
from envkit.rules.shared import MIXED_MPI
from envkit.wording import first_few

CUDA_LIBRARY_SHADOWED = Rule(
    id="cuda-library-shadowed",
    family=Family.LINKING,
    rank=Rank.LOADED_LIBRARIES,
    meaning="Another NCCL, cuDNN, nvJitLink or other CUDA library loads in place of torch's own.",
    harm="torch fails with an undefined symbol, or runs on a library that it was not tested with.",
    remedy="Remove the library's folder from `LD_LIBRARY_PATH`. Usually `module unload cuda` does that.",
)
LIBRARY_SHADOWED = Rule(
    id="library-shadowed",
    family=Family.LINKING,
    rank=Rank.LOADED_LIBRARIES,
    meaning="A library from outside the environment loads in place of the environment's own.",
    harm="The job runs code that is not in the lock.",
    remedy="Remove the library from `LD_LIBRARY_PATH` or `LD_PRELOAD`.",
)
PRELOAD_BROKEN = Rule(
    id="preload-broken",
    family=Family.LINKING,
    severity="warning",
    meaning="`LD_PRELOAD` names a file that cannot be loaded.",
    harm="Every process prints an error, and runs without that library.",
    remedy="Remove the file from `LD_PRELOAD`.",
)

# When one folder shadows several libraries, the finding takes the first of these rules that applies.
_MOST_SPECIFIC_FIRST = (CUDA_LIBRARY_SHADOWED, MIXED_MPI, LIBRARY_SHADOWED)
# Folders whose libraries are meant for linking at build time. A running job does not normally load them.
_LINK_TIME_FOLDER = re.compile(r"/(stubs|sysroot|compat)/|/lib/gcc/|-conda-linux-gnu/")


@static_rule(order=10)
def check_shadowed_libraries(context: Context) -> Iterator[Finding]:
    if not (linking := context.facts.linking):
        return
    by_folder: dict[str, dict[str, str]] = {}
    for loaded, own in _shadowed_libraries(linking, context):
        by_folder.setdefault(os.path.dirname(loaded), {})[loaded] = own
    for own_copies in by_folder.values():
        yield _finding_for_folder(own_copies, linking, context)


def _shadowed_libraries(linking: Linking, context: Context) -> Iterator[tuple[str, str]]:
    """Yield the path of each library that loads in place of the environment's copy, and the path of that copy."""
    own_by_name = {os.path.basename(path): path for path in linking.owners if not _LINK_TIME_FOLDER.search(path)}
    own_by_stem = {stem(name): path for name, path in own_by_name.items()}
    loaded = {pair for trace in linking.traces for pair in trace.loaded.items()} | set(linking.opened_later.items())
    of_site_mpi = _libraries_of_site_mpi(linking, context)
    for name, path in sorted(loaded):
        if path in linking.owners or DRIVER_LIBRARY.match(name) or os.path.realpath(path) in linking.owners:
            continue
        if name.startswith("libfabric.so") and context.facts.fabric and context.facts.fabric.needs_plugin:
            continue  # Only the site's libfabric can drive this network, so it is meant to win.
        override = override_for(path, context.facts.variables)
        own = own_by_name.get(name)
        if not own and override and override.variable == "LD_PRELOAD":
            # A library in LD_PRELOAD overrides the environment's copy even if their versions differ, as in libfoo.so.1
            # and libfoo.so.2. So compare the names without the version.
            own = own_by_stem.get(stem(name))
        if not own or os.path.realpath(own) == os.path.realpath(path):
            continue
        # An outside library that the loader finds by its default search is usually harmless: one wheel may use the
        # system's libgomp while another ships its own. So report it only if it is part of MPI, or is a CUDA library
        # that loads together with torch. Other packages reuse torch's CUDA libraries, or open their own by path.
        is_cuda_for_torch = CUDA_LIBRARY.match(name) and linking.job.loaded.get(name) == path
        if path in of_site_mpi and not (is_cuda_for_torch or MPI_PART.match(name)):
            continue
        if override or context.facts.inventory.own_prefix_with(path) or is_cuda_for_torch or MPI_PART.match(name):
            yield path, own


def _libraries_of_site_mpi(linking: Linking, context: Context) -> set[str]:
    """Return what the machine's own MPI loads for itself, if the environment is meant to use that MPI."""
    if not linking.mpi or not linking.mpi_library or not uses_site_mpi(context.facts.target):
        return set()
    return {linking.mpi.loaded.get(name, "") for name in all_needed_by(linking.mpi, linking.mpi_library)}


def _rule_for(path: str) -> Rule:
    name = os.path.basename(path)
    if CUDA_LIBRARY.match(name):
        return CUDA_LIBRARY_SHADOWED
    return MIXED_MPI if MPI_PART.match(name) else LIBRARY_SHADOWED


def _finding_for_folder(own_copies: dict[str, str], linking: Linking, context: Context) -> Finding:
    """`own_copies` maps each library that loads from the folder to the environment's copy of it."""
    paths = sorted(own_copies, key=lambda path: _MOST_SPECIFIC_FIRST.index(_rule_for(path)))
    names = [os.path.basename(path) for path in paths]
    first, own = paths[0], own_copies[paths[0]]
    strays: tuple[str, ...] = ()
    if override := override_for(first, context.facts.variables):
        reason, fix = f"{override.variable} puts it first.", override.fix
    elif context.facts.inventory.own_prefix_with(first):
        reason, fix, strays = "No package owns it.", context.fixes.delete(*paths), tuple(paths)
    else:
        reason = "The dynamic loader's default search finds it first."
        folder = shlex.quote(os.path.dirname(own))
        fix = Fix.say(f'export LD_LIBRARY_PATH={folder}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"')
    message = f"{first} loads in place of {own}, from {linking.owners[own].label}. {reason}"
    if len(names) > 1:
        message += f" The same happens with {first_few(names[1:], 5)}."
    return _rule_for(first).finding(
        subject=names[0],
        message=message,
        fix=fix,
        file=first,
        clues=Clues(
            explains=named(*paths, *names),
            follows=named(own, os.path.realpath(own)) | symbol_versions_of(*paths),
            strays=strays,
        ),
    )


@static_rule(order=30)
def check_preloads(context: Context) -> Iterator[Finding]:
    if not (linking := context.facts.linking):
        return
    for entry in preloads(context.facts.variables):
        if cause := linking.job.not_preloaded.get(entry):
            override = override_for(entry, context.facts.variables)
            yield PRELOAD_BROKEN.finding(
                subject=entry,
                message=f"LD_PRELOAD names {entry}, which the dynamic loader ignores: {cause}.",
                fix=override.fix if override else None,
            )
