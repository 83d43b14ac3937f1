"""Gradients, parameters, devices and baked batch sizes."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from onnx_ski.errors import TrainingError
from onnx_ski.training.interpreter import GraphModule, unsupported


def graph(body, inputs="x", outputs="y", weights=None):
    """Parse nodes in ONNX's text form. A weight is an array, or a shape to fill at random."""
    head = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => ({outputs})'
    model = onnx.parser.parse_model(f"{head} {{ {body} }}")
    random = np.random.default_rng(0)
    for name, value in (weights or {}).items():
        array = np.float32(random.normal(size=value)) if type(value) is tuple else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def rows(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(1))


def gradients(model, *inputs):
    tensors = [torch.tensor(values, requires_grad=True) for values in inputs]
    GraphModule(model, ())(*tensors).sum().backward()
    return [pytest.approx(tensor.grad.tolist()) for tensor in tensors]


DOTTED = {"net.0.weight": (3, 2), "/net/0/bias:0": (2,), "frozen.weight": (2, 2)}
TRAINED = ["net.0.weight", "/net/0/bias:0"]
DENSE = 'h = Gemm(x, "net.0.weight", "/net/0/bias:0") y = MatMul(h, "frozen.weight")'

NETWORKS = {
    "convolution": (
        """c = Conv<group=2, auto_pad="SAME_UPPER">(x, w)
        n = BatchNormalization(c, scale, bias, mean, var)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(n)
        a = AveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>(p)
        y = HardSwish(a)""",
        (2, 2, 5, 3),
        {"w": (2, 1, 2, 2), "scale": (2,), "bias": (2,), "mean": (2,), "var": np.float32([1, 2])},
    ),
    "recurrence": (
        """t = Transpose<perm=[1, 0, 2]>(x)
        all, h = LSTM<hidden_size=2, direction="bidirectional">(t, w, r, b)
        each, last = GRU<hidden_size=1>(h, v, s)
        y = Transpose<perm=[1, 0, 2]>(last)""",
        (2, 3, 2),
        {"w": (2, 8, 2), "r": (2, 8, 2), "b": (2, 16), "v": (1, 3, 2), "s": (1, 3, 1)},
    ),
    "attention": (
        """q = MatMul(x, w)
        scores = Einsum<equation="bik,bjk->bij">(q, x)
        p = Softmax(scores)
        mixed = MatMul(p, x)
        n = LayerNormalization(mixed, scale)
        shape = Shape(n)
        count = Gather(shape, first)
        flat = Concat<axis=0>(count, rest)
        ones = ConstantOfShape<value=float[1]{1}>(shape)
        size = Cast<to=1>(shape)
        scaled = Div(n, size)
        both = Add(scaled, ones)
        y = Reshape(both, flat)""",
        (2, 4, 3),
        {"w": (3, 3), "scale": (3,), "first": np.int64([0]), "rest": np.int64([-1])},
    ),
    "rules": (
        """t = Transpose(x)
        picked = Gather(t, pairs)
        d = Sub(picked, threshold)
        low = ReduceMin<axes=[0], keepdims=0>(d)
        high = ReduceMax<axes=[0], keepdims=0>(d)
        size = Abs(low)
        any = Max(low, high, size)
        truth = Clip(any, bottom, top)
        y = Transpose(truth)""",
        (2, 3),
        {
            "pairs": np.int64([[0, 1], [-1, 0]]),
            "threshold": (2, 2, 1),
            "bottom": np.float32(0),
            "top": np.float32(1),
        },
    ),
}


