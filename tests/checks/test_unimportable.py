"""Faults that make an import fail, and that can be seen on disk. Each test also tries the import in a real venv."""

import json
import marshal
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from envkit import api
from envkit.environment.bytecode_query import _ends_properly
from tests.fakes import CopiedPython, Venv, compile_library, make_wheel, paths_data, sha256
from tests.support import clean_variables, envkit, envkit_command, envkit_json, succeed, write

TAG = sysconfig.get_config_var("EXT_SUFFIX")
NOBODY = 65534


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path / "env")


def doctor(venv, *options, cwd="/", **variables):
    return envkit_json("doctor", "-p", venv.prefix, "--skip", "host", *options, env=variables, cwd=cwd)


def imports(venv, module, **variables):
    command = [venv.prefix / "bin/python", "-Bc", f"import {module}"]
    return not subprocess.run(command, env=clean_variables(**variables), capture_output=True, cwd="/").returncode


def finding_of(venv, module, *options, **variables):
    """Return the only finding, which must be an error, for an environment in which the import really fails."""
    assert not imports(venv, module, **variables)
    (finding,) = doctor(venv, *options, **variables).findings
    assert finding["severity"] == "error"
    return finding


def pip_install(venv, *arguments):
    succeed(sys.executable, "-m", "pip", "--python", venv.prefix / "bin/python", "install", "--no-index", *arguments)


def test_packages_left_under_another_python(venv):
    venv.pip("einops", "0.8.0")
    venv.pip("pip", "24.0")
    old = venv.site.parent.with_name("python3.8")
    venv.site.parent.rename(old)
    venv.site.mkdir(parents=True)
    venv.pip("user", "1", requires=["einops"])
    finding = finding_of(venv, "einops")
    assert (finding["rule"], finding["subject"]) == ("packages-left-behind", "einops")
    assert "pip install einops==0.8.0" in finding["fix"]
    venv.pip("einops", "0.8.1")
    assert doctor(venv).findings == []


def test_condas_link_to_its_own_library_is_no_other_python(records):
    records.pip("einops", "0.8.0")
    (records.prefix / "lib/python3.1").symlink_to("python3.11")
    assert doctor(records, "--only", "packages").findings == []


def test_a_venv_made_again_keeps_its_link_to_the_old_python(venv):
    venv.pip("einops", "0.8.0")
    (venv.prefix / "lib/python3.99/site-packages").mkdir(parents=True)
    settings = (venv.prefix / "pyvenv.cfg").read_text()
    write(venv.prefix / "pyvenv.cfg", f"{settings}version = 3.99.0\n")
    (finding,) = doctor(venv).findings
    assert finding["rule"] == "python-broken"
    assert "but the venv is set up for Python 3.99" in finding["message"]


@pytest.mark.parametrize(
    ("spec", "severities"),
    [
        (f">=3.{sys.version_info.minor + 1}", ["error"]),
        (">=3.6,<3.8", ["warning"]),
        (f">=3.{sys.version_info.minor}.50", []),
        (">=3.6, !=3.7.*", []),
        (">=3.6.*", []),
    ],
)
def test_requires_python(venv, spec, severities):
    record = venv.pip("einops", "0.8.0")
    write(record / "METADATA", (record / "METADATA").read_text() + f"Requires-Python: {spec}\n")
    findings = doctor(venv, "--only", "packages").findings
    assert [(f["rule"], f["severity"]) for f in findings] == [("python-unsupported", level) for level in severities]


@pytest.mark.parametrize("file", ["random.py", "logging/__init__.py"])
def test_the_standard_library_is_shadowed_from_pythonpath(venv, tmp_path, file):
    stray = write(tmp_path / "project" / file, "raise ImportError")
    finding = finding_of(venv, "random, logging", PYTHONPATH=tmp_path / "project")
    assert (finding["rule"], finding["fix"]) == ("import-shadowed", "unset PYTHONPATH")
    assert f"{stray}, not from the standard library" in finding["message"]
    assert [finding["severity"] for finding in doctor(venv, cwd=tmp_path / "project").findings] == ["warning"]


def test_names_that_do_not_shadow_the_standard_library(venv, tmp_path):
    for file in ("test.py", "time.py", "logging/config.yaml", "code/train.py", "sitecustomize.py", "__init__.py"):
        write(tmp_path / "project" / file, "")
    assert doctor(venv, cwd=tmp_path / "project", PYTHONPATH=tmp_path / "project").findings == []
    assert doctor(venv, PYTHONPATH=sysconfig.get_path("stdlib")).findings == []


