"""The rules about records and files. Each test starts from a healthy environment, which raises nothing."""

import shutil

import pytest

from tests.fakes import Records, distribution_files, paths_data, sha256
from tests.support import envkit_json, write

SCRIPT = "#!/bin/sh\necho built\n"


@pytest.fixture
def env(records):
    records.pip("einops", "0.8.0", files={"einops/__init__.py": "", "einops/parsing.py": "def parse(): pass\n"})
    records.conda("ninja", "1.12", files={"bin/ninja": SCRIPT})
    (records.prefix / "bin/ninja").chmod(0o755)
    return records


def doctor(prefix):
    return envkit_json("doctor", "-p", prefix, "--only", "packages,files", "--deep")


def rules(run):
    return [rule for rule, _ in run.problems]


def test_the_healthy_environment(env):
    assert doctor(env.prefix).findings == []


def test_two_versions_side_by_side(env):
    for path, text in distribution_files("einops", "0.1", files={"einops/old.py": ""}, installer="pip")[1].items():
        write(env.site / path, text)
    assert doctor(env.prefix).problems == [("duplicate-metadata", "einops")]


def test_pip_was_killed_before_it_wrote_the_record(env):
    (env.site / "einops-0.8.0.dist-info/RECORD").unlink()
    assert doctor(env.prefix).problems == [("install-unfinished", "einops")]


def test_a_conda_record_was_cut(env):
    record = env.prefix / "conda-meta/ninja-1.12-h1_0.json"
    write(record, record.read_text()[:50])
    assert doctor(env.prefix).problems == [("record-unreadable", "ninja")]


def test_a_file_was_deleted(env):
    (env.site / "einops/parsing.py").unlink()
    assert doctor(env.prefix).problems == [("file-missing", "einops")]


def test_a_full_quota_emptied_a_module(env):
    write(env.site / "einops/parsing.py", "")
    assert doctor(env.prefix).problems == [("file-truncated", "einops")]


def test_a_program_lost_its_executable_bit(env):
    (env.prefix / "bin/ninja").chmod(0o644)
    assert doctor(env.prefix).problems == [("file-unusable", "ninja")]


def test_a_folder_stands_where_a_file_belongs(env):
    (env.site / "einops/parsing.py").unlink()
    (env.site / "einops/parsing.py").mkdir()
    assert doctor(env.prefix).problems == [("file-wrong-kind", "einops")]


@pytest.mark.parametrize(("place", "expected"), [("scratch", ["file-outside-prefix"]), ("env/share", [])])
def test_a_package_was_moved_and_linked(env, tmp_path, place, expected):
    moved = shutil.move(env.site / "einops", tmp_path / place / "einops")
    (env.site / "einops").symlink_to(moved)
    assert rules(doctor(env.prefix)) == expected


def test_the_environment_was_moved(tmp_path):
    records = Records(tmp_path / "built-here")
    files = {"bin/tool": f"#!{records.prefix}/bin/python\n"}
    paths = paths_data(files)
    paths["paths"][0] |= {"prefix_placeholder": "/opt/placeholder", "file_mode": "text"}
    records.conda("tool", "1", files=files, paths_data=paths)
    (records.prefix / "bin/tool").chmod(0o755)
    assert doctor(records.prefix).problems == []
    moved = records.prefix.rename(tmp_path / "moved")
    assert doctor(moved).problems == [("environment-moved", str(moved))]


def add_link(env, name, target, **fields):
    """Record a package whose only file is a symbolic link, and return that link."""
    entry = {"_path": f"lib/{name}.so", "path_type": "softlink", "size_in_bytes": len(SCRIPT), "sha256": sha256(SCRIPT)}
    env.conda(name, "1", paths_data={"paths": [entry], "paths_version": 1}, **fields)
    (env.prefix / entry["_path"]).symlink_to(target)
    return env.prefix / entry["_path"]


def test_the_file_that_samba_leaves_for_a_link_is_no_working_copy(env):
    link = add_link(env, "libz", "../bin/ninja")
    link.unlink()
    link.write_text("XSym\n0012\n".ljust(1067))
    assert [finding["severity"] for finding in doctor(env.prefix).findings] == ["error"]


def test_a_copy_that_left_out_every_link_is_one_finding(env):
    links = [add_link(env, f"lib{number}", "../bin/ninja") for number in range(5)]
    links[0].unlink()
    assert doctor(env.prefix).problems == [("file-missing", "lib0")]
    for link in links[1:]:
        link.unlink()
    assert doctor(env.prefix).problems == [("file-missing", "symbolic links")]


def test_a_link_into_a_removed_package_is_fixed_by_installing_that_one(env):
    add_link(env, "libblas", "libopenblasp-r0.3.so", depends=["libopenblas >=0.3"])
    add_link(env, "libcblas", "libopenblasp-r0.3.so")
    findings = envkit_json("doctor", "-p", env.prefix, "--only", "files").findings
    fixes = {finding["subject"]: finding["fix"] for finding in findings}
    assert fixes["libcblas"].endswith(" libopenblas")


def test_a_link_to_a_file_of_an_older_release_of_another_package_is_no_loss(env):
    add_link(env, "gcc", "libstdc++.so.6.0.29")
    assert doctor(env.prefix).problems == []
