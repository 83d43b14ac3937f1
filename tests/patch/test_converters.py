"""Guarantees survive what deployment does to a model."""

import numpy as np
import onnx
import pytest

import onnx_ski
from tests.constraints.test_sequences import BIO, tagger
from tests.hosts import dense, served, session

ROWS = (np.random.default_rng(0).integers(-12, 13, (300, 4)) / 4).astype(np.float32)
A, B, C, D = ROWS.T
FEATURES = ":- features([A, B, C, D]).\n"
CLASSES = (
    FEATURES + "never(0) :- A > 0.5.\nalways(1) :- B < -1, C >= 0.\nalways(2) :- D = 1.\n"
    "class(0) :- C > 1.\n1 :: class(2) :- A < 0."
)


def classes_obey(y):
    best, forced = y.argmax(axis=1), (B < -1) & (C >= 0)
    return (
        (best[A > 0.5] != 0).all()
        and (best[forced] == 1).all()
        and (best[(D == 1) & ~forced] == 2).all()
    )


PATCHES = {
    "logits": (dense(), CLASSES, classes_obey),
    "softmax": (dense(last="Softmax"), CLASSES, classes_obey),
    "log-softmax": (dense(last="LogSoftmax"), CLASSES, classes_obey),
    "sigmoid": (
        dense((4, 8, 1), "Sigmoid"),
        FEATURES + "never(1) :- A > 0.5.\nalways(1) :- A < -1.",
        lambda y: (y[A > 0.5] < 1e-3).all() and (y[A < -1] > 0.999).all(),
    ),
    "bounds": (
        dense((4, 8, 1)),
        FEATURES + "always(output >= 0.25) :- A > 0.\nalways(output =< B) :- A < 0.",
        lambda y: (y[A > 0] >= 0.25).all() and (y[A < 0, 0] <= B[A < 0]).all(),
    ),
    "labels": (
        dense(last="Sigmoid"),
        FEATURES + "always(0) :- predicted(1).\nnever(2) :- predicted(0), A > 0.",
        lambda y: (
            ((y[:, 0] > 0.5) >= (y[:, 1] > 0.5)).all()
            and not ((y[:, 2] > 0.5) & (y[:, 0] > 0.5) & (A > 0)).any()
        ),
    ),
    "tree": (
        dense(last="Sigmoid"),
        "always(0) :- predicted(1).\nalways(0) :- predicted(2).",
        lambda y: ((y[:, :1] > 0.5) >= (y > 0.5)).all(),
    ),
    "ordering": (
        dense(),
        ":- outputs([L, M, H]).\nalways(L =< M).\nalways(M =< H).",
        lambda y: (np.diff(y) >= 0).all(),
    ),
    "sum": (
        dense(),
        ":- outputs([L, M, H]).\nalways(L + M = H).",
        lambda y: np.allclose(y[:, 0] + y[:, 1], y[:, 2], atol=0.01),
    ),
    "list": (
        dense(last="Softmax"),
        FEATURES + f"never(0) :- member(A, {list(range(-1, 400, 3))}).",
        lambda y: (y[np.isin(A, (-1, 2)), 0] < 1e-3).all(),
    ),
}


def ort_float16(model, _):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=True)


def common_float16(model, _):
    return pytest.importorskip("onnxconverter_common.float16").convert_float_to_float16(
        model, keep_io_types=True
    )


def slim(model, _):
    return pytest.importorskip("onnxslim").slim(model)


def int8(model, folder):
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    onnx.save(model, folder / "patched.onnx")
    quant_pre_process(folder / "patched.onnx", folder / "ready.onnx", skip_symbolic_shape=True)
    quantize_dynamic(folder / "ready.onnx", folder / "int8.onnx")
    return onnx.load(folder / "int8.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [ort_float16, common_float16, slim, int8])
@pytest.mark.parametrize("kind", PATCHES)
def test_guarantees_hold_after_a_converter(kind, convert, tmp_path):
    host, rules, obeys = PATCHES[kind]
    assert not obeys(served(host, x=ROWS)["y"])
    converted = convert(onnx_ski.inject(host, rules).model, tmp_path)
    assert obeys(served(converted, x=ROWS)["y"])
    if converted.metadata_props:
        assert onnx_ski.evaluate(converted, ROWS, features="A,B,C,D").violations == 0


def on_openvino(model, folder, **feeds):
    openvino = pytest.importorskip("openvino")
    onnx.save(model, folder / "model.onnx")
    core = openvino.Core()
    openvino.save_model(core.read_model(folder / "model.onnx"), folder / "model.xml")
    return core.compile_model(folder / "model.xml", "CPU")(feeds)[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PATCHES)
def test_guarantees_hold_after_openvinos_default_save(kind, tmp_path):
    host, rules, obeys = PATCHES[kind]
    assert obeys(on_openvino(onnx_ski.inject(host, rules).model, tmp_path, x=ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 9])
def test_sequences_decode_alike_on_openvino(length, tmp_path):
    patched, ones = onnx_ski.inject(tagger(3), BIO).model, np.ones((40, length), np.int64)
    feeds = {
        "x": ROWS[: 10 * 9].reshape(40, 9)[:, :length, None] * np.float32([1, 0.25, -1])
        + np.float32([0, 0.125, 0.5]),
        "ids": ones,
        "attention_mask": ones,
    }
    expected = served(patched, **feeds)["y"].argmax(axis=2)
    np.testing.assert_array_equal(on_openvino(patched, tmp_path, **feeds).argmax(axis=2), expected)


def test_evaluate_exits_1_on_a_model_whose_guard_was_stripped(cli):
    patched = onnx_ski.inject(dense(last="Softmax"), CLASSES).model
    stripped = dense(last="Softmax")
    stripped.metadata_props.extend(patched.metadata_props)
    stripped.graph.node[0].op_type, stripped.graph.node[1].op_type = "Gemm", "LeakyRelu"
    np.save("rows.npy", ROWS)
    for model, status in ((patched, 0), (stripped, 1)):
        session(model)
        onnx.save(model, "model.onnx")
        found = cli("evaluate", "model.onnx", "rows.npy")
        assert (found.status, "breaks a guarantee" in found.out) == (status, bool(status))
