"""Packs of the cpu stack: making and installing one against conda-pack, and starting a command from one."""

import os
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks._common import STACKS, alternate, installed_envkit, once, stack, table
from envkit.build.pack.index import FRAMES_AT_ONCE
from tests.fakes import solve_and_install

ROUNDS = 3
IMPORT = ("python", "-c", "import torch, deepspeed")


def medians(commands, env):
    """Return the median seconds of each command, by the file or folder that it makes. That is deleted beforehand."""
    seconds = {made: [] for made in commands}
    for _ in range(ROUNDS):
        for made, command in commands.items():
            shutil.rmtree(made) if made.is_dir() else made.unlink(missing_ok=True)
            os.sync()
            seconds[made].append(once(command, env)[0])
            assert made.exists(), command
    return [statistics.median(values) for values in seconds.values()]


def operations_in(folder, command, log, env):
    """Return the number of system calls that name a path in the folder, or a file that is open there."""
    once(["strace", "-f", "-qq", "-y", "-s0", "-e", "trace=%file,%desc", "-e", "signal=none", "-o", log, *command], env)
    calls = [line for line in log.read_text().splitlines() if "resumed>" not in line and "execve(" not in line]
    return sum(f'"{folder}' in line or f"<{folder}" in line for line in calls)


def main():
    prefix = stack("cpu")
    tools = solve_and_install(
        STACKS / "conda-pack", STACKS / "rattler", "conda-pack", "conda", "zstandard", "zstd", "strace"
    )
    with tempfile.TemporaryDirectory(dir=STACKS) as scratch:
        folder = Path(scratch)
        env = {"PATH": f"{tools}/bin:{os.environ['PATH']}", "ENVKIT_PACK_DIR": folder / "node"}
        pack, theirs = folder / "shared/cpu.tar.zst", [folder / "cpu.tar.gz", folder / "cpu.tar.zst"]
        # conda-pack would refuse the stack for one module of torch that has no bytecode.
        options = ["-q", "-p", prefix, "-j", FRAMES_AT_ONCE, "--ignore-missing-files"]
        making = {path: ["sh", "-c", 'conda-pack "$@" 2>/dev/null', "-", *options, "-o", path] for path in theirs}
        made = medians({pack: installed_envkit("pack", "-p", prefix, "-o", pack), **making}, env)
        unpack = 'mkdir "$1" && tar -xf "$0" -C "$1" && "$1/bin/python" "$1/bin/conda-unpack"'
        installing = {folder / path.suffix: ["sh", "-c", unpack, path, folder / path.suffix] for path in theirs}
        installed = medians({folder / "env": installed_envkit("sync", pack, "-p", folder / "env"), **installing}, env)
        names = ("`envkit pack`, `sync`", "conda-pack, .tar.gz (its default)", "conda-pack, .tar.zst")
        rows = []
        for name, path, *times in zip(names, (pack, *theirs), made, installed, strict=True):
            pairs = zip(times, (made[0], installed[0]), strict=True)
            figures = [text for seconds, ours in pairs for text in (f"{seconds:.1f} s", f"{ours / seconds:.2f}")]
            rows.append((name, f"{path.stat().st_size / 1e6:.0f} MB", *figures))
        table(("", "File", "Making", "envkit's ratio", "Installing", "envkit's ratio"), *rows)

        from_pack, log = installed_envkit("run", "--pack", pack, "--", *IMPORT), folder / "calls"
        counts = [operations_in(prefix, installed_envkit("run", "-p", prefix, "--", *IMPORT), log, env)]
        counts += [operations_in(pack.parent, from_pack, log, env) for _ in range(2)]
        table(("The plain environment", "A pack, first on a node", "A pack, later"), [f"{n:,}" for n in counts])

        copy = next(filter(Path.is_dir, folder.glob("node/*/*")))
        activated = ["bash", "-c", 'source "$0/bin/activate.sh"; exec python -c ""', copy]
        commands = {"with": installed_envkit("run", "--pack", pack, "--", "python", "-c", ""), "without": activated}
        (ours, _), (plain, _) = alternate(commands, env=env).values()
        table(("`run --pack`", "Without envkit", "Difference"), [f"{s:.2f} s" for s in (ours, plain, ours - plain)])


if __name__ == "__main__":
    main()
