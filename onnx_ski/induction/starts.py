"""Where a search starts: from a model's scores and the labels, or from nothing and its answers."""

from dataclasses import replace

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.data.batch import Batch
from onnx_ski.induction.ensemble import Ensemble
from onnx_ski.options import Evidence
from onnx_ski.patch.patch import Patch
from onnx_ski.tasks.task import NO_ANSWER, Task
from onnx_ski.training.acceptance import Acceptance, knows_nothing
from onnx_ski.training.examples import Examples, dealt, gather, require_classes, require_enough
from onnx_ski.training.network import as_served
from onnx_ski.training.operating_point import as_given, operating_point
from onnx_ski.training.out_of_fold import as_evidence
from onnx_ski.training.ridge import SAYS, OperatingPoint, pivot, unit
from onnx_ski.training.trunk import Trunk


def from_errors(
    patch: Patch, head: int, rows: Batch, options: Evidence, moves_say: bool
) -> tuple[Ensemble, Acceptance, bool]:
    """Also give the test for harm, and whether out-of-fold scores stand in for the host's."""
    trunk = Trunk(patch.host, head, rows, "cpu")
    own = require_classes(gather(patch, trunk, options.get("seed", 0)))
    evidence = as_evidence(trunk, own, patch.theory.say, options)
    examples = as_served(patch, trunk, evidence)[0]
    sample, task = examples.sample(), examples.task
    keeps_point = not knows_nothing(sample)
    point = operating_point(sample, np.zeros(0, bool)) if keeps_point else as_given(sample)
    says = SAYS if moves_say and not task.gives_values else (1.0, 1.0)
    start = Ensemble(
        examples,
        point,
        unit(replace(examples, squash=None), point),
        says,
        1.0,
        np.zeros(task.width),
    )
    return start, Acceptance(sample, point, keeps_point), evidence is not own


def from_answers(task: Task, answers: Array, rows: Batch, seed: int) -> Ensemble:
    cells = np.flatnonzero(
        answers != NO_ANSWER if task.gives_one else np.isfinite(answers).all(axis=1)
    )
    require_enough(len(cells), " that the model answers")
    labels = answers[cells] if task.gives_one else answers[cells].astype(np.float64)
    zeros = np.zeros((len(cells), task.width), np.float32)
    weights = task.weights(labels, np.ones(task.classes.count, np.float32))
    examples = Examples(
        task, zeros, zeros, None, labels, weights, cells, cells, rows.feeds, None, None
    )
    # The rules' logits are to cross the model's threshold where its answers change.
    middle = labels.mean(axis=0) if task.gives_values else pivot(examples)
    point = OperatingPoint(1.0, np.zeros(task.width) if task.gives_values else -middle)
    return Ensemble(
        replace(examples, folds=dealt(examples, seed)),
        point,
        unit(examples, point),
        (0.0, 0.0),
        0.0,
        middle,
    ).fitted()


def is_positive(examples: Examples) -> bool:
    """Whether a regression ends in an operator that keeps its values above zero."""
    squash = examples.squash
    return bool(
        squash
        and squash.op in ("Exp", "Softplus", "Sigmoid")
        and (squash.factor > 0).all()
        and (squash.offset > -1e-4 * squash.factor).all()
    )
