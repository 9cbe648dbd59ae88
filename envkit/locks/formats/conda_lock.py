"""conda-lock.yml, which has one row for each package, platform and category."""

from dataclasses import replace
from typing import Any

import msgspec

from envkit.errors import InputError
from envkit.locks.conda_spec import pin_from_url
from envkit.locks.formats.dependency_groups import MAIN, chosen_groups
from envkit.locks.formats.environment_yml import variables_in
from envkit.locks.formats.schema import validated
from envkit.locks.lock_file import LockFile
from envkit.locks.lock_format import LockFormat
from envkit.locks.model import Coverage, Lock, Pin
from envkit.locks.pip_spec import pin_from_requirement, split_revision
from envkit.locks.platforms import wrong_platform
from envkit.packages.names import Manager, PackageKey, pypi_name
from envkit.packages.platforms import Platform
from envkit.yamlfile import line_of

VARIABLE_KEY = "variable "
_NULL = ("", "null", "~", "None")


class _Row(msgspec.Struct):
    name: str
    version: str
    manager: Manager
    platform: str
    url: str
    hash: dict[str, str] | str = ""
    dependencies: dict[str, str] | str = ""
    category: str = "main"


class _Channel(msgspec.Struct):
    url: str


class _Metadata(msgspec.Struct):
    channels: list[_Channel | str] = []
    custom_metadata: Any = None


class _Document(msgspec.Struct):
    package: list[_Row]
    metadata: _Metadata
    version: str = "1"


class CondaLock(LockFormat):
    name = "conda-lock"
    choice_options = frozenset({"platform", "group", "extra"})

    def recognises(self, source: LockFile) -> bool:
        return "package" in source.yaml_mapping

    def read(self, source: LockFile) -> Lock:
        raw = source.yaml_mapping
        if raw.get("version", "1") != "1":
            raise InputError(source.name, f"is a conda-lock file of version {raw['version']}; envkit reads version 1")
        document = validated(raw, _Document, source.name, "conda-lock file")
        if source.choice.platform.lower() not in ("", str(source.platform)):
            cause = f"cannot be used with --platform {source.choice.platform}: this machine is {source.platform}"
            raise InputError(source.name, cause)
        rows = [(row, line_of(entry["name"])) for row, entry in zip(document.package, raw["package"], strict=True)]
        rows = [(row, line) for row, line in rows if Platform.parse(row.platform) == source.platform]
        if not rows:
            raise wrong_platform(source, {row.platform for row in document.package})
        categories = _chosen_categories(document, source)
        # A package has a row for each of its categories. Rows of the chosen categories go first, so that they win.
        pins: dict[PackageKey, Pin] = {}
        for row, line in sorted(rows, key=lambda item: item[0].category not in categories):
            try:
                pin = _pin(row, source, line)
            except ValueError as error:
                raise InputError(source.name, f"the URL of {row.name} is wrong: {error}", line) from None
            pins.setdefault(pin.key, replace(pin, optional=row.category not in categories))
        present = sorted({row.category for row, _ in rows})
        selection = f", categories {', '.join(c for c in present if c in categories)}" if len(present) > 1 else ""
        return Lock(
            sources=(f"{source.name} (conda-lock, {source.platform}{selection})",),
            pins=tuple(pins.values()),
            conda=Coverage.LOCKED,
            pip=Coverage.LOCKED if any(pin.manager == "pip" for pin in pins.values()) else Coverage.NOTHING,
            channels=tuple(c if isinstance(c, str) else c.url for c in document.metadata.channels),
            variables=_variables(document.metadata.custom_metadata),
        )


def _variables(custom: object) -> tuple[tuple[str, str], ...]:
    """Return the variables that envkit stored. conda-lock allows only a flat mapping of text there."""
    entries = custom.items() if isinstance(custom, dict) else ()
    return variables_in(
        {key.removeprefix(VARIABLE_KEY): value for key, value in entries if key.startswith(VARIABLE_KEY)}
    )


def _chosen_categories(document: _Document, source: LockFile) -> set[str]:
    """Return the categories that the user asked for, or else those that `conda-lock install` installs by default."""
    asked = (*source.choice.groups, *source.choice.extras)
    offered = {row.category for row in document.package}
    if not asked:
        return {MAIN, "dev"}
    # A category is free text, and the names that were asked for are normalised. The result has the lock's spelling.
    names = chosen_groups(source, asked, offered)
    return {MAIN, *(category for category in offered if pypi_name(category) in names)}


def _pin(row: _Row, source: LockFile, line: int | None) -> Pin:
    given = row.hash if isinstance(row.hash, dict) else {}
    hashes = tuple(f"{kind}:{digest.lower()}" for kind, digest in given.items() if digest not in _NULL)
    if row.manager == "conda":
        depends = row.dependencies if isinstance(row.dependencies, dict) else {}
        pin = pin_from_url(row.url, source.name, line)
        if (pin.name, pin.version) != (row.name.lower(), row.version):
            raise ValueError(f"the URL points to {pin.name} {pin.version}, but the row says {row.name} {row.version}")
        return replace(pin, hashes=hashes, depends=tuple(f"{name} {spec}".strip() for name, spec in depends.items()))
    pin = replace(pin_from_requirement(row.url, source.folder), name=row.name, file=source.name, line=line)
    if pin.is_repository:
        # For a git repository, conda-lock stores the commit in the sha256 field.
        repository, revision = split_revision(pin.url)
        return replace(pin, url=f"{repository}@{given.get('sha256') or revision}")
    from_index = pin.url.startswith("http") and "/packages/" in pin.url
    pin = replace(pin, spec=f"=={row.version}", hashes=hashes)
    return replace(pin, url="", file_urls=(pin.url,)) if from_index else pin
