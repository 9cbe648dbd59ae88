"""Making a pack, and installing it."""

import io
import json
import os
import shutil
import tarfile

import pytest
import zstandard

from envkit.build.pack.relocation import Relocator
from tests.fakes import CopiedPython, compile_library, paths_data
from tests.support import envkit, envkit_json, succeed, write


def state_of(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["e", "it's a much longer path/" * 7 + "e"], ids=["shorter", "longer"])
def test_it_is_installed_at_any_path_and_can_be_packed_again(original, pack, tmp_path, name):
    shutil.rmtree(original.prefix)
    prefix, again = tmp_path / name, tmp_path / "again"
    assert envkit("sync", pack, "-p", prefix).status == 0
    assert succeed(prefix / "bin/tool") == f"tool {prefix}\n"
    assert succeed("bash", "-c", 'source "$0/bin/activate"; echo "$VIRTUAL_ENV"', prefix) == f"{prefix}\n"
    assert envkit_json("diff", "--deep", "--only", "packages,files", "-p", prefix).findings == []
    assert envkit_json("diff", pack, "--deep", "--only", "files", "-p", prefix).statuses["pack"] == "passed"
    assert "Nothing to do" in envkit("sync", pack, "-p", prefix).out
    if "'" not in name:
        assert envkit("pack", "-p", prefix, "-o", pack).status == envkit("sync", pack, "-p", again).status == 0
        assert succeed(again / "bin/python", "-c", "import tool; print(tool.HOME)") == f"{again}/share\n"


def test_the_same_bytes_each_time_that_tar_can_read_and_the_original_is_unchanged(original, pack, tmp_path):
    write(original.prefix / os.fsdecode(b"share/caf\xe9"), "a name that is not UTF-8")
    before = state_of(original.prefix)
    for output in (pack, tmp_path / "second"):
        assert envkit("pack", "-p", original.prefix, "-o", output).status == 0
    assert pack.read_bytes() == (tmp_path / "second").read_bytes() and state_of(original.prefix) == before
    plain = zstandard.ZstdDecompressor().stream_reader(pack.read_bytes(), read_across_frames=True).read()
    with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
        assert archive.extractfile("bin/tool").read() == (original.prefix / "bin/tool").read_bytes()
        assert b"plain==1.0" in archive.extractfile("etc/envkit/requirements.txt").read()


@pytest.mark.parametrize("text", ["", "__version__ = '6.6'\n"], ids=["size", "hash"])
def test_a_damaged_environment_is_refused_and_the_earlier_pack_stays(original, pack, text):
    before = pack.read_bytes()
    write(original.site / "plain/__init__.py", text)
    os.utime(original.site / "plain/__init__.py", (2**31, 2**31))
    run = envkit_json("pack", "-p", original.prefix, "-o", pack)
    assert (run.status, run.statuses["pack"], run.findings[0]["subject"]) == (1, "skipped", "plain")
    assert pack.read_bytes() == before and not list(pack.parent.glob(".*partial"))


def test_what_cannot_travel_is_named_and_an_unmet_requirement_is_no_damage(original, tmp_path):
    source = write(tmp_path / "project/mine.py", "").parent
    origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
    original.pip("mine", "1", ["absent"], {"mine.pth": f"{source}\n"}, origin)
    write(original.site / "extra.pth", f"{tmp_path}\n")
    (original.prefix / "data").symlink_to(source)
    (original.prefix / "inside").symlink_to(original.prefix / "share")
    run = envkit_json("pack", "-p", original.prefix, "-o", tmp_path / "p")
    named = [subject for rule, subject in run.problems if rule == "not-in-pack"]
    assert (run.status, sorted(named)) == (0, ["extra.pth", "links", "mine", "python"])
    assert "inside" not in "".join(finding["message"] for finding in run.findings if finding["subject"] == "links")
    assert envkit("sync", tmp_path / "p", "-p", tmp_path / "new").status == 0
    assert os.readlink(tmp_path / "new/inside") == "share"


def test_where_it_does_not_write(original, tmp_path):
    for output, cause in (
        (original.prefix / "p", "inside the environment"),
        (write(tmp_path / "a", "x"), "not a pack"),
    ):
        run = envkit("pack", "-p", original.prefix, "-o", output)
        assert run.status == 2 and cause in run.err


def test_a_layered_venv_says_what_it_takes_from_below(tmp_path):
    base = CopiedPython(tmp_path / "base")
    base.pip("lower", "1")
    base.venv(tmp_path / "venv").pip("upper", "1", ["lower"])
    run = envkit_json("pack", "-p", tmp_path / "venv", "-o", tmp_path / "p")
    assert "1 package from there" in run.findings[0]["message"]
    assert envkit("sync", tmp_path / "p", "-p", tmp_path / "new").status == 0
    assert envkit_json("diff", "--only", "packages,files", "-p", tmp_path / "new").problems == []
    shutil.rmtree(base.prefix)
    run = envkit("sync", tmp_path / "p", "-p", tmp_path / "newer")
    assert run.status == 2 and f"is a venv of {base.python}" in run.err


@pytest.mark.parametrize("name", ["numpy", "wheel"], ids=["an error for doctor", "a warning for doctor"])
def test_where_pip_has_replaced_a_package_of_condas_only_pips_files_must_be_whole(records, tmp_path, name):
    records.conda(name, "1.0", provides=name)
    shutil.rmtree(records.site / f"{name}-1.0.dist-info")
    records.pip(name, "2.0", files={f"{name}/__init__.py": "", f"{name}/new.py": "pass\n"})
    run = envkit_json("pack", "-p", records.prefix, "-o", tmp_path / "p")
    assert (run.status, run.problems) == (0, [("pip-overwrote-conda", name)])
    assert envkit("sync", tmp_path / "p", "-p", tmp_path / "copy").status == 0
    assert "Nothing to do" in envkit("sync", tmp_path / "p", "-p", tmp_path / "copy").out

    (records.site / name / "new.py").unlink()
    run = envkit_json("pack", "-p", records.prefix, "-o", tmp_path / "p")
    assert (run.status, run.problems) == (1, [("file-missing", name)])


