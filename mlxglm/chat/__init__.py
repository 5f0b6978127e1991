"""GLM-5.2's chat protocol for any app: messages to a prompt, and output to a reply. Needs no MLX."""

from mlxglm.chat.parser import Reply, ReplyParser, ToolCall, parse
from mlxglm.chat.renderer import render
from mlxglm.chat.tokenizer import ChatTokenizer, Prompt

__all__ = ["ChatTokenizer", "Prompt", "Reply", "ReplyParser", "ToolCall", "parse", "render"]
