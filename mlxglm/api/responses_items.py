"""The input items of a Responses request as chat messages."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from mlxglm.api.fields import Fields, TextPart, or_text
from mlxglm.api.files import with_files_read
from mlxglm.api.hints import skip
from mlxglm.api.request import Json
from mlxglm.api.tools import CustomCall, Toolbox
from mlxglm.chat.messages import check_content, check_words, normalize_content
from mlxglm.errors import RequestError

TOOL_LISTS = ("additional_tools", "tool_search_output")
# Calls of OpenAI's own tools that a client ran, each with the field that holds its arguments.
BUILT_IN_CALLS = {"apply_patch_call": "operation", "local_shell_call": "action", "shell_call": "action"}
BUILT_IN_OUTPUTS = tuple(f"{kind}_output" for kind in BUILT_IN_CALLS)
# What a provider's tools did in earlier turns. The assistant's text after them has what came of it.
HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_call",
    "web_search_call",
)

Parts = Annotated[Sequence[Any], or_text()]


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = ()


class _Thought(Fields):
    content: Sequence[TextPart] = ()
    summary: Sequence[TextPart] = ()


class _Linked(Fields):
    call_id: str = ""


class _Call(_Linked):
    name: str
    namespace: str = ""
    arguments: Any = None


class _CallOutput(_Linked):
    output: Parts = ()


class _ToolList(Fields):
    tools: Sequence[Json] = ()


def item_type(item: Json) -> Any:
    """Messages and references may leave their type out."""
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


def needs_store(param: str, cure: str) -> RequestError:
    message = f"{param} needs stored responses, which only `mlxglm serve` has. {cure}"
    return RequestError(message, param, "unsupported_parameter")


def tool_lists(items: Sequence[tuple[str, Json]]) -> list[tuple[str, Sequence[Json]]]:
    """The tools that items declare. Items and lists come with their places in the body."""
    lists = [(where, item) for where, item in items if item_type(item) in TOOL_LISTS]
    return [(f"{where}.tools", _ToolList.read(item, where).tools) for where, item in lists]


def add_item(messages: list[Json], item: Json, where: str, toolbox: Toolbox) -> None:
    match kind := item_type(item):
        case "message":
            message = _Message.read(item, where)
            check_content(item, where)
            content = _content(message.content, message.role, f"{where}.content")
            if message.role == "assistant":
                _assistant_turn(messages)["content"] += content
            else:
                messages.append({"role": message.role, "content": content})
        case "reasoning":
            thought, turn = _Thought.read(item, where), _assistant_turn(messages)
            text = "".join(part.text for part in thought.content or thought.summary)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        case "function_call" | "custom_tool_call":
            call = _Call.read(item, where)
            arguments = call.arguments if kind == "function_call" else CustomCall.read(item, where).arguments
            _add_call(messages, call.call_id, toolbox.shown_name(call.namespace, call.name), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = _CallOutput.read(item, where)
            check_words(item, "output", where, required="output" not in item)
            content = _content(result.output, "tool", f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
        case str() if kind in BUILT_IN_CALLS:
            call_id = _Linked.read(item, where).call_id
            _add_call(messages, call_id, kind.removesuffix("_call"), item.get(BUILT_IN_CALLS[kind]))
        case str() if kind in BUILT_IN_OUTPUTS:
            output = item.get("output") or ""
            text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
            messages.append({"role": "tool", "tool_call_id": _Linked.read(item, where).call_id, "content": text})
        case str() if kind in HOSTED_ITEMS:
            skip(f"the {kind} item")
        case "item_reference":
            raise needs_store(where, "Send the item itself in place of the item_reference.")
        case _ if kind not in TOOL_LISTS:
            raise RequestError(
                f"{where} has the unsupported type {str(kind)[:40]!r}. Leave it out, or send its text as a message.",
                where,
            )


def _content(parts: Sequence[Any], role: str, where: str) -> Any:
    return normalize_content(with_files_read(parts, where), role, where)


def _add_call(messages: list[Json], call_id: str, name: str, arguments: Any) -> None:
    _assistant_turn(messages)["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})


def _assistant_turn(messages: list[Json]) -> Json:
    """The assistant message to add an item to. Its reasoning, text and calls form one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]
