"""`evaluate`: how good a model is, and what its patch changed."""

from dataclasses import replace
from typing import Unpack

from onnx_ski import options
from onnx_ski.analysis.baseline import Baseline, baseline_of, read_alike
from onnx_ski.analysis.evaluation import Evaluation, Evaluator
from onnx_ski.analysis.report import render_report
from onnx_ski.api.opening import (
    ModelLike,
    RulesLike,
    Subject,
    open_any,
    refuse_overwriting_model,
    subject_of,
)
from onnx_ski.circuit.theory import GUARANTEED
from onnx_ski.data.dataset import Dataset
from onnx_ski.data.sources import Data
from onnx_ski.errors import SkiError
from onnx_ski.files import PathLike, refuse_overwrite, write_text
from onnx_ski.host.inputs import interface
from onnx_ski.options import Device, Reading
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.compiling import patch_of
from onnx_ski.patch.opening import Opened
from onnx_ski.patch.parameters import untrained
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices, Plan


def evaluate(
    model: ModelLike,
    data: Data,
    *,
    against: ModelLike | None = None,
    report: PathLike | None = None,
    max_regressions: int | None = None,
    by: str | None = None,
    device: Device = "cpu",
    rules: RulesLike | None = None,
    **reading: Unpack[Reading],
) -> Evaluation:
    """Measure a model and, with `against`, the rows that it fixed and broke.

    A gate (`max_regressions`) or a `report` with no `against` compares with the model's own host.
    `by` names a column whose groups are compared. `rules` lends its declarations and clauses to a
    model that holds no rules.
    """
    options.check(reading, Reading)
    refuse_overwriting_model(report, model, against)
    if max_regressions is not None and max_regressions < 0:
        raise SkiError("--max-regressions must be zero or more.")
    opened, other = open_any(model), None if against is None else open_any(against)
    subject, is_gated = subject_of(opened, rules, reading), max_regressions is not None
    refuse_overwrite(report, data, *subject.rules.paths)
    patch = _rules_to_count(subject, other, reading)
    host = patch.host if patch else subject.host

    baseline = baseline_of(host, other, device) if other else None
    keeps_its_host = opened.is_grafted and patch and not patch.host_trained
    if not other and (report or is_gated) and keeps_its_host:
        baseline = Baseline(Predictor(host, replace(host.graph.model, name="its host"), device))
    is_guarded = bool(patch and patch.theory.of_kind(*GUARANTEED))
    has_no_host_to_compare = rules is not None or not opened.original
    if is_gated and not baseline and not (is_guarded and has_no_host_to_compare):
        raise SkiError("--max-regressions needs a model to compare with. Give --against.")

    needs_labels = (is_gated and baseline) or not (baseline or by or (patch and patch.theory.rules))
    dataset = Dataset(
        host,
        patch.theory if patch else None,
        data,
        reading,
        "required" if needs_labels else "optional",
        [by] if by else [],
    )
    evaluation = Evaluator(
        Predictor(host, opened.model, device), patch, baseline, subject.head, by, device
    ).run(dataset)
    if is_gated:
        broken = evaluation.comparison.broken if evaluation.comparison else 0
        evaluation = replace(
            evaluation,
            max_regressions=max_regressions,
            passed=(broken or 0) <= (max_regressions or 0),
        )
    # A compiled model's truths are no answers, so it promises nothing of those.
    if evaluation.violations and (is_gated or (opened.record and opened.record.undo)):
        evaluation = replace(evaluation, passed=False)
    if report is not None:
        write_text(render_report(evaluation, patch if opened.is_grafted else None), report)
    return evaluation


def _rules_to_count(subject: Subject, other: Opened | None, reading: Reading) -> Patch | None:
    """Give the model's own rules, or else those of `--rules`, or else those of the other model."""
    program = subject.rules.program
    if subject.patch:
        return subject.patch.as_trained()
    if program.has_rules:
        return patch_of(subject.host, program, Choices(), subject.rules.context)
    if not (other and other.record) or program.source.text:
        return None
    theirs, graph = subject_of(other, None, reading).patch, subject.host.graph
    assert theirs
    sides = [given.name for given in theirs.theory.schema.side_inputs]
    if interface(graph).inputs != interface(theirs.host.graph, without=sides).inputs:
        return None
    plan = Plan(
        read_alike(theirs.host, graph), replace(theirs.as_trained().theory, offered=()), Choices()
    )
    return Patch(plan, untrained(plan))
