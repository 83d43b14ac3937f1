"""`predict`: a model's answers on data, and the clauses behind them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Unpack

import numpy as np

from onnx_ski import options
from onnx_ski.analysis.attribution import Attributor, Reason
from onnx_ski.analysis.observer import Observer
from onnx_ski.api.opening import ModelLike, RulesLike, Subject, open_any, subject_of
from onnx_ski.circuit.operations import Array
from onnx_ski.data.batch import Batch
from onnx_ski.data.dataset import Dataset
from onnx_ski.data.sources import Data
from onnx_ski.errors import ModelError, counted
from onnx_ski.host.head import Head
from onnx_ski.options import Device, Names, Reading, names_in
from onnx_ski.patch.answers import Predictor, places_of
from onnx_ski.tasks.task import NO_ANSWER, Answers, Task

log = logging.getLogger("onnx_ski")


@dataclass(frozen=True)
class Explanation:
    """`reasons` are the clauses that made the difference, and the guarantees that hold."""

    host: str
    final: str
    reasons: list[Reason]


@dataclass(frozen=True)
class Prediction:
    """One head's answers. Each array has an entry for each row, or for each position of each."""

    _task: Task = field(repr=False)
    head: str
    # Each answer's row in the file, and its position there, from 0, if the head has positions.
    rows: Array
    positions: Array | None
    # A class index (−1 where the scores are NaN), a row of labels, or a row of values.
    decisions: Array
    # A probability for each class or label, or a regression's values.
    values: Array
    explanations: list[Explanation] | None
    # The columns that `keep` names, as text, and the truth of each exposed helper.
    kept: dict[str, Array]
    exposed: dict[str, Array]
    # The answers of the model's other heads, if its rules are for several.
    others: dict[str, "Prediction"] = field(default_factory=dict)

    @property
    def task(self) -> str:
        return self._task.name

    @property
    def classes(self) -> tuple[str, ...]:
        return self._task.classes.names

    @cached_property
    def labels(self) -> list[str]:
        """Each answer in words."""
        return list(map(self._task.spell, self.decisions))


def predict(
    model: ModelLike,
    data: Data,
    *,
    explain: bool = False,
    keep: Names | None = None,
    device: Device = "cpu",
    rules: RulesLike | None = None,
    **reading: Unpack[Reading],
) -> Prediction:
    """Answer every row. `keep` names columns to carry through, such as an id.

    `rules` lends its declarations to a model that holds no rules.
    """
    return _joined(
        list(
            predict_batches(
                model, data, explain=explain, keep=keep, device=device, rules=rules, **reading
            )
        )
    )


def _joined(parts: list[Prediction]) -> Prediction:
    first, ends = parts[0], np.cumsum([len(part.rows) for part in parts])
    whole = replace(
        first,
        **{
            n: np.concatenate([getattr(p, n) for p in parts])
            for n in ("rows", "positions", "decisions")
            if getattr(first, n) is not None
        },  # type: ignore[arg-type]
        **{
            n: {
                key: np.concatenate([getattr(p, n)[key] for p in parts])
                for key in getattr(first, n)
            }
            for n in ("kept", "exposed")
        },  # type: ignore[arg-type]
        values=np.empty((ends[-1], first.values.shape[1]), first.values.dtype),
        explanations=None
        if first.explanations is None
        else [row for part in parts for row in part.explanations or ()],
        others={name: _joined([part.others[name] for part in parts]) for name in first.others},
    )
    # Each part is let go as it is copied, since a wide head's values may be most of the memory.
    for end in ends[::-1]:
        values = parts.pop().values
        whole.values[end - len(values) : end] = values
    return whole


def _prediction(
    head: Head,
    answers: Answers,
    explanations: list[Explanation] | None,
    batch: Batch,
    exposed: dict[str, Array],
) -> Prediction:
    examples, positions = places_of(answers)
    truths = {
        name: truth[(examples, positions)[: truth.ndim]]
        for name, truth in exposed.items()
        if truth.ndim == 1 or positions is not None
    }
    kept = {name: column[examples] for name, column in batch.kept.items()}
    rows, decisions, values = batch.rows[examples], answers.decisions, answers.values
    return Prediction(
        head.task, head.name, rows, positions, decisions, values, explanations, kept, truths
    )


def predict_batches(
    model: ModelLike,
    data: Data,
    *,
    explain: bool = False,
    keep: Names | None = None,
    device: Device = "cpu",
    rules: RulesLike | None = None,
    **reading: Unpack[Reading],
) -> Iterator[Prediction]:
    """Do as `predict`, a batch at a time, in memory that does not grow with the data."""
    options.check(reading, Reading)
    subject = subject_of(open_any(model), rules, reading)
    host, theory = subject.host, subject.patch.theory if subject.patch else None
    outputs = [output.name for output in subject.opened.model.proto.graph.output]
    exposed = [name for name in outputs if theory and name in theory.exposed]
    predictor = Predictor(host, subject.opened.model, device, also=exposed)
    explainer = _Explainer(subject, device) if explain else None
    unanswered, rule_count = 0, len(theory.rules) if theory and explain else 0
    for whole in Dataset(host, theory, data, reading, "ignored", names_in(keep) or ()).batches():
        for batch in map(whole.part, predictor.portions(whole.feeds, rule_count)):
            tensors = predictor.runner.run(batch.feeds)
            answers = predictor.read(tensors, batch.feeds)
            explanations = explainer.explain(batch, answers) if explainer else [None] * len(answers)
            truths = {name: tensors[name] for name in exposed}
            found = [
                _prediction(head, own, explained, batch, truths)
                for head, own, explained in zip(host.heads, answers, explanations)
            ]
            for head, own in zip(host.heads, answers):
                unanswered += int((own.decisions == NO_ANSWER).sum()) if head.task.gives_one else 0
            first = found.pop(subject.head)
            others = {} if reading.get("head") else {other.head: other for other in found}
            yield replace(first, others=others)
    if unanswered:
        log.warning(
            "The model's scores are NaN on %s, which have no answer.", counted(unanswered, "row")
        )


class _Explainer:
    def __init__(self, subject: Subject, device: Device) -> None:
        opened, patch = subject.opened, subject.patch
        if not (patch and opened.record and opened.record.undo):
            raise ModelError(f"{opened.model.name} has no injected rules to explain.")
        if patch.host_trained:
            log.warning(
                "The host's own weights were trained, so its answers are not the original's."
            )
        self.host = Predictor(patch.host, opened.require_original(), device)
        self.observer = Observer(patch.as_trained(), device)
        self.attributors = [
            Attributor(self.observer, head) for head in range(len(patch.host.heads))
        ]

    def explain(self, batch: Batch, answers: Sequence[Answers]) -> list[list[Explanation]]:
        olds, found = self.host.answer(batch.feeds), []
        seen = [self.observer.see(batch.feeds, own) for own in (olds, answers)]
        for attributor, old, new, before, after in zip(self.attributors, olds, answers, *seen):
            blamed = attributor.blame(batch.feeds, old, new, before, after) | attributor.upheld(
                after
            )
            examples, holds, spell = places_of(new)[0], after.firings.holds, attributor.task.spell
            reasons = {
                at: attributor.reasons(blamed[:, at], holds[:, at], batch, examples[at])
                for at in np.flatnonzero(blamed.any(axis=0)).tolist()
            }
            found.append(
                [
                    Explanation(spell(a), spell(b), reasons.get(at, []))
                    for at, (a, b) in enumerate(zip(old.decisions, new.decisions))
                ]
            )
        return found
