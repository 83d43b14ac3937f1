"""The `:- name(…).` lines of a rule file, checked and collected."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx_ski import limits
from onnx_ski.circuit.schema import TEXT
from onnx_ski.errors import listing, suggestion
from onnx_ski.language.syntax import LIST, Compound, Number, Term, Variable, constant, spelled
from onnx_ski.source import Source


class Count(NamedTuple):
    """An `at_most` or an `at_least`, and the declaration that it was read from."""

    limit: int
    classes: tuple[Term, ...]
    term: Compound


@dataclass
class Declarations:
    features: list[str | None] | None = None
    classes: list[str] | None = None
    ordered: bool | None = None
    # Keyword arguments for each feature's `Feature`: its categories or its scaler.
    encodings: dict[str, dict[str, Any]] = field(default_factory=dict)
    runs: dict[str, list[int]] = field(default_factory=dict)
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    scales: dict[str | None, float] = field(default_factory=dict)
    tensors: dict[str, tuple[str, int]] = field(default_factory=dict)
    side_inputs: dict[str, str] = field(default_factory=dict)
    # Each sequence's tensor, and which of how many columns it is at each position.
    sequences: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    mask: str | None = None
    tables: dict[str, str] = field(default_factory=dict)
    exposed: list[Compound] = field(default_factory=list)
    # The classes of several heads, by the name of an output of each.
    heads: dict[str, list[str]] = field(default_factory=dict)
    outputs: list[str] | None = None
    counts: list[Count] = field(default_factory=list)
    goal_scales: list[tuple[Term, float]] = field(default_factory=list)
    threshold: float | None = None
    say: float | None = None
    trainable: list[Compound] = field(default_factory=list)
    # Where each feature, and each kind of declaration, is first mentioned.
    offsets: dict[str, int] = field(default_factory=dict)


class _Fault(Exception):
    """Carries the term at fault, and a message, to where the declaration's form is known."""


def _items(term: Term) -> tuple[Term, ...]:
    return term.args if isinstance(term, Compound) and term.name == LIST else (term,)


def _name(term: Term) -> str:
    if isinstance(term, Variable):
        return term.name
    if (value := constant(term)) is None:
        raise _Fault(term, "expected a name. Quote one that has spaces or punctuation")
    return spelled(value)


def _number(term: Term) -> float:
    if not isinstance(term, Number) or not math.isfinite(term.value):
        raise _Fault(term, "expected a number")
    return term.value


def _whole(term: Term, least: int) -> int:
    value = _number(term)
    if value != int(value) or not least <= value <= limits.COLUMNS:
        raise _Fault(term, f"expected a whole number from {least:,} to {limits.COLUMNS:,}")
    return int(value)


def _distinct(terms: tuple[Term, ...]) -> list[str]:
    names: dict[str, None] = {}
    for term in terms:
        if _name(term) in names:
            raise _Fault(term, f"'{_name(term)}' is listed twice")
        names[_name(term)] = None
    return list(names)


def _subjects(found: Declarations, term: Term) -> list[str]:
    for item in _items(term):
        found.offsets.setdefault(_name(item), item.start)
    return _distinct(_items(term))


def _encode(found: Declarations, term: Term, **encoding: Any) -> None:
    for name in _subjects(found, term):
        if found.encodings.setdefault(name, encoding) != encoding:
            raise _Fault(term, f"'{name}' is already declared in another way")


def _values(term: Term, terms: tuple[Term, ...]) -> tuple[str, ...]:
    if len(terms) < 2:
        raise _Fault(term, "expected a list of two values or more")
    return tuple(_distinct(terms))


def _features(found: Declarations, names: Term) -> None:
    features, named = list[str | None](), []
    for item in _items(names):
        if isinstance(item, Compound) and (item.name, len(item.args)) == ("unused", 1):
            features += [None] * _whole(item.args[0], 1)
        elif _name(item) == "_":
            features.append(None)
        else:
            features.append(_name(item))
            named.append(item)
        if len(features) > limits.COLUMNS:
            raise _Fault(item, f"more columns than the limit of {limits.COLUMNS:,}")
    _distinct(tuple(named))
    _once(found, "features", names, features)


