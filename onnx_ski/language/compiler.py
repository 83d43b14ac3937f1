"""Compiles a program against features and heads into a theory."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnx_ski import limits
from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE, Dag
from onnx_ski.circuit.classes import NAME_THE_CLASSES
from onnx_ski.circuit.codec import pruned
from onnx_ski.circuit.operations import COMPARISONS, Node, Stage
from onnx_ski.circuit.schema import TEXT, Column, Schema
from onnx_ski.circuit.theory import Place, Rule, Theory, Trainable
from onnx_ski.errors import RuleError, suggestion
from onnx_ski.language.binding import Binding, bind
from onnx_ski.language.conclusions import Conclusions
from onnx_ski.language.context import Context
from onnx_ski.language.lookups import Fixed
from onnx_ski.language.offering import offered_truths
from onnx_ski.language.program import Program
from onnx_ski.language.resolver import Resolver
from onnx_ski.language.syntax import Variable
from onnx_ski.language.terms import is_declared_by


def compile_program(program: Program, schema: Schema, context: Context) -> Theory:
    resolver = Resolver(program, schema, Builder(), context)
    return assemble(Conclusions(resolver, bind(program, schema, context.positional)))


def assemble(conclusions: Conclusions) -> Theory:
    resolver, circuit = conclusions.resolver, conclusions.circuit
    program, context = resolver.program, resolver.context
    _check_trainable(program)
    with limits.room_to_compile():
        try:
            rules = [rule for clause in program.rules for rule in conclusions.of_clause(clause)]
            rules += map(conclusions.of_count, program.declarations.counts)
            exposed = {h.name: resolver.truth(h, {}) for h in program.declarations.exposed}
            _fix_scales(resolver)
        except RecursionError:
            raise RuleError(
                f"{program.source.name}: terms and helpers together nest too deeply, or a helper "
                "is passed to itself. Flatten them."
            ) from None
        rules.sort(key=lambda rule: rule.clause.start)
        circuit.owner = ", ".join(dict.fromkeys(clause.head.name for clause in program.rules))
        listed = _decision_list(program, rules, context.gives_values)
        for group in listed:
            for index, before in zip(group, circuit.any_before([rules[i].holds for i in group])):
                rules[index] = rules[index]._replace(
                    decides=circuit.unless(rules[index].holds, before)
                )
        learned = [rule for rule in rules if rule.kind == "learned"]
        offered = offered_truths(
            circuit, learned, program.source.text, resolver.origins, context.paper
        )
        numbers = [
            Trainable(node, *key, circuit.data[circuit.args[node][0]])
            for key, node in resolver.parameters.items()
        ]
        say = program.declarations.say
        theory = pruned(
            Theory(
                program.source,
                resolver.schema,
                circuit.frozen(),
                tuple(rules),
                _places(resolver, rules),
                tuple(offered),
                tuple(numbers),
                exposed,
                {},
                conclusions.binding.by_position,
                bool(listed),
                1.0 if say is None else say,
            )
        )
    _check_reach(theory, resolver)
    is_wide = any(target.gives_values and target.dtype == "float64" for target in context.targets)
    return replace(
        theory,
        circuit=replace(
            theory.circuit, precision="float64" if is_wide else _precision(theory.circuit)
        ),
        binding=_shown(theory, program, conclusions.binding),
    )


def _check_trainable(program: Program) -> None:
    for declared in program.declarations.trainable:
        clauses = (clause for group in program.predicates.values() for clause in group)
        if not any(is_declared_by(declared, clause) for clause in clauses):
            names = {name for name, _ in program.predicates} - {declared.name}
            hint = suggestion(
                declared.name, names, "Name a helper or a class. Guarantees never train."
            )
            raise program.source.error(declared.start, "no trainable clause has this head", hint)


def subject_of(circuit: Dag, comparison: Node) -> tuple[bool, frozenset[Node]]:
    """What a comparison's width belongs to: its sides but for thresholds, and whether it orders."""
    sides = [n for n in circuit.args[comparison] if circuit.ops[n] not in ("constant", "parameter")]
    return circuit.ops[comparison] in ("less", "at_most"), frozenset(sides)


def _fix_scales(resolver: Resolver) -> None:
    """Give a width that is declared for a goal to every comparison of the same things."""
    circuit, widths = resolver.circuit, {}
    for term, width in resolver.program.declarations.goal_scales:
        if circuit.ops[goal := resolver.truth(term, {})] not in COMPARISONS:
            hint = "Give a feature, or a goal as in scale(Debt / Income > 0.4, 0.05)."
            raise resolver.source.error(term.start, "this is not one comparison", hint)
        widths[subject_of(circuit, goal)] = width
    for node, op in enumerate(circuit.ops if widths else ()):
        if op in COMPARISONS:
            circuit.data[node] = widths.get(subject_of(circuit, node), circuit.data[node])


def _decision_list(program: Program, rules: list[Rule], gives_values: bool) -> list[list[int]]:
    """Pick the rules among which the first that holds decides. Each value has a list of its own."""
    declared, outer = program.declarations.ordered, program.outer and program.outer[0]
    listed = [index for index, rule in enumerate(rules) if rule.clause.name == outer]
    if declared is None:
        listed = [index for index in listed if rules[index].clause.weight is None]
        declared = bool(listed) and (gives_values or rules[listed[-1]].holds == TRUE)
    groups: dict[str | None, list[int]] = {}
    for index in listed if declared else ():
        groups.setdefault(rules[index].label if gives_values else None, []).append(index)
    return list(groups.values())


