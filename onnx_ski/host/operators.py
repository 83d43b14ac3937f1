"""The kinds of operator that a host's structure is read from."""

from onnx import NodeProto

from onnx_ski.graph.index import Graph

PLAIN_DENSE = frozenset({"Gemm", "FusedGemm", "MatMul"})
DENSE = PLAIN_DENSE | {
    *("FusedMatMul", "MatMulInteger", "QLinearMatMul", "QGemm"),
    *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits"),
}
RECURRENT = frozenset({"LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"})
WEIGHTED = DENSE | RECURRENT | {"Conv", "FusedConv", "ConvTranspose", "ConvInteger", "QLinearConv"}

CLASSIFIERS = frozenset({"LinearClassifier", "TreeEnsembleClassifier", "SVMClassifier"})
REGRESSORS = frozenset({"LinearRegressor", "TreeEnsembleRegressor", "SVMRegressor"})
# Operators that are a whole trained model.
MODELS = CLASSIFIERS | REGRESSORS | {"TreeEnsemble"}

SELECTIONS = frozenset({"Slice", "Split", "Gather", "ArrayFeatureExtractor"})
# After these, each column depends on the others.
MIXING = CLASSIFIERS | {
    *("Softmax", "LogSoftmax", "Hardmax", "QLinearSoftmax", "Normalizer", "TreeEnsemble"),
    *("ArgMax", "ArgMin", "TopK", "ReduceSum", "ReduceMax", "ReduceLogSumExp", "Concat"),
}
# What comes through one of these may be bounded, so it is run to see.
SQUASHING = MODELS | {
    *("Softmax", "Sigmoid", "HardSigmoid", "Exp", "Tanh", "Softsign", "Clip", "Normalizer"),
    *("QLinearSoftmax", "QLinearSigmoid", "Reciprocal"),
}


def is_layer(graph: Graph, node: NodeProto) -> bool:
    """Whether a node applies stored weights to what is fed in."""
    weights = node.input[3:4] if node.op_type.startswith("Q") else node.input[1:2]
    return (
        node.op_type in WEIGHTED and node.input[0] in graph.live and graph.live.isdisjoint(weights)
    )
