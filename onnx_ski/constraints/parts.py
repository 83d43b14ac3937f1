"""Gives each independent group of relations the form that decides it fastest."""

from collections.abc import Callable
from typing import NamedTuple

from onnx_ski.circuit.operations import Node
from onnx_ski.constraints import satisfiability
from onnx_ski.constraints.chain import Chain, compile_chain
from onnx_ski.constraints.diagram import TooLarge
from onnx_ski.constraints.hierarchy import Hierarchy, hierarchy_of
from onnx_ski.constraints.relations import Relation, Relations, Variable
from onnx_ski.constraints.stages import Stage, compile_group
from onnx_ski.limits import room_to_compile


class Parts(NamedTuple):
    hierarchies: list[Hierarchy]
    diagrams: list[list[Stage]]
    chains: list[Chain]


def compile_parts(relations: Relations, real: Callable[[], Node]) -> Parts:
    """`real` gives the truth that holds at each position that is not padding."""
    parts = Parts([], [], [])
    with room_to_compile():
        for group in relations.groups():
            try:
                _add(parts, relations, group, real)
            except TooLarge:
                raise relations.theory.error(
                    group[0].rule,
                    f"this guarantee and {len(group) - 1:,} others tie too many answers together "
                    "to decode exactly, past the size limit",
                    "List related classes next to each other, or leave out rules that join "
                    "distant ones.",
                ) from None
    return parts


def _add(
    parts: Parts, relations: Relations, group: list[Relation], real: Callable[[], Node]
) -> None:
    if any(offset for relation in group for _, offset in relation.reads):
        parts.chains.append(compile_chain(relations, group, real()))
        satisfiability.check_chain(relations, group, real())
        return
    ordered = None
    if links := _links(relations, group):
        satisfiability.check_hierarchy(relations, group, links)
        ordered = hierarchy_of(links)
    if ordered and ordered.is_tree:
        parts.hierarchies.append(ordered)
        return
    try:
        parts.diagrams.append(compile_group(relations, group))
        satisfiability.check_diagram(relations, group)
    except TooLarge:
        if ordered is None:
            raise
        parts.hierarchies.append(ordered)


def _links(relations: Relations, group: list[Relation]) -> list[tuple[Variable, Variable]]:
    """Give each relation's child and parent, or nothing unless they are all of that kind."""
    links = []
    for relation in group:
        if (pair := relations.implication(relation)) is None:
            return []
        links.append(pair)
    return links
