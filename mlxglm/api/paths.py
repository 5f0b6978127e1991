"""Which API reads a body: the one at its path, or for a saved body the one whose marks it has."""

from functools import partial
from typing import Any

from mlxglm.api.adapter import Api
from mlxglm.api.body import parse_body
from mlxglm.api.chat_completions import ChatCompletion
from mlxglm.api.completions import Completion
from mlxglm.api.messages import Message
from mlxglm.api.prepare import encode_prompt
from mlxglm.api.request import Json, RequestDefaults
from mlxglm.api.responses import Response
from mlxglm.chat.tokenizer import ChatTokenizer

LM_EVAL = "/lm-eval"  # The harness cannot add [gMASK]<sop> to every prompt, so the routes under this one do.
APIS: dict[str, Api] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/messages": Message,
    "/v1/responses": Response,
    f"{LM_EVAL}/v1/completions": partial(Completion, add_bos=True),
}
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "context_management")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "document")


def saved_body(name: str, text: str) -> Json:
    """The request in a file, which holds its body or only a system prompt."""
    if name.lower().endswith(".json") or text.lstrip().startswith("{"):
        return parse_body(text.encode(), name)
    return {"messages": [{"role": "system", "content": text}], "add_generation_prompt": False}


def prompt_of(body: Json, tokenizer: ChatTokenizer, *, thinking: bool, keep_reasoning: bool = False) -> list[int]:
    """The ids that the server would prefill for `body`, of any API. Raises `RequestError` as the server would."""
    body = {**body, "background": None}  # It does not change the prompt.
    options = RequestDefaults("", thinking, keep_reasoning=keep_reasoning)
    return encode_prompt(_api_of(body)(body, "").request, tokenizer, options).ids


def _api_of(body: Json) -> Api:
    if "messages" not in body:
        return Response if "input" in body else Completion if "prompt" in body else ChatCompletion
    # Without any of these marks, a body gives the same prompt in both APIs.
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    is_anthropic = (
        any(field in body for field in _ANTHROPIC_FIELDS)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return Message if is_anthropic else ChatCompletion


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
