"""Real backbones from Hugging Face, and a model over 2 GB. Run with `pytest -m slow`."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import onnx_ski
from benchmarks import backbones
from tests.hosts import model_of, session

pytestmark = pytest.mark.slow


def test_resnet18_is_patched_through_a_side_input_and_fine_tuned(tmp_path):
    host, random = backbones.resnet18(tmp_path), np.random.default_rng(0)
    images, ages = (
        random.normal(size=(96, 3, 224, 224)).astype(np.float32),
        random.integers(5, 60, 96),
    )
    data = {"image": images, "Age": ages, "label": np.where(ages < 30, 7, 8)}
    tuned = onnx_ski.inject(host, backbones.IMAGE_RULES, data=data)
    assert tuned.training.before.accuracy < 0.1 < 0.9 < tuned.training.after.accuracy
    (logits,) = session(tuned).run(None, {"image": images[:2], "Age": np.float32([[17], [50]])})
    gaps = np.delete(logits, 440, axis=1).min(axis=1) - logits[:, 440]
    assert gaps[0] > 29 > 0 > gaps[1]
    assert logits[1].argmax() == 8
    few = {name: values[:10] for name, values in data.items()}
    # Among a thousand classes an age could be the label too, so the label must be named.
    whole = onnx_ski.finetune(host, few, train="all", epochs=1, target="label")
    assert whole.training.engine == "torch"


def test_distilbert_is_patched_through_a_side_input_and_fine_tuned(tmp_path):
    host, tokens = backbones.distilbert(tmp_path)
    stars = np.random.default_rng(0).integers(1, 6, len(tokens["input_ids"]))
    data = {**tokens, "Stars": stars, "label": np.where(stars >= 4, "positive", "negative")}
    patched = onnx_ski.inject(host, backbones.TEXT_RULES)
    tuned = onnx_ski.finetune(patched, data)
    assert tuned.training.before.accuracy < 0.8 < 0.95 < tuned.training.after.accuracy
    feeds = {name: values[:1] for name, values in tokens.items()}
    assert session(tuned).run(None, feeds | {"Stars": np.float32([[1]])})[0].argmax() == 0
    whole = onnx_ski.finetune(
        host,
        {name: data[name][:20] for name in (*tokens, "label")},
        train="all",
        epochs=1,
        classes="negative,positive",
    )
    assert (whole.training.engine, whole.training.after.loss < whole.training.before.loss) == (
        "torch",
        True,
    )


PEAK = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kB on Linux only")
def test_a_model_of_2_4_gb_is_patched_in_under_500_mb(tmp_path):
    shapes, nodes = [(4, 10_000), *[(10_000, 10_000)] * 6, (10_000, 3)], []
    host = model_of([], {"h0": (np.float32, ["N", 4])}, {"z7": (np.float32, ["N", 3])})
    with (tmp_path / "big.data").open("wb") as file:
        for k, shape in enumerate(shapes):
            weight = host.graph.initializer.add(
                name=f"w{k}", dims=shape, data_type=1, data_location=TensorProto.EXTERNAL
            )
            for key, value in (
                ("location", "big.data"),
                ("offset", file.tell()),
                ("length", 4 * shape[0] * shape[1]),
            ):
                weight.external_data.add(key=key, value=str(value))
            (torch.randn(shape) * (2 / shape[0]) ** 0.5).numpy().tofile(file)
            nodes += [
                helper.make_node("MatMul", [f"h{k}", f"w{k}"], [f"z{k}"]),
                helper.make_node("Relu", [f"z{k}"], [f"h{k + 1}"]),
            ]
    host.graph.node.extend(nodes[:-1])
    onnx.save(host, tmp_path / "big.onnx")
    (tmp_path / "rules.pl").write_text(
        ":- features([A, B, C, D]).\nclass(0) :- A > B.\nalways(2) :- D > 1."
    )
    inject = [
        sys.executable,
        "-m",
        "onnx_ski",
        "inject",
        "big.onnx",
        "rules.pl",
        "--at",
        "hidden1",
        "--no-verify",
    ]
    done = subprocess.run(
        [sys.executable, "-S", "-c", PEAK, *inject], cwd=tmp_path, capture_output=True, text=True
    )
    status, megabytes = map(int, done.stdout.split()[-2:])
    print(f"peak: {megabytes} MB")
    assert (status, megabytes < 500) == (0, True), done.stderr
    assert (tmp_path / "big.ski.onnx.data").stat().st_size > 2.4e9
    onnx.checker.check_model(tmp_path / "big.ski.onnx", full_check=True)
    rows = np.float32([[1, 2, 3, 0], [1, 2, 3, 4]])
    before, after = (
        onnx_ski.predict(tmp_path / name, rows) for name in ("big.onnx", "big.ski.onnx")
    )
    np.testing.assert_allclose(after.values, [before.values[0], [0, 0, 1]], atol=1e-4)
    assert onnx_ski.inject(tmp_path / "big.onnx", tmp_path / "rules.pl").verified[1:]
    for path in tmp_path.glob("*.data"):
        path.unlink()
