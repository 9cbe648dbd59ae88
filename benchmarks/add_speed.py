"""`envkit add` of a pure-Python package to a stack, against `uv pip compile` of the same requirements."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks._common import installed_envkit, once, table
from tests.support import envkit

PACKAGE, RUNS = "toolz", 7


def timed(stack, folder):
    """Return the median seconds of each tool. Every run starts from the stack's lock, with a warm cache."""
    original, work = folder / stack, folder / "work"
    original.mkdir()
    assert envkit("lock", "--from", stack, cwd=original).status == 0
    uv = [Path(sys.executable).with_name("uv"), "pip", "compile", "--quiet", "--system-certs", "--generate-hashes"]
    uv += ["--python-version", "3.11", "--python-platform", "x86_64-manylinux_2_28", "--cache-dir", folder / "uv"]
    commands = [
        installed_envkit("add", PACKAGE, "--spec", work),
        [*uv, work / "requirements.in", folder / "new.in", "-o", work / "requirements.txt"],
    ]
    (folder / "new.in").write_text(PACKAGE)
    seconds = [[], []]
    for _ in range(RUNS + 1):
        for times, command in zip(seconds, commands, strict=True):
            shutil.rmtree(work, ignore_errors=True)
            shutil.copytree(original, work)
            times.append(once(command)[0])
            assert f"{PACKAGE}==" in (work / "requirements.txt").read_text()
    return [statistics.median(times[1:]) for times in seconds]


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for stack in ("cuda12", "cpu"):
            ours, theirs = timed(stack, Path(scratch))
            rows.append((f"`{stack}`", f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.1f}"))
    table(("Stack", "`envkit add`", "`uv pip compile`", "Ratio"), *rows)


if __name__ == "__main__":
    main()
