"""How `lock --mpi` edits a spec."""

import pytest

from envkit.build.site_mpi import choose_mpi
from envkit.errors import InputError
from tests.support import write

CONDA = "dependencies:\n  - python=3.11\n{}  # Mine\n  - mpich-tools\n"


def test_it_goes_to_the_sites_mpi_and_back_and_keeps_the_other_lines(tmp_path):
    conda = write(tmp_path / "environment.in.yml", CONDA.format("  - openmpi=5\n  - mpi4py\n"))
    pip = write(tmp_path / "requirements.in", "torch\n")
    assert choose_mpi(tmp_path, "conda") == {}
    assert choose_mpi(tmp_path, "site").keys() == {conda, pip}
    assert (conda.read_text(), pip.read_text().splitlines()[-1]) == (CONDA.format(""), "mpi4py>=4.1")
    assert choose_mpi(tmp_path, "site") == {}
    choose_mpi(tmp_path, "conda")
    assert (conda.read_text(), pip.read_text()) == (CONDA.format("  - openmpi=5\n  - mpi4py\n"), "torch\n")


def test_a_list_on_one_line_is_left_alone(tmp_path):
    write(tmp_path / "environment.in.yml", "dependencies: [python, openmpi]\n")
    with pytest.raises(InputError, match="lines of their own"):
        choose_mpi(tmp_path, "site")
