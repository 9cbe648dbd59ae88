import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.fakes import SITE, Records, solve_and_install
from tests.offline import RefusingProxy
from tests.selection import TESTS_WITH_THEIR_OWN_CACHE, is_slow, uses_real_environment
from tests.slurm import Cluster
from tests.support import ROOT, envkit, launcher, restore, succeed

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")
# No site file of the developer's machine may change a test's result.
os.environ["ENVKIT_SITE"] = ""


def is_parallel(config):
    """Return whether this process is one of pytest-xdist's workers."""
    return hasattr(config, "workerinput")


# This runs first, so that `-m` and pytest-xdist see the markers.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        if "conda_tools" in item.fixturenames:
            # One worker runs all of these, so that conda and its packages are downloaded once.
            item.add_marker(pytest.mark.xdist_group("conda"))
    if is_parallel(config):
        # With the short tests last, the workers finish together.
        items.sort(key=lambda item: not is_slow(item))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Delete the workers' shared cache once all of them have finished."""
    if cache := getattr(node, "workeroutput", {}).get("shared_cache"):
        node.config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_runtest_setup(item):
    # A fork saves little in a long test, and only a new process shows a missing import.
    launcher.may_fork = not uses_real_environment(item)


def pytest_sessionfinish():
    launcher.stop()


@pytest.fixture(scope="session")
def refusing_proxy():
    with RefusingProxy() as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(autouse=True)
def no_network(request, refusing_proxy, tmp_path_factory):
    """Fail a fast test that asks for anything from the network."""
    if request.node.get_closest_marker("slow"):
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        for name, value in refusing_proxy.variables().items():
            patch.setenv(name, value)
        # The developer's own cache could hide a download.
        patch.setenv("ENVKIT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "fast-cache"))
        yield
    hosts = refusing_proxy.take_real_hosts()
    assert not hosts, f"a test that needs the network must be marked slow; this one asked for {', '.join(hosts)}"


@pytest.fixture(scope="session")
def big(request, tmp_path_factory):
    """A folder for gigabytes. Unlike pytest's own, it is deleted as soon as the tests end."""
    folder = tmp_path_factory.mktemp("big")
    cache = folder / "cache"
    if is_parallel(request.config):
        # Each worker builds a cpu stack of its own, which takes seconds once the packages are in the cache.
        cache = tmp_path_factory.getbasetemp().parent / "shared-cache"
        request.config.workeroutput["shared_cache"] = str(cache)
    os.environ.setdefault("ENVKIT_CACHE_DIR", str(cache))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def own_cache(request):
    if is_parallel(request.config) and request.node.originalname in TESTS_WITH_THEIR_OWN_CACHE:
        cache = request.getfixturevalue("tmp_path") / "own-cache"
        request.getfixturevalue("monkeypatch").setenv("ENVKIT_CACHE_DIR", str(cache))


@pytest.fixture(scope="session")
def cpu_stack(request, big):
    """The real cpu stack. Tests must leave it as it is.

    ENVKIT_TEST_CPU_STACK names one that is already built. A parallel run ignores it, because one worker would
    break the stack while another uses it.
    """
    built = os.environ.get("ENVKIT_TEST_CPU_STACK")
    if built and not is_parallel(request.config):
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
def nccl_wheel(big):
    """The real NCCL of the default stack, as pip installs it, in a folder of its own."""
    (pin,) = re.findall(r"^nvidia-nccl-cu12==\S+", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    succeed(sys.executable, "-m", "pip", "install", "--no-deps", "--target", big / "nccl", pin)
    return big / "nccl"


@pytest.fixture
def stack_with_nccl(breakable, nccl_wheel):
    """The real cpu stack, which has conda's libfabric, with the real NCCL added."""
    succeed("cp", "-al", *nccl_wheel.iterdir(), breakable / SITE)
    return breakable


@pytest.fixture(scope="session")
def make_conda_env(big):
    return lambda name, *specs: solve_and_install(big / name, big / "rattler", *specs)


@pytest.fixture(scope="session")
def program(make_conda_env):
    """A function that finds a program on this machine, or else installs conda-forge's package of that name."""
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
