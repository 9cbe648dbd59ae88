"""The coordinator's steps, with stand-in nodes. Their answers pass through the real wire format."""

import json
from dataclasses import dataclass, field

import pytest

from envkit import site_file
from envkit.checks.files.damage import FILE_ALTERED
from envkit.cluster import messages, wire
from envkit.cluster.collectives import FABRIC_CHECKS
from envkit.cluster.launchers import AgentLauncher
from envkit.cluster.losses import Loss, LossCause
from envkit.cluster.runner import run_steps
from envkit.cluster.session import ClusterOptions, Session
from envkit.host.fabric import Fabric
from envkit.locks.snapshot import Entry, Snapshot
from envkit.process import Outcome
from envkit.rules import Check, Clues, Fix, Report, Topic, TopicKind
from envkit.rules.selection import Selection
from envkit.rules.shared import MIXED_MPI, PACKAGE_MISSING, SYMBOL_UNDEFINED

EMPTY = Report(command="stand-in")


@dataclass(kw_only=True)
class StandInNode:
    static: Report = EMPTY
    smoke: Report = EMPTY
    packages: tuple[Entry, ...] = ()
    fabric: Fabric | None = None
    # The GPUs that the job has on the node, those that the agent got, and those that the driver shows.
    gpus: tuple[int, int, int] = (0, 0, 0)
    outcome: dict = field(default_factory=dict)
    transport: str = "IB"
    can_listen: bool = True
    # The check of the fabric probe at which this node's rank gives a wrong result.
    wrong_at: str | None = None

    def answer(self, request, address):
        match request:
            case messages.Inspect():
                return messages.Inspection(
                    report=messages.for_sending(self.static),
                    snapshot=Snapshot(platform="linux-64", python="3.11", packages=self.packages),
                    facts=messages.NodeFacts(
                        packages=("torch",),
                        fabric=self.fabric,
                        granted_gpus=self.gpus[1],
                        expected_gpus=self.gpus[1],
                        visible_gpus=self.gpus[2],
                        nccl_address=address,
                        addresses={"eth0": [address]},
                        interface="eth0",
                    ),
                )
            case messages.RunSmoke():
                return messages.SmokeResult(messages.for_sending(self.smoke))
            case messages.Resolve():
                return messages.Resolved(("192.0.2.1",))
            case messages.Listen():
                return messages.Listening(4000) if self.can_listen else messages.Listening(None, "Permission denied")
            case messages.Connect():
                return messages.Connections({})
            case messages.StopListening():
                return messages.Done()
            case messages.RunRanks():
                ranks = range(request.first_rank, request.first_rank + request.rank_count)
                output = "\n".join(self.event_line(rank, check) for rank in ranks for check in request.checks)
                outcome = Outcome(**{"status": 1 if self.wrong_at else 0, "output": output, **self.outcome})
                return messages.RanksResult(outcome, (self.transport,))

    def event_line(self, rank, check):
        event = {"event": "passed", "rank": rank, "check": check, "seconds": 1, "gpu": False, "detail": "done"}
        if check == self.wrong_at:
            event |= {"event": "failed", "rule": "wrong-result"}
        return f"@@envkit {json.dumps(event)}"


@dataclass
class StandInFleet:
    nodes: dict[str, StandInNode]
    lost: dict = field(default_factory=dict)

    @property
    def alive(self):
        return [name for name in self.nodes if name not in self.lost]

    def examine_losses(self, timeout):
        for name, loss in self.lost.items():
            assert loss.is_dead is not None, name

    def ask(self, requests, expected, timeout, is_failure=None):
        answers = {}
        for name, request in requests.items():
            received = send(name, messages.Call(1, request)).decode_for_agent().request
            answer = self.nodes[name].answer(received, f"192.0.2.{name[1:]}")
            answers[name] = send(name, messages.Reply(1, answer)).decode_for_coordinator().answer
            assert isinstance(answers[name], expected)
        return answers


def send(name, message):
    (packet,) = filter(None, map(wire.Unpacker().feed, wire.pack(name, message)))
    return packet


def check_cluster(*nodes, quick=False, lost=(), **settings):
    """Return the report for these nodes, which are named n1, n2 and so on."""
    fleet = StandInFleet({f"n{number}": node for number, node in enumerate(nodes, 1)}, dict(lost))
    options = ClusterOptions(
        nodes=list(fleet.nodes),
        selection=Selection(),
        main_address="n1",
        port=29500,
        quick=quick,
        time_limit=600,
        **settings,
    )
    gpus = {name: node.gpus[0] for name, node in fleet.nodes.items()}
    launcher = AgentLauncher(kind="srun", program="srun", variables={}, envkit_command=("envkit",), gpus=gpus)
    return run_steps(Session(options=options, launcher=launcher, fleet=fleet)).finished()