def _places(resolver: Resolver, rules: list[Rule]) -> dict[str, Place]:
    """Find the output that each class means, or say which cannot be told."""
    targets, labels = resolver.context.targets, resolver.mentioned
    found: dict[str, list[Place]] = {label: [] for label in labels}
    for head, (name, classes, *_) in enumerate(targets):
        if classes is None:
            return {}
        bare = {label.removeprefix(f"{name}."): label for label in labels} if targets[1:] else {}
        placed = (
            {bare[k]: v for k, v in classes.by_name(bare).items()}
            if bare
            else classes.indices(labels)
        )
        for label, column in placed.items():
            found[label].append(Place(head, column))
    # A learned rule needs no order, since training finds the class that it is about.
    needed = {rule.label for rule in rules if rule.kind != "learned"}
    needed |= set(labels) - {rule.label for rule in rules}
    is_worded = any(target.classes and target.classes.is_worded for target in targets)
    for label, places in found.items():
        start, source = labels[label].start, resolver.source
        if places[1:]:
            hint = f"Say which, as in '{targets[places[0].head].name}.{label}'."
            raise source.error(start, f"several heads have the class '{label}'", hint)
        if not places and is_worded:
            hint = suggestion(label, resolver.context.class_names())
            if isinstance(label, Fixed):
                raise label.facts.error(label.row, label.column, f"unknown class '{label}'. {hint}")
            raise source.error(start, f"unknown class '{label}'", hint)
        if not places and label in needed:
            raise source.error(start, f"which output is '{label}'?", NAME_THE_CLASSES)
    return {str(label): places[0] for label, places in found.items() if places}


def _check_reach(theory: Theory, resolver: Resolver) -> None:
    """Refuse a clause that reads what is not known yet where it acts, or at its positions."""
    types, context = theory.circuit.types, resolver.context
    is_flat = all(target.position_axes == 0 for target in context.targets)
    sequence = "Use contains/2 or last/2, which give one truth for the whole sequence."
    for rule in theory.rules:
        read = [types[node] for node in (rule.holds, rule.value) if node is not None]
        if is_flat and any(found.axes for found in read):
            message = (
                "this clause varies along a sequence, and the model gives one answer for a row"
            )
            raise theory.error(rule, message, sequence)
        if rule.kind in ("learned", "weighted") and any(found.stage for found in read):
            hint = "Only guarantees and exposed helpers can."
            raise theory.error(rule, "this clause cannot read the model's own results", hint)
        if read[0].stage == Stage.ANSWERS and rule.value is not None:
            hint = "A bound's conditions may read features, and probabilities."
            raise theory.error(rule, "this condition reads the answer that it would change", hint)
        if rule.kind == "always" and any(found.stage == Stage.ANSWERS for found in read[1:]):
            hint = "Relate outputs in a guarantee, such as always(Total = North + South)."
            raise theory.error(rule, "this value reads the answer that it would set", hint)
    for helper in resolver.program.declarations.exposed:
        if is_flat and types[theory.exposed[helper.name]].axes:
            raise theory.source.error(helper.start, "this helper varies along a sequence", sequence)


def _precision(circuit: Dag) -> str:
    """Choose float32 if it holds every number that the rules calculate with, and else float64."""
    smallest, largest = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
    ops, data, wide = circuit.ops, circuit.data, set()
    for node, (op, datum) in enumerate(zip(ops, data)):
        if op == "constant" and datum and math.isfinite(datum):
            if not smallest <= abs(datum) <= largest:
                return "float64"
        elif op == "unscaled" or (
            op == "column" and datum.dtype not in ("float16", "float32", TEXT)
        ):
            wide.add(node)
    for op, args in zip(ops, circuit.args) if wide else ():
        # Against a constant, or as a key, a feature is read as it is.
        is_tested = op in COMPARISONS and any(ops[arg] == "constant" for arg in args)
        is_read = is_tested or op in ("holds", "missing", "blank", "unscaled")
        if not wide.isdisjoint(args) and not (
            is_read or (op == "find" and ops[args[0]] == "column")
        ):
            return "float64"
    return "float32"


def _shown(theory: Theory, program: Program, binding: Binding) -> Mapping[str, str]:
    """Say which columns each feature that the rules read is, under the name that they use."""
    circuit, names = theory.circuit, dict[int | None, str]()
    read = {column for op, column in zip(circuit.ops, circuit.data) if op == "column"}
    for predicate, features in binding.positions.items():
        for clause in program.predicates[predicate][:1] if features else ():
            names |= {
                f: t.name for f, t in zip(features, clause.head.args) if isinstance(t, Variable)
            }
    found: dict[str, list[Column]] = {}
    for index, feature in enumerate(theory.schema.features):
        if read & feature.sources or feature.run:
            name = feature.run or feature.name or names.get(index, "_")
            found.setdefault(name, []).extend(feature.columns or feature.reads)
    return {name: _span(columns[0], columns[-1]) for name, columns in found.items()}


def _span(first: Column, last: Column) -> str:
    if first.along == "whole":
        return first.tensor
    end = "" if first == last else f":{last.position + 1}"
    return f"{first.tensor}[{first.position}{end}]"
