"""Rows to try rules on, for when there are no data: near their thresholds, or aimed at a clause.

Aiming is a quick guess, which reads a truth from the top down. Whether it hit is then measured.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from onnx_ski.circuit.operations import COMPARISONS, SHIFTS, Array, Node
from onnx_ski.circuit.schema import TEXT, Column, Feature
from onnx_ski.circuit.theory import Theory

# A value for each column, at a position if it is a sequence's.
Aim = dict[tuple[Column, int], Any]
_OPPOSITE = {"less": "at_most", "at_most": "less", "equal": "differ", "differ": "equal"}
# The position that an aim is for.
MIDDLE = 4


class RowMaker:
    def __init__(self, theory: Theory) -> None:
        self.circuit, self.schema = theory.circuit, theory.schema
        self.random, self._pick = np.random.default_rng(0), Random(0)
        self._positions: dict[Column, list[int]] = defaultdict(list)
        for position, feature in enumerate(self.schema.features):
            for column in feature.sources:
                self._positions[column].append(position)
        self._near: dict[Column, list[Any]] = defaultdict(list)
        circuit = self.circuit
        for op, args, data in zip(circuit.ops, circuit.args, circuit.data):
            if op in COMPARISONS and (
                threshold := self._threshold(*args) or self._threshold(*args[::-1])
            ):
                self._near[threshold[0]].append(threshold[1])
            elif op in ("text_is", "find") and circuit.ops[args[0]] == "column":
                keys = [data] if op == "text_is" else circuit.tables[data.table][:8].tolist()
                self._near[circuit.data[args[0]]] += keys
            elif op == "holds" and circuit.ops[args[0]] == "column":
                self._near[circuit.data[args[0]]] += [0, 1]

    def _threshold(self, side: Node, other: Node) -> tuple[Column, float] | None:
        """If a column meets a constant, give it and the constant in the column's own units."""
        circuit = self.circuit
        constant = circuit.value(
            circuit.args[other][0] if circuit.ops[other] == "parameter" else other
        )
        if constant is None or not abs(constant) < 1e30:
            return None
        if circuit.ops[side] == "unscaled":
            mean, deviation = circuit.data[side]
            side, constant = circuit.args[side][0], (constant - mean) / deviation
        return (circuit.data[side], constant) if circuit.ops[side] == "column" else None

    def scatter(self, feeds: Mapping[str, Array]) -> None:
        """Give each column that is in `feeds` values on both sides of its thresholds."""
        for feature in self.schema.features:
            columns = [c for c in feature.columns or feature.reads if c.tensor in feeds]
            for column, values in zip(
                columns, self._values(feature, feeds[columns[0].tensor]) if columns else ()
            ):
                with np.errstate(all="ignore"):
                    _cells(feeds, column)[...] = values

    def _values(self, feature: Feature, tensor: Array) -> list[Array]:
        random, column = self.random, (feature.columns or feature.reads)[0]
        shape, near = _cells({column.tensor: tensor}, column).shape, self._near.get(column, [])
        if column.dtype == TEXT:
            return [random.choice(np.array([*feature.values, *near] or [""], object), shape)]
        if feature.values:
            picks = random.integers(len(feature.values), size=shape)
            if feature.codes:
                return [np.array(feature.codes)[picks]]
            return [picks == value for value in range(feature.drops_first, len(feature.values))]
        is_whole = "float" not in column.dtype
        if not near:
            return [random.integers(0, 2 if is_whole else 4, shape)] if feature.name else []
        centres = random.choice(np.array(near), shape)
        if is_whole:
            # A whole number may index a table, so it stays at or just under what the rules name.
            return [centres.astype(np.int64) - random.integers(0, 2, shape) * (centres > 0)]
        between = random.uniform(min(near), max(near), shape)
        beside = centres + random.choice([-0.5, -0.1, 0, 0.1, 0.5], shape) * np.maximum(
            np.abs(centres), 1
        )
        return [np.where(random.random(shape) < 1 - 2 / (1 + len(set(near))), between, beside)]

    def aim(self, truths: Sequence[Node]) -> Aim:
        """Guess at values that make all of these truths hold."""
        found, ranges, row = Aim(), dict[tuple[Column, int], list[float]](), self._pick.random()
        circuit, stack = self.circuit, [(truth, True, MIDDLE) for truth in truths]
        for _ in range(10_000):
            if not stack:
                break
            node, wanted, at = stack.pop()
            op, args = circuit.ops[node], circuit.args[node]
            if op in ("and", "or"):
                # A row that is complete shows more than one that holds for want of a value.
                options = [arg for arg in args if circuit.ops[arg] != "missing"] or args
                chosen = args if (op == "and") == wanted else [self._pick.choice(options)]
                stack += [(arg, wanted, at) for arg in chosen]
            elif op in ("not", "weigh", "somewhere", *SHIFTS):
                stack.append((args[0], wanted != (op == "not"), at + SHIFTS.get(op, 0)))
            elif op in COMPARISONS:
                self._narrow(
                    ranges, op if wanted else _OPPOSITE[op], args[:: 1 if wanted else -1], at
                )
            elif args:
                found |= {
                    (column, at * bool(column.along)): value
                    for column, value in self._set(node, wanted, row)
                }
        for (column, at), (low, high) in ranges.items():
            found.setdefault((column, at), self._within(column, low, high))
        return found

    def shown(
        self, feeds: Mapping[str, Array], row: int, columns: Sequence[Column]
    ) -> dict[str, str]:
        """Spell out one row's values for the features that have these columns."""
        found = {}
        for position in sorted({at for column in columns for at in self._positions[column]}):
            feature = self.schema.features[position]
            read = feature.columns if feature.is_text else feature.reads
            if values := [
                _cells(feeds, c)[row].flat[-1] if c.along else _cells(feeds, c)[row]
                for c in read
                if c.tensor in feeds
            ]:
                found[feature.name or f"column {position + 1}"] = _spelt(feature, values)
        return found

    def _narrow(
        self, ranges: dict[tuple[Column, int], list[float]], op: str, sides: Sequence[Node], at: int
    ) -> None:
        for is_upper, threshold in enumerate(
            (self._threshold(*sides[::-1]), self._threshold(*sides))
        ):
            if threshold and op != "differ":
                column, constant = threshold
                own = ranges.setdefault((column, at * bool(column.along)), [-math.inf, math.inf])
                step = (op == "less") * (
                    1 if "float" not in column.dtype else 1e-6 * abs(constant) + 1e-9
                )
                if is_upper or op == "equal":
                    own[1] = min(own[1], constant - step)
                if not is_upper or op == "equal":
                    own[0] = max(own[0], constant + step)

    def _within(self, column: Column, low: float, high: float) -> float:
        if "float" not in column.dtype:
            return math.ceil(low) if low > -math.inf else math.floor(high)
        if math.inf in (-low, high):
            # Just past its threshold, a value meets the fewest other clauses.
            end, sign = (low, 1) if high == math.inf else (high, -1)
            return end + sign * self._pick.random() ** 4 * max(abs(end), 1) / 10
        return low + self._pick.random() * (high - low)

    def _set(self, node: Node, wanted: bool, row: float) -> list[tuple[Column, Any]]:
        circuit = self.circuit
        op, subject = circuit.ops[node], circuit.args[node][0]
        if op in ("found", "entry") and wanted and circuit.ops[subject] == "find":
            cells = (
                circuit.tables[circuit.data[node]][1:]
                if op == "entry"
                else circuit.tables[circuit.data[subject].table]
            )
            rows = np.flatnonzero(cells) if op == "entry" else range(len(cells))
            return self._keyed(subject, int(rows[int(row * len(rows))]) + 1) if len(rows) else []
        if circuit.ops[subject] != "column":
            return []
        column = circuit.data[subject]
        if op == "holds":
            feature = next((self.schema.features[at] for at in self._positions[column][-1:]), None)
            others = feature.reads if wanted and feature and feature.encoding == "one_hot" else ()
            return [*[(other, 0) for other in others], (column, int(wanted))]
        if (
            wanted
            and op in ("missing", "text_is")
            and (column.dtype == TEXT or "float" in column.dtype)
        ):
            return [(column, circuit.data[node] or ("" if column.dtype == TEXT else math.nan))]
        return []

    def _keyed(self, find: Node, index: int) -> list[tuple[Column, Any]]:
        """Give the values at which a lookup finds this row."""
        circuit = self.circuit
        if circuit.ops[find] != "find" or not index:
            return []
        (subject,), key = circuit.args[find], circuit.tables[circuit.data[find].table][index - 1]
        if circuit.ops[subject] == "pair":
            parts = divmod(int(key), circuit.data[subject])
            return [
                pair
                for part, own in zip(circuit.args[subject], parts)
                for pair in self._keyed(part, own)
            ]
        return [(circuit.data[subject], key)] if circuit.ops[subject] == "column" else []


