"""Tells which clauses differ between two patches, by what they mean and not by how they read."""

from collections import Counter, defaultdict

from onnx_ski.circuit.theory import Theory

_UNORDERED = ("and", "or", "equal", "differ", "highest")


def _meanings(theory: Theory) -> dict[int, int]:
    """Give each clause, by its start, a hash of all that it reads, even through helpers."""
    circuit, hashes = theory.circuit, list[int]()
    tables = {
        name: hash(tuple(t.tolist()) if t.dtype == object else t.tobytes())
        for name, t in circuit.tables.items()
    }
    for op, args, data in zip(circuit.ops, circuit.args, circuit.data):
        if op in ("find", "entry"):
            own: object = tables[data.table if op == "find" else data]
        else:
            own = None if op == "parameter" else repr(data)
        operands = [hashes[arg] for arg in args]
        hashes.append(hash((op, own, *(sorted(operands) if op in _UNORDERED else operands))))
    parts: dict[int, set[object]] = defaultdict(set)
    for clause, kind, label, value, holds, *_ in theory.rules:
        place = theory.places.get(label or "", label)
        parts[clause.start].add(
            (kind, place, clause.weight, hashes[holds], value and hashes[value])
        )
    return {start: hash(frozenset(own)) for start, own in parts.items()}


def revised(new: Theory, old: Theory) -> tuple[set[int], set[int]]:
    """Give where the clauses start that only the new rules have, and those that only the old do."""
    ours, theirs = _meanings(new), _meanings(old)
    shared = Counter(ours.values()) & Counter(theirs.values())
    added, removed = [
        {start for start, meaning in own.items() if meaning not in shared} for own in (ours, theirs)
    ]
    return added, removed
