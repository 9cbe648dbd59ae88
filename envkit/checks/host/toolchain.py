"""Whether torch and DeepSpeed could compile their ops on this node."""

import os
from collections.abc import Iterator
from pathlib import Path

from envkit.checks.discovery import Context, static_rule
from envkit.checks.facts import Facts
from envkit.checks.topics import COMMAND_PATH, named
from envkit.host.compatibility import lowest_gcc
from envkit.packages.versions import NumericVersion
from envkit.rules import Clues, Family, Finding, Fix, Rule, Severity

CUDA_HOME_MISSING = Rule(
    id="cuda-home-missing",
    family=Family.HOST,
    meaning="There is no nvcc where torch looks for one.",
    harm="DeepSpeed cannot compile its ops, and older releases fail on import.",
    remedy="Install a CUDA toolkit, or set `CUDA_HOME` to the folder of one.",
)
NVCC_TORCH_MISMATCH = Rule(
    id="nvcc-torch-mismatch",
    family=Family.HOST,
    meaning="The CUDA versions of nvcc and torch differ by more than DeepSpeed or torch accepts.",
    harm="Every op build fails.",
    remedy="Use a CUDA toolkit of the version that torch was built with.",
)
JIT_CUDA_LIB_MISSING = Rule(
    id="jit-cuda-lib-missing",
    family=Family.HOST,
    meaning="The CUDA toolkit lacks a header or library that op builds need, such as cuRAND's.",
    harm="The build fails on every rank, often after several minutes.",
    remedy="Install the toolkit's development libraries.",
)
HOST_COMPILER_UNSUPPORTED = Rule(
    id="host-compiler-unsupported",
    family=Family.HOST,
    meaning="GCC is too old for torch or too new for nvcc.",
    harm="Every op build fails.",
    remedy="Use the environment's compiler, or set `CC` and `CXX` to a supported one.",
)
BUILD_TOOL_MISSING = Rule(
    id="build-tool-missing",
    family=Family.HOST,
    meaning="The compiler or ninja does not run.",
    harm="No op can be compiled, and `torch.compile` fails.",
    remedy="Install the tool. If `CXX` names a compiler that is not there, unset it.",
)
PYTHON_HEADERS_MISSING = Rule(
    id="python-headers-missing",
    family=Family.HOST,
    meaning="`Python.h` is not installed.",
    harm="No op can be compiled, and `torch.compile` fails.",
    remedy="Use a Python from conda or uv, or ask the administrators for Python's development package.",
)
LIBAIO_MISSING = Rule(
    id="libaio-missing",
    family=Family.HOST,
    meaning="The compiler does not find libaio.",
    harm="NVMe offload needs the `async_io` op, which needs libaio.",
    remedy="Install libaio. To use conda's libaio, also install `conda-gcc-specs`, or set `CPATH` and `LIBRARY_PATH`.",
)
MPI4PY_MISSING = Rule(
    id="mpi4py-missing",
    family=Family.HOST,
    severity="note",
    meaning="DeepSpeed is installed without mpi4py.",
    harm="When a job starts with no launcher, DeepSpeed imports mpi4py to find its ranks, and fails.",
    remedy="Start the job with `torchrun`, `deepspeed` or `accelerate launch`. You do not need to install mpi4py.",
)

_SUGGESTED_GCC = 13
_NVCC_PACKAGES = named("cuda-nvcc-tools", "cuda-nvcc-impl")
_CUDA_DEV_PACKAGES = named("libcublas-dev", "libcusparse-dev", "libcusolver-dev", "libcurand-dev")
_COMPILER_PACKAGES = named("gxx", "gcc", "gxx_impl_linux-64", "gcc_impl_linux-64", "conda-gcc-specs")


