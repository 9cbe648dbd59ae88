"""`envkit hang JOB_ID` and `envkit sbatch --watch`, on two nodes of a real Slurm."""

import pytest

from tests.hang.jobs import check_on_cluster

pytestmark = pytest.mark.cluster


def test_a_hang_is_found_from_the_login_node_and_by_the_watchers(slurm, cpu_stack, tmp_path):
    check_on_cluster(slurm, tmp_path, "--prefix", cpu_stack)
