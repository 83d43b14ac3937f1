"""Reads from the data how wide each fuzzy comparison should be."""

import numpy as np

from onnx_ski.circuit.circuit import COMPARISONS, Circuit, Node
from onnx_ski.graph.emitter import Array
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.runtime.runner import Feeds, row_count, take

# A comparison's width, in deviations of what it compares. Exact rules want it narrow, and
# rules of thumb want it wide, so training tries each.
SOFTNESS = (0.5, 0.02, 2.0)

_SAMPLED_NUMBERS = 2**24


def _difference(circuit: Circuit, node: Node) -> Node:
    first, *second = circuit.args[node]
    return circuit.calculate("sum", *second, circuit.calculate("neg", first))


class Differences:
    """What each comparison's two sides differ by, on a sample of the rows."""

    def __init__(self, patch: Patch, feeds: Feeds) -> None:
        self._patch, self._nodes = patch, patch.scaled_nodes()
        circuit, count = patch.theory.circuit, row_count(feeds)
        size = int(np.clip(_SAMPLED_NUMBERS // (1 + len(self._nodes)), 64, 4096))
        sample = take(feeds, np.linspace(0, count - 1, min(size, count)).astype(int))
        probe = crisp_probe(patch, [_difference(circuit, node) for node in self._nodes], "float32")
        values = np.ma.masked_invalid(probe.read(sample).astype(np.float64))
        sizes, ops = np.ma.abs(values), np.array([circuit.ops[node] for node in self._nodes])
        self._largest = sizes.max(axis=0).filled(0) if self._nodes else np.zeros(0)
        self._is_level = ops == "level"
        self._spread = _spread(values.filled(np.nan))
        self._is_whole = (values == values.round()).filled(True).all(axis=0)
        has_ties = (values == 0).filled(False).any(axis=0)
        self._is_exact = np.isin(ops, ("equal", "differ")) & (has_ties | self._is_whole)
        self._gap = (
            np.ma.masked_equal(sizes, 0).min(axis=0).filled(1) if self._nodes else np.zeros(0)
        )

    def scales(self, softness: float) -> list[float]:
        widths = softness * self._spread
        widths = np.where(self._is_whole, np.maximum(widths, 1), widths)
        # Values that are often equal are names or counts, and a near miss is a miss.
        widths = np.where(self._is_exact, np.where(self._is_whole, 1, self._gap), widths)
        widths = np.where(self._is_level, 4 * self._largest, widths)
        return [float(f"{width:.4g}") if width > 1e-30 else 1.0 for width in widths]

    def units(self, written: Array) -> Array:
        """Give each trainable number a natural step: for a threshold, its feature's spread."""
        circuit = self._patch.theory.circuit
        units = np.where(written == 0, 1, np.abs(written)) / 4
        for node, spread in zip(self._nodes, self._spread):
            for side in circuit.args[node] if circuit.ops[node] in COMPARISONS else ():
                if circuit.ops[side] == "parameter" and spread:
                    units[circuit.data[side]] = spread
        return units


def _spread(values: Array) -> Array:
    """A deviation that a few huge values, as ratios have, cannot inflate."""
    values = np.where(np.isnan(values).all(axis=0), 0, values)
    filled = np.where(np.isnan(values), np.nanmean(values, axis=0), values)
    low, high = np.quantile(filled, [0.01, 0.99], axis=0)
    trimmed = np.clip(filled, low, high).std(axis=0)
    return np.where(trimmed > 0, trimmed, filled.std(axis=0))
