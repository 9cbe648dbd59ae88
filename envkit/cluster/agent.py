"""The agent, which runs on each node during one `envkit cluster`. It takes requests only from its standard input."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from envkit.cluster.messages import (
    EVERY_NODE,
    PROTOCOL,
    Answer,
    Call,
    FromAgent,
    Greeting,
    Heartbeat,
    Hello,
    Reply,
    Request,
    RequestFailed,
    Task,
)
from envkit.cluster.wire import Unpacker, pack
from envkit.errors import EnvkitError

# A handler carries out one task. The event is set when the coordinator cancels that task.
Handler = Callable[[Task, threading.Event], Answer]


def serve(name: str, lifetime: float, handler: Handler) -> NoReturn:
    """Answer the requests for this node. Send SIGTERM to this thread when the input ends or the lifetime is over."""
    _Agent(name, lifetime, handler).run()


class _Agent:
    def __init__(self, name: str, lifetime: float, handler: Handler) -> None:
        self._name = name
        self._deadline = time.monotonic() + lifetime
        self._handler = handler
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._round = 0
        self._cancelled = threading.Event()
        self._output_lock = threading.Lock()
        self._main_thread = threading.get_ident()

    def run(self) -> NoReturn:
        for work in (self._read_input, self._send_heartbeats):
            threading.Thread(target=work, daemon=True).start()
        while True:
            call = self._calls.get()
            self._cancelled.clear()
            self._round = call.round
            self._send(Reply(call.round, self._answer(call.request)))

    def _answer(self, request: Request) -> Answer:
        if isinstance(request, Hello):
            return Greeting(PROTOCOL)
        try:
            return self._handler(request, self._cancelled)
        except (EnvkitError, OSError) as error:
            return RequestFailed(str(error))

    def _send(self, message: FromAgent) -> None:
        with self._output_lock:
            # One write for each line, so that a launcher does not mix it with another task's output.
            for line in pack(self._name, message):
                os.write(1, line)

    def _read_input(self) -> None:
        unpacker = Unpacker()
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            for line in stream:
                packet = unpacker.feed(line)
                # srun copies its input to every task of a step, so the messages for other nodes arrive here too.
                if not packet or packet.node not in (self._name, EVERY_NODE):
                    continue
                try:
                    message = packet.decode_for_agent()
                except msgspec.ValidationError:
                    # The message comes from another version of envkit, so ignore it. The coordinator gets no reply, and
                    # then reports this node.
                    continue
                if isinstance(message, Call):
                    self._calls.put(message)
                elif message.round == self._round:
                    self._cancelled.set()
        self._shut_down()

    def _send_heartbeats(self) -> None:
        # A write fails when the coordinator has exited.
        with contextlib.suppress(OSError):
            while time.monotonic() < self._deadline:
                self._send(Heartbeat())
                time.sleep(1)
        self._shut_down()

    def _shut_down(self) -> None:
        # The command line turns SIGTERM into SystemExit, so a running task stops its child processes as it unwinds.
        signal.pthread_kill(self._main_thread, signal.SIGTERM)
