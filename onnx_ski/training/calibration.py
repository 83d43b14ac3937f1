"""Reads from the data how wide each fuzzy comparison should be."""

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import COMPARISONS, Array, Node
from onnx_ski.circuit.truths import unscaled_comparisons
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.runtime.runner import take
from onnx_ski.training.examples import Examples

# A comparison's width, in deviations of what it compares. Exact rules want it narrow, and
# rules of thumb want it wide, so the fit tries each.
SOFTNESS = (0.5, 0.02, 2.0)
# A spread needs few rows, and all of them would take gigabytes for a long file of rules.
_SAMPLED_NUMBERS = 2**20
# A value passes through a truth unclipped within this many times the largest that the data show.
_LEVEL_ROOM = 4
# This share at each end is left out of a spread.
_TRIMMED = 0.01


def _differences(
    patch: Patch, nodes: list[Node], examples: Examples
) -> list[tuple[list[Node], Array]]:
    """Give what each comparison's sides differ by. Those along the same axes come together."""
    builder, groups = Builder(patch.theory.circuit), dict[frozenset[str], list[Node]]()
    for node in nodes:
        groups.setdefault(builder.type(node).axes, []).append(node)
    sample, found = examples.sample(1 + _SAMPLED_NUMBERS // (1 + len(nodes))), []
    for own in groups.values():
        sides = [builder.args[node] for node in own]
        probe = crisp_probe(
            patch,
            builder,
            [
                builder.calculate("sum", *rest, builder.calculate("neg", first))
                for first, *rest in sides
            ],
            "float32",
        )
        values = (
            sample.read(probe)
            if sample.positions
            else probe.read(take(sample.feeds, sample.owners)).T
        )
        found.append((own, values.astype(np.float64)))
    return found


class Widths:
    def __init__(self, patch: Patch, examples: Examples) -> None:
        self._circuit = patch.theory.circuit
        self._groups = [
            (
                nodes,
                np.ma.masked_invalid(values),
                _spread(np.where(np.isfinite(values), values, np.nan)),
            )
            for nodes, values in _differences(patch, unscaled_comparisons(patch.theory), examples)
        ]

    def scales(self, softness: float) -> dict[Node, float]:
        found: dict[Node, float] = {}
        for nodes, values, spread in self._groups:
            ops, sizes = np.array([self._circuit.ops[node] for node in nodes]), np.ma.abs(values)
            is_whole = (values == values.round()).filled(True).all(axis=0)
            # Between whole numbers, a narrower ramp would be no different.
            widths = np.where(is_whole, np.maximum(softness * spread, 1), softness * spread)
            # Values that are often equal are names or counts, and a near miss is a miss.
            is_exact = np.isin(ops, ("equal", "differ")) & (
                is_whole | (values == 0).filled(False).any(axis=0)
            )
            widths = np.where(
                is_exact,
                np.where(is_whole, 1, np.ma.masked_equal(sizes, 0).min(axis=0).filled(1)),
                widths,
            )
            widths = np.where(ops == "level", _LEVEL_ROOM * sizes.max(axis=0).filled(0), widths)
            # Sides that never differ have no spread, and a truth must not divide by zero.
            found |= {
                node: float(f"{width:.4g}") if width > 0 else 1.0
                for node, width in zip(nodes, widths)
            }
        return found

    def steps(self, written: Array) -> Array:
        """Give each trainable number a natural step: for a threshold, its feature's spread."""
        circuit, steps = self._circuit, np.where(written == 0, 1, np.abs(written))
        for nodes, _, spreads in self._groups:
            for node, spread in zip(nodes, spreads):
                for side in circuit.args[node] if circuit.ops[node] in COMPARISONS else ():
                    if circuit.ops[side] == "parameter" and spread:
                        steps[circuit.data[side]] = spread
        return steps.astype(np.float32)


def _spread(values: Array) -> Array:
    """A deviation that a few huge values, as ratios have, cannot inflate."""
    values = np.where(np.isnan(values).all(axis=0), 0, values)
    filled = np.where(np.isnan(values), np.nanmean(values, axis=0), values)
    low, high = np.quantile(filled, [_TRIMMED, 1 - _TRIMMED], axis=0)
    trimmed = np.clip(filled, low, high).std(axis=0)
    return np.where(trimmed > 0, trimmed, filled.std(axis=0))
