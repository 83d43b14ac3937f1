"""`evaluate`: how good a model is, and what its patch changed."""

from dataclasses import replace
from itertools import accumulate
from typing import Unpack

from onnx_ski import options
from onnx_ski.analysis.evaluation import Baseline, Evaluation, Evaluator
from onnx_ski.analysis.report import render_report
from onnx_ski.api.opening import (
    ModelLike,
    RulesLike,
    Subject,
    open_any,
    refuse_overwriting_model,
    subject_of,
)
from onnx_ski.circuit.schema import Names, Schema
from onnx_ski.circuit.theory import GUARANTEED
from onnx_ski.data.dataset import Dataset
from onnx_ski.data.sources import Data
from onnx_ski.errors import ModelError, SkiError, listing
from onnx_ski.files import PathLike, refuse_overwrite, write_text
from onnx_ski.graph.index import Graph
from onnx_ski.host.asked import Asked
from onnx_ski.host.heads import choose_head
from onnx_ski.host.host import Host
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

    baseline = _baseline(host, other, device) if other else None
    if (
        not other
        and (report or is_gated)
        and opened.is_grafted
        and patch
        and not patch.host_trained
    ):
        baseline = Baseline(Predictor(host, replace(host.graph.model, name="its host"), device))
    is_guarded = bool(patch and patch.theory.of_kind(*GUARANTEED))
    if (
        is_gated
        and not baseline
        and not (is_guarded and (rules is not None or not opened.original))
    ):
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
    if (
        interface(graph).inputs
        != interface(
            theirs.host.graph, without=[g.name for g in theirs.theory.schema.side_inputs]
        ).inputs
    ):
        return None
    plan = Plan(
        _alike(theirs.host, graph), replace(theirs.as_trained().theory, offered=()), Choices()
    )
    return Patch(plan, untrained(plan))


def _alike(host: Host, graph: Graph) -> Host:
    """Read another model's heads as those of `host`, whatever it calls its outputs."""
    heads = []
    for head in host.heads:
        task, output = (
            head.task,
            next((output for output in head.outputs if output in graph.outputs), None),
        )
        asked = Asked(
            output,
            task.name if head.is_settled else None,
            task.classes.names,
            (1 if head.scores.axes.is_first else -1) if head.has_positions else None,
        )
        found = choose_head(graph, asked)
        if getattr(task, "threshold", 0.5) != 0.5 and not found.decision:
            found = choose_head(graph, asked._replace(threshold=getattr(task, "threshold")))  # noqa: B009
        heads.append(
            replace(
                found,
                task=replace(
                    found.task, classes=replace(found.task.classes, declared=task.classes.declared)
                ),
            )
        )
    return Host(graph, tuple(heads), host.schema)


def _take_alike(ours: Schema, theirs: Schema) -> bool:
    """Whether two models mean the same by each input column that both describe."""
    described = [
        {place: f for place, f in zip(accumulate(len(f.columns) for f in own), own) if f.name}
        for own in (ours.own_features, theirs.own_features)
    ]
    pairs = [
        (described[0][place], described[1][place])
        for place in described[0].keys() & described[1].keys()
    ]
    names = Names(feature.name for feature in theirs.own_features)
    return all(
        (a.is_text or (a.scaler, a.values, a.codes) == (b.scaler, b.values, b.codes))
        and names.find(a.name or "") in (None, names.find(b.name or ""))
        for a, b in pairs
    )


def _baseline(host: Host, other: Opened, device: Device) -> Baseline:
    """Make the other model answer the same rows, whatever it calls its inputs and outputs."""
    patch, name = other.patch(), other.model.name
    is_same_heads = patch and [head.name for head in patch.host.heads] == [
        head.name for head in host.heads
    ]
    patch = (
        patch
        if is_same_heads or (patch and len(host.heads) == len(patch.host.heads) == 1)
        else None
    )
    theirs = patch.host if patch else _alike(host, Graph(other.model))
    for ours, known in ((a.task.classes, b.task.classes) for a, b in zip(host.heads, theirs.heads)):
        names = known.own or known.names
        is_reordered = any(
            mine != names and sorted(mine) == sorted(names) for mine in (ours.names, ours.own or ())
        )
        if known.count != ours.count or (is_reordered and (known.declared or known.own)):
            raise ModelError(
                f"{name} has the classes {listing(names)}, and not {listing(ours.names)}."
            )
    if patch and not _take_alike(host.schema, theirs.schema):
        raise ModelError(
            f"{name} orders, scales or encodes its features in another way, so the two cannot "
            "share rows. Evaluate each by itself."
        )
    inputs = interface(Graph(other.model)).inputs
    if {given.name for given in host.schema.fed} >= {given.name for given in inputs}:
        is_comparable = patch and other.record and other.record.undo
        return Baseline(
            Predictor(theirs, other.model, device),
            patch.as_trained() if patch and is_comparable else None,
        )
    if [replace(given, name="") for given in inputs] != [
        replace(g, name="") for g in host.schema.inputs
    ]:
        raise ModelError(
            f"{name} takes other inputs ({listing(g.name for g in inputs)}) than the model does."
        )
    return Baseline(
        Predictor(
            theirs,
            other.model,
            device,
            {a.name: b.name for a, b in zip(inputs, host.schema.inputs)},
        )
    )
