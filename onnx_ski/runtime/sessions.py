"""Opens onnxruntime sessions, on the device that was asked for or not at all."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnx_ski.errors import ModelError, SkiError
from onnx_ski.graph.model import Model
from onnx_ski.options import Device

_CUDA = "CUDAExecutionProvider"
_FAULTS = (
    *(native.Fail, native.InvalidArgument, native.InvalidGraph, native.InvalidProtobuf),
    *(
        native.NotImplemented,
        native.RuntimeException,
        native.EPFail,
        RuntimeError,
        UnicodeDecodeError,
    ),
)


@contextmanager
def blaming(model: Model, doing: str) -> Iterator[None]:
    """Turn onnxruntime's errors, which share no base class, into ours."""
    try:
        yield
    except _FAULTS as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"onnxruntime cannot {doing} {model.name}: {reason}") from error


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
        providers.insert(0, (_CUDA, {"use_tf32": "0", "device_id": cuda_index()}))
    with blaming(model, "load"):
        serialised = model.proto.SerializeToString()
        session = ort.InferenceSession(serialised, options, providers, enable_fallback=False)
    # The provider is listed as available even where it cannot load, and is then dropped quietly.
    if device == "cuda" and _CUDA not in session.get_providers():
        raise SkiError(
            "CUDA is not in use: onnxruntime could not load NVIDIA's libraries. "
            "Install them with onnx-ski's 'cuda' extra."
        )
    return session


def cuda_index() -> int:
    """The GPU of this process, which torchrun gives out one to each."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def require_cuda() -> None:
    if _CUDA not in ort.get_available_providers():
        raise SkiError(
            "CUDA is not in use: the installed onnxruntime is the CPU build. Uninstall both "
            "onnxruntime and onnxruntime-gpu, then install onnxruntime-gpu alone."
        )
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise SkiError(
            "CUDA is not in use: no NVIDIA driver is installed. Use --device cpu."
        ) from error
    if status := driver.cuInit(0):
        raise SkiError(f"CUDA is not in use: the driver finds no usable GPU (error {status}).")
    with redirect_stdout(StringIO()):
        ort.preload_dlls()
