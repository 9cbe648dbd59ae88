"""The site file. A shell function stands in for the `module` command."""

import pytest

from envkit import site_file
from envkit.site_file import read_site
from tests.fakes import Venv
from tests.support import ROOT, envkit, envkit_json, write

MODULE = {"BASH_FUNC_module%%": '() { [ "$2" != absent ] || { echo "no such module"; return 1; }; export SEEN="$*"; }'}


def test_without_a_file_everything_has_a_default(monkeypatch, tmp_path):
    monkeypatch.delenv("ENVKIT_SITE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(site_file, "SYSTEM_FILE", str(tmp_path / "absent.toml"))
    assert read_site() == site_file.Site()


def test_the_users_file_overrides_the_systems_key_by_key_and_the_variable_replaces_both(monkeypatch, tmp_path):
    system = write(tmp_path / "system.toml", 'help = "desk"\n[jobs]\ncpus_per_gpu = 8\nmemory_per_gpu = "9G"')
    write(tmp_path / "envkit/site.toml", "\ufeff\r\n[jobs]\r\ncpus_per_gpu = 2\r\n")
    monkeypatch.delenv("ENVKIT_SITE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(site_file, "SYSTEM_FILE", str(system))
    assert (read_site().help, read_site().jobs.cpus_per_gpu, read_site().jobs.memory_per_gpu) == ("desk", 2, "9G")
    monkeypatch.setenv("ENVKIT_SITE", str(write(tmp_path / "other.toml", "")))
    assert read_site() == site_file.Site()


@pytest.mark.parametrize("name", ["infiniband", "slingshot"])
def test_the_examples_are_valid(monkeypatch, name):
    monkeypatch.setenv("ENVKIT_SITE", str(ROOT / f"docs/sites/{name}.toml"))
    assert read_site().fabric.kind == name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nmodule = []", ":2: envkit does not know the key module. Did you mean modules"),
        ("[Jobs]", ":1: envkit does not know the key Jobs. Did you mean jobs"),
        ('[mpi]\nhelp = "x"', ":2: envkit does not know the key mpi.help. Did you mean help, which must stand above"),
        ('modules = "gcc"', ":1: modules has a wrong value: expected `array`"),
        ("[jobs]\nmemory_per_gpu = '64'", ":2: jobs.memory_per_gpu has a wrong value: expected a size with its unit"),
        ("[fabric]\nkind = 'ib'", ":2: fabric.kind has a wrong value: expected infiniband, roce"),
        ("[variables]\n'A B' = 1", "expected the name of a variable"),
        ('help = "a\\nb"', "expected one line of text"),
        ("[variables]\nscratch = '/l'", ":2: scratch stands under [variables]"),
        ("scratch = '${TMPDIR:-/tmp}'", "expected an absolute path"),
        ("scratch = '~/tmp'", "expected an absolute path"),
        ("help = ", "is not valid TOML"),
        ("a = " + "[" * 9999, "is not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, words):
    run = envkit("doctor", "-p", tmp_path, env={"ENVKIT_SITE": write(tmp_path / "site.toml", text)})
    assert run.status == 2 and words in run.err and str(tmp_path / "site.toml") in run.err


def test_a_file_that_is_named_must_exist_except_inside_an_image(tmp_path):
    variables = {"ENVKIT_SITE": tmp_path / "absent.toml"}
    assert envkit("rules", env=variables).status == 2
    assert envkit("rules", env=variables | {"APPTAINER_CONTAINER": "a.sif"}).status == 0


def test_activation_loads_the_modules_and_sets_the_variables_as_text(tmp_path):
    text = "modules = ['gcc/13', '$(id)']\nlibrary_paths = ['/a b']\n[variables]\nA = \"it's $HOME }\"\nB = 1\nC = 2"
    env = {"ENVKIT_SITE": write(tmp_path / "site.toml", text), "C": "mine", "LD_LIBRARY_PATH": "/c", **MODULE}
    prefix = Venv(tmp_path / "env").prefix
    run = envkit(
        "run", "-p", prefix, "--", "printenv", "SEEN", "A", "B", "C", "LD_LIBRARY_PATH", "VIRTUAL_ENV", env=env
    )
    assert run.out.splitlines() == ["load gcc/13 $(id)", "it's $HOME }", "1", "mine", "/a b:/c", str(prefix)]


def test_a_module_that_does_not_load_is_a_finding_with_the_sites_help(tmp_path):
    env = {"ENVKIT_SITE": write(tmp_path / "site.toml", "help = 'Ask the desk.'\nmodules = ['absent']"), **MODULE}
    arguments = ["doctor", "-p", Venv(tmp_path / "env").prefix, "--only", "imports"]
    run = envkit_json(*arguments, env=env)
    assert (run.problems, run.report["help"]) == ([("activation-failed", "module load")], "Ask the desk.")
    assert "no such module" in run.findings[0]["message"]
    assert "help: Ask the desk.\n\nFAILED" in envkit(*arguments, env=env).out
    write(tmp_path / "site.toml", "help = 'Ask the desk.'")
    assert "desk" not in envkit(*arguments, env=env).out


def test_only_variables_are_expanded_in_the_scratch_folder(tmp_path):
    env = {"ENVKIT_SITE": write(tmp_path / "site.toml", "scratch = '/l/`id` ${USER}/$SLURM_JOB_ID'")}
    script = envkit("sbatch", "--prefix", tmp_path, "--", "a.py", env=env).out
    assert """${TRITON_CACHE_DIR-'/l/`id` '"${USER}"/"${SLURM_JOB_ID}"/triton}""" in script
