"""`mlxglm models list | use | remove`."""

import json
import logging
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlxglm.cli import flags
from mlxglm.errors import CheckpointError, DownloadError, SettingsError
from mlxglm.sizes import format_size
from mlxglm.system.folders import prompts_folder

if TYPE_CHECKING:
    from mlxglm.hub.inventory import StoredModel
    from mlxglm.hub.removal.plan import Removal

log = logging.getLogger(__name__)

NAMES_SHOWN = 5
_FOLLOWS_DOWNLOADS = "The default model is now the last download."

app = typer.Typer(
    help="List the models on disk, choose the default, or remove one.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_models(as_json: flags.Json = False) -> None:
    """Show the models on disk, with their sizes and states."""
    from mlxglm.hub.inventory import stored_models, stored_overlays
    from mlxglm.hub.locate import hub_cache
    from mlxglm.system.files import require_volume, size_of

    try:
        require_volume(hub_cache())
    except DownloadError:
        log.warning("The Hub cache is on a volume that is not mounted, so its models are not listed.")
    models = stored_models()
    default = _default_among(models)
    rows = [_row(model, is_default=model is default) for model in models]
    overlays = {str(path): size_of(path) for path in stored_overlays()}
    if as_json:
        listed = [{"path": path, "bytes": nbytes} for path, nbytes in overlays.items()]
        typer.echo(json.dumps({"models": rows, "overlays": listed}, indent=2))
        return
    table = [("MODEL", "SIZE", "STATE", "WHERE"), *map(_cells, rows)]
    widths = [max(len(cells[column]) for cells in table) for column in range(3)]
    for name, size, state, where in table if rows else ():
        typer.echo(f"{name:<{widths[0]}}  {size:>{widths[1]}}  {state:<{widths[2]}}  {where}".rstrip())
    if not rows:
        typer.echo("No model has been downloaded. `mlxglm fit` compares the builds, and `mlxglm download` fetches one.")
    for path, nbytes in overlays.items():
        typer.echo(f"Indexer overlay, {format_size(nbytes, decimal=True)}: {path}")


def _default_among(models: list["StoredModel"]) -> "StoredModel | None":
    from mlxglm.hub.default_model import fixed_default, last_download
    from mlxglm.hub.locate import find_location, real_location

    name = None
    try:
        name = fixed_default() or last_download()
    except CheckpointError as error:
        log.warning("%s", error)
    with suppress(CheckpointError):
        location = real_location(find_location(name or ""))
        return next((model for model in models if real_location(model.location) == location), None)
    return next((model for model in models if name and name in (model.name, model.hub_id)), None)


def _row(model: "StoredModel", *, is_default: bool) -> dict[str, Any]:
    from mlxglm.hub.in_use import is_in_use

    return {
        "name": model.name,
        "repo": model.hub_id,
        "path": str(model.location),
        "bytes": None if model.is_absent else model.nbytes,
        "state": model.state,
        "share": model.share,
        "in_use": not model.is_absent and is_in_use(model.location, [p for p in model.shards if not p.is_symlink()]),
        "default": is_default,
        "removable": model.is_download,
    }


def _cells(row: dict[str, Any]) -> tuple[str, str, str, str]:
    state = row["state"] if row["share"] is None else f"unfinished ({min(int(100 * row['share']), 99)}%)"
    notes = {"default": row["default"], "in use": row["in_use"], "not mlxglm's download": not row["removable"]}
    size = "" if row["bytes"] is None else format_size(row["bytes"], decimal=True)
    where = row["path"] if row["path"] != row["name"] else f"a copy of {row['repo']}" if row["repo"] else ""
    return row["name"], size, ", ".join([state, *(note for note, holds in notes.items() if holds)]), where


@app.command()
def use(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="Any model, also a folder of your own.")] = None,
    last: Annotated[bool, typer.Option("--last-download", help="Go back to using the last download.")] = False,
) -> None:
    """Set the model for commands that name none. Later downloads do not change it."""
    from mlxglm.formats.opening import open_checkpoint
    from mlxglm.hub.default_model import MODEL_VARIABLE, save_default
    from mlxglm.hub.locate import DEMO, is_hub_id, locate
    from mlxglm.hub.manifest import read_manifest
    from mlxglm.hub.names import full_name

    if last == (model is not None):
        raise SettingsError("Give either MODEL or --last-download. `mlxglm models list` shows the names.")
    if model is not None:
        open_checkpoint(location := locate(model := full_name(model)))
        if is_hub_id(model):  # in full, since a piece of a build's name may later fit two
            model = manifest.repo if (manifest := read_manifest(location)) else model
        elif model != DEMO:
            path = Path(model).expanduser()
            model = str(path.resolve() if ".." in path.parts else path.absolute())
    save_default(model)
    typer.echo(f"The default model is {model}, whatever you download later." if model else _FOLLOWS_DOWNLOADS)
    if variable := os.environ.get(MODEL_VARIABLE):
        log.warning("%s is set to %s here, and comes first.", MODEL_VARIABLE, variable)


@app.command()
def remove(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name from `models list`, or a download's path.")],
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """Delete the files that mlxglm downloaded for a model, and no others."""
    from mlxglm.hub.removal import delete, plan

    planned = plan.plan_removal(model)
    name, where = planned.model.hub_id, planned.model.location
    if not yes:
        if planned.model.is_absent:
            question = f"{name} is not in {where}, which may be on a volume that is not mounted. Forget it?"
        else:
            question = f"Delete {format_size(planned.nbytes, decimal=True)} of {name} from {where}?"
        if not _can_ask():
            raise SettingsError(f"{question} There is no terminal to ask in, so nothing was deleted. Add --yes.")
        _show_left(planned, "It will leave", err=True)
        typer.confirm(question, abort=True, err=True)
    done = delete.remove(planned)
    if done.model.is_absent:
        typer.echo(f"Forgot {name}, and deleted no file. If it turns up again, its path still names it: {where}")
    else:
        typer.echo(f"Removed {name}: deleted {format_size(done.nbytes, decimal=True)}.")
    _show_left(done, "Left")
    if plan.UNPROVEN in done.left.values():
        typer.echo("An earlier mlxglm did not record what it fetched. If none of those is yours, delete them yourself.")
    if done.unsets_default:
        typer.echo(_FOLLOWS_DOWNLOADS)
    _mention_prompts(where)


def _can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _show_left(removal: "Removal", lead: str, *, err: bool = False) -> None:
    groups = defaultdict(list)
    for path, reason in removal.left.items():
        groups[path.parent, reason].append(path)
    for (folder, reason), paths in groups.items():
        names = ", ".join(path.name for path in paths[:NAMES_SHOWN])
        more = f" and {len(paths) - NAMES_SHOWN} more" if len(paths) > NAMES_SHOWN else ""
        nbytes = sum(path.stat().st_size for path in paths if os.path.isfile(path))  # noqa: PTH113 (It never raises.)
        size = f" ({format_size(nbytes, decimal=True)})" if nbytes >= 10**5 else ""
        typer.echo(f"{lead} in {folder}{size}, {reason}: {names}{more}", err=err)


def _mention_prompts(location: Path) -> None:
    from mlxglm.prompt_cache.folder import summarize

    own = (each for each in summarize(prompts_folder()) if each.description.get("model") == str(location))
    if nbytes := sum(each.nbytes for each in own):
        typer.echo(f"Left {format_size(nbytes)} of cached prompts, which `mlxglm cache list` shows.")
