"""Chooses where a model goes if the user does not say, and never at the cost of another file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from onnx_ski.errors import SkiError
from onnx_ski.files import refuse_overwrite

if TYPE_CHECKING:
    from onnx_ski.api.results import Made

Result = TypeVar("Result", bound="Made")


def beside(source: Path, mark: str) -> Path:
    """Name an output after its input: model.onnx becomes model.ski.onnx."""
    return (
        source.parent
        / f"{source.stem if source.suffix in ('.onnx', '.pl') else source.name}.{mark}.onnx"
    )


def made(
    make: Callable[[Path | None], Result], output: Path | None, default: Path, *inputs: object
) -> Result:
    """`make` takes an output, or None to write nothing."""
    if output or not default.exists():
        return make(output or default)
    refuse_overwrite(default, *inputs)
    result = make(None)

    from onnx_ski.training.processes import is_first_process

    training = getattr(result, "training", None)
    if not (training and (training.epochs or training.truths)) and not _can_be_made_again(
        default, result
    ):
        raise SkiError(
            f"{default} holds a trained model or one from elsewhere, and this result is untrained. "
            "Give -o to write elsewhere, or to replace it."
        )
    if not is_first_process():
        return result
    result.save(default)
    return replace(result, output=str(default))


def _can_be_made_again(path: Path, result: "Made") -> bool:
    from onnx_ski.api.opening import open_any

    try:
        old = open_any(path)
        if old.record is None:
            return (
                old.model.proto.graph.node == result._model.proto.graph.node
                and old.model.whole() == result.model
            )
        patch = old.patch()
    except SkiError:
        return False
    return not (
        old.record.host_trained or not old.original or (patch and patch.parameters.has_weight)
    )
