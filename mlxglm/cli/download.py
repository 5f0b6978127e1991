"""`mlxglm download`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def download(
    repo: Annotated[
        str | None,
        typer.Argument(metavar="[REPO]", help="OWNER/NAME, or OWNER/NAME:BUILD for a GGUF. Default: g64, 429 GB."),
    ] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder to use instead of the Hub cache.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the repository.")] = None,
    indexer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Only add the indexer (0.2 GB) to a checkpoint that you have.")
    ] = None,
) -> None:
    """Fetch a checkpoint and its sparse-attention indexer. Run it again to resume or repair."""
    from mlxglm.cli.progress import byte_progress
    from mlxglm.conversion.overlay import OtherModelError
    from mlxglm.errors import MlxglmError, SettingsError
    from mlxglm.formats.opening import folder_of
    from mlxglm.hub import download as checkpoints
    from mlxglm.hub.locate import RECOMMENDED_REPO, locate

    if indexer is not None:
        if repo or to or revision:
            raise SettingsError("--indexer MODEL takes no repository, --to or --revision. Leave them out.")
        _add_indexer(locate(indexer))
        return
    with byte_progress() as progress:
        folder = checkpoints.download(RECOMMENDED_REPO if repo is None else repo, to, revision, progress)
    typer.echo(f"The checkpoint is complete and verified in {folder_of(folder)}")
    try:
        _add_indexer(folder)
    except MlxglmError as error:
        log.warning("The checkpoint runs, but without an indexer its attention on long contexts is dense. %s", error)
        if not isinstance(error, OtherModelError):
            log.warning("To add the indexer later, run `mlxglm download --indexer %s`.", shlex.quote(str(folder)))


def _add_indexer(folder: Path) -> None:
    from mlxglm.cli.progress import byte_progress
    from mlxglm.conversion.overlay import add_overlay

    with byte_progress() as progress:
        path = add_overlay(folder, progress)
    typer.echo(f"Added the indexer: {path}" if path else "The checkpoint has its indexer.")
