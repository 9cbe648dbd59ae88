"""Running envkit as a user does."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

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
    """This shell with no environment active. A value of None unsets a variable."""
    variables = {**os.environ, "VIRTUAL_ENV": None, "CONDA_PREFIX": None, **changes}
    return {name: str(value) for name, value in variables.items() if value is not None}


def envkit_command(*arguments):
    return [sys.executable, "-E", str(ROOT / "tests/run_envkit.py"), *map(str, arguments)]


def envkit(*arguments, env=None, cwd="/", stdin="", timeout=3000):
    done = subprocess.run(
        envkit_command(*arguments),
        env=clean_variables(**(env or {})),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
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


def restore(pristine, folder):
    """Make a folder equal to its hard-linked copy again, touching only what differs."""
    os.makedirs(folder, exist_ok=True)
    os.chmod(folder, 0o755)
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
    for name, entry in wanted.items():
        if entry.is_dir(follow_symlinks=False):
            restore(entry.path, f"{folder}/{name}")
        else:
            os.link(entry, f"{folder}/{name}", follow_symlinks=False)


def sabotage(folder, module, code):
    """Variables under which `code` runs in every probe, just after `module` is imported."""
    write(
        folder / "sitecustomize.py",
        f"import sys\nif 'probe_' in sys.argv[0] and 'survey' not in sys.argv[0]:\n"
        f"    import {module}\n    exec({code!r})\n",
    )
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
