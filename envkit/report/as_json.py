"""The report as JSON, in the shape that schemas/report.schema.json describes."""

import json
from dataclasses import asdict

from envkit import __version__
from envkit.report.plain import verdict
from envkit.rules import Report

SCHEMA = 1
# Fields of a finding that only envkit's own code uses.
_INTERNAL_FIELDS = ("clues", "rank", "fix_steps")


def render_json(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "command": report.command,
        "ok": report.ok,
        "verdict": verdict(report),
        "envkit": __version__,
        "target": report.target,
        "compared_with": report.compared_with,
        "gpu_tested": report.gpu_tested,
        "imports_tested": report.imports_tested,
        "outcome": report.outcome,
        "help": report.help,
        "checks": [{**asdict(check), "seconds": round(check.seconds, 3)} for check in report.checks],
        "findings": [
            {name: value for name, value in vars(finding).items() if name not in _INTERNAL_FIELDS}
            for finding in report.findings
        ],
    }
    return json.dumps(document, indent=2) + "\n"
