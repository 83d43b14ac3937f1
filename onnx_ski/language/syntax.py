"""The syntax tree. Every term knows the span of text that it was read from."""

from collections.abc import Iterator
from typing import NamedTuple


class Quoted(str):
    """A name in double quotes, or a table's cell: any text, and so never taken for a typo."""


class Variable(NamedTuple):
    name: str
    start: int
    end: int
    depth: int = 0


class Number(NamedTuple):
    value: float  # An integer literal stays an int, so that none is rounded unnoticed.
    start: int
    end: int
    depth: int = 0


class Compound(NamedTuple):
    """A name with arguments: an atom has none, and operators and lists go by their symbols."""

    name: str
    args: "tuple[Term, ...]"
    start: int
    end: int
    depth: int = 0


Term = Variable | Number | Compound
Predicate = tuple[str, int]

AND, OR, NOT, IF_THEN, LIST = ",", ";", "\\+", "->", "[]"
COMPARISONS = frozenset({"=", "\\=", "<", ">", "=<", ">="})
ARITHMETIC = frozenset({"+", "-", "*", "/", "abs", "min", "max"})
# These yield to a helper of the same name.
FUNCTIONS = frozenset({"mod", "**", "floor", "log", "exp", "sqrt", "probability"})


class Clause(NamedTuple):
    head: Compound
    goals: tuple[Term, ...]
    weight: float | None
    start: int
    end: int

    @property
    def predicate(self) -> Predicate:
        return self.head.name, len(self.head.args)


def subterms(*terms: Term) -> Iterator[Term]:
    """Yield the terms and all that is inside them, in reading order."""
    stack = list(reversed(terms))
    while stack:
        term = stack.pop()
        yield term
        if isinstance(term, Compound):
            stack.extend(reversed(term.args))


def variables(*terms: Term) -> list[str]:
    """List each occurrence of a variable."""
    return [term.name for term in subterms(*terms) if isinstance(term, Variable)]


def constant(term: Term) -> str | float | None:
    """Give the value of a number or an atom, and None for any other term."""
    if isinstance(term, Number):
        return term.value
    if isinstance(term, Compound) and not term.args and term.name != LIST:
        return term.name
    return None


def spelled(value: str | float) -> str:
    """Write a class or a category so that `1` and `1.0` are the same."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
