"""The type of a call's argument. The model writes `42` for both the number and the string, so the schema decides."""

import json
import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

# JSON Schema's types, with its numbers split so that no two overlap.
_EVERY_KIND = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_KINDS = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


def strict_json(text: str | bytes) -> Any:
    """`json.loads`, except that NaN, the infinities and numbers that overflow raise ValueError."""
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def typed_value(text: str, key: str, parameters: Any) -> Any:
    """`text` itself, unless it is JSON for something other than a string that the schema of `key` allows."""
    try:
        value = strict_json(text)
        if not isinstance(value, str) and _kind(value) in _kinds(_at(parameters, ["properties", key]), parameters, {}):
            return value
    except (ValueError, RecursionError):
        pass
    return text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("numbers must be finite")
    return number


def _kind(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _KINDS.get(type(value), "object")


def _kinds(schema: Any, root: Any, followed: dict[str, frozenset[str]]) -> frozenset[str]:
    """What `schema` allows. `followed` remembers references, so that each is followed once and cycles end."""
    match schema:
        case {"type": str(name)}:
            return frozenset({"integer", "fraction"} if name == "number" else {name})
        case {"type": [*names]}:
            return frozenset().union(*(_kinds({"type": name}, root, followed) for name in names))
        case {"$ref": str(reference)}:
            if reference not in followed:
                followed[reference] = _EVERY_KIND
                followed[reference] = _kinds(_target(reference, root), root, followed)
            return followed[reference]
        case {"anyOf": [*branches]} | {"oneOf": [*branches]}:
            return frozenset().union(*(_kinds(branch, root, followed) for branch in branches))
        case {"allOf": [*branches]}:
            return _EVERY_KIND.intersection(*(_kinds(branch, root, followed) for branch in branches))
        case {"enum": [*literals]}:
            return frozenset(map(_kind, literals))
        case {"const": literal}:
            return frozenset({_kind(literal)})
    return _EVERY_KIND


def _target(reference: str, root: Any) -> Any:
    document, *steps = unquote(reference).split("/")
    return _at(root, [step.replace("~1", "/").replace("~0", "~") for step in steps]) if document == "#" else None


def _at(node: Any, path: list[str]) -> Any:
    for step in path:
        if isinstance(node, list):
            node = {str(i): item for i, item in enumerate(node)}
        node = node.get(step) if isinstance(node, Mapping) else None
    return node
