"""The errors that most jobs die of. Python's own are provoked; the other lines are model-written."""

import subprocess
import sys

import pytest

from envkit.api import explain
from envkit.logs.explaining import known_cause
from tests.fakes import SITE
from tests.support import write

PARSER = "import argparse\nargparse.ArgumentParser().parse_args()"
SEEDED = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--seed', required=True)\np.parse_args()"
# The job's command, its program, the rule, and words of the message or the fix.
PROVOKED = {
    "a missing package": ("$PY job.py", "import sklearn", "module-not-found", "pip install scikit-learn"),
    "a folder of the project": ("$PY job.py", "import src.model", "module-not-found", "PYTHONPATH"),
    "a missing module to run": ("$PY -m absent_tool", "", "module-not-found", "absent_tool is not installed"),
    "a missing submodule": ("$PY job.py", "import packaging.absent", "api-version-mismatch", "version of packaging"),
    "a missing name": ("$PY job.py", "from packaging import absent", "api-version-mismatch", "packaging.absent"),
    "the program's own name": ("$PY job.py", "from helper import absent", "rank-crashed", "define absent in"),
    "a broken package": ("PYTHONPATH=site-packages $PY job.py", "import broken", "import-failed", "version of broken"),
    "a missing file": ("$PY job.py", "open('conf/a.json')", "file-not-found", "conf/a.json does not exist"),
    "a missing script": ("$PY absent.py", "", "program-not-found", "absent.py, which does not exist"),
    "a missing launcher": ("PATH=/absent; torchrun job.py", "", "program-not-found", "provides torchrun"),
    "a syntax error": ("$PY job.py", "\ndef f(:", "program-syntax", "job.py:2"),
    "an unknown option": ("$PY job.py --epoch 3", PARSER, "bad-arguments", "--epoch 3"),
    "--local_rank": ("$PY job.py --local_rank=0", PARSER, "bad-arguments", "LOCAL_RANK"),
    "an option with no value": ("$PY job.py --seed $SEED", SEEDED, "bad-arguments", "give --seed a value"),
    "a space after a backslash": ("$PY job.py \\ ", PARSER, "bad-arguments", "after a backslash"),
    "a path at the message's end": (
        "$PY job.py",
        "raise FileNotFoundError('Source from a/b.json does not exist: /c/d')",
        "file-not-found",
        "/c/d does not exist",
    ),
    "a required option": ("$PY job.py", SEEDED, "bad-arguments", "pass --seed"),
    "a wrong indentation": ("$PY job.py", " a = 1", "program-syntax", "correct the indentation"),
    "too few arguments": ("$PY job.py", "import sys\nmode = sys.argv[1]", "bad-arguments", "missing argument"),
    "a module that may be the project's": ("$PY job.py", "import c_eval", "module-not-found", "PYTHONPATH"),
    "a question with no terminal": ("$PY job.py </dev/null", "input()", "rank-crashed", "no terminal"),
    "a cut pickle": ("$PY job.py", "import pickle\npickle.loads(b'')", "rank-crashed", "download it again"),
    "the program's own check": (
        "$PY job.py",
        "raise ValueError('odd mode')",
        "rank-crashed",
        "objects to: odd mode",
    ),
    "a lost backslash": ("$PY job.py\n--epochs 3", "", "broken-line-continuation", "backslash"),
    "an open quote": ("$PY job.py 'a", "", "script-syntax", "bash -n"),
    "a script that may not run": ("./job.py", "", "permission-denied", "chmod +x"),
    "a failed activation": (
        "source v/bin/activate; $PY job.py",
        "import absent",
        "environment-not-activated",
        "absent is",
    ),
    "a quoted command": ("nohup 'python job.py'", "", "program-not-found", "remove the quotes"),
    "a variable in a path": ("$PY job.py", "open('$DATA/a')", "file-not-found", "does not expand $DATA"),
    "a package that runs as a program": ("PYTHONPATH=site-packages $PY -m broken", "", "rank-crashed", "broken"),
    "an exception that passes a named one on": (
        "$PY job.py",
        "try:\n    open('a')\nexcept OSError as error:\n    raise RuntimeError('no luck') from error",
        "file-not-found",
        "a does not exist",
    ),
    "no launcher": ("$PY job.py", "import os\nos.environ['LOCAL_RANK']", "rank-crashed", "torchrun"),
    "a bug": ("$PY job.py", "def f():\n    return 1 / 0\nf()", "rank-crashed", "job.py:2: return 1 / 0"),
    "a child's bug": (
        "$PY job.py",
        "import subprocess, sys\nsubprocess.check_call([sys.executable, '-c', 'x'])",
        "rank-crashed",
        "NameError",
    ),
    "a crash": ("ulimit -c 0; $PY job.py; true", "import os\nos.kill(os.getpid(), 11)", "native-crash", "FAULTHANDLER"),
    "SIGILL": (
        "ulimit -c 0; $PY job.py; true",
        "import os\nos.kill(os.getpid(), 4)",
        "cpu-instruction-unsupported",
        "CPU",
    ),
}


