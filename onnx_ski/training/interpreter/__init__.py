"""Run an ONNX graph as a differentiable torch module, with its weights under their own names."""

from onnx_ski.training.interpreter.module import GraphModule
from onnx_ski.training.interpreter.table import unsupported

__all__ = ["GraphModule", "unsupported"]
