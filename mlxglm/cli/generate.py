"""`mlxglm generate`."""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.launch import find_model


@flags.with_groups(sampling=flags.sampling_flags, values=flags.model_flags)
def generate(
    model: flags.Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The user's message; - reads it from stdin.")],
    sampling: flags.Values,
    values: flags.Values,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    as_json: flags.Json = False,
    max_tokens: flags.MaxTokens = None,
    thinking: flags.Thinking = "off",
    chat_template: flags.ChatTemplate = None,
) -> None:
    """Answer one prompt. The answer goes to stdout, and any reasoning to stderr."""
    from mlxglm.chat import Reply, ReplyParser
    from mlxglm.cli.progress import prefill_bar
    from mlxglm.engine.events import Finished, Progress, Token
    from mlxglm.engine.request import Request

    think, launch = flags.is_on(thinking, "--thinking"), find_model(model, values, chat_template)
    tokenizer = launch.tokenizer
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if prompt == "-" else prompt
    chat = None if raw else tokenizer.encode_chat([{"role": "user", "content": text}], enable_thinking=think)
    parser = ReplyParser(thinking=chat.thinking) if chat else None
    detokenizer, reply, token_ids = tokenizer.detokenizer(keep_special=raw), Reply(), []

    def add(part: Reply) -> None:
        nonlocal reply
        if not as_json:
            print(
                part.reasoning,
                end="\n" if part.content and reply.reasoning and not reply.content else "",
                file=sys.stderr,
                flush=True,
            )
            print(part.content, end="", flush=True)
        reply += part

    def read(piece: str) -> Reply:
        return parser.feed(piece) if parser else Reply(content=piece)

    with launch.load() as engine, prefill_bar() as show:
        ids = chat.ids if chat else tokenizer.encode(text)
        for event in engine.events(Request(ids, max_tokens, replace(engine.sampling, **sampling), tokenizer.stop_ids)):
            match event:
                case Progress():
                    show(event)
                case Token():
                    token_ids.append(event.id)
                    add(read(detokenizer.feed(event.id)))
                case Finished(error=Exception() as error):
                    raise error
                case Finished():
                    finished = event
    add(read(detokenizer.finish()) + (parser.finish(truncated=finished.reason == "length") if parser else Reply()))

    stats = finished.stats
    if as_json:
        result = {"text": reply.content, "reasoning": reply.reasoning, "token_ids": token_ids}
        result_stats = {"backend": engine.backend, **asdict(stats)}
        print(json.dumps(result | {"finish_reason": finished.reason, "stats": result_stats}))
        return
    print(flush=True)
    steps = stats.generated_tokens - (finished.reason == "length")  # The prompt's pass gives the first token.
    print(
        f"{stats.prompt_tokens} prompt tokens in {stats.prefill_seconds:.1f} s, then {stats.generated_tokens} at "
        f"{steps / (stats.decode_seconds or 1):.2f} tok/s. "
        f"Hit rate {stats.expert_hits / (stats.expert_hits + stats.expert_misses):.0%}.",
        file=sys.stderr,
    )