@pytest.mark.parametrize("kind", PROVOKED)
def test_a_provoked_failure(tmp_path, kind):
    command, code, rule, words = PROVOKED[kind]
    write(tmp_path / "job.py", code)
    write(tmp_path / "helper.py", "")
    write(tmp_path / "site-packages/broken.py", "1 / 0")
    script = write(tmp_path / "job.sh", f"PY={sys.executable}\n{command}\n")
    with open(tmp_path / "log", "w") as log:
        subprocess.run(
            ["bash", script], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}, stdout=log, stderr=log, timeout=60
        )
    report = explain(tmp_path / "log")
    assert (report.outcome, [finding.rule for finding in report.findings]) == ("failed", [rule])
    assert words in f"{report.findings[0].message} {report.findings[0].fix}"
    is_specific = rule in ("cpu-instruction-unsupported", "script-syntax", "broken-line-continuation")
    assert bool(known_cause((tmp_path / "log").read_text())) == is_specific


def raised(exception, path="/p/a.py"):
    return f'Traceback (most recent call last):\n  File "{path}", line 1, in <module>\n    f()\n{exception}\n'


NCCL_FAILED = raised("torch.distributed.DistBackendError: NCCL error in: a.cpp:1, unhandled system error")
SPECIFIC = [
    ("numpy2-incompatible", raised("ValueError: numpy.dtype size changed, may indicate binary incompatibility")),
    ("numpy2-incompatible", raised("AttributeError: _ARRAY_API not found")),
    ("numpy2-incompatible", raised("ImportError: \nA module that was compiled using NumPy 1.x cannot be run in")),
    ("protobuf-mismatch", raised("TypeError: Descriptors cannot be created directly.")),
    ("protobuf-mismatch", raised("TypeError: Descriptors cannot not be created directly.")),
    ("protobuf-mismatch", raised("VersionError: Detected incompatible Protobuf Gencode/Runtime versions when loading")),
    ("extension-torch-mismatch", raised("RuntimeError: operator torchvision::nms does not exist")),
    ("cpu-instruction-unsupported", "Fatal Python error: Illegal instruction\n"),
    ("no-gpu-visible", raised("RuntimeError: No HIP GPUs are available")),
    (
        "mixed-cuda-wheels",
        "  CuPy may not function correctly because multiple CuPy packages are installed\n"
        + raised("AttributeError: module 'cupy' has no attribute 'cuda'"),
    ),
    ("gpu-arch-unsupported", raised("RuntimeError: CUDA error: device kernel image is invalid")),
    ("login-required", raised("OSError: You are trying to access a gated repo.")),
    ("no-internet", raised("OSError: We couldn't connect to 'https://hub.example' to load this file")),
    ("nccl-socket-interface", f"NCCL WARN socketStartConnect: connect to 192.0.2.1<4> failed : x\n{NCCL_FAILED}"),
    ("nccl-socket-interface", f"{NCCL_FAILED}Last error:\nncclOsSocketPollConnect: connect to 192.0.2.1<4> returned x"),
    ("nccl-nvls-failed", f"{NCCL_FAILED}Last error:\nFailed to bind NVLink SHARP (NVLS) Multicast memory of size 2"),
    ("nccl-plugin-failed", f"NCCL WARN NET/OFI aws-ofi-nccl initialization failed\n{NCCL_FAILED}"),
    ("infiniband-error", f"NCCL WARN NET/OFI Request 0x1 completed with error. RC: 5\n{NCCL_FAILED}"),
    ("collective-mismatch", raised("RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running")),
    (
        "gpu-kernel-fault",
        "NCCL WARN Cuda failure 700 'an illegal memory access was encountered'\n"
        f"Failed to CUDA calloc 8 bytes\n{NCCL_FAILED}",
    ),
    ("cuda-oom", f"NCCL WARN Cuda failure 2 'out of memory'\nNCCL WARN Failed to CUDA calloc 8 bytes\n{NCCL_FAILED}"),
]


@pytest.mark.parametrize(("rule", "text"), SPECIFIC)
def test_a_specific_cause(tmp_path, rule, text):
    assert [finding.rule for finding in explain(write(tmp_path / "log", text)).findings] == [rule]
    assert known_cause(text).rule.id == rule
    went_on = "".join(f"\r {n}%|#| {n}/100 [00:01<01:00, 1.0it/s]" for n in range(50)) + "\nTraining complete\n"
    assert explain(write(tmp_path / "log", f"{text}\n{went_on}")).ok


