"""`envkit node`, the hidden command that `envkit cluster` starts on each node."""

import contextlib
import logging
import os
import re
import socket
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from envkit import process
from envkit.build.pack.copies import local_copy
from envkit.checks.facts import Facts
from envkit.checks.snapshots.taking import take_snapshot
from envkit.cluster.agent import serve
from envkit.cluster.describing import describe_node
from envkit.cluster.launchers import NAME_FROM_SLURM
from envkit.cluster.messages import (
    Answer,
    Connect,
    Connections,
    Done,
    Inspect,
    Inspection,
    Listen,
    Listening,
    NodeFacts,
    Peer,
    RanksResult,
    RequestFailed,
    Resolve,
    Resolved,
    RunRanks,
    RunSmoke,
    SmokeResult,
    StopListening,
    Task,
    for_sending,
)
from envkit.commands.diff import compare
from envkit.commands.doctor import examine
from envkit.commands.smoke import run_probes
from envkit.environment.target import Target, find_target
from envkit.errors import InputError
from envkit.locks.discovery import strongest_set
from envkit.locks.model import Choice
from envkit.locks.pack_file import read_pack
from envkit.parallel import thread_map
from envkit.rules.selection import Selection
from envkit.smoke.events import condensed
from envkit.smoke.extended import ExtendedTestOptions
from envkit.smoke.launch import PROBE_FOLDER, probe_variables, spawn_command
from envkit.smoke.runner import SmokeOptions

logger = logging.getLogger(__name__)
_CONNECT_TIMEOUT = 3
_NCCL_TRANSPORT = re.compile(r"NCCL INFO Using network (\S.*)")


def run_agent(name: str, lifetime: float) -> NoReturn:
    """Answer the coordinator's requests, for at most `lifetime` seconds."""
    if name == NAME_FROM_SLURM:
        name = os.environ.get("SLURMD_NODENAME", name)
    serve(name, lifetime, Node(name).handle)


def become_mpi_rank(prefix: str | None, pack: str | None, world_size: int) -> NoReturn:
    """Replace this process with the MPI probe, which so inherits the launcher's variables and open files."""
    os.environ["ENVKIT_WORLD_SIZE"] = str(world_size)
    facts = Facts(_target(prefix, pack))
    python = str(facts.target.python)
    os.execve(python, [python, "-B", str(PROBE_FOLDER / "probe_mpi.py"), "mpi.world"], facts.variables)


class Node:
    """Carries out the coordinator's requests on this node."""

    # `Inspect` sets these. The coordinator sends that request before all others.
    _facts: Facts
    _described: NodeFacts

    def __init__(self, name: str) -> None:
        self._name = name
        self._listeners: list[socket.socket] = []

    def handle(self, task: Task, cancelled: threading.Event) -> Answer:
        match task:
            case Inspect():
                return self._inspect(task)
            case RunSmoke():
                return self._run_smoke(task)
            case RunRanks():
                return self._run_ranks(task, cancelled)
            case Resolve():
                return _resolve(task.host)
            case Listen():
                return self._listen(task.port)
            case StopListening():
                return self._stop_listening()
            case Connect():
                return _connect(task.peers)

    def _inspect(self, task: Inspect) -> Inspection | RequestFailed:
        os.environ.update(task.variables)
        try:
            facts = self._facts = Facts(_target(task.prefix, task.pack))
        except InputError as error:
            return RequestFailed(str(error), lacks_environment=True)
        if locks := task.locks or _own_locks(facts):
            report = compare(facts, locks, None, Choice(), task.selection)
        else:
            report = examine(facts, task.selection)
        self._described = describe_node(facts)
        return Inspection(report=for_sending(report), snapshot=take_snapshot(facts), facts=self._described)

    def _run_smoke(self, task: RunSmoke) -> SmokeResult:
        options = SmokeOptions(
            selection=Selection(only=task.checks),
            build_ops=task.build_ops,
            require_gpu=task.require_gpu,
            # The coordinator has already chosen the checks, so no extended test is left out here.
            deeper=ExtendedTestOptions(thorough=True, nvme_dir=task.nvme_dir),
            deadline=time.monotonic() + task.seconds,
            timeouts_fail=task.timeouts_fail,
        )
        return SmokeResult(for_sending(run_probes(self._facts, options)))

    def _run_ranks(self, task: RunRanks, cancelled: threading.Event) -> RanksResult:
        python = self._facts.target.python
        with tempfile.TemporaryDirectory(prefix="envkit-", ignore_cleanup_errors=True) as scratch:
            variables = probe_variables(self._facts.variables, Path(scratch)) | task.variables
            # NCCL names its transport only in its log, so that log must be in the probe's output.
            variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": "/dev/stdout"}
            if (interface := self._described.interface) and not self._described.interface_is_guess:
                # With no GPU, the probe uses gloo in place of NCCL. It should test the interface that NCCL would use.
                variables.setdefault("GLOO_SOCKET_IFNAME", interface)
            outcome = process.run(
                spawn_command(python, task.script, task.checks, task.first_rank, task.rank_count),
                timeout=task.seconds,
                env=variables,
                cwd=scratch,
                may_daemonize=True,
                stop=cancelled,
            )
        transports = tuple(sorted(set(_NCCL_TRANSPORT.findall(outcome.output))))
        return RanksResult(replace(outcome, output=condensed(outcome.output)), transports)

    def _listen(self, port: int) -> Listening:
        has_ipv6 = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        try:
            listener = socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=has_ipv6)
        except OSError as error:
            return Listening(port=None, error=os.strerror(error.errno or 0))
        self._listeners.append(listener)
        threading.Thread(target=self._send_name_to_callers, args=(listener,), daemon=True).start()
        return Listening(port=listener.getsockname()[1])

    def _send_name_to_callers(self, listener: socket.socket) -> None:
        """Send this node's name to whoever connects, until the listener is closed. Nothing is read from the caller."""
        with contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection, contextlib.suppress(OSError):
                    connection.sendall(self._name.encode())

    def _stop_listening(self) -> Done:
        while self._listeners:
            with self._listeners.pop() as listener:
                # Closing alone would not wake the thread that waits in accept().
                listener.shutdown(socket.SHUT_RDWR)
        return Done()


def _target(prefix: str | None, pack: str | None) -> Target:
    return find_target(local_copy(read_pack(Path(pack)), logger.info) if pack else prefix)


def _own_locks(facts: Facts) -> tuple[str, ...]:
    """Return the lock that an image names in ENVKIT_LOCK, or else the one that `sync` recorded, if there is one."""
    if named := os.environ.get("ENVKIT_LOCK"):
        return (named,)
    return tuple(map(str, strongest_set(facts.target.state_folder)))


def _resolve(host: str) -> Resolved:
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        return Resolved(addresses=(), error=error.strerror or str(error))
    except UnicodeError as error:
        return Resolved(addresses=(), error=str(error))
    return Resolved(addresses=tuple(dict.fromkeys(str(socket_address[0]) for *_, socket_address in entries)))


def _connect(peers: tuple[Peer, ...]) -> Connections:
    errors = thread_map(_connection_error, peers)
    return Connections({peer.node: error for peer, error in zip(peers, errors, strict=True) if error})


def _connection_error(peer: Peer) -> str | None:
    """Return why the peer cannot be reached, or None if it answers with its own name."""
    try:
        with socket.create_connection((peer.host, peer.port), _CONNECT_TIMEOUT) as connection:
            return None if connection.recv(300) == peer.node.encode() else "another machine answers at that address"
    except OSError as error:
        return error.strerror or "timed out"
