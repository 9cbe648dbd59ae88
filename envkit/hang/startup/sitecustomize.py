"""Lets `envkit run --watch` read this process's stack, also where the system forbids tracing.

The watcher puts this folder on PYTHONPATH, so Python runs this file as it starts. The file runs in the job's Python,
which may be old, and imports nothing of envkit's. Its thread sleeps until it is asked for something.
"""

import _thread
import json
import os
import socket
import struct
import sys

_PR_SET_PTRACER = 0x59616D61
_listeners = []  # type: list[socket.socket]


def _answer(request, main_thread):
    # type: (str, int) -> object
    if request == "stack":
        frames = []
        frame = sys._current_frames().get(main_thread)
        while frame:
            name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
            frames.append([name, frame.f_code.co_filename, frame.f_lineno or 0])
            frame = frame.f_back
        return frames
    # The request is the name of a file for the flight recorder's dump.
    c10d = sys.modules["torch"]._C._distributed_c10d
    functions = [getattr(c10d, name) for name in ("_dump_nccl_trace", "_dump_fr_trace") if hasattr(c10d, name)]
    # NCCL and gloo have a recorder each. The one that is not in use is nearly empty.
    data = max((function() for function in functions), key=len)
    with open(request + ".partial", "wb") as stream:
        stream.write(data)
    os.replace(request + ".partial", request)
    return True


def _serve(listener, main_thread):
    # type: (socket.socket, int) -> None
    import signal

    # The job's signals must go to its own threads.
    signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    while True:
        try:
            connection = listener.accept()[0]
        except OSError:
            return
        try:
            with connection:
                connection.settimeout(5)
                user = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
                request = connection.recv(8192)
                if user == os.getuid() and request.endswith(b"\0"):
                    answer = _answer(os.fsdecode(request[:-1]), main_thread)
                    connection.sendall(json.dumps(answer).encode(), socket.MSG_NOSIGNAL)
        except Exception:  # Nothing that goes wrong here may reach the job.
            pass


def _start():
    # type: () -> None
    watcher = os.environ.get("ENVKIT_WATCHER", "")
    try:
        while _listeners:
            _listeners.pop().close()
        listener = socket.socket(socket.AF_UNIX)
        _listeners.append(listener)
        listener.bind(f"\0envkit-{watcher}-{os.getpid()}")
        listener.listen(8)
        _thread.start_new_thread(_serve, (listener, _thread.get_ident()))
        if os.path.exists("/proc/sys/kernel/yama"):
            import ctypes

            # Yama lets only an ancestor trace a process. This lets the watcher's py-spy do so too.
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(watcher.partition("-")[0])), 0, 0, 0)
    except Exception:  # Nothing that goes wrong here may reach the job.
        pass


def _run_the_environments_own():
    # type: () -> None
    """Run the sitecustomize that this file hides, if there is one."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != folder]
    ours = sys.modules["envkit_watcher"] = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if "ENVKIT_WATCHER" in os.environ:
    _start()
    os.register_at_fork(after_in_child=_start)
_run_the_environments_own()
