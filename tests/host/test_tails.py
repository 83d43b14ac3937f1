"""Heads made of random chains of real tail operators. Each is refused, or right in every output."""

import numpy as np
import pytest
from onnx import helper

import onnx_ski
from tests.hosts import dense, outputs

ROWS = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32) * 2
HOLDS = ROWS[:, 0] > 0


class Tail:
    """Builds a chain after `y`, and knows what each output means."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.width = int(random.choice([1, 2, 3, 5]))
        self.host, self.meanings = dense((4, 8, self.width), seed=seed), {}
        del self.host.graph.output[:]
        x = self.maybe_shown("y", "logits")
        for _ in range(random.integers(3)):
            x = self.monotone(x)
        self.logits = x = self.maybe_shown(x, "logits")
        self.is_exclusive = self.width > 1 and random.random() < 0.7
        if self.is_exclusive:
            shares = [
                lambda: self.op("Softmax", x),
                lambda: self.op("Div", e := self.op("Exp", self.centred(x)), self.total(e)),
            ][random.integers(2)]()
        else:
            shares = self.op(random.choice(["Sigmoid", "Sigmoid", "HardSigmoid"]), x)
        self.shares = shares
        endings = [self.probabilities, self.logarithms, self.percentages, self.decision, self.top]
        for ending in random.permutation(len(endings) - 1)[: random.integers(1, 4)]:
            endings[ending]()
        if self.is_exclusive and random.random() < 0.3:
            self.top()

    def op(self, op_type, *inputs, **attributes):
        graph, names = self.host.graph, []
        for given in inputs:
            names.append(given if isinstance(given, str) else f"c{len(graph.initializer)}")
            if not isinstance(given, str):
                graph.initializer.append(helper.make_tensor(names[-1], 1, [], [given]))
        graph.node.append(
            helper.make_node(str(op_type), names, [f"t{len(graph.node)}"], **attributes)
        )
        return graph.node[-1].output[0]

    def show(self, name, meaning, kind=1, width=None):
        if name not in self.meanings:
            self.meanings[name] = meaning
            self.host.graph.output.append(
                helper.make_tensor_value_info(name, kind, ["N", width or self.width])
            )
        return name

    def maybe_shown(self, name, meaning):
        return self.show(name, meaning) if self.random.random() < 0.25 else name

    def monotone(self, x):
        kind = self.random.choice(["Mul", "Div", "Add", "Identity", "Cast", "Clip"])
        operands = {"Mul": [0.4], "Div": [0.5], "Add": [0.7], "Clip": [-50.0, 50.0]}.get(kind, [])
        return self.op(kind, x, *operands, **({"to": 1} if kind == "Cast" else {}))

    def centred(self, x):
        return self.op("Sub", x, self.op("ReduceMax", x, axes=[1]))

    def total(self, x):
        return self.op("ReduceL1", x, axes=[1])

    def probabilities(self):
        self.show(self.shares, "shares")

    def logarithms(self):
        self.show(
            self.op("LogSoftmax", self.logits)
            if self.is_exclusive
            else self.op("Log", self.shares),
            "logarithms",
        )

    def percentages(self):
        self.show(self.op("Mul", self.shares, 100.0), "percentages")

    def decision(self):
        if self.is_exclusive:
            return self.show(
                self.op("ArgMax", self.random.choice([self.shares, self.logits]).item(), axis=1),
                "label",
                7,
                1,
            )
        return self.show(
            self.op(
                "Cast",
                self.op("Greater", self.shares, self.random.choice([0.2, 0.5, 0.9]).item()),
                to=7,
            ),
            "shares",
            7,
        )

    def top(self):
        self.show(self.op("ReduceMax", self.shares, axes=[1]), "top", 1, 1)


@pytest.mark.parametrize("kind", ["always", "never"])
@pytest.mark.parametrize("seed", range(100))
def test_a_random_tail_is_refused_or_right_in_every_output(seed, kind):
    tail = Tail(seed)
    target, column = (1, 0) if tail.width == 1 else (tail.width - 1,) * 2
    try:
        patched = onnx_ski.inject(
            tail.host, f":- features([A, B, C, D]).\n{kind}({target}) :- A > 0."
        )
    except onnx_ski.ModelError as error:
        assert "shares" not in tail.meanings.values() or "Clip" in str(tail.host.graph), error
        return
    before, after, wanted = outputs(tail.host, ROWS), outputs(patched, ROWS), kind == "always"
    for name, meaning in tail.meanings.items():
        np.testing.assert_array_equal(after[name][~HOLDS], before[name][~HOLDS])
        found = after[name][HOLDS]
        shares = {
            "shares": found,
            "logarithms": np.exp(found.clip(max=9)),
            "percentages": found / 100,
        }.get(meaning)
        if shares is not None:
            np.testing.assert_allclose(shares[:, column], wanted, atol=1e-5)
            assert 0 <= shares.min() <= shares.max() <= 1 + 1e-6
            assert not tail.is_exclusive or np.allclose(shares.sum(axis=1), 1, atol=1e-5)
        elif meaning == "label":
            assert ((found == target) == wanted).all()
        elif meaning == "top":
            assert (found >= (1 - 1e-5 if wanted else 1 / (tail.width - 1) - 1e-5)).all()
        else:
            assert (
                ((found.argmax(axis=1) == target) if tail.is_exclusive else found[:, column] > 0)
                == wanted
            ).all()
