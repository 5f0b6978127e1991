"""Installing and removing the service."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlxglm.errors import ServiceError, reporting
from mlxglm.hub.default_model import MODEL_VARIABLE
from mlxglm.hub.locate import DEMO, is_hub_id
from mlxglm.hub.names import full_name
from mlxglm.service import launchd
from mlxglm.service.state import delete_state
from mlxglm.service.supervisor import WITH_KEY
from mlxglm.system.api_key import KEY_VARIABLE, keep_key
from mlxglm.system.files import VOLUMES

log = logging.getLogger(__name__)

_FOLDER_VARIABLES = (
    *("MLXGLM_DATA_DIR", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
    *("XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)
_PROTECTED_FOLDERS = ("Desktop", "Documents", "Downloads", "Library/Mobile Documents", "Library/CloudStorage")


def install(serve_words: Sequence[str], api_key: str | None) -> bool:
    """Replaces any earlier service. Returns whether it has started, and otherwise it does at the next login."""
    # Not resolved: the link inside a tool's environment outlasts an upgrade, and the Python that it leads to may not.
    command = [sys.executable, "-P", "-m", "mlxglm.service.supervisor", *[WITH_KEY] * bool(api_key), "serve"]
    plist = launchd.render_plist([*command, *serve_words], _environment())
    if api_key:
        keep_key(api_key)
    elif WITH_KEY in launchd.installed_command():
        log.warning("The earlier service had an API key. Without --api-key, one on loopback now has none.")
    launchd.write_plist(plist)
    launchd.bootout()
    delete_state()
    return launchd.bootstrap()


def remove() -> bool:
    """Returns whether there was a service."""
    path = launchd.plist_path()
    was_there = path.exists() or launchd.is_bootstrapped()
    with reporting(ServiceError, f"Cannot delete {path}"):
        path.unlink(missing_ok=True)
    launchd.bootout()
    delete_state()
    return was_there


def require_lasting_python() -> None:
    if cache := next((folder for folder in Path(sys.prefix).parents if (folder / "CACHEDIR.TAG").exists()), None):
        raise ServiceError(
            f"This mlxglm runs from the cache {cache}, as under `uvx`, and may be gone at the next login. "
            "Install it with `uv tool install`, and run that one."
        )


def warn_of_protected_folders(paths: Iterable[Path]) -> None:
    """A terminal's permission to read these does not pass to a launchd agent."""
    protected = [VOLUMES, *(Path.home() / name for name in _PROTECTED_FOLDERS)]
    if path := next((path for path in paths if any(map(path.resolve().is_relative_to, protected))), None):
        log.warning(
            "macOS may keep a service from reading %s. Allow it if you are asked, or else give %s Full Disk Access "
            "in System Settings > Privacy & Security.",
            path,
            Path(sys.executable).resolve(),
        )


def absolute_model(model: str) -> str:
    """A name stays a name, so that it still finds a download that has been moved or updated."""
    model = full_name(model)
    return model if model == DEMO or is_hub_id(model) else _absolute(model)


def _environment() -> dict[str, str]:
    """The variables that change what `serve` does. launchd gives a job none of the shell's."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(("MLXGLM_", "MLX_"))}
    variables.pop(KEY_VARIABLE, None)
    variables |= {
        name: _absolute(os.path.expandvars(value)) for name in _FOLDER_VARIABLES if (value := os.getenv(name))
    }
    if model := os.getenv(MODEL_VARIABLE):
        variables[MODEL_VARIABLE] = absolute_model(model)
    if folders := os.getenv("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(_absolute, folders.split(os.pathsep)))
    return variables


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
