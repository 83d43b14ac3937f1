"""Decoding on onnxruntime-web and OpenVINO gives what onnxruntime does, which is brute force's."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_ski
from tests.constraints import test_labels, test_sequences
from tests.hosts import passing, served

pytestmark = pytest.mark.slow


def sequences(random, opset):
    width = int(random.integers(2, 5))
    rules = test_sequences.written(test_sequences.random_transitions(random, width), width)
    runs = []
    for count, length in ((1, 1), (5, 2), (8, 40)):
        ends = np.sort(random.integers(0, length + 1, (count, 2)), axis=1)
        ends[::2] = 0, length
        mask = (np.arange(length) >= ends[:, :1]) & (np.arange(length) < ends[:, 1:])
        scores = random.normal(size=(count, length, width)).astype(np.float32)
        ids = random.integers(0, 2, (count, length))
        runs.append({"x": scores, "ids": ids, "attention_mask": mask.astype(np.int64)})
    return test_sequences.tagger(width, "Softmax", opset), rules, runs


def labels(random, opset, is_tree=False):
    width = 12
    rules = test_labels.random_relations(random, width)[0]
    if is_tree:
        links = list(enumerate(test_labels.random_tree(random, width)))[1:]
        rules = "".join(f"always(c{p}) :- predicted(c{k}).\n" for k, p in links) + "never(c5) :- P."
    flags = {name: random.integers(0, 2, (50, 1)).astype(np.float32) for name in "PQ"}
    runs = [{"x": random.normal(size=(50, width)).astype(np.float32), **flags}]
    return passing([width], "Sigmoid", opset=opset), test_labels.names(width) + rules, runs


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each is a patched model's path, and some feeds."""
    folder, found = tmp_path_factory.mktemp("models"), []
    for seed in range(30):
        random, opset = np.random.default_rng(seed), [11, 13, 17, 21][seed % 4]
        host, rules, runs = (
            sequences(random, opset) if seed < 20 else labels(random, opset, is_tree=seed > 26)
        )
        # Random rules may contradict each other.
        with suppress(onnx_ski.RuleError):
            onnx.save(onnx_ski.inject(host, rules).model, folder / f"{seed}.onnx")
            found.append((folder / f"{seed}.onnx", runs))
    assert len(found) > 20
    return found


def expected(cases):
    return [served(path, **feeds)["y"] for path, runs in cases for feeds in runs]


def test_onnxruntime_web_decodes_alike(cases, tmp_path):
    if not shutil.which("npm"):
        pytest.skip("needs Node and npm")
    install = ["npm", "install", "--ignore-scripts", "--prefix", tmp_path, "onnxruntime-web"]
    subprocess.run(install, check=True, capture_output=True)

    def tensors(feeds):
        return {
            name: {"type": x.dtype.name, "values": x.ravel().tolist(), "shape": x.shape}
            for name, x in feeds.items()
        }

    listed = [{"model": str(path), "runs": list(map(tensors, runs))} for path, runs in cases]
    (tmp_path / "cases.json").write_text(json.dumps(listed))
    script = Path(__file__).with_name("run_on_web.cjs")
    modules = os.environ | {"NODE_PATH": str(tmp_path / "node_modules")}
    subprocess.run(["node", script, "cases.json", "y.json"], check=True, cwd=tmp_path, env=modules)
    found = json.loads((tmp_path / "y.json").read_text())
    for theirs, ours in zip(found, expected(cases), strict=True):
        np.testing.assert_allclose(theirs, ours.ravel(), atol=1e-5)


def test_openvino_decodes_alike(cases):
    core, found = pytest.importorskip("openvino").Core(), []
    for path, runs in cases:
        # Some processors would otherwise work in bfloat16, which rounds the host's own scores.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        compiled = core.compile_model(path, "CPU", options)
        taken = {name for given in compiled.inputs for name in given.names}
        found += [compiled({k: x for k, x in feeds.items() if k in taken})["y"] for feeds in runs]
    for theirs, ours in zip(found, expected(cases), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-5)
