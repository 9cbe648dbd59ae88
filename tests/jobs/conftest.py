import pytest

from envkit.api import lint
from tests.support import write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty repository, which is also the working folder."""
    folder = tmp_path / "tuner"
    (folder / ".git").mkdir(parents=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def problems(project):
    """A function that lints a script in the project, and returns the severity and the rule of each finding."""

    def lint_text(text, **options):
        report = lint(write(project / "job.sh", text), **options)
        return [f"{finding.severity} {finding.rule}" for finding in report.findings]

    return lint_text
