"""Reading users' text files within limits, and writing files atomically."""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from envkit.errors import InputError

MAX_INPUT_BYTES = 32 * 2**20
STDIN = Path("-")
_log = logging.getLogger(__name__)


def display_name(path: Path) -> str:
    """Return the name under which messages show an input file."""
    return "<stdin>" if path == STDIN else str(path)


def read_text(path: Path) -> str:
    """Return the text of a file that the user named, with Unix line endings. The path `-` means standard input."""
    return decode_text(read_bytes(path), display_name(path))


def read_bytes(path: Path) -> bytes:
    """Return the content of a file that the user named."""
    name = display_name(path)
    try:
        with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as stream:
            data = stream.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InputError(name, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise InputError(name, "is not a valid file name") from None
    if len(data) > MAX_INPUT_BYTES:
        raise InputError(name, f"is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    _log.info("read %s (%d bytes)", name, len(data))
    return data


def decode_text(data: bytes, name: str) -> str:
    # detect_encoding is not specific to JSON. It recognises UTF-16, which Windows tools write.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise InputError(name, "is a binary file, not text")
    return re.sub(r"\r\n?", "\n", text)


def read_small(path: str | Path) -> str:
    """Return the text of a metadata file or a kernel file, or an empty string if it cannot be read."""
    return read_head(path, MAX_INPUT_BYTES).decode(errors="replace")


def list_folder(path: str | Path) -> list[str]:
    """Return the sorted names in a folder, or an empty list if it cannot be read."""
    try:
        return sorted(os.listdir(path))
    except (OSError, ValueError):
        return []


def disk_usage(folder: str | Path) -> tuple[int, int]:
    """Return the number of files under a folder, and their total size in bytes."""
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes.append(os.lstat(f"{parent}/{name}").st_size)
    return len(sizes), sum(sizes)


def is_inside(path: str | Path, folder: str | Path) -> bool:
    """Tell whether the path is the folder or is below it. This compares text only, and does not resolve symlinks."""
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")


def refuse_device(path: Path) -> None:
    """Raise an error for an output such as /dev/stdout. Run as root, renaming a file onto it would replace it."""
    if os.path.abspath(path.parent) in ("/dev", "/dev/fd"):
        raise InputError(path, "is a device, and not a file that can be replaced")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` only once it has been written whole."""
    refuse_device(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as stream:
                yield stream
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(path, f"cannot be written: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that a reader sees either the old text or the new text, and never a part."""
    with replacing(path) as stream:
        stream.write(text.encode(errors="replace"))


def read_head(path: str | Path, size: int) -> bytes:
    """Return at most `size` bytes from the start of a file, or no bytes if it cannot be read."""
    try:
        # In a damaged environment the path may be a FIFO, and a blocking open would then hang.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            # read(size) allocates `size` bytes even for a small file, and the size can be many megabytes.
            fits = 0 < os.fstat(stream.fileno()).st_size <= size
            return stream.read(-1 if fits else min(size, 2**20)) or b""
    except (OSError, ValueError):
        return b""


def is_elf(path: str | Path) -> bool:
    return read_head(path, 4) == b"\x7fELF"
