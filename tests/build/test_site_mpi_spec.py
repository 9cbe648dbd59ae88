"""How `lock --mpi` edits a spec."""

from pathlib import Path

import pytest

from envkit.build.site_mpi import with_mpi
from envkit.build.spec import Spec
from envkit.errors import InputError

CONDA = "dependencies:\n  - python=3.11\n{}  # Mine\n  - mpich-tools\n"


def test_it_goes_to_the_sites_mpi_and_back_and_keeps_the_other_lines():
    spec = Spec(conda_file=Path("e.yml"), conda_text=CONDA.format("  - openmpi=5\n  - mpi4py\n"), pip_text="torch\n")
    assert with_mpi(spec, "conda") == spec
    site = with_mpi(spec, "site")
    assert (site.conda_text, site.pip_text.splitlines()[-1]) == (CONDA.format(""), "mpi4py>=4.1")
    assert with_mpi(site, "site") == site
    assert with_mpi(site, "conda") == spec


def test_a_list_on_one_line_is_left_alone():
    with pytest.raises(InputError, match="lines of their own"):
        with_mpi(Spec(conda_file=Path("e.yml"), conda_text="dependencies: [python, openmpi]\n"), "site")
