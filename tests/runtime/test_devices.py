"""CUDA is really in use when asked for. The tests marked gpu skip without one."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import onnx_ski
from onnx_ski import SkiError
from onnx_ski.graph.model import load_model
from onnx_ski.runtime import cuda, sessions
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


def pretend(monkeypatch, count_status=0, has_cudnn=True):
    """Stand in for NVIDIA's libraries, on a GPU with 3 of 1,024 MiB free."""

    def memory(free, whole):
        free._obj.value, whole._obj.value = 3 * 2**20, 2**30

    library = SimpleNamespace(cudaGetDeviceCount=lambda _: count_status, cudaMemGetInfo=memory)
    monkeypatch.setattr(
        cuda, "_library", lambda name, _: library if has_cudnn or "dnn" not in name else None
    )


def test_an_old_driver_is_named(monkeypatch):
    pretend(monkeypatch, count_status=35)
    with pytest.raises(SkiError, match="driver is too old for CUDA 13"):
        cuda.require_runtime("13")


@pytest.mark.parametrize(
    ("has_cudnn", "cause"), [(False, "cuDNN 9 is missing"), (True, "memory: 3 of 1,024 MiB")]
)
def test_a_failure_on_the_gpu_gets_its_likely_cause(monkeypatch, has_cudnn, cause):
    pretend(monkeypatch, has_cudnn=has_cudnn)
    with pytest.raises(SkiError, match=cause), sessions.blaming("m.onnx", "run", "cuda"):
        raise RuntimeError("a kernel failed")


def test_a_full_gpu_under_torch_is_one_of_our_errors(monkeypatch):
    import torch

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.Adam, "step", full)
    with pytest.raises(SkiError, match="out of memory"):
        onnx_ski.constrain(MLP, IRIS_RULES, IRIS_CSV, engine="torch", epochs=1)


def test_a_half_removed_onnxruntime_gets_the_cure(tmp_path):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime/__init__.py").touch()
    command = [sys.executable, "-m", "onnx_ski", "predict", MLP, IRIS_CSV]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in done.stderr
    assert "Traceback" not in done.stderr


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
