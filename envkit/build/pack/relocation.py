"""Writing a new prefix into a pack's files, and the new hashes into its packages' records."""

import base64
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from envkit.build.install.relocation import shebang_for
from envkit.build.pack.index import EmbeddedString

# What pip, uv, conda and envkit write where the kernel could not read the path of Python.
_STARTED_BY_SH = re.compile(
    rb"""#!/bin/sh\n'''exec' (["']?)(/[^\n]*?/bin/python[\d.]*)\1([^\n]*?) "\$0" "\$@"[ #]*\n?' ?''"""
)
_HASH_IN_RECORD = re.compile(rb"sha256=[\w-]{43}=?,\d+|[0-9a-f]{64}")


class Relocator:
    """Replaces each spelling of the original prefix."""

    def __init__(self, old_prefixes: Sequence[str]) -> None:
        self.old_prefixes = [os.fsencode(prefix) for prefix in sorted(old_prefixes, key=len, reverse=True)]
        # A prefix such as /env is also the end of other paths, such as /usr/bin/env. But -I/env is the prefix.
        is_short = any(prefix.count(b"/") == 1 for prefix in self.old_prefixes)
        before = rb"(?:(?<![\w.])|(?<=-[A-Z]))" if is_short else b""
        self._prefix = before + b"(?:" + b"|".join(map(re.escape, self.old_prefixes)) + rb")(?![\w-]|\.\w)"
        self.pattern = re.compile(self._prefix)

    def occurs_in(self, data: bytes) -> bool:
        return any(prefix in data for prefix in self.old_prefixes) and bool(self.pattern.search(data))

    def replaced(self, data: bytes, new: bytes) -> bytes:
        return self.pattern.sub(lambda _: new, data)

    def text(self, path: str, data: bytes, prefix: str) -> bytes:
        """Return a text file as it must be at the new prefix."""
        new, quoted = os.fsencode(prefix), os.fsencode(shlex.quote(prefix))
        if (started := _STARTED_BY_SH.match(data)) and self.pattern.match(started[2]):
            data = b"#!" + started[2] + started[3] + data[started.end() :]
        if shebang := re.match(rb"#! *" + self._prefix + rb"(\S*)(.*)", data):
            first_line = shebang_for(new + shebang[1], self.replaced(shebang[2], new))
            return first_line + self.replaced(data[shebang.end() :], new)
        if path.startswith("bin/activate"):
            # Either prefix may need quotes that the other does not.
            whole_word = rb"""(?<=[ =])(["']?)""" + self._prefix + rb"\1(?=[\s;)]|$)"
            return re.sub(whole_word + b"|" + self._prefix, lambda found: new if found[1] is None else quoted, data)
        return self.replaced(data, new)

    def string(self, string: EmbeddedString, prefix: str) -> bytes:
        """Return a binary's string as it must be at the new prefix. It is padded, so that nothing else moves."""
        return self.replaced(os.fsencode(string.text), os.fsencode(prefix)).ljust(string.room, b"\0")

    def longest_prefix(self, string: EmbeddedString) -> int | None:
        """Return the length of the longest prefix for which the string has room. None means that any fits."""
        rest, count = self.pattern.subn(b"", os.fsencode(string.text))
        return (string.room - len(rest)) // count if count else None


def with_new_hashes(record: bytes, changes: Mapping[str, tuple[str, int]]) -> bytes:
    """Return a conda-meta record or a RECORD. `changes` has each relocated file's hash and size, by its old hash."""

    def as_in_a_wheel(digest: str) -> bytes:
        return b"sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest)).rstrip(b"=")

    new = {old.encode(): digest.encode() for old, (digest, _) in changes.items()}
    new |= {as_in_a_wheel(old): b"%s,%d" % (as_in_a_wheel(digest), size) for old, (digest, size) in changes.items()}
    return _HASH_IN_RECORD.sub(lambda found: new.get(found[0].partition(b",")[0].rstrip(b"="), found[0]), record)
