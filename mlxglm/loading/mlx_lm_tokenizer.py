"""mlx-lm's tokenizer interface, with our chat template and stop set behind it."""

from typing import Any

import tokenizers
from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper
from transformers import PreTrainedTokenizerFast

from mlxglm.chat.tokenizer import ChatTokenizer

RENDER_OPTIONS = ("enable_thinking", "reasoning_effort", "clear_thinking")


class Tokenizer(TokenizerWrapper):  # type: ignore[misc]
    def __init__(self, chat: ChatTokenizer) -> None:
        source = tokenizers.Tokenizer.from_str(chat.vocabulary.to_json())
        inner = PreTrainedTokenizerFast(tokenizer_object=source, eos_token="<|endoftext|>", pad_token="<|endoftext|>")
        super().__init__(inner, BPEStreamingDetokenizer, chat.stop_ids, chat_template=self.apply_chat_template)
        self._chat = chat

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Any = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **options: Any,
    ) -> list[int] | str:
        """mlx-lm's own would turn thinking on unasked, and read a client's `<|user|>` as the start of a turn."""
        known = {name: options[name] for name in RENDER_OPTIONS if name in options}
        ids = self._chat.encode_chat(conversation, tools, add_generation_prompt=add_generation_prompt, **known).ids
        return ids if tokenize else self._chat.decode(ids)
