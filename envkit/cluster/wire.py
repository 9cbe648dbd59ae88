"""How messages travel over a launcher's standard input and output.

A launcher mixes up long lines from different tasks, and login scripts print lines of their own. So each message is
compressed and cut into short lines, which start with a marker and the node's name. The receiver joins them again.
"""

import base64
import json
import re
import zlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from envkit.cluster.messages import FromAgent, ToAgent

_CHARACTERS_PER_LINE = 720
_MAX_MESSAGE_BYTES = 32 * 2**20
# The second group is "+" if the message continues on another line, and "." on its last line.
_LINE = re.compile(r"@@envkit-node (\S+) ([+.])([\w=-]*)$")


def pack(node: str, message: msgspec.Struct) -> Iterator[bytes]:
    """Yield the lines that carry a message to or from this node."""
    # msgspec's JSON encoder rejects the surrogates that Python uses for file names that are not UTF-8.
    document = json.dumps(msgspec.to_builtins(message))
    text = base64.urlsafe_b64encode(zlib.compress(document.encode())).decode()
    for start in range(0, len(text), _CHARACTERS_PER_LINE):
        end = start + _CHARACTERS_PER_LINE
        mark = "+" if end < len(text) else "."
        yield f"@@envkit-node {node} {mark}{text[start:end]}\n".encode()


class Packet(NamedTuple):
    """A message that has arrived whole. Decoding raises `msgspec.ValidationError` if it is of another protocol."""

    node: str
    document: object

    def decode_for_agent(self) -> ToAgent:
        message: ToAgent = msgspec.convert(self.document, ToAgent)
        return message

    def decode_for_coordinator(self) -> FromAgent:
        message: FromAgent = msgspec.convert(self.document, FromAgent)
        return message


class Unpacker:
    """Joins the lines of one stream into packets."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}
        self._other_lines: deque[str] = deque(maxlen=20)

    def other_output(self) -> str:
        """Return the last lines that were not part of a message, such as the launcher's errors."""
        return "\n".join(self._other_lines.copy())

    def feed(self, line: bytes) -> Packet | None:
        """Take one line. Return a packet if this line completes one."""
        text = line.decode(errors="replace").rstrip()
        if not (match := _LINE.search(text)):
            self._other_lines.append(text[:400])
            return None
        node, mark, piece = match.groups()
        self._pieces.setdefault(node, []).append(piece)
        if mark == "+":
            return None
        try:
            compressed = base64.urlsafe_b64decode("".join(self._pieces.pop(node)))
            return Packet(node, json.loads(zlib.decompressobj().decompress(compressed, _MAX_MESSAGE_BYTES)))
        except (ValueError, zlib.error):
            # A damaged message is dropped. The coordinator then reports that the node did not answer in time.
            return None
