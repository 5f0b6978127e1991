"""An Anthropic Messages request as an `ApiRequest`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from mlxglm.errors import RequestError
from mlxglm.server.api_request import ApiRequest, Chat, Json, ToolChoice
from mlxglm.server.apis.fields import Effort, Fields, Format, Generating, TokenLimit

# Claude Code starts its system prompt with a block that differs in every request, and so would defeat the cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[Sequence[Json], BeforeValidator(_as_blocks)]


class _Text(Fields):
    text: str


class _Thought(Fields):
    thinking: str


class _ToolUse(Fields):
    id: str = ""
    name: str
    input: Any = None


class _ToolResult(Fields):
    tool_use_id: str = ""
    content: Blocks = ()


class _ToolReference(Fields):
    tool_name: str


class _Source(Fields):
    type: str
    data: str = ""


class _Document(Fields):
    source: _Source


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = ()


class _Tool(Fields):
    type: Literal["custom"] = "custom"  # The other types run on Anthropic's servers, or have no schema to show.
    name: str
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None

    def function(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "defer_loading": self.defer_loading,
        }
        return {key: value for key, value in function.items() if value is not None}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def shared(self) -> ToolChoice:
        names = {"tool": [self.name], "none": []}.get(self.type)
        parallel = not self.disable_parallel_tool_use and self.type != "tool"
        return ToolChoice(self.type in ("any", "tool"), names, parallel)


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: TokenLimit | None = None


class _Output(Fields):
    effort: Effort | None = None
    format: Format | None = None


class _Body(Generating):
    unsupported: ClassVar = {**Generating.unsupported, "container": [], "mcp_servers": [[]]}

    messages: list[_Message]
    system: Blocks = ()
    max_tokens: TokenLimit | None = None
    stop_sequences: Sequence[str] = ()
    tools: Sequence[_Tool] = ()
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()
    output_format: Format = Format()


def read_request(body: Json) -> ApiRequest:
    fields = _Body.read(body)
    if not fields.messages:
        raise RequestError("messages is empty. Send at least one message.", "messages")
    texts = [_Text.read(block, f"system[{i}]").text for i, block in enumerate(fields.system)]
    system = "".join(text for text in texts if not text.startswith(_BILLING_BLOCK))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for i, message in enumerate(fields.messages):
        messages += _chat_messages(message, f"messages[{i}].content")
    chat = Chat(
        messages,
        [tool.function() for tool in fields.tools],
        thinking=None if fields.thinking.type is None else fields.thinking.type != "disabled",
        effort=fields.output_config.effort,
        continued=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
    )
    return replace(
        fields.base_request(),
        prompt=chat,
        max_tokens=fields.max_tokens,
        stop=fields.stop_sequences,
        tool_choice=fields.tool_choice.shared(),
        schema=(fields.output_config.format or fields.output_format).enforced_schema("output_config.format"),
        reasoning_budget=fields.thinking.budget_tokens,
    )


def _chat_messages(message: _Message, where: str) -> Iterator[Json]:
    """A turn as chat messages. Each tool result becomes one, ahead of whatever else the user said."""
    parts, thoughts, calls, results = [], [], [], 0
    for i, block in enumerate(message.content):
        here = f"{where}[{i}]"
        match message.role, block.get("type"):
            case "assistant", "thinking":
                thoughts.append(_Thought.read(block, here).thinking)
            case "assistant", "redacted_thinking":
                pass
            case "assistant", "tool_use":
                call = _ToolUse.read(block, here)
                calls.append({"id": call.id, "function": {"name": call.name, "arguments": call.input}})
            case "user", "tool_result":
                result, results = _ToolResult.read(block, here), results + 1
                content = [_part(inner, f"{here}.content[{j}]") for j, inner in enumerate(result.content)]
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
            case _:
                parts.append(_part(block, here))
    if parts or not results:
        reasoning = "".join(thoughts) if thoughts else None
        yield {"role": message.role, "content": parts, "reasoning_content": reasoning, "tool_calls": calls}


def _part(block: Json, where: str) -> Json:
    match block.get("type"):
        case "text":
            return {"type": "text", "text": _Text.read(block, where).text}
        case "document" if (source := _Document.read(block, where).source).type == "text":
            return {"type": "text", "text": source.data}
        case "image" | "document":
            return {"type": "image"}  # The model is told that it cannot see it.
        case "tool_reference":
            return {"type": "tool_reference", "name": _ToolReference.read(block, where).tool_name}
    raise RequestError(f"{where} has the unsupported type {str(block.get('type'))[:40]!r}. Send it as text.", where)
