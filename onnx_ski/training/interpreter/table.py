"""Every operator that the interpreter runs, by domain."""

from onnx import ModelProto, NodeProto

from onnx_ski.training.interpreter.elementwise import ACTIVATIONS, ELEMENTWISE
from onnx_ski.training.interpreter.extensions import MICROSOFT, ML
from onnx_ski.training.interpreter.layers import LAYERS
from onnx_ski.training.interpreter.recurrent import RECURRENT
from onnx_ski.training.interpreter.reductions import REDUCTIONS
from onnx_ski.training.interpreter.row import Operator
from onnx_ski.training.interpreter.shapes import SHAPES
from onnx_ski.training.interpreter.windows import WINDOWS

STANDARD = ELEMENTWISE | ACTIVATIONS | REDUCTIONS | SHAPES | LAYERS | WINDOWS | RECURRENT
DOMAINS = {"": STANDARD, "ai.onnx": STANDARD, "ai.onnx.ml": ML, "com.microsoft": MICROSOFT}


def operator(node: NodeProto) -> Operator:
    return DOMAINS[node.domain][node.op_type]


def unsupported(model: ModelProto) -> list[str]:
    """List the graph's operator types that the interpreter cannot run."""
    nodes = model.graph.node
    return sorted(
        {node.op_type for node in nodes if node.op_type not in DOMAINS.get(node.domain, ())}
    )
