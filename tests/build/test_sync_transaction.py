"""A sync either reaches a whole, checked environment or leaves the old one. The last change can be rolled back."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from envkit.build.install.build_backend import unpack_sdist
from tests.build.workshop import is_clean, set_aside, site_of, synced, tree
from tests.fakes import make_venv
from tests.support import ROOT, clean_variables, envkit, envkit_command, succeed, write


@pytest.fixture
def working(shop):
    """A venv with a 1 in it."""
    shop.wheel("a", "1", script="run-a")
    synced(lock := shop.pip_lock("a==1"), make_venv(shop.prefix))
    return lock


@pytest.mark.parametrize(
    ("line", "source", "cause"),
    [
        ("a==2", "--index-url {stopped}/simple", "cannot download"),
        ("a==3", None, "no package index has a 3"),
        (f"a==2 --hash=sha256:{'0' * 64}", None, "wrong hash for a-2"),
    ],
)
def test_a_pin_that_cannot_be_fetched_changes_nothing(shop, server, working, line, source, cause):
    shop.wheel("a", "2")
    server.shutdown()
    server.server_close()
    before = tree(shop.prefix)
    run = envkit(
        "sync", shop.pip_lock(line, source=source and source.format(stopped=server.url)), "-p", shop.prefix, "-y"
    )
    assert run.status == 2 and cause in run.err, run.err
    assert tree(shop.prefix) == before


def test_a_build_sees_the_new_environment_and_its_failure_undoes_all(shop, working):
    shop.wheel("a", "2")
    shop.sdist("b", "1", "import a; raise SystemExit('cannot compile against a ' + a.version)")
    before = tree(shop.prefix)
    run = envkit("sync", shop.pip_lock("a==2", "b==1"), "-p", shop.prefix, "--yes")
    assert run.status == 2 and "cannot compile against a 2" in run.err and "was undone" in run.err
    assert tree(shop.prefix) == before


def test_a_failed_first_install_leaves_no_folder(shop):
    shop.sdist("b", "1", "raise SystemExit(1)")
    assert envkit("sync", shop.pip_lock("b==1"), "-p", shop.prefix).status == 2
    assert not shop.prefix.exists()


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_a_signal_in_the_middle_brings_the_old_environment_back(shop, working, name):
    shop.wheel("a", "2")
    shop.sdist("b", "1", f"import signal, time; os.kill(os.getppid(), signal.SIG{name}); time.sleep(60)")
    before = tree(shop.prefix)
    # Under nohup, or in a shell's background job, envkit would inherit the signal as ignored.
    command = envkit_command("sync", shop.pip_lock("a==2", "b==1"), "-p", shop.prefix, "--yes")
    run = subprocess.run(["env", "--default-signal", *command], env=clean_variables(), capture_output=True, text=True)
    assert run.returncode > 128 and "was undone" in run.stderr
    assert tree(shop.prefix) == before


@pytest.mark.parametrize("exists", [True, False])
def test_half_a_lock_is_refused(shop, exists):
    shop.wheel("requests", "2.32.3", requires=["urllib3>=1.21", "pysocks; extra == 'socks'"])
    shop.wheel("urllib3", "2.0")
    if exists:
        synced(shop.pip_lock("requests==2.32.3", "urllib3==2.0"), make_venv(shop.prefix))
    before, half = tree(shop.prefix), shop.pip_lock("requests==2.32.3")
    run = envkit("sync", half, "-p", shop.prefix, "--yes")
    assert run.status == 2 and all(words in run.err for words in ("no urllib3", "uv pip compile", "--no-deps"))
    assert "pysocks" not in run.err
    assert (tree(shop.prefix), shop.prefix.exists()) == (before, exists)
    synced(half, shop.prefix, "--no-deps")
    assert [path.name for path in site_of(shop.prefix).glob("[ru]*-info")] == ["requests-2.32.3.dist-info"]


def test_a_lock_that_lacks_what_its_own_extra_needs_is_refused(shop):
    shop.wheel("a", "1", requires=["b; extra == 'more'"])
    run = envkit("sync", shop.pip_lock("a[more]==1"), "-p", shop.prefix)
    assert run.status == 2 and "no b" in run.err
    shop.wheel("b", "1")
    synced(shop.pip_lock("a[more]==1", "b==1"), shop.prefix)


def test_half_a_conda_lock_is_refused(shop):
    lock = shop.conda_lock(shop.archive("a", "1", depends=["b >=1", "__linux"]))
    run = envkit("sync", lock, "-p", shop.prefix)
    assert run.status == 2 and "no b" in run.err and not shop.prefix.exists()


def test_what_an_sdist_needs_is_known_after_its_build_and_is_still_refused(shop, working):
    shop.sdist("b", "1", requires=["c"])
    before = tree(shop.prefix)
    run = envkit("sync", shop.pip_lock("a==1", "b==1"), "-p", shop.prefix, "--yes")
    assert run.status == 2 and "no c" in run.err and tree(shop.prefix) == before


def test_a_broken_bound_only_warns_and_all_that_freeze_writes_installs(shop):
    shop.wheel("a", "1", requires=["b<1", "c"])
    shop.wheel("b", "2")
    shop.wheel("c", "1")
    assert "warning: a 1 needs b<1" in synced(shop.pip_lock("a==1", "b==2", "c==1"), make_venv(shop.prefix)).err
    synced(shop.pip_lock("a==1", "b==2"), shop.prefix, "--no-deps")
    envkit("freeze", "-p", shop.prefix, "-o", shop.folder / "frozen", "--offline")
    synced(shop.folder / "frozen", shop.folder / "copy", env={"PIP_FIND_LINKS": shop.wheels, "PIP_NO_INDEX": 1})
    assert (site_of(shop.folder / "copy") / "a").exists()


def test_a_pasted_bug_report_is_not_installed(shop):
    report = write(
        shop.folder / "report.txt",
        "Collecting environment information...\nPyTorch version: 2.1.0\nPython version: 3.11.5 (main)\n\n"
        "Versions of relevant libraries:\n[pip3] torch==2.1.0\n[conda] pytorch  2.1.0  py3.11_cpu_0  pytorch\n",
    )
    run = envkit("sync", report, "-p", shop.prefix, "--dry-run")
    assert run.status == 2 and "cannot be installed" in run.err


def test_a_stale_lock_is_named(shop):
    shop.wheel("a", "1")
    lock = shop.pip_lock("a==1").rename(shop.folder / "requirements.txt")
    write(shop.folder / "requirements.in", "a\n")
    assert "stale" not in synced(lock, make_venv(shop.prefix)).err
    write(shop.folder / "requirements.in", "a\npeft\n")
    assert "the lock is stale" in synced(lock, shop.prefix).err


def test_a_stale_stack_is_named(shop):
    folder = shop.folder / "stack"
    shutil.copytree(ROOT / "stacks/cpu", folder)
    assert "stale" not in envkit("sync", folder, "-p", shop.prefix, "--dry-run").err
    write(folder / "requirements.in", (folder / "requirements.in").read_text() + "peft\n")
    assert "the lock is stale" in envkit("sync", folder, "-p", shop.prefix, "--dry-run").err


def with_script(shop, script):
    return shop.conda_lock(shop.archive("a", "2", {"share/a": "2", "bin/.a-post-link.sh": script}))


def test_a_post_link_script_runs_and_its_failure_undoes_what_it_added(shop):
    synced(shop.conda_lock(shop.archive("a", "1")), shop.prefix)
    before, script = tree(shop.prefix), 'mkdir "$PREFIX/made"; echo "$PKG_NAME" >"$PREFIX/made/file"'
    run = envkit("sync", with_script(shop, f"{script}; exit 3"), "-p", shop.prefix, "--yes")
    assert run.status == 2 and "post-link script of a" in run.err and tree(shop.prefix) == before
    synced(with_script(shop, script), shop.prefix)
    assert (shop.prefix / "made/file").read_text() == "a\n"


def test_a_result_that_fails_the_check_is_undone_unless_it_is_to_be_kept(shop):
    synced(shop.conda_lock(shop.archive("a", "1")), shop.prefix)
    before, lock = tree(shop.prefix), with_script(shop, 'rm "$PREFIX/share/a"')
    run = envkit("sync", lock, "-p", shop.prefix, "--yes")
    assert run.status == 1 and "share/a" in run.out and "Done" not in run.out and tree(shop.prefix) == before
    assert envkit("sync", lock, "-p", shop.prefix, "--yes", "--keep-failed").status == 1
    assert (shop.prefix / "conda-meta/a-2-0.json").exists()


def test_rollback_restores_an_upgrade_with_no_cache_and_can_be_rolled_back(shop, working):
    shop.wheel("a", "2")
    shop.wheel("b", "1", script="run-b")
    write(shop.prefix / "bin/run-b", "mine")
    before = tree(shop.prefix)
    assert "To free that: rm -r" in synced(shop.pip_lock("a==2", "b==1"), shop.prefix).out
    after = tree(shop.prefix)
    shutil.rmtree(shop.served)
    shutil.rmtree(shop.folder / "cache")
    plan = envkit("sync", "--rollback", "-p", shop.prefix, "--dry-run")
    assert "restore   pip   a 1" in plan.out and tree(shop.prefix) == after
    synced("--rollback", shop.prefix)
    assert tree(shop.prefix) == before and is_clean(working, shop.prefix)
    succeed(shop.prefix / "bin/run-a")
    synced("--rollback", shop.prefix)
    assert tree(shop.prefix) == after and set_aside(shop.prefix) == {"bin/run-b": "mine"}


def test_rollback_keeps_an_edit_that_was_made_since(shop):
    synced(shop.conda_lock(shop.archive("a", "1")), shop.prefix)
    synced(shop.conda_lock(shop.archive("a", "2")), shop.prefix)
    write(shop.prefix / "share/a/data.txt", "mine")
    synced("--rollback", shop.prefix)
    assert (shop.prefix / "share/a/data.txt").read_text() == "a 1\n"
    assert set_aside(shop.prefix) == {"share/a/data.txt": "mine"}


@pytest.mark.parametrize(("harm", "cause"), [("free", "no earlier state"), ("purge", "has lost files")])
def test_rollback_is_refused_without_a_whole_copy(shop, harm, cause):
    synced(shop.conda_lock(shop.archive("a", "1")), shop.prefix)
    run = synced(lock := shop.conda_lock(shop.archive("a", "2")), shop.prefix)
    if harm == "free":
        subprocess.run(run.out.partition("To free that: ")[2].splitlines()[0], shell=True, check=True, timeout=60)
    else:
        next(shop.prefix.glob("etc/envkit/rollback/*/files/share/a/data.txt")).unlink()
    refused = envkit("sync", "--rollback", "-p", shop.prefix, "--yes")
    assert refused.status == 2 and cause in refused.err and is_clean(lock, shop.prefix)


def pip_install(shop, *arguments):
    succeed(sys.executable, "-m", "pip", "--python", shop.prefix / "bin/python", "install", "--no-index", *arguments)


def test_rollback_does_not_break_what_pip_has_installed_since(shop, working):
    shop.wheel("b", "1")
    synced(shop.pip_lock("b==1"), shop.prefix)
    pip_install(shop, shop.wheel("later", "1", requires=["b"]))
    before = tree(shop.prefix)
    run = envkit("sync", "--rollback", "-p", shop.prefix, "--yes")
    assert run.status == 2 and "later 1 needs b" in run.err and tree(shop.prefix) == before
    pip_install(shop, shop.wheel("rival", "1", files={"a/__init__.py": ""}))
    run = envkit("sync", "--rollback", "-p", shop.prefix, "--yes", "--no-deps")
    assert run.status == 2 and "a/__init__.py of rival 1" in run.err


def test_a_build_tool_that_the_lock_lacks_is_used_and_not_installed(shop, working):
    shop.wheel("tool", "1")
    shop.wheel("tool", "2")
    shop.sdist("b", "1", "import a, tool; assert tool.version == '2'", tools=["tool>=2"])
    assert "the lock lacks tool>=2" in synced(lock := shop.pip_lock("a==1", "b==1", "tool==1"), shop.prefix).err
    assert is_clean(lock, shop.prefix)


def test_an_sdist_that_needs_a_tool_to_know_its_version_is_built_with_that_tool(shop):
    shop.wheel("versioner", "1")
    # The stand-in for setuptools-scm is named only by a hook, as setup_requires is.
    sdist = shop.sdist("b", "1")
    project = unpack_sdist(sdist, shop.folder / "unpacked")
    with open(project / "backend.py", "a") as backend:
        backend.write(
            "\nimport importlib.util, os\nget_requires_for_build_wheel = lambda settings=None: ['versioner']\n"
            "def build_wheel(folder, settings=None, metadata=None, build=build_wheel):\n"
            "    name = build(folder)\n"
            "    new = name if importlib.util.find_spec('versioner') else name.replace('-1-', '-0-')\n"
            "    os.rename(f'{folder}/{name}', f'{folder}/{new}')\n"
            "    return new\n"
        )
    with tarfile.open(sdist, "w:gz") as archive:
        archive.add(project, project.name)
    assert "built with unpinned tools" in synced(shop.pip_lock("b==1"), shop.prefix).err


def test_an_sdist_that_builds_another_version_is_refused_and_not_cached(shop):
    shop.sdist("b", "0").rename(shop.wheels / "b-1.tar.gz")
    run = envkit("sync", shop.pip_lock("b==1"), "--download-only")
    assert run.status == 2 and "built b-0" in run.err
    assert not list(shop.folder.glob("cache/packages/built-*"))


def test_a_moved_venv_is_repaired_with_the_pip_that_its_lock_leaves_out(shop):
    shop.wheel("a", "1", script="run-a")
    synced(lock := shop.pip_lock("a==1"), shop.prefix)
    synced(lock, moved := shop.prefix.rename(shop.folder / "moved"), "--offline")
    assert is_clean(lock, moved) and str(moved) in succeed(moved / "bin/pip", "--version")
    assert succeed("bash", "-c", '. "$0/bin/activate"; command -v run-a', moved) == f"{moved}/bin/run-a\n"


def test_an_editable_in_place_of_a_locked_release_is_named(shop, working):
    origin = {"url": shop.folder.as_uri(), "dir_info": {"editable": True}}
    write(site_of(shop.prefix) / "a-1.dist-info/direct_url.json", json.dumps(origin))
    run = synced(shop.pip_lock("a==2"), shop.prefix)
    assert "your editable a 1 stays" in run.err and "apart from your editable" in run.out