def raising(rule, severity="error", *, checks, **fields):
    """Return a node's report, in which these checks raise one finding."""
    status = "failed" if severity == "error" else "passed"
    finding = rule.finding(severity=severity, subject=checks[0], message="Something is wrong.", **fields)
    return Report(
        command="stand-in", checks=tuple(Check(name=name, status=status) for name in checks), findings=(finding,)
    )


def errors(report):
    return [(finding.rule, finding.nodes) for finding in report.findings if finding.severity == "error"]


def test_healthy_nodes_pass():
    report = check_cluster(StandInNode(), StandInNode())
    passed = [check.name for check in report.checks if check.status == "passed"]
    assert passed == ["nodes", "address", "port", "interface", *FABRIC_CHECKS]
    assert (report.ok, report.findings, report.gpu_tested) == (True, (), False)


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("warned", [["n1"], ["n2"], ["n1", "n2"]])
def test_a_failed_probe_fails_the_cluster_although_a_warning_has_its_rule(warned, quick):
    warning = raising(MIXED_MPI, "warning", checks=["linking"])
    first = StandInNode(static=warning if "n1" in warned else EMPTY)
    second = StandInNode(static=warning if "n2" in warned else EMPTY, smoke=raising(MIXED_MPI, checks=["torch.import"]))
    report = check_cluster(first, second, quick=quick)
    assert (report.ok, errors(report)) == (False, [("mixed-mpi", ("n2",))])


def test_an_error_on_one_node_does_not_hide_the_same_error_on_another():
    first = StandInNode(static=raising(MIXED_MPI, checks=["linking"]))
    second = StandInNode(smoke=raising(MIXED_MPI, checks=["mpi.alone"]))
    assert errors(check_cluster(first, second)) == [("mixed-mpi", ("n1",)), ("mixed-mpi", ("n2",))]


def test_quick_lowers_drift_to_a_warning_unless_it_fails_a_probe():
    drift = raising(FILE_ALTERED, checks=["files"])
    assert errors(check_cluster(StandInNode(static=drift))) == [("file-altered", ("n1",))]
    assert check_cluster(StandInNode(static=drift), quick=True).ok
    failing = StandInNode(static=drift, smoke=raising(FILE_ALTERED, checks=["torch.import"]))
    assert errors(check_cluster(failing, quick=True)) == [("file-altered", ("n1",))]


@pytest.mark.parametrize(("subject", "ok"), [("torch", False), ("flash-attn", True)])
def test_quick_needs_no_probe_only_if_torch_itself_cannot_load(subject, ok):
    static = raising(SYMBOL_UNDEFINED, checks=[subject])
    assert check_cluster(StandInNode(static=static), quick=True).ok == ok


def test_quick_fails_on_a_broken_mpi_only_if_the_job_uses_mpi():
    node = StandInNode(smoke=raising(MIXED_MPI, checks=["mpi.alone"]))
    assert check_cluster(node, quick=True).ok
    assert not check_cluster(node, quick=True, pmi="pmix").ok


@pytest.mark.parametrize("minor", [False, True])
def test_quick_accepts_only_a_minor_missing_package(minor):
    node = StandInNode(static=raising(PACKAGE_MISSING, checks=["packages"], minor=minor))
    assert check_cluster(node, quick=True).ok == minor


@pytest.mark.parametrize(("package", "ok"), [("einops", True), ("torch", False)])
def test_quick_accepts_only_a_minor_difference_between_nodes(package, ok):
    nodes = [StandInNode(packages=(Entry("pip", package, version),)) for version in ("1", "2")]
    assert check_cluster(*nodes, quick=True).ok == ok
    assert errors(check_cluster(*nodes)) == [("nodes-differ", ("n2",))]


def warnings(report):
    return [finding.rule for finding in report.findings if finding.severity == "warning"]


