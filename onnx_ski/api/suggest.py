"""`suggest` and `extract`: rules that put a model right, and rules that imitate it."""

import logging
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np

from onnx_ski import options
from onnx_ski.api.header import named_by_header, refuse_scrambled
from onnx_ski.api.opening import (
    ModelLike,
    RulesLike,
    Subject,
    open_any,
    refuse_overwriting_model,
    subject_of,
)
from onnx_ski.circuit.schema import Feature
from onnx_ski.data.batch import Batch
from onnx_ski.data.dataset import Dataset
from onnx_ski.data.sources import Data
from onnx_ski.errors import DataError, ModelError, SkiError
from onnx_ski.files import PathLike, refuse_overwrite, write_text
from onnx_ski.host.stems import find_stems
from onnx_ski.induction import growing, starts
from onnx_ski.induction.ensemble import Ensemble
from onnx_ski.induction.goals import Bins
from onnx_ski.induction.writing import Writer
from onnx_ski.language.context import Context
from onnx_ski.language.program import Program
from onnx_ski.options import Drawing, Evidence
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.compiling import patch_of
from onnx_ski.patch.plan import Choices
from onnx_ski.runtime.runner import take
from onnx_ski.tasks.metrics import Metrics
from onnx_ski.training.acceptance import Acceptance, Held, is_too_good
from onnx_ski.training.ridge import one_blas_thread

log = logging.getLogger("onnx_ski")


@dataclass(frozen=True)
class FoundClause:
    """`fixes` and `breaks` are out of `held_back`: the `rows` that its search did not see."""

    text: str
    weight: float
    rows: int
    held_back: int
    fixes: int
    breaks: int


@dataclass(frozen=True)
class FoundRules:
    """`text` is the rule file, and is empty if no clause helps. Then nothing is written.

    `before` and `after` are on the rows that were given. For `extract`, the labels are the model's
    answers, so an accuracy is a fidelity.
    """

    text: str
    output: str | None
    clauses: list[FoundClause]
    say: float
    rows: int
    before: Metrics
    after: Metrics
    # Whether the model is so good on the rows that they cannot show its faults.
    is_too_good: bool = False
    # The rule file that the model already holds, if the clauses are to be added to one.
    adds_to: str | None = None


def suggest(
    model: ModelLike,
    data: Data,
    output: PathLike | None = None,
    *,
    max_rules: int = 20,
    rules: RulesLike | None = None,
    **evidence: Unpack[Evidence],
) -> FoundRules:
    """Write weighted clauses that put the model's errors right. On a patched model, those to add.

    `rules` lends its declarations to a model that holds no rules.
    """
    options.check(evidence, Evidence)
    subject, rows = _read(model, data, output, max_rules, rules, evidence, needs_labels=True)
    patch = subject.patch or patch_of(subject.host, Program(), Choices(), Context(()))
    with one_blas_thread():
        start, judge, is_out_of_fold = starts.from_errors(
            patch, subject.head, rows, evidence, moves_say=not subject.patch
        )
        about = (
            f"to add to {patch.theory.source.name}"
            if subject.patch
            else "that put the model's errors right"
        )
        found = _found(subject, start, judge, max_rules, evidence, f"Rules {about}")
    return replace(
        found,
        output=write_text(found.text, output) if found.text else None,
        is_too_good=not is_out_of_fold and is_too_good(start.examples),
        adds_to=patch.theory.source.name if subject.patch else None,
    )


def extract(
    model: ModelLike,
    data: Data,
    output: PathLike | None = None,
    *,
    max_rules: int = 20,
    rules: RulesLike | None = None,
    **drawing: Unpack[Drawing],
) -> FoundRules:
    """Write weighted clauses that answer as the model does. The data need no labels."""
    options.check(drawing, Drawing)
    subject, rows = _read(model, data, output, max_rules, rules, drawing, needs_labels=False)
    subject.host.require_settled()
    predictor = Predictor(subject.host, subject.opened.model)
    answers = np.concatenate(
        [
            predictor.answer(take(rows.feeds, part))[subject.head].decisions
            for part in predictor.portions(rows.feeds)
        ]
    )
    with one_blas_thread():
        start = starts.from_answers(
            subject.host.heads[subject.head].task, answers, rows, drawing.get("seed", 0)
        )
        found = _found(subject, start, None, max_rules, drawing, "Rules that imitate the model")
    return replace(found, output=write_text(found.text, output) if found.text else None)


