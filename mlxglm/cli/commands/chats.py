"""`mlxglm chats list | search | show | export | import | delete`."""

import json
import logging
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlxglm.cli import flags
from mlxglm.errors import RequestError
from mlxglm.sizes import GIB, format_date, format_size
from mlxglm.system.folders import data_folder

if TYPE_CHECKING:
    from mlxglm.replies.conversation_store import ConversationStore

log = logging.getLogger(__name__)

SHOWN_ID_CHARACTERS = 8
MAX_IMPORT_BYTES = GIB

app = typer.Typer(
    help="List, search, show, export, import and delete conversations.", no_args_is_help=True, rich_markup_mode=None
)

_ID_HELP = "A conversation's id, or its start."
Id = Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)]


@app.command("list")
def list_chats(
    words: Annotated[str, typer.Option("--search", metavar="WORDS", help="Only those that have each word.")] = "",
    as_json: flags.Json = False,
    data_dir: flags.DataDir = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """List the conversations of the terminal and the page, the latest first."""
    from mlxglm.terminal.plain_text import printable

    with _open(data_dir, cache_dir) as store:
        summaries = store.summaries(search=words)
    if as_json:
        typer.echo(json.dumps([summary._asdict() for summary in summaries]))
        return
    if not summaries:
        log.info("No conversation in %s%s.", data_folder(data_dir), " has those words" if words.strip() else "")
    ids = [summary.id for summary in summaries]
    width = SHOWN_ID_CHARACTERS
    while len({each[:width] for each in ids}) < len(ids):
        width += 1
    for each in summaries:
        mark = "[answering] " if each.is_running else "[unread] " if each.is_unread else ""
        turns = f"{each.turns:>3} turn{' ' if each.turns == 1 else 's'}"
        line = (
            f"{each.id[:width]:{width}}  {format_date(each.updated_at)}  {turns}  {mark}{' '.join(each.title.split())}"
        )
        typer.echo(printable(line + (f"\n{'':{width}}  {each.excerpt}" if each.excerpt else "")))


@app.command()
def search(
    words: Annotated[list[str], typer.Argument(metavar="WORDS", help="In any order and letter case.")],
    as_json: flags.Json = False,
    data_dir: flags.DataDir = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """List the conversations that have each of the words."""
    list_chats(" ".join(words), as_json, data_dir, cache_dir)


@app.command()
def show(prefix: Id, data_dir: flags.DataDir = None, cache_dir: flags.CacheDir = None) -> None:
    """Print a conversation, with the chosen version of each turn."""
    from mlxglm.terminal.plain_text import conversation_text

    with _open(data_dir, cache_dir) as store, store.database.reading():
        running = store.load(key := store.full_id(prefix)).running
        typer.echo(conversation_text(store.snapshot(key), running.id if running else None))


@app.command()
def export(
    prefix: Annotated[str | None, typer.Argument(metavar="ID", help=f"{_ID_HELP} Default: all of them.")] = None,
    data_dir: flags.DataDir = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Print conversations as JSON, with every version, file and setting."""
    from mlxglm.replies.exports import export_text

    with _open(data_dir, cache_dir) as store, store.database.reading():
        ids = [each.id for each in store.summaries()] if prefix is None else [store.full_id(prefix)]
        try:
            sys.stdout.writelines(export_text(store, ids))
            sys.stdout.flush()
        except BrokenPipeError:
            raise typer.Exit(1) from None
        except OSError as error:
            raise RequestError(f"The export is not whole: {error.strerror}.") from None


@app.command("import")
def import_chats(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="What `chats export` printed.")],
    data_dir: flags.DataDir = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Add the conversations of an export. It changes none that is there."""
    from mlxglm.replies.attachments import read_start
    from mlxglm.replies.exports import import_all, read_export
    from mlxglm.terminal.plain_text import printable

    try:
        if len(data := read_start(path, MAX_IMPORT_BYTES + 1)) > MAX_IMPORT_BYTES:
            raise RequestError(f"{path} is larger than {format_size(MAX_IMPORT_BYTES)}. Export fewer at a time.")
        conversations = read_export(str(path), data)
        with _open(data_dir, cache_dir) as store:
            counts = import_all(store, conversations)
    except RequestError as error:
        raise RequestError(f"{printable(str(error))} Nothing was imported.") from None
    typer.echo(
        f"Imported: {counts['new']:,}. Imported as a copy, since a different one has the same id: "
        f"{counts['copied']:,}. Already there: {counts['present']:,}."
    )


@app.command()
def delete(prefix: Id, data_dir: flags.DataDir = None, cache_dir: flags.CacheDir = None) -> None:
    """Delete a conversation for good, with its cached prompts. A running answer stops."""
    with _open(data_dir, cache_dir) as store:
        key = store.full_id(prefix)
        title = next((each.title for each in store.summaries() if each.id == key), "")  # It may be too damaged to load.
        store.delete(key)
        store.generations.vacuum_if_idle()
    typer.echo(f"Deleted {key}: {title!r}.")


def _open(data_dir: Path | None, cache_dir: Path | None) -> AbstractContextManager["ConversationStore"]:
    from mlxglm.replies.opening import open_conversations

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return open_conversations(data_folder(data_dir), cache_dir)
