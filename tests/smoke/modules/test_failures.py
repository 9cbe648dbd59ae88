"""Imports that fail through a fault. Each run imports the standard library, so one test often holds several faults."""

import os
import py_compile
import subprocess

import pytest

from tests.fakes import CopiedPython, Records, compile_library, make_venv
from tests.support import ROOT, clean_variables, envkit_command, envkit_json, write

FILES = {
    "trees/part/_impl.py": "x = 1",
    "trees/table.json": "{}",
    "trees/lookup.py": "import json\njson.load(open(__file__.replace('lookup.py', 'table.json')))",
}
CRASH = "import ctypes\nctypes.string_at(0)\n"


def by_subject(run):
    assert len({finding["subject"] for finding in run.findings}) == len(run.findings)
    return {finding["subject"]: finding for finding in run.findings}


def test_fifty_packages_that_fail_through_one_are_one_finding(env):
    env.add("zbase", "x = 1\nraise ValueError('bad state')\n", version="2.2")
    for number in range(50):
        env.add(f"user{number}", "import zbase\n", requires=["zbase"], extra="")
    env.add(
        "rewraps", "try:\n    import zbase\nexcept ValueError as e:\n    m = f'zbase: {e}'\nraise OSError(m)", ["zbase"]
    )
    run = env.imports()
    assert (run.status, run.problems) == (1, [("import-failed", "zbase")])
    finding = run.findings[0]
    assert finding["message"] == "import zbase fails in zbase 2.2: ValueError: bad state."
    assert (finding["file"], finding["line"]) == (str(env.site / "zbase/__init__.py"), 2)
    assert finding["evidence"][-1].strip() == "raise ValueError('bad state')"
    assert finding["symptoms"][0].endswith("and 43 more cannot be imported either")


def test_the_other_package_is_named_with_its_version(env):
    lazy = "def __getattr__(name):\n    raise AttributeError(f\"module 'lib' has no attribute {name!r}\")\n"
    env.add("lib", f"{lazy}def call():\n    pass\ndef refuse():\n    raise KeyError(1)\n", version="3.1")
    uses = {
        "name": "from lib import gone",
        "attribute": "import lib\nlib.removed",
        "submodule": "import lib.legacy",
        "argument": "from lib import call\ncall(old=True)",
        "wrapped": "try:\n    from lib import moved\nexcept ImportError as e:\n    raise OSError('see') from e",
    }
    for name, code in uses.items():
        env.add(name, code, ["lib"])
    env.add("caller", "import lib\nlib.refuse()", ["lib"])
    env.add("old", "from collections import Mapping")
    found = by_subject(env.imports())
    assert set(found) == {*uses, "caller", "old"}
    for name in uses:
        assert found[name]["rule"] == "api-version-mismatch"
        assert f"{name} 1.0 uses a part of lib that lib 3.1 does not have" in found[name]["message"]
    assert "The line that fails is in lib 3.1" in found["caller"]["message"]
    assert "uses a part of collections that Python 3." in found["old"]["message"]


def test_a_module_that_nobody_declares_is_one_finding_with_what_to_install(env):
    env.add("first", "import pkg_resources")
    env.add("second", "\nimport pkg_resources")
    run = env.imports()
    assert run.problems == [("module-not-found", "first")]
    assert run.findings[0]["fix"].endswith("pip install 'setuptools<81'")


def test_the_release_that_is_advised_has_the_name_that_the_line_imports(env):
    env.add("clip", "from pkg_resources import packaging")
    assert env.imports().findings[0]["fix"].endswith("pip install 'setuptools<70'")


def test_a_known_cause_gives_its_rule(env):
    env.add("native", "raise ImportError('/x/_c.so: undefined symbol: frobnicate')")
    assert env.imports().problems == [("symbol-undefined", "native")]


