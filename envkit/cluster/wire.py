"""Messages between the coordinator and its agents, over a launcher's standard input and output.

Launchers mix long lines of different tasks, and login scripts print their own. So a message is
packed, cut into short marked lines, and put together again.
"""

import base64
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

PROTOCOL = 1
_PIECE = 720
_LARGEST = 32 * 2**20
_LINE = re.compile(r"@@envkit-node (\S+) ([+.])([\w=-]*)$")


def pack(node: str, message: dict[str, Any]) -> Iterator[bytes]:
    text = base64.urlsafe_b64encode(zlib.compress(json.dumps(message).encode())).decode()
    for start in range(0, len(text), _PIECE):
        goes_on = "+" if start + _PIECE < len(text) else "."
        yield f"@@envkit-node {node} {goes_on}{text[start : start + _PIECE]}\n".encode()


class Unpacker:
    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {}
        self.other_lines: list[str] = []

    def feed(self, line: bytes) -> tuple[str, dict[str, Any]] | None:
        text = line.decode(errors="replace").rstrip()
        if not (match := _LINE.search(text)):
            self.other_lines = [*self.other_lines[-20:], text[:400]]
            return None
        self._pieces.setdefault(match[1], []).append(match[3])
        if match[2] == "+":
            return None
        try:
            packed = base64.urlsafe_b64decode("".join(self._pieces.pop(match[1])))
            return match[1], json.loads(zlib.decompressobj().decompress(packed, _LARGEST))
        except (ValueError, zlib.error):
            return None  # Its sender then counts as not having answered.