def _classes(found: Declarations, first: Term, second: Term | None = None) -> None:
    listed = _distinct(_items(second or first))
    if (found.heads and not second) or (
        second and (found.classes or found.heads.setdefault(_name(first), listed) != listed)
    ):
        raise _Fault(first, "classes are already declared")
    if second:
        found.offsets.setdefault(_name(first), first.start)
    else:
        _once(found, "classes", first, listed)


def _once(found: Declarations, name: str, term: Term, value: object) -> None:
    """Saying the same again does no harm, and happens when one file is added to another."""
    if getattr(found, name) not in (None, value):
        raise _Fault(
            term, f"{name} {'are' if name.endswith('s') else 'is'} already declared in another way"
        )
    setattr(found, name, value)


def _threshold(found: Declarations, probability: Term) -> None:
    if not 0 < _number(probability) < 1:
        raise _Fault(probability, "a threshold is between 0 and 1")
    _once(found, "threshold", probability, _number(probability))


def _say(found: Declarations, say: Term) -> None:
    if not 0 <= _number(say) <= 1e6:
        raise _Fault(say, "a say is zero or more")
    _once(found, "say", say, _number(say))


def _table(found: Declarations, name: Term, file: Term) -> None:
    if isinstance(name, Variable) or _name(name) in found.tables:
        raise _Fault(name, "a table needs a name of its own, in lower case")
    found.offsets[f":- table {_name(name)}"] = file.start
    found.tables[_name(name)] = _name(file)


def _expose(found: Declarations, helpers: Term) -> None:
    for helper in _items(helpers):
        if not isinstance(helper, Compound) or helper.args:
            raise _Fault(helper, "expected the name of a helper with no arguments")
        found.exposed.append(helper)


def _sequence(found: Declarations, names: Term, tensor: Term) -> None:
    items = _items(names)
    for position, item in enumerate(items):
        if _name(item) != "_":
            found.sequences[_subjects(found, item)[0]] = (_name(tensor), position, len(items))


def _count(term: Compound) -> Count:
    classes = _items(term.args[1])
    _distinct(classes)
    return Count(_whole(term.args[0], 0), classes, term)


def _one_hot(found: Declarations, name: Term, values: Term, option: Term | None = None) -> None:
    if option is not None and constant(option) != "drop_first":
        raise _Fault(option, "the only option is drop_first")
    listed = _values(values, _items(values))
    _encode(found, name, encoding="one_hot", values=listed, drops_first=option is not None)


def _coded(found: Declarations, name: Term, values: Term) -> None:
    terms, codes = [], list[float]()
    for item in _items(values):
        is_pair = isinstance(item, Compound) and (item.name, len(item.args)) == ("=", 2)
        pair = item.args if isinstance(item, Compound) and is_pair else (item,)
        terms.append(pair[0])
        codes.append(_whole(pair[1], -limits.COLUMNS) if is_pair else codes[-1] + 1 if codes else 0)
    if len(set(codes)) < len(codes):
        raise _Fault(values, "two values have the same code")
    _encode(found, name, encoding="coded", values=_values(values, tuple(terms)), codes=tuple(codes))


def _standardised(found: Declarations, name: Term, mean: Term, deviation: Term) -> None:
    if not 1e-30 < _number(deviation) < 1e30 or abs(_number(mean)) > 1e30:
        raise _Fault(deviation, "a deviation is above zero, and both numbers are below 1e30")
    _encode(found, name, scaler=(_number(mean), _number(deviation)))


def _run(found: Declarations, name: Term, spans: Term) -> None:
    positions: list[int] = []
    for span in _items(spans):
        is_span = isinstance(span, Compound) and (span.name, len(span.args)) == ("..", 2)
        ends = span.args if isinstance(span, Compound) and is_span else (span, span)
        first = _whole(ends[0], -limits.COLUMNS)
        positions += range(first, _whole(ends[1], first) + 1)
        if len(positions) > limits.COLUMNS:
            raise _Fault(span, f"more positions than the limit of {limits.COLUMNS:,}")
    found.runs.update(dict.fromkeys(_subjects(found, name), positions))


def _alias(found: Declarations, name: Term, values: Term) -> None:
    found.aliases[_name(name)] = tuple(_distinct(_items(values)))


def _scale(found: Declarations, first: Term, second: Term | None = None) -> None:
    width = first if second is None else second
    if not 1e-30 < _number(width) < 1e30:
        raise _Fault(width, "a scale is above zero and below 1e30")
    if isinstance(first, Compound) and first.args and first.name != LIST:
        found.goal_scales.append((first, _number(width)))
        return
    for name in [None] if second is None else _subjects(found, first):
        found.scales[name] = _number(width)


