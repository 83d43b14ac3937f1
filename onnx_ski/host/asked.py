"""What the user and the rules say of a head, and the error for one that cannot be read."""

from typing import NamedTuple

from onnx_ski.errors import ModelError
from onnx_ski.options import TaskName


class Asked(NamedTuple):
    output: str | None = None
    task: TaskName | None = None
    # The classes, or the names of a regression's values.
    names: tuple[str, ...] | None = None
    class_axis: int | None = None
    threshold: float | None = None
    # Whether the rules bound or compute a value, and so can only be for a regression.
    expects_values: bool = False
    # The tensor to patch, where a saved model has settled that.
    scores: str | None = None


class Unreadable(ModelError):
    """Some scores cannot take rules. The message says why, and which option would settle it."""
