"""Checking the environment variables that a script sets."""

import re
from collections.abc import Iterator

from envkit.checks.host.variables import NCCL_DEBUG_LEVELS
from envkit.jobs.launchers.script import Script
from envkit.rules import Family, Finding, Fix, Rule
from envkit.rules.shared import NCCL_DEBUG_INVALID

VARIABLE_HAS_NO_EFFECT = Rule(
    id="variable-has-no-effect",
    family=Family.JOBS,
    severity="warning",
    meaning="The script sets a variable that nothing in the stack reads, such as `NCCL_TIMEOUT`.",
    harm="The setting that the variable was meant to change keeps its default.",
    remedy="Use the setting that the finding names.",
)

_TIMEOUT_VARIABLES = (
    "NCCL_TIMEOUT NCCL_TIMEOUT_MS NCCL_SOCKET_TIMEOUT NCCL_CONNECT_TIMEOUT NCCL_WATCHDOG_TIMEOUT "
    "TORCH_NCCL_TIMEOUT TORCH_DISTRIBUTED_TIMEOUT DS_TIMEOUT GLOO_TIMEOUT"
).split()
_SET_THE_TIMEOUT = Fix.say(
    "export DEEPSPEED_TIMEOUT=MINUTES, or pass ddp_timeout to the Trainer, or call init_process_group(timeout=...)"
)
_MISSPELLINGS = {
    "NCCL_SOCKET_IFNAME": ("NCCL_IFNAME", "NCCL_SOCKET_IF_NAME", "NCCL_SOCKET_NAME"),
    "CUDA_VISIBLE_DEVICES": ("CUDA_VISIBLE_DEVICE", "CUDA_VISIBLE_DIVICES", "CUDA_VISABLE_DEVICES"),
    "NCCL_P2P_DISABLE": ("NCCL_P2P_DISABLED", "NCCL_DISABLE_P2P"),
    "NCCL_IB_DISABLE": ("NCCL_IB_DISABLED", "NCCL_DISABLE_IB"),
    "TORCH_EXTENSIONS_DIR": ("TORCH_EXTENSION_DIR",),
}
# The variables that NCCL, torch, DeepSpeed, Accelerate and Transformers never read, each with its fix.
_NO_EFFECT = {
    **dict.fromkeys(_TIMEOUT_VARIABLES, _SET_THE_TIMEOUT),
    **{wrong: Fix.say(f"rename it to {right}") for right, spellings in _MISSPELLINGS.items() for wrong in spellings},
}


def check_variables(script: Script, program_text: str) -> Iterator[Finding]:
    """Check each assignment. `program_text` is the code of the training programs, which may read any variable."""
    script_text = script.text
    for name, value in script.assignments:
        if name == "NCCL_DEBUG":
            if value.text and value.is_known and value.text.upper() not in (*NCCL_DEBUG_LEVELS, "NONE"):
                message = f"{value.text} is not one of NCCL's log levels, so NCCL logs nothing."
                fix = Fix.export("NCCL_DEBUG", "INFO")
                yield script.finding(NCCL_DEBUG_INVALID, value.line, name, message, fix, severity="warning")
        elif name in _NO_EFFECT and value.line:
            is_read = name in program_text or re.search(rf"\$\{{?{name}\b", script_text)
            if not is_read:
                message = f"Nothing in NCCL, torch, DeepSpeed or Accelerate reads {name}."
                yield script.finding(VARIABLE_HAS_NO_EFFECT, value.line, name, message, _NO_EFFECT[name])
