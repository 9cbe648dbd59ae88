"""Every rule has a fast test and a page."""

import re

from envkit.rules.registry import all_rules, reference
from tests.selection import fast_test_sources
from tests.support import ROOT, envkit

IDS = [rule.id for rule in all_rules()]


def test_every_rule_is_named_in_a_fast_test():
    text = "\n".join([*fast_test_sources(), *(path.read_text() for path in ROOT.glob("tests/*/cases/*/expected.json"))])
    assert [rule_id for rule_id in IDS if not re.search(f'"(error |warning )?{rule_id}"', text)] == []


def test_the_manuals_reference_is_current():
    assert (ROOT / "docs/rules.md").read_text() == reference(), "run make docs"


def test_the_rules_command():
    assert [line.split()[0] for line in envkit("rules").out.splitlines()] == IDS
    assert "Why it hurts" in envkit("rules", "mixed-mpi").out
    unknown = envkit("rules", "mixed-mpy")
    assert unknown.status == 2
    assert "did you mean mixed-mpi" in unknown.err
