"""The files that a package's record promises."""

import base64
import binascii
import csv
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from envkit.files import read_small
from envkit.installed.model import Package


class Promise(NamedTuple):
    path: str
    size: int | None = None
    sha256: str | None = None
    # "file", "link" or "folder"
    kind: str = "file"


class _Entry(msgspec.Struct):
    path: str = msgspec.field(name="_path")
    path_type: str = "hardlink"
    sha256: str | None = None
    sha256_in_prefix: str | None = None
    size_in_bytes: int | None = None
    prefix_placeholder: str | None = None
    file_mode: str | None = None


class _Paths(msgspec.Struct):
    paths: list[_Entry] = []


_KINDS = {"softlink": "link", "directory": "folder"}


def promised_files(package: Package, prefix: Path) -> list[Promise]:
    return _conda_files(package, str(prefix)) if package.manager == "conda" else _pip_files(package)


def _join(folder: str, relative: str) -> str:
    path = f"{folder}/{relative}"
    return os.path.normpath(os.path.join(folder, relative)) if "/." in path or "//" in path else path


def _conda_files(package: Package, prefix: str) -> list[Promise]:
    try:
        entries = msgspec.json.decode(package.paths_data, type=_Paths).paths
    except (msgspec.DecodeError, RecursionError):
        entries = []
    if not entries:
        return [Promise(_join(prefix, path)) for path in package.files]
    return [
        # With the prefix written into it, a file has neither the package's size nor its hash.
        Promise(_join(prefix, entry.path), None, entry.sha256_in_prefix, _KINDS.get(entry.path_type, "file"))
        if entry.prefix_placeholder or entry.sha256_in_prefix not in (None, entry.sha256)
        else Promise(_join(prefix, entry.path), entry.size_in_bytes, entry.sha256, _KINDS.get(entry.path_type, "file"))
        for entry in entries
    ]


def _pip_files(package: Package) -> list[Promise]:
    if package.record.endswith(".egg-info"):
        listed = read_small(f"{package.record}/installed-files.txt").splitlines()
        return [Promise(_join(package.record, line)) for line in listed if line and not line.endswith("/")]
    site = os.path.dirname(package.record)
    lines = read_small(f"{package.record}/RECORD").replace("\0", "").splitlines()
    try:
        rows = [row for row in csv.reader(lines) if len(row) == 3 and row[0]]
    except csv.Error:
        return []
    return [
        Promise(
            _join(site, path),
            int(size) if size.isascii() and size.isdigit() and len(size) < 20 else None,
            _hex(digest),
            "folder" if path.endswith("/") else "file",
        )
        for path, digest, size in rows
    ]


def _hex(digest: str) -> str | None:
    if not digest.startswith("sha256="):
        return None
    value = digest[7:].rstrip("=")
    if len(value) == 64:
        return value.lower()  # Some wheels write hex where the standard asks for base64.
    try:
        return base64.urlsafe_b64decode(value + "=").hex()
    except (binascii.Error, ValueError):
        return None
