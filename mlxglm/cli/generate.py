"""`mlxglm generate`."""

import json
import logging
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.launch import find_model


@flags.with_groups(sampling=flags.sampling_flags, values=flags.model_flags, caching=flags.cache_flags)
def generate(
    model: flags.Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The user's message; - reads it from stdin.")],
    sampling: flags.Values,
    values: flags.Values,
    caching: flags.Values,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    as_json: flags.Json = False,
    max_tokens: flags.MaxTokens = None,
    thinking: flags.Thinking = flags.THINKING,
    chat_template: flags.ChatTemplate = None,
) -> None:
    """Answer one prompt. The answer goes to stdout, and any reasoning to stderr."""
    from mlxglm.chat import Reply
    from mlxglm.cli.progress import show_progress
    from mlxglm.cli.transcript import PlainTranscript
    from mlxglm.engine.request import ReplyFormat, Request

    caching["prompt_cache"] = "unfinished" if caching["prompt_cache"] == "disk" else "off"
    think, launch = flags.is_on(thinking, "--thinking"), find_model(model, values | caching, chat_template)
    tokenizer, reply, transcript = launch.tokenizer, Reply(), PlainTranscript()
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if prompt == "-" else prompt
    if raw:
        ids, form = tokenizer.encode(text), ReplyFormat()
    else:
        chat = tokenizer.encode_chat([{"role": "user", "content": text}], enable_thinking=think)
        ids, form = chat.ids, ReplyFormat(is_chat=True, thinking=chat.thinking)
    with launch.load() as engine:
        logging.getLogger("mlxglm.prompt_cache.cache").setLevel(logging.WARNING)  # One prompt has no history.
        request = Request(ids, max_tokens, replace(engine.sampling, **sampling), tokenizer.stop_ids, form)
        (sequence,) = engine.submit(request)
        with show_progress(sequence, tokenizer) as parts:
            for part in parts:
                reply += part
                if not as_json:
                    transcript.add(part)

    stats = sequence.stats
    if as_json:
        result = {"text": reply.content, "reasoning": reply.reasoning, "token_ids": [t.id for t in sequence.log]}
        result_stats = {"backend": engine.backend, **asdict(stats)}
        print(json.dumps(result | {"finish_reason": sequence.finish_reason, "stats": result_stats}))
        return
    print(flush=True)
    print(
        f"{stats.prompt_tokens} prompt tokens in {stats.prefill_seconds:.1f} s, then {stats.generated_tokens} at "
        f"{sequence.tokens_per_second:.2f} tok/s. "
        f"Hit rate {stats.expert_hits / (stats.expert_hits + stats.expert_misses):.0%}.",
        file=sys.stderr,
    )