def test_a_backport_wins_only_when_site_packages_comes_first(venv):
    venv.pip("dataclasses", "0.6", files={"dataclasses.py": "raise ImportError"})
    assert doctor(venv).findings == []
    finding = finding_of(venv, "dataclasses", PYTHONPATH=venv.site)
    assert (finding["subject"], finding["fix"]) == ("dataclasses", "unset PYTHONPATH")
    write(venv.site / "first.pth", f"import sys; sys.path.insert(0, {str(venv.site)!r})\n")
    assert finding_of(venv, "dataclasses")["subject"] == "dataclasses"


@pytest.mark.parametrize("is_installed", [False, True])
def test_pythonpath_has_packages_for_another_python(venv, tmp_path, is_installed):
    other = Venv(tmp_path / "other")
    other.pip("pure", "1")
    other.pip("both", "1", files={f"both{TAG}": "", "both.cpython-36m-x86_64-linux-gnu.so": ""})
    assert doctor(venv, PYTHONPATH=other.site).findings == []
    files = {"numpy/__init__.py": "from . import core", "numpy/core.cpython-36m-x86_64-linux-gnu.so": ""}
    other.pip("numpy", "1", files=files)
    if is_installed:
        venv.pip("numpy", "2")
    finding = finding_of(venv, "numpy", PYTHONPATH=other.site)
    assert finding["fix"] == "unset PYTHONPATH"
    assert "was not built for Python" in json.dumps(finding)


@pytest.fixture
def base(tmp_path):
    return CopiedPython(tmp_path / "base")


def test_the_base_lost_a_standard_module(base, tmp_path):
    venv = base.venv(tmp_path / "env", inherits=False)
    (base.library / "tkinter").unlink(missing_ok=True)
    assert doctor(venv).findings == []
    (base.library / "json").unlink()
    finding = finding_of(venv, "json")
    assert (finding["rule"], finding["fix"]) == (
        "file-missing",
        f"ask whoever maintains {base.prefix} to reinstall Python",
    )


def test_a_conda_base_is_compared_with_its_record(base, tmp_path):
    venv = base.venv(tmp_path / "env", inherits=False)
    module = write(base.library / "csv.py", (base.library / "csv.py").read_bytes())
    files = {str(module.relative_to(base.prefix)): module.read_bytes(), "share/man/python.1": "not needed"}
    record = {"name": "python", "version": "3", "build": "0", "paths_data": paths_data(files)}
    write(base.prefix / "conda-meta/python-3-0.json", json.dumps(record))
    assert doctor(venv).findings == []
    write(module, "")
    assert doctor(venv).problems == [("file-truncated", "python")]
    module.unlink()
    assert doctor(venv).problems == [("file-missing", "python")]


def test_the_base_needs_a_library_that_the_system_no_longer_has(base, tmp_path):
    venv = base.venv(tmp_path / "env", inherits=False)
    library = compile_library(tmp_path / "system/libsqlite3.so.99", "int query;")
    compile_library(base.library / f"_sqlite3{TAG}", "int module;", library, f"-Wl,-rpath,{library.parent}")
    assert doctor(venv).findings == []
    library.unlink()
    (finding,) = doctor(venv).findings
    assert finding["rule"] == "library-missing"
    assert "libsqlite3.so.99" in finding["message"]


def install_editable(venv, source, style):
    """Write an editable install of `mine` as setuptools' hook, as a plain .pth file, or as `setup.py develop` does."""
    write(source / "mine/__init__.py", "from . import core")
    write(source / "mine/core.py", "")
    if style == "develop":
        write(source / "mine.egg-info/PKG-INFO", "Name: mine\nVersion: 1\n")
        write(source / "mine.egg-info/top_level.txt", "mine\n")
        write(venv.site / "mine.egg-link", f"{source}\n.")
        write(venv.site / "easy-install.pth", f"{source}\n")
        return
    files = {"_mine.pth": f"{source}\n"}
    if style == "hook":
        # This stands in for setuptools' hook, which the slow test below uses itself.
        hook = f"MAPPING: dict[str, str] = {{'mine': '{source}/mine'}}\nimport sys, importlib.machinery as m\n"
        hook += f"class F:\n    find_spec = lambda name, *_: m.PathFinder.find_spec(name, ['{source}'])\n"
        hook += "sys.meta_path.append(F)\n"
        files = {
            "__editable__.mine-1.pth": "import __editable___mine_1_finder\n",
            "__editable___mine_1_finder.py": hook,
        }
    venv.pip("mine", "1", files=files, origin={"url": source.as_uri(), "dir_info": {"editable": True}})


