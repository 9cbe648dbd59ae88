"""Scores `envkit lint` on public projects: `python -m benchmarks.lint_score [LIST [FOLDER]]`.

LIST gives each job script's repository, commit and path. With a column `mistake`, each commit is one that fixes that
mistake, and the script is linted before and after it. The labels in benchmarks/jobs/ are model-labelled.
The projects are other people's, so they are not kept here. Each is read from FOLDER/OWNER+NAME/COMMIT/NAME, and checked
out there if it is absent. Whether a finding is true takes a reader, so the findings are printed.
"""

import contextlib
import csv
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks._common import table
from envkit.api import lint
from envkit.errors import EnvkitError
from envkit.rules import Report
from tests.support import ROOT

# This decides which scripts count as starting Python, and owes nothing to how lint reads them.
_STARTS_PYTHON = re.compile(r"^[^#\n]*(\bpython[\d.]*\s|\btorchrun\b|\baccelerate launch|\bdeepspeed\s|\.py\b)", re.M)


def checkout(row, folder, suffix=""):
    """Return the work tree of a row's commit. With the suffix "^", return that of its parent."""
    repository, commit = row["repository"], row["commit"]
    tree = folder / repository.replace("/", "+") / f"{commit}{suffix}" / repository.partition("/")[2]
    if not tree.exists():
        url = f"https://github.com/{repository}"
        try:
            subprocess.run(["git", "init", "--quiet", tree], check=True, timeout=60)
            for command in (["fetch", "--depth=2", url, commit], ["checkout", f"FETCH_HEAD{suffix}"]):
                subprocess.run(["git", "-C", tree, *command, "--quiet"], check=True, timeout=900)
        except subprocess.SubprocessError:
            shutil.rmtree(tree, ignore_errors=True)
            raise
    return tree


def lint_in(tree, path):
    """Lint a script from the top of its project, as its author would."""
    os.chdir(tree)
    with contextlib.suppress(EnvkitError):
        return lint(path)
    return Report(command="lint")


def show(finding):
    print(f"    {finding.severity} {finding.rule} {finding.file}:{finding.line} {finding.message!r} {finding.evidence}")


def score_scripts(rows, folder):
    counts = Counter()
    for row in rows:
        tree = checkout(row, folder)
        report = lint_in(tree, row["path"])
        launches = [check for check in report.checks if check.name == "launch"]
        is_understood = bool(launches) and all(check.status == "passed" for check in launches)
        starts_python = bool(_STARTS_PYTHON.search((tree / row["path"]).read_text(errors="replace")))
        counts.update({"Scripts": 1, "Refused with exit status 2": not report.checks, "Start Python": starts_python})
        counts.update({"Start Python, and the launch is understood": starts_python and is_understood})
        counts.update({"Errors": report.count("error"), "Warnings": report.count("warning")})
        if report.findings or (starts_python and not is_understood):
            reasons = [check.reason for check in launches if check.reason and starts_python]
            print(row["repository"], row["path"], *reasons)
        for finding in report.findings:
            show(finding)
    table(("Measure", "Count"), *counts.items())


def score_commits(rows, folder):
    changed = 0
    for row in rows:
        before, after = (lint_in(checkout(row, folder, suffix), row["path"]).findings for suffix in ("^", ""))
        left = {(finding.rule, finding.subject, finding.message) for finding in after}
        gone = [finding for finding in before if (finding.rule, finding.subject, finding.message) not in left]
        changed += bool(gone)
        print(row["repository"], row["commit"][:10], row["path"], row["mistake"])
        for finding in gone:
            show(finding)
    table(("Commits", "With a finding that the commit removes"), (len(rows), changed))


def main(listing=ROOT / "benchmarks/jobs/commits.tsv", folder=ROOT / ".stacks/projects"):
    with open(listing, newline="") as stream:
        rows = list(csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE))
    (score_commits if "mistake" in rows[0] else score_scripts)(rows, Path(folder).absolute())


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.SubprocessError as error:
        print(f"Skipped, because a project could not be checked out: {error}\n")
