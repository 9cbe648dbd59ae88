import os

import pytest

from tests.fakes import Venv
from tests.support import envkit, write


def script(prefix, text):
    return f"#!{prefix}/bin/python\nimport sys\nprint({text!r}, sys.prefix)\n"


@pytest.fixture
def original(tmp_path):
    """A real venv, with a command and a module that hold its prefix."""
    venv = Venv(tmp_path / "original")
    files = {"tool/__init__.py": f"HOME = '{venv.prefix}/share'\n", "../../../bin/tool": script(venv.prefix, "tool")}
    venv.pip("tool", "1.0", files=files)
    venv.pip("plain", "1.0")
    os.chmod(venv.prefix / "bin/tool", 0o755)
    write(venv.prefix / "share/notes.txt", "of no package\n")
    return venv


@pytest.fixture
def pack(original, tmp_path):
    run = envkit("pack", "-p", original.prefix, "-o", tmp_path / "env.tar.zst")
    assert run.status == 0, run.out + run.err
    return tmp_path / "env.tar.zst"
