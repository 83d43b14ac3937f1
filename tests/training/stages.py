"""The steps of training one at a time, on made-up rows."""

import numpy as np

import onnx_ski
from onnx_ski.api.opening import open_any
from onnx_ski.api.training import read_rows
from onnx_ski.training import ridge
from onnx_ski.training.acceptance import Acceptance
from onnx_ski.training.examples import gather
from onnx_ski.training.operating_point import as_given
from onnx_ski.training.selection import Selection
from onnx_ski.training.trunk import Trunk
from tests.training.linear_hosts import FEATURES, binary, normal_rows

ROWS, NEW = normal_rows(1000), normal_rows(10_000, 1)
A, B, C, D = ROWS.T
BLIND = binary(0, 0, 0, 0.01)
NOWHERE = np.zeros(0, bool)


def prepared(host, rules, rows, labels, **options):
    patch = open_any(onnx_ski.inject(host, FEATURES + rules, verify=False, **options)).patch()
    trunk = Trunk(patch.host, 0, read_rows(patch, (rows, labels), {}, False), "cpu")
    return patch, gather(patch, trunk, 0), trunk


def examples_of(host, labels, rows=ROWS):
    return prepared(host, "class(1) :- A > 0.", rows, labels)[1]


def chosen(host, rules, labels, rows=ROWS, progress=None):
    patch, examples, _ = prepared(host, rules, rows, labels)
    judge = Acceptance(examples, as_given(examples), keeps_point=False)
    return Selection(patch, 0, judge, ridge.SAYS, progress).choose()
