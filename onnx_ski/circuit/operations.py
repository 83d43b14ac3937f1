"""Every operation of the circuit, once: what it takes, what it gives, and its value on numbers."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Node = int

# An index is a row of a table, counted from 1. Index 0 means that there is none.
Kind = Literal["truth", "number", "text", "index"]


class Stage(IntEnum):
    """The latest thing that a value reads, and so the earliest point at which it is known."""

    INPUTS = 0
    SCORES = 1
    ANSWERS = 2


class Type(NamedTuple):
    kind: Kind
    # The tensors along whose positions the value varies. With none, it has one value for a row.
    axes: frozenset[str] = frozenset()
    may_be_missing: bool = False
    stage: Stage = Stage.INPUTS


class Operation(NamedTuple):
    """`takes` has the kinds allowed for each operand, and a last `...` repeats the one before."""

    takes: tuple[Any, ...]
    # None where the node's data tell: a column's type, or a table's.
    gives: Kind | None
    value: Callable[..., Any] | None = None
    stage: Stage = Stage.INPUTS


_TRUTH, _NUMBER, _INDEX = ("truth",), ("number",), ("index",)
_CELL = ("number", "text")


def _arithmetic(operands: int | None, value: Callable[..., Any]) -> Operation:
    return Operation((_NUMBER,) * operands if operands else (_NUMBER, ...), "number", value)


OPERATIONS: dict[str, Operation] = {
    "true": Operation((), "truth"),
    "false": Operation((), "truth"),
    "constant": Operation((), "number"),
    "column": Operation((), None),
    # The model's own results. Their data name a class or an output.
    "probability": Operation((), "number", stage=Stage.SCORES),
    "confidence": Operation((), "number", stage=Stage.SCORES),
    "predicted": Operation((), "truth", stage=Stage.ANSWERS),
    "output": Operation((), "number", stage=Stage.ANSWERS),
    # A standardised column in raw units, a trainable number, and a truth as 0 or 1.
    "unscaled": Operation((_NUMBER,), "number"),
    "parameter": Operation((_NUMBER,), "number"),
    "count": Operation((_TRUTH,), "number"),
    "select": Operation((_TRUTH, _NUMBER, _NUMBER), "number"),
    # The greatest of numbers that are never NaN, which lowers as a fuzzy `or` does.
    "highest": Operation((_NUMBER, ...), "number"),
    # A number as the narrower float type in its data would hold it.
    "rounded": Operation((_NUMBER,), "number"),
    "sum": _arithmetic(None, lambda *terms: np.add.accumulate(terms)[-1]),
    "least": _arithmetic(None, lambda *terms: np.min(terms)),
    "greatest": _arithmetic(None, lambda *terms: np.max(terms)),
    "neg": _arithmetic(1, np.negative),
    "abs": _arithmetic(1, np.abs),
    "floor": _arithmetic(1, np.floor),
    "log": _arithmetic(1, np.log),
    "exp": _arithmetic(1, np.exp),
    "sqrt": _arithmetic(1, np.sqrt),
    "mul": _arithmetic(2, np.multiply),
    "div": _arithmetic(2, np.divide),
    "mod": _arithmetic(2, np.mod),
    "pow": _arithmetic(2, np.power),
    "less": Operation((_NUMBER, _NUMBER), "truth"),
    "at_most": Operation((_NUMBER, _NUMBER), "truth"),
    "equal": Operation((_NUMBER, _NUMBER), "truth"),
    "differ": Operation((_NUMBER, _NUMBER), "truth"),
    "and": Operation((_TRUTH, ...), "truth"),
    "or": Operation((_TRUTH, ...), "truth"),
    "not": Operation((_TRUTH,), "truth"),
    # A bare number as a goal, a goal with a trainable weight, and a number squeezed into [0, 1].
    "holds": Operation((_NUMBER,), "truth"),
    "weigh": Operation((_TRUTH, _NUMBER), "truth"),
    "level": Operation((_NUMBER,), "truth"),
    # Both test for NaN or empty text. `missing` is the user's question, and `blank` only keeps a
    # comparison false, so it gives way when a `never` asks what the value might have been.
    "missing": Operation((_CELL,), "truth"),
    "blank": Operation((_CELL,), "truth"),
    "text_is": Operation((("text",),), "truth"),
    # Tables: the row that has a key, two rows as one key, a row's cell, and equal rows.
    "find": Operation(((*_CELL, "index"),), "index"),
    "pair": Operation((_INDEX, _INDEX), "index"),
    "entry": Operation((_INDEX,), None),
    "found": Operation((_INDEX,), "truth"),
    "same": Operation((_INDEX, _INDEX), "truth"),
    # Positions: a truth moved by one, and whether it holds at any. `present` is true at each
    # position of the head.
    "present": Operation((), "truth"),
    "previous": Operation((_TRUTH,), "truth"),
    "next": Operation((_TRUTH,), "truth"),
    "somewhere": Operation((_TRUTH,), "truth"),
}

COMPARISONS = frozenset({"less", "at_most", "equal", "differ"})
SHIFTS = {"previous": -1, "next": 1}
# The axis of what reads no tensor but varies with the head's positions.
HEAD_AXIS = ""
