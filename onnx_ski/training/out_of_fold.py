"""Stands in for a host's scores on the rows that it was trained on.

Copies of it start afresh, train on the other folds until their loss matches the host's, and then
answer the fold that they did not see.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import TrainingError
from onnx_ski.options import Descent, Evidence
from onnx_ski.training.examples import FOLDS, Examples
from onnx_ski.training.loop import Trainer, shuffled
from onnx_ski.training.objective import Assembly
from onnx_ski.training.operating_point import as_given, operating_point
from onnx_ski.training.trunk import Trunk
from onnx_ski.training.weights import host_weights

log = logging.getLogger("onnx_ski")

# A copy must make this share of the fall in loss from a fresh start to the host's. A worse one
# would make the host look worse than it is, and hand its say to rough rules.
_MATCHED = 0.9


def _afresh(weights: Array, random: np.random.Generator) -> Array:
    """Glorot's start for a matrix. A bias or a scale keeps only its mean."""
    if weights.ndim < 2:
        return np.full_like(weights, weights.mean())
    fans = weights.size / weights.shape[0] + weights.size / weights.shape[1]
    return (random.uniform(-1, 1, weights.shape) * np.sqrt(6 / fans)).astype(np.float32)


def as_evidence(trunk: Trunk, examples: Examples, say: float, options: Evidence) -> Examples:
    """Put out-of-fold scores in place of the host's own, if it has seen the rows."""
    if not options.get("seen"):
        return examples
    # A copy is trained as the host may have been, whatever is asked for the rules.
    given: Any = {
        name: value
        for name, value in options.items()
        if name in ("engine", "seed", "device", "progress")
    }
    try:
        return examples.with_scores(_out_of_fold(trunk, examples, given), say)
    except TrainingError as error:
        log.warning(
            "--seen needs copies of the host, and %s. So the rows count as new to it.",
            str(error).rstrip("."),
        )
        return examples


def _out_of_fold(trunk: Trunk, examples: Examples, options: Descent) -> Array:
    """Give scores for every answer, or raise with the reason why there are none."""
    if not (names := host_weights(trunk.graph, set(range(len(trunk.graph.nodes))))):
        raise TrainingError("its weights are quantised, or inside an operator")
    # A copy answers with its scores, so the objective ends there and the loss finishes them.
    bare = replace(examples, offsets=None, squash=None)
    own_scores = replace(examples, offsets=None).with_scores(examples.scores, 1).sample()
    point = operating_point(own_scores, np.zeros(0, bool), is_training=True)
    assembly = Assembly(trunk, bare, options.get("seed", 0))
    squash = examples.squash
    task = examples.task
    loss, emit = task.loss(examples.labels, examples.weights), assembly.emit
    objective = assembly.finish(
        assembly.host(dict.fromkeys(names, 1.0), {}, 0, None),
        as_given(bare, spares=False) if squash else point,
        lambda into, scores: loss(into, squash.emitted(emit, scores) if squash else scores),
    )
    if objective.is_heavy:
        raise TrainingError("it is too large to train again")
    own = point.losses(examples, replace(examples, offsets=None).logits(examples.scores)[0])[
        0
    ].mean()
    scores, random = np.empty_like(examples.scores), np.random.default_rng(options.get("seed", 0))
    for fold in np.unique(examples.folds % FOLDS):
        is_held = examples.folds % FOLDS == fold
        rows, held = np.unique(examples.owners[~is_held]), examples.part(is_held)
        start = {name: _afresh(weights, random) for name, weights in objective.weights().items()}
        run = Trainer(objective, options, len(rows), trains_host=True).search(
            f"Training copy {fold + 1} of the host", shuffled(rows), rows, start, own
        )
        if run.loss - own > (1 - _MATCHED) * (run.first_loss - own):
            raise TrainingError("copies of it do not reach its loss on these rows")
        scores[is_held] = held.pick(run.engine.evaluate(np.unique(held.owners))[1])
    return scores
