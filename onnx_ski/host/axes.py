"""Finds which axis of a tensor holds its classes, and which count positions."""

from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host.asked import Asked, Unreadable
from onnx_ski.host.head import Axes
from onnx_ski.host.operators import is_layer

Sizes = tuple[int | None, ...]
_KEEP_AXES = ("Add", "Mul", "Identity", "Cast", "Resize", "Sigmoid", "BatchNormalization")


def find_axes(
    graph: Graph, name: str, sizes: Sizes, asked: Asked, gives_values: bool
) -> tuple[Axes, int]:
    """Give the axes and the width. `sizes` leave the batch out, and None is one that varies."""
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    fixed = [axis for axis in long if sizes[axis]]
    if asked.class_axis is not None:
        axis = asked.class_axis - 1 if asked.class_axis > 0 else len(sizes) + asked.class_axis
        if not (0 <= axis < len(sizes) and sizes[axis]):
            shape = ", ".join(str(size or "?") for size in sizes)
            raise Unreadable(
                f"--class-axis {asked.class_axis} cannot hold the classes of '{name}', "
                f"which is [N, {shape}]."
            )
    elif len(long) == len(fixed) < 2 or not fixed:
        return Axes(False, len(long) - len(fixed)), (sizes[fixed[0]] or 1) if fixed else 1
    else:
        axis = _class_axis(graph, name, sizes, fixed, asked, gives_values)
    others = [other for other in long if other != axis]
    if others and others[0] < axis < others[-1] and sizes[axis] != 1:
        raise Unreadable(
            f"'{name}' has its classes between two axes of positions. Export it with them last."
        )
    is_first = bool(others) and axis < others[0] and sizes[axis] != 1
    return Axes(is_first, len(others)), sizes[axis] or 1


def _class_axis(
    graph: Graph, name: str, sizes: Sizes, fixed: list[int], asked: Asked, gives_values: bool
) -> int:
    near = [graph.maker.get(name), *graph.readers[name]]
    for node in (graph.nodes[index] for index in near if index is not None):
        if node.op_type in ("Softmax", "LogSoftmax", "ArgMax"):
            default = 1 if graph.opset < 13 else -1
            if (axis := attribute(node, "axis", default) % (len(sizes) + 1) - 1) in fixed:
                return int(axis)
    count = len(asked.names or ())
    as_long = [axis for axis in fixed if sizes[axis] == count]
    ends = [axis for axis in (0, len(sizes) - 1) if sizes[axis] == 1]
    if len(as_long) == 1:
        return as_long[0]
    if not as_long and ends and (count <= 2 if count or gives_values else None in sizes):
        return ends[0]
    if len(fixed) == 1 or (gives_values and not count):
        return fixed[-1]
    if not count and (axis := _wired_axis(graph, name, sizes)) in fixed:
        return axis
    shape = ", ".join(str(size or "?") for size in sizes)
    raise Unreadable(
        f"'{name}' is [N, {shape}], with several axes besides the batch, and nothing says which "
        "holds the classes. Name them with ':- classes([…]).' or --classes, or give --class-axis."
    )


def _wired_axis(graph: Graph, name: str, sizes: Sizes) -> int:
    """Give the axis of the last layer's units, or the one axis that the other outputs do not share.

    A detector's boxes have the positions of its scores, and four numbers for its classes.
    """
    node = graph.producer(name)
    while node and node.op_type in _KEEP_AXES:
        node = graph.producer(next(read for read in node.input if read in graph.valued))
    if node and is_layer(graph, node) and node.op_type in ("Conv", "ConvTranspose", "MatMul"):
        return len(sizes) - 1 if node.op_type == "MatMul" else 0
    others = [
        shape[1:]
        for output in graph.outputs
        if len(shape := graph.shape(output) or ()) == 1 + len(sizes)
    ]
    differing = {axis for shape in others for axis, size in enumerate(shape) if size != sizes[axis]}
    return differing.pop() if len(differing) == 1 else -1
