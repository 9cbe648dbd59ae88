"""File operations counted, and each delayed as on a network file system, by a preloaded library."""

import tempfile
from pathlib import Path

from benchmarks._common import alternate, installed_envkit, once, stack, table
from tests.fakes import compile_library

SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <sys/syscall.h>
static void pay(const char *path) {
    static int counter;
    if (!path || strncmp(path, PREFIX, strlen(PREFIX))) return;
    if (getenv("DELAY")) { usleep(atoi(getenv("DELAY"))); return; }
    if (!counter) counter = syscall(SYS_openat, -100, COUNTER, 02001);
    if (write(counter, ".", 1) != 1) abort();
}
#define SLOW(name) long name(const char *path, long a, long b) { \
    static long (*real)(); if (!real) real = dlsym(RTLD_NEXT, #name); pay(path); return real(path, a, b); }
SLOW(open64) SLOW(stat64) SLOW(lstat64) SLOW(opendir)
"""


def main():
    prefix, rows = stack("cuda12"), []
    with tempfile.TemporaryDirectory() as folder:
        counter = Path(folder, "count")
        shim = compile_library(Path(folder, "slow.so"), SHIM, f'-DPREFIX="{prefix}"', f'-DCOUNTER="{counter}"')
        for only in ("packages", "packages,files"):
            command = installed_envkit("diff", "--stack", "cuda12", "--prefix", prefix, "--only", only)
            counter.write_text("")
            once(command, {"LD_PRELOAD": shim})
            count = counter.stat().st_size
            delays = {"plain": command, "slow": ["env", f"LD_PRELOAD={shim}", "DELAY=1000", *command]}
            (plain, _), (slow, _) = alternate(delays, runs=3).values()
            rows.append(
                (f"`--only {only}`", f"{count:,}", f"{plain:.2f}", f"{slow:.2f}", f"{plain + count / 1000:.1f}")
            )
    table(("Work", "Operations", "Seconds", "With 1 ms each", "If they were not overlapped"), *rows)


if __name__ == "__main__":
    main()
