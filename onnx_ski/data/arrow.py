"""Passes arrays between Arrow and numpy.

Arrow's own conversions import pandas wherever it is installed, which takes as long as reading a
million rows. These go by the buffers instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from onnx_ski.circuit.operations import Array


def to_numpy(cells: Any) -> Array:
    """Give the numbers or booleans of an Arrow array that has no nulls."""
    if pa.types.is_boolean(cells.type):
        return to_numpy(cells.cast(pa.uint8())).view(bool)
    return np.from_dlpack(cells)


def from_numpy(numbers: Array) -> Any:
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def from_texts(texts: Sequence[str]) -> Any:
    encoded = [text.encode() for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(
        len(texts), pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))
    )
