"""Adding packages to a spec and removing them. Its comments, and the order of its lines, stay."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from envkit.build.spec import Spec, read_pyproject
from envkit.errors import EnvkitError, InputError
from envkit.locks import stacks
from envkit.locks.conda_spec import pin_from_spec
from envkit.locks.model import Lock, Pin
from envkit.locks.pip_spec import local_path, location_key, pin_from_requirement, repository_url, requirement_text
from envkit.packages.names import Manager, PackageKey, pypi_name
from envkit.redact import without_credentials

_LIST_ITEM = re.compile(r"\s*-\s+")
_COMMENT = re.compile(r"\s+#.*")
# The addresses that `git clone` takes, and pip does not.
_GIT_ADDRESS = re.compile(
    r"[\w.-]+@[\w.-]+:(?!/)\S+|(ssh|https?)://\S+\.git(@[^\s#]+)?(#\S*)?"
    r"|https://(github\.com|gitlab\.com|bitbucket\.org)/[^/\s]+/[^/\s@]+/?(@[^\s#]+)?(#\S*)?"
)


def parse_request(text: str, manager: Manager, *, editable: bool = False) -> Pin:
    """Return the pin for a package as it was typed on the command line."""
    text = text.strip()
    try:
        if not text.isprintable():
            raise ValueError("it has a line break or a control character")
        if manager == "conda":
            return pin_from_spec(text)
        if _GIT_ADDRESS.fullmatch(text):
            text = repository_url("git", text, "", "") + "".join(text.partition("#")[1:])
        return pin_from_requirement(text, Path(), editable=editable)
    except ValueError as error:
        raise EnvkitError(f"cannot use {text!r}: {error}") from None


def with_conda_package(spec: Spec, text: str) -> Spec:
    """Return the spec with this match spec in place of the package's line, or else after the last conda package."""
    pin = parse_request(text, "conda")
    entries = spec.requested().of("conda")
    entry = yaml.safe_dump([text.strip()], width=10_000).removeprefix("- ").rstrip()
    if old := [other for other in entries if other.key == pin.key]:
        return _replaced(spec, old, entry) if pin.spec or pin.build or pin.channel else spec
    lines, number = spec.conda_text.split("\n"), _own_line(spec, entries[-1])
    lines.insert(number, f"{_indent(lines[number - 1])}{entry}")
    return replace(spec, conda_text="\n".join(lines))


def with_pip_package(spec: Spec, pin: Pin, locked: Sequence[Pin] = ()) -> Spec:
    """Return the spec with this requirement in place of the package's line, or else at the end of requirements.in."""
    text = requirement_text(pin, spec.folder.absolute())
    if without_credentials(text) != text:
        raise EnvkitError("that URL has a password or a token, which must not be in a spec. Write ${NAME} in its place")
    # Two lines with different markers are alternatives, and both stay.
    old = [other for other in _requests_for(spec.requested(), pin, locked) if other.marker == pin.marker]
    if not old:
        gap = "\n" if spec.pip_text and not spec.pip_text.endswith("\n") else ""
        return replace(spec, pip_text=f"{spec.pip_text}{gap}{text}\n")
    # A name alone says nothing against the version or the source that the spec already has.
    merged = pin if pin.spec or pin.url else old[0]
    merged = replace(merged, extras=tuple(sorted({*pin.extras, *old[0].extras})))
    if merged == old[0]:
        return spec
    text = requirement_text(merged, spec.folder.absolute())
    is_in_yaml = old[0].file == str(spec.conda_file)
    return _replaced(spec, old, yaml.safe_dump([text], width=10_000)[2:].rstrip() if is_in_yaml else text)


def without_package(spec: Spec, text: str, locked: Sequence[Pin], *, only_conda: bool) -> Spec:
    """Return the spec without the package. PyPI's side is searched first, and then conda's."""
    requested = spec.requested()
    pin = parse_request(text, "conda" if only_conda else "pip")
    old = [] if only_conda else _requests_for(requested, pin, locked)
    old = old or [other for other in requested.of("conda") if other.key == PackageKey.of("conda", pin.name)]
    if old:
        return _replaced(spec, old, "")
    if any(other.key == PackageKey.of(other.manager, pin.name) for other in locked):
        raise EnvkitError(
            f"the spec does not ask for {text}: another package needs it. "
            f"The comments '# via' in {stacks.REQUIREMENTS} and {stacks.ENVIRONMENT} say which"
        )
    raise EnvkitError(
        f"cannot remove {text}: it is in neither the spec nor the lock. Name a local project by its folder"
    )


def _requests_for(requested: Lock, pin: Pin, locked: Sequence[Pin]) -> list[Pin]:
    """Return the spec's lines for the same PyPI package. A line that is only a URL has its name in the lock."""
    places = {location_key(other.url) for other in (pin, *locked) if other.url and other.key == pin.key}
    for path in filter(None, (local_path(other.url) for other in requested.of("pip"))):
        if (
            pin.name
            and pypi_name(str(read_pyproject(path / "pyproject.toml").get("project", {}).get("name"))) == pin.key.name
        ):
            places.add(location_key(path.as_uri()))
    return [
        other
        for other in requested.of("pip")
        if not other.optional and (other.key == pin.key or (other.url and location_key(other.url) in places))
    ]


def _replaced(spec: Spec, old: Sequence[Pin], entry: str) -> Spec:
    """Put the entry on the first pin's line, and delete the lines of the others. An empty entry deletes them all."""
    files = {str(spec.conda_file): spec.conda_text.split("\n"), str(spec.pip_file): spec.pip_text.split("\n")}
    for pin in reversed(old):
        first = last = _own_line(spec, pin) - 1
        lines = files[str(pin.file)]
        while lines[last].rstrip().endswith("\\") and last + 1 < len(lines):
            last += 1
        is_yaml, comment = pin.file == str(spec.conda_file), _COMMENT.search(lines[last])
        new_line = f"{_indent(lines[first]) if is_yaml else ''}{entry}{comment[0] if comment else ''}"
        lines[first : last + 1] = [new_line] if entry and pin is old[0] else []
    conda_text, pip_text = ("\n".join(lines) for lines in files.values())
    # conda refuses a pip block that has nothing in it.
    conda_text = re.sub(r"(?m)^( *)- +pip *: *(#.*)?\n(?!( *(#.*)?\n)*\1 +-)", "", conda_text)
    return replace(spec, conda_text=conda_text, pip_text=pip_text)


def _own_line(spec: Spec, pin: Pin) -> int:
    """Return the number of the pin's line, if that line can be changed without touching anything else."""
    if pin.line and pin.file == str(spec.pip_file):
        return pin.line
    if pin.file != str(spec.conda_file):
        raise InputError(pin.file, f"asks for {pin.name or pin.url}. Change that line, and run envkit lock", pin.line)
    line = spec.conda_text.split("\n")[(pin.line or 1) - 1]
    if not pin.line or not _LIST_ITEM.match(line) or re.match(r"\s*-\s+(pip|sel\(\w+\)) *:", line):
        cause = "must list each package on a line of its own, after '- ', for envkit to change it"
        raise InputError(pin.file, cause, pin.line)
    return pin.line


def _indent(line: str) -> str:
    """Return the start of an item of a YAML list, with its dash."""
    return line[: len(line) - len(line.lstrip())] + "- "
