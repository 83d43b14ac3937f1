"""Faults that have been reported against other ONNX tools, and other awkward hosts."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_ski
from onnx_ski import ModelError
from tests.hosts import (
    EXPORTS,
    IRIS,
    IRIS_CLASSES,
    IRIS_HEADER,
    IRIS_LABELS,
    IRIS_RULES,
    dense,
    model_of,
    outputs,
    scores,
    softmax,
    weights_of,
)

GUARDED = IRIS_RULES.read_text() + "never(setosa) :- SepalLength > 100."


def survives(host, rules=GUARDED):
    """Inject, check, run, train and eject. Give the patched model."""
    original = host.SerializeToString()
    patched = onnx_ski.inject(host, rules, at="hidden1")
    assert host.SerializeToString() == original
    onnx.checker.check_model(patched.model, full_check=True)
    for name, values in outputs(host, IRIS).items():
        np.testing.assert_allclose(outputs(patched, IRIS)[name], values, atol=1e-5)
    tuned = onnx_ski.finetune(patched, (IRIS, IRIS_LABELS))
    assert (scores(tuned, IRIS).argmax(axis=1) == IRIS_LABELS).mean() > 0.9
    assert onnx_ski.eject(tuned).model.SerializeToString() == original
    return tuned.model


@pytest.mark.parametrize(
    ("opset", "ir_version"), [(9, 3), (9, 4), (10, 5), (11, 6), (12, 7), (18, 8), (23, 11)]
)
def test_the_opset_and_ir_version_are_not_raised_and_no_attribute_is_too_new(opset, ir_version):
    host = dense(opset=opset)
    host.ir_version = ir_version
    if ir_version < 4:
        host.graph.input.extend(
            helper.make_tensor_value_info(t.name, 1, t.dims) for t in host.graph.initializer
        )
    patched = survives(
        host, GUARDED + "\n1 :: class(setosa) :- PetalWidth + PetalLength + SepalWidth = 99."
    )
    assert (patched.ir_version, patched.opset_import) == (ir_version, host.opset_import)
    assert patched.graph.input == host.graph.input


@pytest.mark.parametrize("opset", [7, 8])
def test_an_opset_before_9_is_raised_to_it_and_put_back_by_eject(opset):
    assert survives(dense(opset=opset)).opset_import[0].version == 9


def test_metadata_and_doc_strings_stay():
    host = dense()
    helper.set_model_props(host, {"author": "someone", "threshold": "0.4"})
    host.doc_string, host.graph.doc_string, host.graph.node[2].doc_string = "model", "graph", "node"
    host.producer_name, host.model_version = "exporter", 7
    patched = survives(host)
    assert patched.metadata_props[:2] == list(host.metadata_props)
    assert (
        patched.doc_string,
        patched.graph.doc_string,
        patched.producer_name,
        patched.model_version,
    ) == ("model", "graph", "exporter", 7)
    assert "node" in {node.doc_string for node in patched.graph.node}


def test_weights_listed_as_inputs_are_not_features():
    host = onnx.load(EXPORTS / "torch_legacy13_keepinit.onnx")
    assert list(onnx_ski.inspect(host).inputs) == ["input"]
    assert survives(host).graph.input == host.graph.input


def test_unsorted_nodes_are_sorted_and_come_back_as_they_were():
    host = dense()
    host.graph.node.reverse()
    survives(host)


def test_names_do_not_clash_with_the_host_or_an_earlier_injection():
    earlier = onnx_ski.inject(dense(), GUARDED).model
    del earlier.metadata_props[:]
    patched = survives(earlier)
    names = [name for node in patched.graph.node for name in (node.name, *node.output)]
    assert len(set(names)) == len(names)


def test_a_second_injection_needs_replace():
    first = onnx_ski.inject(dense(), IRIS_RULES, enforce=True)
    with pytest.raises(ModelError, match="--replace"):
        onnx_ski.inject(first, GUARDED)
    assert (
        onnx_ski.inject(first, GUARDED, replace=True).model
        == onnx_ski.inject(dense(), GUARDED).model
    )


@pytest.mark.parametrize("tensor", ["h1", "h2"])
def test_a_hidden_tensor_that_an_if_also_reads_keeps_its_value_there(tensor):
    host = dense()
    result = helper.make_tensor_value_info("inner", 1, ["N", 8])
    branch = helper.make_graph(
        [helper.make_node("Neg", [tensor], ["inner"])], "branch", [], [result]
    )
    host.graph.initializer.append(numpy_helper.from_array(np.array(True), "flag"))
    host.graph.node.append(
        helper.make_node("If", ["flag"], ["extra"], then_branch=branch, else_branch=branch)
    )
    host.graph.output.append(helper.make_tensor_value_info("extra", 1, ["N", 8]))
    patched = onnx_ski.inject(host, GUARDED, at="hidden1", data=(IRIS, IRIS_LABELS))
    np.testing.assert_array_equal(outputs(patched, IRIS)["extra"], outputs(host, IRIS)["extra"])
    assert (outputs(patched, IRIS)["y"].argmax(axis=1) == IRIS_LABELS).mean() > 0.9
    assert onnx_ski.eject(patched).model == host


@pytest.mark.parametrize("holder", ["Constant", "Identity", "Transpose"])
def test_weights_in_constant_nodes_or_behind_other_nodes_are_found(holder):
    host, stored = dense(), []
    for name, value in weights_of(host).items():
        if holder == "Constant":
            host.graph.node.insert(
                0, helper.make_node(holder, [], [name], value=numpy_helper.from_array(value))
            )
        else:
            stored.append(
                numpy_helper.from_array(
                    value.T.copy() if holder == "Transpose" else value, f"raw_{name}"
                )
            )
            host.graph.node.insert(0, helper.make_node(holder, [f"raw_{name}"], [name]))
    del host.graph.initializer[:]
    host.graph.initializer.extend(stored)
    assert (
        sum(node.op_type == "Concat" and "graft" in node.name for node in survives(host).graph.node)
        == 4
    )
    assert onnx_ski.finetune(host, (IRIS, IRIS_LABELS), train="all").training.after.accuracy > 0.9


def test_stale_recorded_shapes_are_dropped_and_true_ones_kept():
    host = dense()
    shapes = {"z1": [1, 8], "h1": ["N", 8], "h2": ["N", 5]}
    host.graph.value_info.extend(
        helper.make_tensor_value_info(n, 1, shape) for n, shape in shapes.items()
    )
    patched = onnx_ski.inject(host, GUARDED, at="hidden1")
    onnx.checker.check_model(patched.model, full_check=True)
    assert [info.name for info in patched.model.graph.value_info] == ["h1"]
    np.testing.assert_allclose(scores(patched, IRIS), scores(dense(), IRIS), atol=1e-5)
    assert onnx_ski.eject(patched).model == host


def test_training_one_head_leaves_the_other_exactly_as_it_was(caplog):
    host = EXPORTS / "torch_dynamo_twoheads.onnx"
    patched = onnx_ski.inject(host, IRIS_RULES, at="hidden1")
    for train in ("rules", "all"):
        tuned = onnx_ski.finetune(patched, (IRIS, 2 - IRIS_LABELS), train=train)
        np.testing.assert_array_equal(outputs(tuned, IRIS)["area"], outputs(host, IRIS)["area"])
        assert tuned.training.after.accuracy > 0.9
    assert "another output or a rule depends on them" in caplog.text


def test_a_head_is_named_when_several_fit():
    host = dense()
    host.graph.node.append(helper.make_node("Gemm", ["h1", "w3"], ["other"]))
    host.graph.output.append(helper.make_tensor_value_info("other", 1, ["N", 3]))
    with pytest.raises(ModelError, match=r"several heads: y .*, other .*--head"):
        onnx_ski.inject(host, IRIS_RULES)
    after = outputs(onnx_ski.inject(host, IRIS_HEADER + "always(1).", head="other"), IRIS)
    assert (after["other"].argmax(axis=1) == 1).all()
    np.testing.assert_array_equal(after["y"], outputs(host, IRIS)["y"])


def test_logits_probabilities_and_labels_of_one_head_all_obey():
    host = dense()
    host.graph.initializer.append(numpy_helper.from_array(np.float32(2), "temperature"))
    host.graph.node.extend(
        [
            helper.make_node("Div", ["y", "temperature"], ["cooled"]),
            helper.make_node("Softmax", ["cooled"], ["p"], axis=1),
            helper.make_node("ArgMax", ["p"], ["label"], axis=1, keepdims=0),
        ]
    )
    host.graph.output.extend(
        [
            helper.make_tensor_value_info("p", 1, ["N", 3]),
            helper.make_tensor_value_info("label", 7, ["N"]),
        ]
    )
    after = outputs(onnx_ski.inject(host, IRIS_HEADER + "always(1)."), IRIS)
    assert {*after["y"].argmax(axis=1), *after["p"].argmax(axis=1), *after["label"]} == {1}


def test_averaged_probabilities_stay_probabilities():
    weights = {
        f"w{k}": np.random.default_rng(k).normal(size=(4, 3)).astype(np.float32) for k in (1, 2)
    }
    nodes = [helper.make_node("MatMul", ["x", f"w{k}"], [f"z{k}"]) for k in (1, 2)]
    nodes += [helper.make_node("Softmax", [f"z{k}"], [f"p{k}"]) for k in (1, 2)]
    nodes.append(helper.make_node("Mean", ["p1", "p2"], ["y"]))
    host = model_of(nodes, {"x": (np.float32, ["N", 4])}, {"y": (np.float32, ["N", 3])}, weights)
    after, before = (
        scores(onnx_ski.inject(host, IRIS_HEADER + "never(0) :- PetalWidth < 1."), IRIS),
        scores(host, IRIS),
    )
    np.testing.assert_allclose(after.sum(axis=1), 1, atol=1e-6)
    assert (after[:50, 0] < 1e-12).all()
    np.testing.assert_array_equal(after[50:], before[50:])


def test_a_rule_can_read_another_head_which_training_then_cannot_move():
    host = EXPORTS / "torch_dynamo_twoheads.onnx"
    rules = IRIS_RULES.read_text() + ":- tensor(Area, 'area').\nalways(setosa) :- Area > 10."
    tuned = onnx_ski.finetune(
        onnx_ski.inject(host, rules, at="hidden1"), (IRIS, IRIS_LABELS), train="all"
    )
    after = outputs(tuned, IRIS)
    is_large = after["area"][:, 0] > 10
    assert 10 < is_large.sum() < 50
    np.testing.assert_array_equal(softmax(after["logits"])[:, 1:].max(axis=1) < 1e-12, is_large)
    np.testing.assert_array_equal(after["area"], outputs(host, IRIS)["area"])


def test_a_guarantee_on_a_hidden_tensor_reads_it_as_the_host_computes_it():
    host = dense()
    rules = (
        IRIS_HEADER
        + IRIS_CLASSES
        + ":- tensor(Unit, 'h2', 1).\nclass(setosa) :- PetalWidth < 1.\n"
        + "never(virginica) :- Unit > {}."
    )
    exposed = dense()
    exposed.graph.output.append(helper.make_tensor_value_info("h2", 1, ["N", 8]))
    unit = outputs(exposed, IRIS)["h2"].std(axis=0).argmax()
    values = outputs(exposed, IRIS)["h2"][:, unit]
    rules = rules.replace("'h2', 1", f"'h2', {unit}").format(float(values.mean()))
    tuned = onnx_ski.finetune(
        onnx_ski.inject(host, rules, at="hidden1"), (IRIS, IRIS_LABELS), train="all"
    )
    np.testing.assert_array_equal(scores(tuned, IRIS)[:, 2] < -25, values > values.mean())


def test_a_rule_cannot_read_the_scores_that_it_changes():
    with pytest.raises(onnx_ski.RuleError, match="'y' is what these rules change"):
        onnx_ski.inject(dense(), ":- tensor(Top, y). never(0) :- Top > 1.")


def test_a_batch_size_baked_into_a_reshape_is_no_obstacle():
    host = dense()
    for value in (host.graph.input[0], host.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    host.graph.initializer.append(numpy_helper.from_array(np.array([1, -1]), "shape"))
    host.graph.node.insert(4, helper.make_node("Reshape", ["h2"], ["flat"]))
    host.graph.node[4].input.append("shape")
    host.graph.node[5].input[0] = "flat"
    survives(host)
    assert onnx_ski.finetune(host, (IRIS, IRIS_LABELS), train="all").training.after.accuracy > 0.9


def test_a_batch_size_that_cannot_be_freed_trains_on_torch():
    host = dense()
    for value in (host.graph.input[0], host.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    host.graph.initializer.extend(
        numpy_helper.from_array(np.array(v), n) for n, v in (("line", [8]), ("row", [1, 8]))
    )
    host.graph.node.insert(4, helper.make_node("Reshape", ["h2", "line"], ["vector"]))
    host.graph.node.insert(5, helper.make_node("Reshape", ["vector", "row"], ["flat"]))
    host.graph.node[6].input[0] = "flat"
    training = onnx_ski.finetune(
        host, (IRIS, IRIS_LABELS), train="all", epochs=40, learning_rate=0.02
    ).training
    assert (training.engine, training.after.accuracy > 0.9) == ("torch", True)
