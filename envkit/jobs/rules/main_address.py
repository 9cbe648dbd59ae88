"""Checking that the main address which a script computes is one address, and that of a node of the job."""

import re
from collections.abc import Iterator

from envkit.jobs.launchers.script import Script
from envkit.rules import Finding, Fix
from envkit.rules.shared import MASTER_UNREACHABLE

_SETS_ADDRESS = re.compile(r"""(?i)((?:master|main|head)(?:_node)?_(?:addr(?:ess)?|ip))=["']?(.*?)["']?""")
_FIRST_NODE = "$(scontrol show hostnames | head -n 1)"


def check_main_address(script: Script) -> Iterator[Finding]:
    assignments = [(line, _SETS_ADDRESS.fullmatch(text)) for line, text in script.nodes("variable_assignment")]
    for line, found in assignments:
        if not found or _is_narrowed(script, found[1]):
            continue
        if fault := _fault_of(script, re.sub(r"[{}]", "", found[2])):
            message, fix = fault
            yield script.finding(MASTER_UNREACHABLE, line, found[1], f"{found[1]} {message}", Fix.say(fix), "warning")


def _is_narrowed(script: Script, name: str) -> bool:
    """Tell whether the script goes on to take a part of the variable's value."""
    return bool(re.search(rf"\$\{{{name}[%#/\[]|\$\{{?{name}\b\}}?\"? *\||<<< *\"?\$\{{?{name}\b", script.text))


def _fault_of(script: Script, value: str) -> tuple[str, str] | None:
    """Return what is wrong with the expression that gives the address, and the fix."""
    command = found[1].strip() if (found := re.fullmatch(r"(?:\$\(|`)([^|]*)[)`]", value)) else ""
    if re.search(r"\bhostname +(-I|--all-ip-addresses)$", command):
        return "gets all the addresses of the node, with spaces between them.", "add | awk '{print $1}'"
    if value in ("$SLURM_SUBMIT_HOST", "$PBS_O_HOST"):
        return "is the host that submits the job, which is seldom one of its nodes.", "write $(hostname)"
    is_list = value in ("$SLURM_NODELIST", "$SLURM_JOB_NODELIST") or command.startswith("scontrol show hostname")
    if is_list and (script.allocation.nodes or 0) > 1:
        return "gets all the nodes of the job, and must be just one.", f"write {_FIRST_NODE}"
    return None
