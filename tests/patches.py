"""One patch of each kind, which between them use every operator that a patch can add."""

import numpy as np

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
        + f":- side_input(K, int64).\nnever(0) :- member(K, {list(range(99))}) ; member(A, {[k / 2 for k in range(99)]}).",
    ),
    "text": ("Softmax", ':- side_input(T, text).\nnever(0) :- T = "KP".'),
    "scores": (
        "Softmax",
        _FOUR
        + ":- expose(unsure).\nunsure :- confidence < 0.6.\nalways(probability(0) =< 0.3) :- A > 0.",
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
BIO = """:- classes([o, b, i]), sequence(Ids, 'ids').
never(i) :- \\+ previous((predicted(b) ; predicted(i))).
"""
SIDES = {"ids": (np.int64, ["N", "T"]), "attention_mask": (np.int64, ["N", "T"])}


def hosts_and_rules(dtype=np.float32, opset=17):
    found = {
        kind: (dense(last=last, dtype=dtype, opset=opset), rules)
        for kind, (last, rules) in _RULES.items()
    }
    tagger = passing(["T", 3], dtype=dtype, opset=opset, **SIDES)
    at_each = ":- classes([o, b, i]), sequence(Ids, 'ids').\nalways(o) :- next(Ids = 3), contains(Ids, [1, 2])."
    return found | {"positions": (tagger, at_each), "a sequence": (tagger, BIO)}