@static_rule(order=70)
def check_cuda_toolkit(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not facts.torch or not facts.torch.cuda:
        return
    tools, deepspeed, cuda = facts.toolchain, facts.deepspeed, NumericVersion.parse(facts.torch.cuda)
    own_nvcc = _own_nvcc(context)
    variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if facts.variables.get(name)), None)
    # Without DeepSpeed, judge only a toolkit that the user chose or installed, not one that is merely on the host.
    if not (deepspeed or variable or tools.nvcc == own_nvcc):
        return
    severity: Severity = "error" if deepspeed else "warning"
    fix = _toolkit_fix(context, cuda)
    origin = f" {variable} selects that nvcc." if variable else ""
    clues = Clues(follows=named(str(tools.nvcc), str(own_nvcc), "torch") | _NVCC_PACKAGES)
    if not tools.nvcc_version:
        problem = f"{tools.nvcc} does not run.{origin}" if tools.nvcc else "There is no nvcc, and CUDA_HOME is not set."
        yield CUDA_HOME_MISSING.finding(
            severity=severity if variable else "warning",
            subject="nvcc",
            message=f"{problem} No CUDA op can be compiled.",
            fix=fix,
            clues=clues,
        )
        return
    if deepspeed:
        builder = f"DeepSpeed {deepspeed.package.version}"
        is_accepted = deepspeed.accepts(str(tools.nvcc_version), str(cuda))
    else:
        builder, is_accepted = "torch", tools.nvcc_version.major == cuda.major
    if not is_accepted:
        yield NVCC_TORCH_MISMATCH.finding(
            severity="warning" if facts.variables.get("DS_SKIP_CUDA_CHECK") == "1" else severity,
            subject="nvcc",
            message=f"{tools.nvcc} is CUDA {tools.nvcc_version}, but torch is built with CUDA {cuda}.{origin} "
            f"{builder} refuses to compile ops with these two versions.",
            fix=fix,
            file=str(tools.nvcc),
            clues=clues,
        )
        return
    if tools.missing_cuda_files and deepspeed:
        yield JIT_CUDA_LIB_MISSING.finding(
            subject=tools.missing_cuda_files[0],
            message=f"The toolkit of {tools.nvcc} lacks {', '.join(tools.missing_cuda_files)}, which op builds need.",
            fix=fix,
            clues=Clues(follows=_CUDA_DEV_PACKAGES),
        )
    yield from _gcc_too_new_for_nvcc(context, severity)


def _own_nvcc(context: Context) -> Path:
    """Return the nvcc of the environment or of a lower layer. If there is none, return where it would be."""
    paths = [prefix / "bin/nvcc" for prefix in context.facts.inventory.own_prefixes]
    return next(filter(os.path.exists, paths), paths[0])


def _toolkit_fix(context: Context, cuda: NumericVersion) -> Fix:
    target, own_nvcc = context.facts.target, _own_nvcc(context)
    if os.path.exists(own_nvcc) and context.facts.toolchain.nvcc != own_nvcc:
        return Fix.export("CUDA_HOME", str(own_nvcc.parent.parent))
    # conda-forge has nvcc only from CUDA 12 on.
    if target.is_conda and cuda >= (12,):
        packages = (f"cuda-version={cuda}", "cuda-nvcc", "cuda-libraries-dev")
        return context.fixes.conda("install", "-c", "conda-forge", *packages)
    return Fix.run("module", "load", f"cuda/{cuda}").otherwise(Fix.say(f"set CUDA_HOME to a CUDA {cuda} toolkit"))


