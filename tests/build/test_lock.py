"""`envkit lock`, with the real solvers."""

import os
import shutil
import signal
import subprocess
import tarfile
import time

import pytest

from envkit.locks import stacks
from envkit.locks.reading import read_lock
from tests.build.workshop import Workshop
from tests.support import clean_variables, envkit, envkit_command, envkit_json, succeed, write

pytestmark = pytest.mark.usefixtures("big")
SMALL = "channels: [conda-forge]\ndependencies:\n- python=3.11\n"


def lock(folder, *options, **more):
    run = envkit("lock", *options, cwd=folder, **more)
    assert run.status == 0, run.err
    return {pin.name: pin.version for name in stacks.GENERATED[::2] for pin in read_lock(folder / name).pins}


@pytest.mark.parametrize("stack", ["cuda12", "cuda13", "cpu"])
def test_our_stacks_agree_with_their_specs_and_take_each_library_from_one_source(stack):
    folder = stacks.lock_folder(stack)
    assert envkit_json("lock", stacks.spec_folder(stack), "-o", folder, "--check").findings == []
    pins = read_lock(folder / stacks.CONDA_LOCK).pins + read_lock(folder / stacks.REQUIREMENTS).pins
    names = [pin.name for pin in pins]
    assert len(names) == len(set(names))
    assert all(pin.hashes and pin.url.startswith("${" if pin.manager == "conda" else "") for pin in pins)
    assert [name for name in names if name in ("openmpi", "mpich", "impi_rt")] == ["openmpi"]
    assert sum("nccl" in name for name in names) == (stack != "cpu")


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("environment.in.yml", "- libaio", "- libaio  # a comment", False),
        ("environment.in.yml", "- libaio", "- libaio\n  - zlib", True),
        ("requirements.in", "0.20.3", "0.20.2", True),
        ("requirements.txt", "einops==", "einops==1", True),
        ("environment.yml", "- zstd=", "- zstd=1", True),
        ("environment.yml", "- pip:\n  - -r requirements.txt\n", "", True),
    ],
)
def test_check_notices_an_edit(tmp_path, file, old, new, stale):
    assert envkit("lock", "--from", "cpu", cwd=tmp_path).status == 0
    assert old in (tmp_path / file).read_text()
    write(tmp_path / file, (tmp_path / file).read_text().replace(old, new))
    run = envkit_json("lock", "--check", cwd=tmp_path)
    assert (run.status, run.problems) == ((1, [("lock-stale", ".")]) if stale else (0, []))


def test_the_users_own_files_are_never_replaced(tmp_path):
    write(tmp_path / "environment.yml", SMALL)
    for arguments in ([], ["environment.yml"], ["--from", "cpu"]):
        assert envkit("lock", *arguments, cwd=tmp_path).status == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == [SMALL]


def test_pins_stay_until_they_are_upgraded(tmp_path):
    write(tmp_path / "environment.in.yml", SMALL + "- zlib=1.2.13\n- idna=3.4\n- six\n")
    write(tmp_path / "requirements.in", "requests\ncertifi==2024.2.2\n")
    # With no solver on PATH, as on a login node with no conda.
    first = lock(tmp_path, env={"PATH": "/usr/bin:/bin"})
    assert "idna" not in (tmp_path / "requirements.txt").read_text()

    write(tmp_path / "environment.in.yml", SMALL + "- zlib\n- idna\n")
    write(tmp_path / "requirements.in", "requests\n")
    second = lock(tmp_path)
    assert second == {name: version for name, version in first.items() if name != "six"}

    third = lock(tmp_path, "--upgrade", "idna", "--upgrade", "certifi")
    assert {name for name in second if third[name] != second[name]} == {"idna", "certifi"}
    assert lock(tmp_path, "--upgrade")["zlib"] != "1.2.13"


@pytest.mark.parametrize(
    ("conda", "pip", "named"),
    [
        ("- openmpi=5\n- mpich\n", "", ["openmpi", "mpich"]),
        ("- no-such-package-here\n", "", ["no-such-package-here"]),
        ("- idna=3.4\n", "idna>=3.7", ["conda provides idna 3.4", "idna>=3.7"]),
        ("- ninja\n", "ninja", ["would overwrite bin/ninja"]),
    ],
)
def test_a_conflict_names_the_packages(tmp_path, conda, pip, named):
    write(tmp_path / "environment.in.yml", SMALL + conda)
    write(tmp_path / "requirements.in", pip)
    run = envkit("lock", cwd=tmp_path)
    assert run.status == 2
    assert all(name in run.err.partition("envkit: ")[2] for name in named), run.err
    assert not (tmp_path / "conda-lock.yml").exists()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_add_and_remove_leave_condas_side_alone_and_a_failure_changes_nothing(tmp_path):
    write(tmp_path / "environment.in.yml", SMALL)
    write(tmp_path / "requirements.in", "# Mine\nsix\n")
    lock(tmp_path)
    before = contents(tmp_path)
    # With this alias, any use of a channel would fail.
    no_channel = {"CONDA_CHANNEL_ALIAS": f"{tmp_path.as_uri()}/nowhere"}
    added = envkit("add", "python-dateutil==2.9.0", cwd=tmp_path, env=no_channel)
    assert added.out.startswith("pip   python-dateutil: absent -> 2.9.0\nLocked "), added.err
    assert "    # via python-dateutil, requirements.in\n" in (tmp_path / "requirements.txt").read_text()
    assert "# via environment.in.yml" in (tmp_path / "environment.yml").read_text()
    assert "six stays in the lock, because of python-dateutil." in envkit("remove", "six", cwd=tmp_path).out
    assert envkit("add", "six", cwd=tmp_path).status == 0
    assert envkit("remove", "python_dateutil", cwd=tmp_path, env=no_channel).status == 0
    assert contents(tmp_path) == before
    for arguments in (["toolz", "six<0"], ["--conda", "no-such-package-here"]):
        assert envkit("add", *arguments, cwd=tmp_path).status == 2
        assert contents(tmp_path) == before
    assert "conda zlib: absent -> " in envkit("add", "--conda", "zlib", cwd=tmp_path).out
    assert envkit("remove", "zlib", cwd=tmp_path).status == 0
    assert contents(tmp_path) == before


