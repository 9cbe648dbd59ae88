"""Finding the job scripts and configs of a project, for `envkit lint FOLDER`."""

import itertools
import os
import re
from pathlib import Path

from envkit.errors import InputError
from envkit.files import read_head
from envkit.jobs.batch.directives import DIRECTIVE
from envkit.jobs.kinds import LAUNCH_LINE, SCRIPT_SUFFIXES, FileKind, kind_of
from envkit.jobs.project import MAX_ENTRIES, walk
from envkit.jobs.sources import LintedFile

_HEAD_BYTES = 2**16
# Such files may quote a job script, as LSF's log of a job does.
_NEVER_A_SCRIPT = re.compile(r"\.(py|ipynb|md|rst|html|tex|log|out|err|[oe]\d+|patch|diff|ya?ml|json|toml)$")
_DEEPSPEED_KEY = re.compile(r"""\b(zero_optimization|train_micro_batch_size_per_gpu)["']?\s*:""")


def files_to_lint(folder: Path) -> list[Path]:
    """Return the job scripts under a folder, then its other scripts that start Python, and then its configs."""
    paths = list(itertools.islice(walk(folder), MAX_ENTRIES + 1))
    if len(paths) > MAX_ENTRIES:
        raise InputError(folder, f"has more than lint's limit of {MAX_ENTRIES:,} files; name a folder inside it")
    ranked = [(rank, path) for path in paths if os.path.isfile(path) and (rank := _rank(path))]
    if not ranked:
        raise InputError(folder, "holds no job script, DeepSpeed config or Accelerate config")
    return [path for _, path in sorted(ranked)]


def _rank(path: Path) -> int | None:
    """Return the place of a file's kind in the order of linting, from 1. Return None for a file to leave out."""
    text = read_head(path, _HEAD_BYTES).decode(errors="replace")
    if "\0" in text:
        return None
    kind = kind_of(LintedFile(path=path, name=path.name, text=text))
    if kind is FileKind.SCRIPT and not _NEVER_A_SCRIPT.search(path.name):
        if DIRECTIVE.search(text):
            return 1
        return 2 if path.suffix in SCRIPT_SUFFIXES and re.search(LAUNCH_LINE, text) else None
    is_deepspeed = kind is FileKind.DEEPSPEED and path.suffix == ".json" and _DEEPSPEED_KEY.search(text)
    return 3 if is_deepspeed or (kind is FileKind.ACCELERATE and path.suffix in (".yaml", ".yml")) else None
