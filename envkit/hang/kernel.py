"""What /proc shows of a process. All but the file that it waits on can be read where tracing is forbidden."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from envkit.files import list_folder, read_small
from envkit.packages.platforms import Platform

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# The system calls whose first argument is an open file: read, write, pread, pwrite, readv, writev, flock, fcntl, fsync.
_ON_A_FILE = {"x86_64": {0, 1, 17, 18, 19, 20, 72, 73, 74, 75}, "aarch64": {25, 32, 63, 64, 65, 66, 67, 68, 82, 83}}
# Those whose second argument is a path: openat, newfstatat and statx.
_ON_A_PATH = {"x86_64": {257, 262, 332}, "aarch64": {56, 79, 291}}
_LONGEST_PATH = 1024


class Counters(NamedTuple):
    """The state of a process at one moment."""

    # As `ps` shows it: R, S, D, T, t or Z. It is empty if the process is gone.
    state: str = ""
    cpu_seconds: float = 0.0
    bytes_moved: int = 0
    # These are the main thread's.
    reads: int = 0
    writes: int = 0
    sleeps: int = 0
    kernel_wait: str = ""


def read_counters(pid: int) -> Counters:
    fields = read_small(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if not fields:
        return Counters()
    whole, main = read_small(f"/proc/{pid}/io"), read_small(f"/proc/{pid}/task/{pid}/io")
    return Counters(
        state=fields[0],
        # The times of the children that have ended are included.
        cpu_seconds=sum(map(int, fields[11:15])) / _TICKS_PER_SECOND,
        bytes_moved=_number("rchar", whole) + _number("wchar", whole),
        reads=_number("syscr", main),
        writes=_number("syscw", main),
        sleeps=_number("voluntary_ctxt_switches", read_small(f"/proc/{pid}/status")),
        kernel_wait=read_small(f"/proc/{pid}/wchan").strip("0\n"),
    )


def gloo_wakeups(pid: int) -> int:
    """Return a number that grows whenever gloo starts or ends a collective. Between them, these threads sleep."""
    threads = (read_small(f"/proc/{pid}/task/{name}/status") for name in list_folder(f"/proc/{pid}/task"))
    return sum(_number("voluntary_ctxt_switches", status) for status in threads if "pt_gloo_runloop" in status[:30])


def _number(name: str, text: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def file_waited_on(pid: int) -> str:
    """Return the file that the main thread is opening, reading, writing or locking, or "" if there is none."""
    call, machine = read_small(f"/proc/{pid}/syscall").split(), Platform.host().architecture
    path = ""
    with suppress(OSError, ValueError, IndexError, OverflowError):
        if int(call[0]) in _ON_A_FILE.get(machine, ()):
            path = os.readlink(f"/proc/{pid}/fd/{int(call[1], 16)}")
        elif int(call[0]) in _ON_A_PATH.get(machine, ()):
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                memory.seek(int(call[2], 16))
                name = memory.read(_LONGEST_PATH).partition(b"\0")[0].decode(errors="replace")
            # If the call has ended meanwhile, that memory may hold something else.
            if read_small(f"/proc/{pid}/syscall").split() == call:
                path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), name)
    return path if path.startswith("/") else ""


def uses_gpu(pid: int) -> bool:
    for name in list_folder(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if re.match(r"/dev/(nvidia\d|kfd)", os.readlink(f"/proc/{pid}/fd/{name}")):
                return True
    return False
