"""Migrates record format 1, which saved only the rules' text, and matched weights by position.

The text is compiled as that release read it. Its truths are then run beside those in the saved
graph, so that a change to the compiler ends in an error and never in a wrong model.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import COMPARISONS, Node
from onnx_ski.circuit.schema import Column, Schema
from onnx_ski.circuit.theory import Rule
from onnx_ski.circuit.truths import unscaled_comparisons
from onnx_ski.errors import ModelError
from onnx_ski.graph.cut import cut
from onnx_ski.graph.emitter import element_type
from onnx_ski.graph.index import Graph
from onnx_ski.graph.model import Model
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Head
from onnx_ski.host.heads import choose_head
from onnx_ski.host.host import Host
from onnx_ski.host.inputs import interface
from onnx_ski.host.stems import find_stems
from onnx_ski.language.binding import bind
from onnx_ski.language.compiler import assemble
from onnx_ski.language.conclusions import Conclusions
from onnx_ski.language.context import Context
from onnx_ski.language.layout import lay_out
from onnx_ski.language.program import Program, read_program
from onnx_ski.language.resolver import Resolver
from onnx_ski.language.syntax import Clause, Term
from onnx_ski.language.values import Value, Values
from onnx_ski.lowering.lower import lower_fuzzy
from onnx_ski.patch import record
from onnx_ski.patch.alone import truth_head
from onnx_ski.patch.compiling import target_of
from onnx_ski.patch.plan import Choices, Plan
from onnx_ski.patch.record import Record, Saved
from onnx_ski.patch.splice import Undo
from onnx_ski.runtime.runner import Runner
from onnx_ski.source import Source


def _body(model: Model) -> Any:
    body = json.loads(record.entry(model, record.UNDO) or "")
    if (
        body.pop("checksum")
        != hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:16]
    ):
        raise ValueError("wrong checksum")
    return body


def read_first_part(model: Model) -> Record:
    with record.reading(model):
        body = _body(model)
        undo = body["undo"] and Undo(
            **body["undo"] | {"added_opset": int(body["undo"]["added_opset"])}
        )
        return Record(1, body["rules_name"], body["host_trained"], undo)


class _Values(Values):
    """Any constant was accepted, and text was read through the host's encoder."""

    def require_exact(self, side: Node | None, constant: Node, at: Term) -> None:
        pass


class _Resolver(Resolver):
    """A list was a comparison for each item, each with a scale of its own."""

    def look_up(self, value: Value, items: tuple[Value, ...], at: Term) -> Node | None:
        return None


class _Conclusions(Conclusions):
    def concluding(self, rule: Rule, truth: Node) -> Rule:
        """A `never` held wherever it read NaN, and beat every `always`."""
        circuit = self.circuit
        read = [node for node in circuit.reachable([truth]) if circuit.ops[node] == "column"]
        if rule.kind == "never":
            truth = circuit.any_of([truth, *[circuit.node("missing", (node,)) for node in read]])
        return rule._replace(holds=truth, decides=truth, outright=truth)

    def _by_class(self, clause: Clause) -> dict[str, list[Node]]:
        """A negation of an unknown class failed, as in Prolog."""
        term = clause.head.args[-1]
        solutions = self._solutions(clause, term)
        with self.resolver.inside(clause):
            found = self._labelled(term, solutions)
            if not found and not self.resolver.is_free(term, {}) and not term.args:  # type: ignore[union-attr]
                return {self.resolver.label(term, {}): []}
        return found


