"""`envkit cluster` on real Slurm, Open MPI and ssh. Collectives run on gloo."""

import contextlib
import os
import signal
import sys
import time

import pytest

from envkit.api import explain
from tests.fakes import SITE
from tests.slurm import HOSTS, wait_until
from tests.support import sabotage, write

pytestmark = pytest.mark.cluster
BETWEEN = [
    "address",
    "port",
    "interface",
    "mpi.world",
    "rendezvous",
    "collectives.all_reduce",
    "collectives.all_gather",
]


def named(run):
    return [(finding["rule"], finding["nodes"]) for finding in run.findings if finding["severity"] != "note"]


def leftovers(slurm):
    return [
        pid for host in ("n1", "n2", "n3") for word in ("envkit.cli", "probe_") for pid in slurm.processes(host, word)
    ]


@pytest.fixture(autouse=True)
def nothing_is_left_running(slurm):
    yield
    wait_until(lambda: not leftovers(slurm), 20)
    slurm.wait_until_idle()


@contextlib.contextmanager
def changed(slurm, host, change, undo):
    slurm.shell(host, change)
    try:
        yield
    finally:
        slurm.shell(host, undo)


@pytest.mark.parametrize("launcher", ["srun", "mpirun", "ssh"])
def test_a_healthy_cluster_passes(slurm, cpu_stack, launcher):
    hostfile = write(slurm.folder / "hostfile", "n1 slots=2\nn2 slots=2\n")
    how = ["--hostfile", hostfile] if launcher == "ssh" else []
    run = slurm.envkit("-p", cpu_stack, "--launcher", launcher, *how, "--skip", "deepspeed", allocate=not how)
    assert (run.status, named(run)) == (0, []), run.out + run.err
    assert {run.statuses[name] for name in ["nodes", "files", "torch.matmul", "save.round_trip", *BETWEEN]} == {
        "passed"
    }
    assert "GB/s bus bandwidth" in run.checks["collectives.bandwidth"]["detail"]
    assert run.report["gpu_tested"] is False


def quick(slurm, prefix, *arguments, **options):
    started = time.monotonic()
    run = slurm.envkit("-p", prefix, "--quick", *arguments, **options)
    assert time.monotonic() - started < 60
    return run


def test_quick_passes_and_says_what_it_left_out(slurm, cpu_stack):
    run = quick(slurm, cpu_stack)
    assert (run.status, named(run)) == (0, []), run.out + run.err
    assert {run.statuses[name] for name in BETWEEN} == {"passed"}
    assert {run.checks[name]["reason"] for name in ("ops.nvcc", "save.round_trip")} == {"left out by --quick"}


@pytest.mark.parametrize(("package", "status"), [("einops", 0), ("deepspeed", 1)])
def test_a_package_that_differs_on_one_node(slurm, cpu_stack, tmp_path, package, status):
    metadata = next(cpu_stack.glob(f"{SITE}/{package}-*/METADATA"))
    other = write(tmp_path / "METADATA", metadata.read_text().replace("\nVersion: 0", "\nVersion: 9"))
    with changed(slurm, "n2", f"mount --bind {other} {metadata}", f"umount {metadata}"):
        run = quick(slurm, cpu_stack, "--only", "packages")
    assert run.status == status
    assert named(run)[0][1] == ["n2"] and package in run.findings[0]["subject"]
    assert {rule for rule, _ in named(run)} <= {"nodes-differ", "package-version-mismatch"}


def test_a_blocked_port(slurm, cpu_stack):
    rule = "ip rule {} ipproto tcp dport 29500 prohibit"
    with changed(slurm, "n2", rule.format("add"), rule.format("del")):
        run = quick(slurm, cpu_stack, "--skip", "torch,mpi")
    assert named(run) == [("master-unreachable", ["n2"])]
    assert "--exclude=n2" in run.findings[0]["fix"]
    assert run.checks["rendezvous"]["reason"] == "port failed"


def test_a_taken_port(slurm, cpu_stack):
    assert named(quick(slurm, cpu_stack, "--only", "address,port", env={"MASTER_PORT": 22})) == [
        ("port-in-use", ["n1"])
    ]


def test_a_wrong_interface(slurm, cpu_stack):
    absent = quick(slurm, cpu_stack, "--only", "address,interface", env={"NCCL_SOCKET_IFNAME": "hsn0"})
    assert named(absent) == [("nccl-socket-interface", ["n1", "n2"])]
    dead_end = "ip link add ib0 up type bridge; ip addr add 192.0.2.2/24 dev ib0"
    with changed(slurm, "n2", dead_end, "ip link del ib0"):
        run = quick(slurm, cpu_stack, "--only", "address,interface")
    assert named(run) == [("nccl-socket-interface", ["n2"])]
    assert "export NCCL_SOCKET_IFNAME=eth0" in run.findings[0]["fix"]


