"""Max-sum along a sequence, for rules between neighbours: Viterbi's algorithm, inside the graph.

A symbol is the joint value of a group's variables at one position. A state is the last few
symbols, and an edge is a window of one more.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.constraints import max_sum
from onnx_ski.constraints.diagram import Diagrams, TooLarge
from onnx_ski.constraints.relations import Relation, Relations, Variable
from onnx_ski.graph.emitter import Emitter

MOST_WINDOWS = 100_000


class Chain(NamedTuple):
    variables: list[Variable]
    # The truths that bar a window where they hold at its last position.
    barring: list[Node]
    # For each window, with its oldest symbol first, which of those truths is its own.
    windows: Array

    @property
    def symbols(self) -> Array:
        """Each variable's value in each symbol."""
        sizes, strides = [v.size for v in self.variables], max_sum.strides_of(self.variables)
        return np.arange(math.prod(sizes))[:, None] // strides % sizes


def compile_chain(relations: Relations, group: Sequence[Relation], real: Node) -> Chain:
    """`real` holds at each position that is not padding."""
    circuit = relations.circuit
    variables = sorted({v for relation in group for v in relation.variables}, key=Variable.order)
    spans = [max([0, *[o for _, o in r.reads]]) - min([0, *[o for _, o in r.reads]]) for r in group]
    length, count = 1 + max(spans), math.prod(variable.size for variable in variables)
    if count**length > MOST_WINDOWS:
        raise TooLarge
    symbols = Chain(variables, [], np.zeros(0)).symbols
    barring, windows = [FALSE], np.zeros((count,) * length, int)
    for relation in group:
        store, ahead = Diagrams(), max([0, *[offset for _, offset in relation.reads]])
        reads = sorted(relation.reads, key=lambda read: (read[1], variables.index(read[0])))
        root = relations.expanded(
            store, relation, {read: level for level, read in enumerate(reads)}
        )
        # A rule that looks ahead is judged at the last position that it reads, or at the end.
        for wait in range(ahead + 1):
            values = [
                symbols[:, variables.index(v)].reshape(-1, *[1] * (wait - offset))
                if offset <= wait
                else np.zeros((), int)
                for v, offset in reads
            ]
            leaves = np.broadcast_to(_leaves(store, root, values), windows.shape)
            pairs, which = np.unique(
                np.stack([windows.ravel(), leaves.ravel()], axis=1), axis=0, return_inverse=True
            )
            barring = [
                circuit.any_of([barring[old], _delayed(circuit, broken, real, wait, wait < ahead)])
                for old, broken in pairs.tolist()
            ]
            distinct, places = np.unique(barring, return_inverse=True)
            barring, windows = distinct.tolist(), places[which].reshape(windows.shape)
    return Chain(variables, barring, windows)


def _leaves(store: Diagrams, root: int, values: list[Array]) -> Array:
    """Walk down a diagram for every window at once. `values` has each level's value in each."""
    at = np.full(np.broadcast_shapes(*[v.shape for v in values]), root)
    for level, value in enumerate(values):
        distinct, which = np.unique(at, return_inverse=True)
        children = [
            [store.child(d, level, v) for v in range(value.max() + 1)] for d in distinct.tolist()
        ]
        at = np.array(children)[which.reshape(at.shape), value]
    return np.vectorize(lambda leaf: store.below[leaf][0][1])(at)


def _delayed(circuit: Builder, broken: Node, real: Node, wait: int, is_at_end: bool) -> Node:
    if broken == FALSE:
        return FALSE
    for _ in range(wait):
        broken = circuit.node("previous", (circuit.all_of([broken, real]),))
    is_last = circuit.negate(circuit.node("next", (real,))) if is_at_end else TRUE
    return circuit.all_of([broken, real, is_last])


def cheapest_sequence(
    emit: Emitter, chain: Chain, symbol_costs: str, barred: str
) -> tuple[str, str]:
    """Take blocks of [symbols, examples, positions] and [truths, examples, positions].

    Give the symbol at each position as a float, and whether each example allows any sequence.
    """
    count = len(chain.windows)
    states = chain.windows.size // count
    # A state is a window less its oldest symbol, and its edges are what that symbol was.
    edges = np.arange(chain.windows.size).reshape(count, states).T
    sources, inf = edges // count, np.array(math.inf, np.float32)
    penalties = emit.op("Where", barred, inf, np.zeros((), np.float32))
    own = emit.op("Gather", symbol_costs, (np.arange(states) % count)[:, None])
    costs = emit.op("Add", emit.op("Gather", penalties, chain.windows.ravel()[edges]), own)
    costs = emit.op("Transpose", costs, perm=[3, 0, 1, 2])
    start = emit.spread(
        np.zeros((), np.float32),
        emit.op("Gather", emit.op("Gather", costs, np.array(0)), np.array(0), axis=1),
    )

    before, step = emit.fresh("before"), emit.fresh("step")
    with emit.subgraph() as nodes:
        results = max_sum.relax(emit, step, before, sources, sources)
    types = (
        [(TensorProto.FLOAT, 2), (TensorProto.FLOAT, 3)],
        [(TensorProto.FLOAT, 2), (TensorProto.INT32, 2)],
    )
    totals, marks = _scan(
        emit, nodes, [before, step], results, types, [start, costs], is_reversed=False
    )

    everything = np.arange(states)[None]
    least, last = max_sum.relax(
        emit, emit.op("Gather", totals, everything), None, everything, everything
    )
    state, mark = emit.fresh("state"), emit.fresh("mark")
    with emit.subgraph() as nodes:
        results = max_sum.follow(emit, mark, state, states), emit.op("Identity", state)
    whole = [(TensorProto.INT32, 2)] * 2
    _, path = _scan(
        emit, nodes, [state, mark], results, (whole, whole), [last, marks], is_reversed=True
    )
    symbols = emit.look_up(np.arange(states) % count, emit.op("Transpose", path, perm=[1, 2, 0]))
    return symbols, emit.reshape(max_sum.is_finite(emit, least), 0, 0, 1)


Types = Sequence[tuple[int, int]]


def _scan(
    emit: Emitter,
    nodes: Sequence[NodeProto],
    inputs: Sequence[str],
    outputs: Sequence[str],
    types: tuple[Types, Types],
    operands: Sequence[str],
    is_reversed: bool,
) -> tuple[str, str]:
    """Carry one tensor along the first axis of another. `types` has element types and ranks."""
    taken, given = [
        [
            helper.make_tensor_value_info(name, dtype, [None] * rank)
            for name, (dtype, rank) in zip(names, own)
        ]
        for names, own in zip((inputs, outputs), types)
    ]
    body = helper.make_graph(nodes, emit.fresh("body"), taken, given)
    directions = [int(is_reversed)]
    carried = emit.op(
        "Scan",
        *operands,
        body=body,
        num_scan_inputs=1,
        scan_input_directions=directions,
        scan_output_directions=directions,
    )
    emit.nodes[-1].output.append(f"{emit.nodes[-1].name}:1")
    return carried, emit.nodes[-1].output[1]