def _cells(feeds: Mapping[str, Array], column: Column) -> Array:
    """A view of a column's values: [examples], or [examples, positions]."""
    tensor = feeds[column.tensor]
    if column.along == "last":
        return tensor.reshape(len(tensor), -1, tensor.shape[-1])[..., column.position]
    if column.along == "first":
        return tensor.reshape(len(tensor), tensor.shape[1], -1)[:, column.position]
    flat = tensor.reshape(len(tensor), -1)
    return flat if column.along else flat[:, column.position]


def place(feeds: Mapping[str, Array], aims: Sequence[Aim]) -> None:
    """Write each aim into a row of its own."""
    views: dict[Column, Array] = {}
    with np.errstate(all="ignore"):
        for row, aim in enumerate(aims):
            for (column, at), value in aim.items():
                if column.tensor in feeds and (
                    column.dtype == TEXT or "float" in column.dtype or abs(value) < 2**63
                ):
                    cells = (
                        views[column]
                        if column in views
                        else views.setdefault(column, _cells(feeds, column))
                    )
                    # Every other row has its aim at the very end, where `last` looks.
                    spot = (at - MIDDLE - 1) if row % 2 else at
                    cells[(row, spot % cells.shape[1]) if column.along else row] = value


def _spelt(feature: Feature, values: list[Any]) -> str:
    if isinstance(values[0], str):
        return values[0] if values[0] in feature.values else f'"{values[0]}"'
    if values[0] != values[0]:
        return "missing"
    if feature.encoding == "one_hot":
        on = [name for name, value in zip(feature.values[feature.drops_first :], values) if value]
        return "/".join(on) or (feature.values[0] if feature.drops_first else "another value")
    if values[0] in feature.codes:
        return feature.values[feature.codes.index(values[0])]
    if feature.scaler:
        return f"{float(values[0]) * feature.scaler[1] + feature.scaler[0]:.7g}"
    return str(values[0]).removesuffix(".0")