def test_ranks_that_run_out_of_time_are_not_reached_under_quick():
    slow = StandInNode(outcome={"status": -15, "output": "", "timed_out": True, "seconds": 175})
    # These ranks fail only because those of the slow node are stopped.
    cut_off = StandInNode(outcome={"status": 1, "output": "Connection reset by peer", "seconds": 174.5})
    report = check_cluster(cut_off, slow, quick=True)
    assert (report.ok, warnings(report)) == (True, ["check-not-reached"])
    assert [check.name for check in report.checks if check.not_reached] == list(FABRIC_CHECKS)
    assert not check_cluster(cut_off, slow).ok
    crashed = StandInNode(outcome={"status": 1, "output": "", "seconds": 5})
    assert not check_cluster(slow, crashed, quick=True).ok


@pytest.mark.parametrize(
    ("cause", "is_dead", "rule", "ok"),
    [
        (LossCause.TIMED_OUT, False, "check-not-reached", True),
        (LossCause.STEP_FAILED, False, "check-not-reached", True),
        (LossCause.OTHER_VERSION, False, "node-cannot-run", True),
        (LossCause.NO_ENVIRONMENT, False, "node-cannot-run", False),
        (LossCause.SILENT, True, "node-failure", False),
    ],
)
def test_quick_fails_on_a_lost_node_only_with_proof(cause, is_dead, rule, ok):
    lost = {"n2": Loss(cause=cause, is_dead=is_dead)}
    report = check_cluster(StandInNode(), StandInNode(), quick=True, lost=lost)
    assert (report.ok, [finding.rule for finding in report.findings]) == (ok, [rule])
    assert report.checks[0].status == ("skipped" if ok else "failed")
    assert not check_cluster(StandInNode(), StandInNode(), lost=lost).ok


@pytest.mark.parametrize(
    ("gpus", "status", "rules"),
    [((2, 2, 2), "passed", []), ((2, 1, 1), "skipped", ["check-not-reached"]), ((2, 2, 1), "failed", ["gpu-missing"])],
)
def test_the_gpus_pass_only_if_all_of_the_jobs_were_seen(gpus, status, rules):
    report = check_cluster(StandInNode(gpus=(4, 4, 4)), StandInNode(gpus=gpus), quick=True)
    assert [finding.rule for finding in report.findings] == rules
    assert {check.name: check.status for check in report.checks}["gpus"] == status


@pytest.mark.parametrize(("expected", "rules"), [(0, []), (15, []), (25, ["collective-slow"])])
def test_the_bandwidth_is_compared_with_the_sites(expected, rules):
    class GpuNode(StandInNode):
        def event_line(self, rank, check):
            measured = json.dumps({"event": "measured", "rank": rank, "bus_bandwidth": 10})
            return super().event_line(rank, check).replace('"gpu": false', '"gpu": true') + f"\n@@envkit {measured}"

    site = site_file.Site(fabric=site_file.Fabric(bandwidth=expected))
    assert warnings(check_cluster(GpuNode(), GpuNode(), quick=True, site=site)) == rules


def test_a_nodes_fix_arrives_with_its_steps_and_without_secrets():
    fix = Fix.run("pip", "install", "https://me:hunter2secret@example.org/a.whl")
    clues = Clues(explains=frozenset({Topic(TopicKind.NAME, "mpi")}))
    static = raising(MIXED_MPI, checks=["linking"], fix=fix, clues=clues)
    assert "hunter2secret" not in repr(messages.for_sending(static).findings[0].fix_steps)
    (finding,) = check_cluster(StandInNode(), StandInNode(static=static)).findings
    assert finding.fix.startswith("pip install ") and finding.fix.endswith("\nor sbatch --exclude=n2 ...")
    assert finding.clues == Clues()


def test_a_wrong_collective_names_its_node():
    report = check_cluster(StandInNode(), StandInNode(wrong_at="collectives.all_reduce"))
    assert errors(report) == [("wrong-result", ("n2",))]
    assert {check.name: check.reason for check in report.checks}[
        "collectives.all_gather"
    ] == "collectives.all_reduce failed"


def test_a_node_that_cannot_listen_fails_the_interface_check():
    assert errors(check_cluster(StandInNode(), StandInNode(can_listen=False))) == [("nccl-socket-interface", ("n2",))]


@pytest.mark.parametrize("fabric", [None, *Fabric])
@pytest.mark.parametrize("transport", ["Socket", "IB", "Libfabric"])
def test_tcp_is_reported_only_beside_a_fabric(transport, fabric):
    report = check_cluster(*[StandInNode(transport=transport, fabric=fabric)] * 2)
    assert warnings(report) == (["nccl-tcp-fallback"] if fabric and transport == "Socket" else [])
    assert {check.name: check.detail for check in report.checks}["collectives.bandwidth"].endswith(f"over {transport}")
