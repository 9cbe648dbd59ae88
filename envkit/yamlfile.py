"""YAML with every scalar left as text, so that 3.10 stays 3.10, and with its line number."""

from typing import Any

import yaml

from envkit.errors import InputError

MAX_DEPTH = 50
MAX_NODES = 2_000_000


class Text(str):
    """A scalar that knows where it stood."""

    line: int


for _dumper in (yaml.SafeDumper, yaml.CSafeDumper):
    _dumper.add_representer(Text, lambda dumper, text: dumper.represent_str(str(text)))


def line_of(value: object) -> int | None:
    return value.line if isinstance(value, Text) else None


def load_yaml(text: str, name: object, *, allow_repeats: bool = False) -> Any:
    """The first document as dicts, lists and `Text`."""
    try:
        return _build(yaml.parse(text, Loader=yaml.CBaseLoader), name, allow_repeats)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise InputError(name, f"is not valid YAML: {error.problem}", line) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(name, f"is not valid YAML: {str(error).splitlines()[0]}") from None


def _build(events: Any, name: object, allow_repeats: bool) -> Any:
    # Built from events, because the limits must hold before anything recurses or expands.
    stack: list[tuple[list[Any], str | None, int]] = [([], None, 0)]
    anchors: dict[str, tuple[Any, int]] = {}
    nodes = 0
    value: Any
    for event in events:
        kind, anchor, first = type(event), None, nodes
        if kind is yaml.ScalarEvent:
            value, anchor = Text(event.value), event.anchor
            value.line = event.start_mark.line + 1
        elif kind in (yaml.SequenceStartEvent, yaml.MappingStartEvent):
            stack.append(([], event.anchor, nodes))
            if len(stack) > MAX_DEPTH:
                raise InputError(name, f"is nested deeper than the limit of {MAX_DEPTH}", event.start_mark.line + 1)
            continue
        elif kind in (yaml.SequenceEndEvent, yaml.MappingEndEvent):
            value, anchor, first = stack.pop()
            if kind is yaml.MappingEndEvent:
                value = _mapping(value, name, event.start_mark.line, allow_repeats)
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise InputError(name, f"refers to the unknown anchor '{event.anchor}'", event.start_mark.line + 1)
            value, size = anchors[event.anchor]
            nodes += size
        elif kind is yaml.DocumentEndEvent:
            break
        else:
            continue
        nodes += 1
        if nodes > MAX_NODES:
            raise InputError(name, f"expands to more than the limit of {MAX_NODES:,} values", event.start_mark.line + 1)
        if anchor:
            anchors[anchor] = (value, nodes - first)
        stack[-1][0].append(value)
    return stack[0][0][0] if stack[0][0] else None


def _mapping(items: list[Any], name: object, line: int, allow_repeats: bool) -> dict[str, Any]:
    keys = items[::2]
    if not all(isinstance(key, str) for key in keys):
        raise InputError(name, "has a key that is not text: is it an unfilled template?", line)
    mapping = dict(zip(map(str, keys), items[1::2], strict=True))
    if len(mapping) < len(keys) and not allow_repeats:
        seen: set[str] = set()
        for key in keys:
            if key in seen:
                raise InputError(name, f"has the key '{key}' twice", line_of(key))
            seen.add(key)
    return mapping
