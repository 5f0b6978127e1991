"""What a checkpoint says about text, as plain data, and how a safetensors folder stores that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlxglm.errors import CheckpointError
from mlxglm.formats.config import NAME_THE_FOLDER, read_optional_json
from mlxglm.system.stalls import note_use

_RESTORE = "Restore the file that came with the checkpoint."


class TextFile(NamedTuple):
    text: str
    path: Path  # for messages


class ChatData(NamedTuple):
    tokenizer: TextFile  # in the form of tokenizer.json
    named_tokens: dict[str, str]  # `eos_token` and its kin
    stop_ids: list[int]
    template: TextFile | None


def folder_chat_data(folder: Path, *, with_template: bool) -> ChatData:
    tokenizer = read_source(folder / "tokenizer.json", NAME_THE_FOLDER)
    config = read_optional_json(folder / "tokenizer_config.json")
    stop_ids = _eos_ids(folder / "config.json") + _eos_ids(folder / "generation_config.json")
    return ChatData(tokenizer, _named_tokens(config), stop_ids, _template(folder, config) if with_template else None)


def read_source(path: Path, cure: str) -> TextFile:
    note_use(path)
    try:
        return TextFile(path.read_text(encoding="utf-8-sig"), path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. {cure}") from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. {cure}") from None


def _eos_ids(path: Path) -> list[int]:
    value = read_optional_json(path).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise CheckpointError(f"eos_token_id in {path} must be a number or a list of numbers. {_RESTORE}")
    return ids


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of `eos_token` and its kin. Older files write a token as an object."""
    tokens = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _template(folder: Path, config: Mapping[str, Any]) -> TextFile | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_source(path, _RESTORE)
    text = config.get("chat_template")
    return TextFile(text, folder / "tokenizer_config.json") if isinstance(text, str) else None
