"""Ways to break the real cpu stack. The tests and the benchmark of peers both use them."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.fakes import SITE, compile_library, distribution_files, make_wheel
from tests.support import succeed, write


@dataclass
class Scene:
    prefix: Path
    outside: Path

    @property
    def site(self):
        return self.prefix / SITE

    def one(self, pattern):
        return sorted(self.prefix.glob(pattern))[0]

    def pip(self, *arguments):
        succeed(self.prefix / "bin/python", "-B", "-m", "pip", "--quiet", *arguments)

    def install(self, name, version, **options):
        self.pip("install", "--no-deps", "--force-reinstall", make_wheel(self.outside, name, version, **options))

    def rewrite(self, path, change, mode=None):
        path = path.resolve()
        write(path, change(path.read_bytes()), mode or path.stat().st_mode)

    def copy_out(self, pattern):
        library = self.one(pattern)
        return write(self.outside / "lib" / library.name, library.read_bytes())

    def variables(self):
        """A shell in which the stack is active, with a home of its own."""
        (self.outside / "home").mkdir(exist_ok=True)
        return {"CONDA_PREFIX": self.prefix, "PATH": f"{self.prefix}/bin:/usr/bin:/bin", "HOME": self.outside / "home"}


@dataclass
class Fault:
    name: str
    check: str
    rule: str
    culprit: str
    # Breaks the stack. Returns the variables that are part of the fault, if any.
    apply: Callable
    # "sync", or "fix" for the command that the finding prints.
    mended_by: str


FAULTS = []


def fault(check, rule, culprit, mended_by="sync"):
    def register(function):
        FAULTS.append(Fault(function.__name__, check, rule, culprit, function, mended_by))

    return register


@fault("packages", "package-version-mismatch", "einops")
def pip_installed_another_version(scene):
    scene.install("einops", "0.1")


@fault("packages", "package-missing", "hjson")
def a_package_was_uninstalled(scene):
    scene.pip("uninstall", "--yes", "hjson")


@fault("packages", "package-extra", "stowaway")
def an_extra_package(scene):
    scene.install("stowaway", "1", requires=["numpy<1"])


@fault("packages", "pip-overwrote-conda", "filelock")
def pip_on_top_of_conda(scene):
    scene.install("filelock", "3.0")


@fault("packages", "duplicate-metadata", "tqdm")
def two_versions_side_by_side(scene):
    for path, text in distribution_files("tqdm", "4.0", files={"tqdm/old.py": ""}, installer="pip")[1].items():
        write(scene.site / path, text)


@fault("packages", "install-unfinished", "einops")
def pip_was_killed_while_upgrading(scene):
    for path in list(scene.site.glob("einops*")):
        path.rename(path.with_name("~" + path.name[1:]))


@fault("packages", "install-unfinished", "hjson")
def pip_was_killed_before_writing_record(scene):
    scene.one(f"{SITE}/hjson-*/RECORD").unlink()


@fault("packages", "record-unreadable", "jinja2")
def a_conda_record_was_cut(scene):
    scene.rewrite(scene.one("conda-meta/jinja2-*.json"), lambda data: data[:100])


@fault("packages", "record-unreadable", "regex")
def metadata_was_emptied(scene):
    write(scene.one(f"{SITE}/regex-*/METADATA"), "")


@fault("packages", "package-missing", "mpmath")
def a_conda_record_was_deleted(scene):
    scene.one("conda-meta/mpmath-*.json").unlink()


@fault("files", "file-missing", "networkx")
def a_scratch_purge(scene):
    shutil.rmtree(scene.site / "networkx/algorithms")


@fault("files", "file-missing", "libpmix")
def a_library_was_deleted(scene):
    scene.one("lib/libpmix.so.2").resolve().unlink()


@fault("files", "file-truncated", "msgpack")
def a_full_quota_cut_an_extension(scene):
    scene.rewrite(scene.one(f"{SITE}/msgpack/*.so"), lambda data: data[:20000])


@fault("files", "file-truncated", "accelerate")
def a_full_quota_emptied_a_module(scene):
    write(scene.site / "accelerate/state.py", "")


@fault("files", "file-altered", "deepspeed")
def a_module_was_edited(scene):
    scene.rewrite(scene.site / "deepspeed/constants.py", lambda data: data + b"# patched\n")


@fault("files", "file-altered", "fsspec")
def one_byte_changed(scene):
    scene.rewrite(scene.site / "fsspec/core.py", lambda data: data.replace(b"True", b"None", 1))


@fault("files", "file-unusable", "ninja")
def a_copy_lost_the_executable_bit(scene):
    scene.rewrite(scene.prefix / "bin/ninja", bytes, 0o644)


@fault("files", "file-wrong-kind", "libaio")
def a_copy_turned_a_link_into_text(scene):
    write(scene.prefix / "lib/libaio.so.1", "libaio.so.1.0.2")


@fault("files", "file-wrong-kind", "einops")
def a_folder_where_a_file_belongs(scene):
    (scene.site / "einops/parsing.py").unlink()
    write(scene.site / "einops/parsing.py/notes.txt", "mine")


@fault("files", "file-outside-prefix", "hjson")
def a_package_was_moved_to_scratch(scene):
    shutil.move(scene.site / "hjson", scene.outside)
    (scene.site / "hjson").symlink_to(scene.outside / "hjson")


@fault("files", "file-altered", "accelerate")
def a_script_starts_another_python(scene):
    scene.rewrite(scene.prefix / "bin/accelerate", lambda data: b"#!/old/env/bin/python\n" + data.partition(b"\n")[2])


@fault("files", "file-missing", "python")
def the_standard_library_lost_its_encodings(scene):
    shutil.rmtree(scene.prefix / "lib/python3.11/encodings")


@fault("imports", "user-site-leak", "transformers", "fix")
def a_copy_in_the_user_site(scene):
    write(scene.outside / f"home/.local/{SITE}/transformers/__init__.py", "")


@fault("imports", "import-shadowed", "deepspeed", "fix")
def a_checkout_on_pythonpath(scene):
    write(scene.outside / "old/deepspeed/__init__.py", "")
    return {"PYTHONPATH": f"{scene.outside}/harmless:{scene.outside}/old"}


@fault("imports", "import-shadowed", "easy-install.pth")
def a_path_file_puts_a_checkout_first(scene):
    write(scene.outside / "old/accelerate.py", "")
    write(scene.site / "easy-install.pth", f"import sys; sys.path.insert(0, '{scene.outside}/old')\n")


@fault("imports", "import-shadowed", "isympy")
def a_stray_folder_in_site_packages(scene):
    write(scene.site / "isympy/__init__.py", "")


@fault("imports", "startup-hook-broken", "left-over.pth")
def a_path_file_that_fails(scene):
    write(scene.site / "left-over.pth", "import uninstalled_long_ago\n")


@fault("imports", "command-shadowed", "torchrun", "fix")
def another_launcher_on_path(scene):
    write(scene.outside / "bin/torchrun", "#!/bin/sh\n", 0o755)
    return {"PATH": f"{scene.outside}/bin:{scene.variables()['PATH']}"}


@fault("imports", "python-broken", "PYTHONHOME", "fix")
def pythonhome_from_a_module(scene):
    return {"PYTHONHOME": scene.outside}


@fault("linking", "library-shadowed", "libgomp", "fix")
def a_preloaded_library(scene):
    return {"LD_PRELOAD": scene.copy_out("lib/libgomp.so.1")}


@fault("linking", "mixed-mpi", "libmpi.so.12", "fix")
def a_second_mpi_is_preloaded(scene):
    return {"LD_PRELOAD": compile_library(scene.outside / "libmpi.so.12", "int MPI_Init() { return 0; }")}


@fault("linking", "libstdcxx-too-old", "libstdc++.so.6", "fix")
def an_old_libstdcxx_is_preloaded(scene):
    versions = write(scene.outside / "versions", "GLIBCXX_3.4 { global: *; };")
    return {
        "LD_PRELOAD": compile_library(scene.outside / "libstdc++.so.6", "int old;", f"-Wl,--version-script={versions}")
    }


@fault("linking", "mpirun-mismatch", "mpirun", "fix")
def mpichs_mpirun_is_first(scene):
    hydra = write(scene.outside / "bin/mpiexec.hydra", "#!/bin/sh\n", 0o755)
    hydra.with_name("mpirun").symlink_to(hydra)
    return {"PATH": f"{scene.outside}/bin:{scene.variables()['PATH']}"}


@fault("linking", "mpi-init-failed", "pmix_from_another_release")
def an_mpi_plugin_from_another_release(scene):
    source = "int pmix_from_another_release(); int start() { return pmix_from_another_release(); }"
    compile_library(scene.one("lib/pmix/*.so"), source)


@fault("linking", "preload-broken", "libtcmalloc", "fix")
def a_preload_that_is_gone(scene):
    return {"LD_PRELOAD": "/no/libtcmalloc.so"}


@fault("host", "nccl-socket-interface", "NCCL_SOCKET_IFNAME", "fix")
def an_interface_from_another_cluster(scene):
    return {"NCCL_SOCKET_IFNAME": "hsn0"}


@fault("host", "mpi-init-failed", "yalla", "fix")
def an_mpi_component_that_is_not_there(scene):
    return {"OMPI_MCA_pml": "yalla"}


@fault("host", "mixed-mpi", "OPAL_PREFIX", "fix")
def opal_prefix_from_the_sites_module(scene):
    return {"OPAL_PREFIX": str(scene.outside)}


@fault("host", "nccl-debug-invalid", "NCCL_DEBUG", "fix")
def nccl_debug_is_debug(scene):
    return {"NCCL_DEBUG": "DEBUG"}


@fault("host", "build-tool-missing", "icpc", "fix")
def cxx_from_an_unloaded_module(scene):
    return {"CXX": "/opt/intel/icpc"}


@fault("host", "jit-stale-build", "cpu_adam", "fix")
def an_op_built_for_another_torch(scene):
    folder = scene.outside / "home/.cache/torch_extensions/py311_cpu/cpu_adam"
    write(folder / "build.ninja", "cflags = -isystem /old/site-packages/torch/include\n")
    write(folder / "cpu_adam.so", "")


@fault("host", "cache-unwritable", "TRITON_CACHE_DIR", "fix")
def a_cache_under_a_file(scene):
    return {"TRITON_CACHE_DIR": f"{sys.executable}/triton"}
