"""What the compiler needs to know beyond the text and the features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array
from onnx_ski.errors import SkiError


class Target(NamedTuple):
    """A head of the model, as rules see it."""

    name: str
    # None where nothing says which classes there are.
    classes: Classes | None
    gives_values: bool = False
    dtype: str = "float32"
    # How many axes its answers have besides the batch, or None if no model says.
    position_axes: int | None = None


class Facts(Protocol):
    """A table's file. A column is text or numbers according to how the rules use it."""

    name: str
    width: int
    count: int

    def texts(self, column: int) -> Array: ...

    def numbers(self, column: int) -> Array:
        """Give int64 if every cell is whole, and else float64."""

    def error(self, row: int, column: int, message: str) -> SkiError: ...


@dataclass(frozen=True)
class Context:
    targets: Sequence[Target]
    enforce: bool = False
    positional: bool = False
    paper: bool = False
    # Reads the file that a `table` declaration names.
    facts: Callable[[str], Facts] | None = None
    # Gives the runs of token numbers that a word may be written as.
    tokens: Callable[[str], list[tuple[int, ...]]] | None = None

    @property
    def gives_values(self) -> bool:
        return self.targets[0].gives_values

    def class_names(self) -> list[str]:
        return [name for target in self.targets if target.classes for name in target.classes.names]
