"""The shape of the source: imports go one way, stand at the top of a file, and form no cycle."""

import ast
import graphlib

from tests.support import ROOT

# A package imports only from its own row and the rows above it.
LAYERS = [
    "errors files process python_settings redact parallel wording yamlfile",
    "site_file",
    "packages schedulers",
    "rules",
    "findings locks logs report",
    "environment",
    "host",
    "checks smoke",
    "build jobs",
    "cluster",
    "hang",
    "commands",
    "api",
    "cli __init__ __main__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "envkit").rglob("*.py")
}


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_allowed(module, imported):
    top, layer, *_ = f"{imported}.".split(".")
    own = module.split(".")[1]
    if ".probes." in module:
        return top != "envkit"
    if top == "envkit":
        return layer == "__version__" or LEVEL[layer] <= LEVEL[own]
    if top == "typer":
        return own == "cli"
    return top not in ("torch", "deepspeed", "mpi4py")


def test_no_import_goes_upwards():
    imports = [(module, imported) for module, tree in MODULES.items() for imported in imports_in(tree)]
    assert [pair for pair in imports if not is_allowed(*pair)] == []


def test_there_is_no_import_cycle():
    def modules_in(tree):
        return {name if name in MODULES else name.rpartition(".")[0] for name in imports_in(tree)} & MODULES.keys()

    order = graphlib.TopologicalSorter({module: modules_in(tree) for module, tree in MODULES.items()}).static_order()
    assert set(order) == MODULES.keys()


def test_only_a_commands_entry_and_the_probes_import_inside_a_function():
    inside = [
        (module, imported)
        for module, tree in MODULES.items()
        if not module.startswith(
            ("envkit.cli.", "envkit.commands.live", "envkit.smoke.probes.", "envkit.hang.startup.")
        )
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for imported in imports_in(function)
    ]
    assert inside == []