def test_a_binary_takes_a_prefix_as_long_as_condas_placeholder(records, tmp_path):
    old, placeholder = str(records.prefix), "/p" * 100
    files = {"lib/data.bin": "\0" + f"{old}/lib".ljust(len(placeholder) + 4, "\0") + "\0\0next"}
    listed = paths_data(files)
    entry = listed["paths"][0]
    entry |= {"prefix_placeholder": placeholder, "file_mode": "binary", "sha256_in_prefix": entry["sha256"]}
    records.conda("native", "1", files=files, paths_data={**listed, "paths": [{**entry, "sha256": "0" * 64}]})
    assert envkit("pack", "-p", old, "-o", tmp_path / "p").status == 0
    fits = str(tmp_path / "x").ljust(len(placeholder), "x")
    assert envkit("sync", tmp_path / "p", "-p", fits).status == 0
    with open(f"{fits}/lib/data.bin") as stream:
        assert stream.read() == f"\0{fits}/lib\0\0next"
    assert envkit_json("diff", "--deep", "--only", "packages,files", "-p", fits).problems == []
    run = envkit("sync", tmp_path / "p", "-p", f"{fits}x")
    assert run.status == 2 and "room for a prefix of 200 characters" in run.err and not os.path.exists(f"{fits}x")


def test_the_run_path_of_a_library_that_was_compiled_here_follows_it(original, tmp_path):
    lib = original.prefix / "lib"
    compile_library(lib / "libinner.so", "int inner(void) { return 7; }")
    options = [f"-L{lib}", "-linner", f"-Wl,-rpath,{lib}"]
    compile_library(original.site / "outer.so", "int inner(void); int outer(void) { return inner(); }", *options)
    assert envkit("pack", "-p", original.prefix, "-o", tmp_path / "p").status == 0
    shutil.rmtree(original.prefix)
    prefix = tmp_path / ("longer" * 9)
    assert envkit("sync", tmp_path / "p", "-p", prefix).status == 0
    code = "import ctypes, site; print(ctypes.CDLL(site.getsitepackages()[0] + '/outer.so').outer())"
    assert succeed(prefix / "bin/python", "-c", code) == "7\n"


def test_a_short_prefix_is_told_from_other_paths():
    text = b"#!/usr/bin/env sh\n/env/bin -I/env/include /env2 /environment '/env'"
    assert (
        Relocator(["/env"]).text("a", text, "/n") == b"#!/usr/bin/env sh\n/n/bin -I/n/include /env2 /environment '/n'"
    )


def test_an_existing_environment_is_changed_with_nothing_lost_and_rolled_back(original, pack, tmp_path):
    prefix = tmp_path / "new"
    assert envkit("sync", pack, "-p", prefix).status == 0
    site = prefix / original.site.relative_to(original.prefix)
    write(site / "plain/__init__.py", "my edit")
    write(prefix / "share/notes.txt", "my notes")
    write(prefix / "share/mine.txt", "in nobody's way")
    shutil.rmtree(original.site / "tool")
    shutil.rmtree(original.site / "tool-1.0.dist-info")
    (original.prefix / "bin/tool").unlink()
    original.pip("newer", "2.0")
    assert envkit("pack", "-p", original.prefix, "-o", pack).status == 0
    before, plan = state_of(prefix), envkit("sync", pack, "-p", prefix, "--dry-run").out
    assert all(line in plan for line in ("install   pip   newer", "reinstall pip   plain", "remove    pip   tool"))
    assert f"set aside {prefix}/share/notes.txt" in plan
    assert envkit("sync", pack, "-p", prefix).status == 2 and state_of(prefix) == before
    assert envkit("sync", pack, "-p", prefix, "--yes").status == 0
    assert envkit_json("diff", pack, "--deep", "--only", "packages,files", "-p", prefix).findings == []
    assert envkit_json("diff", "--only", "packages", "-p", prefix).findings == []
    kept = [path.read_text() for path in prefix.glob("etc/envkit/set-aside-*/**/*") if path.is_file()]
    assert sorted(kept) == ["my edit", "my notes"] and (prefix / "share/mine.txt").exists()
    assert envkit("sync", "--rollback", "-p", prefix, "--yes").status == 0
    assert succeed(prefix / "bin/tool") == f"tool {prefix}\n" and not (site / "newer").exists()


def test_diff_tells_another_build_of_the_same_version(original, pack):
    original.pip("plain", "1.0", files={"plain/__init__.py": "built = 'from other source'\n"})
    original.pip("extra", "1.0")
    run = envkit_json("diff", pack, "--only", "packages,files", "-p", original.prefix)
    assert sorted(run.problems) == [("file-altered", "plain"), ("package-extra", "extra")]


def test_the_script_of_sbatch_runs_from_the_pack(pack):
    run = envkit("sbatch", "--pack", pack, "--", "train.py")
    assert f"cluster --quick --skip mpi --pack {pack})" in run.out and f"run --pack {pack} -- bash -c" in run.out
    assert "has no torch" in run.err and "activate" not in run.out
    assert json.loads(envkit("lint", "-", "--format", "json", stdin=run.out).out)["checks"][1]["status"] == "passed"
