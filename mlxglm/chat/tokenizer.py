"""A checkpoint's tokenizer, chat template and stop set."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxglm.chat.messages import Json, normalize_messages, normalize_tools
from mlxglm.chat.renderer import Options, render_pieces
from mlxglm.chat.vocabulary import Detokenizer, Vocabulary
from mlxglm.errors import CheckpointError

_GLM_5_2_TEMPLATE_SHA256 = "172dc74a35e1752df75ecfb2b2cf9326d2852bb1379868ebeec9571654489679"
_STOP_TOKENS = ("<|endoftext|>", "<|user|>", "<|observation|>")
_RESTORE = "Restore the file that came with the checkpoint."


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    thinking: bool  # It ends in an open <think>, so the reply starts with reasoning.


class ChatTokenizer:
    """Reads the tokenizer in a checkpoint's `folder`. Safe to share between threads.

    The template is the jinja file `chat_template`, else the checkpoint's own, else GLM-5.2's. Missing or damaged
    files raise `CheckpointError`.
    """

    stop_ids: frozenset[int]
    """Any of these ends a reply. The tokenizer's one EOS is not enough: an answer normally ends with <|user|>."""

    size: int
    """Ids below this have a token. The model's output has more rows."""

    vocabulary: Vocabulary
    """For mlxglm's own engine and server; not part of the public interface."""

    def __init__(self, folder: str | Path, chat_template: str | Path | None = None) -> None:
        folder = Path(folder)
        path = folder / "tokenizer.json"
        source = _read(path, "Name the folder that holds the model, or run `mlxglm download`.")
        self.vocabulary = Vocabulary(source, path)
        self.size = self.vocabulary.size

        config = _read_config(folder / "tokenizer_config.json")
        named = _named_tokens(config)
        stops = {self.vocabulary.token_id(text) for text in (*_STOP_TOKENS, named.get("eos_token", ""))}
        stops.update(_eos_ids(folder / "config.json"), _eos_ids(folder / "generation_config.json"))
        self.stop_ids = frozenset(i for i in stops if i is not None and 0 <= i < self.size)

        self._render_pieces = render_pieces
        template, origin = _find_template(folder, chat_template, config)
        if template is not None and hashlib.sha256(template.encode()).hexdigest() != _GLM_5_2_TEMPLATE_SHA256:
            from mlxglm.chat.template import Template  # Only now, since jinja2 is slow to import.

            self._render_pieces = Template(template, str(origin), self.vocabulary, named).render_pieces

    def encode(self, text: str, *, token_limit: int | None = None) -> list[int]:
        """A raw prompt: no template, and the text of a special token is that token."""
        return self.vocabulary.encode(self.vocabulary.split(text), token_limit)

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        *,
        enable_thinking: bool = False,
        reasoning_effort: str | None = None,
        clear_thinking: bool = True,
        add_generation_prompt: bool = True,
        token_limit: int | None = None,
    ) -> Prompt:
        """Like `render`, but as ids. Only the template makes special tokens: a client's <|user|> stays text.

        More than `token_limit` tokens raise `RequestError`, without the work of tokenizing them all.
        """
        options = Options(enable_thinking, reasoning_effort, clear_thinking, add_generation_prompt)
        pieces = list(self._render_pieces(normalize_messages(messages), normalize_tools(tools), options))
        # With a generation prompt the last words are the template's, and some templates cannot turn thinking off.
        thinking = add_generation_prompt is not False and pieces[-1].rstrip().endswith("<think>")
        return Prompt(self.vocabulary.encode(pieces, token_limit), thinking)

    def decode(self, ids: Iterable[int]) -> str:
        """The plain text of `ids`, special tokens included."""
        return b"".join(map(self.vocabulary.token_bytes, ids)).decode(errors="replace")

    def detokenizer(self, keep_special: bool = False) -> Detokenizer:
        """For one reply: `feed(token_id)` and at last `finish()` return the text that has become complete."""
        return Detokenizer(self.vocabulary, keep_special)


def _read(path: Path, cure: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. {cure}") from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. {cure}") from None


def _read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file: converted checkpoints often lack one."""
    try:
        config = json.loads(_read(path, _RESTORE)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. {_RESTORE}") from None
    if not isinstance(config, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. {_RESTORE}")
    return config


def _eos_ids(path: Path) -> list[int]:
    value = _read_config(path).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise CheckpointError(f"eos_token_id in {path} must be a number or a list of numbers. {_RESTORE}")
    return ids


def _named_tokens(config: Json) -> dict[str, str]:
    """`eos_token` and its kin, which older files write as objects."""
    tokens = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _find_template(folder: Path, chosen: str | Path | None, config: Json) -> tuple[str | None, Path]:
    """A template's source, and the file that it came from."""
    if chosen is not None:
        return _read(Path(chosen), "Give --chat-template a jinja file."), Path(chosen)
    if (path := folder / "chat_template.jinja").exists():
        return _read(path, _RESTORE), path
    source = config.get("chat_template")
    return source if isinstance(source, str) else None, folder / "tokenizer_config.json"
