"""A lock for Arm, made here and installed by an envkit that runs under qemu."""

import sys

import pytest

from envkit.packages.conda_settings import channel_url
from tests.support import ROOT, envkit, succeed, write

pytestmark = pytest.mark.arm
# In a user namespace, the kernel has a table of interpreters that no other process sees. Arm's C library and
# dynamic loader are laid over /usr/lib there.
WITH_QEMU = """
mount -t overlay -o lowerdir=/usr/aarch64-linux-gnu/lib:/usr/lib none /usr/lib
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
grep -v '^#' /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
exec "$@"
"""
UNPACK_PYTHON = """
import asyncio, os, sys, rattler
from rattler.package import BuildString
prefix, channel = sys.argv[1:]
client = rattler.Client.from_config(rattler.Config.from_toml('tls-root-certs = "system"'))
glibc = [
    rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version("2.28"), BuildString("0"))
    for name in ("__glibc", "__unix", "__linux")
]
async def main():
    gateway = rattler.Gateway(cache_dir=prefix + "-cache", client=client)
    platforms = ["linux-aarch64", "noarch"]
    records = await rattler.solve([channel], ["python 3.11.*"], gateway, platforms, virtual_packages=glibc)
    await rattler.install(records, prefix, cache_dir=prefix + "-cache", client=client, show_progress=False)
asyncio.run(main())
os._exit(0)
"""


def on_arm(*command, **options):
    namespace = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", WITH_QEMU, "-"]
    return succeed(*namespace, *command, **options)


def test_a_lock_for_arm_installs_and_runs(tmp_path, big):
    work, tools, prefix = tmp_path / "work", big / "arm-python", big / "arm"
    write(work / "requirements.txt", "numpy\nsix\n")
    made = envkit("init", "--platform", "linux-aarch64", cwd=work)
    assert made.status == 0, made.err
    assert "is for linux-aarch64" in envkit("sync", "-p", prefix, cwd=work).err

    succeed(sys.executable, "-c", UNPACK_PYTHON, tools, channel_url("conda-forge"))
    install = [
        "pip",
        "install",
        "--system-certs",
        "--python-platform",
        "aarch64-manylinux_2_28",
        "--python-version",
        "3.11",
    ]
    succeed(sys.executable, "-m", "uv", *install, "--target", tools / "lib/python3.11/site-packages", ROOT)
    arm_envkit = [tools / "bin/python", "-m", "envkit"]
    on_arm(*arm_envkit, "sync", "-p", prefix, cwd=work)
    script = "import platform, numpy, six; print(platform.machine(), numpy.ones(3).sum())"
    assert on_arm(prefix / "bin/python", "-c", script) == "aarch64 3.0\n"
    assert "OK: " in on_arm(*arm_envkit, "diff", "-p", prefix, cwd=work)
