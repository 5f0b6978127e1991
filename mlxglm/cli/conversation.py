"""A chat in the terminal."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

from mlxglm.chat import ChatTokenizer, Reply
from mlxglm.cli.progress import show_progress
from mlxglm.cli.transcript import Transcript
from mlxglm.engine.engine import Engine
from mlxglm.engine.request import ReplyFormat, Request, Sampling
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import ReadError, RequestError

_FENCE = '"""'
_HELP = f"/new starts over, {_FENCE} opens and closes a message of several lines, Ctrl-C stops a reply, Ctrl-D leaves."


def converse(
    engine: Engine,
    tokenizer: ChatTokenizer,
    *,
    sampling: Sampling,
    thinking: bool,
    max_tokens: int | None,
    system: str | None,
) -> None:
    """Chats until the input ends. Each turn sends the whole conversation, whose start is in the prompt cache."""
    notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    for text in _inputs(notes):
        if text.strip() == "/new":
            messages = list(opening)
            continue
        question = {"role": "user", "content": text}
        prompt = tokenizer.encode_chat([*messages, question], enable_thinking=thinking)
        form = ReplyFormat(is_chat=True, thinking=prompt.thinking)
        request = Request(prompt.ids, max_tokens, sampling, tokenizer.stop_ids, form)
        try:
            reply, note = _answer(engine.submit(request)[0], tokenizer)
        except (RequestError, ReadError) as error:
            notes.print(f"{error} The message was not kept; /new starts over.\n", style="not dim red")
            continue
        notes.print(f"{note}\n")
        if reply != Reply():
            messages += [question, {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning}]


def _inputs(notes: Console) -> Iterator[str]:
    prompt = ""
    if sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # Importing it gives `input` line editing and history.
        prompt = "> " if sys.stdout.isatty() else ""
        notes.print(_HELP)
    while True:
        try:
            text = input(prompt)
            if text.strip() == _FENCE:
                text = "\n".join(iter(input, _FENCE))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            notes.print("\nCtrl-D leaves.")  # A second Ctrl-C, meant for the reply, must not lose the conversation.
            continue
        except EOFError:
            return
        if text.strip() == "/exit":
            return
        if text.strip():
            yield text


def _answer(sequence: Sequence, tokenizer: ChatTokenizer) -> tuple[Reply, str]:
    """Shows the reply as it comes. Returns as much of it as arrived, and a line about how it went."""
    transcript = Transcript(Console())
    try:
        with show_progress(sequence, tokenizer) as parts, transcript:
            for part in parts:
                transcript.add(part)
    except KeyboardInterrupt:
        return transcript.reply, "Stopped."
    return transcript.reply, _summary(sequence)


def _summary(sequence: Sequence) -> str:
    stats = sequence.stats
    parts = [f"{stats.prompt_tokens:,} tokens in ({stats.cached_tokens:,} cached), {stats.generated_tokens:,} out"]
    if stats.decode_seconds > 0:
        parts.append(f"{sequence.tokens_per_second:.1f} tok/s")
    if needed := stats.expert_hits + stats.expert_misses:
        parts.append(f"{stats.expert_hits / needed:.0%} expert hits")
    if sequence.finish_reason == "length":
        parts.append("cut at the token limit")
    return " · ".join(parts)
