"""What a user may say about training. Whatever is None is chosen from the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from onnx_ski.errors import TrainingError, listing
from onnx_ski.runtime.sessions import Device

Scope = Literal["rules", "head", "all"]
EngineName = Literal["auto", "ort", "torch"]
Method = Literal["semantic", "kill"]

# Called after each epoch with a title, the epochs done, the most there may be, and the loss.
Progress = Callable[[str, int, int, float], None]


@dataclass(frozen=True)
class Settings:
    engine: EngineName = "auto"
    epochs: int | None = None
    seed: int = 0
    learning_rate: float | None = None
    batch_size: int | None = None
    dropout: float | None = None
    say: float | None = None
    class_weights: Literal["balanced"] | Mapping[str, float] | None = None
    device: Device = "cpu"
    progress: Progress | None = None

    def __post_init__(self) -> None:
        require_choice("engine", self.engine, EngineName)
        require_choice("device", self.device, Device)
        for name in ("epochs", "learning_rate", "batch_size"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e30:
                raise TrainingError(f"--{name.replace('_', '-')} must be above zero, not {value}.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise TrainingError(f"--dropout must be from 0 to below 1, not {self.dropout}.")
        if self.say is not None and not 0.01 <= self.say <= 1:
            raise TrainingError(f"--say must be from 0.01 to 1, not {self.say}.")
        if self.seed < 0:
            raise TrainingError(f"--seed must be zero or more, not {self.seed}.")


def require_choice(option: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise TrainingError(
            f"unknown {option} '{value}'. Choose from: {listing(get_args(choices))}."
        )