def migrated(model: Model, graph: Graph, first: Record, has_host: bool) -> tuple[Plan, Saved]:
    with record.reading(model):
        body = _body(model)
        told, calibration = body["choices"], body["calibration"]
        program = read_program(Source(body["rules_name"], body["rules"]))
        choices = Choices(
            **{name: told[name] for name in ("at", "enforce", "positional", "paper", "logic")}
        )
    names = tuple(program.declarations.classes or told["classes"] or ()) or None
    if choices.logic:
        schema = lay_out(program, None, told["features"])
        head = truth_head(graph, told["task"], names)
    else:
        head = _head(graph, first, Asked(told["head"], told["task"], names), has_host)
        host = interface(graph, [head.scores.tensor], without=program.declarations.side_inputs)
        # A window of columns could run past the end of a sequence.
        host = replace(
            host,
            locate=lambda name, position: Column(
                name, position, (graph.layout(name) or ("float32",))[0]
            ),
        )
        schema = lay_out(program, host, told["features"])
    context = Context([target_of(head)], choices.enforce, choices.positional, choices.paper)
    theory = replace(assemble(_conclusions(program, schema, context)), schema=schema)
    plan = Plan(Host(graph, (head,), schema), theory, choices)
    truths = () if choices.logic else theory.offered
    if calibration is None:
        saved = Saved([truths], {}, False)
    else:
        with record.reading(model):
            kept = tuple(truths[index] for index in calibration["kept"])
        saved = Saved([kept], dict(zip(unscaled_comparisons(theory), calibration["scales"])), True)
    if has_host and first.undo and saved.truths[0]:
        _require_same_truths(model, first.undo.prefix, plan, saved)
    return plan, saved


def _conclusions(program: Program, schema: Schema, context: Context) -> Conclusions:
    # With no columns of its own, a text feature is just the categories that its encoder gives.
    encoded = [replace(f, columns=f.reads) if f.is_text and f.reads else f for f in schema.features]
    binding, circuit = bind(program, schema, context.positional), Builder()
    resolver = _Resolver(program, replace(schema, features=tuple(encoded)), circuit, context)
    resolver.values = _Values(program, resolver.schema, circuit, context)
    return _Conclusions(resolver, binding)


def _head(graph: Graph, first: Record, asked: Asked, has_host: bool) -> Head:
    """Read the head at the tensor that the release patched, which its weights are for."""
    detached = (
        [old for new, old in first.undo.renamed.items() if "/host_" in new]
        if first.undo and has_host
        else []
    )
    for stem in find_stems(graph):
        if scores := [name for name in stem.chain if name in detached]:
            try:
                return choose_head(
                    graph, asked._replace(output=asked.output or stem.outputs[0], scores=scores[-1])
                )
            except ModelError:
                break
    return choose_head(graph, asked)


def _require_same_truths(model: Model, prefix: str, plan: Plan, saved: Saved) -> None:
    circuit, patched, emit = plan.theory.circuit, Graph(model), plan.host.graph.emitter("migrated")
    nodes, random = [truth.node for truth in saved.truths[0]], np.random.default_rng(0)
    theirs = next(
        (n.output[0] for n in patched.nodes if n.name == f"{prefix}graft/Transpose_1"), None
    )
    if theirs is None:
        return
    numbers = f"{prefix}rule_numbers" if plan.theory.numbers else ""
    ours = emit.op(
        "Transpose", *lower_fuzzy(emit, circuit, nodes, plan.sources, saved.scales, numbers).blocks
    )
    # Each column is tried near each constant that it is compared with, at about that one's scale.
    near: dict[Column, list[tuple[float, float]]] = {
        c: [(0.5, 1.0)] for c in [plan.sources.anchor, *circuit.leaves("column", *nodes)]
    }
    for node in (n for n in circuit.reachable(nodes) if circuit.ops[n] in COMPARISONS):
        for column in circuit.leaves("column", node):
            near[column] += [
                (c, saved.scales.get(node, 1.0))
                for c in circuit.leaves("constant", node)
                if abs(c) < 1e4
            ]
    sizes = {
        name: plan.sources.widths.get(name) or 1 + max(c.position for c in near if c.tensor == name)
        for name in {c.tensor for c in near}
    }
    feeds = {column.tensor: np.zeros((256, sizes[column.tensor]), column.dtype) for column in near}
    for column, places in near.items():
        centres, scales = random.choice(places, 256).T
        feeds[column.tensor][:, column.position] = centres + scales * random.choice(
            [0, 0, 0.3, -0.3, 0.8, -0.8], 256
        )
    inputs = [
        helper.make_tensor_value_info(n, element_type(v.dtype), [None, v.shape[1]])
        for n, v in feeds.items()
    ]
    found = Runner(cut(model, [ours, theirs], emit, inputs)).run(feeds)
    if found[theirs].shape[1] != len(nodes) + 1 or not np.allclose(
        found[ours], found[theirs][:, :-1], atol=1e-2
    ):
        raise ModelError(
            f"{model.name} has record format 1, and its rules no longer compile to the truths that "
            "it was trained with. Eject it, and inject them again."
        )
