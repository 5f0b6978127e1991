"""From what a user calls a model to the folder that holds it. Nothing here downloads."""

import hashlib
import re
from pathlib import Path

import platformdirs

from mlxglm.checkpoint.shards import Tensor, read_tensor
from mlxglm.errors import CheckpointError

DEMO = "demo"
DEMO_FOLDER = Path(__file__).resolve().parents[1] / "demo"


def is_hub_id(model: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) is not None and not Path(model).exists()


def locate(model: str) -> Path:
    """The folder of `model`: `demo`, a folder, or a Hub id that has been downloaded."""
    if model == DEMO:
        return DEMO_FOLDER
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    raise CheckpointError(f"{model} is not a folder. Give a checkpoint's folder, a Hub id (owner/name) or `demo`.")


def overlay_folder(final_norm: Tensor) -> Path:
    """Where an indexer overlay goes when it cannot go beside its checkpoint.

    The final norm is never quantized, so its values name the trained model whatever its encoding or location.
    """
    digest = hashlib.sha256(read_tensor(final_norm).astype("<f4").tobytes()).hexdigest()
    return platformdirs.user_data_path("mlxglm") / "overlays" / digest[:32]
