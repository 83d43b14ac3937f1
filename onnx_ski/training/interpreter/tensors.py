"""Conversions between ONNX's values and torch's."""

from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from onnx_ski.errors import TrainingError
from onnx_ski.training.interpreter.row import Attributes

DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}


def torch_type(element: int) -> torch.dtype:
    if element not in DTYPES:
        name = TensorProto.DataType.Name(element).lower()
        raise TrainingError(f"the model computes with {name} tensors, which torch cannot train on.")
    return DTYPES[element]


def to_torch(proto: TensorProto) -> Tensor:
    dtype = torch_type(proto.data_type)
    array = numpy_helper.to_array(proto)
    # torch cannot read numpy's bfloat16, and float32 holds it exactly.
    return torch.tensor(array.astype(np.float32) if dtype == torch.bfloat16 else array, dtype=dtype)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Copy a tensor, so that later training steps leave the array alone."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    return tensor.numpy().copy()


def attributes(node: NodeProto) -> Attributes:
    return {attribute.name: _value(attribute) for attribute in node.attribute}


def _value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return to_torch(attribute.t)
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode() for text in attribute.strings]
    return helper.get_attribute_value(attribute)


def as_tensors(given: Attributes) -> Attributes:
    return {name: torch.as_tensor(value) for name, value in given.items()}


def widened(x: Tensor) -> Tensor:
    """Give at least float32, since sums of squares overflow half precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
