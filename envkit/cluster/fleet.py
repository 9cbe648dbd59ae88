"""The coordinator's connections to its agents. Requests go out in rounds, and a node that fails is not asked again."""

import contextlib
import logging
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec

from envkit import process
from envkit.cluster.launchers import NAME_FROM_SLURM, AgentLauncher
from envkit.cluster.liveness import dead_nodes
from envkit.cluster.losses import Loss, LossCause
from envkit.cluster.messages import (
    EVERY_NODE,
    PROTOCOL,
    Answer,
    Call,
    Cancel,
    Exited,
    Greeting,
    Hello,
    Reply,
    Request,
    RequestFailed,
    ToAgent,
)
from envkit.cluster.wire import Packet, Unpacker, pack

logger = logging.getLogger(__name__)
AnswerT = TypeVar("AnswerT", bound=Answer)

# A node is lost after this many seconds without a heartbeat.
_MAX_SILENCE = 10
# After one node's ranks fail, the other nodes get this many seconds to report their own errors.
_CANCEL_DELAY = 4
_POLL_INTERVAL = 0.05


@dataclass(kw_only=True, eq=False)
class _Link:
    """One running launcher, such as one ssh or one srun step, and the nodes whose agents it started."""

    nodes: Sequence[str]
    child: "subprocess.Popen[bytes]"
    unpacker: Unpacker = field(default_factory=Unpacker)
    # The data waiting to be written to the launcher's standard input. Putting None in the queue closes that input.
    outbox: "queue.SimpleQueue[bytes | None]" = field(default_factory=queue.SimpleQueue)