def move_into_src(source):
    (source / "src").mkdir()
    (source / "mine").rename(source / "src/mine")
    write(source / "mine/__pycache__/core.cpython-311.pyc", "")


@pytest.mark.parametrize("style", ["hook", "pth", "develop"])
def test_an_editable_package_moved_into_src(venv, tmp_path, style):
    install_editable(venv, tmp_path / "checkout", style)
    assert imports(venv, "mine.core")
    assert doctor(venv).findings == []
    move_into_src(tmp_path / "checkout")
    finding = finding_of(venv, "mine.core")
    assert finding["rule"] == "editable-outdated"
    assert f"{tmp_path}/checkout/src/mine" in finding["message"]


@pytest.mark.slow
def test_an_editable_install_by_setuptools_itself(venv, tmp_path):
    source = write(tmp_path / "checkout/mine/core.py", "").parent.parent
    write(source / "mine/__init__.py", "")
    write(source / "pyproject.toml", "[project]\nname = 'my-project'\nversion = '1'\n")
    succeed(sys.executable, "-m", "pip", "--python", venv.prefix / "bin/python", "install", "-e", source)
    assert doctor(venv).findings == []
    move_into_src(source)
    finding = finding_of(venv, "mine.core")
    assert finding["rule"] == "editable-outdated"


@pytest.mark.slow
def test_a_strict_editable_install_does_not_shadow_itself(venv, tmp_path):
    source = write(tmp_path / "checkout/mine/__init__.py", "").parent.parent
    write(source / "pyproject.toml", "[project]\nname = 'mine'\nversion = '1'\n")
    install = ["install", "--config-settings", "editable_mode=strict", "-e", source]
    succeed(sys.executable, "-m", "pip", "--python", venv.prefix / "bin/python", *install)
    assert doctor(venv).findings == []


def test_easy_install_pth_is_empty(venv, tmp_path):
    install_editable(venv, tmp_path / "checkout", "develop")
    write(venv.site / "easy-install.pth", "")
    assert finding_of(venv, "mine")["rule"] == "editable-outdated"


def test_the_library_of_an_editable_extension_is_gone(venv, tmp_path):
    install_editable(venv, tmp_path / "checkout", "pth")
    library = compile_library(tmp_path / "build/libkernels.so.1", "int kernel;")
    compile_library(tmp_path / f"checkout/mine/ops{TAG}", "int ops;", library, f"-Wl,-rpath,{library.parent}")
    assert doctor(venv).findings == []
    library.unlink()
    assert doctor(venv).problems == [("library-missing", "mine")]


@pytest.mark.parametrize(("style", "problems"), [("hook", [("import-shadowed", "mine")]), ("pth", [])])
def test_a_lower_layer_wins_over_the_hook_of_an_editable_install(base, tmp_path, style, problems):
    base.pip("mine", "0.9")
    venv = base.venv(tmp_path / "env")
    install_editable(venv, tmp_path / "checkout", style)
    assert imports(venv, "mine.core") == (not problems)
    assert doctor(venv).problems == problems


@pytest.mark.parametrize("stray", ["compat/__init__.py", "compat.so", f"compat{TAG}", "__init__.abi3.so"])
def test_a_stray_file_inside_a_package_wins(venv, tmp_path, stray):
    files = {"web/__init__.py": "from .compat import json", "web/compat.py": "import json"}
    wheel = make_wheel(tmp_path, "web", "1", files=files)
    venv.pip("web", "1", files=files, origin={"url": wheel.as_uri()})
    write(venv.site / "web" / stray, "# junk")
    finding = finding_of(venv, "web")
    assert (finding["rule"], finding["file"]) == ("import-shadowed", f"{venv.site}/web/{stray}")
    lock = write(tmp_path / "requirements.txt", f"web @ {wheel.as_uri()}\n")
    assert envkit("sync", lock, "-p", venv.prefix, "--yes").status == 0
    assert imports(venv, "web")


def test_stray_files_that_lose(venv):
    venv.pip("web", "1", files={"web/__init__.py": "from .compat import json", "web/compat.py": "import json"})
    for stray in ("compat/data.txt", "compat.cpython-36m-x86_64-linux-gnu.so", "compat.pyc", "plugin.py", "other.so"):
        write(venv.site / "web" / stray, "")
    assert imports(venv, "web")
    assert doctor(venv, "--deep").findings == []


