"""`rules`: a model's rules as text, with the numbers that training gave them."""

from dataclasses import dataclass

from onnx_ski.api.opening import ModelLike, open_any, refuse_overwriting_model
from onnx_ski.errors import ModelError
from onnx_ski.files import PathLike, write_text
from onnx_ski.language.rewriting import with_trained_numbers


@dataclass(frozen=True)
class Rules:
    text: str
    # Where it was written, if it was.
    output: str | None


def rules(model: ModelLike, output: PathLike | None = None) -> Rules:
    """Give the rule file that a model holds, with its trained thresholds and calibrated scales."""
    refuse_overwriting_model(output, model)
    opened = open_any(model)
    if (patch := opened.patch()) is None:
        raise ModelError(f"{opened.model.name} holds no rules.")
    text = with_trained_numbers(
        patch.theory, patch.parameters.numbers[:, 0].tolist(), patch.parameters.scales
    )
    return Rules(text, write_text(text, output))