@pytest.mark.parametrize(
    ("exception", "rule"),
    [("RuntimeError: A subprocess has abruptly died", "host-oom"), ("KeyError: 'a'", "rank-crashed")],
)
def test_slurms_oom_report_explains_a_dead_worker_and_no_other_exception(tmp_path, exception, rule):
    report = "slurmstepd: error: Detected 4 oom_kill events in StepId=7.batch.\n"
    assert explain(write(tmp_path / "log", raised(exception) + report)).findings[0].rule == rule


def test_a_failed_cuda_allocation_alone_is_not_out_of_memory(tmp_path):
    log = write(tmp_path / "log", f"{NCCL_FAILED}Last error:\nFailed to CUDA calloc 8 bytes\n")
    assert [finding.rule for finding in explain(log).findings] == ["unknown-failure"]


def test_a_failed_module_load_is_not_blamed_if_an_environment_ran(tmp_path):
    missing = raised(
        "ModuleNotFoundError: No module named 'einops'", "/c/envs/a/lib/python3.11/site-packages/timm/a.py"
    )
    (finding,) = explain(write(tmp_path / "log", f"Lmod has detected the following error: x\n{missing}")).findings
    assert finding.message == "einops is not installed in Python 3.11 of /c/envs/a. It is imported by timm."


def test_with_an_environment_the_fix_uses_what_is_installed(tmp_path, records):
    def finding(text):
        return explain(write(tmp_path / "log", text), prefix=records.prefix).findings[0]

    no_module, no_program = (
        raised("ModuleNotFoundError: No module named 'yaml'"),
        "a.sh: line 1: torchrun: command not found",
    )
    assert finding(no_module).fix == f"{records.prefix}/bin/python -m pip install PyYAML"
    assert finding(no_program).fix.endswith("pip install torch")
    write(records.prefix / SITE / "yaml/__init__.py", "")
    write(records.prefix / "bin/torchrun", "")
    for text in (no_module, no_program):
        assert "so the job did not run in it" in finding(text).message
        assert str(records.prefix) in finding(text).fix
    records.pip("transformers", "4.20.0")
    assert "has transformers 4.20.0" in finding(raised("ModuleNotFoundError: No module named 'transformers.a'")).message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\u2502 Unrecognized options: --fast    \u2502\n", "these arguments: --fast"),
        (raised("MissingConfigException: In 'base': Could not load 'model/large'."), "model/large does not exist"),
        (raised("ValueError: Bad split: test. Available splits: ['train']"), "has no split test"),
        (raised("ValueError: Expected integer n >= 1, but got 0.3"), "needs integer n >= 1, and gets 0.3"),
        (raised("RuntimeError: Expected canUse32BitIndexMath(input) to be true"), "smaller batches"),
        ("INFO - name 'rate' is not defined\n", "import or define rate"),
        ("An error occurred: the queue is odd\n", "traceback.print_exc()"),
        ("CondaValueError: prefix already exists: /e/a\n", "conda env update"),
        (raised("IndexingError: Unalignable boolean Series provided as indexer"), "reindex"),
        (raised("ValueError: dict contains fields not in fieldnames: 'n'"), "add 'n' to the fieldnames"),
        (
            'Traceback (most recent call last):\n  File "/lib/multiprocessing/connection.py", line 3, in a\n'
            "    write()\nBrokenPipeError: [Errno 32] Broken pipe\n",
            "and its main process lost contact",
        ),
        (raised("AttributeError: 'DataLoader' object has no attribute 'seek'"), "an open file, and gets a DataLoader"),
        (raised("KeyError: 'Kitchens is not in the dataset registry'"), "registers Kitchens"),
        (raised("UnicodeEncodeError: 'utf-8' codec can't encode: surrogates not allowed"), "clean it first"),
        (raised("ValueError: array must not contain infs or NaNs"), "numpy.isfinite"),
        (raised("NotImplementedError: Must be implemented in subclass"), "use a subclass"),
        (raised("ImportError: No module named os"), "PYTHONHOME"),
        (raised("RuntimeError: Non-finite loss"), "lower the learning rate"),
        (raised("torch._dynamo.exc.Unsupported: call_method f"), "fullgraph"),
        (raised("PicklingError: Can't pickle <function <lambda> at 0x1>"), "define it with def"),
        (raised("ValueError: No `test_step()` method defined to run `Trainer.test`."), "define test_step()"),
        (raised("AttributeError: __enter__"), "with name():"),
        (raised("AttributeError: 'builtin_function_or_method' object has no attribute 'shape'"), "lacks its ()"),
        (raised("ModuleNotFoundError: No module named 'pkg_resources'"), "setuptools<81"),
        (
            raised("ModuleNotFoundError: No module named 'pkg_resources'").replace(
                "f()", "from pkg_resources import packaging"
            ),
            "setuptools<70",
        ),
    ],
)
def test_the_finding_names_what_to_change(tmp_path, text, words):
    [finding] = explain(write(tmp_path / "log", text)).findings
    assert words in f"{finding.message} {finding.fix}"
