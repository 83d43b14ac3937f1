"""Rows to try a patch on, for when there are no data."""

from collections import defaultdict

import numpy as np

from onnx_ski.circuit.circuit import COMPARISONS
from onnx_ski.circuit.schema import TEXT, Column, Feature
from onnx_ski.graph.emitter import Array
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.runner import Feeds

_ROWS, _FEW_ROWS, _WIDE = 256, 4, 10_000


def probe_rows(patch: Patch, size: int) -> Feeds:
    """Make up rows that fall on both sides of the rules' thresholds."""
    random, inputs = np.random.default_rng(0), [*patch.schema.inputs, *patch.schema.side_inputs]
    is_large = any((given.width or _WIDE) >= _WIDE for given in inputs)
    count = (
        _FEW_ROWS
        if is_large
        else max(_FEW_ROWS, min(_ROWS, 2**21 // len(patch.theory.circuit.ops)))
    )
    feeds: dict[str, Array] = {}
    for given in inputs:
        shape = (count, *(length or size for length in given.shape))
        values = random.normal(size=shape) if "float" in given.dtype else np.ones(shape)
        feeds[given.name] = (
            np.full(shape, "", object) if given.dtype == TEXT else values.astype(given.dtype)
        )
    thresholds = _thresholds(patch)
    for feature in patch.schema.features:
        for column, values in zip(feature.columns, _made_up(feature, thresholds, random, count)):
            with np.errstate(all="ignore"):
                feeds[column.tensor].reshape(count, -1)[:, column.position] = values
    return feeds


def _thresholds(patch: Patch) -> dict[Column, list[float]]:
    circuit, found = patch.theory.circuit, defaultdict(list)
    for op, args in zip(circuit.ops, circuit.args):
        for side, other in (args, args[::-1]) if op in COMPARISONS else ():
            if (constant := circuit.value(other)) is not None and abs(constant) < 1e30:
                if circuit.ops[side] == "unscaled":
                    mean, deviation = circuit.data[side]
                    side, constant = circuit.args[side][0], (constant - mean) / deviation
                if circuit.ops[side] == "column":
                    found[circuit.data[side]].append(constant)
    return found


def _made_up(
    feature: Feature, thresholds: dict[Column, list[float]], random: np.random.Generator, count: int
) -> list[Array]:
    if not feature.columns or (not feature.values and feature.columns[0].dtype == TEXT):
        return []
    if feature.values:
        picks = random.integers(len(feature.values), size=count)
        if feature.columns[0].dtype == TEXT:
            return [np.array(feature.values, object)[picks]]
        if feature.codes:
            return [np.array(feature.codes)[picks]]
        return [picks == value for value in range(feature.drops_first, len(feature.values))]
    if near := thresholds.get(feature.columns[0]):
        centres = random.choice(near, count)
        return [
            centres
            + random.choice([-0.5, -0.1, 0, 0.1, 0.5], count) * np.maximum(np.abs(centres), 1)
        ]
    return (
        [random.integers(0, 4 if "float" in feature.columns[0].dtype else 2, count)]
        if feature.name
        else []
    )
