"""The cache of downloaded, built, unpacked and compiled packages.

Each package file has a folder, `packages/KIND-NAME/DIGEST`, and nothing in it depends on where the cache lies. Files
appear by a rename, so several syncs can share a cache. What a read-only cache cannot take goes to a temporary folder.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal
from urllib.parse import quote

import msgspec

from envkit.build.fetch.payload import Manifest, Payload, append_manifest, checksum, load_payload, read_range
from envkit.errors import InputError
from envkit.files import list_folder, read_head

Kind = Literal["conda", "pip", "built"]
PACKAGES, SCRATCH, BUILD_TOOLS, SOLVERS = "packages", "scratch", "build-tools", "solvers"
ORIGIN_FILE = "origin.json"
# Raise the number in this prefix when the layout of an unpacked package changes. Different releases of envkit can then
# share one cache.
PAYLOAD_PREFIX = "payload1."
_LARGEST_ORIGIN = 2**20


class Origin(msgspec.Struct, omit_defaults=True):
    """What is known of a package file besides its content."""

    file_name: str
    hashes: tuple[str, ...]
    # The URLs that the file came from. Credentials and the host name of a conda mirror are removed.
    urls: tuple[str, ...] = ()
    size: int = 0
    # A conda package's requirements after its channel's repodata patches. None if the repodata was never read.
    depends: tuple[str, ...] | None = None
    # For a wheel that was built here: a digest of its source and of all that it was built against.
    recipe: str = ""
    source_hashes: tuple[str, ...] = ()
    build_prefix: str = ""
    build_glibc: str = ""
    commit: str = ""


def cache_location() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.expanduser(os.environ.get("ENVKIT_CACHE_DIR") or f"{base}/envkit")).absolute()


def hashes_of(path: Path, algorithms: Iterable[str] = ()) -> tuple[str, ...]:
    """Return the file's SHA-256, and its other hashes that are asked for, each as "algorithm:hex"."""
    names = sorted({"sha256", *algorithms} & hashlib.algorithms_guaranteed - {"shake_128", "shake_256"})
    digests = [hashlib.new(name, usedforsecurity=False) for name in names]
    for block in read_range(path, 0, path.stat().st_size):
        for digest in digests:
            digest.update(block)
    return tuple(f"{name}:{digest.hexdigest()}" for name, digest in zip(names, digests, strict=True))


class Cache:
    def __init__(self) -> None:
        self.folder = cache_location()
        self._overflow: Path | None = None
        self._temporary = contextlib.ExitStack()
        self._lock = threading.Lock()

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.close()

    @property
    def roots(self) -> list[Path]:
        return [self._overflow, self.folder] if self._overflow else [self.folder]

    def writable(self, relative: str) -> Path:
        """Return that folder of the cache, or a temporary stand-in if it cannot be written."""
        with contextlib.suppress(OSError):
            (self.folder / relative).mkdir(parents=True, exist_ok=True)
            if os.access(self.folder / relative, os.W_OK | os.X_OK):
                return self.folder / relative
        if not os.path.isdir(self.folder):
            raise InputError(self.folder, "cannot be made into a folder for downloads. Set ENVKIT_CACHE_DIR")
        with self._lock:
            if not self._overflow:
                folder = tempfile.TemporaryDirectory(prefix="envkit-", ignore_cleanup_errors=True)
                self._overflow = Path(self._temporary.enter_context(folder))
        (self._overflow / relative).mkdir(parents=True, exist_ok=True)
        return self._overflow / relative

    def is_writable(self) -> bool:
        return self.writable(PACKAGES) == self.folder / PACKAGES

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(
            prefix="envkit-", dir=self.writable(SCRATCH), ignore_cleanup_errors=True
        ) as folder:
            yield Path(folder)

    def entries(self, kind: Kind, name: str) -> list["Entry"]:
        found: dict[str, Entry] = {}
        group = _group(kind, name)
        for root in self.roots:
            for digest in list_folder(root / group):
                if origin := read_origin(root / group / digest):
                    found.setdefault(digest, Entry(self, f"{group}/{digest}", origin))
        return list(found.values())

    def add(self, kind: Kind, name: str, file: Path, origin: Origin) -> "Entry":
        """Move a package file into the cache."""
        sha256 = next(value for value in origin.hashes if value.startswith("sha256:")).removeprefix("sha256:")
        relative = f"{_group(kind, name)}/{sha256[:24]}{origin.recipe[:16]}"
        if known := read_origin(self.folder / relative):
            origin.urls = tuple(sorted({*known.urls, *origin.urls}))
            origin.hashes = tuple(sorted({*known.hashes, *origin.hashes}))
        origin.size = file.stat().st_size
        entry = Entry(self, relative, origin)
        with entry.creating(origin.file_name) as partial:
            shutil.move(file, partial)
        entry.save_origin()
        return replace(entry, checked_archive=partial.with_name(origin.file_name))


@dataclass(frozen=True)
class Entry:
    """One package file, and what was made from it."""

    cache: Cache
    relative: str
    origin: Origin
    # Set when this process has just hashed the file.
    checked_archive: Path | None = None

    def archive(self) -> Path | None:
        """Return the file as it was downloaded, if it is still there and unharmed."""
        if self.checked_archive:
            return self.checked_archive
        for path in (root / self.relative / self.origin.file_name for root in self.cache.roots):
            with contextlib.suppress(OSError):
                if hashes_of(path)[0] in self.origin.hashes:
                    return path
        return None

    def payload(self, name: str) -> Payload | None:
        for folder in (root / self.relative for root in self.cache.roots):
            for file in list_folder(folder):
                if file.startswith(f"{PAYLOAD_PREFIX}{name}.") and (payload := load_payload(folder / file)):
                    return payload
        return None

    def add_payload(self, name: str, write: Callable[[BinaryIO], Manifest]) -> Payload:
        with self._partial() as partial:
            with open(partial, "w+b") as stream:
                manifest = write(stream)
                append_manifest(stream, manifest)
            path = partial.replace(partial.with_name(f"{PAYLOAD_PREFIX}{name}.{checksum(partial)}"))
        return Payload(path, manifest)

    def save_origin(self) -> None:
        with self.creating(ORIGIN_FILE) as partial:
            partial.write_bytes(msgspec.json.encode(self.origin, enc_hook=str))

    def mark_used(self) -> None:
        """Note the time, for `envkit cache prune`."""
        with contextlib.suppress(OSError):
            os.utime(self.cache.folder / self.relative)

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        with self._partial() as partial:
            yield partial
            partial.replace(partial.with_name(name))

    @contextlib.contextmanager
    def _partial(self) -> Iterator[Path]:
        partial = self.cache.writable(self.relative) / f".{os.urandom(8).hex()}.partial"
        try:
            yield partial
        except OSError as error:
            raise InputError(partial.parent, f"cannot be written: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)


def read_origin(folder: Path) -> Origin | None:
    try:
        origin = msgspec.json.decode(read_head(folder / ORIGIN_FILE, _LARGEST_ORIGIN), type=Origin)
    except msgspec.DecodeError:
        return None
    return None if "/" in origin.file_name else origin


def _group(kind: Kind, name: str) -> str:
    return f"{PACKAGES}/{kind}-{quote(name, safe='')[:100]}"