@pytest.mark.parametrize("hash_key", ["sha256", "sha256_in_prefix"])
def test_a_link_points_at_another_recorded_file(records, hash_key):
    records.conda("libzlib", "1", files={"lib/libz.so.1": "zlib"})
    files = {"lib/libsqlite3.so.3.50": "sqlite"}
    link = {"_path": "lib/libsqlite3.so.0", "path_type": "softlink", hash_key: sha256("sqlite"), "size_in_bytes": 6}
    records.conda("libsqlite", "3", files=files, paths_data={"paths": [*paths_data(files)["paths"], link]})
    path = records.prefix / link["_path"]
    path.symlink_to("libsqlite3.so.3.50")
    assert doctor(records, "--only", "files").findings == []
    path.unlink()
    path.symlink_to("libz.so.1")
    assert doctor(records, "--only", "files").problems == [("file-altered", "libsqlite")]


def test_a_link_in_the_cpu_stack_points_at_another_library(breakable):
    link = breakable / "lib/libsqlite3.so.0"
    link.unlink()
    link.symlink_to("libz.so.1")
    assert envkit_json("doctor", "-p", breakable, "--skip", "host").problems == [("file-altered", "libsqlite")]


def test_two_packages_own_one_module(venv):
    venv.pip("pyjwt", "2", files={"jwt/__init__.py": "from .api import encode", "jwt/api.py": "encode = 1"})
    venv.pip("jwt", "1", files={"jwt/__init__.py": "from .jws import JWS", "jwt/jws.py": "JWS = 1"})
    finding = finding_of(venv, "jwt; jwt.encode")
    assert (finding["rule"], finding["subject"]) == ("module-conflict", "pyjwt, jwt")
    assert "uninstall --yes jwt" in finding["fix"]


def test_a_build_script_that_two_packages_ship_by_mistake_is_no_conflict(venv):
    for name in ("first", "second"):
        venv.pip(name, "1", files={f"{name}/__init__.py": "", "build_backend.py": f"NAME = {name!r}"})
    assert doctor(venv, "--only", "files").problems == []


@pytest.mark.parametrize(
    ("path", "text", "severities"),
    [
        ("shared/__init__.py", "from pkgutil import extend_path  # {}", []),
        ("tests/test_it.py", "import {}", []),
        ("cv2/__init__.py", "import {}", ["note"]),
    ],
)
def test_two_packages_share_a_file_without_harm(venv, path, text, severities):
    for name in ("first", "second"):
        venv.pip(name, "1", files={path: text.format(name)})
    assert [finding["severity"] for finding in doctor(venv).findings] == severities


@pytest.mark.parametrize(
    ("line", "severity"),
    [("from .tests.runner import run", "error"), ("from sky.tests import runner", "error"), ("", "warning")],
)
def test_the_tests_folder_was_stripped(venv, line, severity):
    venv.pip("sky", "1", files={"sky/__init__.py": line, "sky/tests/__init__.py": "", "sky/tests/runner.py": "run = 1"})
    shutil.rmtree(venv.site / "sky/tests")
    assert imports(venv, "sky") == (severity == "warning")
    assert [(f["rule"], f["severity"]) for f in doctor(venv).findings] == [("file-missing", severity)]


def test_bytecode_that_is_cut_at_any_byte_does_not_look_whole():
    source = "def f():\n    try:\n        return 1\n    finally:\n        pass\ntry:\n    f()\nfinally:\n    x = 1"
    data = marshal.dumps(compile(source, "m.py", "exec"))
    assert [size for size in range(len(data) + 1) if _ends_properly(data[:size])] == [len(data)]
    assert _ends_properly(marshal.dumps(compile("x = 1", "m.py", "exec")))