def _tensor(found: Declarations, names: Term, tensor: Term, position: Term | None = None) -> None:
    first = 0 if position is None else _whole(position, 0)
    for offset, name in enumerate(_subjects(found, names)):
        found.tensors[name] = (_name(tensor), first + offset)


_SIDE_TYPES = {"float32": "float32", "float64": "float64", "int64": "int64", "text": TEXT}


def _side_input(found: Declarations, names: Term, dtype: Term | None = None) -> None:
    if dtype is not None and _name(dtype) not in _SIDE_TYPES:
        raise _Fault(dtype, f"a side input is one of {listing(_SIDE_TYPES)}")
    for name in _subjects(found, names):
        own = _SIDE_TYPES[_name(dtype)] if dtype else "float32"
        if found.side_inputs.setdefault(name, own) != own:
            raise _Fault(names, f"'{name}' is already a side input of another type")


def _trainable(found: Declarations, predicates: Term) -> None:
    for item in _items(predicates):
        named = (
            item.args[0] if isinstance(item, Compound) and item.name == "/" and item.args else item
        )
        if not isinstance(named, Compound):
            raise _Fault(item, "expected a predicate's name")
        found.trainable.append(named)


# Each declaration: how it is read, how many arguments it takes, and an example for messages.
_FORMS: dict[str, tuple[Callable[..., None] | None, tuple[int, ...], str]] = {
    "features": (_features, (1,), "features([Age, Sex, _, unused(3)])"),
    "classes": (_classes, (1, 2), "classes([deny, approve])"),
    "one_hot": (_one_hot, (2, 3), "one_hot(Sex, [female, male])"),
    "coded": (_coded, (2,), "coded(Suit, [hearts = 1, spades, diamonds, clubs])"),
    "standardised": (_standardised, (3,), "standardised(Age, 38.5816, 13.6402)"),
    "run": (_run, (2,), "run(Base, [-30..-1, 1..30])"),
    "alias": (_alias, (2,), "alias(y, [c, t])"),
    "scale": (_scale, (1, 2), "scale(Income, 5000)"),
    "tensor": (_tensor, (2, 3), "tensor(Striped, 'concepts', 4)"),
    "side_input": (_side_input, (1, 2), "side_input(Account, int64)"),
    "sequence": (_sequence, (2,), "sequence(Ids, 'input_ids')"),
    "mask": (lambda found, name: _once(found, "mask", name, _name(name)), (1,), "mask('valid')"),
    "table": (_table, (2,), "table(blocked, 'blocked.csv')"),
    "expose": (_expose, (1,), "expose(refer)"),
    "outputs": (
        lambda found, names: _once(found, "outputs", names, _distinct(_items(names))),
        (1,),
        "outputs([North, South, Total])",
    ),
    "at_most": (None, (2,), "at_most(1, [red, amber, green])"),
    "at_least": (None, (2,), "at_least(1, [red, amber, green])"),
    "threshold": (_threshold, (1,), "threshold(0.2)"),
    "say": (_say, (1,), "say(0.5)"),
    "trainable": (_trainable, (1,), "trainable([stretched, class(approve)])"),
    "ordered": (lambda found: setattr(found, "ordered", True), (0,), "ordered"),
    "unordered": (lambda found: setattr(found, "ordered", False), (0,), "unordered"),
}


def read_declarations(source: Source, terms: list[Term]) -> Declarations:
    found = Declarations()
    for term in terms:
        if not isinstance(term, Compound) or term.name not in _FORMS:
            name = source.text[term.start : term.end].partition("(")[0][:40]
            raise source.error(
                term.start, f"unknown declaration '{name}'", suggestion(name, _FORMS)
            )
        read, arities, example = _FORMS[term.name]
        found.offsets.setdefault(f":- {term.name}", term.start)
        try:
            if len(term.args) not in arities:
                raise _Fault(term, f"wrong number of arguments for {term.name}")
            if read is None:
                found.counts.append(_count(term))
            else:
                read(found, *term.args)
        except _Fault as fault:
            culprit, message = fault.args
            raise source.error(culprit.start, message, f"For example:  :- {example}.") from None
    return found
