"""Decides which tests are slow. `make test-fast` runs all the others.

A test is slow if it has the marker `slow`, if it uses a real environment, or if it is listed here.
"""

import ast
import re

from tests.support import ROOT

# Each of these has a make target of its own.
_HEAVY_MARKERS = ("gpu", "stacks", "jobs", "cluster", "containers", "arm")
# Every fixture that downloads a real environment depends on `big`.
_HEAVY_FIXTURES = {"big", "slurm"}
# The same, for reading a test's source, where a fixture's own dependencies are not visible.
_HEAVY_ARGUMENTS = {*_HEAVY_FIXTURES, "breakable", "conda_tools", "cpu_stack", "make_conda_env", "program"}
_HEAVY_ARGUMENTS |= {"nccl_wheel", "stack_with_nccl"}
_SLOW_MARK = re.compile(rf"mark\.(slow|{'|'.join(_HEAVY_MARKERS)})\b|usefixtures\(.big.\)")

# Paths are relative to tests/.
SLOW_FILES = (
    "build/test_cache.py",
    "build/test_sync_confinement.py",
    "build/test_sync_sources.py",
    "build/test_sync_user_files.py",
    "build/test_sync_transaction.py",
    "smoke/modules/test_failures.py",
    "build/test_sync_interrupted.py",
    "test_any_input.py",
    "test_install.py",
)
# The first needs the network. Each of the others takes a second or more.
SLOW_TESTS = (
    "test_a_frozen_venv_is_rebuilt_and_says_what_it_cannot_hold",
    "test_the_walk_agrees_with_uv",
    "test_a_new_process_and_a_forked_one_agree",
    "test_the_recorded_lock_is_used_and_an_interrupted_sync_is_finished",
    "test_planted_tokens_appear_nowhere",
    "test_on_standard_input_only_the_changed_package_shows",
    "test_in_the_middle_of_a_large_log",
)
# These copy the whole cache, so no other worker may write to it meanwhile.
TESTS_WITH_THEIR_OWN_CACHE = ("test_a_moved_cache_builds_the_cpu_stack_with_no_network",)


def uses_real_environment(item):
    if _HEAVY_FIXTURES.intersection(item.fixturenames):
        return True
    return any(item.get_closest_marker(name) for name in _HEAVY_MARKERS)


def is_slow(item):
    if item.get_closest_marker("slow") or uses_real_environment(item):
        return True
    return item.originalname in SLOW_TESTS or str(item.path.relative_to(ROOT / "tests")) in SLOW_FILES


def fast_test_sources():
    """Yield the source of each fast test, and of the tables and helpers in its file.

    The files are read, not collected, so the result is the same whichever tests pytest was asked to run.
    """
    for path in (ROOT / "tests").rglob("test_*.py"):
        if str(path.relative_to(ROOT / "tests")) not in SLOW_FILES:
            yield from _fast_parts(path.read_text())


def _fast_parts(source):
    lines, parts = source.splitlines(), []
    has_fast_test = False
    for node in ast.parse(source).body:
        first_line = min(item.lineno for item in (node, *getattr(node, "decorator_list", ())))
        text = "\n".join(lines[first_line - 1 : node.end_lineno])
        is_function = isinstance(node, ast.FunctionDef)
        arguments = {argument.arg for argument in node.args.args} if is_function else set()
        if _SLOW_MARK.search(text) or arguments & _HEAVY_ARGUMENTS or (is_function and node.name in SLOW_TESTS):
            if text.startswith("pytestmark") or "autouse=True" in text:
                return []
        else:
            parts.append(text)
            if is_function and node.name.startswith("test_"):
                has_fast_test = True
    return parts if has_fast_test else []
