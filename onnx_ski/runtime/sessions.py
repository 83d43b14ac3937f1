"""Opens onnxruntime sessions, on the device that was asked for or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from io import StringIO
from typing import Any

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import ModelError, SkiError
from onnx_ski.graph.model import Model
from onnx_ski.options import Device
from onnx_ski.runtime import cuda

# onnxruntime and onnxruntime-gpu share a folder, so removing either leaves the other in pieces.
_REINSTALL = (
    'Run "pip uninstall -y onnxruntime onnxruntime-gpu", then install onnx-ski again, '
    "best in an environment of its own."
)
try:
    import onnxruntime as ort
    from onnxruntime import InferenceSession
    from onnxruntime.capi import onnxruntime_pybind11_state as native
except ImportError as error:
    raise SkiError(f"onnxruntime is missing or broken ({error}). {_REINSTALL}") from error

_CUDA = "CUDAExecutionProvider"
_FAULTS = (
    *(native.Fail, native.InvalidArgument, native.InvalidGraph, native.InvalidProtobuf),
    *(native.NotImplemented, native.RuntimeException, native.EPFail),
    *(RuntimeError, UnicodeDecodeError),
)


@contextmanager
def blaming(name: str, doing: str, device: Device = "cpu") -> Iterator[None]:
    """Turn onnxruntime's errors, which share no base class, into ours."""
    try:
        yield
    except _FAULTS as error:
        reason = " ".join(str(error).split())
        if device == "cpu":
            raise ModelError(f"onnxruntime cannot {doing} {name}: {reason}") from error
        raise ModelError(
            f"onnxruntime cannot {doing} {name} on the GPU. {cuda.likely_cause(_cuda_major())}\n"
            f"onnxruntime says: {reason}"
        ) from error


def open_session(model: Model, device: Device = "cpu", threads: int | None = None) -> Any:
    if device not in ("cpu", "cuda"):
        raise SkiError(f"unknown device '{device}'. Choose from: cpu, cuda.")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # Left alone, onnxruntime counts the machine's cores and not those that this process may use.
    if threads or (
        hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) != os.cpu_count()
    ):
        options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))
    # Several sessions take turns, and one that spins while idle starves the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if model.folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(model.folder))
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        require_cuda()
        providers.insert(0, (_CUDA, {"use_tf32": "0", "device_id": cuda.cuda_index()}))
    with blaming(model.name, "load", device):
        serialised = model.proto.SerializeToString()
        session = InferenceSession(serialised, options, providers, enable_fallback=False)
    # The provider is listed as available even where it cannot load, and is then dropped quietly.
    if device == "cuda" and _CUDA not in session.get_providers():
        raise SkiError(
            f"CUDA is not in use: onnxruntime could not load NVIDIA's libraries. {cuda.INSTALL}"
        )
    return session


def device_index(device: Device) -> int:
    return cuda.cuda_index() if device == "cuda" else 0


def placed(values: Array, device: Device) -> Any:
    """Give an array to onnxruntime: itself on the CPU, and a copy on the GPU."""
    if device == "cuda":
        require_cuda()
    with blaming("the training rows and weights", "hold", device):
        contiguous = np.ascontiguousarray(values)
        return ort.OrtValue.ortvalue_from_numpy(contiguous, device, device_index(device))


def _cuda_major() -> str:
    return str(ort.cuda_version).partition(".")[0]


@cache
def require_cuda() -> None:
    """Load and check NVIDIA's libraries, once. A failure is not remembered."""
    if _CUDA not in ort.get_available_providers():
        raise SkiError(
            f"CUDA is not in use: the installed onnxruntime is the CPU build. {_REINSTALL}"
        )
    cuda.require_driver()
    with redirect_stdout(StringIO()):
        ort.preload_dlls()
    cuda.require_runtime(_cuda_major())
    # Its own log would say again, at length, what our errors say.
    ort.set_default_logger_severity(4)
