"""The cpu stack, locked for the site's MPI. Debian's MPICH and Open MPI are loaded through Lmod as the site's."""

import shutil
import sysconfig

import pytest

from tests.support import envkit, envkit_json, succeed, write

pytestmark = pytest.mark.cluster
SYSTEM_LIBRARIES = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
# For each MPI: Debian's library, the names that a site's installation gives it, and the programs.
INSTALLATIONS = {
    "mpich": ("libmpich.so.12", ["libmpi.so", "libmpi.so.12"], {"mpirun": "mpirun.mpich", "hydra_pmi_proxy": ""}),
    "openmpi": ("libmpi.so.40", ["libmpi.so"], {"mpirun": "mpirun.openmpi"}),
}


@pytest.fixture(scope="module")
def stack(big):
    locked = envkit("lock", big / "site-spec", "--from", "cpu", "--mpi", "site")
    assert locked.status == 0 and "openmpi" not in (big / "site-spec/conda-lock.yml").read_text(), locked.err
    built = envkit("sync", big / "site-spec", "--prefix", big / "site-stack")
    assert built.status == 0, built.err
    yield big / "site-stack"
    shutil.rmtree(big / "site-stack")


@pytest.fixture
def site_file(tmp_path):
    """A function that returns the variables for a site whose file lists these modules as its MPI."""
    for name, (library, links, programs) in INSTALLATIONS.items():
        root = tmp_path / name
        paths = f'prepend_path("PATH", "{root}/bin")\nprepend_path("LD_LIBRARY_PATH", "{root}/lib")\n'
        write(tmp_path / f"modules/{name}.lua", paths)
        for folder in ("bin", "lib"):
            (root / folder).mkdir(parents=True)
        for link in links:
            (root / "lib" / link).symlink_to(f"{SYSTEM_LIBRARIES}/{library}")
        for link, program in programs.items():
            (root / "bin" / link).symlink_to(f"/usr/bin/{program or link}")

    def variables(*modules):
        text = f'module_paths = ["{tmp_path}/modules"]\n[mpi]\nmodules = {list(modules)}'
        return {"ENVKIT_SITE": write(tmp_path / "site.toml", text)}

    return variables


@pytest.mark.parametrize(("mpi", "vendor"), [("mpich", "MPICH"), ("openmpi", "Open MPI 4")])
def test_it_verifies_across_two_nodes(slurm, stack, site_file, mpi, vendor):
    run = slurm.envkit("-p", stack, "--skip", "compile,save", env=site_file(mpi))
    assert (run.status, run.problems) == (0, []), run.out + run.err
    assert vendor in run.checks["mpi.alone"]["detail"]
    checks = ("packages", "linking", "mpi.mpirun", "deepspeed.mpi", "mpi.world", "collectives.all_reduce")
    assert {run.statuses[name] for name in checks} == {"passed"}


def test_the_mpirun_of_another_mpi_is_a_mixture(stack, site_file, tmp_path):
    variables = site_file("mpich")
    (tmp_path / "mpich/bin/mpirun").unlink()
    (tmp_path / "mpich/bin/mpirun").symlink_to("/usr/bin/mpirun.openmpi")
    assert envkit_json("doctor", "-p", stack, "--only", "linking", env=variables).problems == [
        ("mpirun-mismatch", "mpirun")
    ]


def test_a_part_of_condas_mpi_under_the_sites_is_a_mixture(stack, cpu_stack, site_file):
    stray = stack / "lib/libucs.so.0"
    shutil.copy(cpu_stack / "lib/libucs.so.0", stray)
    try:
        run = envkit_json("doctor", "-p", stack, "--only", "linking", env=site_file("mpich"))
    finally:
        stray.unlink()
    assert ("mixed-mpi", "libucs.so.0") in run.problems


def test_an_active_stack_without_the_module_is_told_to_load_it(stack, site_file):
    variables = site_file("mpich") | {"CONDA_PREFIX": stack, "MPI4PY_MPIABI": "mpich"}
    (finding,) = envkit_json("doctor", "-p", stack, "--only", "linking", env=variables).findings
    assert (finding["rule"], finding["fix"]) == ("mpi-init-failed", "module load mpich")


def test_the_sites_mpi_is_not_loaded_for_a_stack_that_has_its_own(cpu_stack, site_file):
    run = envkit("run", "-p", cpu_stack, "--", "sh", "-c", "echo $LOADEDMODULES", env=site_file("mpich"))
    assert (run.status, run.out) == (0, "\n")


def test_a_script_loads_the_module_under_export_none(slurm, stack, site_file, tmp_path):
    write(tmp_path / "train.py", "from mpi4py import MPI\nprint('vendor', MPI.get_vendor()[0])")
    options = ["--prefix", stack, "--launcher", "srun", "--export=NONE", "-o", tmp_path / "job.sh"]
    assert envkit("sbatch", *options, "--", "train.py", env=site_file("mpich")).status == 0
    status, log = slurm.sbatch(tmp_path / "job.sh")
    assert status == 0 and "vendor MPICH" in log, log
    assert succeed("grep", "-c", "module load mpich", tmp_path / "job.sh") == "1\n"
