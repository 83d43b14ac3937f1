"""Trains a host's own weights under rules that act in the loss alone, and so add no node."""

import logging
from dataclasses import replace

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.theory import GUARANTEED
from onnx_ski.circuit.truths import conclusions
from onnx_ski.constraints.diagram import TooLarge
from onnx_ski.constraints.relations import Relations
from onnx_ski.constraints.stages import Condition, compile_group
from onnx_ski.data.batch import Batch, joined
from onnx_ski.errors import RuleError, counted
from onnx_ski.limits import room_to_compile
from onnx_ski.options import Descent, Method
from onnx_ski.patch.parameters import untrained
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Plan
from onnx_ski.patch.probes import crisp_probe, fuzzy_probe
from onnx_ski.tasks.task import Feeding, Loss
from onnx_ski.training import semantic
from onnx_ski.training.acceptance import STAYS, Acceptance, Held, Outcome, knows_nothing
from onnx_ski.training.examples import Examples, gather
from onnx_ski.training.kill import kill_loss
from onnx_ski.training.loop import Trainer, shuffled
from onnx_ski.training.objective import Assembly
from onnx_ski.training.operating_point import as_given
from onnx_ski.training.semantic import Sampling
from onnx_ski.training.sum_product import relation_loss
from onnx_ski.training.trunk import Trunk
from onnx_ski.training.weights import untied, weights_to_train

log = logging.getLogger("onnx_ski")


def refuse_unfit(patch: Patch, method: Method) -> None:
    theory, (head, *others) = patch.theory, patch.host.heads
    for rule in theory.of_kind(*GUARANTEED):
        if not theory.is_relation(rule) or method == "kill":
            message = "constrain only changes weights, so it cannot keep a guarantee"
            raise theory.error(rule, message, "Use 'onnx-ski inject', which can.")
    if head.task.gives_values or head.has_positions or others:
        raise RuleError(
            "constrain needs one head that gives each row a class or labels. Use inject."
        )
    if method == "kill" and not head.task.gives_one:
        raise RuleError("KILL needs one class for each row. Use --method semantic.")
    if len(theory.schema.own_features) < len(theory.schema.features):
        raise RuleError("constrain learns rules over the model's own inputs only. Use inject.")


def constrain_host(
    patch: Patch, rows: Batch, unlabelled: Batch | None, method: Method, options: Descent
) -> Outcome:
    count, seed, free = len(rows.rows), options.get("seed", 0), untied(patch)
    if unlabelled:
        blank = np.zeros((len(unlabelled.rows), *rows.labels[0].shape[1:]), rows.labels[0].dtype)
        rows = joined([rows, replace(unlabelled, labels=[blank])], None)
    trunk = Trunk(free.host, 0, rows, options.get("device", "cpu"))
    # The rules are in the loss and not in the model, so the examples are those of the bare host.
    bare = Plan(free.host, replace(free.theory, rules=(), say=1.0), free.plan.choices)
    labelled = gather(
        Patch(bare, untrained(bare)), trunk, seed, options.get("class_weights"), count
    )
    loss, sampling = _loss(patch, labelled, rows, method, seed)

    everyone = replace(labelled, cells=np.arange(len(rows.rows)))
    assembly, point = Assembly(trunk, everyone, seed), as_given(labelled, spares=False)
    names = weights_to_train(free, 0, "all")
    objective = assembly.finish(
        assembly.host(dict.fromkeys(names, 1.0), {}, options.get("dropout") or 0, None), point, loss
    )
    fitted, held = map(np.flatnonzero, next(labelled.splits()))
    draw = sampling.draw(fitted)
    trainer = Trainer(objective, options, len(draw(np.random.default_rng(0))), trains_host=True)
    run = trainer.search("Training", draw, np.concatenate([held, sampling.held]))
    found = Held(labelled.part(held), run.logits[: len(held)])
    if not Acceptance(
        labelled, point, not (options.get("class_weights") or knows_nothing(labelled))
    ).is_harmless(found):
        log.warning(STAYS)
        return Outcome(patch, Held(labelled, labelled.served), run.engine.name)
    weights = trainer.finish(run, sampling.draw(np.arange(count)), np.arange(count)).weights
    return Outcome(free.trained(free.parameters, weights), found, run.engine.name, len(run.rates))


def _loss(
    patch: Patch, labelled: Examples, rows: Batch, method: Method, seed: int
) -> tuple[Loss, Sampling]:
    task, labels, builder = labelled.task, labelled.labels, Builder(patch.theory.circuit)
    weights = np.pad(labelled.weights, [(0, len(rows.rows) - len(labels)), (0, 0)])
    targets = task.given(rows.labels[0]) * weights
    truths = conclusions(builder, patch.theory, task.classes.count)
    sampling = Sampling(shuffled, np.zeros(0, int))
    is_covered = np.array(truths) != FALSE
    if method == "kill":
        penalties = 1 - fuzzy_probe(patch, builder.frozen(), truths, {}).read(rows.feeds).T
        return _by_class(kill_loss(penalties * is_covered, targets), task.width), sampling

    holds = crisp_probe(patch, builder, truths).read(rows.feeds).T
    losses = [task.loss(rows.labels[0], weights)]
    if not task.gives_one and (trusted := semantic.trusted_labels(holds, labels)).any():
        losses.append(task.loss(np.ones(holds.shape, np.float32), trusted))
        sampling = semantic.evenly(len(labels), len(rows.rows), seed)
    elif (
        task.gives_one
        and (verdicts := semantic.weigh_rules(holds, is_covered, labels)).is_constraining
    ):
        log.info(
            "The rules contradict some class on %s.",
            counted(int(verdicts.constrained.sum()), "row"),
        )
        losses.append(_by_class(semantic.semantic_loss(verdicts.allowed), task.width))
        sampling = semantic.rare_first(verdicts, len(labels), seed)
    if any(map(patch.theory.is_relation, patch.theory.rules)):
        losses.append(_relation_loss(patch, builder, rows))
        sampling = semantic.evenly(len(labels), len(rows.rows), seed)
    if not losses[1:]:
        log.warning("The labelled rows bear none of the rules out, so this is plain fine-tuning.")
    return lambda into, logits: into.emit.op(
        "Sum", *[loss(into, logits) for loss in losses]
    ), sampling


def _relation_loss(patch: Patch, builder: Builder, rows: Batch) -> Loss:
    task = patch.host.heads[0].task
    relations = Relations(builder, patch.theory, [task])
    with room_to_compile():
        try:
            groups = [compile_group(relations, group) for group in relations.groups()]
        except TooLarge:
            raise RuleError(
                "these rules tie too many answers together for an exact loss. Use inject."
            ) from None
    truths = list(
        {
            v.truth: None
            for stages in groups
            for stage in stages
            for v in stage.variables
            if isinstance(v, Condition)
        }
    )
    return relation_loss(
        task, groups, dict(zip(truths, crisp_probe(patch, builder, truths).read(rows.feeds)))
    )


def _by_class(loss: Loss, width: int) -> Loss:
    """Give two classes that share a logit one each."""

    def widened(into: Feeding, logit: str) -> str:
        return loss(into, into.emit.op("Mul", logit, np.array([[0, 1]], np.float32)))

    return widened if width == 1 else loss
