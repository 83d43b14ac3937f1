"""CUDA is really in use when asked for. The tests marked gpu skip without one."""

import numpy as np
import onnxruntime
import pytest

import onnx_ski
from onnx_ski import SkiError
from onnx_ski.graph.model import load_model
from onnx_ski.runtime import sessions
from onnx_ski.runtime.runner import run_bound
from tests.hosts import EXPORTS, IRIS, IRIS_CSV, IRIS_RULES, MLP, dense, scores, session


def has_cuda():
    try:
        sessions.open_session(load_model(MLP), "cuda")
    except SkiError:
        return False
    return True


HAS_CUDA = has_cuda()
needs_gpu = pytest.mark.skipif(not HAS_CUDA, reason="no CUDA device")
GUARDED = (
    IRIS_RULES.read_text()
    + "never(setosa) :- PetalWidth >= 0.3.\n1 :: class(virginica) :- SepalLength = 6.3."
)


@pytest.mark.skipif(HAS_CUDA, reason="CUDA works here")
@pytest.mark.parametrize("command", ["predict", "evaluate", "finetune", "constrain"])
def test_asking_for_cuda_without_it_is_an_error_with_the_cause(cli, command):
    files = [MLP, IRIS_RULES, IRIS_CSV] if command == "constrain" else [MLP, IRIS_CSV]
    status, out, err = cli(command, *files, "--device", "cuda")
    assert (status, out) == (2, "")
    assert "CUDA is not in use: " in err


@pytest.mark.skipif(HAS_CUDA, reason="CUDA works here")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_quiet_fall_back_to_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(sessions, "require_cuda", lambda: None)
    with pytest.raises(SkiError, match="CUDA"):
        onnx_ski.predict(MLP, IRIS, device="cuda")


def test_running_with_bound_buffers_gives_the_plain_result():
    (found,) = run_bound(session(MLP), {"input": IRIS[::2]}, ["output"], "cpu")
    np.testing.assert_array_equal(found, scores(MLP, IRIS[::2]))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "name", ["torch_legacy9_mlp", "torch_dynamo_mlp", "fp16", "torch_legacy17_float64"]
)
def test_a_patched_model_runs_wholly_on_cuda_and_decides_as_on_the_cpu(name):
    tuned = onnx_ski.inject(EXPORTS / f"{name}.onnx", GUARDED, at="hidden1", data=IRIS_CSV)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    onnxruntime.InferenceSession(
        tuned.model.SerializeToString(), options, ["CUDAExecutionProvider"]
    )
    rows = np.vstack([IRIS, [[5, 3, 1, np.nan]]])
    on_gpu, on_cpu = (
        onnx_ski.predict(tuned, rows, device=device).values for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.02)
    assert onnx_ski.evaluate(tuned, IRIS_CSV, device="cuda").violations == 0


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("engine", ["ort", "torch"])
def test_training_on_cuda_learns(engine):
    import torch

    if engine == "torch" and not torch.cuda.is_available():
        pytest.skip("torch is the CPU build")
    settings = {"engine": engine, "device": "cuda", "learning_rate": 0.01}
    assert (
        onnx_ski.finetune(
            onnx_ski.inject(dense(), IRIS_RULES), IRIS_CSV, train="all", **settings
        ).training.after.accuracy
        > 0.9
    )
    assert (
        onnx_ski.constrain(dense(), IRIS_RULES, IRIS_CSV, **settings).training.after.accuracy > 0.9
    )
