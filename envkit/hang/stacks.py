"""Reading the stack of a Python process's main thread, without stopping the process."""

import os
import shutil
import socket
import struct
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from envkit import process
from envkit.files import read_small
from envkit.hang.model import Frame

# `run --watch` sets this variable. Each Python process under it then answers on a socket; see startup/sitecustomize.py.
WATCHER_VARIABLE = "ENVKIT_WATCHER"
_DEEPEST = 200
_ANSWER_SECONDS = 1.0
_PY_SPY_SECONDS = 20


class UnreadableError(Exception):
    """The stack cannot be read. The message is a clause that says why."""


class _SpiedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _SpiedThread(msgspec.Struct):
    frames: list[_SpiedFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def read_stack(pid: int, watcher: str | None) -> tuple[Frame, ...]:
    """Return the frames, innermost first. A process under a watcher is asked first, which needs no permission."""
    with suppress(OSError, msgspec.DecodeError):
        if watcher and (frames := msgspec.json.decode(ask(pid, watcher, "stack"), type=tuple[Frame, ...])):
            return frames[:_DEEPEST]
    # That thread cannot answer while compiled code holds the GIL.
    return _spy_on(pid)


def ask(pid: int, watcher: str, request: str, seconds: float = _ANSWER_SECONDS) -> bytes:
    """Return a watched process's answer. Raise OSError if it gives none."""
    # In a container, the process may know itself by another id, which comes last.
    ids = next((line.split() for line in read_small(f"/proc/{pid}/status").split("\n") if "NSpid:" in line), [pid])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(seconds)
        connection.connect(f"\0envkit-{watcher}-{ids[-1]}")
        # Any user can listen under such a name.
        if struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0] != pid:
            raise ConnectionRefusedError
        connection.sendall(os.fsencode(request) + b"\0")
        with connection.makefile("rb") as stream:
            return stream.read(2**20)


@cache
def _py_spy() -> str:
    folders = [os.path.dirname(sys.executable), os.path.expanduser("~/.local/bin"), *os.get_exec_path()]
    return shutil.which("py-spy", path=os.pathsep.join(folders)) or "py-spy"


def _spy_on(pid: int) -> tuple[Frame, ...]:
    # Without --nonblocking, py-spy stops the process while it reads. Without --locals, it reads no variable.
    command = [os.environ.get("ENVKIT_PY_SPY") or _py_spy(), "dump", "--nonblocking", "--json", "--full-filenames"]
    outcome = process.run([*command, "--pid", str(pid)], timeout=_PY_SPY_SECONDS)
    if not outcome.ok:
        raise UnreadableError(_why(outcome))
    try:
        threads = msgspec.json.decode(outcome.output[outcome.output.find("[") :], type=list[_SpiedThread])
    except msgspec.DecodeError:
        raise UnreadableError("py-spy's answer was not understood") from None
    threads.sort(key=lambda thread: (thread.os_thread_id == pid, thread.thread_name == "MainThread"))
    if not threads or not threads[-1].frames:
        raise UnreadableError("it is running no Python code")
    return tuple(Frame(frame.name, frame.filename, frame.line) for frame in threads[-1].frames[:_DEEPEST])


def _why(outcome: process.Outcome) -> str:
    if not any(words in outcome.output.lower() for words in ("permission denied", "not permitted")):
        return f"py-spy failed: {' '.join(outcome.tail(1)) or outcome.ending}"
    scope = read_small(Path("/proc/sys/kernel/yama/ptrace_scope")).strip()
    return "the system forbids it" + (f" (kernel.yama.ptrace_scope is {scope})" if scope not in ("", "0") else "")
