"""A theory as plain data and back, so that a saved model is never compiled again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from onnx_ski.circuit.circuit import FALSE, TRUE, Circuit, verified_types
from onnx_ski.circuit.keys import Keys
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.schema import Column, Feature, Input, Schema
from onnx_ski.circuit.theory import Place, Rule, Theory, Trainable, Truth, Written
from onnx_ski.source import Source

Plain = Any
_DATA: dict[str, Callable[..., Any]] = {"column": Column, "find": Keys, "unscaled": lambda *x: x}


def in_order(theory: Theory, order: Sequence[Node]) -> Theory:
    """Keep these nodes, each of which must come after its operands, and drop the others."""
    old, new = theory.circuit, dict(zip(order, range(len(order)))).__getitem__

    def kept(column: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(column.__getitem__, order))

    ops, data = kept(old.ops), kept(old.data)
    used = {d if op == "entry" else d.table for op, d in zip(ops, data) if op in ("entry", "find")}
    circuit = Circuit(
        ops,
        tuple([tuple(map(new, args)) for args in kept(old.args)]),
        data,
        kept(old.owners),
        kept(old.types),
        {name: table for name, table in old.tables.items() if name in used},
        old.precision,
    )
    return theory.renumbered(circuit, new)


def pruned(theory: Theory) -> Theory:
    return in_order(theory, theory.circuit.reachable([TRUE, FALSE, *theory.roots()]))


def encode(theory: Theory, scales: Mapping[Node, float], elsewhere: Mapping[str, str]) -> Plain:
    """`scales` are the calibrated ones. `elsewhere` says where the graph holds some tables."""
    circuit = theory.circuit
    nodes: list[Plain] = list(zip(circuit.ops, circuit.args, circuit.data, circuit.owners))
    for node, scale in scales.items():
        nodes[node] = (*nodes[node], scale)
    return {
        "nodes": nodes,
        "precision": circuit.precision,
        "tables": {
            name: [table.dtype.name, elsewhere.get(name) or table.tolist()]
            for name, table in circuit.tables.items()
        },
        "schema": _plain_schema(theory.schema),
        **{name: getattr(theory, name) for name in _AS_THEY_ARE},
        **{name: getattr(theory, name) for name in ("rules", "places", "offered", "numbers")},
    }


_AS_THEY_ARE = ("exposed", "binding", "is_positional", "is_ordered", "say")


def _plain_schema(schema: Schema) -> Plain:
    blank = vars(Feature())
    features = [{k: v for k, v in vars(f).items() if v != blank[k]} for f in schema.features]
    return asdict(replace(schema, features=())) | {"features": features}


def decode(
    plain: Plain, source: Source, stored: Callable[[str], Array]
) -> tuple[Theory, dict[Node, float]]:
    """Give the theory, verified, and its calibrated scales. `stored` reads a table in the graph."""
    nodes = plain["nodes"]
    tables = {
        name: np.array(stored(cells) if isinstance(cells, str) else cells, dtype)
        for name, (dtype, cells) in plain["tables"].items()
    }
    circuit = Circuit(
        tuple([node[0] for node in nodes]),
        tuple([tuple(node[1]) for node in nodes]),
        tuple([_DATA[node[0]](*node[2]) if node[0] in _DATA else node[2] for node in nodes]),
        tuple([node[3] for node in nodes]),
        (),
        tables,
        plain["precision"],
    )
    theory = Theory(
        source,
        _schema(plain["schema"]),
        replace(circuit, types=tuple(verified_types(circuit, tables, ()))),
        tuple(Rule(Written(*clause), *rest) for clause, *rest in plain["rules"]),
        {label: Place(*place) for label, place in plain["places"].items()},
        tuple(Truth(*truth) for truth in plain["offered"]),
        tuple(Trainable(*number) for number in plain["numbers"]),
        **{name: plain[name] for name in _AS_THEY_ARE},
    )
    return theory, {index: node[4] for index, node in enumerate(nodes) if node[4:]}


def _schema(plain: Plain) -> Schema:
    def inputs(listed: Plain) -> tuple[Input, ...]:
        return tuple(Input(g["name"], g["dtype"], tuple(g["shape"])) for g in listed)

    def feature(fields: Plain) -> Feature:
        for name in fields.keys() & {"columns", "reads"}:
            fields[name] = [Column(*column) for column in fields[name]]
        frozen: Plain = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return Feature(**frozen)

    return Schema(
        inputs(plain["inputs"]),
        tuple(map(feature, plain["features"])),
        inputs(plain["side_inputs"]),
        {name: tuple(values) for name, values in plain["aliases"].items()},
        plain["mask"] and Column(*plain["mask"]),
    )