def _gcc_too_new_for_nvcc(context: Context, severity: Severity) -> Iterator[Finding]:
    tools, variables = context.facts.toolchain, context.facts.variables
    flags = (variables.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    if any("allow-unsupported-compiler" in value for value in flags):
        return
    gcc, newest = tools.cc.gcc_version, tools.newest_gcc
    if gcc and newest and gcc >= (newest + 1,):
        yield HOST_COMPILER_UNSUPPORTED.finding(
            severity=severity,
            subject=tools.cc.command,
            message=f"{tools.cc.path} is GCC {gcc}, but nvcc {tools.nvcc_version} accepts GCC {newest} at most.",
            fix=_compiler_fix(context, "CC", newest),
        )


def _compiler_fix(context: Context, variable: str, gcc: int) -> Fix:
    if context.facts.variables.get(variable):
        return Fix.unset(variable)
    if context.facts.target.is_conda:
        return context.fixes.conda("install", "-c", "conda-forge", f"gxx={gcc}")
    return Fix.run("module", "load", f"gcc/{gcc}")


def _builds_ops(facts: Facts) -> bool:
    """Tell whether jobs in this environment compile ops as they start, which DeepSpeed does."""
    return bool(facts.torch and facts.deepspeed)


@static_rule(order=80)
def check_cxx_compiler(context: Context) -> Iterator[Finding]:
    torch = context.facts.torch
    if not torch or not _builds_ops(context.facts):
        return
    cxx, lowest = context.facts.toolchain.cxx, lowest_gcc(NumericVersion.parse(torch.package.version))
    if not cxx.path:
        yield BUILD_TOOL_MISSING.finding(
            severity="error" if context.facts.variables.get("CXX") else "warning",
            subject=cxx.command,
            message=f"The C++ compiler '{cxx.command}' does not run, so DeepSpeed cannot compile its extensions.",
            fix=_compiler_fix(context, "CXX", _SUGGESTED_GCC),
            clues=Clues(follows=_COMPILER_PACKAGES),
        )
    elif cxx.gcc_version and lowest and cxx.gcc_version < (lowest,):
        yield HOST_COMPILER_UNSUPPORTED.finding(
            subject=cxx.command,
            message=f"{cxx.path} is GCC {cxx.gcc_version}, but torch {torch.package.version} needs GCC {lowest} "
            "or later.",
            fix=_compiler_fix(context, "CXX", _SUGGESTED_GCC),
        )


@static_rule(order=90)
def check_ninja(context: Context) -> Iterator[Finding]:
    if _builds_ops(context.facts) and not context.facts.toolchain.has_ninja:
        yield BUILD_TOOL_MISSING.finding(
            severity="warning",
            subject="ninja",
            message="ninja is not on PATH, so DeepSpeed cannot compile its extensions.",
            fix=context.fixes.pip("install", "--force-reinstall", "ninja"),
            clues=Clues(follows=named("ninja") | COMMAND_PATH),
        )


@static_rule(order=100)
def check_python_headers(context: Context) -> Iterator[Finding]:
    if _builds_ops(context.facts) and not context.facts.toolchain.has_python_header:
        yield PYTHON_HEADERS_MISSING.finding(
            subject="Python.h",
            message=f"{context.facts.toolchain.python_header} is missing, so DeepSpeed cannot compile its extensions.",
            fix=Fix.say("use a Python from conda or uv, or ask the administrators for the python3-dev package"),
            clues=Clues(follows=named("python")),
        )


@static_rule(order=110)
def check_libaio(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not _builds_ops(facts) or not facts.toolchain.cxx.path or facts.toolchain.finds_libaio:
        return
    cxx = facts.toolchain.cxx
    prefix = next((layer.prefix for layer in facts.inventory.layers if layer.find("conda", "libaio")), None)
    if prefix:
        fix = Fix.run("export", f"CPATH={prefix}/include", f"LIBRARY_PATH={prefix}/lib")
    elif facts.inventory.lower:
        fix = Fix.say("ask the administrators for the libaio-dev package")
    else:
        install = Fix.run("conda", "install", "-c", "conda-forge", "libaio", "gxx", "conda-gcc-specs")
        fix = install.otherwise(Fix.say("ask the administrators for the libaio-dev package"))
    yield LIBAIO_MISSING.finding(
        # Only an environment that has libaio itself was meant to offload to NVMe.
        severity="warning" if prefix == facts.inventory.prefix else "note",
        subject="libaio",
        message=f"{cxx.path} does not find libaio.h. Only NVMe offload needs it.",
        fix=fix,
        clues=Clues(follows=_COMPILER_PACKAGES | named("libaio", cxx.command)),
    )


@static_rule(order=120)
def check_mpi4py(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if facts.torch and facts.deepspeed and not facts.inventory.find("pip", "mpi4py"):
        yield MPI4PY_MISSING.finding(
            subject="mpi4py",
            message="mpi4py is not installed. DeepSpeed needs it only when a job is started with plain python.",
            fix=Fix.say("start jobs with torchrun, deepspeed or accelerate launch"),
            clues=Clues(follows=named("mpi4py")),
        )
