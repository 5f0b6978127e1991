"""The content blocks of an Anthropic message as chat messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from mlxglm.api.fields import Fields, TextPart, or_text
from mlxglm.api.files import file_text
from mlxglm.api.hints import skip
from mlxglm.api.request import Json
from mlxglm.chat.messages import check_words
from mlxglm.errors import RequestError

# The ends of the types that record what a provider's tools did. The assistant's text after them has what came of it.
_HOSTED_BLOCKS = ("_tool_use", "_tool_result")


Blocks = Annotated[Sequence[Json], or_text(lambda text: {"type": "text", "text": text})]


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
    media_type: str = ""
    data: str = ""
    content: Blocks = ()


class _Document(Fields):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Fields):
    title: str = ""
    source: str = ""
    content: Sequence[TextPart] = ()


class MessageParam(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = ()


def chat_messages(message: MessageParam, where: str) -> Iterator[Json]:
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
                check_words(block, "content", here, required=False)
                content = [_part(inner, f"{here}.content[{j}]") for j, inner in enumerate(result.content)]
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
            case "assistant", str(kind) if kind.endswith(_HOSTED_BLOCKS):
                skip("the record of a hosted tool's use")
            case _:
                parts.append(_part(block, here))
    if parts or not results:
        reasoning = "".join(thoughts) if thoughts else None
        yield {"role": message.role, "content": parts, "reasoning_content": reasoning, "tool_calls": calls}


def _part(block: Json, where: str) -> Json:
    match block.get("type"):
        case "text":
            return {"type": "text", "text": TextPart.read(block, where).text}
        case "document":
            return _document(block, where)
        case "search_result":
            found = _SearchResult.read(block, where)
            check_words(block, "content", where, required=True)
            return {"type": "text", "text": "\n".join([found.title, found.source, *(p.text for p in found.content)])}
        case "image" | "container_upload":
            return {"type": "image"}  # The model is told that it cannot see it.
        case "tool_reference":
            return {"type": "tool_reference", "name": _ToolReference.read(block, where).tool_name}
    raise RequestError(f"{where} has the unsupported type {str(block.get('type'))[:40]!r}. Send it as text.", where)


def _document(block: Json, where: str) -> Json:
    document, where = _Document.read(block, where), f"{where}.source"
    source = document.source
    if source.type not in ("url", "file"):
        check_words(block["source"], "content" if source.type == "content" else "data", where, required=True)
    if source.type == "text":
        text: str | None = source.data
    elif source.type == "base64":
        text = file_text(f"data:{source.media_type};base64,{source.data}", f"{where}.data")
    else:
        parts = [_part(inner, f"{where}.content[{i}]") for i, inner in enumerate(source.content)]
        text = "\n".join(part["text"] for part in parts if "text" in part) or None
    if text is None:
        return {"type": "image"}
    return {"type": "text", "text": "\n".join([*filter(None, (document.title, document.context)), text])}
