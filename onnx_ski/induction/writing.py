"""Writes found clauses as a rule file, with the declarations that `inject` needs and no more."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from onnx_ski.circuit.schema import TEXT, Feature, Schema, loose
from onnx_ski.errors import counted
from onnx_ski.host.head import Head
from onnx_ski.induction.goals import Binned, Bins
from onnx_ski.induction.growing import Found
from onnx_ski.induction.search import Body
from onnx_ski.language.printer import named, number, print_clause, print_declaration, term
from onnx_ski.language.syntax import LIST, NOT, Clause, Compound, Quoted, Term, Variable


def variable(name: str) -> Term:
    """Spell a name as a variable that still matches it, or else as an atom."""
    word = re.sub(r"[\s.\-]+", "_", re.sub(r"(?<=\S)\s*\([^()]*\)\s*$", "", name).strip())
    word = word[:1].upper() + word[1:]
    return (
        named(word)
        if isinstance(named(word), Variable) and loose(word) == loose(name)
        else term(name)
    )


def _number(value: float) -> Term:
    return number(int(value) if float(value).is_integer() and abs(value) < 1e15 else float(value))


def _constant(text: str) -> Term:
    return number(int(text)) if re.fullmatch(r"0|-?[1-9]\d{0,14}", text) else term(text)


def _listed(items: Sequence[Term]) -> Term:
    return term(LIST, *items)


class Writer:
    def __init__(self, schema: Schema, head: Head, bins: Bins) -> None:
        self.schema, self.head, self.bins = schema, head, bins
        names = list(
            dict.fromkeys(
                name for feature in schema.features for name in (feature.run, feature.name) if name
            )
        )
        spelt = {name: variable(name) for name in names}
        is_unique = len(set(spelt.values())) == len(names)
        self.names = spelt if is_unique else {name: named(name) for name in names}

    def _range(self, own: Binned, subject: Term, bins: frozenset[int]) -> Term:
        assert own.thresholds is not None
        if own.size - 1 in bins:
            return term("missing", subject)
        low, high = [
            own.thresholds[at - 1] if 0 < at < own.size - 1 else None
            for at in (min(bins), max(bins) + 1)
        ]
        if own.is_flag:
            return term("=", subject, number(int(low is not None)))
        if low is None or high is None:
            return (
                term("<", subject, _number(high or 0))
                if low is None
                else term(">=", subject, _number(low))
            )
        if own.is_whole and high - low == 1:
            return term("=", subject, _number(low))
        return term("in", subject, _listed([_number(low), _number(high)]))

    def _membership(self, own: Binned, subject: Term, bins: frozenset[int]) -> Term:
        is_outside = own.size - 1 in bins
        texts = [
            [*own.values, ""][at]
            for at in sorted(frozenset(range(own.size)) - bins if is_outside else bins)
        ]
        values = [
            term(Quoted(text)) if own.feature.is_text else _constant(text) for text in texts if text
        ]
        goals = [
            term("member", subject, _listed(values)) if values[1:] else term("=", subject, *values)
        ] * bool(values)
        goals += [term("missing", subject)] * ("" in texts)
        goal = term(";", *goals) if goals[1:] else goals[0]
        return term(NOT, goal) if is_outside else goal

    def _goals(self, body: Body) -> Iterator[Term]:
        """Two goals on one number are one range."""
        merged: dict[int, frozenset[int]] = {}
        for goal in body.goals:
            merged[goal.feature] = merged.get(goal.feature, goal.bins) & goal.bins
        for feature, bins in merged.items():
            own = self.bins.features[feature]
            yield (self._membership if own.thresholds is None else self._range)(
                own, self.names[own.feature.name or ""], bins
            )

    def clause(self, column: int, weight: float, unit: float, body: Body | None = None) -> str:
        """Round to a hundredth of `unit`, even if large weights all but cancel."""
        task, names = self.head.task, self.head.task.classes.names
        if task.gives_values:
            head = term("output", *[self._outputs()[column]] * (task.width > 1))
        else:
            if task.gives_one and len(names) == 2:
                column, weight = int((weight > 0) == (column == task.width - 1)), abs(weight)
            head = term("class", _constant(names[column]))
        rounded = round(weight, 2 - round(math.log10(unit)))
        goals = tuple(self._goals(body)) if body else ()
        is_whole = 10 <= abs(rounded) < 1e15 and rounded.is_integer()
        return print_clause(Clause(head, goals, int(rounded) if is_whole else rounded, 0, 0))

    def comment(self, found: Found) -> str:
        fixes, breaks = (
            ("brings {:,} nearer", "takes {:,} further")
            if self.head.task.gives_values
            else ("fixes {:,}", "breaks {:,}")
        )
        return (
            f"% {counted(found.rows, 'row')}. Of {found.held_back:,} held back, "
            f"it {fixes.format(found.fixes)} and {breaks.format(found.breaks)}."
        )

    def _outputs(self) -> list[Term]:
        task = self.head.task
        return [
            named(name)
            for name in task.classes.declared or [f"Output{k + 1}" for k in range(task.width)]
        ]

    def declarations(self, bodies: Sequence[Body], say: float, names_head: bool) -> list[str]:
        """`names_head` is for a model that has other heads."""
        used = [self.bins.features[goal.feature].feature for body in bodies for goal in body.goals]
        own, task = self.schema.own_features, self.head.task
        inputs = {given.name: given for given in self.schema.fed}
        is_self_named = all(f.name == f.columns[0].tensor for f in own) and all(
            isinstance(self.names[f.name or ""], Variable) for f in used
        )
        groups = [list(group) for _, group in groupby(own, lambda f: f.run or id(f))]
        sides = [
            f
            for f in self.schema.features
            if f.columns
            and f not in own
            and any((f.run or f.name) == (u.run or u.name) for u in used)
        ]
        side_groups = [list(group) for _, group in groupby(sides, lambda f: f.run or id(f))]
        found: list[Compound] = (
            []
            if is_self_named
            else [term("features", _listed([self._subject(group[0]) for group in groups]))]
        )
        for first, *_ in side_groups:
            dtype = inputs[first.columns[0].tensor].dtype
            found.append(
                term(
                    "side_input",
                    named(first.columns[0].tensor),
                    *[term("text" if dtype == TEXT else dtype)] * (dtype != "float32"),
                )
            )
        found += [part for group in (*groups, *side_groups) for part in self._encoding(group)]
        if any(group[0].values and not group[0].is_text for group in groups):
            found += [
                term("alias", _constant(name), _listed(list(map(_constant, values))))
                for name, values in self.schema.aliases.items()
            ]
        if task.gives_values and (task.width > 1 or names_head):
            found.append(
                term(
                    "outputs",
                    _listed(self._outputs() if task.width > 1 else [named(self.head.name)]),
                )
            )
        elif not task.gives_values and (
            names_head or task.classes.declared or (task.width == 1 and not self.head.activation)
        ):
            found.append(
                term(
                    "classes",
                    *[term(self.head.name)] * names_head,
                    _listed(list(map(_constant, task.classes.names))),
                )
            )
        if (threshold := getattr(task, "threshold", 0.5)) != 0.5:
            found.append(term("threshold", number(threshold)))
        return [
            print_declaration(part) for part in (*found, *[term("say", _number(say))] * (say != 1))
        ]

    def _subject(self, feature: Feature) -> Term:
        return self.names[name] if (name := feature.run or feature.name) else Variable("_", 0, 0)

    def _encoding(self, group: list[Feature]) -> Iterator[Compound]:
        first, subject = group[0], self._subject(group[0])
        if first.run:
            spots = [int((f.name or "").removeprefix(first.run).replace("_", "-")) for f in group]
            spans = [
                [spot for _, spot in run]
                for _, run in groupby(enumerate(spots), lambda pair: pair[1] - pair[0])
            ]
            yield term(
                "run",
                subject,
                _listed([term("..", number(span[0]), number(span[-1])) for span in spans]),
            )
        values = list(map(_constant, first.values))
        if first.scaler:
            yield term("standardised", subject, *map(number, first.scaler))
        elif first.encoding == "one_hot" and not first.is_text:
            yield term(
                "one_hot", subject, _listed(values), *[term("drop_first")] * first.drops_first
            )
        elif first.encoding == "coded" and not first.is_text:
            yield term(
                "coded",
                subject,
                _listed(
                    [term("=", value, _number(code)) for value, code in zip(values, first.codes)]
                ),
            )
