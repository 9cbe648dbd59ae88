"""One environment, made by hand with conda and pip, and exported by every tool in every format."""

import re
import shutil

import pytest
from uv import find_uv_bin

from tests.fakes import create_with
from tests.support import envkit, envkit_json, succeed, write

EXPORTS = [
    *(f"conda list -p ENV {o}" for o in ("", "--export", "--explicit", "--explicit --md5", "--json", "--canonical")),
    *(f"conda export -p ENV {o}" for o in ("", "--no-builds", "--from-history", "--json", "--format requirements")),
    *(f"micromamba list -p ENV {o}" for o in ("", "--export", "--explicit", "--json", "--canonical")),
    *(f"micromamba env export -p ENV {o}" for o in ("", "--explicit", "--no-builds", "--channel-subdir", "--json")),
    *(f"pip {o}" for o in ("freeze", "freeze --all", "list", "list -v", "list --format json", "list --format freeze")),
    *(f"uv pip {o} -p ENV" for o in ("freeze", "list", "list --format json")),
]


@pytest.fixture(scope="module")
def handmade(big, conda_tools):
    prefix = big / "handmade"
    create_with(conda_tools / "conda", prefix, "python=3.12", "mpich", "pyyaml")
    succeed(prefix / "bin/python", "-m", "pip", "install", "einops==0.8.0", "graphviz", "typing_extensions")
    yield prefix
    shutil.rmtree(prefix)


def test_no_export_differs_until_one_package_changes(handmade, conda_tools, tmp_path):
    tools = {"pip": handmade / "bin/pip", "uv": find_uv_bin()}
    files = {}
    for command in EXPORTS:
        tool, *arguments = command.replace("ENV", str(handmade)).split()
        text = succeed(tools.get(tool, conda_tools / tool), *arguments)
        files[command] = write(tmp_path / re.sub(r"\W", "_", command), text)

    def problems():
        runs = {c: envkit_json("diff", file, "-p", handmade, "--only", "packages") for c, file in files.items()}
        return {command: run.problems if run.out else run.err for command, run in runs.items()}

    assert {command: found for command, found in problems().items() if found} == {}
    succeed(tools["pip"], "install", "einops==0.7.0")
    changed = [("package-version-mismatch", "einops")]
    assert problems() == {command: changed * ("einops" in file.read_text()) for command, file in files.items()}


def test_freeze_then_sync_gives_an_equal_environment(handmade, tmp_path):
    frozen = envkit_json("freeze", "-p", handmade, cwd=tmp_path)
    assert (frozen.status, frozen.findings) == (0, [])
    assert "--hash=sha256:" in (tmp_path / "requirements.txt").read_text()
    again = envkit("freeze", "-p", handmade, cwd=tmp_path)
    assert again.status == 2 and "--force" in again.err
    synced = envkit("sync", "-p", tmp_path / "copy", cwd=tmp_path)
    assert synced.status == 0, synced.err
    run = envkit_json("diff", "-p", tmp_path / "copy", "--against", handmade)
    assert (run.status, run.findings) == (0, [])
    shutil.rmtree(tmp_path / "copy")