def test_add_keeps_a_link_the_mode_and_the_line_endings_and_lists_only_real_changes(tmp_path):
    project(work := tmp_path / "work", "mine")
    write(work / "environment.in.yml", SMALL)
    (shared := tmp_path / "shared.in").write_bytes(b"# Ours\r\n-e .\r\n")
    shared.chmod(0o664)
    (work / "requirements.in").symlink_to(shared)
    lock(work)
    assert envkit("add", "six==1.16.0", cwd=work).out.startswith("pip   six: absent -> 1.16.0\nLocked ")
    assert envkit("remove", "mine", cwd=work).status == 0
    assert (shared.read_bytes(), shared.stat().st_mode & 0o777) == (b"# Ours\r\nsix==1.16.0\r\n", 0o664)


def test_flash_attn_is_added_without_installing_torch_and_is_built_last(tmp_path):
    assert envkit("lock", "--from", "cuda12", cwd=tmp_path).status == 0
    for name in ("flash-attn", "toolz"):
        run = envkit("add", name, cwd=tmp_path)
        assert run.status == 0 and "installing torch" not in run.err, run.err
        assert [pin.name for pin in read_lock(tmp_path / "requirements-source.txt").pins] == ["flash-attn"]
    assert "envkit add --conda cuda-version=13.0" in envkit("add", "torch==2.14.1", cwd=tmp_path).out
    assert "envkit add 'numpy<2'" in envkit("add", "torch==2.2.2", cwd=tmp_path).out


def test_a_second_platform_is_kept_and_gets_its_own_pins(tmp_path):
    write(tmp_path / "environment.in.yml", SMALL)
    write(tmp_path / "requirements.in", 'six\ntoolz; platform_machine == "aarch64"\n')
    lock(tmp_path, "--platform", "linux-64,linux-aarch64")
    arm = read_lock(tmp_path / "conda-lock.yml", "linux-aarch64").pins
    assert any("/linux-aarch64/python-" in pin.url for pin in arm)
    assert envkit("add", "idna==3.7", cwd=tmp_path).out.startswith("pip   idna: absent -> 3.7\n")
    assert read_lock(tmp_path / "conda-lock.yml", "linux-aarch64").pins == arm
    assert [pin.name for pin in read_lock(tmp_path / "requirements.txt").pins if pin.marker] == ["toolz"]
    assert envkit("lock", "--check", cwd=tmp_path).status == 0

    write(tmp_path / "environment.in.yml", SMALL + "platforms: [linux-64]\n")
    assert envkit("lock", "--check", cwd=tmp_path).status == 1
    assert "-> absent (linux-aarch64)" in envkit("lock", cwd=tmp_path).out
    assert not (tmp_path / "environment-linux-aarch64.yml").exists()


def test_variables_reach_the_activation_and_go_with_their_line(tmp_path, big):
    prefix, show = big / "variables", ["sh", "-c", 'echo "${NOTE-unset}"']
    for section, expected in (("variables:\n  NOTE: a $(b) 'c'\n", "a $(b) 'c'\n"), ("", "unset\n")):
        write(tmp_path / "environment.in.yml", SMALL + section)
        lock(tmp_path)
        assert section in (tmp_path / "environment.yml").read_text()
        assert envkit("sync", "-p", prefix, "--yes", cwd=tmp_path).status == 0
        assert envkit("run", "-p", prefix, "--", *show, new_process=True).out == expected
        assert envkit_json("diff", "-p", prefix, cwd=tmp_path).problems == []
    shutil.rmtree(prefix)


