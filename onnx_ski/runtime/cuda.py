"""Asks NVIDIA's libraries why CUDA does not work, since onnxruntime's errors are only text."""

import ctypes
import os
import sys

from onnx_ski.errors import SkiError

_INSUFFICIENT_DRIVER = 35  # cudaErrorInsufficientDriver
_MEBIBYTE = 2**20
INSTALL = "Install onnx-ski's 'cuda' extra, or use --device cpu."


def cuda_index() -> int:
    """The GPU of this process, which torchrun gives out one to each."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def _library(linux: str, windows: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(windows if sys.platform == "win32" else linux)
    except OSError:
        return None


def _runtime(major: str) -> ctypes.CDLL:
    runtime = _library(f"libcudart.so.{major}", f"cudart64_{major}.dll")
    if runtime is None:
        raise SkiError(f"CUDA is not in use: the CUDA {major} libraries are missing. {INSTALL}")
    return runtime


def require_driver() -> None:
    driver = _library("libcuda.so.1", "nvcuda.dll")
    if driver is None:
        raise SkiError("CUDA is not in use: no NVIDIA driver is installed. Use --device cpu.")
    if status := driver.cuInit(0):
        raise SkiError(f"CUDA is not in use: the driver finds no usable GPU (error {status}).")


def require_runtime(major: str) -> None:
    if _runtime(major).cudaGetDeviceCount(ctypes.byref(ctypes.c_int())) == _INSUFFICIENT_DRIVER:
        raise SkiError(
            f"CUDA is not in use: the NVIDIA driver is too old for CUDA {major}, which this "
            "onnxruntime needs. Update the driver, or use --device cpu."
        )


def likely_cause(major: str) -> str:
    """Say what to look at when a model fails on a GPU that could be opened."""
    if _library("libcudnn.so.9", "cudnn64_9.dll") is None:
        return f"cuDNN 9 is missing, and convolutions and recurrent layers need it. {INSTALL}"
    free, whole = ctypes.c_size_t(), ctypes.c_size_t()
    _runtime(major).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(whole))
    return (
        f"It may be out of memory: {free.value // _MEBIBYTE:,} of {whole.value // _MEBIBYTE:,} MiB "
        "are free. Free the GPU, or use --device cpu."
    )
