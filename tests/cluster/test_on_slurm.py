"""`envkit cluster` on real Slurm, Open MPI and ssh. Collectives run on gloo."""

import os
import shlex
import signal
import sys
import time

import pytest

from envkit.api import explain
from tests.fakes import SITE, compile_library
from tests.slurm import HOSTS, wait_until
from tests.support import ROOT, Run, envkit_command, sabotage, write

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
UNROUTED = "ip link add ib0 up type bridge; ip addr add 192.0.2.2/24 dev ib0"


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


@pytest.mark.parametrize("launcher", ["srun", "mpirun", "ssh"])
def test_a_healthy_cluster_passes(slurm, cpu_stack, launcher):
    hostfile = write(slurm.folder / "hostfile", "n1 slots=2\nn2 slots=2\n")
    how = ["--hostfile", hostfile] if launcher == "ssh" else []
    options = {"allocate": False} if how else {}
    run = slurm.envkit("-p", cpu_stack, "--launcher", launcher, *how, "--skip", "deepspeed", **options)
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
    with slurm.changed("n2", f"mount --bind {other} {metadata}", f"umount {metadata}"):
        run = quick(slurm, cpu_stack, "--only", "packages")
    assert run.status == status
    assert named(run)[0][1] == ["n2"] and package in run.findings[0]["subject"]
    assert {rule for rule, _ in named(run)} <= {"nodes-differ", "package-version-mismatch"}


def test_a_blocked_port(slurm, cpu_stack):
    rule = "ip rule {} ipproto tcp dport 29500 prohibit"
    with slurm.changed("n2", rule.format("add"), rule.format("del")):
        run = quick(slurm, cpu_stack, "--skip", "torch,mpi", env={"MASTER_PORT": 29500})
    assert named(run) == [("master-unreachable", ["n2"])]
    assert "--exclude=n2" in run.findings[0]["fix"]
    assert run.checks["rendezvous"]["reason"] == "port failed"


def test_a_default_port_that_is_blocked_does_not_end_the_job(slurm, cpu_stack):
    rule = "ip rule {} ipproto tcp dport 29500 prohibit"
    with slurm.changed("n2", rule.format("add"), rule.format("del")):
        run = quick(slurm, cpu_stack, "--only", "address,port,rendezvous")
    assert (run.status, run.statuses["port"], run.statuses["rendezvous"]) == (0, "skipped", "passed")


def test_a_taken_port(slurm, cpu_stack):
    assert named(quick(slurm, cpu_stack, "--only", "address,port", env={"MASTER_PORT": 22})) == [
        ("port-in-use", ["n1"])
    ]


def test_an_interface_that_does_not_exist(slurm, cpu_stack):
    run = quick(slurm, cpu_stack, "--only", "address,interface", env={"NCCL_SOCKET_IFNAME": "hsn0"})
    assert (run.status, named(run)) == (1, [("nccl-socket-interface", ["n1", "n2"])])


def test_an_unrouted_interface_does_not_matter_to_a_job_without_nccl(slurm, cpu_stack):
    with slurm.changed("n2", UNROUTED, "ip link del ib0"):
        run = quick(slurm, cpu_stack, "--only", "address,interface,rendezvous")
    assert (run.status, run.statuses["interface"], run.statuses["rendezvous"]) == (0, "skipped", "passed")


def test_the_real_nccl_names_the_interface_after_its_config_files(slurm, stack_with_nccl, tmp_path):
    write(tmp_path / "etc/nccl.conf", "# The site's choice\nNCCL_SOCKET_IFNAME=eth0\n")
    # An overlay gives n2 alone this file in its /etc.
    with_config = f"mount -t overlay overlay -o lowerdir={tmp_path}/etc:/etc /etc && mount --bind "
    with_config += f"{slurm.folder}/n2/hosts /etc/hosts"
    with slurm.changed("n2", UNROUTED, "ip link del ib0"):
        wrong = quick(slurm, stack_with_nccl, "--only", "address,interface")
        with slurm.changed("n2", with_config, "umount --lazy /etc"):
            right = quick(slurm, stack_with_nccl, "--only", "address,interface")
    assert (wrong.status, named(wrong)) == (1, [("nccl-socket-interface", ["n2"])])
    assert "export NCCL_SOCKET_IFNAME=eth0" in wrong.findings[0]["fix"]
    assert (right.status, named(right), right.checks["interface"]["detail"]) == (0, [], "eth0, says NCCL")


def test_a_main_address_that_is_loopback(slurm, cpu_stack):
    hosts = slurm.folder / "n1/hosts"
    with slurm.changed("n1", f"echo '127.0.1.1 n1' >{hosts}", f"printf '{HOSTS}' >{hosts}"):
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


