"""Handing MLX arrays to NumPy."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray


def to_host(array: mx.array) -> NDArray[Any]:
    """A view, not a copy. An error in an evaluation that NumPy started would abort the process, so this starts it."""
    mx.eval(array)
    return np.asarray(array)
