"""Imports go one way: from a layer to those listed before it."""

import ast

from tests.support import ROOT

LAYERS = [
    "errors files process redact names parallel yamlfile conda_settings",
    "findings",
    "locks logs report",
    "installed",
    "host",
    "checks smoke",
    "build jobs",
    "cluster",
    "api",
    "cli __init__ __main__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_goes_upwards():
    wrong = []
    for path in (ROOT / "envkit").rglob("*.py"):
        own = path.relative_to(ROOT / "envkit").parts[0].removesuffix(".py")
        for name in imports_of(path):
            top, layer, *_ = f"{name}.".split(".")
            if "probes" in path.parts:
                wrong += [(path.name, name)] * (top == "envkit")
            elif top == "envkit" and layer != "__version__":
                wrong += [(path.name, name)] * (LEVEL[layer] > LEVEL[own])
            else:
                is_output = top in ("typer", "rich") and own not in ("cli", "report")
                wrong += [(path.name, name)] * (is_output or top in ("torch", "deepspeed", "mpi4py"))
    assert wrong == []
