"""The graft on models as real exporters wrote them."""

import numpy as np
import onnx
import pytest
from sklearn.datasets import load_digits

import onnx_ski
from onnx_ski import ModelError
from tests.hosts import (
    EXPORTS,
    IRIS,
    IRIS_EXPORTS,
    IRIS_HEADER,
    IRIS_LABELS,
    IRIS_RULES,
    MANIFEST,
    MLP,
    RANDOM_EXPORT,
    outputs,
    scores,
)


def tree(rows):
    width, length = rows[:, 3], rows[:, 2]
    low, middle, high, long = np.array([0.6, 1.5, 1.7, 4.9], rows.dtype)
    return np.where(
        width <= low, 0, np.where((width > high) | ((width <= middle) & (length > long)), 2, 1)
    )


@pytest.mark.parametrize("name", IRIS_EXPORTS)
def test_learned_rules_leave_every_output_as_it_was(name, tmp_path):
    result = onnx_ski.inject(EXPORTS / name, IRIS_RULES, tmp_path / "out.onnx", at="hidden1")
    assert result.tensor == MANIFEST[name]["first_hidden"]
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    before, after = outputs(EXPORTS / name, IRIS), outputs(tmp_path / "out.onnx", IRIS)
    assert list(after) == list(before)
    for output, values in before.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(
                after[output], values, rtol=0, atol=0.02 if "fp16" in name else 1e-5
            )
        else:
            np.testing.assert_array_equal(after[output], values)
    host, patched = onnx.load(EXPORTS / name), onnx.load(tmp_path / "out.onnx")
    assert (patched.ir_version, patched.opset_import) == (host.ir_version, host.opset_import)
    assert (patched.graph.input, patched.graph.output) == (host.graph.input, host.graph.output)
    assert patched.graph.initializer[: len(host.graph.initializer)] == list(host.graph.initializer)
    assert onnx.load(onnx_ski.eject(tmp_path / "out.onnx", tmp_path / "back.onnx").output) == host


@pytest.mark.parametrize("name", IRIS_EXPORTS)
def test_enforced_rules_decide_every_row_in_every_output(name):
    result = onnx_ski.inject(EXPORTS / name, IRIS_RULES, at="hidden1", enforce=True)
    rows = np.vstack([IRIS, np.random.default_rng(0).uniform(0, 8, (100, 4)).round(1)])
    kind = {"fp16.onnx": np.float16, "torch_legacy17_float64.onnx": np.float64}.get(
        name, np.float32
    )
    expected = tree(rows.astype(kind))
    np.testing.assert_array_equal(scores(result, rows).argmax(axis=1), expected)
    for labels in (values for values in outputs(result, rows).values() if values.ndim == 1):
        names = (
            np.array(["setosa", "versicolor", "virginica"])
            if labels.dtype == object
            else np.arange(3)
        )
        np.testing.assert_array_equal(labels, names[expected])


@pytest.mark.parametrize("name", IRIS_EXPORTS)
def test_rows_that_no_rule_touches_are_exactly_as_they_were(name):
    rules = IRIS_HEADER + "never(2) :- PetalWidth > 2.\n1.5 :: class(0) :- SepalWidth > 3.5."
    before, after = (
        outputs(EXPORTS / name, IRIS),
        outputs(onnx_ski.inject(EXPORTS / name, rules), IRIS),
    )
    untouched = (IRIS[:, 3] <= 2) & (IRIS[:, 1] <= 3.5)
    for output, values in before.items():
        np.testing.assert_array_equal(after[output][untouched], values[untouched])


@pytest.mark.parametrize("name", [name for name in MANIFEST if name != RANDOM_EXPORT])
def test_hidden_layers_are_found_as_the_exporter_wrote_them(name):
    sites = onnx_ski.inspect(EXPORTS / name).heads[0].sites
    assert (sites[0].tensor, sites[-2].tensor) == (
        MANIFEST[name]["first_hidden"],
        MANIFEST[name]["last_hidden"],
    )


@pytest.mark.parametrize(
    ("name", "at", "layer"),
    [
        ("keras_export_mlp.onnx", "sequential/hidden1/MatMul", "hidden1"),
        ("keras_export_mlp.onnx", "probs", "output"),
        ("torch_legacy17_tied.onnx", "fc1", "hidden1"),
        ("torch_legacy17_tied.onnx", "/Relu_1", "hidden2"),
        ("torch_dynamo_mlp.onnx", "2", "hidden2"),
        ("torch_dynamo_mlp.onnx", "relu", "hidden1"),
        ("torch_dynamo_mlp.onnx", "output", "output"),
        ("torch_dynamo_mlp.onnx", None, "hidden2"),
    ],
)
def test_at_takes_a_tensor_a_node_or_a_layers_own_name(name, at, layer):
    assert onnx_ski.inject(EXPORTS / name, IRIS_RULES, at=at).at == layer