def test_pip_tools_finds_a_wheel_that_only_pips_configuration_names(tmp_path, big):
    shop = Workshop(tmp_path / "site")
    shop.wheel("site_tool_not_on_pypi", "1.0", requires=["six", "packaging"])
    settings = write(tmp_path / "pip.conf", f"[global]\nfind-links = {shop.wheels}\n")
    env = {"PIP_CONFIG_FILE": settings, "PIP_FIND_LINKS": None}
    write(tmp_path / "environment.in.yml", SMALL)
    write(tmp_path / "requirements.in", "site-tool-not-on-pypi\n")
    assert envkit("lock", cwd=tmp_path, env=env).status == 2
    assert lock(tmp_path, "--resolver", "pip-tools", env=env)["site-tool-not-on-pypi"] == "1.0"
    assert envkit("add", "toolz", cwd=tmp_path, env=env).status == 0
    pins = read_lock(tmp_path / "requirements.txt").pins
    assert [pin.name for pin in pins if pin.hashes] == ["site-tool-not-on-pypi", "six", "toolz"]
    assert "# via site-tool-not-on-pypi" in (tmp_path / "requirements.txt").read_text()
    assert envkit("add", "requests", cwd=tmp_path, env=env).status == 0
    assert "-> 2.29.0" in envkit("add", "requests<2.30", cwd=tmp_path, env=env).out
    failed = envkit("add", "six<0", cwd=tmp_path, env=env)
    assert failed.status == 2 and "six<0" in failed.err
    prefix = big / "pip-tools"
    assert envkit("sync", "-p", prefix, cwd=tmp_path, env=env).status == 0
    assert succeed(prefix / "bin/python", "-c", "import site_tool_not_on_pypi as tool; print(tool.version)") == "1.0\n"
    shutil.rmtree(prefix)


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    shop, cache, started = Workshop(tmp_path / "site"), tmp_path / "cache", tmp_path / "started"
    shop.sdist("slow", "1", code=f"open({str(started)!r}, 'w'); import time; time.sleep(600)")
    write(tmp_path / "work/environment.in.yml", SMALL)
    write(tmp_path / "work/requirements.in", f"--no-index\n-f {shop.wheels}\n")
    before = contents(tmp_path / "work")
    (temporary := tmp_path / "tmp").mkdir()
    env = clean_variables(ENVKIT_CACHE_DIR=cache, TMPDIR=temporary)
    with subprocess.Popen(
        envkit_command("add", "slow"),
        cwd=tmp_path / "work",
        env=env,
        # A test runner in the background passes on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        while not started.exists() and child.poll() is None:
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
    assert child.returncode == 130
    assert contents(tmp_path / "work") == before
    assert [*os.listdir(cache / "scratch"), *os.listdir(temporary), *cache.glob("solvers/uv/*/.tmp*")] == []


def project(folder, name, requires=()):
    write(folder / f"{name}/__init__.py", "")
    write(
        folder / "pyproject.toml",
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {list(requires)}\n',
    )


def test_a_real_project_on_top_of_our_stack(tmp_path, big):
    """Add a conda package, a PyPI package, local code, a git pin, and a package that imports torch to build."""
    work, repository, kernels = tmp_path / "work", tmp_path / "repository", tmp_path / "fastkernels-1.0"
    project(work, "mine", ["tabulate"])
    project(repository, "theirs")
    identity = ["-c", "user.name=test", "-c", "user.email=test@host.example"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "start"]):
        succeed("git", *command, cwd=repository)
    write(
        kernels / "setup.py",
        "import torch, setuptools\nopen('fastkernels.py', 'w').write(f'TORCH = \"{torch.__version__}\"')\n"
        "setuptools.setup(name='fastkernels', version='1.0', py_modules=['fastkernels'], install_requires=['torch'])\n",
    )
    (tmp_path / "links").mkdir()
    with tarfile.open(tmp_path / "links/fastkernels-1.0.tar.gz", "w:gz") as archive:
        archive.add(kernels, kernels.name)

    assert envkit("lock", "--from", "cpu", cwd=work).status == 0
    before = {pin.name: pin.version for name in stacks.GENERATED[::2] for pin in read_lock(work / name).pins}
    with open(work / "environment.in.yml", "a") as spec:
        spec.write("  - six\n")
    with open(work / "requirements.in", "a") as spec:
        spec.write(f"toolz\n-e .\ntheirs @ git+{repository.as_uri()}\n-f {tmp_path / 'links'}\nfastkernels\n")
    after = lock(work)
    assert before.items() <= after.items()
    assert {"six", "toolz", "tabulate", "hatchling"} <= after.keys()
    last = (work / "requirements-source.txt").read_text()
    assert all(
        text in last for text in ("-e .", "fastkernels==1.0", succeed("git", "rev-parse", "HEAD", cwd=repository))
    )
    assert envkit("lock", "--check", cwd=work).status == 0

    prefix = big / "project"
    synced = envkit("sync", "-p", prefix, cwd=work)
    assert synced.status == 0, synced.err
    assert "unpinned" not in synced.err
    verified = envkit_json("verify", "-p", prefix, "--skip", "compile", cwd=work)
    assert (verified.status, verified.problems) == (0, [])
    script = "import six, toolz, theirs, mine, fastkernels as f, torch\n"
    script += "print(mine.__file__, f.TORCH == torch.__version__)"
    assert succeed(prefix / "bin/python", "-c", script) == f"{work}/mine/__init__.py True\n"
    assert "Nothing to do" in envkit("sync", "-p", prefix).out
    shutil.rmtree(prefix)
