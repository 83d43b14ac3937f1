"""A head with its grafted truths: as an objective to train, and as the patch that results."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Column
from onnx_ski.host.layers import Join
from onnx_ski.lowering.lower import lower_fuzzy
from onnx_ski.options import Tuning
from onnx_ski.patch.graft import added_at_positions
from onnx_ski.patch.parameters import Readout, blank_readout
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.runner import row_count
from onnx_ski.training.calibration import Widths
from onnx_ski.training.design import Design, design_of, with_ones
from onnx_ski.training.examples import Examples
from onnx_ski.training.float_twin import Tap
from onnx_ski.training.objective import NEW_WEIGHT_RATE, Assembly, Objective
from onnx_ski.training.operating_point import as_given
from onnx_ski.training.ridge import RIDGES, Linear, OperatingPoint, unit
from onnx_ski.training.trunk import Trunk


class Network:
    """Each join's weights are those it has now, plus the features' in units that train alike."""

    def __init__(
        self,
        patch: Patch,
        trunk: Trunk,
        examples: Examples,
        point: OperatingPoint,
        design: Design | None,
        host_weights: list[str],
    ) -> None:
        self.patch, self.trunk, self.examples, self.point = patch, trunk, examples, point
        self.design, self.host_weights, head = design, host_weights, trunk.index
        self.readout = patch.parameters.readouts[head]
        if not self.readout.has_weight:
            self.readout = blank_readout(patch.plan, head, design.truths if design else ())
        self.joins = patch.plan.joins[head] if design else []
        # Numbers are shared by all heads, so one head may not move them for the others.
        numbers = patch.parameters.numbers
        trains_numbers = design and len(numbers) and not patch.host.heads[1:]
        self.steps = Widths(patch, examples).steps(numbers) if trains_numbers else None
        # Out-of-fold scores stand in for the host's own by their difference from those.
        self._stand_in = (
            examples.scores - trunk.scores().reshape(-1, examples.task.width)[examples.cells]
        )
        self._prefix = trunk.host.graph.emitter("objective").prefix

    def _unit(self, join: Join) -> Array:
        """A change that matters in the tensor that a join adds to."""
        if join.role == "output":
            return unit(self.examples, self.point).astype(np.float32)
        return np.array([self.trunk.values([join.product])[join.product].std() or 1], np.float32)

    def _centre(self, join: Join) -> Array:
        assert self.design
        is_fresh = join.role == "output" and not self.readout.has_weight
        return (
            self.design.mixing @ self.design.prior / self.point.gain
            if is_fresh
            else self.readout.weights[join.role]
        )

    def start(self, fitted: Linear) -> dict[str, Array]:
        """Give the objective's weights for a convex fit."""
        assert self.design
        weights = (fitted.weights - self.design.prior / self.point.gain) / self._unit(
            self.joins[-1]
        )
        return {
            self._prefix + "output": weights.astype(np.float32),
            self._prefix + "say": np.array([fitted.say], np.float32),
        }

    def _truths(self, assembly: Assembly, design: Design) -> str:
        emit, patch, positions = assembly.emit, self.patch, self.examples.positions
        shape = (row_count(self.examples.feeds), *([positions] if positions else []))
        if self.steps is None:
            values = design.probe.read(
                self.examples.feeds, np.ones(shape, bool) if positions else None
            )
            return assembly.given(with_ones(values.T).reshape(*shape, -1))
        change = assembly.parameter("numbers", 0 * self.steps, NEW_WEIGHT_RATE)
        numbers = emit.op("Add", patch.parameters.numbers, emit.op("Mul", change, self.steps))
        nodes = [truth.node for truth in design.truths]
        sources = patch.plan.sources
        ones = assembly.given(np.ones((*shape, 1)))
        read = [
            sources.anchor,
            *filter(None, [sources.positions]),
            *patch.theory.circuit.leaves("column", *nodes),
        ]
        assembly.frozen({column.tensor for column in read})
        sources = replace(
            sources,
            positions=sources.positions
            or (Column(ones, 0, "float32", "last") if positions else None),
        )
        (block,) = lower_fuzzy(
            emit, patch.theory.circuit, nodes, sources, design.scales, numbers
        ).at_rank(emit, len(shape) + 1)
        rows = emit.op("Transpose", block, perm=[*range(1, len(shape) + 1), 0])
        return emit.op(
            "Concat", emit.op("Mul", rows, ones) if positions else rows, ones, axis=len(shape)
        )

    def _sides(self, assembly: Assembly, design: Design, ridge: float) -> dict[str, str]:
        """For each join's role, the truths' product."""
        emit, truths, sides = assembly.emit, self._truths(assembly, design), {}
        features = emit.op("MatMul", truths, design.mixing)
        for join in self.joins:
            ridges = np.full((design.mixing.shape[1], 1), ridge / len(self.examples))
            if join.role == "output":
                ridges[-1] = 0
            elif self._stand_in.any() and self.joins[1:]:
                # No copy stands in for the hidden layers, which still know the rows.
                ridges[:] = RIDGES[0] / len(self.examples)
            change = assembly.parameter(
                join.role, np.zeros((len(ridges), join.units)), NEW_WEIGHT_RATE, ridges
            )
            side = emit.op("Mul", emit.op("MatMul", features, change), self._unit(join))
            centre = self._centre(join)
            sides[join.role] = (
                emit.op("Add", side, emit.op("MatMul", truths, centre.astype(np.float32)))
                if centre.any()
                else side
            )
        return sides

    def objective(self, ridge: float, options: Tuning) -> Objective:
        trunk, examples = self.trunk, self.examples
        assembly = Assembly(trunk, examples, options.get("seed", 0))
        emit = assembly.emit
        sides = self._sides(assembly, self.design, ridge) if self.design else {}

        def tap(join: Join) -> Tap:
            return lambda product: added_at_positions(
                emit, join, product, sides["hidden"], bool(examples.positions)
            )

        taps = {join.product: tap(join) for join in self.joins if join.role == "hidden"}
        start = (
            trunk.host.layers[trunk.index].find(self.patch.plan.choices.at)[1]
            if self.design
            else None
        )
        rates = dict.fromkeys(
            self.host_weights, NEW_WEIGHT_RATE if self.patch.plan.choices.logic else 1.0
        )
        scores = assembly.host(rates, taps, options.get("dropout") or 0, start)
        if self._stand_in.any():
            scores = emit.op("Add", scores, assembly.spread(self._stand_in))
        if "output" in sides:
            say = assembly.parameter("say", np.array([options.get("say") or self.readout.say]), 0.0)
            scores = emit.op("Add", emit.op("Mul", scores, say), sides["output"])
        elif self.readout.say != 1:
            scores = emit.op("Mul", scores, np.array(self.readout.say, np.float32))
        return assembly.finish(scores, self.point)

    def patched(self, trained: Mapping[str, Array]) -> Patch:
        """Fold what was trained into the patch."""
        parameters, design, own = self.patch.parameters, self.design, self._prefix
        weights = {join.role: self._centre(join) for join in self.joins}
        for join in self.joins:
            if design and own + join.role in trained:
                change = design.mixing @ trained[own + join.role] * self._unit(join)
                weights[join.role] = (weights[join.role] + change).astype(np.float32)
        readouts = list(parameters.readouts)
        readouts[self.trunk.index] = Readout(
            self.readout.truths, weights, float(trained.get(own + "say", [self.readout.say])[0])
        )
        numbers = parameters.numbers + (
            0 if self.steps is None else trained.get(own + "numbers", 0) * self.steps
        )
        parameters = replace(
            parameters,
            readouts=tuple(readouts),
            numbers=numbers,
            scales=design.scales if design else parameters.scales,
            is_tried=True,
        )
        return self.patch.trained(
            parameters, {name: trained[name] for name in self.host_weights if name in trained}
        )


def as_served(patch: Patch, trunk: Trunk, examples: Examples) -> tuple[Examples, Design | None]:
    """Put what the head's rules have learned so far into the served logits, and give its design."""
    readout = patch.parameters.readouts[trunk.index]
    if not readout.has_weight:
        return examples, None
    design = design_of(
        patch, trunk.index, examples.sample(), readout.truths, patch.parameters.scales
    )
    objective = Network(patch, trunk, examples, as_given(examples), design, []).objective(0, {})
    return replace(
        examples, served=examples.pick(objective.logits(np.unique(examples.owners)))
    ), design
