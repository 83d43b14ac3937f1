"""`to_torch` and `from_torch`: train a model in a loop of your own."""

from typing import TYPE_CHECKING

from onnx_ski.analysis.verification import verify, verify_alone
from onnx_ski.api.opening import ModelLike, open_any
from onnx_ski.api.results import Made, written
from onnx_ski.files import PathLike
from onnx_ski.patch.opening import open_model
from onnx_ski.training.round_trip import as_module, with_module_weights

if TYPE_CHECKING:
    import torch


def to_torch(model: ModelLike) -> "torch.nn.Module":
    """Give a module whose parameters are the model's weights, under their ONNX names.

    It takes the model's inputs, in any batch size, and gives its outputs. If these include labels
    or a ZipMap, it gives the probabilities alone. Guarantees are in it, and cannot be trained.
    """
    return as_module(open_any(model))


def from_torch(module: "torch.nn.Module", model: ModelLike, output: PathLike | None = None) -> Made:
    """Write a module's parameters back into the model that `to_torch` made it from."""
    updated = with_module_weights(open_any(model), module)
    patch = open_model(updated).patch()
    verified = verify(patch, updated, run=True) if patch else verify_alone(updated, run=True)
    return Made(updated, written(updated, output), verified)
