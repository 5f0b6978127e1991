"""What the server asks of an API's adapter."""

import json
import secrets
from collections.abc import Iterable
from typing import Protocol

from mlxglm.chat.parser import ToolCall
from mlxglm.server.choice import Delta
from mlxglm.server.failure import Failure
from mlxglm.server.generation import Usage
from mlxglm.server.task import Json, Task

Events = Iterable[Json | str]
"""The data of server-sent events. Each must be used before the next is taken, since they share state."""


class Exchange(Protocol):
    """One request and its answer. A whole answer is built by the same `start` and `add`, with the events dropped."""

    task: Task

    def __init__(self, body: Json, model_name: str) -> None:
        """Raises `RequestError`."""

    def start(self) -> Events: ...

    def add(self, delta: Delta) -> Events: ...

    def keep_alive(self) -> Events:
        """Events that change nothing."""

    def end(self, usage: Usage) -> Events: ...

    def fail(self, failure: Failure) -> Events: ...

    def whole(self, usage: Usage) -> Json: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_json(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
