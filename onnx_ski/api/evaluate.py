"""`evaluate`: how good a model is, and what its patch changed."""

from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Unpack

from onnx_ski.analysis.evaluation import Evaluation, evaluate_model
from onnx_ski.analysis.report import render_report
from onnx_ski.api.data import open_data
from onnx_ski.api.opening import (
    ModelLike,
    Reading,
    RulesLike,
    open_any,
    patch_of,
    refuse_overwriting_model,
    refuse_unknown,
)
from onnx_ski.circuit.schema import Names, Schema
from onnx_ski.data.sources import Data
from onnx_ski.errors import ModelError, SkiError, listing
from onnx_ski.files import PathLike, atomic_write, refuse_overwrite
from onnx_ski.graph.index import Graph
from onnx_ski.host.heads import choose_head
from onnx_ski.host.inputs import interface
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.build import Opened
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.sessions import Device


def evaluate(
    model: ModelLike,
    data: Data,
    *,
    against: ModelLike | None = None,
    report: PathLike | None = None,
    max_regressions: int | None = None,
    device: Device = "cpu",
    rules: RulesLike | None = None,
    **reading: Unpack[Reading],
) -> Evaluation:
    """Measure a model and, with `against`, the rows that it fixed and broke.

    A gate (`max_regressions`) or a `report` with no `against` compares with the model's own host.
    `rules` lends its declarations and clauses to a model that holds no rules.
    """
    refuse_unknown(reading, Reading)
    refuse_overwrite(report, data, rules)
    refuse_overwriting_model(report, model, against)
    if max_regressions is not None and max_regressions < 0:
        raise SkiError("--max-regressions must be zero or more.")
    opened, other = open_any(model), None if against is None else open_any(against)
    patch = patch_of(opened, rules, reading)
    if other and other.record and not opened.record and rules is None:
        patch = replace(
            patch, program=other.patch().program, choices=patch_of(other, None, reading).choices
        )
    is_grafted = bool(opened.record and opened.record.undo and opened.host)
    baseline = _baseline(patch, other, device) if other else None
    if (
        baseline is None
        and (report or max_regressions is not None)
        and is_grafted
        and not patch.host_trained
    ):
        baseline = Predictor(patch, replace(patch.graph.model, name="its host"), device)
    if baseline is None and max_regressions is not None:
        raise SkiError("--max-regressions needs a model to compare with. Give --against.")
    needs_labels = max_regressions is not None or not (baseline or patch.program.rules)
    dataset = open_data(patch, data, reading, "required" if needs_labels else "optional")
    evaluation = evaluate_model(
        patch, Predictor(patch, opened.model, device), dataset, baseline, device
    )
    if max_regressions is not None and evaluation.comparison:
        passed = (evaluation.comparison.broken or 0) <= max_regressions
        evaluation = replace(evaluation, max_regressions=max_regressions, passed=passed)
    if report is not None:
        page = render_report(evaluation, opened.with_parameters(patch) if is_grafted else None)
        with atomic_write(Path(report)) as file:
            file.write(page.encode())
    return evaluation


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
        (a.scaler, a.values, a.codes) == (b.scaler, b.values, b.codes)
        and names.find(a.name or "") in (None, names.find(b.name or ""))
        for a, b in pairs
    )


def _baseline(patch: Patch, other: Opened, device: Device) -> Predictor:
    """Make the other model answer the same rows, whatever it calls its inputs and outputs."""
    theirs, name = other.patch(), other.model.name
    if not other.record:
        graph = Graph(other.model)
        output = next((output for output in patch.head.outputs if output in graph.outputs), None)
        head = choose_head(graph, output, patch.choices.task, patch.classes.count)
        theirs = replace(theirs, choices=replace(theirs.choices, task=patch.task)).knowing(
            head=head
        )
    ours, known = patch.classes, theirs.classes
    is_reordered = ours.names != known.names and sorted(ours.names) == sorted(known.names)
    if known.count != ours.count or (is_reordered and (known.declared or known.own)):
        raise ModelError(
            f"{name} has the classes {listing(known.names)}, and not {listing(ours.names)}."
        )
    if other.record and not _take_alike(patch.schema, theirs.schema):
        raise ModelError(
            f"{name} orders, scales or encodes its features in another way, so the two cannot "
            "share rows. Evaluate each by itself."
        )
    fed = {given.name for given in (*patch.schema.inputs, *patch.schema.side_inputs)}
    inputs = interface(Graph(other.model), "").inputs
    if fed >= {given.name for given in inputs}:
        return Predictor(theirs, other.model, device)
    if [replace(given, name="") for given in inputs] != [
        replace(g, name="") for g in patch.schema.inputs
    ]:
        raise ModelError(
            f"{name} takes other inputs ({listing(g.name for g in inputs)}) than the model does."
        )
    return Predictor(
        theirs, other.model, device, {a.name: b.name for a, b in zip(inputs, patch.schema.inputs)}
    )
