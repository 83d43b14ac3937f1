"""Trains a host's own weights under rules that act in the loss alone, so the graph gains no node."""

import logging

import numpy as np

from onnx_ski.errors import RuleError, counted
from onnx_ski.lowering.emitter import Array
from onnx_ski.lowering.standalone import conclusions
from onnx_ski.rules.program import GUARANTEES
from onnx_ski.runtime.batch import Batch
from onnx_ski.runtime.probes import crisp_probe, fuzzy_probe
from onnx_ski.surgery.patch import Patch
from onnx_ski.training import semantic
from onnx_ski.training.kill import kill_loss
from onnx_ski.training.kins import Outcome
from onnx_ski.training.loop import Trainer, hold_back, shuffled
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
    fitted, held = hold_back(labels, settings.seed)
    targets = label_matrix(patch, labels) * class_weights(patch, labels, settings)
    if unlabelled:
        feeds = {
            name: np.concatenate([values, unlabelled.feeds[name]])
            for name, values in rows.feeds.items()
        }
        rows = Batch(np.concatenate([rows.rows, unlabelled.rows]), feeds, None, {})
        targets = np.vstack([targets, np.zeros((len(unlabelled.rows), targets.shape[1]))])
    truths, draw = conclusions(patch.theory, patch.classes), shuffled(fitted)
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
            draw, held = semantic.rare_first(verdicts, len(labels), fitted, held, settings.seed)
        else:
            log.warning(
                "The labelled rows bear none of the rules out, so this is plain fine-tuning."
            )
    trial = Trial(
        Trunk(patch, rows, settings.device),
        None,
        weights_to_train(patch, "all"),
        dropout=settings.dropout or 0.0,
    )
    objective = trial.objective(_on_two_logits(loss) if patch.task == "binary" else loss, settings)
    run = Trainer(objective, settings, draw, "Training").search(held)
    return Outcome(patch.updated(*trial.parameters(run.weights)), run.engine.name, len(run.rates))


def _on_two_logits(loss: Loss) -> Loss:
    def widened(into: Feeding, logit: str) -> str:
        return loss(into, into.emit.op("Mul", logit, np.array([[0, 1]], np.float32)))

    return widened
