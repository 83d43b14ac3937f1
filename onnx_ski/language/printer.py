"""Syntax tree → text, which the parser reads back as the same tree."""

import re

from onnx_ski.language.syntax import (
    AND,
    COMPARISONS,
    IF_THEN,
    LIST,
    NOT,
    OR,
    Clause,
    Compound,
    Number,
    Quoted,
    Term,
    Variable,
)

# How tightly each form binds, as in the grammar.
_BODY, _BRANCH, _CONJUNCTION, _GOAL, _SUM, _PRODUCT, _UNARY, _PRIMARY = range(8)
_JOINED = {OR: (_BODY, " ; "), IF_THEN: (_BRANCH, " -> "), AND: (_CONJUNCTION, ", ")}
# For each infix operator: its own level, and those that its sides need.
_INFIX = dict.fromkeys([*COMPARISONS, "is", "in", "not_in", ".."], (_GOAL, _SUM, _SUM))
_INFIX |= dict.fromkeys(["*", "/", "mod"], (_PRODUCT, _PRODUCT, _UNARY))
_INFIX["**"] = (_UNARY, _PRIMARY, _UNARY)
_KEYWORDS = ("is", "in", "not_in", "not", "mod")


def term(name: str, *args: Term) -> Compound:
    """Make a term that stands in no text."""
    return Compound(name, args, 0, 0)


def number(value: float) -> Number:
    return Number(value, 0, 0)


def named(name: str) -> Term:
    """Make the term for a feature or an output: a variable if it can be one, and else an atom."""
    is_variable = re.fullmatch(r"\w+", name) and name[0].isupper()
    return Variable(name, 0, 0) if is_variable else term(name)


def _atom(name: str) -> str:
    is_word = re.fullmatch(r"[^\W\d_]\w*", name) and not name[0].isupper()
    if is_word and name not in _KEYWORDS and not isinstance(name, Quoted):
        return name
    quote = '"' if isinstance(name, Quoted) else "'"
    return quote + name.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def print_term(printed: Term, least: int = _BODY) -> str:
    level, text = _form(printed)
    return text if level >= least else f"({text})"


def _form(printed: Term) -> tuple[int, str]:
    if isinstance(printed, Variable):
        return _PRIMARY, printed.name
    if isinstance(printed, Number):
        text = repr(printed.value).replace("inf", "1e999")
        return _UNARY if text.startswith("-") else _PRIMARY, text
    name, args = printed.name, printed.args
    if name in _JOINED and len(args) > 1 and (name != IF_THEN or len(args) == 2):
        level, separator = _JOINED[name]
        return level, separator.join(print_term(arg, level + 1) for arg in args)
    if name in _INFIX and len(args) == 2:
        level, left, right = _INFIX[name]
        return level, f"{print_term(args[0], left)} {name} {print_term(args[1], right)}"
    if name == "+" and len(args) > 1:
        return _SUM, print_term(args[0], _PRODUCT) + "".join(map(_signed, args[1:]))
    if name == NOT and len(args) == 1:
        return _GOAL, f"\\+ {print_term(args[0], _GOAL)}"
    if name == "-" and len(args) == 1 and not isinstance(args[0], Number):
        return _UNARY, f"-{print_term(args[0], _UNARY)}"
    listed = ", ".join(print_term(arg, _GOAL) for arg in args)
    if name == LIST:
        return _PRIMARY, f"[{listed}]"
    return _PRIMARY, f"{_atom(name)}({listed})" if args else _atom(name)


def _signed(part: Term) -> str:
    if isinstance(part, Number) and part.value < 0:
        return f" - {print_term(number(-part.value))}"
    match part:
        case Compound(name="-", args=(negated,)) if not isinstance(negated, Number):
            return f" - {print_term(negated, _PRODUCT)}"
    return f" + {print_term(part, _PRODUCT)}"


def print_clause(clause: Clause) -> str:
    weight = "" if clause.weight is None else f"{clause.weight!r} :: "
    body = ", ".join(print_term(goal, _GOAL) for goal in clause.goals)
    return f"{weight}{print_term(clause.head, _PRIMARY)}{body and ' :- '}{body}."


def print_declaration(*declared: Term) -> str:
    return f":- {', '.join(print_term(part, _GOAL) for part in declared)}."