def test_truncated_bytecode(base, tmp_path):
    # A venv of this small base has few files to read.
    venv = base.venv(tmp_path / "env", inherits=False)
    venv.pip("einops", "0.8.0")
    succeed(venv.prefix / "bin/python", "-m", "compileall", venv.site)
    (cached,) = venv.site.glob("einops/__pycache__/*.pyc")
    whole = cached.read_bytes()
    for harmless in (whole, b"", whole[:8] + bytes(8) + whole[16:40]):
        write(cached, harmless)
        assert imports(venv, "einops")
        assert doctor(venv, "--deep").findings == []
    write(cached, whole[:40])
    finding = finding_of(venv, "einops", "--deep")
    assert (finding["rule"], finding["subject"], finding["fix"]) == ("file-truncated", "einops", f"rm {cached}")


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root, to give files away")
def test_another_users_folder_with_mode_711(venv):
    """Without its capabilities, root has only the rights that a file's mode gives it, as any user has."""
    venv.pip("einops", "0.8.0")
    os.chown(venv.site / "einops", NOBODY, NOBODY)
    command = envkit_command("doctor", "-p", venv.prefix, "--only", "files", "--format", "json")
    for mode, expected in ((0o755, []), (0o711, ["file-unusable"])):
        (venv.site / "einops").chmod(mode)
        done = subprocess.run(["setpriv", "--bounding-set=-all", "--inh-caps=-all", *command], capture_output=True)
        assert [finding["rule"] for finding in json.loads(done.stdout)["findings"]] == expected


def add_extensions(venv, library):
    for name in ("numpy", "scipy"):
        venv.pip(name, "1", files={f"{name}/module{index}.abi3.so": library for index in range(3)})


def for_another_cpu(binary):
    # e_machine is at byte 18 of an ELF header: 62 for x86-64, and 183 for Arm.
    return binary[:18] + bytes([62 + 183 - binary[18]]) + binary[19:]


def test_a_python_for_another_cpu_is_one_finding(base, tmp_path):
    add_extensions(base, for_another_cpu(compile_library(tmp_path / "module.so", "int module;").read_bytes()))
    write(base.python, for_another_cpu(base.python.read_bytes()), 0o755)
    (finding,) = doctor(base).findings
    assert (finding["rule"], finding["subject"]) == ("library-unloadable", "python")
    assert "This host's CPU is" in finding["message"]


def test_wheels_for_another_cpu_are_one_finding(venv, tmp_path):
    library = compile_library(tmp_path / "module.so", "int module;").read_bytes()
    add_extensions(venv, for_another_cpu(library))
    finding = finding_of(venv, "numpy.module0")
    assert (finding["rule"], finding["subject"]) == ("library-unloadable", "numpy, scipy")
    assert "This host's CPU is" in finding["message"]


def test_a_noexec_mount_by_its_flag(venv, monkeypatch):
    """The flag is a stand-in. The next test uses a real mount."""
    venv.pip("numpy", "1", files={"numpy/libblas.so": ""})
    assert api.doctor(prefix=venv.prefix, only=["files"]).findings == ()
    fields = list(os.statvfs(venv.prefix))
    fields[8] |= os.ST_NOEXEC
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result(fields))
    assert [finding.rule for finding in api.doctor(prefix=venv.prefix, only=["files"]).findings] == ["noexec-mount"]


@pytest.mark.slow
def test_a_noexec_mount_is_one_finding(venv, tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    add_extensions(venv, compile_library(tmp_path / "module.so", "int module;").read_bytes())
    script = 'mount --bind "$0" "$0" && mount -o remount,bind,noexec "$0" && exec "$@"'
    command = envkit_command("doctor", "-p", venv.prefix, "--skip", "host", "--format", "json")
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, venv.prefix]
    done = subprocess.run([*in_namespace, *command], capture_output=True, env=clean_variables())
    assert [finding["rule"] for finding in json.loads(done.stdout)["findings"]] == ["noexec-mount"]


def test_an_egg_infos_requirements_are_checked(venv):
    write(venv.site / "old-1.egg-info/PKG-INFO", "Name: old\nVersion: 1\n")
    write(venv.site / "old-1.egg-info/requires.txt", "einops>=0.8\n\n[gpu]\ncupy\n")
    assert doctor(venv).problems == [("requirement-unmet", "einops")]


@pytest.mark.slow
def test_an_edit_is_not_excused_after_a_copy(venv, tmp_path):
    """cp -r gives every file a new time, so an edited file may look as old as its RECORD."""
    pip_install(venv, make_wheel(tmp_path, "p", "1", files={"p/__init__.py": "", "p/data.py": "listed = 1"}))
    write(venv.site / "p/data.py", "# edited by the user")
    succeed("cp", "-r", venv.prefix, tmp_path / "copy")
    later = (venv.site / "p/data.py").stat().st_mtime + 100
    for path in (tmp_path / "copy/lib").rglob("*"):
        os.utime(path, (later + (path.name == "RECORD"),) * 2)
    assert envkit_json("doctor", "-p", tmp_path / "copy", "--only", "files").problems == [("file-altered", "p")]
