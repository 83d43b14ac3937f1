"""Compiles a group of relations to the answers that it allows, as a few layers of edges."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Rule, Theory
from onnx_ski.constraints.diagram import Diagrams, TooLarge
from onnx_ski.constraints.relations import Relation, Relations, Variable
from onnx_ski.errors import RuleError, listing

# A stage decides as many variables at once as have at most this many joint values.
_JOINT_VALUES = 16
MOST_EDGES = 100_000

T = TypeVar("T")


class Condition(NamedTuple):
    """A truth of the inputs, as a variable that each example allows only one value of."""

    truth: Node
    place: float
    size: int = 2


class Edge(NamedTuple):
    values: tuple[int, ...]
    # A state of the next stage.
    target: int


class Stage(NamedTuple):
    variables: tuple[Variable | Condition, ...]
    # The edges that leave each state. The first stage has one state, and so has the end.
    states: list[list[Edge]]


class _Compiled(NamedTuple):
    store: Diagrams
    allowed: list[int]
    variables: dict[float, Variable | Condition]


def _orders(group: Sequence[Relation]) -> list[list[Variable]]:
    """Give the classes' own order, and one that keeps related labels together."""
    own = sorted(
        {v for relation in group for v in relation.variables},
        key=lambda v: (v.size == 2, v.head, v.column or 0),
    )
    neighbours: dict[Variable, list[Relation]] = defaultdict(list)
    for relation in sorted(group, key=lambda relation: -len(relation.reads)):
        for variable in relation.variables:
            neighbours[variable].append(relation)
    walked, stack, used = dict[Variable, None](), own[:1], set[int]()
    while stack:
        walked.setdefault(variable := stack.pop())
        for relation in (r for r in neighbours[variable] if id(r) not in used):
            used.add(id(relation))
            stack += sorted(relation.variables - walked.keys(), key=lambda v: -(v.column or 0))
    return [own] if list(walked) == own else [own, list(walked)]


def _compiled(relations: Relations, group: Sequence[Relation], order: list[Variable]) -> _Compiled:
    store = Diagrams()
    levels = {(variable, 0): float(level) for level, variable in enumerate(order)}
    variables: dict[float, Variable | Condition] = dict(enumerate(order))
    conditions: dict[float, dict[Node, float]] = defaultdict(dict)

    def allowed(relation: Relation) -> int:
        last = max((levels[read] for read in relation.reads), default=-1.0)

        def unless(leaf: tuple[str, Node]) -> int:
            if leaf[1] in (TRUE, FALSE):
                return store.true if leaf[1] == FALSE else store.false
            # A condition comes straight after its rule's labels, so it is soon forgotten.
            own = conditions[last]
            place = own.setdefault(leaf[1], last + 1 - 1 / (len(own) + 2))
            variables[place] = Condition(leaf[1], place)
            return store.decision(place, [store.true, store.false])

        return store.combined(unless, relations.expanded(store, relation, levels))

    return _Compiled(store, [allowed(relation) for relation in group], variables)


def compile_group(relations: Relations, group: Sequence[Relation]) -> list[Stage]:
    """Raises TooLarge if no order that is tried keeps the diagram within its limit."""
    found = []
    for order in _orders(group):
        try:
            store, allowed, variables = compiled = _compiled(relations, group, order)
            if (root := store.all_of(allowed)) == store.false:
                raise unsatisfiable(relations.theory, _conflicting(compiled, group))
            found.append(_staged(store, root, variables))
        except TooLarge:
            continue
    if not found:
        raise TooLarge
    return min(
        found, key=lambda stages: sum(len(s.states) * max(map(len, s.states)) for s in stages)
    )


def _conflicting(compiled: _Compiled, group: Sequence[Relation]) -> list[Rule]:
    store, pairs = compiled.store, list(zip(group, compiled.allowed))
    found = conflicting(pairs, lambda some: store.all_of([d for _, d in some]) == store.false)
    return [relation.rule for relation, _ in found]


def conflicting(items: list[T], allow_nothing: Callable[[list[T]], bool]) -> list[T]:
    """Leave out every item that the contradiction can do without, by halves."""

    def minimal(kept: list[T], candidates: list[T]) -> list[T]:
        if allow_nothing(kept):
            return []
        if len(candidates) == 1:
            return candidates
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        needed = minimal(kept + early, late)
        return minimal(kept + needed, early) + needed

    return min((minimal([], items[::way]) for way in (1, -1)), key=len)


def unsatisfiable(theory: Theory, conflicting: Sequence[Rule]) -> RuleError:
    from_last = sorted(
        {rule.clause: rule for rule in conflicting}.values(), key=lambda r: -r.clause.start
    )
    lines = "\n".join(
        f"line {r.clause.line}: {' '.join(theory.text(r).split())}" for r in from_last[::-1][:12]
    )
    where = listing(dict.fromkeys(rule.clause.line for rule in from_last[::-1]))
    return theory.error(
        from_last[0],
        f"no answer satisfies the guarantees on line{'s' * (',' in where)} {where}",
        f"Drop or weaken one of these:\n{lines}",
    )


def _staged(
    store: Diagrams, root: int, variables: dict[float, Variable | Condition]
) -> list[Stage]:
    groups: list[list[float]] = []
    joint = _JOINT_VALUES
    for level in sorted(variables):
        joint *= variables[level].size
        if joint > _JOINT_VALUES:
            groups.append([])
            joint = variables[level].size
        groups[-1].append(level)
    stages, states, count = [], {root: 0}, 0
    for levels in groups:
        targets: dict[int, int] = {}
        leaving = []
        for state in states:
            paths: list[tuple[tuple[int, ...], int]] = [((), state)]
            for level in levels:
                steps = [
                    ((*values, v), store.child(at, level, v))
                    for values, at in paths
                    for v in range(variables[level].size)
                ]
                paths = [step for step in steps if step[1] != store.false]
            leaving.append(
                [Edge(values, targets.setdefault(at, len(targets))) for values, at in paths]
            )
        count += len(leaving) * max(map(len, leaving))
        if count > MOST_EDGES:
            raise TooLarge
        stages.append(Stage(tuple(variables[level] for level in levels), leaving))
        states = targets
    return stages
