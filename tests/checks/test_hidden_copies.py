"""A required package that is missing may only have gone off the import path."""

from tests.fakes import CopiedPython, Records, Venv
from tests.support import envkit_json, write


def message(environment, **variables):
    environment.pip("tool", "1", ["lab-tools"])
    (finding,) = envkit_json("doctor", "-p", environment.prefix, "--only", "packages", env=variables).findings
    return finding["message"].removeprefix("tool 1 needs lab-tools, but it is not installed.")


def test_a_layer_whose_folder_is_gone(tmp_path):
    venv = Venv(tmp_path / "env")
    write(venv.site / "project.pth", "/gone/src\n")
    assert message(venv) == ""
    write(venv.site / "lab.pth", "/gone/lib/python3.11/site-packages\n")
    assert "lab.pth adds /gone/lib" in message(venv)


def test_a_base_that_is_no_longer_inherited(tmp_path):
    base = CopiedPython(tmp_path / "base")
    venv = base.venv(tmp_path / "env", inherits=False)
    assert message(venv) == ""
    base.pip("lab-tools", "1")
    assert "include-system-site-packages = false" in message(venv)


def test_a_user_site_that_is_turned_off(tmp_path):
    Records(tmp_path / "home/.local").pip("lab-tools", "1")
    assert "PYTHONNOUSERSITE hides" in message(Records(tmp_path / "env"), HOME=tmp_path / "home", PYTHONNOUSERSITE=1)
