"""Handing MLX arrays to NumPy."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray


def to_host(array: mx.array) -> NDArray[Any]:
    """Evaluates an array and views it in NumPy. An error in an evaluation that NumPy starts aborts the process."""
    mx.eval(array)
    return np.asarray(array)
