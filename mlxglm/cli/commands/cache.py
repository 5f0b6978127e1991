"""`mlxglm cache list | warm | remove | clear`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.prompt_files import read_file
from mlxglm.cli.startup import find_model
from mlxglm.errors import MlxglmError, SettingsError, StoreError, reporting
from mlxglm.sizes import format_date, format_size
from mlxglm.system import files
from mlxglm.system.folders import cache_folder, data_folder, prompts_folder

if TYPE_CHECKING:
    from mlxglm.chat.vocabulary import Vocabulary
    from mlxglm.prompt_cache.pins import PinnedPrompt
    from mlxglm.replies.conversation_store import ConversationStore
    from mlxglm.server.responses.store import ResponseStore

FIRST_CHARACTERS = 60

app = typer.Typer(
    help="Look after cached prompts, stored responses and saved chats.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_prompts(cache_dir: flags.CacheDir = None, data_dir: flags.DataDir = None) -> None:
    """Show the prompts cached for each model and its settings, each pinned one, the stored responses and the chats."""
    from mlxglm.prompt_cache.folder import summarize
    from mlxglm.prompt_cache.pins import pinned_prompts

    summaries = summarize(root := prompts_folder(cache_dir))
    typer.echo(f"{root}: {format_size(sum(s.nbytes for s in summaries))}" if summaries else f"{root} is empty.")
    pinned = pinned_prompts(root)
    for summary in sorted(summaries, key=lambda s: -s.last_used):
        about = summary.description
        keys = ("backend", "kv_dtype", "attention", "tf32", "mtp")
        settings = ", ".join(f"{key} {about[key]}" for key in keys if key in about)
        typer.echo(
            f"\n{about.get('model', 'An unknown model')} ({settings})\n"
            f"  prompts: {summary.prompts}, unfinished prefills: {summary.paused}, "
            f"{format_size(summary.nbytes)}, of which pinned: {format_size(summary.pinned_bytes)}\n"
            f"  last used {format_date(summary.last_used)}"
        )
        _show_pinned([prompt for prompt in pinned if prompt.scope == summary.scope], about.get("model"))
    with _stores(cache_dir, data_dir) as (responses, conversations):
        folder = conversations.database.folder
        assert folder is not None
        typer.echo(f"\n{folder}: {format_size(sum(map(files.size_of, folder.glob('*'))))}")
        try:
            typer.echo(f"  conversations: {len(conversations.summaries())}")
            for model, count, unfinished, oldest, newest in responses.summary():
                typer.echo(
                    f"\n{model}\n  stored responses: {count}, of which unfinished: {unfinished}\n"
                    f"  from {format_date(oldest)} to {format_date(newest)}"
                )
        except StoreError as error:
            typer.echo(f"  {error}")


def _show_pinned(prompts: list["PinnedPrompt"], model: object) -> None:
    from mlxglm.chat.vocabulary import Vocabulary
    from mlxglm.formats.opening import read_chat_data
    from mlxglm.hub.locate import find_location

    vocabulary = None
    with suppress(MlxglmError, OSError):  # The words need the model's tokenizer.
        if prompts and isinstance(model, str):
            vocabulary = Vocabulary(*read_chat_data(find_location(model), with_template=False).tokenizer)
    for prompt in prompts:
        words = f"  {_first_words(prompt.first_tokens, vocabulary)}" if vocabulary else ""
        size = format_size(prompt.nbytes)
        typer.echo(f"  pinned {prompt.id}  {prompt.tokens:,} tokens  {size}  {format_date(prompt.pinned_at)}{words}")


def _first_words(tokens: tuple[int, ...], vocabulary: "Vocabulary") -> str:
    special = set(vocabulary.special_ids.values())
    data = b"".join(b" " if each in special else vocabulary.token_bytes(each) for each in tokens)
    text = data.decode(errors="ignore")
    words = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return words if len(words) <= FIRST_CHARACTERS else f"{words[:FIRST_CHARACTERS]}..."


@contextmanager
def _stores(cache_dir: Path | None, data_dir: Path | None) -> Iterator[tuple["ResponseStore", "ConversationStore"]]:
    from mlxglm.replies.opening import open_conversations
    from mlxglm.server.responses.format1 import import_responses
    from mlxglm.server.responses.store import ResponseStore

    with open_conversations(data_folder(data_dir), cache_dir) as conversations:
        import_responses(responses := ResponseStore(conversations.generations), cache_folder(cache_dir))
        yield responses, conversations


@app.command()
@flags.with_groups(values=flags.model_flags, caching=flags.cache_flags)
def warm(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] FILE",
            help="FILE is a saved request body (JSON) or a system prompt (text). "
            "Default MODEL: see `mlxglm models list`.",
        ),
    ],
    values: flags.Values,
    caching: flags.Values,
    thinking: flags.Thinking = flags.THINKING,
    keep_reasoning: flags.KeepReasoning = False,
    chat_template: flags.ChatTemplate = None,
) -> None:
    """Prefill a prompt now and pin it. Give it the same flags as `serve`."""
    from mlxglm.api.paths import prompt_of, saved_body
    from mlxglm.engine.request import Request
    from mlxglm.prompt_cache.pins import pinning
    from mlxglm.terminal.progress import wait_for

    if len(paths) > 2 or caching["prompt_cache"] != "disk":
        raise SettingsError("`cache warm` takes MODEL and one FILE, and needs the disk cache.")
    model, name = paths if len(paths) == 2 else (None, paths[0])
    think, body = flags.is_on(thinking, "--thinking"), saved_body(name, read_file(Path(name)))
    launch = find_model(model, flags.SERVING | values | caching, chat_template)
    prompt = prompt_of(body, launch.tokenizer, thinking=think, keep_reasoning=keep_reasoning)
    with pinning(prompts_folder(launch.settings.cache_dir)), launch.load() as engine:
        (sequence,) = engine.submit(Request(prompt, max_tokens=0, pin=True))
        wait_for(sequence)
    cached = sequence.stats.cached_tokens
    if engine.cache_was_cleared:
        raise MlxglmError("The cache was cleared meanwhile, so the prompt was not saved. Run the command again.")
    if not engine.saves_to_disk:
        raise MlxglmError("The prompt could not be saved. Free some space, or choose another --cache-dir.")
    typer.echo(f"Pinned {len(prompt):,} tokens, of which {cached:,} were cached already.")


@app.command()
def remove(
    prompt_id: Annotated[str, typer.Argument(metavar="ID", help="A pinned prompt's id, from `cache list`.")],
    cache_dir: flags.CacheDir = None,
) -> None:
    """Remove one pinned prompt. The blocks that other prompts share stay."""
    from mlxglm.prompt_cache.pins import remove_pinned

    prompt, freed = remove_pinned(prompts_folder(cache_dir), prompt_id)
    rest = f" Other prompts share its other {format_size(prompt.nbytes - freed)}." if freed < prompt.nbytes else ""
    typer.echo(f"Removed the pinned prompt {prompt.id}, and deleted {format_size(freed)}.{rest}")


@app.command()
def clear(
    cache_dir: flags.CacheDir = None,
    data_dir: flags.DataDir = None,
    only: Annotated[
        str, typer.Option(metavar="prompts|responses|chats", help="Responses and chats cannot be brought back.")
    ] = "prompts",
    yes: Annotated[bool, typer.Option("--yes", help="Delete responses or chats without asking.")] = False,
) -> None:
    """Delete every cached prompt, pinned ones too. Stored responses and chats go only when --only names them."""
    from mlxglm.prompt_cache import claims
    from mlxglm.terminal.history import clear_history

    kinds = {
        "chats": "every conversation of the page and the terminal, and the history of what you typed",
        "responses": "every stored response, running ones too",
    }
    if only == "prompts":
        _clear_prompts(cache_dir)
        return
    if only not in kinds:
        raise SettingsError(f"--only must be chats, prompts or responses, not {only!r}.")
    if only == "chats" and cache_dir and not data_dir:  # A script that means only that folder must not delete the rest.
        raise SettingsError(
            f"Conversations are not kept in --cache-dir. To delete all of yours, add --data-dir {data_folder()}"
        )
    if not yes:
        typer.confirm(f"Delete {kinds[only]}, for good? (--yes skips this question.)", abort=True, err=True)
    with _stores(cache_dir, data_dir) as (responses, conversations):
        if only == "chats":
            count = conversations.clear()
            clear_history(data_folder(data_dir), cache_folder(cache_dir))
        elif responses.unimported:
            raise responses.unimported
        else:
            claims.forget(prompts_folder(cache_dir), [claims.ALL_RESPONSES])
            count = responses.clear()
        conversations.generations.vacuum_if_idle()
    typer.echo(f"Deleted {only}: {count:,}.")


def _clear_prompts(cache_dir: Path | None) -> None:
    from mlxglm.prompt_cache import folder

    root = prompts_folder(cache_dir)
    nbytes = sum(summary.nbytes for summary in folder.summarize(root))
    with reporting(MlxglmError, f"Could not clear {root}", "Stop any server that uses it."):
        folder.clear(root)
    typer.echo(f"Deleted {format_size(nbytes)} from {root}.")
