"""The API key: the one that the user gives, or the one that a server makes and keeps before it lets others in."""

import os
import re
import secrets
from pathlib import Path

from mlxglm.errors import SettingsError, reporting
from mlxglm.system.files import write_small_file
from mlxglm.system.folders import data_folder

KEY_VARIABLE = "MLXGLM_API_KEY"
_CURE = f"Correct that, or give one in {KEY_VARIABLE}."
_SENDABLE = re.compile(r"[ -~]{1,4096}")  # A browser refuses other characters in a header, or sends other bytes.


def checked_key(key: str, source: str) -> str:
    if not (key := key.strip()):
        raise SettingsError(f"The API key in {source} is empty. Put a secret there, or remove it.")
    if not _SENDABLE.fullmatch(key):
        raise SettingsError(
            f"A browser cannot send the API key in {source}. Choose one of at most 4,096 printable ASCII characters."
        )
    return key


def given_key(flag: str | None) -> str | None:
    """From the flag, or else the variable, which the command line's parser would take as unset when it is empty."""
    if flag is not None:
        return checked_key(flag, "--api-key")
    return checked_key(os.environ[KEY_VARIABLE], KEY_VARIABLE) if KEY_VARIABLE in os.environ else None


def key_path() -> Path:
    return data_folder() / "api-key"


def kept_key(*, create: bool = False) -> str | None:
    path = key_path()
    with reporting(SettingsError, f"Cannot keep an API key in {key_path()}", _CURE):
        if not path.exists():
            if not create:
                return None
            keep_key(secrets.token_hex(24))
        if path.stat().st_mode & 0o077:  # A copy or an editor may have opened it to others.
            path.chmod(0o600)
        return checked_key(path.read_text("utf-8-sig", "replace"), str(path))


def keep_key(key: str) -> None:
    with reporting(SettingsError, f"Cannot keep an API key in {key_path()}", _CURE):
        key_path().parent.mkdir(parents=True, exist_ok=True)
        write_small_file(key_path(), f"{key}\n")
