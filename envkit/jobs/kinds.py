"""Telling what kind of file `lint` was given, by its content and its name."""

import re
from enum import Enum

from envkit.jobs.configs.deepspeed import IDENTIFYING_KEYS
from envkit.jobs.sources import LintedFile

SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".pbs", ".qsub", ".lsf", ".bsub")
_DEEPSPEED_KEY = rf"({'|'.join(IDENTIFYING_KEYS)}|fp16|bf16|gradient_accumulation_steps|optimizer)"
LAUNCH_LINE = r"\b(srun|torchrun|accelerate launch|mpirun|deepspeed|python3?) .*(--|\.py)"


class FileKind(Enum):
    """Each value is also the name of the file's check in the report."""

    SCRIPT = "script"
    PYTHON = "python"
    ACCELERATE = "accelerate"
    DEEPSPEED = "deepspeed"
    HOSTFILE = "hostfile"
    OTHER = "other"


def kind_of(source: LintedFile) -> FileKind:
    """Return the kind of the file. The surest signs are tried first."""

    def has(pattern: str) -> bool:
        return re.search(pattern, source.text, re.MULTILINE | re.IGNORECASE) is not None

    name, suffix = source.path.name.lower(), source.path.suffix.lower()
    code = re.sub(r"(?m)^\s*(#|//).*", "", source.text).lstrip()
    # Only top-level keys count, because a training program's own YAML may have Accelerate's keys in a nested section.
    top_key = r"""[{,]\s*["']?""" if code.startswith("{") else r"""(\A\s*|^)["']?"""
    looks_like_json = code.startswith(("{", "/*")) or suffix in (".json", ".hjson", ".conf")
    if has(r"^Sender: LSF System"):
        # LSF's log of a job quotes its script.
        return FileKind.OTHER
    if suffix == ".py" or has(r"\A#!.*python"):
        return FileKind.PYTHON
    if has(r"\A\s*#!|^#(SBATCH|PBS|BSUB)") or suffix in SCRIPT_SUFFIXES:
        return FileKind.SCRIPT
    if has(rf"""{top_key}(distributed_type|compute_environment)["']?\s*:"""):
        return FileKind.ACCELERATE
    if looks_like_json and has(rf"""\b{_DEEPSPEED_KEY}["']?\s*:"""):
        return FileKind.DEEPSPEED
    if has(r"^\s*\S+\s+slots\s*=") or "hostfile" in name:
        return FileKind.HOSTFILE
    if has(r"^\s*(import \w|from \w\S* import )|^\w+ = \{"):
        return FileKind.PYTHON
    if has(rf"{LAUNCH_LINE}|^export \w+=") and suffix not in (".yml", ".yaml", ".md"):
        return FileKind.SCRIPT
    if code.startswith("{") and re.search("deepspeed|ds_|zero", name):
        return FileKind.DEEPSPEED
    return FileKind.OTHER
