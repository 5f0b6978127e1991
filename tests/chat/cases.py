import json

import pytest

from tests.paths import FIXTURES


def cases(name):
    """Parametrizes a test's `case` with the lines of a case file."""
    lines = (FIXTURES / "cases" / f"{name}.jsonl").read_text().splitlines()
    return pytest.mark.parametrize("case", [json.loads(line) for line in lines], ids=lambda case: case["name"])


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def user(content):
    return {"role": "user", "content": content}
