"""The Python packages that conda's packages provide. They are read from the archives, and nothing is installed."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from email.parser import HeaderParser
from pathlib import Path

import msgspec
from packaging.version import InvalidVersion, Version

from envkit.build.fetch.distribution_files import PythonBuild
from envkit.build.fetch.fetcher import Fetcher
from envkit.build.fetch.payload import Payload
from envkit.build.solve.workspace import Workspace
from envkit.files import read_small, write_atomically
from envkit.locks.conda_spec import dependency_name
from envkit.locks.model import Lock, Pin
from envkit.locks.writing import digest
from envkit.packages.names import pypi_name

# The paths of a noarch package start inside site-packages.
_METADATA = re.compile(
    r"((lib/python[^/]+|Lib)/site-packages/)?[^/]+(\.dist-info/METADATA|\.egg(-info|/EGG-INFO)(/PKG-INFO)?)"
)


class Provided(msgspec.Struct, frozen=True):
    """A Python distribution inside a conda package."""

    name: str
    version: str
    conda_name: str
    # The requirements of its extras. conda installs the others.
    optional: tuple[str, ...] = ()

    def write_stub(self, folder: Path) -> str | None:
        """Write a wheel that has only metadata, and return the constraint that makes a resolver choose it.

        The resolver then sees conda's version, and does not add the dependencies of PyPI's build. Return None if the
        version is not valid on PyPI.
        """
        try:
            stem = f"{self.name.replace('-', '_')}-{Version(self.version)}"
        except InvalidVersion:
            return None
        extras = {extra for spec in self.optional for extra in re.findall(r"extra\s*==\s*['\"]([^'\"]+)", spec)}
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        lines += [f"Provides-Extra: {extra}" for extra in extras] + [f"Requires-Dist: {spec}" for spec in self.optional]
        path = folder / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        return f"{self.name} @ {path.as_uri()}"


def provided_by(pins: Sequence[Pin], workspace: Workspace) -> dict[str, Provided]:
    """Return the distributions by their names on PyPI. The answer is kept, so that the next lock opens no archive."""
    pins = [pin for pin in pins if {"python", "python_abi"} & set(map(dependency_name, pin.depends or ()))]
    saved = workspace.kept("provided") / digest(f"{pin.name} {sorted(pin.hashes) or pin.url}" for pin in pins)
    try:
        found = msgspec.json.decode(read_small(saved), type=list[Provided])
    except msgspec.DecodeError:
        workspace.progress("reading which Python packages conda provides")
        payloads = zip(pins, open_packages(pins, workspace), strict=True)
        found = [item for pin, payload in payloads for item in _distributions(pin, payload)]
        write_atomically(saved, msgspec.json.encode(found, enc_hook=str).decode())
    return {item.name: item for item in found}


def open_packages(pins: Sequence[Pin], workspace: Workspace) -> list[Payload]:
    """Return the files of conda packages, from the cache or else from their channel."""
    fetcher = Fetcher(Lock(), PythonBuild(""), workspace.cache, lambda message: None)
    return [fetched.payload for fetched in fetcher.fetch_all(pins, lambda source: None) if fetched.payload]


def _distributions(pin: Pin, payload: Payload) -> Iterator[Provided]:
    for file in payload.manifest.files:
        if _METADATA.fullmatch(file.path):
            fields = HeaderParser().parsestr(payload.read(file).decode(errors="replace"))
            optional = tuple(spec for spec in fields.get_all("Requires-Dist", ()) if re.search("extra ?==", spec))
            if fields["Name"] and fields["Version"]:
                yield Provided(pypi_name(fields["Name"]), fields["Version"], pin.name, optional)