def test_an_unknown_place_lists_the_usable_ones():
    with pytest.raises(
        ModelError, match=r"(?s)'hidden3'.*hidden1 \(/1/Relu_output_0\), hidden2 .*, output"
    ):
        onnx_ski.inject(MLP, IRIS_RULES, at="hidden3")


def test_a_model_with_live_dropout_is_refused():
    with pytest.raises(ModelError, match=r"random, because Dropout.*eval mode"):
        onnx_ski.inject(EXPORTS / RANDOM_EXPORT, IRIS_RULES)


@pytest.mark.parametrize("name", IRIS_EXPORTS)
@pytest.mark.parametrize("train", ["rules", "all"])
def test_every_iris_model_learns_what_only_the_rules_know(name, train):
    if train == "all" and ("int8" in name):
        train = "rules"
    relabelled = np.where(IRIS[:, 1] > 3.2, 1, IRIS_LABELS)
    patched = onnx_ski.inject(
        EXPORTS / name, IRIS_HEADER + "class(1) :- SepalWidth > 3.2.", at="hidden1"
    )
    tuned = onnx_ski.finetune(patched, (IRIS, relabelled), train=train, engine="ort", epochs=3)
    assert (scores(tuned, IRIS).argmax(axis=1) == relabelled).mean() > 0.93


def test_the_binary_and_the_regression_exports_fine_tune():
    noisy = IRIS + np.random.default_rng(0).normal(0, [0.6, 0.6, 0.6, 0.02], IRIS.shape)
    for name, rules, labels, task in (
        ("skl_binary.onnx", "class(1) :- PetalWidth > 1.7.", IRIS_LABELS // 2, None),
        (
            "skl_regressor.onnx",
            "output(0) :- PetalWidth < 0.8. output(Y) :- Y is PetalWidth.",
            IRIS_LABELS,
            "regression",
        ),
    ):
        training = onnx_ski.inject(
            EXPORTS / name, IRIS_HEADER + rules, at="hidden1", data=(noisy, labels), task=task
        ).training
        assert training.after.loss < 0.9 * training.before.loss


@pytest.mark.parametrize("name", [name for name in MANIFEST if name.startswith("digits")])
@pytest.mark.parametrize("train", ["rules", "all"])
def test_convolutional_and_recurrent_models_learn_from_a_side_input(name, train):
    digits, random = load_digits(), np.random.default_rng(0)
    images = (digits.images[:400] / 16 + random.normal(0, 0.4, (400, 8, 8))).astype(np.float32)
    data = {"input": images, "Hint": digits.target[:400], "label": digits.target[:400]}
    rules = ":- side_input(Hint).\n" + "\n".join(f"class({k}) :- Hint = {k}." for k in range(10))
    patched = onnx_ski.inject(EXPORTS / name, rules, at="hidden1")
    assert [given.name for given in patched.model.graph.input] == ["input", "Hint"]
    training = onnx_ski.finetune(patched, data, train=train, epochs=3).training
    assert training.before.accuracy < 0.9 < 0.99 < training.after.accuracy
    assert training.engine == ("ort" if train == "rules" else "torch")


@pytest.mark.parametrize(
    "name", ["fp16.onnx", "ort_int8_dynamic.onnx", "ort_int8_qdq.onnx", "ort_optimised_mlp.onnx"]
)
def test_a_converted_host_keeps_its_operators_and_weights_through_training(name):
    relabelled = np.where(IRIS[:, 1] > 3.2, 1, IRIS_LABELS)
    rules = IRIS_HEADER + "class(1) :- SepalWidth > 3.2."
    tuned = onnx_ski.inject(EXPORTS / name, rules, at="hidden1", data=(IRIS, relabelled))
    assert tuned.training.before.accuracy < 0.8 < 0.93 < tuned.training.after.accuracy
    host = onnx.load(EXPORTS / name).graph
    kept = [node.op_type for node in tuned.model.graph.node if not node.name.startswith("ski/")]
    assert kept == [node.op_type for node in host.node]
    assert tuned.model.graph.initializer[: len(host.initializer)] == list(host.initializer)
    assert any(
        t.name == "ski/hidden_weights" and any(t.raw_data) for t in tuned.model.graph.initializer
    )
