"""`mlxglm chat`."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.startup import Launch, find_model, place_in_ring
from mlxglm.errors import SettingsError
from mlxglm.system.folders import cache_folder, data_folder
from mlxglm.system.signals import exit_on_stop_signals
from mlxglm.terminal.plain_input import read_lines, valid_text

if TYPE_CHECKING:
    from prompt_toolkit.history import History

    from mlxglm.engine.engine import Engine
    from mlxglm.replies.conversation_store import ConversationStore
    from mlxglm.replies.conversations import Conversation

log = logging.getLogger(__name__)

_LOADING_FLAGS = flags.RUN_FLAGS - {"no_disk_cache"}


@flags.with_groups(sampling=flags.sampling_flags, values=flags.run_flags)
def chat(
    context: typer.Context,
    sampling: flags.Values,
    values: flags.Values,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [ID]",
            help="MODEL is as for `serve`. Default: a running server's, else $MLXGLM_MODEL, else the last download. "
            "ID is a conversation's id, or its start, for --resume.",
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Take up the conversation ID, or the last one, with its model and settings."),
    ] = False,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    thinking: Annotated[
        str | None, typer.Option(metavar="on|off", help=f"{flags.THINKING_HELP}  [default: {flags.THINKING}]")
    ] = None,
    thinking_budget: flags.ThinkingBudget = None,
    chat_template: flags.ChatTemplate = None,
    data_dir: flags.DataDir = None,
) -> None:
    """Chat in the terminal, through a running server if it has the model. Conversations are saved."""
    from mlxglm.chat import ChatTokenizer
    from mlxglm.hub.default_model import choose_model
    from mlxglm.hub.locate import name_of
    from mlxglm.replies.conversations import Conversation
    from mlxglm.replies.database import database_path
    from mlxglm.replies.opening import open_conversations
    from mlxglm.terminal.answerer import Answerer, find_server
    from mlxglm.terminal.dialogue import Dialogue
    from mlxglm.terminal.history import SavedHistory
    from mlxglm.terminal.open_chat import OpenChat
    from mlxglm.terminal.plain_text import printable

    model, prefix = _model_and_id(context, words or [], resume=resume)
    limits = _given(temperature=sampling.pop("temperature", None), max_tokens=max_tokens and min(max_tokens, 1 << 30))
    think = None if thinking is None else flags.is_on(thinking, "--thinking")
    given = _given(system=system and valid_text(system), thinking=think)
    (rank, macs), cache_dir, is_typed = place_in_ring(), values["cache_dir"], sys.stdin.isatty()
    folder = data_folder(data_dir) if values["prompt_cache"] == "disk" and rank == 0 else None
    servers = database_path(folder).parent if folder and macs == 1 else None  # Other Macs wait for this one to load.
    is_kept = is_typed or resume
    with ExitStack() as stack:
        store = stack.enter_context(open_conversations(folder if is_kept else None, cache_dir))
        saved = _saved(store, prefix) if resume and rank == 0 else Conversation(thinking=flags.THINKING == "on")
        last_model, last_template = (None, None) if saved.is_imported else (saved.model, saved.chat_template)
        if model is None and (model := last_model):
            log.info("Using %s, as the conversation did. Naming a MODEL changes that.", printable(model))
        elif model is None and (server := find_server(servers)):
            model = server.location
        model, template = choose_model(model), str(chat_template.absolute()) if chat_template else last_template
        launch = find_model(model, values, Path(template) if template else None)
        if server := find_server(servers, launch.location):
            exit_on_stop_signals()
            store = store if is_kept else stack.enter_context(open_conversations(folder, cache_dir))
            if template is None and (template := server.chat_template):
                launch = launch._replace(tokenizer=ChatTokenizer(launch.location, template))
        answerer = Answerer(
            name_of(model),
            launch.location,
            launch.tokenizer,
            partial(_load, launch, stack),
            sampling,
            thinking_budget,
            servers if server else None,
            [flag.opts[0] for flag in context.command.params if _is_loading_flag(context, flag.name or "")],
        )
        changed = [name for name, value in given.items() if value != getattr(saved, name)]
        changed += ["chat template"] * bool(chat_template and template != last_template)
        changed += ["model"] * bool(last_model and not answerer.is_model(last_model))
        if saved.turns and changed:
            log.warning(
                "The conversation will be read again from its start, since this changes: %s.", ", ".join(changed)
            )
        history = SavedHistory(folder, cache_folder(cache_dir)) if folder and is_typed else None
        read = stack.enter_context(_messages(history))
        answerer.prepare()
        opened = OpenChat(store, answerer, template)
        opened.switch(saved, **given, **limits)
        stack.callback(opened.delete_all if server and not is_kept else opened.save_from_memory)
        Dialogue(opened, limits, is_typed=is_typed).run(read)


def _model_and_id(context: typer.Context, words: list[str], *, resume: bool) -> tuple[str | None, str | None]:
    """With --resume, in either order. A word is the id unless it can name a model."""
    from mlxglm.hub.locate import DEMO
    from mlxglm.hub.names import full_name

    def is_id(word: str) -> bool:
        return resume and word != DEMO and "/" not in full_name(word) and not os.path.exists(word)  # noqa: PTH110

    models, ids = [word for word in words if not is_id(word)], list(filter(is_id, words))
    if len(models) > 1 or len(ids) > 1:
        context.fail("Name one MODEL at most, and with --resume one ID.")
    return next(iter(models), None), next(iter(ids), None)


def _given(**values: object) -> flags.Values:
    return {name: value for name, value in values.items() if value is not None}


def _is_loading_flag(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return name in _LOADING_FLAGS and source is not None and source.name == "COMMANDLINE"


def _saved(store: "ConversationStore", prefix: str | None) -> "Conversation":
    if store.database.folder is None:
        raise SettingsError("--resume needs the saved conversations, which --no-disk-cache turns off. Leave one out.")
    if prefix is not None:
        return store.load(store.full_id(prefix))
    if not (last := next((each for each in store.summaries() if each.turns), None)):
        raise SettingsError(f"No conversation is saved in {store.database.folder}. Leave out --resume to start one.")
    return store.load(last.id)


def _load(launch: Launch, stack: ExitStack) -> "Engine":
    try:
        engine = stack.enter_context(launch.load())
    except KeyboardInterrupt:  # The load cannot be called off, so a chat that went on would load a second copy.
        raise typer.Exit(130) from None
    logging.getLogger("mlxglm.prompt_cache").setLevel(logging.WARNING)  # Its notes would interrupt the chat.
    return engine


@contextmanager
def _messages(history: "History | None") -> Iterator[Callable[[], str]]:
    """Gives the function that reads a message: a line editor where a terminal can draw one."""
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)  # type: ignore[union-attr]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    screens = [stream for stream in (sys.stdout, sys.stderr) if sys.stdin.isatty() and stream.isatty()]
    if not screens or os.environ.get("TERM") == "dumb":
        yield partial(read_lines, "> " if sys.stdout in screens else "")
        return
    from mlxglm.terminal.line_editor import LineEditor

    with LineEditor(screens[0], history) as editor:
        yield editor.read