def _read(
    model: ModelLike,
    data: Data,
    output: PathLike | None,
    max_rules: int,
    rules: RulesLike | None,
    reading: Drawing,
    needs_labels: bool,
) -> tuple[Subject, Batch]:
    if max_rules < 1:
        raise SkiError(f"--max-rules must be above zero, not {max_rules}.")
    refuse_overwriting_model(output, model)
    subject = subject_of(open_any(model), rules, reading)
    refuse_overwrite(output, data, *subject.rules.paths)
    if needs_labels:
        subject.opened.require_original()
    host, patch = subject.host, subject.patch
    if host.heads[subject.head].has_positions:
        raise ModelError(
            "rules are found for heads with one answer for each row, "
            "and this one has an answer at each position."
        )
    named = (
        None
        if host.schema.is_named
        else named_by_header(host.graph, host.heads, subject.rules.program, data, reading)
    )
    host = (
        replace(host, schema=host.schema.renamed([f.name for f in named.schema.own_features]))
        if named and patch
        else named or host
    )
    rows = Dataset(
        host,
        patch.theory if patch else None,
        data,
        reading,
        "required" if needs_labels else "ignored",
    ).whole()
    if named and needs_labels:
        refuse_scrambled(host, rows)
    if not host.schema.is_named:
        host = replace(
            host,
            schema=host.schema.renamed([f"X{k + 1}" for k in range(len(host.schema.own_features))]),
        )
    return replace(subject, host=host), rows


def _usable(subject: Subject) -> list[Feature]:
    if not (
        features := [
            feature for feature in subject.host.schema.features if feature.name and feature.columns
        ]
    ):
        raise DataError(
            "the model has no features that a rule could read. "
            "Declare some in a file, and give it as --rules."
        )
    return features


def _found(
    subject: Subject,
    start: Ensemble,
    judge: Acceptance | None,
    most: int,
    drawing: Drawing,
    title: str,
) -> FoundRules:
    examples, head = start.examples, subject.host.heads[subject.head]
    bins = Bins(_usable(subject), take(examples.feeds, examples.owners))
    growth = growing.Growth(start, bins, most, judge, drawing.get("progress"))
    ensemble = growth.grow()
    before = Held(examples, examples.served if judge else start.logits).metrics()
    if not ensemble.bodies:
        return FoundRules("", None, [], 1.0, len(examples), before, before)

    writer = Writer(subject.host.schema, head, bins)
    say = float(f"{ensemble.say:.2g}" if not head.task.gives_values else f"{ensemble.say:.5g}")
    has_others = sum(stem.is_final for stem in find_stems(subject.host.graph)) > 1
    lines = [
        f"% {title}, from {len(examples):,} rows.",
        "",
        *writer.declarations(ensemble.bodies, say, has_others),
    ]
    clauses = []
    grains = growing.grains(ensemble)
    for found in growth.accounts(ensemble):
        column = found.body.column
        text = writer.clause(column, found.weight, grains[column], found.body)
        clauses.append(
            FoundClause(text, found.weight, found.rows, found.held_back, found.fixes, found.breaks)
        )
        lines += ["", writer.comment(found), text]
    for column, weight in growing.facts(ensemble).items():
        lines += [
            "",
            f"% All {len(examples):,} rows. It balances the others.",
            writer.clause(column, weight, grains[column]),
        ]
    if starts.is_positive(examples) and any(found.weight < 0 for found in clauses):
        lines += [
            "",
            "% The model's values are never negative, and these weights must not make them so.",
            "always(output >= 0).",
        ]
    after = Held(examples, ensemble.logits).metrics()
    return FoundRules(
        "\n".join([*lines, ""]).replace("\n\n\n", "\n\n"),
        None,
        clauses,
        say,
        len(examples),
        before,
        after,
    )
