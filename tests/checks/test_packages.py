import shutil

import pytest

from envkit import api
from envkit.errors import EnvkitError
from tests.fakes import conda_lock_text, conda_url
from tests.support import envkit_json, write

PYTHON = ("python", "3.11.7")
COMMIT = "c" * 40
HASHED = " --hash=sha256:" + "a" * 64


@pytest.fixture
def diff(records, tmp_path):
    def run(*texts, notes=False):
        locks = [write(tmp_path / f"lock{index}", text) for index, text in enumerate(texts)]
        findings = api.diff(*locks, prefix=records.prefix, only="packages").findings
        return [(f.severity, f.rule, f.subject) for f in findings if notes or f.severity != "note"]

    return run


@pytest.mark.parametrize(
    ("installed", "rule"),
    [
        ({}, None),
        ({"version": "1.2.0"}, None),
        ({"channel": "conda-forge-remote"}, None),
        ({"channel": "mirror"}, None),
        ({"version": "1.3"}, "package-version-mismatch"),
        ({"build": "cuda_0"}, "package-build-mismatch"),
        ({"sha256": "b" * 64}, "package-hash-mismatch"),
        ({"sha256": None, "md5": "2" * 32}, "package-hash-mismatch"),
        ({"channel": "other", "sha256": "b" * 64}, "package-channel-mismatch"),
    ],
)
def test_a_conda_package(records, diff, installed, rule):
    records.conda(**{"name": "lib", "version": "1.2", **installed})
    assert diff(conda_lock_text(PYTHON, ("lib", "1.2"))) == ([("error", rule, "lib")] if rule else [])


def test_both_ways_and_conda_names_are_not_folded(records, diff):
    records.conda("typing_extensions", "4")
    assert diff(conda_lock_text(PYTHON, ("typing-extensions", "4"))) == [
        ("error", "package-missing", "typing-extensions"),
        ("error", "package-extra", "typing_extensions"),
    ]


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("My_Pkg==2.1", None),
        ("my.pkg==2.1.0+cu121", None),
        ("my-pkg>=2,<3", None),
        ("my-pkg==2.1.0+cu118", "package-version-mismatch"),
        ("my-pkg<2", "package-version-mismatch"),
        ("my-pkg==1 ; python_version < '3.11'\nmy-pkg==2.1 ; python_version >= '3.11'", None),
        ("my-pkg==1 ; python_full_version == '3.11.7'", "package-version-mismatch"),
        (f"my-pkg @ git+https://git.example/p@{COMMIT}", "package-source-mismatch"),
    ],
)
def test_a_pypi_package(records, diff, line, rule):
    records.pip("my-pkg", "2.1.0+cu121")
    assert diff(line) == ([("error", rule, "my-pkg")] if rule else [])


@pytest.mark.parametrize(
    ("revision", "differs"),
    [(f"@{COMMIT}", False), ("@ccccccc", False), ("@v1", False), ("@ddddddd", True), ("@v2", True)],
)
def test_a_git_pin(records, diff, revision, differs):
    origin = {
        "url": "https://git.example/o/repo",
        "vcs_info": {"vcs": "git", "commit_id": COMMIT, "requested_revision": "v1"},
    }
    records.pip("pkg", "1", origin=origin)
    assert bool(diff(f"git+https://git.example/o/repo.git{revision}")) == differs


@pytest.mark.parametrize(("line", "severity"), [("a", None), ("a==1", "warning"), ("a==1" + HASHED, "error")])
def test_an_extra_package_weighs_what_the_file_claims(records, diff, line, severity):
    for name in ("a", "extra", "pip", "setuptools"):
        records.pip(name, "1")
    assert diff(line) == ([(severity, "package-extra", "extra")] if severity else [])


def test_an_unlisted_editable_install_is_only_a_note(records, diff):
    records.pip("a", "1")
    records.pip("mine", "1", origin={"url": "file:///work/mine", "dir_info": {"editable": True}})
    assert ("note", "package-extra", "mine") in diff("a==1" + HASHED, notes=True)


def test_installed_by_the_other_manager(records, diff):
    records.pip("torch", "2")
    records.conda("pyyaml", "6", provides="PyYAML")
    assert diff(conda_lock_text(PYTHON, ("pytorch", "2")), "pyyaml==6" + HASHED) == [
        ("error", "package-other-manager", "torch"),
        ("error", "package-other-manager", "PyYAML"),
    ]


def test_pips_view_includes_what_conda_provides(records, diff):
    records.conda("pytorch", "2", provides="torch")
    assert diff("torch==2") == []


@pytest.mark.parametrize("version", ["1.26", "2.0"])
def test_pip_on_top_of_conda_is_one_finding(records, diff, version):
    records.conda("numpy", "1.26", provides="numpy")
    records.pip("a", "1")
    locks = conda_lock_text(PYTHON, ("numpy", "1.26")), "a==1" + HASHED
    assert diff(*locks) == []
    shutil.rmtree(records.site / "numpy-1.26.dist-info")
    records.pip("numpy", version)
    assert diff(*locks) == [("error", "pip-overwrote-conda", "numpy")]


def test_a_conda_list_says_nothing_of_pip(records, diff):
    records.pip("a", "1")
    listing = f"@EXPLICIT\n{conda_url('python', '3.11.7', 'h1_0_cpython', host='mirror.example')}"
    assert diff(listing, notes=True) == [("note", "lock-partial", "the lock")]


@pytest.mark.parametrize("text", ["", "# nothing\n", "dependencies: []"])
def test_an_empty_lock_is_never_a_match(diff, text):
    with pytest.raises(EnvkitError, match="no packages"):
        diff(text)


@pytest.mark.parametrize(("asked", "severity"), [("{0}", "error"), ("{0}=={1}=h1_0", "note")])
def test_an_explicit_list_leaves_requirements_as_they_were_before_the_channel_relaxed_them(records, asked, severity):
    records.conda("solver", "1", depends=["linker <2"], requested_spec=asked.format("solver", "1"))
    records.conda("linker", "2", requested_spec=asked.format("linker", "2"))
    (finding,) = envkit_json("doctor", "-p", records.prefix, "--only", "packages").findings
    assert (finding["rule"], finding["severity"]) == ("requirement-unmet", severity)


@pytest.mark.parametrize(("spec", "is_met"), [
    ("low ==1.2=*_0", True), ("low 1.2 h1_*", True), ("low=1.2=h1_0", True), ("low >= 1, <2", True), ("low 1.*", True),
    ("low ==1.2=*_7", False), ("low 1.2 other", False), ("low>=2", False),
])  # fmt: skip
def test_a_conda_requirement_in_each_spelling(records, spec, is_met):
    records.conda("low", "1.2", "h1_0")
    records.conda("high", "1", depends=[spec])
    run = envkit_json("doctor", "-p", records.prefix, "--only", "packages")
    assert run.problems == ([] if is_met else [("requirement-unmet", "low")])
