"""Gives a block a more exact cause, where its frames or the rest of the log show one that no single line can."""

import itertools
import re

from envkit.logs.model import Block, Frame, Log, Naming
from envkit.logs.signatures import APPLICATION, Tier, table
from envkit.logs.tracebacks import package_of
from envkit.rules.shared import (
    EXTENSION_TORCH_MISMATCH,
    MPI_INIT_FAILED,
    NUMPY2_INCOMPATIBLE,
    PYDANTIC_MISMATCH,
    SYMBOL_UNDEFINED,
)

_IMPORT_TROUBLE = re.compile(r"Import|AttributeError|undefined symbol|Version|size changed|unexpected keyword")
_NO_PMI_SERVER = re.compile(r"PMII_singinit|OPAL ERROR")
_USER_SITE = re.compile(r"/\.local/lib/python[\d.]+/site-packages/")
_OTHER_SITE = re.compile(r"(?<!/\.local)/lib(?:64)?/python[\d.]+/(?:site|dist)-packages/")
# Rules for faults that can come from importing a package from ~/.local in place of the environment's copy.
_POSSIBLY_FROM_USER_SITE = (SYMBOL_UNDEFINED, EXTENSION_TORCH_MISMATCH, NUMPY2_INCOMPATIBLE, PYDANTIC_MISMATCH)


def refine(block: Block, log: Log) -> None:
    if name := _better_cause(block, log):
        block.naming = Naming(table().causes[name], block.naming.line)


def _better_cause(block: Block, log: Log) -> str | None:
    text = block.naming.line.text
    if block.cause.name == "no-gpu-visible" and "container" in log.facts:
        return "container-no-gpu"
    if block.cause.raises(MPI_INIT_FAILED) and "slurm-step" in log.facts and _NO_PMI_SERVER.search(text):
        return "mpi-slurm-pmi"
    if "C10d store has failed" in text and not any(frame.function == "_call_store" for frame in block.frames):
        return None if log.has_progress else "master-unreachable"
    if not block.chain:
        return None
    if _IMPORT_TROUBLE.search(text) and (
        block.tier is Tier.APPLICATION or any(map(block.cause.raises, _POSSIBLY_FROM_USER_SITE))
    ):
        paths = "\n".join([*(frame.path for frame in block.frames), text])
        if _USER_SITE.search(paths) and _OTHER_SITE.search(paths):
            return "user-site-leak"
    if block.cause is APPLICATION and any(_is_imported(*pair) for pair in itertools.pairwise(block.frames)):
        return "import-failed"
    return None


def _is_imported(caller: Frame, frame: Frame) -> bool:
    """Tell whether a frame is the top level of an installed module, and not one that `python -m` runs as a program."""
    is_program = "runpy" in caller.path or re.search(r"(?:__main__|launch\w*|run|cli|train\w*|main)\.py$", frame.path)
    return frame.function == "<module>" and bool(package_of(frame.path)) and not is_program