def test_a_stopped_rank_is_named_and_only_the_full_check_fails(slurm, cpu_stack, tmp_path):
    env = on_n2(tmp_path, "torch", "torch.distributed.all_reduce", "os.kill(os.getpid(), 19)")
    arguments = ["--only", "rendezvous,collectives", "--time-limit", 35]
    run = slurm.envkit("-p", cpu_stack, *arguments, env=env)
    assert (run.status, named(run)) == (1, [("rank-absent", ["n2"])])
    assert (run.statuses["rendezvous"], run.statuses["collectives.all_reduce"]) == ("passed", "failed")
    run = quick(slurm, cpu_stack, *arguments, env=env)
    assert (run.status, named(run)) == (0, [("rank-absent", ["n2"]), ("check-not-reached", [])])
    assert run.checks["collectives.all_reduce"]["not_reached"]


def test_a_rank_that_crashes_ends_the_job(slurm, cpu_stack, tmp_path):
    env = on_n2(tmp_path, "torch", "torch.distributed.all_reduce", "os.kill(os.getpid(), 11)")
    run = quick(slurm, cpu_stack, "--only", "rendezvous,collectives", env=env)
    assert (run.status, named(run)) == (1, [("rank-absent", ["n2"])])


def test_a_broken_torch_on_one_node_ends_the_job(slurm, cpu_stack, tmp_path):
    library, empty = cpu_stack / "lib/libc10.so", write(tmp_path / "empty", "")
    with slurm.changed("n2", f"mount --bind {empty} {library}", f"umount {library}"):
        run = quick(slurm, cpu_stack, "--skip", "mpi")
    errors = {tuple(finding["nodes"]) for finding in run.findings if finding["severity"] == "error"}
    assert (run.status, errors, run.statuses["torch.import"]) == (1, {("n2",)}, "failed")


@pytest.mark.parametrize(("slow_nodes", "seconds"), [("n1 n2", 15), ("n2", 99)])
def test_a_slow_import_is_not_reached_and_the_job_goes_on(slurm, cpu_stack, tmp_path, slow_nodes, seconds):
    code = f"import socket, time\nif socket.gethostname() in {slow_nodes!r}: time.sleep({seconds})"
    run = quick(slurm, cpu_stack, env=sabotage(tmp_path, "os", code))
    assert (run.status, named(run)[-1][0]) == (0, "check-not-reached"), run.out
    assert "failed" not in run.statuses.values() and "--exclude" not in run.out


def test_a_node_that_is_cut_off_before_the_start(slurm, cpu_stack, tmp_path):
    gate = shlex.join(envkit_command("cluster", "--quick", "-p", cpu_stack, "--only", "files", "--format", "json"))
    cut = shlex.join(slurm.on("n2", "ip", "link", "set", "eth0"))
    script = f"#!/bin/bash\n#SBATCH --nodes=2\n{cut} down\n{gate} >report; status=$?\n{cut} up\nexit $status\n"
    status, log = slurm.sbatch(write(tmp_path / "job.sh", script))
    run = Run(status, (tmp_path / "report").read_text(), log)
    assert (run.status, named(run), run.statuses["files"]) == (1, [("node-failure", ["n2"])], "passed")


@pytest.mark.parametrize(("death", "status", "rule"), [("agent", 0, "check-not-reached"), ("node", 1, "node-failure")])
def test_only_a_dead_node_ends_the_job_midway(slurm, cpu_stack, death, status, rule):
    started = time.monotonic()
    child = slurm.start_envkit("-p", cpu_stack, "--quick", "--skip", "torch,mpi")
    wait_until(lambda: slurm.processes("n2", "probe_fabric"))
    if death == "agent":
        for pid in slurm.processes("n2", "probe_") + slurm.processes("n2", "envkit.cli"):
            os.kill(pid, signal.SIGKILL)
    with slurm.changed("n2", "ip link set eth0 down" if death == "node" else ":", "ip link set eth0 up"):
        run = slurm.finish(child)
    assert time.monotonic() - started < 65
    assert (run.status, named(run)[0]) == (status, (rule, ["n2"])), run.out
    assert run.statuses["files"] == "passed" and ("--exclude=n2" in run.out) == (death == "node")


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ("--nodes=2 --gpus=8", "all 8 of the job's: 4 on n[1-2]"),
        ("--nodes=2 --gpus=a100:6", "all 6 of the job's: 4 on n1, 2 on n2"),
        ("--nodes=2 --gpus-per-node=a100:3", "all 6 of the job's: 3 on n[1-2]"),
        ("--nodes=2 --ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=2", "all 8 of the job's: 4 on n[1-2]"),
        ("--ntasks=5 --gpus-per-task=1", "all 5 of the job's: 4 on n1, 1 on n2"),
        ("--nodes=2 --gres=gpu:a100:2 --mem-per-gpu=8G", "all 4 of the job's: 2 on n[1-2]"),
        ("--nodes=2 --gpus=4 --ntasks-per-gpu=1", "all 4 of the job's: 2 on n[1-2]"),
    ],
)
def test_the_gate_reaches_every_gpu(slurm, cpu_stack, options, places):
    run = quick(slurm, cpu_stack, "--only", "gpus,mpi.world", allocate=options.split())
    assert (run.status, named(run), run.checks["gpus"]["detail"]) == (0, [], places), run.out
    assert run.statuses["mpi.world"] == "passed"


