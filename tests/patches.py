"""One patch of each kind, which between them use every operator that a patch can add."""

import numpy as np
import onnx

import onnx_ski
from tests.hosts import IRIS_CLASSES, IRIS_HEADER, dense, passing

EVERY_FORM = (
    IRIS_HEADER
    + IRIS_CLASSES
    + r"""
:- standardised(SepalWidth, 3, 0.4), trainable(class).
pick(X, R) :- X < 1, R is X.
pick(X, R) :- X >= 1, R is abs(X - 3).
odd :- pick(PetalWidth, R),
    R * SepalWidth / PetalLength =< min(SepalLength, 2) + max(R, PetalLength, 0) + R.
class(setosa) :- odd, PetalLength = 1, SepalLength \= 2, 1 =< (PetalWidth > 1) + (odd).
1.5 :: class(versicolor) :- \+ odd.
never(setosa) :- odd ; PetalLength = 2.
always(virginica) :- PetalWidth.
always(versicolor) :- SepalWidth >= 3.
"""
)
_FOUR = ":- features([A, B, C, D]).\n"
_RULES = {
    "learned, weighted and guaranteed": ("Softmax", EVERY_FORM),
    "functions": (
        "Softmax",
        _FOUR + "never(0) :- floor(A) + log(B) + exp(C) + sqrt(D) ** 3 > A mod 2.",
    ),
    "a list of numbers": (
        "Softmax",
        _FOUR
        + f":- side_input(K, int64).\nnever(0) :- member(K, {list(range(99))}).\n"
        + f"never(1) :- member(A, {[k / 2 for k in range(99)]}).",
    ),
    "text": ("Softmax", ':- side_input(T, text).\nnever(0) :- T = "KP".'),
    "scores": (
        "Softmax",
        _FOUR + ":- expose(unsure).\nunsure :- confidence < 0.6.\n"
        "always(probability(0) =< 0.3) :- A > 0.",
    ),
    "labels": (
        "Sigmoid",
        _FOUR + "always(0) :- B > 0.\nnever(2) :- predicted(0), predicted(1), A > 0.",
    ),
    "a hierarchy": ("Sigmoid", "always(0) :- predicted(1).\nalways(0) :- predicted(2)."),
    "bounds": (None, _FOUR + "always(output >= A)."),
    "an ordering": (None, ":- outputs([L, M, H]).\nalways(L =< M).\nalways(M =< H)."),
    "linear": (
        None,
        ":- outputs([L, M, H]).\nalways(L + M = H).\nalways(L + 2 * M < 1).\nalways(M >= 0).",
    ),
}
_TAGS = ":- classes([o, b, i]), sequence(Ids, 'ids').\n"
BIO = _TAGS + "never(i) :- \\+ previous((predicted(b) ; predicted(i)))."
SIDES = {"ids": (np.int64, ["N", "T"]), "attention_mask": (np.int64, ["N", "T"])}


def hosts_and_rules(dtype=np.float32, opset=17):
    found = {
        kind: (dense(last=last, dtype=dtype, opset=opset), rules)
        for kind, (last, rules) in _RULES.items()
    }
    tagger = passing(["T", 3], dtype=dtype, opset=opset, **SIDES)
    at_each = _TAGS + "always(o) :- next(Ids = 3), contains(Ids, [1, 2])."
    return found | {"positions": (tagger, at_each), "a sequence": (tagger, BIO)}


def patches(dtype, opset):
    """Also those that are lowered in ways of their own for their size."""
    many = _FOUR + "".join(
        f"{head}({k % 2}) :- A > {k / 70}, B < {k / 60}, C > {k / 50}, D < {k / 40}.\n"
        for head in ("class", "never")
        for k in range(66)
    )
    kinds = hosts_and_rules(dtype, opset) | {
        "many clauses": (dense(dtype=dtype, opset=opset), ":- unordered.\n" + many),
        "a vocabulary": (dense((4, 2, 2100), dtype=dtype, opset=opset), _FOUR + "never(7) :- A."),
    }
    return {
        kind: onnx_ski.inject(host, rules, reasons=kind == "scores", verify=False).model
        for kind, (host, rules) in kinds.items()
    }


def signatures(model):
    """Give, by its name, what picks each added node's kernel: operator, version and input types."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    found, types = {}, {}

    def read(graph):
        values = [*graph.input, *graph.value_info, *graph.output]
        types.update({v.name: v.type.tensor_type.elem_type for v in values})
        types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    read(attribute.g)
            if node.name.startswith("ski/"):
                version = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
                names = {onnx.TensorProto.DataType.Name(types.get(i, 0)) for i in node.input if i}
                reads = ",".join(sorted(names)).lower()
                found[node.name] = f"{node.op_type}-{version.since_version}({reads})"

    read(onnx.shape_inference.infer_shapes(model).graph)
    return found
