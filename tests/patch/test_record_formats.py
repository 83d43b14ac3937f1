"""Models that releases wrote open whole. The fixtures are never made again."""

import json
from dataclasses import replace
from graphlib import TopologicalSorter

import numpy as np
import onnx
import pytest

import onnx_ski
from onnx_ski.api.opening import open_any
from onnx_ski.circuit import codec
from onnx_ski.data.dataset import Dataset
from onnx_ski.language import compiler
from onnx_ski.patch import compiling
from onnx_ski.patch.build import build
from tests.hosts import IRIS, IRIS_CSV, IRIS_RULES, ROOT, dense, scores, served

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("format-*/*/patched.onnx"))
each_fixture = pytest.mark.parametrize(
    "path", FIXTURES, ids=lambda path: f"{path.parts[-3]}/{path.parts[-2]}"
)


def data_of(path):
    (data,) = path.parent.glob("data.*")
    return data


def assert_same_function(path, first, second, tolerance):
    patch = open_any(path).patch()
    feeds = Dataset(patch.host, patch.theory, data_of(path), {}, "optional").whole().feeds
    found = [onnx_ski.predict(model, data_of(path)) for model in (first, second)]
    np.testing.assert_allclose(found[0].values, found[1].values, atol=tolerance, rtol=tolerance)
    assert served(first, **feeds).keys() == served(second, **feeds).keys()


@each_fixture
def test_it_inspects_and_evaluates_with_no_guarantee_broken(path):
    summary, evaluation = (onnx_ski.inspect(path).patch, onnx_ski.evaluate(path, data_of(path)))
    assert len(summary.clauses) == len(evaluation.clauses) > 0
    assert evaluation.passed is not False
    assert onnx_ski.rules(path).text


@each_fixture
def test_the_record_and_weights_rebuild_the_same_function(path):
    assert_same_function(path, path, build(open_any(path).patch()).model.whole(), 1e-4)


@each_fixture
def test_it_fine_tunes_on_from_its_weights(path):
    patch = open_any(path).patch()
    if patch.plan.choices.logic != "kbann" and not patch.parameters.has_weight:
        pytest.skip("it has no trained weights")
    tuned = onnx_ski.finetune(path, data_of(path), epochs=1, learning_rate=1e-9)
    assert tuned.training.epochs == 1
    assert_same_function(path, path, tuned, 1e-3)


@each_fixture
def test_it_ejects_to_its_host(path):
    if not path.with_name("host.onnx").exists():
        pytest.skip("it has no host of its own")
    assert onnx_ski.eject(path).model == onnx.load(path.with_name("host.onnx"))


def test_the_first_fixture_keeps_its_guarantee_through_training():
    path = ROOT / "tests" / "fixtures" / "format-1.onnx"
    tuned = onnx_ski.finetune(path, IRIS_CSV, train="all", epochs=3)
    assert onnx_ski.evaluate(tuned, IRIS_CSV).metrics.accuracy > 0.95
    assert scores(tuned, [[5.0, 2.0, 1.4, 0.2]]).argmax() != 0
    assert onnx_ski.eject(path).model == dense()


RULES = (
    IRIS_RULES.read_text()
    + "class(virginica) :- PetalLength > 5, SepalWidth < 3.\nnever(setosa) :- PetalWidth > 1."
)


def shuffled(theory, seed):
    """Put a theory's nodes, and the truths that it offers, in another valid order."""
    random, order = np.random.default_rng(seed), [0, 1]
    sorter = TopologicalSorter(dict(enumerate(theory.circuit.args)))
    sorter.prepare()
    while sorter.is_active():
        ready = sorter.get_ready()
        order += [int(node) for node in random.permutation(ready) if node > 1]
        sorter.done(*ready)
    theory = codec.in_order(theory, order)
    return replace(
        theory, offered=tuple(theory.offered[k] for k in random.permutation(len(theory.offered)))
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_saved_model_does_not_depend_on_the_compilers_order_of_nodes(monkeypatch, seed):
    usual = onnx_ski.inject(dense(), RULES, at="hidden1", data=IRIS_CSV)
    monkeypatch.setattr(
        compiling,
        "compile_program",
        lambda *given: shuffled(compiler.compile_program(*given), seed),
    )
    other = onnx_ski.inject(dense(), RULES, at="hidden1", data=IRIS_CSV)
    assert list(onnx_ski.inspect(other).patch.weights) != list(
        onnx_ski.inspect(usual).patch.weights
    )
    for model in (usual, other):
        np.testing.assert_allclose(
            scores(build(open_any(model).patch()).model.whole(), IRIS),
            scores(model, IRIS),
            atol=1e-5,
        )
        monkeypatch.undo()


def test_each_part_of_the_record_is_read_without_the_others():
    patched = onnx_ski.inject(dense(), RULES, data=IRIS_CSV).model
    undo, text, _ = patched.metadata_props
    assert json.loads(text.value)["text"] == RULES
    del patched.metadata_props[1:]
    assert onnx_ski.eject(patched).model == dense()
    with pytest.raises(onnx_ski.ModelError, match="damaged"):
        onnx_ski.inspect(patched)
    assert json.loads(undo.value)["format"] == 2
