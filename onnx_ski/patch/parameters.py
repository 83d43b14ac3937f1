"""What training gives a patch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Truth
from onnx_ski.patch.plan import Plan


@dataclass(frozen=True)
class Readout:
    """How one head weighs the truths."""

    truths: tuple[Truth, ...]
    # For each join's role, a row for each truth and a last row for the bias.
    weights: Mapping[str, Array]
    # The factor on the host's own scores.
    say: float

    @property
    def has_weight(self) -> bool:
        return any(weights.any() for weights in self.weights.values())


@dataclass(frozen=True)
class Parameters:
    readouts: tuple[Readout, ...]
    # The trainable numbers inside the rules, as a column.
    numbers: Array
    # The width of each comparison that the rules leave open, once data have set it.
    scales: Mapping[Node, float] = field(default_factory=dict)
    # Whether training has had its turn, even if it gave the rules no weight.
    is_tried: bool = False

    @property
    def has_weight(self) -> bool:
        return any(readout.has_weight for readout in self.readouts)


def blank_readout(plan: Plan, head: int, truths: tuple[Truth, ...]) -> Readout:
    joins = plan.joins[head] if truths else []
    weights = {join.role: np.zeros((len(truths) + 1, join.units), np.float32) for join in joins}
    return Readout(truths, weights, plan.theory.say)


def untrained(plan: Plan) -> Parameters:
    """Every offered truth with no weight, and numbers as written."""
    truths = () if plan.choices.logic else plan.theory.offered
    written = np.array([number.written for number in plan.theory.numbers], np.float32)
    heads = range(len(plan.host.heads))
    return Parameters(
        tuple(blank_readout(plan, head, truths) for head in heads), written.reshape(-1, 1)
    )
