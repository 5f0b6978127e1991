"""Parsing a request's body into a JSON object that is safe to walk."""

from collections.abc import Iterable, Iterator
from typing import Any

from mlxglm.api.request import Json
from mlxglm.chat.arguments import strict_json
from mlxglm.errors import RequestError

MAX_DEPTH = 100
MAX_SEPARATORS = 2_000_000  # Checked before parsing, since a parsed value can take thirty times its bytes.
MAX_VALUES = 200_000  # Bounds the time that checking the fields takes.


def parse_body(raw: bytes, name: str = "The body") -> Json:
    if sum(map(raw.count, (b",", b"[", b"{"))) > MAX_SEPARATORS:
        raise RequestError(f"{name} has more than {MAX_SEPARATORS:,} commas and opening brackets. Send less.")
    too_deep = RequestError(f"{name} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        body = strict_json(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"{name} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"{name} must be a JSON object.")

    # A completion's prompt may be a whole context of token ids, and nothing nested in it is ever read.
    values = 0
    for depth, level in enumerate(levels({**body, "prompt": None})):
        if depth == MAX_DEPTH:
            raise too_deep
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise RequestError(f"{name} has more than {MAX_VALUES:,} values. Send fewer messages, parts or tools.")
    return body


def levels(value: Any) -> Iterator[list[Any]]:
    """The objects and lists at each depth of a JSON value, found without recursion."""
    children: Iterable[Any] = [value]
    while level := [child for child in children if isinstance(child, dict | list)]:
        yield level
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
