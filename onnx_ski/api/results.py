"""What the functions that make a model give back."""

from dataclasses import dataclass, field
from functools import cached_property

from onnx import ModelProto

from onnx_ski.files import PathLike
from onnx_ski.graph.model import Model
from onnx_ski.graph.save import save_model


@dataclass(frozen=True)
class Made:
    """A new model. Any function here takes this in place of a model."""

    _model: Model = field(repr=False)
    # Where it was written, if it was.
    output: str | None
    verified: list[str]

    @cached_property
    def model(self) -> ModelProto:
        """The model with all of its weights loaded."""
        return self._model.whole()

    def save(self, path: PathLike) -> None:
        """Write the model atomically, copying external weights without loading them."""
        save_model(self._model, path)


def written(model: Model, output: PathLike | None) -> str | None:
    if output is None:
        return None
    save_model(model, output)
    return str(output)
