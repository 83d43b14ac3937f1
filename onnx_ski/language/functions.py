"""Turns a helper's alternatives into one selection, where they provably are a function.

The proof is sound and incomplete: it splits guards into cases and looks for a contradiction in
the order of the numbers that they compare. A helper that it cannot prove stays as alternatives.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import COMPARISONS, Node

Literal = tuple[Node, bool]
Case = tuple[Node, Node]  # a guard, and the number given where it holds

_STEPS = 200_000


def is_function(
    circuit: Builder, guards: Sequence[Node], results: Sequence[Sequence[object]]
) -> bool:
    """Whether any two guards that can hold together give the same results."""
    if _is_lookup(circuit, guards):
        return True
    prover = _Prover(circuit)
    for (first, these), (second, those) in combinations(zip(guards, results), 2):
        both = [(first, True), (second, True)]
        for this, that in zip(these, those):
            same = (this, that) if isinstance(this, int) and isinstance(that, int) else None
            if this != that and not prover.settles(both, {}, same):
                return False
    return True


def selection(circuit: Builder, cases: Sequence[Case]) -> Case:
    """Merge the cases of a function. One that spells out a minimum or a maximum becomes that."""
    values = [value for _, value in cases]
    for op, direction in (("least", 1), ("greatest", -1)):
        if len(values) <= 64 and all(
            _bounds(circuit, guard)
            == {(value, other)[::direction] for other in values if other != value}
            for guard, value in cases
        ):
            extreme = circuit.calculate(op, *values)
            return circuit.compare("at_most", extreme, extreme, 1.0), extreme
    return circuit.any_of([guard for guard, _ in cases]), circuit.first(cases)


def _conjuncts(circuit: Builder, guard: Node) -> tuple[Node, ...]:
    return circuit.args[guard] if circuit.ops[guard] == "and" else (guard,)


def _bounds(circuit: Builder, guard: Node) -> set[tuple[Node, ...]]:
    goals = _conjuncts(circuit, guard)
    return {circuit.args[goal] if circuit.ops[goal] == "at_most" else () for goal in goals}


def _is_lookup(circuit: Builder, guards: Sequence[Node]) -> bool:
    """Recognise a table of facts in linear time: the same keys, each row with its own values."""
    subjects, rows = set(), set()
    for guard in guards:
        row: dict[object, object] = {}
        for goal in _conjuncts(circuit, guard):
            if goal in circuit.rivals:
                row[circuit.rivals[goal]] = goal
            elif circuit.ops[goal] == "text_is":
                row[circuit.args[goal]] = goal
            elif circuit.ops[goal] == "equal":
                for key, other in (circuit.args[goal], circuit.args[goal][::-1]):
                    if circuit.value(other) is not None:
                        row[key] = other
        subjects.add(frozenset(row))
        rows.add(frozenset(row.items()))
    return len(subjects) == 1 and len(rows) == len(guards)


class _Prover:
    def __init__(self, circuit: Builder) -> None:
        self.circuit = circuit
        self.steps = _STEPS

    def settles(self, todo: list[Literal], known: dict[Node, bool], same: Case | None) -> bool:
        """Whether the literals contradict each other, or force the pair `same` to be equal."""
        circuit, todo, known = self.circuit, list(todo), dict(known)
        forks: list[Literal] = []
        while todo:
            node, wanted = todo.pop()
            self.steps -= 1
            if known.setdefault(node, wanted) != wanted:
                return True
            op, args = circuit.ops[node], circuit.args[node]
            if op in ("not", "weigh"):
                todo.append((args[0], wanted == (op == "weigh")))
            elif op in ("and", "or") and wanted == (op == "and"):
                todo += [(arg, wanted) for arg in args if known.get(arg) != wanted]
            elif op in ("and", "or"):
                forks.append((node, wanted))
        if self.steps < 0:
            return False
        if self._conflict(known, same):
            return True
        if not forks:
            return False
        node, wanted = forks.pop()
        for arg in circuit.args[node]:  # noqa: SIM110 (a generator would recurse on the C stack)
            if not self.settles([*forks, (arg, wanted)], known, same):
                return False
        return True

    def _conflict(self, known: dict[Node, bool], same: Case | None) -> bool:
        circuit = self.circuit
        groups = [circuit.rivals[n] for n, held in known.items() if held and n in circuit.rivals]
        texts = [
            circuit.args[n] for n, held in known.items() if held and circuit.ops[n] == "text_is"
        ]
        if len({*groups, *texts}) < len(groups) + len(texts):
            return True
        facts = [(circuit.ops[node], circuit.args[node], held) for node, held in known.items()]
        half = circuit.constant(0.5)
        facts = [("at_most", (half, *a), h) if op == "holds" else (op, a, h) for op, a, h in facts]
        facts = [fact for fact in facts if fact[0] in COMPARISONS]
        terms = {term for _, pair, _ in facts for term in pair} | set(same or ())
        constants = [
            n for n in terms if circuit.ops[n] == "constant" and circuit.data[n] == circuit.data[n]
        ]
        # A comparison that fails says something about order only if neither side can be NaN.
        numbers = {term for _, pair, held in facts if held for term in pair} | set(constants)
        opposite = {"less": "at_most", "at_most": "less", "equal": "differ", "differ": "equal"}
        orders = [(op, a, b) for op, (a, b), held in facts if held]
        orders += [
            (opposite[op], b, a) for op, (a, b), held in facts if not held and {a, b} <= numbers
        ]
        orders += [
            ("less", a, b) for a, b in pairwise(sorted(constants, key=circuit.data.__getitem__))
        ]
        above: dict[Node, set[Node]] = defaultdict(set)
        for op, low, high in orders:
            if op != "differ":
                above[low].add(high)
            if op == "equal":
                above[high].add(low)

        def at_most(low: Node, high: Node) -> bool:
            seen, frontier = {low}, {low}
            while frontier and high not in seen:
                frontier = {higher for node in frontier for higher in above[node]} - seen
                seen |= frontier
                self.steps -= 1
            return high in seen

        if same and at_most(*same) and at_most(*same[::-1]):
            return True
        return any(
            at_most(b, a) and (op == "less" or at_most(a, b))
            for op, a, b in orders
            if op in ("less", "differ")
        )
