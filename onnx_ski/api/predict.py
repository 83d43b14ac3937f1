"""`predict`: a model's answers on data, and the clauses behind them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Unpack

import numpy as np

from onnx_ski.analysis.attribution import Attributor, Reason, changed_rows
from onnx_ski.analysis.witness import Witness
from onnx_ski.api.data import open_data
from onnx_ski.api.opening import ModelLike, Reading, RulesLike, open_any, patch_of, refuse_unknown
from onnx_ski.data.batch import Batch
from onnx_ski.data.sources import Data
from onnx_ski.errors import ModelError, counted
from onnx_ski.graph.emitter import Array
from onnx_ski.host.head import Task
from onnx_ski.patch.answers import NO_ANSWER, Answers, Predictor, spell
from onnx_ski.runtime.runner import take
from onnx_ski.runtime.sessions import Device

log = logging.getLogger("onnx_ski")


@dataclass(frozen=True)
class Explanation:
    """`reasons` are the clauses that made the difference, so an unchanged row has none."""

    host: str
    final: str
    reasons: list[Reason]


@dataclass(frozen=True)
class Prediction:
    task: Task
    classes: tuple[str, ...]
    # Each row's number in the file.
    rows: Array
    # A class index (−1 where the scores are NaN), a row of labels, or a row of values.
    decisions: Array
    # A probability for each class or label, or a regression's values.
    values: Array
    explanations: list[Explanation] | None

    @cached_property
    def labels(self) -> list[str]:
        """Each row's answer in words."""
        return [spell(decision, self.task, self.classes) for decision in self.decisions]


def predict(
    model: ModelLike,
    data: Data,
    *,
    explain: bool = False,
    device: Device = "cpu",
    rules: RulesLike | None = None,
    **reading: Unpack[Reading],
) -> Prediction:
    """Answer every row. `rules` lends its declarations to a model that holds no rules."""
    parts = list(
        predict_batches(model, data, explain=explain, device=device, rules=rules, **reading)
    )
    return replace(
        parts[0],
        rows=np.concatenate([part.rows for part in parts]),
        decisions=np.concatenate([part.decisions for part in parts]),
        values=np.concatenate([part.values for part in parts]),
        explanations=[row for part in parts for row in part.explanations or ()]
        if explain
        else None,
    )


def predict_batches(
    model: ModelLike,
    data: Data,
    *,
    explain: bool = False,
    device: Device = "cpu",
    rules: RulesLike | None = None,
    **reading: Unpack[Reading],
) -> Iterator[Prediction]:
    """Do as `predict`, a batch at a time, in memory that does not grow with the data."""
    refuse_unknown(reading, Reading)
    opened = open_any(model)
    patch = patch_of(opened, rules, reading)
    predictor, explainer = Predictor(patch, opened.model, device), None
    if explain:
        if not (opened.record and opened.record.undo):
            raise ModelError(f"{opened.model.name} has no injected rules to explain.")
        if opened.record.host_trained:
            log.warning(
                "The host's own weights were trained, so its answers are not the original's."
            )
        explainer = (
            Predictor(patch, opened.require_host(), device),
            Attributor(Witness(patch, device)),
        )
    unanswered = 0
    for whole in open_data(patch, data, reading, "ignored").batches():
        for part in explainer[1].witness.portions(len(whole.rows)) if explainer else [slice(None)]:
            batch = whole.part(part)
            answers = predictor.answer(batch.feeds)
            if answers.decisions.ndim == 1:
                unanswered += int((answers.decisions == NO_ANSWER).sum())
            explanations = _explained(*explainer, batch, answers) if explainer else None
            yield Prediction(
                answers.task,
                patch.classes.names,
                batch.rows,
                answers.decisions,
                answers.values,
                explanations,
            )
    if unanswered:
        log.warning(
            "The model's scores are NaN on %s, which have no answer.", counted(unanswered, "row")
        )


def _explained(
    host: Predictor, attributor: Attributor, batch: Batch, answers: Answers
) -> list[Explanation]:
    before, after = host.answer(batch.feeds).decisions, answers.decisions
    rows, reasons = np.flatnonzero(changed_rows(before, after)), {}
    if len(rows):
        blamed, holds = attributor.blame(take(batch.feeds, rows), before[rows], after[rows])
        reasons = {
            row: attributor.reasons(blamed[:, k], holds[:, k], batch, row)
            for k, row in enumerate(rows.tolist())
        }
    names = attributor.witness.patch.classes.names
    return [
        Explanation(
            spell(old, answers.task, names), spell(new, answers.task, names), reasons.get(row, [])
        )
        for row, (old, new) in enumerate(zip(before, after))
    ]
