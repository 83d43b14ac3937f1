"""Lays the declared features over the model's input columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx_ski import limits
from onnx_ski.circuit.schema import TEXT, Column, Feature, Input, Names, Schema
from onnx_ski.errors import RuleError, counted, listing, suggestion
from onnx_ski.language.program import Program

# Wider inputs, such as images, get features only where the rules name them.
_WIDEST_TABLE = 10_000


class WrongWidth(RuleError):
    """The features do not fill the model's columns. `cause` says so, without any advice."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Interface:
    """What a host offers to rules."""

    inputs: tuple[Input, ...]
    # How the host's own encoders expose each text column.
    encoders: Mapping[Column, Feature] = field(default_factory=dict)
    # Finds a column of any tensor, or raises LookupError with the reason.
    locate: Callable[[str, int], Column] | None = None
    # The same for one of several columns at each position of a tensor.
    locate_along: Callable[[str, int, int], Column] | None = None


def lay_out(program: Program, host: Interface | None, names: Sequence[str | None] | None) -> Schema:
    """Build the schema. `names` stands in for a `features` declaration, and so may input names.

    Without a host, the features fill one float32 input called `features`.
    """
    declared = program.declarations
    if declared.features is not None:
        if names is not None and not _same_order(declared.features, names):
            message = f"these features differ from --features {listing(names)}"
            raise _error(program, ":- features", message, "Give them in one place only.")
        names = declared.features
    if host is None:
        width = sum(f.width for f in _described(program, names or []))
        sequences = {t: (None, n)[: 1 + (n > 1)] for t, _, n in declared.sequences.values()}
        sequences |= {declared.mask: (None,)} if declared.mask else {}
        own = [Input("features", "float32", (width,))] if width else []
        host = Interface((*own, *(Input(t, "float32", shape) for t, shape in sequences.items())))
        names = names or None
    if names is None:
        inputs, features = host.inputs, _from_input_names(program, host)
    else:
        inputs, features = _over_inputs(program, host, _described(program, names))
    side_inputs, extras = _extras(program, host)
    features = [*features, *extras, *_sequences(program, host)]
    mask = _mask(program, host)
    schema = Schema(inputs, tuple(features), tuple(side_inputs), declared.aliases, mask)
    _check_names(program, schema)
    return schema


def _error(program: Program, subject: str, message: str, hint: str) -> RuleError:
    if subject in program.declarations.offsets:
        return program.source.error(program.declarations.offsets[subject], message, hint)
    return RuleError(f"{message}. {hint}")


def _same_order(declared: Sequence[str | None], given: Sequence[str | None]) -> bool:
    index = Names(declared)
    return len(declared) == len(given) and all(
        name is None or declared[position] is None or index.find(name) == position
        for position, name in enumerate(given)
    )


def _described(program: Program, names: Sequence[str | None]) -> list[Feature]:
    """Give each name its declared encoding, and spell runs out position by position."""
    declared, index = program.declarations, Names(names)
    encodings = {index.find(name): value for name, value in declared.encodings.items()}
    runs = {index.find(name): value for name, value in declared.runs.items()}
    features: list[Feature] = []
    width = 0
    for position, name in enumerate(names):
        feature = Feature(name, **encodings.get(position, {}))
        width += feature.width * len(runs.get(position, [0]))
        if width > limits.COLUMNS:
            raise RuleError(f"the features take more columns than the limit of {limits.COLUMNS:,}.")
        if position in runs:
            spots = [str(spot).replace("-", "_") for spot in runs[position]]
            features += [replace(feature, name=f"{name}{spot}", run=name) for spot in spots]
        else:
            features.append(feature)
    return features


def _from_input_names(program: Program, host: Interface) -> list[Feature]:
    features: list[Feature] = []
    for given in host.inputs:
        if given.width == 1:
            described = _described(program, [given.name])
            features += _placed(program, host, described, given.columns())
        elif (given.width or 0) <= _WIDEST_TABLE:
            columns = given.columns()
            features += _placed(program, host, [Feature()] * len(columns), columns)
    return features


