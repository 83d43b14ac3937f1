"""What `inject --data`, `finetune` and `constrain` share: the rows, and the summary of training."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_ski.analysis.survey import Survey
from onnx_ski.api.header import refuse_scrambled
from onnx_ski.api.results import Made
from onnx_ski.data.batch import Batch
from onnx_ski.data.dataset import Dataset
from onnx_ski.data.sources import Data
from onnx_ski.language.program import Program
from onnx_ski.options import Reading
from onnx_ski.patch.build import refuse_random
from onnx_ski.patch.patch import Patch
from onnx_ski.tasks.metrics import Metrics
from onnx_ski.training.acceptance import Held, Outcome, is_too_good

log = logging.getLogger("onnx_ski")

_MOST_WARNINGS = 20


@dataclass(frozen=True)
class Lost:
    """A class whose F1 on the held-back rows fell."""

    name: str
    before: float
    after: float


@dataclass(frozen=True)
class Training:
    """`before` and `after` are measured on held-back rows that the guarantees leave open."""

    method: str
    engine: str
    rows: int
    epochs: int
    # The factor on the host's own scores, and the truths that have a weight.
    say: float
    truths: int
    host_trained: bool
    before: Metrics
    after: Metrics
    held_back: int
    lost: list[Lost]
    # Whether out-of-fold scores stood in for the host's own, as `seen` asks.
    is_out_of_fold: bool
    # Whether the host is so good on the rows that they cannot show what the rules are worth.
    is_too_good: bool
    # With several heads, the figures above are the first one's, and this has the others'.
    heads: dict[str, "Training"] = field(default_factory=dict)


@dataclass(frozen=True)
class Trained(Made):
    training: Training


def read_rows(
    patch: Patch, data: Data, reading: Reading, tests_header: bool, trains_all: bool = False
) -> Batch:
    refuse_random(patch.host.graph)
    rows = Dataset(patch.host, patch.theory, data, reading, "required").whole()
    if tests_header:
        refuse_scrambled(patch.host, rows, may_be_untrained=trains_all)
    return rows


def warn_of_rules(patch: Patch, program: Program, rows: Batch) -> None:
    survey = Survey(patch, program.declarations.ordered is not None)
    survey.add(rows)
    findings = survey.findings()
    for found in findings[:_MOST_WARNINGS]:
        log.warning("%s", found)
    if len(findings) > _MOST_WARNINGS:
        log.warning("'onnx-ski check --data' lists %s more.", len(findings) - _MOST_WARNINGS)


def summarise(method: str, outcomes: list[Outcome], rows: Batch) -> Training:
    patch, found = outcomes[-1].patch, []
    for outcome, readout in zip(outcomes, patch.parameters.readouts):
        examples = outcome.held.examples
        before, after = Held(examples, examples.served).metrics(), outcome.held.metrics()
        lost = [
            Lost(old.name, old.f1, new.f1)
            for old, new in zip(before.classes, after.classes)
            if new.f1 < old.f1
        ]
        found.append(
            Training(
                method,
                outcome.engine,
                len(rows.rows),
                outcome.epochs,
                round(readout.say, 4),
                len(readout.truths),
                patch.host_trained,
                before,
                after,
                len(np.unique(examples.owners)),
                sorted(lost, key=lambda one: one.after - one.before),
                outcome.is_out_of_fold,
                method == "rules"
                and bool(patch.theory.offered)
                and not outcome.is_out_of_fold
                and is_too_good(examples),
            )
        )
    return replace(
        found[0], heads={head.name: own for head, own in zip(patch.host.heads[1:], found[1:])}
    )