def test_crashes_and_exits_do_not_stop_the_rest(env):
    env.add("crashes", CRASH)
    env.add("follows", "import crashes", ["crashes"])
    env.add("exits", "import os\nprint('no licence', flush=True)\nos._exit(0)")
    env.add("quits", "raise SystemExit(0)")
    env.add("zlast", "1 / 0")
    found = by_subject(env.imports())
    assert set(found) == {"crashes", "exits", "quits", "zlast"}
    assert "killed by SIGSEGV" in found["crashes"]["message"]
    assert f'File "{env.site}/crashes/__init__.py", line 2, in <module>' in found["crashes"]["evidence"]
    assert found["crashes"]["symptoms"] == ["follows cannot be imported either"]
    assert "no licence" in found["exits"]["evidence"]


@pytest.mark.slow
def test_a_hang_is_named_with_its_line(env):
    env.add("waits", "import time\ntime.sleep(600)")
    env.add("zlast", "1 / 0")
    found = by_subject(env.imports("--timeout", "2"))
    assert set(found) == {"waits", "zlast"}
    assert "hung" in found["waits"]["message"]
    assert found["waits"]["line"] == 2


def test_a_damaged_file_is_named_even_in_a_module_that_may_be_optional(env):
    env.add("edited", part="value = 1\n")
    write(env.site / "edited/part.py", "value = x\n")
    env.add("compiled", "import compiled.part", part="value = 'a long text'\n")
    bytecode = py_compile.compile(env.site / "compiled/part.py")
    with open(bytecode, "r+b") as stream:
        stream.truncate(30)
    found = by_subject(env.imports())
    assert "edited/part.py, which edited 1.0 installed, has been changed" in found["edited"]["message"]
    assert found["compiled"]["fix"] == f"rm {bytecode}"


def test_a_module_that_may_be_optional_counts_if_a_required_package_lacks_a_name(env):
    env.add("lib")
    env.add("tool", requires=["lib"], part="from lib import gone")
    env.add("loose", part="from lib import other")
    assert env.imports().problems == [("api-version-mismatch", "tool")]


def test_the_variable_that_breaks_imports_is_named_and_its_value_is_not(env):
    env.add("first", "import os\nassert 'PLOT_BACKEND' not in os.environ")
    env.add("second", "import os\nif os.environ.get('PLOT_BACKEND'):\n    1 / 0")
    run = env.imports(PLOT_BACKEND="s3cr3t-value")
    assert run.problems == [("import-failed", "first")]
    assert run.findings[0]["fix"].startswith("unset PLOT_BACKEND")
    assert "s3cr3t-value" not in run.out


def test_two_variables_that_each_break_an_import_are_both_named(env):
    env.add("tool", "import os\nint(os.environ.get('A_THREADS', 1))\nfloat(os.environ.get('Z_SHARE', 1))")
    (finding,) = env.imports(A_THREADS="", HARMLESS="1", Z_SHARE="half").findings
    assert finding["fix"] == "unset A_THREADS\nunset Z_SHARE"
    assert "HARMLESS" not in finding["message"]


def test_a_variable_that_a_package_needs_is_named_and_another_missing_key_is_not(env):
    env.add("needs", "import os\nos.environ['TOOL_ROOT']")
    env.add("other", "{}['TOOL_KEY']")
    findings = by_subject(env.imports())
    assert findings["needs"]["fix"].startswith("export TOOL_ROOT before Python starts")
    assert "export" not in findings["other"]["fix"]


def test_a_settings_file_in_the_home_folder_is_named(env, tmp_path):
    settings = write(tmp_path / "home/.toolrc", "nonsense")
    env.add("tool", "import os\np = os.path.expanduser('~/.toolrc')\nos.path.exists(p) and int(open(p).read())")
    assert env.imports(HOME=settings.parent).findings[0]["fix"] == f"correct or move {settings}"


