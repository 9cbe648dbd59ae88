"""The rules about what the loader loads, with small compiled libraries that stand in for the real ones."""

import sysconfig

import pytest

from tests.fakes import Venv, compile_library
from tests.support import envkit_json, write

EXTENSION = sysconfig.get_config_var("EXT_SUFFIX")
MPI_SOURCE = "int MPI_Init() { return 0; }"


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path / "env")


def add_package(venv, module, library, symbol):
    """Install an extension module that calls `symbol`, and finds its own copy of `library` by RUNPATH."""
    source = f"int {symbol}(); int start() {{ return {symbol}(); }}"
    options = [library, "-Wl,--enable-new-dtags,-rpath,$ORIGIN"]
    extension = compile_library(library.with_name("extension.so"), source, *options)
    package = module.partition("/")[0]
    files = {f"{module}{EXTENSION}": extension.read_bytes(), f"{package}/{library.name}": library.read_bytes()}
    venv.pip(package, "1", files=files)


def rules(venv, **variables):
    run = envkit_json("doctor", "-p", venv.prefix, "--only", "linking", "--deep", env=variables)
    assert run.statuses["linking"] != "skipped"
    return [rule for rule, _ in run.problems]


def test_a_preloaded_library_is_gone(venv, tmp_path):
    library = compile_library(tmp_path / "libtcmalloc.so", "int fast;")
    assert rules(venv, LD_PRELOAD=library) == []
    library.unlink()
    assert rules(venv, LD_PRELOAD=library) == ["preload-broken"]


def test_a_library_from_outside_loads_first(venv, tmp_path):
    source = "int GOMP_parallel() { return 0; }"
    add_package(venv, "torch/_C", compile_library(tmp_path / "build/libgomp.so.1", source), "GOMP_parallel")
    assert rules(venv) == []
    other = compile_library(tmp_path / "module/libgomp.so.1", f"{source} int another_release;")
    assert rules(venv, LD_LIBRARY_PATH=other.parent) == ["library-shadowed"]


@pytest.mark.parametrize(("version", "expected"), [("GLIBCXX_3.4", ["libstdcxx-too-old"]), ("GLIBCXX_3.4.32", [])])
def test_the_version_of_libstdcxx(venv, tmp_path, version, expected):
    def libstdcxx(folder, version):
        script = write(folder / "versions", f"{version} {{ global: *; }};")
        return compile_library(folder / "libstdc++.so.6", "int f() { return 0; }", f"-Wl,--version-script={script}")

    needed = libstdcxx(tmp_path / "build", "GLIBCXX_3.4.32")
    loaded = libstdcxx(tmp_path / "host", version)
    source = "int f(); int start() { return f(); }"
    extension = compile_library(tmp_path / "build/extension.so", source, needed, f"-Wl,-rpath,{loaded.parent}")
    venv.pip("scipy", "1", files={f"scipy/linalg{EXTENSION}": extension.read_bytes()})
    assert rules(venv) == expected


@pytest.fixture
def with_open_mpi(venv, tmp_path):
    add_package(venv, "mpi4py/MPI", compile_library(tmp_path / "build/libmpi.so.40", MPI_SOURCE), "MPI_Init")
    return venv


def test_a_second_mpi_is_preloaded(with_open_mpi, tmp_path):
    assert rules(with_open_mpi) == []
    mpich = compile_library(tmp_path / "mpich/libmpi.so.12", MPI_SOURCE)
    assert rules(with_open_mpi, LD_PRELOAD=mpich) == ["mixed-mpi"]


@pytest.mark.parametrize(("file", "expected"), [("mpiexec.hydra", ["mpirun-mismatch"]), ("orterun", [])])
def test_the_family_of_mpirun(with_open_mpi, file, expected):
    launcher = write(with_open_mpi.prefix / "bin" / file, "#!/bin/sh\n", 0o755)
    launcher.with_name("mpirun").symlink_to(launcher)
    assert rules(with_open_mpi) == expected


def test_a_wheel_for_musl(venv):
    venv.pip("fast", "1", files={f"fast/core{EXTENSION.replace('-gnu', '-musl')}": "ELF"})
    run = envkit_json("doctor", "-p", venv.prefix, "--only", "linking")
    assert run.problems == [("extension-python-mismatch", "fast")] and "musl" in run.findings[0]["message"]