def test_a_main_address_that_is_loopback(slurm, cpu_stack):
    hosts = slurm.folder / "n1/hosts"
    with changed(slurm, "n1", f"echo '127.0.1.1 n1' >{hosts}", f"printf '{HOSTS}' >{hosts}"):
        run = quick(slurm, cpu_stack, "--only", "address", "--nodes", "n[1-2]", allocate=False)
    assert (run.status, named(run)) == (1, [("master-addr-localhost", ["n1"])])


def test_singletons(slurm, cpu_stack):
    run = quick(slurm, cpu_stack, "--only", "mpi.world", "--mpi", "none")
    assert (run.status, named(run)) == (1, [("mpi-slurm-pmi", ["n1", "n2"])])
    assert run.findings[0]["fix"] == "srun --mpi=pmix"


def on_n2(folder, module, function, action):
    """Variables under which n2's rank does something when it calls a function."""
    code = f"""import os, socket, time
original = {function}
def sabotaged(*arguments, **options):
    if socket.gethostname() == 'n2':
        {action}
    return original(*arguments, **options)
{function} = sabotaged"""
    return sabotage(folder, module, code)


def test_a_stopped_rank(slurm, cpu_stack, tmp_path):
    env = on_n2(tmp_path, "torch", "torch.distributed.all_reduce", "os.kill(os.getpid(), 19)")
    run = quick(slurm, cpu_stack, "--only", "rendezvous,collectives", env=env)
    assert named(run) == [("rank-absent", ["n2"])]
    assert (run.statuses["rendezvous"], run.statuses["collectives.all_reduce"]) == ("passed", "failed")


@pytest.mark.parametrize("death", ["killed", "cut off"])
def test_a_node_that_dies_midway(slurm, cpu_stack, death):
    started = time.monotonic()
    child = slurm.start_envkit("-p", cpu_stack, "--quick", "--skip", "torch,mpi")
    wait_until(lambda: slurm.processes("n2", "probe_fabric"))
    if death == "killed":
        for pid in slurm.processes("n2", "envkit.cli") + slurm.processes("n2", "probe_"):
            os.kill(pid, signal.SIGKILL)
    with changed(slurm, "n2", "ip link set eth0 down" if death == "cut off" else ":", "ip link set eth0 up"):
        run = slurm.finish(child)
    assert time.monotonic() - started < 60
    assert named(run) == [("node-failure", ["n2"])]
    assert run.statuses["files"] == "passed" and "--exclude=n2" in run.findings[0]["fix"]


def test_an_unknown_node_and_one_without_envkit(slurm, cpu_stack):
    with changed(slurm, "n3", f"mount -t tmpfs none {sys.prefix}/bin", f"umount {sys.prefix}/bin"):
        run = quick(slurm, cpu_stack, "--only", "files", "--nodes", "n[1,3]", allocate=False)
    assert (named(run), run.statuses["files"]) == ([("node-cannot-run", ["n3"])], "passed")


def test_rounds_of_pairs_find_a_slow_node(slurm, cpu_stack, tmp_path):
    env = on_n2(tmp_path, "torch", "torch.distributed.all_reduce", "time.sleep(1)")
    run = slurm.envkit("-p", cpu_stack, "--only", "collectives", "--nodes", "n[1-3]", env=env, allocate=False)
    assert named(run) == [("collective-slow", ["n2"])]


def test_a_late_rank_in_the_save_path(slurm, cpu_stack, tmp_path):
    env = on_n2(
        tmp_path, "deepspeed", "deepspeed.DeepSpeedEngine._zero3_consolidated_16bit_state_dict", "time.sleep(99)"
    )
    run = slurm.envkit("-p", cpu_stack, "--only", "save", "--collective-timeout", 15, env=env)
    assert named(run) == [("rank-absent", ["n2"])]
    assert "Rank 1 never arrived during save.round_trip" in run.findings[0]["message"]


@pytest.mark.parametrize("how", ["scancel", "ctrl-c"])
def test_an_interruption_leaves_nothing_running(slurm, cpu_stack, how):
    where = [] if how == "scancel" else ["--nodes", "n[1-2]"]
    child = slurm.start_envkit("-p", cpu_stack, "--only", "collectives", *where, allocate=not where)
    wait_until(lambda: slurm.processes("n2", "probe_fabric"))
    if how == "scancel":
        slurm.shell("login", "scancel --me")
    else:
        child.send_signal(signal.SIGINT)
    assert slurm.finish(child).status != 0


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("slurm-time-limit", "echo step 1 loss 2; scontrol update job=$SLURM_JOB_ID timelimit=1; srun sleep 500"),
        ("job-cancelled", "(sleep 2; scancel $SLURM_JOB_ID) & srun sleep 500"),
        ("mpi-slurm-pmi", "srun --mpi=pmix_v1 true"),
    ],
)
def test_explain_names_slurms_own_failures(slurm, tmp_path, rule, command):
    script = write(tmp_path / "job.sh", f"#!/bin/bash\n#SBATCH --nodes=2 --time=5\n{command}\n")
    _, log = slurm.sbatch(script)
    assert [finding.rule for finding in explain(script.with_suffix(".out")).findings] == [rule], log
