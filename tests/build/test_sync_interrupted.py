"""`sync` is killed at 56 seeded points, and runs out of disk at 16. The next run must end clean each time."""

import collections
import os
import random
import re
import shutil
import subprocess

import pytest

from tests.build.workshop import is_clean, set_aside, synced, tree
from tests.fakes import make_venv
from tests.support import clean_variables, envkit_command, envkit_json, small_disk, succeed, write

KILLS, FULL_DISKS = 7, 2
MARK = "the user's own"
CHANGING_CALLS = "/^(rename|unlink|mkdir|rmdir|symlink|fsync)"
# The packages before and after, each as a letter and a version.
CHANGES = {
    "create": ([], ["a1", "b1"]),
    "install": (["a1"], ["a1", "b1", "c1"]),
    "upgrade": (["a1", "b1", "c1"], ["a2", "b2", "c1"]),
    "removal": (["a1", "b1", "c1"], ["a1"]),
}


class Case:
    def __init__(self, shop, manager, change, prefix):
        self.shop, self.manager, self.prefix = shop, manager, prefix
        self.is_new = change == "create"
        self.old, self.new = (self._lock(packages) for packages in CHANGES[change])

    def _lock(self, packages):
        lines = []
        for name, version in packages:
            files = {f"{name}/{folder}/{n}.py": f"# {version * 9000}" for folder in ("x", version) for n in range(3)}
            if self.manager == "conda":
                lines.append(self.shop.archive(name, version, files))
            else:
                self.shop.wheel(name, version, files=files | {f"{name}/__init__.py": ""}, script=name)
                lines.append(f"{name}=={version}")
        return (self.shop.conda_lock if self.manager == "conda" else self.shop.pip_lock)(*lines)

    def mark(self, prefix):
        """Put a file of the user's where package b has one, or will have one."""
        root = prefix if self.manager == "conda" else next(prefix.glob("lib/*/site-packages"))
        write(root / "b/x/0.py", MARK)

    def sync_command(self, lock):
        return envkit_command("sync", lock, "-p", self.prefix, "--yes")


each_case = pytest.mark.parametrize(("manager", "change"), [(m, c) for m in ("conda", "pip") for c in CHANGES])


@each_case
def test_killed(shop, program, manager, change):
    case, start = Case(shop, manager, change, shop.prefix), shop.folder / "start"
    if not case.is_new:
        synced(case.old, make_venv(shop.prefix) if manager == "pip" else shop.prefix)
        case.mark(shop.prefix)
        shop.prefix.rename(start)

    def traced(*options):
        shutil.rmtree(shop.prefix, ignore_errors=True)
        if not case.is_new:
            succeed("cp", "-a", start, shop.prefix)
        command = [program("strace"), "-fqq", "--detach-on=execve", *options, *case.sync_command(case.new)]
        return subprocess.run(command, env=clean_variables(), capture_output=True, timeout=120).returncode

    # The first run fills the cache, so that the second makes the same calls as the runs that are killed.
    for _ in range(2):
        assert traced("-o", shop.folder / "trace", "-e", f"trace={CHANGING_CALLS}") == 0
    wanted, points = tree(shop.prefix), points_in(shop.folder / "trace", shop.prefix)
    for call, number in spread(points, KILLS, f"{manager} {change}"):
        assert traced("-o", os.devnull, "-e", f"inject={call}:signal=KILL:when={number}") == -9, (call, number)
        left = {path: item for path, item in tree(shop.prefix).items() if "etc/envkit/transaction" not in path}
        if not case.is_new and left not in (wanted, tree(start)):
            problems = envkit_json("diff", case.new, "-p", shop.prefix, "--only", "packages,files").problems
            assert problems[0][0] == "install-unfinished", (call, number)
        synced(case.new, shop.prefix)
        assert tree(shop.prefix) == wanted, (call, number)
        assert list(set_aside(shop.prefix).values()) == ([] if case.is_new else [MARK]), (call, number)
    assert is_clean(case.new, shop.prefix)


def points_in(trace, prefix):
    """Return the main thread's calls that name the prefix, each with its number among the calls of its kind."""
    lines, counts, points = trace.read_text().splitlines(), collections.Counter(), []
    main_thread = min(int(line.split()[0]) for line in lines)
    for line in lines:
        if call := re.match(rf"{main_thread} +(\w+)\(", line):
            counts[call[1]] += 1
            if str(prefix) in line and not (call[1] == "mkdir" and "/staging/" in line):
                points.append((call[1], counts[call[1]]))
    return points


def spread(points, count, seed):
    """Choose one point from each of `count` stretches of the run."""
    chooser = random.Random(seed)
    return [chooser.choice(points[len(points) * n // count : len(points) * (n + 1) // count]) for n in range(count)]


def test_killed_just_after_a_new_venvs_python_appears(shop, program):
    shop.wheel("a", "1")
    lock = shop.pip_lock("a==1")
    for number in range(1, 100):
        shutil.rmtree(shop.prefix, ignore_errors=True)
        tracer = [program("strace"), "-qq", "-o", os.devnull, "-e", f"inject=/^rename:signal=KILL:when={number}"]
        subprocess.run([*tracer, *envkit_command("sync", lock, "-p", shop.prefix)], env=clean_variables(), timeout=120)
        if (shop.prefix / "bin/python").exists():
            break
    assert (shop.prefix / "etc/envkit/transaction").exists()
    synced(lock, shop.prefix)
    assert str(shop.prefix) in succeed("bash", "-ec", '. "$0/bin/activate"; pip --version', shop.prefix)


@each_case
def test_out_of_disk(shop, manager, change):
    chooser, case = random.Random(f"{manager} {change}"), Case(shop, manager, change, shop.folder / "disk/env")
    with small_disk(shop.folder / "disk") as (inside, disk):
        prefix = disk / "env"
        if not case.is_new:
            succeed(*inside, *case.sync_command(case.old))
            case.mark(prefix)
            prefix.rename(disk / "start")

        def reset():
            shutil.rmtree(prefix, ignore_errors=True)
            if not case.is_new:
                succeed("cp", "-a", disk / "start", prefix)
            return shutil.disk_usage(disk).free

        free = reset()
        before = tree(prefix)
        succeed(*inside, *case.sync_command(case.new))
        # The old files stay for a rollback, so the run needed at least this much. The journal needs more.
        wanted, needed = tree(prefix), free - shutil.disk_usage(disk).free
        for room in chooser.sample(range(0, needed + 4096, 4096), FULL_DISKS):
            filler = write(disk / "filler", bytes(reset() - room))
            command = [*inside, *case.sync_command(case.new)]
            run = subprocess.run(command, env=clean_variables(), capture_output=True, text=True, timeout=120)
            assert run.returncode == 2 and "No space left" in run.stderr and "Traceback" not in run.stderr, run.stderr
            assert tree(prefix) == before, room
            filler.unlink()
            succeed(*command)
            assert tree(prefix) == wanted, room
            assert list(set_aside(prefix).values()) == ([] if case.is_new else [MARK]), room
