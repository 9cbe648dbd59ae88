"""Reading what a probe printed, and how it ended, into checks and findings."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envkit.findings import Check, Finding
from envkit.logs.explaining import known_cause
from envkit.process import Outcome, last_lines

_EVENT = re.compile(r"@@envkit (\{.*\})")
_LAUNCHER_SIGNAL = re.compile(r"Signal \d+ \((SIG\w+)\)|exited on\s+signal \d+ \(([^)]+)\)|\(signal (\d+)\)")
# torchrun's own traceback and summary would push the rank's last lines out of view.
_LAUNCHER_EPILOGUE = re.compile(r"^.*(Sending process \d+ closing signal|failed \(exitcode: )", re.MULTILINE)
_SHOWN_LINES = 12


@dataclass(frozen=True, kw_only=True)
class Result:
    check: Check
    finding: Finding | None = None
    used_gpu: bool = False


def read_events(output: str) -> list[dict[str, Any]]:
    events = []
    for match in _EVENT.finditer(output):
        try:
            events.append(json.loads(match[1]))
        except ValueError:
            continue  # Cut by another rank's output; its check then counts as unfinished.
    return events


def judge(names: Sequence[str], outcome: Outcome, ranks: int) -> list[Result]:
    """Results up to and including the first failure. A check passes only if every rank says so."""
    events = read_events(outcome.output)
    results: list[Result] = []
    for name in names:
        ended = [event for event in events if event["check"] == name and event["event"] != "started"]
        failure = next((event for event in ended if event["event"] == "failed"), None)
        if failure or len(ended) < ranks:
            return [*results, _failed(name, failure, outcome, results)]
        results.append(_ended_well(name, ended))
    if not outcome.ok:
        # A crash or hang on the way out would end a real job the same way.
        results[-1] = _failed(names[-1], None, outcome, results[:-1])
    return results


def _ended_well(name: str, ended: list[dict[str, Any]]) -> Result:
    seconds = max(event["seconds"] for event in ended)
    if skipped := next((event for event in ended if event["event"] == "skipped"), None):
        return Result(check=Check(name=name, status="skipped", reason=skipped["detail"], seconds=seconds))
    check = Check(name=name, status="passed", seconds=seconds, detail=ended[0]["detail"] or None)
    return Result(check=check, used_gpu=all(event["gpu"] for event in ended))


def _failed(name: str, failure: dict[str, Any] | None, outcome: Outcome, before: list[Result]) -> Result:
    output = _EVENT.sub("", outcome.output)
    if failure:
        rule, message = failure.get("rule", "probe-failed"), failure["detail"].strip()
    else:
        rule, message = (
            "probe-timeout" if outcome.timed_out else "probe-crashed",
            f"The probe {outcome.ending}.",
        )
        if not outcome.timed_out and (signal := _LAUNCHER_SIGNAL.search(output)):
            message += f" A rank was killed by a signal: {signal[signal.lastindex or 0]}."
    fix = None
    if rule.startswith("probe-") and (cause := known_cause(f"{output}\n{failure['detail'] if failure else ''}")):
        rule, message, fix = cause.rule, f"{cause.message} {message}", (cause.fix or "").partition("\nconfirm: ")[0]
    elif rule == "mpi-singletons":
        fix = "put the mpirun of mpi4py's own MPI first on PATH"
    elif rule == "probe-timeout":
        fix = f"on a slow file system, allow more time: envkit smoke --only {name} --timeout {outcome.seconds * 3:.0f}"
    own_lines = _LAUNCHER_EPILOGUE.split(output)[0]
    evidence = last_lines(own_lines if own_lines.strip() else output, _SHOWN_LINES)
    seconds = max(0.0, outcome.seconds - sum(result.check.seconds for result in before))
    return Result(
        check=Check(name=name, status="failed", seconds=seconds),
        finding=Finding(rule=rule, subject=name, message=message, fix=fix, evidence=evidence),
    )