def test_a_script_in_the_working_folder_is_blamed_and_never_run(env, tmp_path):
    script = write(tmp_path / "work/random.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    run = env.imports(cwd=script.parent)
    assert [(finding["rule"], finding["fix"].split(",")[0]) for finding in run.findings] == [
        ("import-shadowed", f"rename {script}")
    ]
    assert not (tmp_path / "ran").exists()


def test_a_module_on_pythonpath_that_breaks_the_standard_library_is_named(env, tmp_path):
    stray = write(tmp_path / "extra/enum.py", "")
    run = env.imports(PYTHONPATH=stray.parent)
    assert len(run.findings) == 1
    assert str(stray) in run.findings[0]["message"]
    assert "PYTHONPATH" in run.findings[0]["message"]


def test_a_failed_import_is_a_symptom_of_the_static_finding_that_explains_it(env):
    env.add("tool", "import tool.part", part="")
    (env.site / "tool/part.py").unlink()
    run = envkit_json("doctor", "-p", env.prefix, "--only", "files", "--live")
    assert run.problems == [("file-missing", "tool")]
    assert "import tool fails" in run.findings[0]["symptoms"][0]
    assert run.statuses == {"files": "failed", "modules": "failed"}


def test_a_probe_whose_package_does_not_import_is_a_symptom(env):
    env.add("mpi4py", "1 / 0")
    run = envkit_json("smoke", "-p", env.prefix, "--only", "modules,mpi.alone")
    assert run.problems == [("import-failed", "mpi4py")]
    assert run.statuses == {"modules": "failed", "mpi.alone": "failed"}


def test_an_editable_install_is_imported_from_its_source(env, tmp_path):
    source = write(tmp_path / "project/src/mine/__init__.py", "import left_out\n").parents[1]
    origin = {"url": source.parent.as_uri(), "dir_info": {"editable": True}}
    env.pip("mine", "0.1", files={"mine.pth": f"{source}\n"}, origin=origin)
    assert env.imports().problems == [("module-not-found", "mine")]


def test_a_damaged_file_that_leaves_no_frame_is_named(env):
    env.pip("trees", "1", files={"trees/__init__.py": "", "trees/part/__init__.py": "from . import _impl"} | FILES)
    write(env.site / "trees/part/_impl.py", "\0" * 5)
    write(env.site / "trees/table.json", "{{")
    messages = " ".join(finding["message"] for finding in env.imports().findings)
    assert "part/_impl.py, which trees 1 installed, has been changed" in messages
    assert "table.json, which trees 1 installed, has been changed" in messages


def test_live_also_hashes_the_source_of_modules_that_it_does_not_import(env):
    env.pip("trees", "1", files={"trees/__init__.py": ""} | FILES)
    path = write(env.site / "trees/part/_impl.py", "\0" * 5)
    os.utime(path, (path.stat().st_mtime + 600,) * 2)
    assert envkit_json("doctor", "-p", env.prefix, "--only", "files").problems == []
    assert envkit_json("doctor", "-p", env.prefix, "--only", "files", "--live").problems == [("file-altered", "trees")]
    write(path, "x = 2")
    os.utime(path, (path.stat().st_mtime + 600,) * 2)
    assert envkit_json("doctor", "-p", env.prefix, "--only", "files", "--live").problems == []


def test_the_real_top_of_a_package_whose_top_level_is_empty_must_import(env):
    fails = "raise ImportError('Unable to find the shared library')"
    env.add("barcodes", "__version__ = '1'", barcodes=fails)
    env.add("vision", "import os", vision=fails + " + '!'")
    assert env.imports().problems == [("import-failed", "barcodes")]


def test_a_package_that_has_lost_its_metadata_is_still_imported(env):
    write(env.site / "orphan/__init__.py", "import importlib.metadata\nimportlib.metadata.version('orphan')")
    write(env.site / "harmless.py", "x = 1")
    run = env.imports()
    assert run.problems == [("module-not-found", "orphan")]
    assert run.findings[0]["fix"].endswith("--no-deps orphan")


def test_a_folder_that_shadows_the_standard_library_is_one_error(env, tmp_path):
    folder = write(tmp_path / "work/logging/__init__.py", "").parent
    run = envkit_json("doctor", "-p", env.prefix, "--only", "imports", "--live", cwd=folder.parent)
    assert run.problems == [("import-shadowed", "logging")]
    assert (run.status, run.findings[0]["fix"].split(",")[0]) == (1, f"rename {folder}")


@pytest.mark.parametrize("hook", ["usage.pth", "sitecustomize.py"])
def test_the_hook_that_stops_python_is_named(env, hook):
    path = write(env.site / hook, "import os; os.abort()\n")
    write(env.site / "another.pth", "import os\n")
    run = env.imports()
    assert (run.problems, run.statuses) == ([("python-broken", "python")], {"modules": "skipped"})
    assert f"Python runs {path} as it starts" in run.findings[0]["message"]


def test_a_pythonhome_that_only_activation_would_unset(env, tmp_path):
    run = env.imports(PYTHONHOME=tmp_path)
    assert [(finding["rule"], finding["fix"]) for finding in run.findings] == [("python-broken", "unset PYTHONHOME")]


def test_a_lazy_package_whose_parts_fail_is_not_healthy(env):
    env.add("hub", constants="import os\nint(os.environ.get('HUB_TIMEOUT', 1))")
    env.add("lazy", base="None.x", first="import lazy.base", second="import lazy.base")
    refuses = "raise RuntimeError('install the plugin')"
    env.add("plugins", base=refuses, first="import plugins.base", second="import plugins.base", lone="None.y")
    found = by_subject(env.imports(HUB_TIMEOUT="60s"))
    assert set(found) == {"hub", "lazy"}
    assert found["hub"]["fix"].startswith("unset HUB_TIMEOUT")


def test_a_clone_in_the_working_folder_that_hides_its_editable_install(env, tmp_path):
    clone = write(tmp_path / "work/seglib/seglib/__init__.py", "").parents[1]
    origin = {"url": clone.as_uri(), "dir_info": {"editable": True}}
    # As setuptools' does, this hook finds the package only after Python's own search has failed.
    hook = f"""import sys, importlib.machinery as m
class Finder:
    def find_spec(name, path=None, target=None):
        return m.PathFinder.find_spec(name, [{str(clone)!r}]) if name == "seglib" else None
sys.meta_path.append(Finder)
"""
    env.pip("seglib", "1", files={"seglib.pth": "import _finder\n", "_finder.py": hook}, origin=origin)
    assert env.imports(cwd=clone).problems == []
    assert env.imports(cwd=clone.parent).problems == [("import-shadowed", "seglib")]


def test_a_venv_that_has_lost_its_pyvenv_cfg_is_one_finding(env):
    env.add("tool")
    (env.prefix / "pyvenv.cfg").unlink()
    run = envkit_json("doctor", "-p", env.prefix, "--only", "imports", "--live")
    assert run.problems == [("python-broken", "python")]
    assert "pyvenv.cfg, which makes it a venv, is missing" in run.findings[0]["message"]
    subprocess.run(run.findings[0]["fix"].split(), check=True, timeout=60)
    assert env.imports().problems == []


def test_envkit_runs_under_a_limit_on_memory_and_names_it(env):
    env.add("big", "table = bytearray(2**30)")
    command = ["bash", "-c", 'ulimit -v 250000; exec "$@"', "-", *envkit_command("doctor", "--live", "-p", env.prefix)]
    done = subprocess.run(command, env=clean_variables(), cwd="/", capture_output=True, text=True, timeout=120)
    assert done.returncode == 1, done.stderr
    assert "raise ulimit -v" in done.stdout
    too_small = ["bash", "-c", 'ulimit -v 60000; exec sh "$@"', "-", ROOT / "bin/envkit", "doctor"]
    done = subprocess.run(too_small, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "ulimit -v 60000" in done.stderr


@pytest.mark.parametrize("hook", ["patch.pth", "sitecustomize.py"])
def test_the_startup_hook_that_breaks_an_import_is_named(env, hook):
    path = write(env.site / hook, "import sys; sys.patched = True\n")
    write(env.site / "another.pth", "import os\n")
    env.add("client", "import sys\nassert not hasattr(sys, 'patched')")
    assert [finding["fix"] for finding in env.imports().findings] == [f"correct {path}, or move it away"]


def test_a_settings_file_is_named_even_if_the_package_cannot_do_without_one(env, tmp_path):
    settings = write(tmp_path / "home/.tool.json", "")
    env.add("tool", "import os\nassert open(os.path.expanduser('~/.tool.json')).read()")
    assert env.imports(HOME=settings.parent).findings[0]["fix"].startswith(f"check {settings}")


def test_bytecode_that_python_never_checks_hides_a_newer_source(env):
    env.add("lib", "old = 1")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    bytecode = py_compile.compile(env.site / "lib/__init__.py", invalidation_mode=unchecked)
    env.add("tool", "from lib import old", ["lib"])
    assert envkit_json("doctor", "-p", env.prefix, "--only", "imports", "--live").problems == []
    env.add("lib", "new = 1")
    env.add("tool", "from lib import new", ["lib"])
    run = envkit_json("doctor", "-p", env.prefix, "--only", "imports", "--live")
    assert [(finding["subject"], finding["fix"]) for finding in run.findings] == [("lib", f"rm {bytecode}")]


def test_a_working_folder_that_has_been_deleted(env, tmp_path):
    (tmp_path / "gone").mkdir()
    command = ["bash", "-c", 'rmdir "$PWD"; exec "$@"', "-", *envkit_command("doctor", "--live", "-p", env.prefix)]
    done = subprocess.run(command, env=clean_variables(), cwd=tmp_path / "gone", capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "working folder has been deleted" in done.stdout


def test_site_packages_that_was_purged_is_not_an_empty_environment(env, tmp_path):
    env.site.rmdir()
    env.site.symlink_to(tmp_path / "scratch")
    assert env.imports().problems == [("python-broken", "site-packages")]
    (tmp_path / "scratch").mkdir()
    assert env.imports().problems == []


def test_a_broken_link_in_the_home_folder_is_named(env, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.cache").symlink_to(tmp_path / "purged")
    env.add("tool", "import os\nos.makedirs(os.path.expanduser('~/.cache/tool'), exist_ok=True)")
    assert env.imports(HOME=tmp_path / "home").findings[0]["fix"] == f"restore or remove {tmp_path}/home/.cache"


def test_a_venv_made_over_a_conda_environment_keeps_condas_python(tmp_path):
    make_venv(Records(tmp_path / "conda", python="3.7.1").prefix)
    finding = envkit_json("doctor", "-p", tmp_path / "conda", "--only", "imports").findings[0]
    assert finding["fix"].startswith(f"rm {tmp_path}/conda/pyvenv.cfg\nconda install")


def test_a_settings_file_is_named_if_the_import_fails_in_another_way_without_it(env, tmp_path):
    settings = write(tmp_path / "home/.tool", "theano")
    code = "import os\npath = os.path.expanduser('~/.tool')\n"
    code += "backend = open(path).read() if os.path.exists(path) else 'default'\nimport tool.part\n"
    env.add("tool", code + "raise ValueError(backend)", part="")
    env.add("unrelated", code.replace("tool.part", "unrelated.part") + "raise ValueError('always')", part="")
    found = by_subject(env.imports(HOME=settings.parent))
    assert str(settings) in found["tool"]["fix"] and str(settings) not in found["unrelated"]["fix"]


def test_every_module_that_was_tried_is_named(env):
    env.add("audio", "try:\n    import fast_codec\nexcept ImportError:\n    import slow_codec")
    assert "imports slow_codec, which no installed package provides. It also tried fast_codec." in str(
        env.imports().findings
    )


def test_a_file_in_place_of_a_package_is_no_version_clash(env, tmp_path):
    env.add("tokens", parts="")
    env.add("models", "import tokens.parts", ["tokens"])
    write(tmp_path / "work/tokens.py", "x = 1")
    assert env.imports(cwd=tmp_path / "work").problems == [("import-shadowed", "tokens.py")]


def test_the_package_that_made_an_object_is_named(env):
    env.add("bindings", "import types\nlib = types.ModuleType('lib')", version="42")
    env.add("wrapper", "from bindings import lib as _lib\n_lib.REMOVED", ["bindings"])
    assert "wrapper 1.0 uses a part of bindings that bindings 42 does not have" in env.imports().findings[0]["message"]


def test_a_copy_of_python_is_blamed_only_once_its_original_has_changed(tmp_path):
    base = CopiedPython(tmp_path / "base")
    venv = base.venv(tmp_path / "env", inherits=False)
    write(venv.prefix / "bin/python", base.python.read_bytes(), 0o755)
    write(base.library / "calendar.py", "raise ImportError('undefined symbol: _PyModule_Add')")

    def messages():
        return str(envkit_json("doctor", "-p", venv.prefix, "--only", "modules").findings)

    assert "calendar" in messages() and "is a copy that venv made" not in messages()
    write(base.python, base.python.read_bytes() + b"newer", 0o755)
    assert "is a copy that venv made" in messages()


def test_a_folder_that_an_uninstall_left_behind_hides_an_editable_install(env, tmp_path):
    write(tmp_path / "project/tool/__init__.py", "")
    finder = "import sys, importlib.machinery as m\nclass F:\n    def find_spec(name, *_):\n"
    finder += f"        return m.PathFinder.find_spec(name, ['{tmp_path}/project'])\nsys.meta_path.append(F)"
    origin = {"url": f"file://{tmp_path}/project", "dir_info": {"editable": True}}
    env.pip("tool", "1", files={"tool_finder.py": finder, "tool.pth": "import tool_finder\n"}, origin=origin)
    assert env.imports().problems == []
    write(env.site / "tool/.nfs0001", "")
    assert env.imports().problems == [("import-shadowed", "tool")]


@pytest.mark.parametrize(("modules", "problems"), [(2, []), (3, ["gui"])])
def test_one_undefined_symbol_in_several_modules_is_no_optional_part(env, modules, problems):
    library = compile_library(env.prefix / "core.so", "int gone(); int start() { return gone(); }")
    parts = {f"gui/part{number}.py": "import gui._core" for number in range(modules)}
    env.pip("gui", "1", files={"gui/__init__.py": "", "gui/_core.so": library.read_bytes(), **parts})
    assert [subject for _, subject in env.imports().problems] == problems


@pytest.mark.parametrize(("name", "rule"), [("secrets", "import-shadowed"), ("my_settings", "import-failed")])
def test_a_shadowing_module_is_named_even_if_the_error_does_not_lead_to_it(env, tmp_path, name, rule):
    write(tmp_path / f"project/{name}.py", "KEY = 1")
    # Cython raises such an error, with no name of a module in it.
    env.add("dice", f"import {name}\nif not hasattr({name}, 'randbits'):\n    raise ImportError('no randbits')")
    [finding] = env.imports(cwd=tmp_path / "project").findings
    assert finding["rule"] == rule
    assert (f"rename {tmp_path}/project/{name}.py" in finding["fix"]) == (rule == "import-shadowed")


def test_a_data_file_that_a_package_did_not_install_is_named_and_its_own_is_not(env):
    code = "import json, pathlib\nfor path in pathlib.Path(__file__).parent.glob('data/*'):\n    json.load(open(path))"
    for name, content in {"copied": "{}", "leftover": "{}", "faulty": "{"}.items():
        env.pip(name, "1.0", (), {f"{name}/__init__.py": code, f"{name}/data/a.json": content})
    write(env.site / "copied/data/._a.json", "\0\5")
    write(env.site / "leftover/data/a.json.part", "[1,")
    found = by_subject(env.imports())
    assert "copied/data/._a.json, which copied 1.0 did not install" in found["copied"]["message"]
    assert found["copied"]["fix"] == f"find {env.site} -name '._*' -delete"
    assert found["leftover"]["fix"] == f"move {env.site}/leftover/data/a.json.part out of the environment"
    assert "did not install" not in found["faulty"]["message"]
