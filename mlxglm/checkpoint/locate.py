"""From what a user calls a model to the folder that holds it. Nothing here uses the network."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from mlxglm.checkpoint.manifest import MANIFEST_NAME, read_manifest
from mlxglm.checkpoint.shards import Tensor, read_tensor, shard_paths
from mlxglm.errors import CheckpointError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DEMO = "demo"
DEMO_FOLDER = Path(__file__).resolve().parents[1] / "demo"
RECOMMENDED_REPO = "mastouri/GLM-5.2-colibri-int4-g64-with-int8-mtp"
AUDITED_REVISIONS = {RECOMMENDED_REPO: "fd9b461ac7cae4b921470d0db12230c6505bd03c"}
OVERLAY_NAME = "out-idx-00000.safetensors"


def is_hub_id(model: str) -> bool:
    return HUB_ID.fullmatch(model) is not None and not Path(model).exists()


def locate(model: str) -> Path:
    """The folder of `model`: `demo`, a folder, or a Hub id whose download has finished."""
    folder = find_folder(model)
    if is_hub_id(model) and (manifest := read_manifest(folder)) and not manifest.finished:
        raise CheckpointError(f"The download of {model} has not finished. Run `mlxglm download {model}` to resume it.")
    return folder


def find_folder(model: str) -> Path:
    """Like `locate`, but an unfinished download will do."""
    if model == DEMO:
        return DEMO_FOLDER
    if not is_hub_id(model):
        if model and (folder := Path(model).expanduser()).is_dir():
            return folder
        raise CheckpointError(f"{model} is not a folder. Give a checkpoint's folder, a Hub id (owner/name) or `demo`.")
    if found := downloaded_folder(model):
        return found
    if gone := vanished_folder(model):
        raise CheckpointError(
            f"{model} was downloaded to {gone}, which is not there. Connect that volume, give the folder's new "
            f"path, or run `mlxglm download {model}`."
        )
    raise CheckpointError(f"{model} is not a folder and has not been downloaded. Run `mlxglm download {model}`.")


def downloaded_folder(repo_id: str) -> Path | None:
    """The best copy of a repository, whole or not: our latest finished download, else the one with most shards."""
    storage = cache_storage(repo_id)
    main = storage / "refs" / "main"
    main_commit = main.read_text(errors="replace").strip() if main.is_file() else None
    ranked = []
    for folder in [download_link(repo_id).resolve(), *storage.glob("snapshots/*")]:
        manifest, shards = read_manifest(folder), len(shard_paths(folder))
        # The folder that `--to` named may have been reused since. A snapshot's own path says what it holds.
        if manifest.repo == repo_id if manifest else shards and snapshot_repo(folder):
            finished_at = (folder / MANIFEST_NAME).stat().st_mtime if manifest and manifest.finished and shards else 0
            ranked.append((finished_at, shards, folder.name == main_commit, folder))
    return max(ranked)[-1] if ranked else None


def home_of(repo_id: str) -> Path:
    """Where the repository is, or where `download` would put it."""
    return downloaded_folder(repo_id) or cache_storage(repo_id)


def vanished_folder(repo_id: str) -> Path | None:
    link = download_link(repo_id)
    return link.readlink() if link.is_symlink() and not link.exists() else None


def download_link(repo_id: str) -> Path:
    """A symbolic link to where `download --to` last put this repository."""
    return platformdirs.user_data_path("mlxglm") / "downloads" / repo_id.replace("/", "--")


def cache_storage(repo_id: str) -> Path:
    """The repository's folder in the Hub cache, with `blobs`, `refs` and `snapshots`."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}").absolute()


def snapshot_repo(folder: Path) -> str | None:
    """The Hub id, if `folder` is a snapshot in any Hub cache."""
    snapshots = folder.resolve().parent
    if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
        return snapshots.parent.name.removeprefix("models--").replace("--", "/")
    return None


def overlay_folder(identifying: Mapping[str, Tensor]) -> Path:
    """Where an indexer overlay goes when it cannot go beside its checkpoint.

    The identifying tensors are never quantized, so they name the trained model whatever its encoding or location.
    """
    digest = hashlib.sha256(b"".join(read_tensor(tensor).astype("<f4").tobytes() for tensor in identifying.values()))
    return platformdirs.user_data_path("mlxglm") / "overlays" / digest.hexdigest()[:32]
