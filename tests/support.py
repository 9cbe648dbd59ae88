"""Running envkit as a user does."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.fork_server import ForkServer

ROOT = Path(__file__).parent.parent


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def report(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def problems(self):
        return [(f["rule"], f["subject"]) for f in self.findings if f["severity"] != "note"]

    @property
    def checks(self):
        return {check["name"]: check for check in self.report["checks"]}

    @property
    def statuses(self):
        return {name: check["status"] for name, check in self.checks.items()}


def clean_variables(**changes):
    """Return this shell's variables with no environment active. A value of None unsets a variable."""
    variables = {**os.environ, "VIRTUAL_ENV": None, "CONDA_PREFIX": None, **changes}
    return {name: str(value) for name, value in variables.items() if value is not None}


def envkit_command(*arguments):
    return [sys.executable, "-E", str(ROOT / "tests/run_envkit.py"), *map(str, arguments)]


class Launcher:
    """Starts envkit for the tests: by a fork where that behaves like a new process, and otherwise as a new process."""

    def __init__(self):
        # conftest.py turns this on for each test that uses no real environment.
        self.may_fork = False
        self._variables = clean_variables()
        self._server = None
        self._busy = threading.Lock()

    def run(self, arguments, *, env, cwd, stdin, timeout, new_process):
        starts_alike = _read_at_start(env) == _read_at_start(self._variables)
        if self.may_fork and not new_process and starts_alike and self._busy.acquire(blocking=False):
            try:
                self._server = self._server or ForkServer(ROOT, self._variables)
                return self._server.run(arguments, env=env, cwd=cwd, stdin=stdin, timeout=timeout)
            finally:
                self._busy.release()
        command = envkit_command(*arguments)
        return subprocess.run(command, env=env, cwd=cwd, input=stdin, capture_output=True, text=True, timeout=timeout)

    def stop(self):
        if self._server:
            self._server.stop()
            self._server = None


def _read_at_start(variables):
    """Return the variables that change how Python itself starts, and which a forked child would therefore ignore."""
    return {name: value for name, value in variables.items() if name.startswith(("LD_PRELOAD", "LC_", "LANG", "TZ"))}


launcher = Launcher()


def envkit(*arguments, env=None, cwd="/", stdin="", timeout=3000, new_process=False):
    """Run envkit. Pass `new_process` to test what it does while it starts, such as which modules it imports."""
    done = launcher.run(
        [str(argument) for argument in arguments],
        env=clean_variables(**(env or {})),
        cwd=cwd or ".",
        stdin=stdin,
        timeout=timeout,
        new_process=new_process,
    )
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    return Run(done.returncode, done.stdout, done.stderr)


def envkit_json(*arguments, **options):
    return envkit(*arguments, "--format", "json", **options)


def succeed(*command, env=None, cwd=None, timeout=3000):
    done = subprocess.run(
        list(map(str, command)),
        env=clean_variables(**(env or {})),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def write(path, text, mode=None):
    """Replace a file. Never in place: it may be a hard link into another environment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    if mode:
        path.chmod(mode)
    return path


# For each folder that equalled its copy: its inode and change time then, and its subfolders.
_restored = {}
# A file system's clock is coarse, so a change time that is this recent may not move with the next change.
_CLOCK_TICK_SECONDS = 2


def restore(pristine, folder):
    """Make a folder equal to its hard-linked copy again, touching only what differs.

    Adding, removing or replacing an entry moves its folder's change time. So later calls list only such folders.
    """
    key = (str(pristine), str(folder))
    if not os.path.isdir(folder):
        os.makedirs(folder)
    status = os.stat(folder)
    stamp = (status.st_ino, status.st_ctime_ns)
    known_stamp, subfolders = _restored.get(key, (None, ()))
    if stamp != known_stamp:
        if stat.S_IMODE(status.st_mode) != 0o755:
            os.chmod(folder, 0o755)
        is_settled = time.time() - status.st_ctime > _CLOCK_TICK_SECONDS
        subfolders = _restore_entries(pristine, folder)
        _restored[key] = (stamp if is_settled else None, subfolders)
    for name in subfolders:
        restore(f"{pristine}/{name}", f"{folder}/{name}")


def _restore_entries(pristine, folder):
    """Restore the files that are directly in `folder`, and return the names of the subfolders that it must have."""
    wanted, present = ({entry.name: entry for entry in os.scandir(side)} for side in (pristine, folder))
    for name, entry in present.items():
        original = wanted.get(name)
        if entry.is_dir(follow_symlinks=False):
            if not (original and original.is_dir(follow_symlinks=False)):
                shutil.rmtree(entry)
        elif original and original.inode() == entry.inode():
            del wanted[name]
        else:
            os.unlink(entry)
    subfolders = []
    for name, entry in wanted.items():
        if entry.is_dir(follow_symlinks=False):
            subfolders.append(name)
        else:
            os.link(entry, f"{folder}/{name}", follow_symlinks=False)
    return subfolders


def sabotage(folder, module, code):
    """Return the variables under which `code` runs in every probe, just after `module` is imported."""
    write(
        folder / "sitecustomize.py",
        f"import sys\nif 'probe_' in sys.argv[0] and 'survey' not in sys.argv[0]:\n"
        f"    import {module}\n    exec({code!r})\n",
    )
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@contextlib.contextmanager
def small_disk(folder):
    """Mount a tmpfs in a namespace. Yield the words that run a command there, and the disk's path from outside."""
    folder.mkdir()
    script = 'mount -t tmpfs -o size=100m none "$0"; echo mounted; exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        inside = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield inside, Path(f"/proc/{holder.pid}/root{folder}")
