import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.fakes import Records, solve_and_install
from tests.slurm import Cluster
from tests.support import envkit, restore, succeed

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def big(tmp_path_factory):
    """A folder for gigabytes. Unlike pytest's own, it is deleted at once."""
    folder = tmp_path_factory.mktemp("big")
    os.environ.setdefault("ENVKIT_CACHE_DIR", str(folder / "cache"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def cpu_stack(big):
    """The real cpu stack. Tests must leave it as it is. ENVKIT_TEST_CPU_STACK names one that is already built."""
    if built := os.environ.get("ENVKIT_TEST_CPU_STACK"):
        succeed("cp", "-al", built, big / "pristine")
        return Path(built)
    prefix = big / "cpu"
    run = envkit("sync", "--stack", "cpu", "--prefix", prefix)
    assert run.status == 0, run.err
    succeed("cp", "-al", prefix, big / "pristine")
    return prefix


@pytest.fixture
def breakable(cpu_stack, big):
    """The real cpu stack, put back after the test. Replace files; never edit them in place."""
    yield cpu_stack
    restore(big / "pristine", cpu_stack)


@pytest.fixture(scope="session")
def make_conda_env(big):
    return lambda name, *specs: solve_and_install(big / name, big / "rattler", *specs)


@pytest.fixture(scope="session")
def program(make_conda_env):
    """The machine's own, or else conda-forge's package of that name."""
    return lambda name: shutil.which(name) or make_conda_env(name, name) / "bin" / name


@pytest.fixture(scope="session")
def conda_tools(make_conda_env, big):
    """The folder of the real conda and micromamba."""
    os.environ["CONDA_PKGS_DIRS"] = str(big / "pkgs")
    os.environ["CONDA_REGISTER_ENVS"] = "false"
    return make_conda_env("conda-tools", "conda", "micromamba", "python 3.12.*") / "bin"


@pytest.fixture
def records(tmp_path):
    return Records(tmp_path / "env")


@pytest.fixture(scope="session")
def slurm():
    assert os.geteuid() == 0, "the cluster needs root, to make its namespaces"
    # Short, because munge's socket lies in it.
    folder = Path(tempfile.mkdtemp(prefix="envkit-slurm-"))
    folder.chmod(0o755)
    cluster = Cluster(folder)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(folder, ignore_errors=True)
