"""`mlxglm generate`."""

import json
import logging
import os
import re
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.prompt_files import read_file, read_stdin
from mlxglm.cli.startup import find_model
from mlxglm.errors import RequestError, SettingsError

log = logging.getLogger(__name__)

EXAMPLE_CHARACTERS = 200


@flags.with_groups(sampling=flags.sampling_flags, values=flags.run_flags)
def generate(
    context: typer.Context,
    sampling: flags.Values,
    values: flags.Values,
    model: flags.OptionalModel = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The user's message; - reads stdin. Required.")
    ] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--file", metavar="PATH", help="A text file or PDF for the prompt. Repeatable.")
    ] = None,
    system: flags.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    as_json: flags.Json = False,
    max_tokens: flags.MaxTokens = None,
    thinking: flags.Thinking = flags.THINKING,
    thinking_budget: flags.ThinkingBudget = None,
    chat_template: flags.ChatTemplate = None,
) -> None:
    """Answer one prompt, which piped input joins. The answer goes to stdout, and any reasoning to stderr."""
    from mlxglm.chat import Reply
    from mlxglm.engine.request import Grammar, ReplyFormat, Request
    from mlxglm.formats.opening import read_config
    from mlxglm.terminal.progress import show_progress
    from mlxglm.terminal.transcript import PlainTranscript

    if prompt is None or context.args:
        context.fail(_explain_misplaced_prompt(model, context.args, prompt))
    for flag, value in (("--system", system), ("--thinking-budget", thinking_budget)):
        if raw and value is not None:
            raise SettingsError(
                f"--raw applies no chat template, so it has no place for {flag}. Leave one of them out."
            )
    values["prompt_cache"] = "unfinished" if values["prompt_cache"] == "disk" else "off"
    think, launch = flags.is_on(thinking, "--thinking"), find_model(model, values, chat_template)
    tokenizer, reply, transcript = launch.tokenizer, Reply(), PlainTranscript()
    # `mlx.launch` holds a pipe open on every rank's stdin.
    is_piped = sys.stdin is not None and not sys.stdin.isatty() and launch.settings.macs == 1
    text = _join(prompt, files or [], is_piped=is_piped, raw=raw)
    limit = read_config(launch.location).max_positions
    if raw:
        ids, form = tokenizer.encode(text, token_limit=limit), ReplyFormat()
    else:
        opening = [{"role": "system", "content": system}] if system else []
        messages = [*opening, {"role": "user", "content": text}]
        chat = tokenizer.encode_chat(messages, enable_thinking=think, token_limit=limit)
        ids, form = chat.ids, ReplyFormat(is_chat=True, thinking=chat.thinking)
    with launch.load() as engine:
        logging.getLogger("mlxglm.prompt_cache.cache").setLevel(logging.WARNING)  # One prompt has no history.
        grammar = Grammar(reasoning_budget=thinking_budget)
        request = Request(ids, max_tokens, engine.sampling.overridden(sampling), tokenizer.stop_ids, form, grammar)
        (sequence,) = engine.submit(request)
        with show_progress(sequence) as parts:
            for part in parts:
                reply += part
                if not as_json:
                    transcript.add(part)

    stats, skip_below = sequence.stats, launch.settings.skip_below
    if as_json:
        result = {"text": reply.content, "reasoning": reply.reasoning, "token_ids": [t.id for t in sequence.log]}
        result_stats = {"backend": engine.backend, "skip_below": skip_below, **asdict(stats)}
        print(json.dumps(result | {"finish_reason": sequence.finish_reason, "stats": result_stats}))
    else:
        print(flush=True)
        print(
            f"{stats.prompt_tokens} prompt tokens in {stats.prefill_seconds:.1f} s, then {stats.generated_tokens} at "
            f"{sequence.tokens_per_second:.2f} tok/s. Hit rate {stats.hit_rate:.0%}."
            + (f" Skipped {stats.expert_skips:,} experts below {skip_below:g}." if skip_below else ""),
            file=sys.stderr,
        )
    if sequence.finish_reason == "length":
        flag = "--max-tokens" if stats.generated_tokens == max_tokens else "--context-length"
        log.warning("The reply was cut at the token limit. Raise %s for the rest.", flag)


def _join(prompt: str, files: list[Path], *, is_piped: bool, raw: bool) -> str:
    """The files, stdin and the prompt, with a blank line between them. A raw prompt has only their own text."""
    texts = [read_file(path) if raw else f"File {path}:\n{read_file(path)}" for path in files]
    texts.append(read_stdin() if is_piped or prompt == "-" else "")
    parts = [text for text in (*texts, "" if prompt == "-" else prompt) if text]
    if raw:
        return "".join(parts)
    if not any(map(str.strip, parts)):
        raise RequestError("The prompt is empty.", "prompt")
    parts = [re.sub(r"\r\n?", "\n", part) for part in parts]
    return "".join(part.removesuffix("\n") + "\n\n" for part in parts[:-1]) + parts[-1]


def _explain_misplaced_prompt(model: str | None, stray_words: list[str], prompt: str | None) -> str:
    """The command that was probably meant, when the prompt is missing, lacks its flag or lacks its quotes."""
    from mlxglm.hub.locate import DEMO, HUB_ID
    from mlxglm.hub.names import full_name

    words = [*stray_words] if model is None else [model, *stray_words]
    # Unlike `Path.exists`, this accepts a text that is too long to be a file's name.
    names_model = model is not None and (model == DEMO or HUB_ID.fullmatch(full_name(model)) or os.path.exists(model))  # noqa: PTH110
    named = [words.pop(0)] if names_model else []
    text = " ".join(words if prompt is None else [prompt, *words])
    example = text if 0 < len(text) <= EXAMPLE_CHARACTERS and text.isprintable() else "Your prompt"
    return f"Give the prompt after --prompt or -p, in quotes: mlxglm {shlex.join(['generate', *named, '-p', example])}"
