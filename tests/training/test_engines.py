"""Both engines give the gradients that finite differences do, ties included."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import onnx_ski
from onnx_ski import TrainingError
from onnx_ski.api.opening import open_any
from onnx_ski.data.dataset import Dataset
from onnx_ski.graph.cut import cut
from onnx_ski.graph.model import Model
from onnx_ski.training import gradients
from onnx_ski.training.design import designs
from onnx_ski.training.examples import gather
from onnx_ski.training.interpreter import GraphModule
from onnx_ski.training.kill import kill_loss
from onnx_ski.training.network import Network
from onnx_ski.training.objective import Objective
from onnx_ski.training.ort_engine import OrtEngine
from onnx_ski.training.ridge import OperatingPoint
from onnx_ski.training.semantic import semantic_loss
from onnx_ski.training.torch_engine import TorchEngine
from onnx_ski.training.trunk import Trunk
from onnx_ski.training.weights import weights_to_train
from tests.hosts import (
    EXPORTS,
    IRIS,
    IRIS_CSV,
    IRIS_LABELS,
    IRIS_RULES,
    MLP,
    dense,
    model_of,
    scores,
    weights_of,
)

ROWS = np.arange(0, 150, 13)


def finite_differences(objective, rows, most=12):
    """Central differences in float64, for a few entries of each weight."""
    module = GraphModule(objective.model, objective.rates).double()
    data = {name: values[rows] for name, values in objective.data.items()} | {
        n: m[0 * rows] for n, m in objective.noise.items()
    }
    feeds = {name: torch.tensor(values).double() for name, values in data.items()}
    found = {}
    with torch.no_grad():
        for name, weight in module.named_parameters():
            for index in np.unique(np.linspace(0, weight.numel() - 1, most).astype(int)):
                losses = []
                for step in (1e-6, -2e-6):
                    weight.view(-1)[index] += step
                    losses.append(module(**feeds)[0].mean().item())
                weight.view(-1)[index] += 1e-6
                found[name, index] = (losses[0] - losses[1]) / 2e-6
    return found


def assert_gradients_agree(objective, rows):
    on_ort = OrtEngine(objective, len(rows), "cpu").gradients(rows)
    on_torch = TorchEngine(objective, "cpu").gradients(rows)
    assert any(gradient.any() for gradient in on_ort.values())
    for name, gradient in on_ort.items():
        np.testing.assert_allclose(gradient, on_torch[name], rtol=1e-3, atol=2e-5)
    for (name, index), slope in finite_differences(objective, rows).items():
        assert on_ort[name].ravel()[index] == pytest.approx(slope, rel=2e-3, abs=5e-5)


def node(op, *inputs, out="y", **attributes):
    return helper.make_node(op, inputs, [out], **attributes)


CASES = {
    **{
        op: [node(op, "w")]
        for op in ("Identity", "Neg", "Exp", "Abs", "Relu", "LeakyRelu", "Elu", "Tanh", "Sigmoid")
    },
    **{
        op: [node(op, "w")]
        for op in ("Softplus", "Erf", "Gelu", "Softmax", "LogSoftmax", "Flatten")
    },
    **{
        op: [node(op, "x", "v", out="t"), node(op, "t", "w")]
        for op in ("Add", "Sub", "Mul", "Div", "Min", "Max")
    },
    **{op: [node("Exp", "w", out="t"), node(op, "t")] for op in ("Sqrt", "Log")},
    "Gelu tanh": [node("Gelu", "w", approximate="tanh")],
    "Sum": [node("Sum", "x", "v", "w")],
    "Pow": [node("Pow", "w", "two")],
    "Cast": [node("Cast", "w", to=1)],
    "MatMul": [node("MatMul", "w", "w")],
    **{
        f"Gemm {a}{b}": [
            node("Exp", "w", out="t"),
            node("Gemm", "t", "w", "v", transA=a, transB=b, alpha=0.5, beta=2.0),
        ]
        for a in (0, 1)
        for b in (0, 1)
    },
    "Transpose": [node("Transpose", "w")],
    "Reshape": [node("Reshape", "v", "row", out="t"), node("Mul", "x", "t")],
    "Squeeze": [
        node("Unsqueeze", "v", "first", out="t"),
        node("Squeeze", "t", "first", out="u"),
        node("Mul", "x", "u"),
    ],
    "Concat": [
        node("Concat", "x", "w", axis=-1, out="t"),
        node("Concat", "w", "x", axis=0, out="u"),
        node("MatMul", "t", "u"),
    ],
    "ReduceSum": [node("ReduceSum", "w", "first", keepdims=0, out="t"), node("Mul", "x", "t")],
    "ReduceMean": [node("ReduceMean", "w", "first", out="t"), node("Mul", "x", "t")],
    "LayerNormalization": [node("LayerNormalization", "w", "v", "v")],
    "BatchNormalization": [node("BatchNormalization", "w", "v", "v", "statistic", "statistic")],
    "Min tied": [node("Min", "w", "copy")],
    "Max tied": [node("Max", "copy", "w")],
    "Clip tied": [node("Sub", "w", "copy", out="t"), node("Clip", "t", "zero", "two")],
    "Clip": [node("Clip", "w", "zero", "two")],
}


def small_objective(nodes):
    random = np.random.default_rng(0)
    w, x, mix = random.normal(size=(3, 4, 4)).astype(np.float32)
    stored = {
        "w": w,
        "copy": w,
        "v": np.float32([0.5, -1.5, 2, 1]),
        "statistic": np.float32([1, 2, 3, 4]),
        "mix": mix,
    }
    stored |= {
        "two": np.float32(2),
        "zero": np.float32(0),
        "row": np.array([1, 4]),
        "first": np.array([0]),
        "last": np.array([1]),
    }
    ends = [
        node("Mul", "y", "mix", out="m"),
        node("Add", "m", "x", out="logits"),
        node("ReduceSum", "logits", "last", out="loss"),
        node("Identity", "loss", out="fit"),
    ]
    model = model_of(
        [*nodes, *ends], {"x": (np.float32, ["N", 4])}, {}, stored, opset=20, ir_version=9
    )
    model = cut(Model(model), ["loss", "fit", "logits"]).proto
    trained = [tensor.name for tensor in model.graph.initializer if tensor.name in ("w", "v")]
    return Objective(model, dict.fromkeys(trained, 1.0), {"x": x}, {}, None)


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_rule_agrees_with_torch_and_with_finite_differences(case):
    assert_gradients_agree(small_objective(CASES[case]), np.arange(4))


def test_every_gradient_rule_has_a_case():
    assert {n.op_type for nodes in CASES.values() for n in nodes} == gradients.RULES.keys()


def test_three_tied_inputs_share_a_gradient_evenly_in_both_engines():
    alone, tied = (
        small_objective(nodes) for nodes in (CASES["Identity"], [node("Min", "copy", "w", "copy")])
    )
    whole = OrtEngine(alone, 4, "cpu").gradients(np.arange(4))["w"]
    for engine in (OrtEngine(tied, 4, "cpu"), TorchEngine(tied, "cpu")):
        np.testing.assert_allclose(engine.gradients(np.arange(4))["w"], whole / 3, rtol=1e-6)


def iris_objective(host, scope="all", loss=None, rules=IRIS_RULES, labels=IRIS_LABELS):
    patch = open_any(onnx_ski.inject(host, rules, at="hidden1")).patch()
    # Goal weights start at exactly 1, where two kinks meet and no central difference is a slope.
    numbers = (
        patch.parameters.numbers
        * np.linspace(0.8, 0.95, len(patch.parameters.numbers), dtype="f")[:, None]
    )
    patch = patch.trained(replace(patch.parameters, numbers=numbers), {})
    rows = Dataset(patch.host, patch.theory, (IRIS, labels), {}, "required").whole()
    trunk = Trunk(patch.host, 0, rows, "cpu")
    examples = gather(patch, trunk, 0)
    if loss:
        task = SimpleNamespace(width=3, gives_values=False, loss=lambda *_: loss)
    design, point = next(designs(patch, 0, examples)), OperatingPoint(1.5, np.float32([0, 1, -1]))
    design = replace(design, prior=np.random.default_rng(0).normal(size=design.prior.shape) / 4)
    examples = replace(examples, task=task) if loss else examples
    network = Network(patch, trunk, examples, point, design, weights_to_train(patch, 0, scope))
    return network.objective(1.5, {"say": 0.5, "dropout": 0.2})


@pytest.mark.parametrize(
    "name",
    [
        "torch_legacy9_mlp",
        "torch_legacy17_tied",
        "torch_legacy13_layernorm",
        "torch_dynamo_batchnorm",
        "torch_legacy17_gelu",
        "keras_export_mlp",
        "ort_optimised_mlp",
    ],
)
def test_a_whole_objective_has_the_right_gradients(name):
    assert_gradients_agree(iris_objective(EXPORTS / f"{name}.onnx", labels=2 - IRIS_LABELS), ROWS)


def test_the_constraining_losses_have_the_right_gradients():
    random, targets = np.random.default_rng(0), np.eye(3)[IRIS_LABELS]
    assert_gradients_agree(
        iris_objective(dense(), loss=kill_loss(random.random((150, 3)), targets)), ROWS
    )
    allowed = (random.random((150, 3)) < 0.4) | (targets > 0)
    assert_gradients_agree(iris_objective(dense(), loss=semantic_loss(allowed)), ROWS)


def test_trainable_numbers_have_the_right_gradients():
    objective = iris_objective(
        dense(), "rules", rules=IRIS_RULES.read_text() + ":- trainable(class)."
    )
    found = TorchEngine(objective, "cpu").gradients(ROWS)
    assert found["objective/numbers"].any()
    for (name, index), slope in finite_differences(objective, ROWS, most=8).items():
        assert found[name].ravel()[index] == pytest.approx(slope, rel=2e-3, abs=5e-5)


def test_both_engines_take_the_same_steps():
    objective, random = iris_objective(dense(between="Tanh")), np.random.default_rng(0)
    engines = OrtEngine(objective, 16, "cpu"), TorchEngine(objective, "cpu")
    for rows, noise in random.integers(1, 150, (25, 2, 16)):
        for engine in engines:
            engine.step(rows, noise, 1e-3)
    for name, start in objective.weights().items():
        assert (np.abs(engines[0].weights()[name] - start).max() > 1e-3) == bool(
            objective.rates[name]
        )
        np.testing.assert_allclose(
            engines[0].weights()[name], engines[1].weights()[name], atol=2e-5
        )


def test_an_operator_that_no_engine_can_pass_is_named(caplog):
    host = dense(between="Shrink")
    with pytest.raises(TrainingError, match="neither engine can train through Shrink"):
        onnx_ski.finetune(host, (IRIS, IRIS_LABELS), train="all")
    with pytest.raises(TrainingError, match=r"cannot pass Softsign.*--engine torch"):
        onnx_ski.finetune(dense(between="Softsign"), (IRIS, IRIS_LABELS), train="all", engine="ort")
    assert (
        onnx_ski.inject(host, IRIS_RULES, at="hidden1", data=IRIS_CSV).training.after.accuracy > 0.9
    )
    assert "Only the output layer's new weights were trained" in caplog.text


def test_injecting_and_default_fine_tuning_never_import_torch():
    program = (
        "import sys, onnx_ski\n"
        "onnx_ski.inject(*sys.argv[1:3], at='hidden1', data=sys.argv[3])\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", program, MLP, IRIS_RULES, IRIS_CSV]).returncode == 0
    )


def test_two_torchrun_processes_give_the_weights_that_one_gives(tmp_path):
    onnx_ski.inject(dense(between="Tanh"), IRIS_RULES, tmp_path / "patched.onnx", at="hidden1")
    settings = {
        "train": "all",
        "epochs": 4,
        "batch_size": 15,
        "dropout": 0.1,
        "learning_rate": 0.003,
    }
    alone = onnx_ski.finetune(tmp_path / "patched.onnx", IRIS_CSV, engine="torch", **settings)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [
        *torchrun,
        "-m",
        "onnx_ski",
        "finetune",
        "patched.onnx",
        IRIS_CSV,
        "-o",
        "two.onnx",
        *options,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout.count("Wrote")) == (0, 1), done.stderr[-2000:]
    shared = weights_of(onnx.load(tmp_path / "two.onnx"))
    assert np.abs(shared["w1"] - weights_of(dense())["w1"]).max() > 0.01
    for name, weight in weights_of(alone).items():
        np.testing.assert_allclose(shared[name], weight, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "torch_legacy17_tied",
        "torch_dynamo_batchnorm",
        "torch_dynamo_default",
        "skl_mlp_zipmap",
        "fp16_keep_io",
    ],
)
def test_a_model_trains_in_a_users_own_loop_and_goes_back_into_its_graph(name):
    rules = IRIS_RULES.read_text() + "never(virginica) :- PetalWidth < 0.2."
    patched = onnx_ski.inject(EXPORTS / f"{name}.onnx", rules, at="hidden1")
    module, rows = onnx_ski.to_torch(patched), torch.tensor(IRIS)
    parameters, before = dict(module.named_parameters()), weights_of(patched)
    assert {"ski/hidden_weights", "ski/output_weights"} <= parameters.keys() <= before.keys()
    assert not any("guard" in name or "running" in name for name in parameters)
    optimiser = torch.optim.SGD(module.train().parameters(), lr=1e-3)
    for _ in range(3):
        optimiser.zero_grad()
        module(rows)[50:, 0].mean().backward()
        optimiser.step()
    back = onnx_ski.from_torch(module, patched)
    assert back.model.graph.node == patched.model.graph.node
    assert {
        name for name, value in weights_of(back).items() if (value != before[name]).any()
    } <= parameters.keys()
    assert weights_of(back)["ski/output_weights"].any()
    np.testing.assert_allclose(
        scores(back, IRIS), module(rows).detach(), atol=0.05 if "fp16" in name else 1e-4
    )
    assert not onnx_ski.eject(back).is_original
    assert onnx_ski.inspect(back).patch.is_trained
