"""A tool loop in a plain mlx-lm app. mlx-lm generates; `mlxglm.chat` makes the prompts and reads the replies.

    python examples/mlx_lm_tool_loop.py [FOLDER]

Without a checkpoint's folder it runs the tiny test model that comes with mlxglm.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from mlx_lm import stream_generate

import mlxglm
from mlxglm.chat import ChatTokenizer, Reply, ReplyParser

MAX_TURNS = 4
ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
}
TOOLS = [{"type": "function", "function": ADD}]


def main(folder: Path) -> None:
    model, tokenizer = mlxglm.load(folder)  # Any loader of GLM-5.2 will do, if it stops on `chat.stop_ids`.
    chat = ChatTokenizer(folder)
    messages = [{"role": "user", "content": "What is 17 + 8?"}]

    for _ in range(MAX_TURNS):
        prompt = chat.encode_chat(messages, TOOLS, enable_thinking=True)
        parser, reply = ReplyParser(thinking=prompt.thinking, tools=TOOLS), Reply()
        for response in stream_generate(model, tokenizer, prompt.ids, max_tokens=1024):
            part = parser.feed(response.text)
            if response.finish_reason:
                part += parser.finish(truncated=response.finish_reason == "length")
            print(part.content, end="", flush=True)
            reply += part

        messages.append({"role": "assistant", **asdict(reply)})
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            print(f"{call.name}({call.arguments})")
            messages.append({"role": "tool", "content": run_tool(call.name, call.arguments)})
    print()


def run_tool(name: str, arguments: dict[str, object]) -> str:
    """The parser returns what the model wrote, so a wrong name or argument is the app's to report."""
    match name, arguments:
        case "add", {"a": int(a), "b": int(b)}:
            return str(a + b)
    return "Error: the only tool is add, which takes the integers a and b."


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(mlxglm.__file__).with_name("demo"))
