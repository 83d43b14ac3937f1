"""The `:- name(…).` lines of a rule file, checked and collected."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onnx_ski.errors import suggestion
from onnx_ski.language import limits
from onnx_ski.language.source import Source
from onnx_ski.language.syntax import LIST, Compound, Number, Term, Variable, constant, spelled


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
    side_inputs: list[str] = field(default_factory=list)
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
    if found.features is not None:
        raise _Fault(names, "features are already declared")
    found.features, named = [], []
    for item in _items(names):
        if isinstance(item, Compound) and (item.name, len(item.args)) == ("unused", 1):
            found.features += [None] * _whole(item.args[0], 1)
        elif _name(item) == "_":
            found.features.append(None)
        else:
            found.features.append(_name(item))
            named.append(item)
        if len(found.features) > limits.COLUMNS:
            raise _Fault(item, f"more columns than the limit of {limits.COLUMNS:,}")
    _distinct(tuple(named))


def _classes(found: Declarations, names: Term) -> None:
    if found.classes is not None:
        raise _Fault(names, "classes are already declared")
    found.classes = _distinct(_items(names))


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
    for name in [None] if second is None else _subjects(found, first):
        found.scales[name] = _number(width)


def _tensor(found: Declarations, names: Term, tensor: Term, position: Term | None = None) -> None:
    first = 0 if position is None else _whole(position, 0)
    for offset, name in enumerate(_subjects(found, names)):
        found.tensors[name] = (_name(tensor), first + offset)


def _side_input(found: Declarations, names: Term) -> None:
    found.side_inputs += _subjects(found, names)


def _trainable(found: Declarations, predicates: Term) -> None:
    for item in _items(predicates):
        named = (
            item.args[0] if isinstance(item, Compound) and item.name == "/" and item.args else item
        )
        if not isinstance(named, Compound):
            raise _Fault(item, "expected a predicate's name")
        found.trainable.append(named)


# Each declaration: how it is read, how many arguments it takes, and an example for messages.
_FORMS: dict[str, tuple[Callable[..., None], tuple[int, ...], str]] = {
    "features": (_features, (1,), "features([Age, Sex, _, unused(3)])"),
    "classes": (_classes, (1,), "classes([deny, approve])"),
    "one_hot": (_one_hot, (2, 3), "one_hot(Sex, [female, male])"),
    "coded": (_coded, (2,), "coded(Suit, [hearts = 1, spades, diamonds, clubs])"),
    "standardised": (_standardised, (3,), "standardised(Age, 38.5816, 13.6402)"),
    "run": (_run, (2,), "run(Base, [-30..-1, 1..30])"),
    "alias": (_alias, (2,), "alias(y, [c, t])"),
    "scale": (_scale, (1, 2), "scale(Income, 5000)"),
    "tensor": (_tensor, (2, 3), "tensor(Striped, 'concepts', 4)"),
    "side_input": (_side_input, (1,), "side_input(Age)"),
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
            read(found, *term.args)
        except _Fault as fault:
            culprit, message = fault.args
            raise source.error(culprit.start, message, f"For example:  :- {example}.") from None
    return found
