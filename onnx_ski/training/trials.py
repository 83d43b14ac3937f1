"""One way of weighing a host and its rules, as an objective and as the parameters it leads to."""

from dataclasses import dataclass, replace

import numpy as np

from onnx_ski.graph.emitter import Array
from onnx_ski.host.layers import Join
from onnx_ski.lowering.lower import lower_fuzzy
from onnx_ski.patch.guard import offset_nodes
from onnx_ski.patch.patch import Learned
from onnx_ski.patch.probes import crisp_probe, fuzzy_probe
from onnx_ski.patch.record import Calibration
from onnx_ski.training.float_twin import Tap
from onnx_ski.training.losses import Loss, spread_of
from onnx_ski.training.objective import NEW_WEIGHT_RATE, Builder, Objective, Trunk
from onnx_ski.training.readout import informative, presentation, with_ones
from onnx_ski.training.settings import Settings


@dataclass(frozen=True)
class Evidence:
    """The truths on the training rows, and the parameters from which training starts."""

    start: Learned
    values: Array
    presentation: Array
    # The size of a natural step for each trainable number.
    units: Array


def gather_evidence(trunk: Trunk, start: Learned, scales: list[float], units: Array) -> Evidence:
    """Compute the truths. Unless `start` has already settled on some, drop the idle ones."""
    patch = trunk.patch
    calibration = start.calibration or Calibration(list(range(len(patch.offered))), scales)
    nodes = [truth.node for truth in patch.truths(calibration)]
    probe = fuzzy_probe(patch, nodes, patch.scales(calibration), start.numbers, trunk.device)
    values = probe.read(trunk.rows.feeds)
    if start.calibration is None:
        keeps_all = start.is_trained or bool(len(start.numbers))
        kept = informative(patch.offered, values, keeps_all) or [0]
        calibration, values = Calibration(kept, scales), values[:, kept]
        start = replace(start, weights={r: w[[*kept, -1]] for r, w in start.weights.items()})
    shown = presentation(patch, patch.truths(calibration), values)
    return Evidence(replace(start, calibration=calibration), values, shown, units)


@dataclass(frozen=True)
class Trial:
    trunk: Trunk
    # Without evidence, learned rules have no weight.
    evidence: Evidence | None
    host_weights: list[str]
    say: float = 1.0
    dropout: float = 0.0
    ridge: float = 0.0
    joins_hidden: bool = True
    trains_numbers: bool = True

    @property
    def is_scout(self) -> bool:
        """Whether only the output layer's new weights move, with all else computed ahead."""
        return not (self.host_weights or self.dropout or self.joins_hidden or self.trains_numbers)

    def starting_from(self, output_weights: Array | None) -> "Trial":
        """Set where the output layer's new weights start. None is zero."""
        if self.evidence is None:
            return self
        if output_weights is None:
            output_weights = 0 * self.evidence.start.weights["output"]
        start = replace(
            self.evidence.start, weights=self.evidence.start.weights | {"output": output_weights}
        )
        return replace(self, evidence=replace(self.evidence, start=start))

    def _unit(self, join: Join) -> float:
        """The size of a change that matters in the tensor that a join adds to."""
        labels = self.trunk.rows.labels
        if join.role == "hidden":
            return spread_of(self.trunk.values([join.product])[join.product]) / 4
        return (
            spread_of(labels) / 4
            if self.trunk.patch.task == "regression" and labels is not None
            else 1.0
        )

    def _joins(self) -> list[Join]:
        joins = self.trunk.patch.joins if self.evidence else []
        return [join for join in joins if join.role == "output" or self.joins_hidden]

    def _truths(self, builder: Builder, evidence: Evidence) -> str:
        patch, emit, start = self.trunk.patch, builder.emit, evidence.start
        if not (len(start.numbers) and self.trains_numbers):
            return builder.feed(with_ones(evidence.values))
        change = builder.parameter("numbers", 0 * start.numbers, NEW_WEIGHT_RATE)
        numbers = emit.op(
            "Add", start.numbers, emit.op("Mul", change, evidence.units.astype(np.float32))
        )
        nodes, tensors = [truth.node for truth in patch.truths(start.calibration)], patch.tensors()
        builder.frozen(
            {column.tensor for column in (tensors.anchor, *patch.theory.columns(*nodes))}
        )
        rows = lower_fuzzy(
            emit, patch.theory.circuit, nodes, tensors, patch.scales(start.calibration), numbers
        )
        ones = builder.feed(np.ones((len(evidence.values), 1)))
        return emit.op("Concat", emit.op("Transpose", rows), ones, axis=1)

    def _taps(self, builder: Builder) -> dict[str, Tap]:
        """For each join's role, a function that adds the truths' product to a tensor."""
        evidence, emit = self.evidence, builder.emit
        if evidence is None:
            return {}
        truths = self._truths(builder, evidence)
        features = emit.op("MatMul", truths, evidence.presentation)

        def tap(join: Join) -> Tap:
            start = evidence.start.weights[join.role].astype(np.float32)
            zeros = np.zeros((evidence.presentation.shape[1], join.units))
            change = builder.parameter(join.role, zeros, NEW_WEIGHT_RATE, self.ridge)
            side = emit.op(
                "Mul", emit.op("MatMul", features, change), np.array(self._unit(join), np.float32)
            )
            side = emit.op("Add", side, emit.op("MatMul", truths, start)) if start.any() else side
            return lambda tensor: emit.op("Add", tensor, side)

        return {join.role: tap(join) for join in self._joins()}

    def objective(self, loss: Loss, settings: Settings) -> Objective:
        trunk, patch = self.trunk, self.trunk.patch
        builder = Builder(trunk, settings.seed)
        emit, taps = builder.emit, self._taps(builder)
        hidden = {join.product: taps["hidden"] for join in self._joins() if join.role == "hidden"}
        start = patch.layers.find(patch.choices.at)[1] if self.evidence else None
        logits = builder.host(self.host_weights, hidden, self.dropout, start)
        if self.say != 1:
            logits = emit.op("Mul", logits, np.array(self.say, np.float32))
        logits = taps["output"](logits) if "output" in taps else logits
        if offsets := offset_nodes(patch):
            logits = emit.op(
                "Add",
                logits,
                builder.feed(crisp_probe(patch, offsets, "float32").read(trunk.rows.feeds)),
            )
        return builder.finish(logits, loss)

    def parameters(self, trained: dict[str, Array]) -> tuple[Learned | None, dict[str, Array]]:
        """Fold what was trained into a patch's parameters and the host's new weights."""
        host = {name: trained[name] for name in self.host_weights if name in trained}
        if self.evidence is None:
            return None, host
        new = {
            name.rpartition("/")[2]: value for name, value in trained.items() if name not in host
        }
        start, shown = self.evidence.start, self.evidence.presentation
        changes = {join.role: shown @ new[join.role] * self._unit(join) for join in self._joins()}
        weights = {role: first + changes.get(role, 0) for role, first in start.weights.items()}
        numbers = start.numbers + new.get("numbers", 0) * self.evidence.units
        return Learned(start.calibration, weights, self.say, numbers.astype(np.float32)), host