class Fleet:
    """The agents on all nodes. Each agent exits on its own after `lifetime` seconds."""

    def __init__(self, launcher: AgentLauncher, nodes: Sequence[str], lifetime: float) -> None:
        self._launcher = launcher
        self._nodes = nodes
        self._lifetime = lifetime
        # None in place of a packet means that the link's output has ended.
        self._inbox: queue.SimpleQueue[tuple[_Link, Packet | None]] = queue.SimpleQueue()
        self._links: list[_Link] = []
        self._link_of: dict[str, _Link] = {}
        self._last_heard: dict[str, float] = {}
        self._round = 0
        self.lost: dict[str, Loss] = {}

    @property
    def alive(self) -> list[str]:
        return [node for node in self._nodes if node not in self.lost]

    def start(self, timeout: float, ping_timeout: float) -> None:
        """Start an agent on each node, and wait until each has answered or is lost."""
        self._start_on(self._nodes, timeout)
        self.examine_losses(ping_timeout)
        # One dead node ends the whole srun step. The others then start again, together.
        survivors = [node for node in self._nodes if not (node in self.lost and self.lost[node].is_dead)]
        if self._launcher.kind == "srun" and survivors and len(survivors) < len(self._nodes):
            self.close()
            for node in survivors:
                self.lost.pop(node, None)
                self._last_heard.pop(node, None)
            self._start_on(survivors, timeout / 2)

    def examine_losses(self, timeout: float) -> None:
        """Find out which of the newly lost nodes are dead, and which were only slow or could not run envkit."""
        answered = (LossCause.OTHER_VERSION, LossCause.REQUEST_FAILED, LossCause.NO_ENVIRONMENT)
        suspects = [node for node, loss in self.lost.items() if loss.is_dead is None and loss.cause not in answered]
        dead = dead_nodes(self._launcher, suspects, self.alive[:1], timeout) if suspects else ()
        for node in suspects:
            self.lost[node] = replace(self.lost[node], is_dead=node in dead)

    def ask(
        self,
        requests: Mapping[str, Request],
        expected: type[AnswerT],
        timeout: float,
        is_failure: Callable[[AnswerT], bool] | None = None,
    ) -> dict[str, AnswerT]:
        """Send each node its request, and return the answers by node. A node with no answer is put in `lost`.

        Pass `is_failure` if the nodes wait for each other. One failure or loss then cancels the other nodes' work.
        """
        self._round += 1
        waiting = {node for node in requests if node not in self.lost}
        self._send_requests({node: requests[node] for node in waiting})
        answers: dict[str, AnswerT] = {}
        started, lost_before = time.monotonic(), len(self.lost)
        failed_at: float | None = None
        is_cancelled = False
        while waiting:
            answers |= self._receive(expected)
            self._lose_overdue(waiting - answers.keys(), started, timeout)
            waiting = waiting - answers.keys() - self.lost.keys()
            if not is_failure or is_cancelled:
                continue
            if failed_at is None and (len(self.lost) > lost_before or any(map(is_failure, answers.values()))):
                failed_at = time.monotonic()
            if failed_at is not None and time.monotonic() > failed_at + _CANCEL_DELAY:
                for node in waiting:
                    self._send(node, Cancel(self._round))
                is_cancelled = True
        seconds = time.monotonic() - started
        logger.debug("%d of %d nodes sent %s in %.1f s", len(answers), len(requests), expected.__name__, seconds)
        return {node: answers[node] for node in requests if node in answers and node not in self.lost}

    def close(self) -> None:
        """Close each agent's input, which makes it exit. Then stop the launchers that still run."""
        for link in self._links:
            link.outbox.put(None)
        process.end_all([link.child for link in self._links], patience=3)

    def _start_on(self, all_nodes: Sequence[str], timeout: float) -> None:
        for nodes in self._launcher.batches(all_nodes):
            name = nodes[0] if len(nodes) == 1 else NAME_FROM_SLURM
            command = self._launcher.command(nodes, "node", name, f"--lifetime={self._lifetime:.0f}")
            link = _Link(nodes=nodes, child=process.spawn_piped(command, self._launcher.variables))
            self._links.append(link)
            self._link_of |= dict.fromkeys(nodes, link)
            for work in (self._read_output, self._write_input):
                threading.Thread(target=work, args=(link,), daemon=True).start()
        greetings = self.ask(dict.fromkeys(all_nodes, Hello()), Greeting, timeout)
        for node, greeting in greetings.items():
            if greeting.protocol != PROTOCOL:
                self._lose(node, LossCause.OTHER_VERSION)

    def _read_output(self, link: _Link) -> None:
        assert link.child.stdout
        with link.child.stdout as stream:
            while line := stream.readline(2**16):
                if packet := link.unpacker.feed(line):
                    self._inbox.put((link, packet))
        self._inbox.put((link, None))

    def _write_input(self, link: _Link) -> None:
        """Write the link's outbox to its launcher. This runs in a thread, because a write to a hung node can block."""
        assert link.child.stdin
        with contextlib.suppress(OSError), link.child.stdin as stream:
            while data := link.outbox.get():
                stream.write(data)
                stream.flush()

    def _send_requests(self, requests: Mapping[str, Request]) -> None:
        for link in dict.fromkeys(self._link_of[node] for node in requests):
            first = requests.get(link.nodes[0])
            # srun copies its input to every task. On a thousand nodes, a copy for each would be a million messages.
            if first and len(link.nodes) > 1 and all(requests.get(node) == first for node in link.nodes):
                link.outbox.put(b"".join(pack(EVERY_NODE, Call(self._round, first))))
                continue
            for node in filter(requests.__contains__, link.nodes):
                self._send(node, Call(self._round, requests[node]))

    def _send(self, node: str, message: ToAgent) -> None:
        self._link_of[node].outbox.put(b"".join(pack(node, message)))

    def _receive(self, expected: type[AnswerT]) -> dict[str, AnswerT]:
        """Empty the inbox, and return the answers of the current round that were in it."""
        answers = {}
        until = time.monotonic() + _POLL_INTERVAL
        with contextlib.suppress(queue.Empty):
            while time.monotonic() < until or not self._inbox.empty():
                link, packet = self._inbox.get(timeout=_POLL_INTERVAL)
                if packet is None:
                    self._lose_link(link)
                elif self._link_of.get(packet.node) is link and (answer := self._read_packet(packet, expected)):
                    answers[packet.node] = answer
        return answers

    def _read_packet(self, packet: Packet, expected: type[AnswerT]) -> AnswerT | None:
        """Return the answer in a packet, if it has one for this round. Lose a node that sends anything unusable."""
        node = packet.node
        try:
            message = packet.decode_for_coordinator()
        except msgspec.ValidationError as error:
            logger.debug("cannot decode a message from %s: %s", node, error)
            self._lose(node, LossCause.OTHER_VERSION)
            return None
        if isinstance(message, Exited):
            self._lose(node, LossCause.EXITED if node in self._last_heard else LossCause.START_FAILED)
            return None
        self._last_heard[node] = time.monotonic()
        if not isinstance(message, Reply) or message.round != self._round:
            return None
        if isinstance(message.answer, expected):
            return message.answer
        if isinstance(message.answer, RequestFailed):
            cause = LossCause.NO_ENVIRONMENT if message.answer.lacks_environment else LossCause.REQUEST_FAILED
            self._lose(node, cause, message.answer.error)
        else:
            self._lose(node, LossCause.OTHER_VERSION)
        return None

    def _lose_link(self, link: _Link) -> None:
        never_started = LossCause.STEP_FAILED if self._launcher.kind == "srun" else LossCause.START_FAILED
        for node in link.nodes:
            # Skip a node that `start` has since retried over a newer link. The end of the old link does not affect it.
            if self._link_of[node] is link:
                self._lose(node, LossCause.EXITED if node in self._last_heard else never_started)

    def _lose_overdue(self, nodes: set[str], started: float, timeout: float) -> None:
        now = time.monotonic()
        for node in nodes:
            if now > started + timeout:
                self._lose(node, LossCause.TIMED_OUT, f"{timeout:.0f} s")
            elif node in self._last_heard and now > max(self._last_heard[node], started) + _MAX_SILENCE:
                self._lose(node, LossCause.SILENT)

    def _lose(self, node: str, cause: LossCause, detail: str = "") -> None:
        """Record that a node is lost. The first cause is kept."""
        if node in self.lost:
            return
        logger.info("lost %s: %s %s", node, cause.name, detail)
        last_lines = process.last_lines(self._link_of[node].unpacker.other_output(), 3)
        self.lost[node] = Loss(cause=cause, detail=detail, last_lines=last_lines)
