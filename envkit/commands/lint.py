"""`envkit lint`."""

from dataclasses import replace
from pathlib import Path

from envkit.jobs.installed import read_installed
from envkit.jobs.linting import lint_files
from envkit.rules import Report


def lint(*files: str | Path, prefix: str | Path | None = None, name: str | None = None, strict: bool = False) -> Report:
    """Check job scripts and configs, or those under a folder. `prefix` or `name` gives the job's environment."""
    report = lint_files([Path(file) for file in files], read_installed(prefix, name))
    return replace(report, strict=strict).finished()
