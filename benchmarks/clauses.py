"""Random clauses over 100 features, and the baseline that gives each operator a node of its own."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, helper, numpy_helper

FEATURES, CLASSES, GOALS = 100, 3, 4
SIZES = (FEATURES, 64, 32, CLASSES)

# A class, and for each goal a feature, a sign (1 for >, −1 for <) and a threshold.
Clause = tuple[int, list[tuple[int, int, float]]]


def random_clauses(count: int, seed: int) -> list[Clause]:
    """Make each clause rare enough that about half of all uniform rows meet one."""
    random, share = np.random.default_rng(seed), (0.7 / count) ** (1 / GOALS)
    features, signs = (
        random.integers(FEATURES, size=(count, GOALS)),
        random.choice([-1, 1], (count, GOALS)),
    )
    widths = share * random.uniform(0.7, 1.3, (count, GOALS))
    thresholds = np.where(signs < 0, widths, 1 - widths).round(5)
    goals = zip(features.tolist(), signs.tolist(), thresholds.tolist())
    return [(1 + index % (CLASSES - 1), list(zip(*parts))) for index, parts in enumerate(goals)]


def written(clauses: list[Clause], heads: Sequence[str] = ("class",)) -> str:
    """Write the clauses. Each of the heads has every class in turn."""
    lines = [f":- features([{', '.join(f'F{k}' for k in range(FEATURES))}]).", ":- unordered."]
    for index, (label, goals) in enumerate(clauses):
        body = ", ".join(
            f"F{feature} {'>' if sign > 0 else '<'} {at}" for feature, sign, at in goals
        )
        lines.append(f"{heads[index // (CLASSES - 1) % len(heads)]}({label}) :- {body}.")
    return "\n".join(lines) + "\n"


def rows_for(clauses: list[Clause], count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.random.default_rng(seed).random((count, FEATURES), np.float32), np.zeros(count, int)
    for label, goals in clauses:
        y[np.all([sign * (x[:, feature] - at) > 0 for feature, sign, at in goals], axis=0)] = label
    return x, y


def node_for_each_operator(host: ModelProto, clauses: list[Clause]) -> ModelProto:
    """Join each class's fuzzy truth to the last hidden layer, sharing every common term."""
    model, nodes, known = ModelProto(), [], {}
    model.CopyFrom(host)

    def constant(value: object, dtype: type = np.float32) -> str:
        array = np.array(value, dtype)
        key = array.tobytes(), array.shape
        if key not in known:
            known[key] = f"constant{len(known)}"
            model.graph.initializer.append(numpy_helper.from_array(array, known[key]))
        return known[key]

    def op(kind: str, *inputs: str, **attributes: int) -> str:
        if (kind, inputs) not in known:
            known[kind, inputs] = f"term{len(known)}"
            nodes.append(helper.make_node(kind, inputs, [known[kind, inputs]], **attributes))
        return known[kind, inputs]

    def goal(feature: int, sign: int, at: float) -> str:
        column = op("Gather", "input", constant([feature], np.int64), axis=1)
        scaled = op("Mul", op("Sub", column, constant(at)), constant(sign * 7.0))
        return op("Clip", op("Add", scaled, constant(0.5)), constant(0), constant(1))

    bodies = [(label, op("Min", *[goal(*parts) for parts in goals])) for label, goals in clauses]
    truths = [op("Max", *[body for label, body in bodies if label == k]) for k in range(1, CLASSES)]
    *layers, last = model.graph.node
    last.input[0] = op("Concat", last.input[0], *truths, axis=1)
    last.input[1] = op("Concat", last.input[1], constant(np.ones((CLASSES, len(truths)))), axis=1)
    model.graph.CopyFrom(
        helper.make_graph(
            [*layers, *nodes, last],
            "baseline",
            host.graph.input,
            host.graph.output,
            model.graph.initializer,
        )
    )
    return model
