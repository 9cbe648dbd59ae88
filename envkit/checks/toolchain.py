"""Whether DeepSpeed could compile its ops here."""

import os
import shlex
from collections.abc import Iterator, Mapping

from envkit.checks.fixes import Fixes
from envkit.findings import Clues, Finding, Severity
from envkit.host.compatibility import entry_for, table
from envkit.host.toolchain import Toolchain
from envkit.installed.builds import DeepSpeedBuild, TorchBuild
from envkit.installed.model import Inventory
from envkit.names import numbers

_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")


def check_toolkit(
    tools: Toolchain, torch: TorchBuild, deepspeed: DeepSpeedBuild | None, variables: Mapping[str, str], fixes: Fixes
) -> Iterator[Finding]:
    prefix = fixes.target.prefix
    chosen_by = next((name for name in _TOOLKIT_VARIABLES if variables.get(name)), None)
    # Without DeepSpeed, a toolkit that just lies on the host is never called.
    if not torch.cuda or not (deepspeed or chosen_by or tools.nvcc == prefix / "bin/nvcc"):
        return
    severity: Severity = "error" if deepspeed else "warning"
    if os.path.exists(prefix / "bin/nvcc") and tools.nvcc != prefix / "bin/nvcc":
        fix = f"export CUDA_HOME={shlex.quote(str(prefix))}"
    elif fixes.target.is_conda:
        fix = fixes.conda(
            "install", "-c", "conda-forge", f"cuda-version={torch.cuda}", "cuda-nvcc", "cuda-libraries-dev"
        )
    else:
        fix = f"module load cuda/{torch.cuda}, or set CUDA_HOME to a CUDA {torch.cuda} toolkit"
    source = f" {chosen_by} chooses it." if chosen_by else ""
    clues = Clues(
        follows=frozenset({str(tools.nvcc), f"{prefix}/bin/nvcc", "torch", "cuda-nvcc-tools", "cuda-nvcc-impl"})
    )
    if not tools.nvcc_version:
        message = f"{tools.nvcc} does not run.{source}" if tools.nvcc else "There is no nvcc, and CUDA_HOME is not set."
        yield Finding(
            rule="cuda-home-missing",
            severity=severity if chosen_by else "warning",
            subject="nvcc",
            message=f"{message} No CUDA op can be compiled.",
            fix=fix,
            clues=clues,
        )
        return
    same_major = numbers(tools.nvcc_version)[0] == numbers(torch.cuda)[0]
    if not (deepspeed.accepts(tools.nvcc_version, torch.cuda) if deepspeed else same_major):
        judge = f"DeepSpeed {deepspeed.package.version}" if deepspeed else "torch"
        yield Finding(
            rule="nvcc-torch-mismatch",
            severity="warning" if variables.get("DS_SKIP_CUDA_CHECK") == "1" else severity,
            subject="nvcc",
            message=f"{tools.nvcc} is CUDA {tools.nvcc_version}, and torch is built with {torch.cuda}.{source} "
            f"{judge} refuses to compile with that pair.",
            fix=fix,
            file=str(tools.nvcc),
            clues=clues,
        )
        return
    if tools.missing_cuda_files and deepspeed:
        yield Finding(
            rule="jit-cuda-lib-missing",
            subject=tools.missing_cuda_files[0],
            message=f"The toolkit of {tools.nvcc} lacks {', '.join(tools.missing_cuda_files)}, which op builds need.",
            fix=fix,
            clues=Clues(
                follows=frozenset(f"{part}-dev" for part in ("libcublas", "libcusparse", "libcusolver", "libcurand"))
            ),
        )
    gcc = tools.cc.gcc_version
    overridden = "allow-unsupported-compiler" in " ".join(
        variables.get(f"NVCC_{w}_FLAGS", "") for w in ("PREPEND", "APPEND")
    )
    if gcc and tools.newest_gcc and numbers(gcc)[0] > tools.newest_gcc and not overridden:
        yield Finding(
            rule="host-compiler-unsupported",
            severity=severity,
            subject=tools.cc.command,
            message=f"{tools.cc.path} is GCC {gcc}, and nvcc {tools.nvcc_version} accepts {tools.newest_gcc} at most.",
            fix=_compiler_fix("CC", variables, fixes, tools.newest_gcc),
        )


def _compiler_fix(variable: str, variables: Mapping[str, str], fixes: Fixes, gcc: int) -> str:
    if variables.get(variable):
        return f"unset {variable}"
    return (
        fixes.conda("install", "-c", "conda-forge", f"gxx={gcc}") if fixes.target.is_conda else f"module load gcc/{gcc}"
    )


def check_op_builds(
    tools: Toolchain, torch: TorchBuild, inventory: Inventory, variables: Mapping[str, str], fixes: Fixes
) -> Iterator[Finding]:
    """For an environment with DeepSpeed."""
    cxx, lowest = tools.cxx, entry_for(torch.package.version, table()["lowest_gcc_from_torch"])
    compiler_packages = frozenset({"gxx", "gcc", "gxx_impl_linux-64", "gcc_impl_linux-64", "conda-gcc-specs"})
    if not cxx.path:
        yield Finding(
            rule="build-tool-missing",
            severity="error" if variables.get("CXX") else "warning",
            subject=cxx.command,
            message=f"The C++ compiler '{cxx.command}' does not run, so no op can be compiled.",
            fix=_compiler_fix("CXX", variables, fixes, 13),
            clues=Clues(follows=compiler_packages),
        )
    elif cxx.gcc_version and lowest and numbers(cxx.gcc_version)[0] < lowest:
        yield Finding(
            rule="host-compiler-unsupported",
            subject=cxx.command,
            message=f"{cxx.path} is GCC {cxx.gcc_version}, and torch {torch.package.version} needs {lowest} or later.",
            fix=_compiler_fix("CXX", variables, fixes, 13),
        )
    if not tools.has_ninja:
        yield Finding(
            rule="build-tool-missing",
            severity="warning",
            subject="ninja",
            message="ninja is not on PATH, so no op can be compiled.",
            fix=fixes.pip("install", "--force-reinstall", "ninja"),
            clues=Clues(follows=frozenset({"ninja", "commands on PATH"})),
        )
    if not tools.has_python_header:
        yield Finding(
            rule="python-headers-missing",
            subject="Python.h",
            message=f"{tools.python_header} is missing, so no op can be compiled.",
            fix="use a Python that ships its headers, such as conda's or uv's, or ask for the python3-dev package",
            clues=Clues(follows=frozenset({"python"})),
        )
    if cxx.path and not tools.finds_libaio:
        installed, prefix = inventory.find("conda", "libaio"), shlex.quote(str(inventory.prefix))
        yield Finding(
            rule="libaio-missing",
            severity="warning" if installed else "note",
            subject="libaio",
            message=f"{cxx.path} does not find libaio.h. Only NVMe offload needs it.",
            fix=f"export CPATH={prefix}/include LIBRARY_PATH={prefix}/lib"
            if installed
            else "conda install -c conda-forge libaio gxx conda-gcc-specs, or ask for the libaio-dev package",
            clues=Clues(follows=compiler_packages | {"libaio", cxx.command}),
        )
    if not inventory.find("pip", "mpi4py"):
        yield Finding(
            rule="mpi4py-missing",
            severity="note",
            subject="mpi4py",
            message="Started with plain python, DeepSpeed looks for its ranks through mpi4py, which is not installed.",
            fix="start jobs with torchrun, deepspeed or accelerate launch",
            clues=Clues(follows=frozenset({"mpi4py"})),
        )
