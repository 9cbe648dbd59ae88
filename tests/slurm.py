"""A real Slurm cluster on one machine. Each host has its own network, name, /etc/hosts and /dev/shm. Needs root.

n1 and n2 are Slurm's nodes, with 32 CPUs and four stand-in GPUs each (device files that lead nowhere). n3 is
reached by ssh alone.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time

from tests.support import Run, clean_variables, envkit_command, succeed, write

ADDRESSES = {"login": "10.78.0.10", "n1": "10.78.0.1", "n2": "10.78.0.2", "n3": "10.78.0.3"}
HOSTS = "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
SLURM_NODES = ("n1", "n2")
SETTINGS = """ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={0}/munge/socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/%n/spool
TmpFS={0}/%n
SlurmctldPidFile={0}/login/pid
SlurmdPidFile={0}/%n/pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2000
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName=n[1-2] CPUs=32 Sockets=2 CoresPerSocket=16 ThreadsPerCore=1 RealMemory=256000 Gres=gpu:a100:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, seconds=60, pause=0.1):
    until = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < until, "it never happened"
        time.sleep(pause)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder, self.holders, self.daemons = folder, {}, []
        self.variables = {"SLURM_CONF": folder / "slurm.conf", "PATH": f"{folder}/bin:/usr/sbin:/usr/bin:/bin"}

    def on(self, host, *command):
        return [
            "nsenter",
            f"--target={self.holders[host].pid}",
            "--net",
            "--uts",
            "--ipc",
            "--mount",
            "--wd=.",
            *map(str, command),
        ]

    def shell(self, host, script):
        return succeed(*self.on(host, "sh", "-ec", script), env=self.variables)

    def spawn(self, *command, env=None, **options):
        variables = clean_variables(**{**self.variables, **(env or {})})
        return subprocess.Popen(self.on("login", *command), env=variables, text=True, **options)

    def finish(self, child):
        out, err = child.communicate(timeout=900)
        return Run(child.returncode, out, err)

    def start_envkit(self, *arguments, env=None, allocate=("--nodes=2", "--ntasks-per-node=2")):
        """Start `envkit cluster`, in an allocation with these options if there are any."""
        allocation = ["salloc", "--quiet", *allocate] if allocate else []
        command = [*allocation, *envkit_command("cluster", *arguments, "--format", "json")]
        return self.spawn(*command, env=env, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def envkit(self, *arguments, **options):
        return self.finish(self.start_envkit(*arguments, **options))

    def sbatch(self, script, *options, env=None):
        """The job's exit status, and its log."""
        log = script.with_suffix(".out")
        submit = ["sbatch", "--parsable", f"--output={log}", *options, script]
        run = self.finish(self.spawn(*submit, env=env, cwd=script.parent, stdout=subprocess.PIPE))
        assert run.status == 0, "sbatch refused the script"
        # sbatch --wait would notice the end up to half a minute late.
        wait_until(lambda: not self.shell("login", f"squeue -h -j {run.out.strip()}"), 900, pause=1)
        status, killed_by = re.search(
            r"ExitCode=(\d+):(\d+)", self.shell("login", f"scontrol show job {run.out}")
        ).groups()
        return int(status) or int(killed_by), log.read_text()

    @contextlib.contextmanager
    def other_job(self, *options):
        """Hold a part of the cluster, as another user's job would."""
        submit = shlex.join(["sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=sleep 900"])
        job = self.shell("login", submit).strip()
        try:
            wait_until(lambda: self.shell("login", f"squeue -h -j {job} -o %T").strip() == "RUNNING")
            yield
        finally:
            self.shell("login", f"scancel {job}")

    @contextlib.contextmanager
    def changed(self, host, change, undo):
        self.shell(host, change)
        try:
            yield
        finally:
            self.shell(host, undo)

    def processes(self, host, word):
        """The ids of this host's processes with that word in their command line."""
        network = os.readlink(f"/proc/{self.holders[host].pid}/ns/net")
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{pid}/cmdline") as stream:
                    if os.readlink(f"/proc/{pid}/ns/net") == network and word in stream.read():
                        found.append(int(pid))
            except (OSError, UnicodeError):
                continue
        return found

    def start(self):
        for host in ADDRESSES:
            self._make_host(host)
        self.shell(
            "login", f"ip link add lan type bridge; ip addr add {ADDRESSES['login']}/24 dev lan; ip link set lan up"
        )
        for host in list(ADDRESSES)[1:]:
            self.shell(
                "login", f"ip link add {host} up master lan type veth peer name eth0 netns {self.holders[host].pid}"
            )
            self.shell(host, f"ip addr add {ADDRESSES[host]}/24 dev eth0; ip link set eth0 up")
        self._start_ssh()
        self._start_slurm()

    def _make_host(self, host):
        hosts = write(self.folder / host / "hosts", HOSTS)
        script = f"""hostname {host}; ip link set lo up; mount --bind {hosts} /etc/hosts
            mount --bind /dev/null /etc/resolv.conf; mount -t tmpfs shm /dev/shm; echo ready; exec sleep infinity"""
        command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-ec", script]
        self.holders[host] = subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_variables(**self.variables))
        assert self.holders[host].stdout.readline() == b"ready\n"

    def _daemon(self, host, *command):
        with open(self.folder / host / "log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.daemons.append(
                subprocess.Popen(self.on(host, *command), env=clean_variables(**self.variables), **streams)
            )

    def _start_ssh(self):
        key = self.folder / "key"
        succeed("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        trust = f"-F /dev/null -i {key} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
        write(self.folder / "bin/ssh", f'#!/bin/sh\nexec /usr/bin/ssh {trust} "$@"\n', 0o755)
        server = (
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nPasswordAuthentication no\n"
        )
        write(self.folder / "sshd.conf", f"{server}UsePAM yes\nSetEnv HOME={self.folder}\n")
        os.makedirs("/run/sshd", exist_ok=True)
        for host in list(ADDRESSES)[1:]:
            self._daemon(host, "/usr/sbin/sshd", "-D", "-e", "-f", self.folder / "sshd.conf")

    def _start_slurm(self):
        folder = self.folder
        write(folder / "slurm.conf", SETTINGS.format(folder))
        write(folder / "gres.conf", f"Name=gpu Type=a100 File={folder}/gpu[0-3]\n")
        write(folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        for name in ("state", "munge", "n1/spool", "n2/spool"):
            (folder / name).mkdir(mode=0o755)
        for name in ("gpu0", "gpu1", "gpu2", "gpu3"):
            succeed("mknod", folder / name, "c", "1", "3")
        succeed("mungekey", "--create", "--keyfile", folder / "munge/key", env=self.variables)
        files = [f"--{name}-file={folder}/munge/{name}" for name in ("key", "pid", "seed")]
        self._daemon("login", "munged", "--foreground", "--force", f"--socket={folder}/munge/socket", *files)
        wait_until((folder / "munge/socket").exists)
        self._daemon("login", "slurmctld", "-D", "-c")
        for host in SLURM_NODES:
            self._daemon(host, "slurmd", "-D")
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_until(lambda: self.shell("login", "sinfo -h -t idle -o %D || true").strip() == "2")

    def stop(self):
        for daemon in reversed(self.daemons):
            daemon.terminate()
        for host in self.holders:
            for pid in self.processes(host, ""):
                subprocess.run(["kill", f"-{signal.SIGKILL.value}", str(pid)], stderr=subprocess.DEVNULL)
        for child in (*self.daemons, *self.holders.values()):
            child.wait(20)
