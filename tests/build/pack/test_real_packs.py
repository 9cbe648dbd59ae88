"""Packs of real environments, installed with the original gone and no network."""

import shutil

import pytest

from tests.build.test_stacks import BARE_SHELL, verifies_and_compiles
from tests.fakes import create_with
from tests.support import envkit, envkit_command, envkit_json, succeed

LONGER = "a/path/that/is/much/longer/than/that/of/the/original/and/too/long/for/the/first/line/of/a/script/env"


@pytest.fixture
def folder(big):
    (big / "p").mkdir()
    yield big / "p"
    shutil.rmtree(big / "p")


def install(pack, prefix):
    succeed("unshare", "--map-root-user", "--net", *envkit_command("sync", pack, "-p", prefix))


@pytest.mark.stacks
def test_the_cpu_stack_verifies_at_another_path(cpu_stack, folder):
    assert envkit_json("pack", "-p", cpu_stack, "-o", folder / "cpu").findings == []
    hidden = cpu_stack.rename(cpu_stack.with_name("hidden"))
    try:
        install(folder / "cpu", folder / LONGER)
        run = envkit_json("verify", "--deep", "--skip", "modules", "-p", folder / LONGER, env=BARE_SHELL)
    finally:
        hidden.rename(cpu_stack)
    assert (run.status, run.findings) == (0, [])
    assert {run.statuses[name] for name in ("files", "mpi.mpirun", "compile.torch")} == {"passed"}


@pytest.mark.parametrize("tool", ["conda", "micromamba"])
def test_an_environment_in_which_pip_has_replaced_a_package_of_condas(conda_tools, folder, tool):
    original = folder / "original"
    create_with(conda_tools / tool, original, "python=3.12", "pip", "six=1.17", "curl")
    succeed(original / "bin/python", "-m", "pip", "install", "six==1.16.0", "tabulate")
    run = envkit_json("pack", "-p", original, "-o", folder / "mixed")
    assert (run.status, run.problems) == (0, [("pip-overwrote-conda", "six")])
    shutil.rmtree(original)
    install(folder / "mixed", folder / LONGER)
    # The pack's lock pins pip's release, so the replacement now counts as deliberate.
    findings = envkit_json("diff", "--deep", "-p", folder / LONGER).findings
    assert [(finding["severity"], finding["rule"]) for finding in findings] == [("note", "pip-overwrote-conda")]
    assert succeed(folder / LONGER / "bin/curl-config", "--prefix") == f"{folder / LONGER}\n"
    assert str(folder / LONGER) in succeed(folder / LONGER / "bin/openssl", "version", "-d")
    assert "Usage" in succeed(folder / LONGER / "bin/tabulate", "--help")
    assert "Nothing to do" in envkit("sync", folder / "mixed", "-p", folder / LONGER).out


@pytest.mark.stacks
@pytest.mark.parametrize(("stack", "places"), [("cpu", [LONGER, "e"]), ("cuda12", [LONGER])])
def test_a_stack_compiles_its_ops_from_a_pack_and_is_packed_again(stack, places, folder):
    prefix = folder / "original"
    assert envkit("sync", "--stack", stack, "-p", prefix).status == 0
    for place in places:
        assert envkit("pack", "-p", prefix, "-o", folder / "pack").status == 0
        shutil.rmtree(prefix)
        install(folder / "pack", prefix := folder / place)
        verifies_and_compiles(stack, prefix)
