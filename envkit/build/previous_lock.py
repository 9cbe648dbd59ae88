"""The lock that a folder already has, and the settings that it was made with."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Literal

from envkit.errors import InputError
from envkit.files import read_text
from envkit.locks import stacks
from envkit.locks.by_platform import read_by_platform
from envkit.locks.model import Lock
from envkit.packages.platforms import Platform
from envkit.yamlfile import load_yaml

ResolverName = Literal["uv", "pip-tools"]
# A lock always has these files. It has requirements-source.txt only if some package needs it.
REQUIRED_LOCK_FILES = (stacks.CONDA_LOCK, stacks.ENVIRONMENT, stacks.REQUIREMENTS)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The choices that a lock remembers."""

    # The oldest glibc that the packages must run on.
    glibc: str = "2.28"
    resolver: ResolverName = "uv"
    # No package that was published after this day, in UTC, is used. The form is 2024-06-30. Empty means no limit.
    exclude_newer: str = ""

    @property
    def cutoff(self) -> str:
        """The last second of `exclude_newer`."""
        return f"{self.exclude_newer}T23:59:59+00:00"

    def as_metadata(self) -> dict[str, str]:
        unusual = {"resolver": "" if self.resolver == "uv" else self.resolver, "exclude-newer": self.exclude_newer}
        return {"glibc": self.glibc} | {key: value for key, value in unusual.items() if value}


@dataclass(frozen=True, kw_only=True)
class PreviousLock:
    # The PyPI pins of each platform's lock are those of all platforms, with their markers.
    locks: dict[Platform, Lock] = field(default_factory=dict)
    settings: Settings = Settings()
    # The hash of the spec for each platform, and of the PyPI pins, when the lock was made.
    spec_digests: dict[Platform, str] = field(default_factory=dict)
    pip_digest: str = ""


def read_previous_lock(folder: Path) -> PreviousLock:
    """Return the lock that is already in the folder. It is empty if there is none."""
    names = (stacks.CONDA_LOCK, stacks.REQUIREMENTS, stacks.SOURCE_REQUIREMENTS)
    files = [folder / name for name in names if (folder / name).exists()]
    spec_digests, custom = stored_metadata(folder)
    settings = Settings(
        glibc=custom.get("glibc", Settings.glibc),
        resolver="pip-tools" if custom.get("resolver") == "pip-tools" else "uv",
        exclude_newer=custom.get("exclude-newer", ""),
    )
    if settings.exclude_newer and not is_day(settings.exclude_newer):
        raise InputError(folder / stacks.CONDA_LOCK, "has an exclude-newer that is not a date such as 2024-06-30")
    return PreviousLock(
        locks=read_by_platform(files) if files else {},
        settings=settings,
        spec_digests=spec_digests,
        pip_digest=custom.get("requirements", ""),
    )


def stored_metadata(folder: Path) -> tuple[dict[Platform, str], dict[str, str]]:
    """Return the hashes of the spec in conda-lock.yml, and what else `envkit lock` stored there."""
    path = folder / stacks.CONDA_LOCK
    text = read_text(path) if path.exists() else ""
    # The rows are nearly all of the file, and take long to parse.
    head = text.partition("\npackage:")[0]
    try:
        metadata = load_yaml(head if "\nmetadata:" in head else text, path)["metadata"]
        digests = {Platform.parse(name): str(value) for name, value in metadata["content_hash"].items()}
        return digests, {key: str(value) for key, value in (metadata.get("custom_metadata") or {}).items()}
    except (KeyError, TypeError, AttributeError):
        return {}, {}


def is_day(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
