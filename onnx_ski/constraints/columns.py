"""Takes some of a head's columns out of its block, and puts new values back in their place."""

from collections.abc import Sequence

import numpy as np

from onnx_ski.graph.emitter import Emitter, indices


def picked(emit: Emitter, block: str, columns: Sequence[int], width: int) -> str:
    is_all = list(columns) == list(range(width))
    return block if is_all else emit.op("Gather", block, indices(*columns))


def put_back(emit: Emitter, new: str, columns: Sequence[int], block: str, width: int) -> str:
    if list(columns) == list(range(width)):
        return new
    order = np.arange(width) + len(columns)
    order[list(columns)] = np.arange(len(columns))
    return emit.op("Gather", emit.op("Concat", new, block, axis=0), indices(*order))
