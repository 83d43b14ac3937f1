"""Checks a patched model before it is written: ONNX's checker, then a run beside its host."""

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from onnx_ski.analysis.made_up_rows import probe_rows
from onnx_ski.analysis.witness import Witness
from onnx_ski.errors import ModelError, counted
from onnx_ski.graph.emitter import Array
from onnx_ski.graph.model import Model
from onnx_ski.graph.save import checker_fault
from onnx_ski.language.theory import GUARANTEED
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.splice import Splice
from onnx_ski.runtime.runner import agree, row_count
from onnx_ski.runtime.sessions import open_session

log = logging.getLogger("onnx_ski")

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
    """Run the host and the patched model whole, so that every output is what a user will get."""
    graph = patch.graph
    makers = [graph.producer(name) for name in graph.outputs]
    outputs = [
        n.input[0] if n and n.op_type == "ZipMap" else o for n, o in zip(makers, graph.outputs)
    ]
    host, patched = (Predictor(patch, whole, also=outputs) for whole in (graph.model, model))
    for size in _FREE_SIZES:
        feeds = probe_rows(patch, size)
        try:
            old = host.runner.run(feeds)
            break
        except ModelError as error:
            fault = error
    else:
        log.warning(
            "The patch was tried on no row, because the host rejects made-up ones: %s", fault
        )
        yield "loads in onnxruntime"
        return
    new, count = patched.runner.run(feeds), row_count(feeds)
    before, after = host.read(old, count), patched.read(new, count)
    acted = np.zeros(count, bool)
    if patch.theory.of_kind("weighted", *GUARANTEED):
        seen = Witness(patch).see(feeds)
        acted |= seen.holds[seen.witness.of_kind("weighted", *GUARANTEED)].any(axis=0)
    if patch.theory.of_kind(*GUARANTEED):
        _require(not seen.violations(after, strictly=True).any(), "breaks a guarantee")
        guarded = int(seen.holds[seen.witness.of_kind(*GUARANTEED)].any(axis=0).sum())
        yield f"guarantees kept on the {guarded} of {counted(count, 'probe row')} where one holds"
    for name in patch.head.outputs if before.decisions.ndim == 1 else ():
        if name in old and old[name].dtype.kind in "iO" and old[name].size == count:
            pairs = (before.decisions, old[name].ravel()), (after.decisions, new[name].ravel())
            is_label = _is_naming(pairs[0])
            _require(
                not is_label or _is_naming(*pairs), f"has a label '{name}' that ignores its scores"
            )
    is_finite = np.isfinite(before.values).all(axis=1)
    _require(bool(np.isfinite(after.values[is_finite]).all()), "gives NaN where the host does not")
    if patch.learned and patch.learned.calibration:
        yield f"finite on {counted(count, 'probe row')}"
    elif (same := is_finite & ~acted).any():
        is_coarse = "float16" in (patch.head.dtype, *(join.dtype for join in patch.joins))
        is_coarse |= any(node.op_type == "QuantizeLinear" for node in graph.nodes)
        for name in (name for name, values in old.items() if np.shape(values)[:1] == (count,)):
            kept = agree(
                np.asarray(new[name])[same],
                np.asarray(old[name])[same],
                0.05 if is_coarse else 1e-3,
            )
            # Rounding can tip a near tie between huge scores, so a stray row is not a fault.
            _require(kept.mean() >= 0.9, f"differs from its host in '{name}' where no rule acts")
        gap, rows = (
            np.abs(after.values - before.values)[same].max(),
            counted(int(same.sum()), "probe row"),
        )
        match = f"within {gap:.1g} of" if gap else "equal to"
        yield f"{match} the original on the {rows} where no rule acts yet"


def _is_naming(*pairs: tuple[Array, Array]) -> bool:
    """Whether each class always has the same label, and each label the same class, but for ties."""
    counts = Counter(pair for classes, labels in pairs for pair in zip(classes, labels))
    tops: list[dict[object, int]] = [{}, {}]
    for pair, count in counts.most_common():
        for top, key in zip(tops, pair):
            top.setdefault(key, count)
    return min(sum(top.values()) for top in tops) >= 0.97 * counts.total()


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ModelError(
            f"the patched model {fault}, so it was not written. Its head may end in operators "
            "that onnx-ski misreads: check --head and --task, or export the model's logits."
        )
