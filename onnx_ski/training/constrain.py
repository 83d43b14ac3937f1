"""Trains a host's own weights under rules that act in the loss alone, and so add no node."""

import logging

import numpy as np

from onnx_ski.data.batch import Batch
from onnx_ski.errors import RuleError, counted
from onnx_ski.graph.emitter import Array
from onnx_ski.language.program import GUARANTEES
from onnx_ski.lowering.standalone import conclusions
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe, fuzzy_probe
from onnx_ski.training import semantic
from onnx_ski.training.contest import Contest
from onnx_ski.training.kill import kill_loss
from onnx_ski.training.kins import Outcome
from onnx_ski.training.losses import Feeding, Loss, class_weights, cross_entropy, label_matrix
from onnx_ski.training.objective import Trunk
from onnx_ski.training.settings import Method, Settings
from onnx_ski.training.trials import Trial
from onnx_ski.training.weights import weights_to_train

log = logging.getLogger("onnx_ski")


def refuse_unfit(patch: Patch) -> None:
    for clause in [c for c in patch.program.rules if c.head.name in GUARANTEES][:1]:
        message = "constrain only changes weights, so it cannot keep a guarantee"
        raise patch.program.source.error(clause.start, message, "Use 'onnx-ski inject', which can.")
    if patch.task not in ("multiclass", "binary"):
        raise RuleError(
            f"constrain needs one class for each row, and this is a {patch.task} model. Use inject."
        )
    if patch.schema.side_inputs or patch.program.declarations.tensors:
        raise RuleError("constrain learns rules over the model's own inputs only. Use inject.")


def constrain_host(
    patch: Patch,
    rows: Batch,
    labels: Array,
    unlabelled: Batch | None,
    method: Method,
    settings: Settings,
) -> Outcome:
    targets = label_matrix(patch, labels) * class_weights(patch, labels, settings)
    if unlabelled:
        feeds = {
            name: np.concatenate([values, unlabelled.feeds[name]])
            for name, values in rows.feeds.items()
        }
        rows = Batch(np.concatenate([rows.rows, unlabelled.rows]), feeds, None, {})
        targets = np.vstack([targets, np.zeros((len(unlabelled.rows), targets.shape[1]))])
    truths, lessons = conclusions(patch.theory, patch.classes), None
    is_covered = np.array([truth != patch.theory.circuit.false for truth in truths])
    if method == "kill":
        penalties = 1 - fuzzy_probe(patch, truths, {}).read(rows.feeds)
        loss = kill_loss(penalties * is_covered, targets)
    else:
        holds = crisp_probe(patch, truths).read(rows.feeds)
        verdicts = semantic.weigh_rules(holds, is_covered, labels)
        loss = cross_entropy(targets)
        if verdicts.is_constraining:
            log.info(
                "The rules contradict some class on %s.",
                counted(int(verdicts.constrained.sum()), "row"),
            )
            loss = semantic.semantic_loss(verdicts.allowed, targets)
            lessons = semantic.rare_first(verdicts, len(labels), settings.seed)
        else:
            log.warning(
                "The labelled rows bear none of the rules out, so this is plain fine-tuning."
            )
    trunk, weights = Trunk(patch, rows, settings.device), weights_to_train(patch, "all")
    contest = Contest(
        trunk, labels, settings, _on_two_logits(loss) if patch.task == "binary" else loss, lessons
    )
    result = contest.run(Trial(trunk, None, weights, dropout=settings.dropout or 0.0), "Training")
    trained = patch.updated(*result.trial.parameters(contest.finish(result)))
    return Outcome(trained, result.run.engine.name, len(result.run.rates))


def _on_two_logits(loss: Loss) -> Loss:
    def widened(into: Feeding, logit: str) -> str:
        return loss(into, into.emit.op("Mul", logit, np.array([[0, 1]], np.float32)))

    return widened
