"""Replacing the prefix that a file was built for with the one that it is installed in, as conda does."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from envkit.build.fetch.payload import PackageFile
from envkit.errors import EnvkitError

# Linux before 5.1 truncates a #! line that is longer than this.
_LONGEST_SHEBANG = 127


def relocated(file: PackageFile, blocks: Iterable[bytes], prefix: str) -> Iterator[bytes]:
    old, new = os.fsencode(file.placeholder), os.fsencode(prefix)
    if not file.is_binary:
        yield _relocated_text(b"".join(blocks), old, new)
        return
    if len(new) > len(old):
        raise EnvkitError(f"{file.path} has room for a prefix of {len(old)} characters. Choose a shorter --prefix")
    pending = b""
    for block in blocks:
        # Split the data at its last null byte, so that no C string is divided between two blocks.
        whole, separator, pending = (pending + block).rpartition(b"\0")
        yield _relocated_strings(whole + separator, old, new)
    yield _relocated_strings(pending, old, new)


def _relocated_strings(data: bytes, old: bytes, new: bytes) -> bytes:
    """Pad each changed string to its old length, so that nothing else in the binary moves."""
    if old not in data:
        return data
    return re.sub(
        re.escape(old) + b"[^\0]*", lambda match: match[0].replace(old, new).ljust(len(match[0]), b"\0"), data
    )


def _relocated_text(data: bytes, old: bytes, new: bytes) -> bytes:
    shebang = re.match(rb"#! *" + re.escape(old) + rb"(\S*)(.*)", data)
    if not shebang:
        return data.replace(old, new)
    first_line = shebang[0].replace(old, new)
    if len(first_line) > _LONGEST_SHEBANG or b" " in new:
        first_line = shebang_for(new + shebang[1], shebang[2].replace(old, new))
    return first_line + data[shebang.end() :].replace(old, new)


def shebang_for(interpreter: bytes, arguments: bytes) -> bytes:
    """Return the start of a script for any interpreter. `arguments` is empty, or starts with a space."""
    name = os.path.basename(interpreter)
    if name.startswith(b"python"):
        return python_shebang(os.fsdecode(interpreter), os.fsdecode(arguments.strip()))
    line = b"#!" + interpreter + arguments
    return line if len(line) <= _LONGEST_SHEBANG and b" " not in interpreter else b"#!/usr/bin/env " + name + arguments


def python_shebang(interpreter: str, arguments: str) -> bytes:
    """Return the start of a script. Where the kernel could not read the path, sh starts Python."""
    line = os.fsencode(f"#!{interpreter} {arguments}".rstrip())
    if len(line) <= _LONGEST_SHEBANG and " " not in interpreter:
        return line
    command = " ".join(filter(None, [shlex.quote(interpreter), arguments]))
    return os.fsencode(f"#!/bin/sh\n'''exec' {command} \"$0\" \"$@\" #'''")
