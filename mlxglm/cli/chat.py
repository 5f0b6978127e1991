"""`mlxglm chat`."""

import logging
import sys
from dataclasses import replace
from typing import Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.launch import find_model


@flags.with_groups(sampling=flags.sampling_flags, values=flags.model_flags, caching=flags.cache_flags)
def chat(
    model: flags.Model,
    sampling: flags.Values,
    values: flags.Values,
    caching: flags.Values,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: flags.MaxTokens = None,
    thinking: flags.Thinking = flags.THINKING,
    chat_template: flags.ChatTemplate = None,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from mlxglm.cli.conversation import converse

    think, launch = flags.is_on(thinking, "--thinking"), find_model(model, values | caching, chat_template)
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)  # type: ignore[union-attr]
    with launch.load() as engine:
        logging.getLogger("mlxglm.prompt_cache").setLevel(logging.WARNING)  # Its notes would interrupt the chat.
        chosen = replace(engine.sampling, **sampling)
        converse(engine, launch.tokenizer, sampling=chosen, thinking=think, max_tokens=max_tokens, system=system)
