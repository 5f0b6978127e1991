"""A checkpoint's own sampling settings."""

from pathlib import Path
from typing import Any

from mlxglm.errors import CheckpointError
from mlxglm.formats.opening import read_sampling

_LIMITS = {"temperature": 2, "top_p": 1, "min_p": 1, "top_k": 1 << 30}


def default_sampling(location: Path) -> dict[str, Any]:
    """The values that it sets, by the names of generation_config.json."""
    raw, path = read_sampling(location)
    values: dict[str, Any] = {name: raw[name] for name in _LIMITS if raw.get(name) is not None}
    for name, value in values.items():
        if type(value) not in ((int,) if name == "top_k" else (int, float)) or not 0 <= value <= _LIMITS[name]:
            raise CheckpointError(f"{name} in {path} must be from 0 to {_LIMITS[name]}, not {value!r}. Correct it.")
    return values
