"""An Anthropic Messages request as an `ApiRequest`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from mlxglm.api.billing import without_billing_line
from mlxglm.api.fields import Fields, TextPart
from mlxglm.api.generating import Chatting
from mlxglm.api.hints import skip, skip_tool
from mlxglm.api.messages_blocks import Blocks, MessageParam, chat_messages
from mlxglm.api.request import ApiRequest, Json, ToolChoice
from mlxglm.chat.messages import check_content
from mlxglm.errors import RequestError


class _Tool(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None
    strict: bool = False

    def function(self, *, may_defer: bool) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "defer_loading": self.defer_loading if may_defer else None,
        }
        return {key: value for key, value in function.items() if value is not None}


class _Typed(Fields):
    type: str = "custom"  # The other types run on Anthropic's servers, or have no schema to show.


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def read_choice(self, parallel: bool) -> ToolChoice:
        names = {"tool": [self.name], "none": []}.get(self.type)
        parallel = parallel and not self.disable_parallel_tool_use and self.type != "tool"
        return ToolChoice(self.type in ("any", "tool"), names, parallel)


class _Edit(Fields):
    type: str = ""
    keep: Any = None


class _ContextManagement(Fields):
    edits: Sequence[_Edit] = ()

    def clear_thinking(self) -> bool | None:
        """False if all reasoning is to be kept. No other edit is made."""
        keeps = [
            edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"}) for edit in self.edits
        ]
        if not all(keeps):
            skip("an edit in context_management")
        return False if any(keeps) else None


class _Body(Chatting):
    messages: list[MessageParam]
    system: Blocks = ()
    tools: Sequence[Json] = ()
    tool_choice: _ToolChoice = _ToolChoice()
    context_management: _ContextManagement = _ContextManagement()


def read_request(body: Json) -> ApiRequest:
    fields = _Body.read(body)
    if not fields.messages:
        raise RequestError("messages is empty. Send at least one message.", "messages")
    texts = [TextPart.read(block, f"system[{i}]").text for i, block in enumerate(fields.system)]
    system = "".join(map(without_billing_line, texts))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for i, message in enumerate(fields.messages):
        check_content(body["messages"][i], f"messages[{i}]")
        messages += chat_messages(message, f"messages[{i}].content")
    functions, strict_names = _functions(fields.tools)
    clear_thinking = fields.context_management.clear_thinking()
    return replace(
        fields.base_request(prompt="messages"),
        prompt=fields.chat(messages, functions, may_continue=True, clear_thinking=clear_thinking),
        tool_choice=fields.tool_choice.read_choice(fields.parallel_tool_calls),
        enforced_tools=dict.fromkeys(strict_names),
    )


def _functions(tools: Sequence[Json]) -> tuple[list[Json], list[str]]:
    """The client's own tools as functions, and the names of the strict ones."""
    kinds = [_Typed.read(tool, f"tools[{i}]").type for i, tool in enumerate(tools)]
    may_defer = not any(kind.startswith("tool_search") for kind in kinds)  # A skipped search would never show them.
    own = []
    for i, (kind, tool) in enumerate(zip(kinds, tools, strict=True)):
        if kind == "custom":
            own.append(_Tool.read(tool, f"tools[{i}]"))
        else:
            skip_tool(kind)
    return [tool.function(may_defer=may_defer) for tool in own], [tool.name for tool in own if tool.strict]
