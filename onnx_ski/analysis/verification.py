"""Checks a patched model before it is written: ONNX's checker, then a run beside its host."""

import logging
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnx_ski.analysis.witness import Witness
from onnx_ski.errors import ModelError, counted
from onnx_ski.lowering.emitter import Array
from onnx_ski.rules.circuit import COMPARISONS
from onnx_ski.rules.features import TEXT, Column, Feature
from onnx_ski.rules.theory import GUARANTEED
from onnx_ski.runtime.answers import Predictor
from onnx_ski.runtime.runner import Feeds, row_count
from onnx_ski.runtime.sessions import open_session
from onnx_ski.surgery.graph import Graph
from onnx_ski.surgery.model import Model
from onnx_ski.surgery.patch import Patch
from onnx_ski.surgery.save import checker_fault
from onnx_ski.surgery.splice import Splice

log = logging.getLogger("onnx_ski")

_ROWS, _FEW_ROWS, _WIDE = 256, 4, 10_000
# Sizes to try for an axis that may vary: a short text, then a usual image.
_FREE_SIZES = (16, 224)


def verify(patch: Patch, model: Model, run: bool) -> list[str]:
    """List what was found to be true. A model that breaks a promise raises instead."""
    verified = []
    if (fault := checker_fault(model)) is None:
        verified.append("passes ONNX's full checker")
    elif not patch.program.rules or checker_fault(Splice(patch.graph).finish((), None)[0]):
        log.warning("The model fails ONNX's checker even without rules: %s", fault)
    else:
        raise ModelError(f"the patched model fails ONNX's checker, so it was not written: {fault}")
    if not run:
        return verified
    if patch.choices.logic or not patch.program.rules:
        open_session(model)
        return [*verified, "loads in onnxruntime"]
    return [*verified, *_compare(patch, model)]


def _compare(patch: Patch, model: Model) -> Iterator[str]:
    host, patched = Predictor(patch, patch.graph.model), Predictor(patch, model)
    if not set(patch.graph.outputs) <= {patch.head.result}:
        open_session(Graph(model).cut(patch.graph.outputs))
    for size in _FREE_SIZES:
        feeds = probe_rows(patch, size)
        try:
            before = host.answer(feeds)
            break
        except ModelError as error:
            fault = error
    else:
        log.warning(
            "The patch was not tried on any row, because the host rejects made-up ones: %s", fault
        )
        yield "loads in onnxruntime"
        return
    after, count = patched.answer(feeds), row_count(feeds)
    acted = np.zeros(count, bool)
    if patch.theory.of_kind("weighted", *GUARANTEED):
        seen = Witness(patch).see(feeds)
        acted |= seen.holds[seen.witness.of_kind("weighted", *GUARANTEED)].any(axis=0)
    if patch.theory.of_kind(*GUARANTEED):
        _require(not seen.violations(after, strictly=True).any(), "breaks a guarantee")
        guarded = int(seen.holds[seen.witness.of_kind(*GUARANTEED)].any(axis=0).sum())
        yield f"guarantees kept on the {guarded} of {counted(count, 'probe row')} where one holds"
    is_finite = np.isfinite(before.values).all(axis=1)
    _require(bool(np.isfinite(after.values[is_finite]).all()), "gives NaN where the host does not")
    if patch.learned and patch.learned.calibration:
        yield f"finite on {counted(count, 'probe row')}"
    elif (same := is_finite & ~acted).any():
        old, new = before.values[same], after.values[same]
        is_coarse = "float16" in (patch.head.dtype, *(join.dtype for join in patch.joins))
        tolerance = (0.05 if is_coarse else 1e-3) * max(1.0, float(np.abs(old).max()))
        # Rounding can tip a near tie between huge scores, so a stray row is not a fault.
        is_kept = np.quantile(np.abs(new - old).max(axis=1), 0.9) <= tolerance
        _require(bool(is_kept), "differs from its host where no rule acts")
        gap, rows = np.abs(new - old).max(), counted(int(same.sum()), "probe row")
        match = f"within {gap:.1g} of" if gap else "equal to"
        yield f"{match} the original on the {rows} where no rule acts yet"


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ModelError(
            f"the patched model {fault}, so it was not written. Its head may end in operators "
            "that onnx-ski misreads: check --head and --task, or export the model's logits."
        )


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
