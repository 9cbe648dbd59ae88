"""Reading the parameters that Transformers' HfArgumentParser makes from the fields of dataclasses."""

import ast
import re
from collections.abc import Iterator

from envkit.jobs.programs.modules import Module, Sources, dotted_name, full_name
from envkit.jobs.programs.parameters import Parameter, TrainerNotFound, Unreadable

_MAX_BASES = 12
_OPTIONAL = re.compile(r"(?:typing\.)?Optional\[(.*)\]|(.*) \| None|None \| (.*)")
_BASES_WITHOUT_FIELDS = ("object", "abc.ABC")


def parameters_of_dataclasses(classes: ast.expr, module: Module, sources: Sources) -> list[Parameter]:
    """Return the parameters for an expression that names one dataclass, or lists several."""
    named = classes.elts if isinstance(classes, ast.Tuple | ast.List) else [classes]
    fields = [field for name in named for field in _fields(name, module, sources, _MAX_BASES).items()]
    return [parameter for name, field in fields for parameter in _parameters(name, field)]


def _fields(name: ast.expr, module: Module, sources: Sources, depth: int) -> dict[str, ast.AnnAssign]:
    definition = sources.resolve(dotted_name(name), module) if depth else None
    if not definition or not isinstance(definition.node, ast.ClassDef):
        what = full_name(dotted_name(name), module) or "a class that it computes"
        kind = TrainerNotFound if re.fullmatch(r"transformers\..*TrainingArguments", what) else Unreadable
        raise kind(f"the source of {what} was not found; --prefix names the environment that has it")
    fields: dict[str, ast.AnnAssign] = {}
    for base in reversed(definition.node.bases):
        if full_name(dotted_name(base), definition.module) not in _BASES_WITHOUT_FIELDS:
            fields |= _fields(base, definition.module, sources, depth - 1)
    for statement in (node for node in definition.node.body if not isinstance(node, ast.FunctionDef)):
        for node in ast.walk(statement):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                fields[node.target.id] = node
    return fields


def _parameters(name: str, field: ast.AnnAssign) -> Iterator[Parameter]:
    is_call = isinstance(field.value, ast.Call)
    settings = {keyword.arg: ast.unparse(keyword.value) for keyword in getattr(field.value, "keywords", ())}
    annotation = ast.unparse(field.annotation).strip("'")
    if settings.get("init") == "False" or "ClassVar" in annotation:
        return
    if optional := _OPTIONAL.fullmatch(annotation):
        annotation = next(filter(None, optional.groups()), "")
    aliases = re.findall(r"'(--?[\w-]+)'", "".join(re.findall(r"aliases'?[:=] ?(\[.*?\]|'.*?')", ast.unparse(field))))
    # The spelling with dashes is new in Transformers 4.46.
    names = tuple(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]))
    if annotation == "bool":
        yield Parameter(names=names, nargs="?")
        if (settings.get("default") if is_call else field.value and ast.unparse(field.value)) == "True":
            yield Parameter(names=(f"--no_{name}", f"--no-{name.replace('_', '-')}"), nargs=0)
    elif annotation in ("int", "float", "str"):
        is_plain_field = is_call and dotted_name(getattr(field.value, "func", field)).endswith("field")
        has_default = settings.keys() & {"default", "default_factory"} if is_plain_field else field.value
        convert = None if "'type'" in settings.get("metadata", "") else {"int": int, "float": float}.get(annotation)
        yield Parameter(names=names, convert=convert, is_required=not has_default)
    else:
        yield Parameter(names=names, nargs="*")
