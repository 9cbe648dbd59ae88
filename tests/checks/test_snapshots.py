"""Snapshots, `diff --against` and `freeze`."""

import json
import socket

import jsonschema
import msgspec
import pytest

from envkit.locks.snapshot import Snapshot
from tests.fakes import SUBDIR, Records, compile_library, make_venv, make_wheel
from tests.support import ROOT, envkit, envkit_json, succeed, write

SCHEMA = json.loads((ROOT / "envkit/schemas/snapshot.schema.json").read_text())


def snapshot(prefix, file, **env):
    assert envkit("snapshot", "-p", prefix, "-o", file, env=env).status == 0
    jsonschema.validate(json.loads(file.read_text()), SCHEMA)
    return file


def test_the_shipped_schema_is_current():
    assert {key: value for key, value in SCHEMA.items() if key != "$schema"} == json.loads(
        json.dumps(msgspec.json.schema(Snapshot))
    )


def test_a_stored_snapshot_of_version_1_opens():
    stored = ROOT / "tests/checks/snapshot-1.json"
    assert envkit_json("diff", stored, "--against", stored).findings == []


def test_two_snapshots_open_with_the_mpi(tmp_path):
    for name, mpi, version in (("a", "openmpi", "1"), ("b", "mpich", "2")):
        records = Records(tmp_path / name)
        records.conda(mpi, "5.0")
        for number in range(50):
            records.pip(f"harmless{number}", version)
        snapshot(records.prefix, tmp_path / f"{name}.json", NCCL_DEBUG=f"{version}", PYTHONPATH=f"{records.prefix}/x")
    arguments = ("diff", tmp_path / "a.json", "--against", tmp_path / "b.json")
    run = envkit_json(*arguments)
    assert run.problems[:2] == [("package-missing", "mpich"), ("package-extra", "openmpi")]
    assert [subject for rule, subject in run.problems if rule == "variable-differs"] == ["NCCL_DEBUG"]
    text = envkit(*arguments).out
    assert text.partition("there\n")[2].split()[:5] == ["error", "mpich", "absent", "5.0", "h1_0"]
    assert "50 other differences" in text and len(text.splitlines()) < 25


def test_what_really_loads_is_compared_and_prefixes_are_not(tmp_path):
    one, other = make_venv(tmp_path / "one"), make_venv(tmp_path / "other")
    assert envkit_json("diff", "-p", one, "--against", other).findings == []
    library = compile_library(tmp_path / "libnccl.so.2", "int x;")
    theirs = snapshot(other, tmp_path / "theirs.json", LD_PRELOAD=library)
    expected = [("library-differs", "libnccl.so.2"), ("variable-differs", "LD_PRELOAD")]
    assert envkit_json("diff", "-p", one, "--against", theirs).problems == expected
    assert envkit_json("diff", "-p", one, theirs).problems == expected
    document = json.loads(theirs.read_text())
    document["host"]["driver"] = "470.82"
    assert ("host-differs", "driver") in envkit_json("diff", "-p", one, write(theirs, json.dumps(document))).problems
    newer = envkit("diff", "-p", one, "--against", write(theirs, json.dumps({**document, "schema": 2})))
    assert newer.status == 2 and "version 2" in newer.err


def test_a_broken_environment_has_a_snapshot_that_says_so(tmp_path):
    prefix = make_venv(tmp_path / "env")
    healthy = snapshot(prefix, tmp_path / "healthy.json")
    write(prefix / "bin/python", "#!/bin/sh\nexit 3\n", 0o755)
    run = envkit_json("diff", snapshot(prefix, tmp_path / "broken.json"), "--against", healthy)
    assert (run.status, run.problems[0][0], run.statuses["linking"]) == (1, "python-broken", "skipped")


@pytest.mark.parametrize("output_format", ["text", "json", "markdown", "junit"])
def test_planted_tokens_appear_nowhere(tmp_path, records, output_format):
    channel = "https://me:SEKRET1@conda.example/t/SEKRET2/private"
    records.conda("zlib", "1", url=f"{channel}/{SUBDIR}/zlib-1-h1_0.conda")
    repository = {"url": "https://SEKRET3@git.example/a.git", "vcs_info": {"vcs": "git", "commit_id": "a" * 40}}
    records.pip("a", "1", origin=repository)
    records.pip("b", "1", origin={"url": "https://files.example/b-1-py3-none-any.whl?token=SEKRET4"})
    env = {"HF_TOKEN": "SEKRET5aaaa", "DS_API_KEY": "SEKRET6", "NCCL_X": "SEKRET5aaaa https://u:SEKRET7@x.example"}
    lock = "--index-url https://u:SEKRET8@index.example\na @ git+https://u:SEKRET9@git.example/a.git@bbbbbbb\n?https://u:SEKRET0@x"
    common = ("-p", records.prefix, "--format", output_format)
    runs = [
        envkit("diff", "-", *common, stdin=lock, env=env),
        envkit("freeze", *common, "--offline", "-o", tmp_path / "out", env=env),
        envkit("diff", *common, "--against", Records(tmp_path / "other").prefix, env=env),
    ]
    files = [*(tmp_path / "out").iterdir(), snapshot(records.prefix, tmp_path / "snapshot.json", **env)]
    assert [run.status for run in runs] == [1, 0, 1]
    for text in [*(run.out + run.err for run in runs), *(file.read_text() for file in files)]:
        assert "SEKRET" not in text
    assert str(records.prefix) not in files[-1].read_text() and f'"{socket.gethostname()}"' not in files[-1].read_text()


def test_a_frozen_venv_is_rebuilt_and_says_what_it_cannot_hold(tmp_path):
    prefix = make_venv(tmp_path / "env", pip=True)
    succeed(prefix / "bin/pip", "install", "six==1.16.0", make_wheel(tmp_path / "wheels", "local", "1"))
    module = next(prefix.glob("lib/*/site-packages/six.py"))
    write(module, module.read_text() + "# patched\n")
    run = envkit_json("freeze", "-p", prefix, "-o", tmp_path / "lock")
    assert run.problems == [("not-reproducible", "local"), ("not-reproducible", "six")]
    synced = envkit("sync", tmp_path / "lock", "-p", tmp_path / "copy")
    assert synced.status == 0, synced.err
    assert envkit_json("diff", "-p", tmp_path / "copy", "--against", prefix).findings == []
    assert envkit_json("diff", "-p", tmp_path / "copy", tmp_path / "lock").problems == []