def _over_inputs(
    program: Program, host: Interface, features: list[Feature]
) -> tuple[tuple[Input, ...], list[Feature]]:
    inputs, width = host.inputs, sum(feature.width for feature in features)
    if len(inputs) == 1 and inputs[0].shape == (None,):
        inputs = (replace(inputs[0], shape=(width,)),)
    sized = [given for given in inputs if given.width]
    tables = [given for given in sized if len(given.shape) < 2]
    # Columns that the model itself names are matched by name, whatever the listed order.
    by_name = Names(given.name if given.width == 1 else None for given in inputs)
    matches = [by_name.find(feature.name or "") for feature in features]
    named = [inputs[match] for match in dict.fromkeys(matches) if match is not None]
    if features and len(named) == len(features):
        found = _placed(program, host, features, [given.columns()[0] for given in named])
        others = replace(host, inputs=tuple(given for given in inputs if given not in named))
        found += _from_input_names(program, others)
        order = [given.name for given in inputs]
        return inputs, sorted(found, key=lambda feature: order.index(feature.columns[0].tensor))
    for covered in (sized, tables):
        if sum(given.width or 0 for given in covered) <= limits.COLUMNS:
            columns = [column for given in covered for column in given.columns()]
            has_text = any(column.dtype == TEXT for column in columns)
            if len(columns) == (len(features) if has_text else width):
                return inputs, _placed(program, host, features, columns)
    takes = listing(f"{given.name} ({given.width or 'any number'})" for given in inputs)
    message = f"the features fill {counted(width, 'column')}, but the model takes {takes}"
    hint = "List every column in the model's order, with _ for one that the rules do not use."
    raise WrongWidth(str(_error(program, ":- features", message, hint)), message)


def _placed(
    program: Program, host: Interface, features: list[Feature], columns: list[Column]
) -> list[Feature]:
    placed, start = [], 0
    for feature in features:
        is_text = columns[start].dtype == TEXT
        span = tuple(columns[start : start + (1 if is_text else feature.width)])
        start += len(span)
        if is_text:
            encoder = host.encoders.get(span[0], Feature(values=feature.values))
            placed.append(replace(encoder, name=feature.name, columns=span))
        elif start + len(features) - len(placed) - 1 > len(columns):
            message = f"'{feature.name}' needs {feature.width} columns, more than the model has"
            raise _error(program, feature.name or "", message, "Is it coded, and not one-hot?")
        else:
            placed.append(replace(feature, columns=span, reads=span))
    return placed


def _extras(program: Program, host: Interface) -> tuple[list[Input], list[Feature]]:
    """Make the features that the host's inputs do not carry."""
    declared = program.declarations
    side_inputs, features = [], []
    for name in [*declared.side_inputs, *declared.tensors]:
        described = _described(program, [name])
        is_text = declared.side_inputs.get(name) == TEXT
        width = len(described) if is_text else sum(feature.width for feature in described)
        if name in declared.tensors and host.locate:
            tensor, first = declared.tensors[name]
            try:
                columns = [host.locate(tensor, first + offset) for offset in range(width)]
            except LookupError as error:
                raise _error(program, name, *error.args) from None
            features += [replace(f, columns=()) for f in _placed(program, host, described, columns)]
        else:
            side_inputs.append(Input(name, declared.side_inputs.get(name, "float32"), (width,)))
            features += _placed(program, host, described, side_inputs[-1].columns())
    return side_inputs, features


def _along(program: Program, host: Interface, subject: str, *where: Any) -> Column:
    if host.locate_along is None:
        tensor, position, count = where
        return Column(tensor, position, "float32", "last" if count > 1 else "whole")
    try:
        return host.locate_along(*where)
    except LookupError as error:
        raise _error(program, subject, *error.args) from None


def _sequences(program: Program, host: Interface) -> list[Feature]:
    return [
        replace(_described(program, [name])[0], reads=(_along(program, host, name, *where),))
        for name, where in program.declarations.sequences.items()
    ]


def _mask(program: Program, host: Interface) -> Column | None:
    usual = [g.name for g in host.inputs if g.name == "attention_mask" and len(g.shape) == 1]
    name = program.declarations.mask or next(iter(usual), None)
    return _along(program, host, ":- mask", name, 0, 1) if name else None


def _check_names(program: Program, schema: Schema) -> None:
    seen: set[str] = set()
    for name in (feature.name for feature in schema.features if feature.name):
        if name in seen:
            raise _error(program, name, f"two features are called '{name}'", "Rename one.")
        seen.add(name)
    declared = program.declarations
    for name in seen.intersection(declared.outputs or ()):
        raise _error(program, ":- outputs", f"'{name}' is a feature too", "Rename one.")
    known = Names([*seen, *{feature.run for feature in schema.features}])
    for name in [*declared.encodings, *declared.runs, *filter(None, declared.scales)]:
        if known.find(name) is None:
            hint = suggestion(name, seen, "List it in ':- features([…]).'")
            raise _error(program, name, f"unknown feature '{name}'", hint)
