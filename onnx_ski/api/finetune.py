"""`finetune`: train a patched model on data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Unpack

from onnx_ski.analysis.findings import Survey
from onnx_ski.analysis.metrics import Metrics, Tally
from onnx_ski.analysis.verification import verify as verify_model
from onnx_ski.api.data import named_by_header, open_data, refuse_scrambled
from onnx_ski.api.opening import ModelLike, Reading, RulesLike, open_any, patch_of, refuse_unknown
from onnx_ski.api.results import Made, written
from onnx_ski.data.batch import Batch
from onnx_ski.data.sources import Data
from onnx_ski.errors import DataError, TrainingError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.emitter import Array
from onnx_ski.graph.model import Model
from onnx_ski.language.program import Program
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.build import build, refuse_random
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.sessions import Device, require_cuda
from onnx_ski.training.engine import is_first_process
from onnx_ski.training.kins import Outcome, finetune_patch
from onnx_ski.training.settings import EngineName, Progress, Scope, Settings

log = logging.getLogger("onnx_ski")

_MOST_WARNINGS = 20


class Tuning(Reading, total=False):
    """How to train. Whatever is left out is chosen from the data."""

    engine: EngineName
    epochs: int | None
    seed: int
    learning_rate: float | None
    batch_size: int | None
    dropout: float | None
    class_weights: Literal["balanced"] | Mapping[str, float] | None
    device: Device
    progress: Progress | None


@dataclass(frozen=True)
class Training:
    """`before` and `after` are measured on the training rows, so judge a model with `evaluate`."""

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


@dataclass(frozen=True)
class Trained(Made):
    training: Training


def finetune(
    model: ModelLike,
    data: Data,
    output: PathLike | None = None,
    *,
    train: Scope | None = None,
    say: float | None = None,
    rules: RulesLike | None = None,
    verify: bool = True,
    **tuning: Unpack[Tuning],
) -> Trained:
    """Train the new weights (`train="rules"`), all after `at` ("head"), or every weight ("all").

    The default is "rules", but for a KBANN, which is nothing but weights. `say` fixes the factor
    on the host's scores. `rules` lends its declarations to a model that holds no rules.
    """
    refuse_overwrite(output, data, rules)
    settings, opened = settings_from(tuning, say), open_any(model)
    opened.require_host()
    patch = patch_of(opened, rules, tuning)
    if patch.choices.logic in ("fuzzy", "crisp"):
        raise TrainingError(
            "a compiled model has no weights. Compile with --logic kbann to train one."
        )
    scope = train or ("all" if patch.choices.logic else "rules")
    if opened.record is None:
        patch = replace(patch, program=Program(patch.program.source, patch.program.declarations))
    patch = opened.with_parameters(patch)
    if patch.learned and not patch.learned.is_trained and not opened.record.choices.positional:  # type: ignore[union-attr]
        # Nothing has been learned under a binding by position, so names may still replace it.
        patch = replace(patch, choices=replace(patch.choices, positional=False), learned=None)
    patch, rows, labels = read_rows(patch, data, tuning, scope == "all")
    outcome = finetune_patch(patch, rows, labels, scope, settings)
    tuned = build(outcome.patch)
    verified = verify_model(outcome.patch, tuned, verify)
    training = summarise(scope, outcome, rows, labels, build(patch), tuned, settings.device)
    return Trained(
        tuned, written(tuned, output if is_first_process() else None), verified, training
    )


def settings_from(tuning: Tuning, say: float | None = None) -> Settings:
    refuse_unknown(tuning, Tuning)
    given: dict[str, Any] = {
        f.name: dict(tuning)[f.name] for f in fields(Settings) if f.name in tuning
    }
    settings = Settings(say=say, **given)
    if settings.device == "cuda":
        require_cuda()
    return settings


def read_rows(
    patch: Patch, data: Data, reading: Reading, trains_all: bool
) -> tuple[Patch, Batch, Array]:
    """Read the training rows. The patch comes back with the header's names if it had none."""
    refuse_random(patch.graph)
    is_bound = bool(patch.choices.logic or (patch.learned and patch.learned.is_trained))
    named = None if is_bound else named_by_header(patch, data, reading)
    patch = named or patch
    rows = open_data(patch, data, reading, "required").whole()
    if rows.labels is None:
        raise DataError("training needs labels.")
    if named and not trains_all:
        refuse_scrambled(patch, rows)
    return patch, rows, rows.labels


def warn_of_rules(patch: Patch, rows: Batch) -> None:
    survey = Survey(patch)
    survey.add(rows)
    findings = survey.findings()
    for found in findings[:_MOST_WARNINGS]:
        log.warning("%s", found)
    if len(findings) > _MOST_WARNINGS:
        log.warning("'onnx-ski check --data' lists %s more.", len(findings) - _MOST_WARNINGS)


def train_new_patch(
    patch: Patch, data: Data, reading: Reading, seed: int, progress: Progress | None
) -> tuple[Patch, Training]:
    """What `inject --data` adds to `inject`."""
    patch, rows, labels = read_rows(patch, data, reading, trains_all=False)
    build(patch)  # A rule that does not fit should fail before training, not after.
    warn_of_rules(patch, rows)
    outcome = Outcome(patch, "none", 0)
    if patch.offered:
        outcome = finetune_patch(
            patch, rows, labels, "rules", Settings(seed=seed, progress=progress)
        )
    return outcome.patch, summarise(
        "rules", outcome, rows, labels, patch.graph.model, build(outcome.patch), "cpu"
    )


def summarise(
    method: str,
    outcome: Outcome,
    rows: Batch,
    labels: Array,
    before: Model,
    after: Model,
    device: Device,
) -> Training:
    patch, metrics = outcome.patch, []
    for model in (before, after):
        tally = Tally(patch.task, patch.classes.names)
        tally.add(Predictor(patch, model, device).answer(rows.feeds), labels)
        metrics.append(tally.metrics())
    learned = patch.learned
    truths = len(patch.truths(learned.calibration)) if learned else 0
    say = round(learned.say, 4) if learned else 1.0
    return Training(
        method,
        outcome.engine,
        len(labels),
        outcome.epochs,
        say,
        truths,
        patch.host_trained,
        *metrics,
    )