def network(name, batch=None):
    body, shape, weights = NETWORKS[name]
    model = graph(body, weights=weights)
    floats = [t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    return GraphModule(model, floats, batch), shape


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_match_finite_differences(name):
    module, shape = network(name)
    x = rows(*shape, dtype=torch.float64).requires_grad_()
    # gradcheck nudges its arguments in place, so the module sees its parameters move.
    assert torch.autograd.gradcheck(lambda x, *_: module(x), (x, *module.double().parameters()))


@pytest.mark.parametrize("operator", ["Min", "Max"])
def test_variadic_tie_is_shared_evenly(operator):
    far = 9.0 if operator == "Min" else -9.0
    pair, triple = (
        graph(f"y = {operator}(a, b)", "a, b"),
        graph(f"y = {operator}(a, b, c)", "a, b, c"),
    )
    assert gradients(pair, [1.0, 1.0], [1.0, far]) == [[0.5, 1], [0.5, 0]]
    assert gradients(triple, [1.0, 1.0], [1.0, far], [1.0, 1.0]) == [
        [1 / 3, 0.5],
        [1 / 3, 0],
        [1 / 3, 0.5],
    ]


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = ReduceMin(x)", [1.0, 2, 1, 1], [1 / 3, 0, 1 / 3, 1 / 3]),
        ("y = ReduceMax(x)", [2.0, 2, 1], [0.5, 0.5, 0]),
        ("y = Clip(x, low, high)", [-1.0, 0, 0.5, 1, 2], [0, 0.5, 1, 0.5, 0]),
        ("y = Clip<min=0.0, max=1.0>(x)", [-1.0, 0, 0.5, 1, 2], [0, 0.5, 1, 0.5, 0]),
        ("y = Relu(x)", [-1.0, 0, 1], [0, 0, 1]),
        ("y = Abs(x)", [-1.0, 0, 1], [-1, 0, 1]),
        ("y = ThresholdedRelu<alpha=1.0>(x)", [0.5, 1, 2, np.nan], [0, 0, 1, 0]),
    ],
)
def test_gradient_at_a_tie_or_kink_follows_the_convention(body, x, expected):
    model = graph(body, weights={"low": np.float32(0), "high": np.float32(1)})
    assert gradients(model, x) == [expected]


def test_parameters_and_state_have_their_onnx_names():
    module = GraphModule(graph(DENSE, weights=DOTTED), set(TRAINED))
    assert list(dict(module.named_parameters())) == list(module.state_dict()) == TRAINED
    assert list(module.weights()) == TRAINED


def test_state_round_trips_and_copies_are_independent():
    module, x = GraphModule(graph(DENSE, weights=DOTTED), TRAINED), rows(4, 3)
    twin, before = copy.deepcopy(module), module.weights()
    module(x).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert not torch.equal(twin(x), module(x))
    np.testing.assert_equal(twin.weights(), before)
    twin.load_state_dict(module.state_dict())
    assert torch.equal(twin(x), module(x))


