"""The network checks that need no torch: the job's main address, its port, and the interface that NCCL would use."""

import ipaddress
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from envkit.cluster.messages import (
    Connect,
    Connections,
    Done,
    Listen,
    Listening,
    Peer,
    Resolve,
    Resolved,
    StopListening,
)
from envkit.cluster.nodes import abbreviate
from envkit.cluster.quick import as_warning
from envkit.cluster.session import Session, check_report, skipped_report
from envkit.rules import Finding, Fix, Report, Severity
from envkit.rules.shared import MASTER_ADDR_LOCALHOST, MASTER_UNREACHABLE, NCCL_SOCKET_INTERFACE, PORT_IN_USE

_TIMEOUT = 12
_USE_FIRST_NODE = Fix.say('export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)')
_USE_PORT_OF_JOB = Fix.say("export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))")


def check_address(session: Session) -> Report:
    """Check that every node resolves the main address, and not to loopback. This sets `session.main_node`."""
    host = session.options.main_address
    seconds = session.seconds_for_step(_TIMEOUT * 2, share=0.5)
    answers = session.fleet.ask(session.for_all_nodes(Resolve(host)), Resolved, seconds)
    routable = {address for answer in answers.values() for address in answer.addresses if not _is_loopback(address)}
    if owners := [node for node in answers if session.facts[node].interfaces_with(routable)]:
        session.main_node = owners[0]
    elif host in session.options.nodes:
        session.main_node = host
    findings = []
    if unresolved := [node for node, answer in answers.items() if not answer.addresses]:
        error = answers[unresolved[0]].error
        message = f"The main address, {host}, does not resolve on {abbreviate(unresolved)}: {error}."
        findings.append(session.blame(unresolved, MASTER_UNREACHABLE, message, _USE_FIRST_NODE))
    on_loopback = [node for node, answer in answers.items() if answer.addresses and _is_loopback(answer.addresses[0])]
    if on_loopback and len(session.options.nodes) > 1:
        findings.append(_loopback_finding(session, on_loopback, answers[on_loopback[0]].addresses[0]))
    return check_report("address", findings, f"{host} is {min(routable)}" if routable else host)


def _is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return parsed.is_loopback or parsed.is_unspecified


def _loopback_finding(session: Session, nodes: list[str], address: str) -> Finding:
    host = session.options.main_address
    message = f"On {abbreviate(nodes)}, the main address, {host}, resolves to the loopback address {address}."
    main = session.facts.get(session.main_node)
    fix = Fix.export("MASTER_ADDR", main.nccl_address) if main and main.nccl_address else _USE_FIRST_NODE
    # If only the main node resolves the name to loopback, gloo fails but NCCL still works. A GPU job uses NCCL.
    job_would_run = nodes == [session.main_node] and main and main.gpus
    severity: Severity = "warning" if session.options.quick and job_would_run else "error"
    return session.blame(nodes, MASTER_ADDR_LOCALHOST, message, fix, severity)


def check_port(session: Session) -> Report:
    """Check that the job's port is free on the main node, and that every node can connect to it."""
    fleet, main = session.fleet, session.main_node
    host, port = session.options.main_address, session.options.port
    listening = fleet.ask({main: Listen(port)}, Listening, session.seconds_for_step(_TIMEOUT)).get(main)
    if not listening:
        return skipped_report(["port"], f"the main node, {main}, is not answering")
    if listening.port is None:
        message = f"Port {port} cannot be opened on {main}: {listening.error}."
        # The node itself is healthy, so the fix does not offer to exclude it.
        finding = PORT_IN_USE.finding(subject=main, message=message, fix=_USE_PORT_OF_JOB, nodes=(main,))
        return _port_report(session, [finding])
    request = Connect((Peer(main, host, port),))
    answers = fleet.ask(session.for_all_nodes(request), Connections, session.seconds_for_step(_TIMEOUT))
    fleet.ask({main: StopListening()}, Done, session.seconds_for_step(_TIMEOUT))
    findings = []
    if blocked := [node for node, answer in answers.items() if answer.errors]:
        message = f"{abbreviate(blocked)} cannot reach {host}:{port} on {main}: {answers[blocked[0]].errors[main]}."
        fix = Fix.say("set MASTER_PORT to a port that the firewall allows")
        findings.append(session.blame(blocked, MASTER_UNREACHABLE, message, fix))
    if findings:
        return _port_report(session, findings)
    return check_report("port", [], f"{port} is free on {main}, and every node reaches it")


