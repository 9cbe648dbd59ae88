"""What runs on each node for the length of one check. It listens only to its standard input."""

import os
import queue
import signal
import sys
import threading
import time
from typing import Any

from envkit.cluster.wire import PROTOCOL, Unpacker, pack
from envkit.errors import EnvkitError


def serve(name: str, lifetime: float) -> None:
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    stop, speaking, main_thread = threading.Event(), threading.Lock(), threading.get_ident()
    current_round = 0

    def say(message: dict[str, Any]) -> None:
        with speaking:
            for line in pack(name, message):
                os.write(1, line)

    def leave() -> None:
        # As a signal, so that the task in hand ends its children on the way out.
        signal.pthread_kill(main_thread, signal.SIGTERM)

    def listen() -> None:
        unpacker = Unpacker()
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            for line in stream:
                node, message = unpacker.feed(line) or ("", {})
                if node == name and "task" in message:
                    requests.put(message)
                elif node == name and message.get("stop") == current_round:
                    stop.set()
        leave()

    def beat() -> None:
        end = time.monotonic() + lifetime
        try:
            while time.monotonic() < end:
                say({})
                time.sleep(1)
        except OSError:
            pass  # The coordinator is gone.
        leave()

    from envkit.cluster.tasks import Tasks

    tasks = Tasks(name, stop)
    for work in (listen, beat):
        threading.Thread(target=work, daemon=True).start()
    while request := requests.get():
        stop.clear()
        current_round = request["round"]
        try:
            is_hello = request["task"] == "hello"
            answer = {"protocol": PROTOCOL} if is_hello else getattr(tasks, request["task"])(**request["arguments"])
        except (EnvkitError, OSError) as error:
            answer = {"error": str(error)}
        say({"round": current_round, "answer": answer})
