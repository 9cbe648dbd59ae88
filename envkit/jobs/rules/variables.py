"""Checking the environment variables that a script sets."""

import difflib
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
_READ_BY_THE_STACK = """
    CUDA_DEVICE_MAX_CONNECTIONS CUDA_HOME CUDA_LAUNCH_BLOCKING CUDA_VISIBLE_DEVICES HF_DATASETS_CACHE
    HF_DATASETS_OFFLINE HF_HUB_CACHE HF_HUB_OFFLINE HYDRA_FULL_ERROR LD_LIBRARY_PATH MASTER_ADDR MASTER_PORT
    MKL_NUM_THREADS NCCL_DEBUG NCCL_IB_DISABLE NCCL_P2P_DISABLE NCCL_SOCKET_IFNAME OMP_NUM_THREADS PYTHONPATH
    PYTHONUNBUFFERED PYTORCH_CUDA_ALLOC_CONF TOKENIZERS_PARALLELISM TORCH_HOME TRANSFORMERS_CACHE TRANSFORMERS_OFFLINE
    WANDB_API_KEY WANDB_ENTITY WANDB_MODE WANDB_PROJECT WORLD_SIZE
""".split()
# The variables that NCCL, torch, DeepSpeed, Accelerate and Transformers never read, each with its fix.
_NO_EFFECT = {
    **dict.fromkeys(_TIMEOUT_VARIABLES, _SET_THE_TIMEOUT),
    **{wrong: Fix.say(f"rename it to {right}") for right, spellings in _MISSPELLINGS.items() for wrong in spellings},
}


def check_variables(script: Script, program_text: str) -> Iterator[Finding]:
    """Check each assignment. `program_text` is the code of the training programs, which may read any variable."""
    for name, value in script.assignments:
        if name == "NCCL_DEBUG":
            if value.text and value.is_known and value.text.upper() not in (*NCCL_DEBUG_LEVELS, "NONE"):
                message = f"{value.text} is not one of NCCL's log levels, so NCCL logs nothing."
                fix = Fix.export("NCCL_DEBUG", "INFO")
                yield script.finding(NCCL_DEBUG_INVALID, value.line, name, message, fix, severity="warning")
        elif name in _NO_EFFECT and value.line and not _is_read(name, script, program_text):
            message = f"Nothing in NCCL, torch, DeepSpeed or Accelerate reads {name}."
            yield script.finding(VARIABLE_HAS_NO_EFFECT, value.line, name, message, _NO_EFFECT[name])
    yield from _check_spelling(script, program_text)


def _check_spelling(script: Script, program_text: str) -> Iterator[Finding]:
    """Report a variable whose name is one slip away from one that the stack reads."""
    names = {name: value.line for name, value in script.assignments if value.line}
    for command in script.commands:
        listed = " ".join(text for text in command.texts if text.startswith("--export="))
        names |= dict.fromkeys(re.findall(r"[=,]([A-Z_\d]+)(?=[,=]|$)", listed), command.line)
    for name, line in names.items():
        close = difflib.get_close_matches(name, _READ_BY_THE_STACK, 1, 0.9)
        if not close or name in (*_READ_BY_THE_STACK, *_NO_EFFECT) or abs(len(close[0]) - len(name)) > 1:
            continue
        if not _is_read(name, script, program_text) and re.sub(r"\d", "", name) != close[0]:
            message, fix = f"Nothing reads {name}.", Fix.say(f"rename it to {close[0]}")
            yield script.finding(VARIABLE_HAS_NO_EFFECT, line, name, message, fix)


def _is_read(name: str, script: Script, program_text: str) -> bool:
    return name in program_text or bool(re.search(rf"\$\{{?{name}\b", script.text))