def test_the_ranks_start_in_one_step_with_a_gpu_each(slurm, cpu_stack, tmp_path):
    record = "os.environ['SLURMD_NODENAME'], os.environ['CUDA_VISIBLE_DEVICES'], open(f'/proc/{step}/cmdline').read()"
    code = f"""import os, psutil
if 'RANK' in os.environ:
    step = next(parent.pid for parent in psutil.Process().parents() if parent.name() == 'slurmstepd')
    print({record}.strip('\\0 '), file=open('{tmp_path}/rank' + os.environ['RANK'], 'w'))"""
    with slurm.other_job("--nodelist=n1", "--gres=gpu:3"):
        run = quick(
            slurm, cpu_stack, "--only", "rendezvous", env=sabotage(tmp_path, "os", code), allocate=["-N2", "--gpus=3"]
        )
    assert run.checks["rendezvous"]["detail"] == "3 ranks"
    ranks = [(tmp_path / f"rank{number}").read_text().split(maxsplit=2) for number in range(3)]
    assert [rank[:2] for rank in ranks] == [["n1", "3"], ["n2", "0,1"], ["n2", "0,1"]]
    assert len({step for *_, step in ranks}) == 1


def test_a_hand_written_gate_ignores_the_folders_files_and_a_sites_default_for_mpi(slurm, cpu_stack, tmp_path):
    write(tmp_path / "requirements.txt", "-r absent.txt\n")
    gate = shlex.join(envkit_command("cluster", "--quick", "-p", cpu_stack, "--only", "packages,mpi.world"))
    script = write(tmp_path / "job.sh", f"#!/bin/bash\n#SBATCH --nodes=2\nSLURM_MPI_TYPE=none {gate}\n")
    status, log = slurm.sbatch(script)
    assert status == 0 and "warning  mpi-slurm-pmi" in log, log


def test_the_other_parts_of_a_heterogeneous_job_are_not_reached(slurm, cpu_stack, tmp_path):
    part = "#SBATCH --nodes=1 --gpus-per-node=3\n"
    gate = shlex.join(envkit_command("cluster", "--quick", "-p", cpu_stack, "--only", "gpus"))
    status, log = slurm.sbatch(write(tmp_path / "job.sh", f"#!/bin/bash\n{part}#SBATCH hetjob\n{part}{gate}\n"))
    assert status == 0 and "only its first part" in log and "NOT CHECKED" in log, log


def test_a_gpu_that_the_driver_does_not_show(slurm, cpu_stack, tmp_path):
    # The stand-in driver always shows two GPUs.
    compile_library(tmp_path / "libcuda.so.1", (ROOT / "tests/stand_in_driver.c").read_text())
    env = {"LD_LIBRARY_PATH": tmp_path, "STAND_IN_CUDA": 12080, "STAND_IN_SM": 80}
    run = quick(slurm, cpu_stack, "--only", "gpus", env=env, allocate=["--nodes=2", "--gpus=6"])
    assert (run.status, named(run)) == (1, [("gpu-missing", ["n1"])])


def test_an_unknown_node_and_one_without_envkit(slurm, cpu_stack):
    with slurm.changed("n3", f"mount -t tmpfs none {sys.prefix}/bin", f"umount {sys.prefix}/bin"):
        run = quick(slurm, cpu_stack, "--only", "files", "--nodes", "n[1,3]", allocate=False)
    assert (run.status, named(run), run.statuses["files"]) == (0, [("node-cannot-run", ["n3"])], "passed")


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
    child = slurm.start_envkit(
        "-p", cpu_stack, "--only", "collectives", *where, **({"allocate": False} if where else {})
    )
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