def test_state_loads_inside_another_module_and_a_stray_key_is_refused():
    outer = torch.nn.Sequential(GraphModule(graph(DENSE, weights=DOTTED), TRAINED))
    outer.load_state_dict(outer.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*net\.1\.weight"):
        outer.load_state_dict(outer.state_dict() | {"0.net.1.weight": torch.zeros(1)})


def test_module_trains_under_distributed_data_parallel(tmp_path):
    module = GraphModule(graph(DENSE, weights=DOTTED), TRAINED)
    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(module)
        for _ in range(2):
            parallel(rows(4, 3)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_tied_weight_is_one_parameter_with_both_gradients():
    module = GraphModule(graph("h = Mul(x, w) y = Mul(h, w)", weights={"w": np.float32(3)}), ["w"])
    module(torch.tensor(1.0)).backward()
    assert [parameter.grad.item() for parameter in module.parameters()] == [6]


def test_constant_node_can_be_trained():
    model = graph("c = Constant<value_float=2.0>() n = Neg(c) y = Mul(x, n)")
    module = GraphModule(model, ["c"])
    module(torch.tensor(5.0)).backward()
    assert dict(module.named_parameters())["c"].grad == -5


def test_train_mode_keeps_stored_statistics_and_drops_nothing():
    body = """n, m, v = BatchNormalization<training_mode=1, epsilon=0.0>(x, one, zero, one, four)
        y = Dropout(n, half, on)"""
    weights = {name: np.float32([n]) for name, n in [("zero", 0), ("one", 1), ("four", 4)]}
    model = graph(body, weights=weights | {"half": np.float32(0.5), "on": np.True_})
    module, x = GraphModule(model, ["zero"]).train(), rows(16, 1)
    for _ in range(2):
        torch.testing.assert_close(module(x), (x - 1) / 2)


def test_inputs_go_by_position_or_name_and_initializers_are_not_among_them():
    model = graph("d = Sub(a, b) y = Add(d, w)", "a, w, b", "y, d", {"w": np.float32(10)})
    module, a, b = GraphModule(model, ()), torch.tensor(3.0), torch.tensor(1.0)
    assert module(a, b) == module(a, b=b) == module(b=b, a=a) == (12, 2)
    with pytest.raises(TypeError, match="a, b"):
        module(a, a=b)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("count", [1, 3, 7])
def test_baked_batch_takes_any_number_of_rows(batch, count):
    def run(target, baked):
        weights = {"target": np.int64(target), "w": (6, 2)}
        model = graph("f = Reshape(x, target) y = MatMul(f, w)", weights=weights)
        module = GraphModule(model, ["w"], baked)
        y = module(rows(count, 2, 3))
        return y, torch.autograd.grad(y.square().sum(), list(module.parameters()))

    torch.testing.assert_close(run([batch, -1], batch), run([-1, 6], None))


@pytest.mark.filterwarnings("error")  # vmap warns when it has to loop
@pytest.mark.parametrize("name", NETWORKS)
def test_baked_batch_runs_the_graph_once(name, monkeypatch):
    (baked, shape), (free, _) = network(name, batch=1), network(name)
    x, runs, run = rows(5, *shape[1:]), [], baked._run
    monkeypatch.setattr(baked, "_run", lambda *inputs: runs.append(1) or run(*inputs))
    torch.testing.assert_close(baked(x), torch.cat([free(row) for row in x.split(1)]))
    assert len(runs) == 1


def test_baked_batch_loops_when_a_size_depends_on_the_data():
    body = "n = Reshape(count, one) t = Tile(n, n) y = ReduceSum(t)"
    module = GraphModule(graph(body, "count", weights={"one": np.int64([1])}), (), batch=1)
    assert module(torch.tensor([1, 2, 3])).tolist() == [1, 4, 9]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "device",
    [
        # Meta tensors have no values, so this shows that no shape is read back from the device.
        "meta",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU"),
            ],
        ),
    ],
)
def test_module_runs_on_another_device(name, device):
    module, shape = network(name)
    x = rows(*shape, dtype=torch.float64)
    expected, y = module.double()(x), module.to(device)(x.to(device))
    assert (y.device.type, y.shape) == (device, expected.shape)
    if device != "meta":
        torch.testing.assert_close(y.cpu(), expected)


def test_casts_follow_the_module_to_another_precision():
    model = graph("h = Cast<to=10>(x) y = MatMul(h, w)", weights={"w": np.eye(2, dtype=np.float16)})
    module, x = GraphModule(model, ["w"]), rows(3, 2)
    assert module(x).dtype == torch.float16
    assert torch.equal(module.float()(x), x)


def test_unsupported_operators_are_named():
    model = graph("a = Det(x) b = Det(a) c = custom.Relu(b) y = Acos(c)")
    assert unsupported(model) == ["Acos", "Det", "Relu"]
    with pytest.raises(TrainingError, match="Acos, Det, Relu"):
        GraphModule(model, ())


@pytest.mark.parametrize(
    ("name", "message"), [("wieght", "Did you mean 'weight'"), ("index", "not floating-point")]
)
def test_only_floating_point_weights_can_be_trained(name, message):
    model = graph("y = Gather(weight, index)", weights={"weight": (2,), "index": np.int64(0)})
    with pytest.raises(TrainingError, match=message):
        GraphModule(model, [name])


def test_failure_names_its_node():
    with pytest.raises(RuntimeError, match="in the Gemm node 'h'"):
        GraphModule(graph(DENSE, weights=DOTTED), ())(rows(4, 5))
