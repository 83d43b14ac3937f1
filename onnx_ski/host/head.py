"""A model's head: the raw scores from which its probabilities and labels are made."""

from dataclasses import dataclass
from typing import Literal

from onnx_ski.errors import ModelError, counted

Task = Literal["multiclass", "binary", "multilabel", "regression"]
Activation = Literal["Softmax", "LogSoftmax", "Sigmoid"]

FLOATS = ("float16", "float32", "float64")


@dataclass(frozen=True)
class Head:
    outputs: tuple[str, ...]
    # The tensor that a patch replaces. It holds logits, unless the head is sealed.
    scores: str
    # The tensor from which answers are read, and what has been applied to the logits in it.
    result: str
    activation: Activation | None = None
    labels: tuple[str, ...] | None = None
    # Whether the patch has to go after the activation, and work the logits out for itself.
    is_sealed: bool = False
    # The logits of a sealed head, where some tensor does hold them.
    logits: str | None = None
    # Whether it is only a guess, from the operators before them, that the scores are probabilities.
    is_guessed: bool = False
    # ArgMax outputs that pick the label from some other tensor, and so must be patched too.
    picks: tuple[str, ...] = ()
    # The number of logits, their type, and the types that they pass through afterwards.
    width: int = 0
    dtype: str = "float32"
    later_types: tuple[str, ...] = ()

    def task(self, asked: Task | None, classes: int | None) -> Task | None:
        """Tell the task, or None where neither the head nor the classes can."""
        possible: list[Task] = (
            ["binary", "regression"]
            if self.width == 1
            else ["multiclass", "multilabel", "regression"]
        )
        if self.is_guessed and self.width == 1 and not self.labels:
            pass  # A squashed value looks just like a probability.
        elif self.activation == "Sigmoid":
            possible = ["binary"] if self.width == 1 else ["multilabel", "multiclass"]
        elif self.activation:
            possible = ["multiclass"]
        if asked == "binary" and self.width == 2:
            asked = "multiclass"
        if asked and asked not in possible:
            gives = f"{counted(self.width, 'value')} from {self.activation or 'no activation'}"
            raise ModelError(
                f"--task {asked} does not fit '{self.outputs[0]}', which gives {gives}."
            )
        return asked or (
            None if possible[:2] == ["binary", "regression"] and not classes else possible[0]
        )
