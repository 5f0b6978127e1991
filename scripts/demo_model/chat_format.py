"""GLM-5.2's chat format (text and tools), written out without Jinja."""

import json
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

PREFIX = "[gMASK]<sop>"
TOOLS_HEAD = (
    "<|system|>\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
TOOLS_TAIL = (
    "</tools>\n\nFor each function call, output the function name and arguments within the following XML format:\n"
    "<tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}</arg_value>"
    "<arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}</arg_value>...</tool_call>"
)


def tool_call(name: str, **arguments: str | int) -> Json:
    """One entry of an assistant message's `tool_calls`, in OpenAI's shape."""
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}}


def render_call(call: Json) -> str:
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value if isinstance(value, str) else json.dumps(value)}</arg_value>"
        for key, value in json.loads(call["function"]["arguments"]).items()
    )
    return f"<tool_call>{call['function']['name']}{pairs}</tool_call>"


def render_head(effort: str | None, tool_lines: Sequence[str]) -> str:
    """Everything before the first message; `tool_lines` are already serialized."""
    text = PREFIX + (f"<|system|>Reasoning Effort: {effort.capitalize()}" if effort else "")
    if tool_lines:
        text += TOOLS_HEAD + "".join(line + "\n" for line in tool_lines) + TOOLS_TAIL
    return text


def render_messages(messages: Sequence[Json], keep_old_reasoning: bool = False) -> str:
    last_user = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    parts: list[str] = []
    for i, message in enumerate(messages):
        role, content = message["role"], message.get("content") or ""
        if role == "assistant":
            reasoning = message.get("reasoning_content", "") if keep_old_reasoning or i > last_user else ""
            calls = "".join(render_call(call) for call in message.get("tool_calls", ()))
            parts.append(f"<|assistant|><think>{reasoning}</think>{content.strip()}{calls}")
        elif role == "tool":
            opening = "" if i and messages[i - 1]["role"] == "tool" else "<|observation|>"
            parts.append(f"{opening}<tool_response>{content}</tool_response>")
        else:
            parts.append(f"<|{role}|>{content}")
    return "".join(parts)


def render_prompt(messages: Sequence[Json], tools: Sequence[Json], enable_thinking: bool, effort: str | None) -> str:
    """The official form of a request, ending in the generation prompt."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    head = render_head((effort or "max") if enable_thinking else None, lines)
    return (
        head
        + render_messages(messages)
        + ("<|assistant|><think>" if enable_thinking else "<|assistant|><think></think>")
    )
