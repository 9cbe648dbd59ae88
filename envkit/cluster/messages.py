"""Everything that the coordinator and its agents can send to each other. Each request is followed by its answer."""

from dataclasses import replace

import msgspec

from envkit.host.fabric import Fabric
from envkit.locks.snapshot import Snapshot
from envkit.process import Outcome
from envkit.rules import Clues, Report
from envkit.rules.selection import Selection

# Raise this number when a message changes. A node can run another version of envkit, for example from an image.
PROTOCOL = 3
# A message to this name is for every agent that gets it.
EVERY_NODE = "*"


class Message(msgspec.Struct, frozen=True, tag=True):
    """The name of a subclass is sent with its fields, so renaming one changes the protocol."""


class Hello(Message, frozen=True):
    """Ask which protocol the agent uses."""


class Greeting(Message, frozen=True):
    protocol: int


class Inspect(Message, frozen=True, kw_only=True):
    """Ask the node to run the static checks, and to describe itself. Requests that start a probe must come later."""

    prefix: str | None
    # A pack, in place of a prefix. The node uses its own copy of it.
    pack: str | None = None
    locks: tuple[str, ...]
    selection: Selection
    # Environment variables to set first, for a launcher that does not forward any.
    variables: dict[str, str]


class NodeFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What the coordinator must know about a node to plan the steps between nodes."""

    # The number of GPUs that torch can use. It is 0 with a CPU build of torch.
    gpus: int = 0
    # The number of GPUs that the scheduler has given the agent.
    granted_gpus: int = 0
    # The number of GPUs that the driver shows, and the number that it should show. None means that it was not asked.
    visible_gpus: int | None = None
    expected_gpus: int = 0
    # Which of torch, deepspeed and mpi4py are installed.
    packages: tuple[str, ...] = ()
    mpi_family: str | None = None
    uses_site_mpi: bool = False
    fabric: Fabric | None = None
    # The IP addresses of each network interface.
    addresses: dict[str, list[str]] = {}
    # The interface that NCCL would choose, and the address at which NCCL on the other nodes would contact this node.
    interface: str | None = None
    nccl_address: str | None = None
    # The real libnccl named the interface. Otherwise envkit applied NCCL's rules to its settings.
    asked_nccl: bool = False
    # The environment has no NCCL, and no setting names an interface. So the job need not use this one at all.
    interface_is_guess: bool = False

    def interfaces_with(self, addresses: set[str]) -> list[str]:
        """Return the interfaces that have one of these IP addresses."""
        return [name for name, own in self.addresses.items() if addresses.intersection(own)]


class Inspection(Message, frozen=True, kw_only=True):
    report: Report
    snapshot: Snapshot
    facts: NodeFacts


class RunSmoke(Message, frozen=True, kw_only=True):
    """Ask the node to run smoke tests on its own, for at most this many seconds."""

    checks: tuple[str, ...]
    seconds: float
    build_ops: bool
    require_gpu: bool
    nvme_dir: str | None
    # If false, a probe that runs out of time has not been reached, and has not failed.
    timeouts_fail: bool = True


class SmokeResult(Message, frozen=True):
    report: Report


class Resolve(Message, frozen=True):
    """Ask the node to look up a host name."""

    host: str


class Resolved(Message, frozen=True):
    """If there is no address, `error` says why."""

    addresses: tuple[str, ...]
    error: str = ""


class Listen(Message, frozen=True):
    """Ask the node to accept TCP connections. Port 0 means any free port."""

    port: int


class Listening(Message, frozen=True):
    """If there is no port, `error` says why."""

    port: int | None
    error: str = ""


class StopListening(Message, frozen=True):
    """Ask the node to close every port that `Listen` opened."""


class Done(Message, frozen=True):
    """The answer to a request that has no result."""


class Peer(msgspec.Struct, frozen=True):
    """Another node, and where it listens."""

    node: str
    host: str
    port: int


class Connect(Message, frozen=True):
    """Ask the node to open a TCP connection to each peer."""

    peers: tuple[Peer, ...]


class Connections(Message, frozen=True):
    # The reason for each peer that was not reached, by the peer's node name.
    errors: dict[str, str]


class RunRanks(Message, frozen=True, kw_only=True):
    """Ask the node to run its ranks of a probe that spans several nodes."""

    script: str
    checks: tuple[str, ...]
    first_rank: int
    rank_count: int
    variables: dict[str, str]
    seconds: float


class RanksResult(Message, frozen=True):
    outcome: Outcome
    # The networks that NCCL logged as in use, such as "IB" or "Socket".
    transports: tuple[str, ...] = ()


class RequestFailed(Message, frozen=True):
    """The answer to any request that the agent could not carry out, for example because the prefix is missing."""

    error: str
    # The environment is not there, so the job would fail on this node too.
    lacks_environment: bool = False


# The agent answers `Hello` itself, and passes each task to its handler.
Task = Inspect | RunSmoke | Resolve | Listen | StopListening | Connect | RunRanks
Request = Hello | Task
Answer = Greeting | Inspection | SmokeResult | Resolved | Listening | Done | Connections | RanksResult | RequestFailed


class Call(Message, frozen=True):
    """A request, with the number of its round. The coordinator uses the number to ignore late replies."""

    round: int
    request: Request


class Cancel(Message, frozen=True):
    """Tell the agent to stop the ranks of this round, and to reply with their output so far."""

    round: int


class Reply(Message, frozen=True):
    round: int
    answer: Answer


class Heartbeat(Message, frozen=True):
    """An agent sends this every second, so that the coordinator can tell a busy node from a dead one."""


class Exited(Message, frozen=True):
    """The agent's process has ended, or could not start. The shell around it sends this."""


ToAgent = Call | Cancel
FromAgent = Reply | Heartbeat | Exited


def for_sending(report: Report) -> Report:
    """Return the report with no secrets and no clues. Its fixes keep their steps, so the coordinator can add more."""
    findings = tuple(replace(finding, clues=Clues()) for finding in report.findings)
    return replace(report, findings=findings).without_secrets()
