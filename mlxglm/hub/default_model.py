"""Which model a command runs when none is named."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlxglm.errors import CheckpointError, reporting
from mlxglm.hub import locate
from mlxglm.hub.manifest import manifest_path, read_manifest
from mlxglm.hub.names import RECOMMENDED_REPO, full_name
from mlxglm.system.files import write_record
from mlxglm.system.folders import data_folder
from mlxglm.system.stalls import watched

log = logging.getLogger(__name__)

MODEL_VARIABLE = "MLXGLM_MODEL"
DEFAULT_VERSION = 1
_CHOOSE_AGAIN = "Choose another default with `mlxglm models use`."


class Download(NamedTuple):
    time_ns: int
    hub_id: str
    problem: str = ""  # why it cannot run, and the cure


def saved_default() -> str | None:
    """The model that `models use` chose: a Hub id, an absolute path, or `demo`."""
    path = _default_path()
    try:
        raw = json.loads(path.read_bytes())
        if raw["version"] > DEFAULT_VERSION:
            raise CheckpointError(f"A newer mlxglm wrote {path}. Upgrade mlxglm, or run `mlxglm models use` again.")
        if isinstance(model := raw["model"], str) and model:
            return model
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError):
        pass
    raise CheckpointError(f"{path}, which names the default model, cannot be read. Run `mlxglm models use` again.")


def save_default(model: str | None) -> None:
    """With None, the default is the last download again."""
    path = _default_path()
    with reporting(CheckpointError, f"Cannot write {path}"):
        if model is None:
            path.unlink(missing_ok=True)
        else:
            write_record(path, {"version": DEFAULT_VERSION, "model": model})


def fixed_default() -> str | None:
    """The default, if it is one that a download does not change."""
    return os.environ.get(MODEL_VARIABLE) or saved_default()


def _default_path() -> Path:
    return data_folder() / "default-model.json"


@watched
def choose_model(given: str | None) -> str:
    """`given`, else $MLXGLM_MODEL, else the choice of `models use`, else the download that finished last.

    It logs a choice that it made, and warns of later downloads that cannot run.
    """
    if given is not None:
        return full_name(given)
    if model := os.environ.get(MODEL_VARIABLE):
        log.info("Using %s, from %s.", model, MODEL_VARIABLE)
        return full_name(model)
    if model := saved_default():
        try:
            locate.locate(model)
        except CheckpointError as error:  # Another model would answer differently, so none is put in its place.
            raise CheckpointError(f"The default model cannot run. {error} {_CHOOSE_AGAIN}") from None
        log.info("Using %s, the default model.", model)
        return model
    problems = []
    for download in list_downloads():
        if download.problem:
            problems.append(download.problem)
            continue
        for problem in problems:
            log.warning("%s", problem)
        log.info("Using %s, the checkpoint last downloaded%s.", download.hub_id, " that can run" if problems else "")
        return download.hub_id
    found = "no download is ready to run" if problems else "no downloaded one was found"
    summary = (
        f"No model is named, and {found}. Run `mlxglm download`, name a model, or set {MODEL_VARIABLE}. "
        "The name `demo` is a tiny test model that needs no download."
    )
    raise CheckpointError("\n".join([summary, *problems]))


def last_download() -> str | None:
    """The Hub id of the last one that can run."""
    return next((each.hub_id for each in sorted(_downloads(), reverse=True) if not each.problem), None)


def list_downloads() -> list[Download]:
    """The latest first."""
    return sorted([*_downloads(), *_vanished_downloads()], reverse=True)


def _downloads() -> Iterator[Download]:
    """Every download on disk, with the time of its manifest, which a download writes last."""
    linked = (locate.split_model(hub_id)[0] for hub_id in locate.download_links().values())
    for repo_id in {*locate.cached_repos(), *linked}:
        with suppress(OSError, CheckpointError):
            folder = locate.downloaded_folder(repo_id)
            for location in (folder, *locate.downloaded_builds(repo_id).values()):
                if location and (manifest := read_manifest(location)):
                    problem = "" if manifest.finished else locate.describe_unfinished(manifest.repo)
                    yield Download(manifest_path(location).stat().st_mtime_ns, manifest.repo, problem)
            if folder and repo_id == RECOMMENDED_REPO and not read_manifest(folder):
                yield Download(0, repo_id)  # The Hub's own client fetched it. Other models there may not be GLM.


def _vanished_downloads() -> Iterator[Download]:
    """Those whose folder has been moved, deleted or unmounted since `download --to`."""
    for link, hub_id in locate.download_links().items():
        with suppress(OSError):
            if "@" not in link.name and not link.exists():
                yield Download(link.lstat().st_mtime_ns, hub_id, locate.describe_vanished(hub_id, link.readlink()))
