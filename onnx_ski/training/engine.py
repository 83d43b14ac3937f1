"""What the training loop needs of an engine, and which engine can run an objective."""

from importlib.util import find_spec
from typing import Protocol

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import TrainingError, listing
from onnx_ski.options import Descent
from onnx_ski.training import ort_engine
from onnx_ski.training.objective import Objective
from onnx_ski.training.processes import is_distributed


class Engine(Protocol):
    name: str

    def step(self, rows: Array, noise: Array, rate: float) -> None:
        """Take one step of Adam on the mean loss of these rows, with these dropout masks."""

    def gradients(self, rows: Array) -> dict[str, Array]:
        """Give the gradient of the mean loss, without dropout."""

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        """Give each row's loss, less the penalty, and its logits, without dropout."""

    def restore(self, weights: dict[str, Array]) -> None:
        """Go back to weights that `weights` gave."""

    def weights(self) -> dict[str, Array]:
        """Give a copy of the trained weights."""


class NoEngine(TrainingError):
    """No engine that may be used can differentiate the objective."""


def require_torch(reason: str) -> None:
    if find_spec("torch") is None:
        raise NoEngine(f"{reason}. Install torch, or onnx-ski's 'torch' extra.")


def start_engine(objective: Objective, batch: int, options: Descent) -> Engine:
    choice, device = options.get("engine", "auto"), options.get("device", "cpu")
    if choice == "ort" and is_distributed():
        raise TrainingError("only the torch engine trains under torchrun. Leave --engine out.")
    lacking = "training under torchrun needs the torch engine"
    if choice != "torch" and not is_distributed():
        if not (obstacles := ort_engine.obstacles(objective, batch)):
            return ort_engine.OrtEngine(objective, batch, device)
        lacking = f"the ort engine trains dense networks only, and cannot pass {listing(obstacles)}"
        if choice == "ort":
            raise NoEngine(f"{lacking}. Use --engine torch.")
    require_torch("--engine torch needs torch" if choice == "torch" else lacking)
    from onnx_ski.training.interpreter import unsupported
    from onnx_ski.training.torch_engine import TorchEngine

    if unknown := unsupported(objective.model):
        which = "the torch engine cannot" if choice == "torch" else "neither engine can"
        raise NoEngine(
            f"{which} train through {listing(unknown)}. Use --train rules, or a later --at."
        )
    return TorchEngine(objective, device)