def _port_report(session: Session, findings: list[Finding]) -> Report:
    """Under --quick, a fault with a port that the job may not use is a warning, and the ranks meet at another."""
    if session.options.port_is_given or not session.options.quick:
        return check_report("port", findings)
    main, seconds = session.main_node, session.seconds_for_step(_TIMEOUT)
    if free := session.fleet.ask({main: Listen(0)}, Listening, seconds).get(main):
        session.port = free.port or session.port
        session.fleet.ask({main: StopListening()}, Done, seconds)
    report = skipped_report(["port"], "MASTER_PORT is not set, and the default cannot be used")
    return replace(report, findings=tuple(map(as_warning, findings)))


class _FailedConnection(NamedTuple):
    source: str
    destination: str
    error: str


def check_interface(session: Session) -> Report:
    """Check that each node has an interface for NCCL, and that the nodes can reach each other through it."""
    fleet, facts = session.fleet, session.facts
    addresses = {node: address for node in fleet.alive if (address := facts[node].nccl_address)}
    if without := [node for node in fleet.alive if node not in addresses]:
        message = (
            "NCCL_SOCKET_IFNAME matches no interface that has an IP address. "
            f"On {without[0]}, these interfaces have one: {', '.join(facts[without[0]].addresses)}."
        )
        return check_report("interface", [session.blame(without, NCCL_SOCKET_INTERFACE, message, _ifname_fix(session))])
    listeners = fleet.ask(session.for_all_nodes(Listen(0)), Listening, session.seconds_for_step(_TIMEOUT))
    peers = {node: Peer(node, addresses[node], answer.port) for node, answer in listeners.items() if answer.port}
    failures = _connect_ring(session, list(peers.values()))
    fleet.ask(session.for_all_nodes(StopListening()), Done, session.seconds_for_step(_TIMEOUT))
    findings = []
    if closed := [node for node in listeners if node not in peers]:
        message = (
            f"No TCP port can be opened on {abbreviate(closed)}, and NCCL needs one: {listeners[closed[0]].error}."
        )
        findings.append(session.blame(closed, NCCL_SOCKET_INTERFACE, message))
    if failures:
        findings.append(_unreachable_finding(session, peers, failures))
    if findings and session.options.quick and all(facts[node].interface_is_guess for node in listeners):
        report = skipped_report(["interface"], "the environment has no NCCL, so the job need not use that interface")
        return replace(report, findings=tuple(map(as_warning, findings)))
    names = ", ".join(sorted({str(facts[node].interface) for node in peers}))
    source = "says NCCL" if all(facts[node].asked_nccl for node in peers) else "by NCCL's rules and settings"
    return check_report("interface", findings, f"{names}, {source}")


def _connect_ring(session: Session, ring: list[Peer]) -> list[_FailedConnection]:
    """Have each node connect to both of its neighbours in a ring, and return the connections that failed."""
    requests = {}
    for index, peer in enumerate(ring):
        # In a ring of two, both neighbours are the same node.
        neighbours = dict.fromkeys([ring[index - 1], ring[(index + 1) % len(ring)]])
        requests[peer.node] = Connect(tuple(neighbours))
    answers = session.fleet.ask(requests, Connections, session.seconds_for_step(_TIMEOUT))
    return [
        _FailedConnection(source, destination, error)
        for source, answer in answers.items()
        for destination, error in answer.errors.items()
        # Ignore connections to a node that stopped answering during this check. Its loss is reported separately.
        if destination in answers
    ]


def _unreachable_finding(session: Session, peers: Mapping[str, Peer], failures: list[_FailedConnection]) -> Finding:
    # Find the node to blame by counting each node's failed connections. A failure counts double against its
    # destination, because the destination's interface is more likely to be at fault.
    scores: Counter[str] = Counter()
    for failure in failures:
        scores[failure.source] += 1
        scores[failure.destination] += 2
    highest = max(scores.values())
    culprits = [node for node in peers if scores[node] == highest]
    source, destination, error = next((failure for failure in failures if failure.destination in culprits), failures[0])
    interface = f"{session.facts[destination].interface} ({peers[destination].host})"
    message = f"NCCL would use {interface} on {destination}, which {source} cannot reach: {error}."
    return session.blame(culprits, NCCL_SOCKET_INTERFACE, message, _ifname_fix(session))


def _ifname_fix(session: Session) -> Fix:
    """Return a fix that selects the interface with the main address, through which the nodes already meet."""
    main = session.main_node
    request = Resolve(session.options.main_address)
    if answer := session.fleet.ask({main: request}, Resolved, session.seconds_for_step(_TIMEOUT)).get(main):
        for name in session.facts[main].interfaces_with(set(answer.addresses)):
            if name != "lo":
                return Fix.export("NCCL_SOCKET_IFNAME", name)
    return Fix.say("set NCCL_SOCKET_IFNAME to the interface that connects the nodes")
