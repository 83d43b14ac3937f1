"""Text → clauses and declarations, with every spelling of an operator made one."""

import re
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken

from onnx_ski import limits
from onnx_ski.errors import RuleError
from onnx_ski.language.syntax import (
    AND,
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
    constant,
)
from onnx_ski.source import Source

_SPELLINGS = {
    "==": "=",
    "=:=": "=",
    "=\\=": "\\=",
    "\\==": "\\=",
    "≠": "\\=",
    "<=": "=<",
    "≤": "=<",
    "≥": ">=",
    "not": NOT,
    "¬": NOT,
}

# What people type by mistake, matched where the parser stopped.
_SLIPS = [
    (r"[‘’“”„]", "curly quote", "Use straight quotes, as in 'name'."),
    (r"['\"]", "this quote is never closed", "Close it on the same line."),
    (r"/\*", "this comment is never closed", "End it with */."),
    (r"!=", "'!=' is not a comparison", "Write \\= or ≠."),
    (r"(?<==)>", "'=>' is not a comparison", "Write >= or ≥."),
    (r"!", "rules have no cut", "Declare ':- ordered.' to let the first clause that holds decide."),
    (r"[−–—]", "this dash is not a minus sign", "Write -."),
    (r"#|(?<=/)/|//", "unexpected comment mark", "A comment starts with %."),
    (r"&|and\b", "unexpected 'and'", "Join goals with a comma."),
    (r"\||or\b", "unexpected 'or'", "Join alternatives with a semicolon."),
    (r"<-", "unexpected '<-'", "Write :- between a head and its body."),
    (r"\.[0-9]", "a number starts with a digit", "Write 0.5, not .5."),
]


class Parsed(NamedTuple):
    clauses: list[Clause]
    declarations: list[Term]


class _Misshapen(Exception):
    """Carries an offset, a message and a hint out of the tree builder."""


def _compound(name: str, args: list[Term], start: int, end: int) -> Compound:
    depth = 1 + max([arg.depth for arg in args], default=0)
    if depth > limits.NESTING:
        message = f"terms nest deeper than the limit of {limits.NESTING}"
        raise _Misshapen(start, message, "Move part of this clause into a helper.")
    return Compound(_SPELLINGS.get(name, name), tuple(args), start, end, depth)


def _joined(name: str, args: list[Term]) -> Compound:
    return _compound(name, args, args[0].start, args[-1].end)


def _negative(term: Term, start: int) -> Term:
    if isinstance(term, Number):
        return Number(-term.value, start, term.end)
    return _compound("-", [term], start, term.end)


def _unquoted(token: Token) -> str:
    quote = token[0]
    return re.sub(rf"\\([\\'\"])|{quote}({quote})", lambda m: m[1] or m[2], token[1:-1])


def _conjuncts(term: Term) -> tuple[Term, ...]:
    return term.args if isinstance(term, Compound) and term.name == AND else (term,)


class _TreeBuilder(Transformer[Token, Parsed]):
    """One method for each rule of the grammar."""

    def start(self, parts: list[Any]) -> Parsed:
        clauses = [part for part in parts if isinstance(part, Clause)]
        lines = [part for part in parts if not isinstance(part, Clause)]
        return Parsed(clauses, [term for line in lines for term in line])

    def declaration(self, parts: list[Any]) -> tuple[Term, ...]:
        return _conjuncts(parts[0])

    def clause(self, parts: list[Any]) -> Clause:
        weight, head, body, stop = parts
        if not isinstance(head, Compound):
            hint = "A head starts with a name in lower case, as in class(a) :- X > 1."
            raise _Misshapen(head.start, "this cannot be the head of a clause", hint)
        if weight is not None and not (isinstance(weight, Number) and abs(weight.value) < 1e30):
            hint = "As in 2.5 :: class(a) :- X > 1."
            raise _Misshapen(weight.start, "a weight is a number below 1e30", hint)
        goals = () if body is None else _conjuncts(body)
        goals = tuple([goal for goal in goals if constant(goal) != "true"])
        start = (weight or head).start
        return Clause(head, goals, weight and weight.value, start, stop.end_pos)

    def body(self, parts: list[Term]) -> Term:
        return _joined(OR, parts)

    def branch(self, parts: list[Term]) -> Term:
        return _joined(IF_THEN, parts)

    def conjunction(self, parts: list[Term]) -> Term:
        return _joined(AND, parts)

    def infix(self, parts: list[Any]) -> Term:
        left, operator, right = parts
        return _compound(operator.value, [left, right], left.start, right.end)

    def prefix(self, parts: list[Any]) -> Term:
        operator, operand = parts
        if operator == "-":
            return _negative(operand, operator.start_pos)
        return _compound(operator.value, [operand], operator.start_pos, operand.end)

    def sum(self, parts: list[Any]) -> Term:
        # One flat term, since a linear model with a thousand terms is not deep nesting.
        signed = zip(parts[1::2], parts[2::2])
        rest = [term if sign == "+" else _negative(term, sign.start_pos) for sign, term in signed]
        return _joined("+", [parts[0], *rest])

    def word(self, parts: list[Any]) -> Term:
        name, start, end = parts[0].value, parts[0].start_pos, parts[0].end_pos
        if name[0].isupper() or name[0] == "_":
            return Variable(name, start, end)
        return Compound(name, (), start, end)

    def number(self, parts: list[Any]) -> Term:
        text = parts[0].value
        value = int(text) if text.isdigit() and len(text) < 30 else float(text)
        return Number(value, parts[0].start_pos, parts[0].end_pos)

    def quoted(self, parts: list[Any]) -> Term:
        token, name = parts[0], _unquoted(parts[0])
        return Compound(
            Quoted(name) if token[0] == '"' else name, (), token.start_pos, token.end_pos
        )

    def call(self, parts: list[Any]) -> Term:
        token, _, *args, close = parts
        if token.type == "WORD" and token[0].isupper():
            hint = f"Write {token[0].lower()}{token[1:]}(…)."
            raise _Misshapen(token.start_pos, "a predicate's name starts in lower case", hint)
        name = _unquoted(token) if token.type == "QUOTED" else token.value
        return _compound(name, args, token.start_pos, close.end_pos)

    def bracketed(self, parts: list[Any]) -> Any:
        opening, term, close = parts
        if isinstance(term, Compound) and term.args:
            return term._replace(start=opening.start_pos, end=close.end_pos)
        return term

    def items(self, parts: list[Any]) -> Term:
        return _compound(LIST, parts[1:-1], parts[0].start_pos, parts[-1].end_pos)


@cache
def _parser() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", transformer=_TreeBuilder())


def parse(source: Source) -> Parsed:
    try:
        parsed: Any = _parser().parse(source.text)
    except _Misshapen as error:
        raise source.error(*error.args) from None
    except UnexpectedInput as error:
        raise _explained(source, error) from None
    return Parsed(*parsed)


def _explained(source: Source, error: UnexpectedInput) -> RuleError:
    text = source.text
    at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    offset = len(text) if at_end else error.pos_in_stream or 0
    previous = deque(_parser().lex(text[:offset]), maxlen=1)
    start, gap = (previous[0].start_pos or 0, previous[0].end_pos or 0) if previous else (0, 0)
    for pattern, message, hint in _SLIPS:
        # The parser may have taken the first half of a slip for something else.
        for place in (offset, start) if text[start:gap] in ("<", ">", ".") else (offset,):
            if re.compile(pattern).match(text, place):
                return source.error(place, message, hint)
    if not isinstance(error, UnexpectedToken):
        return source.error(offset, f"unexpected character {text[offset]!r}")
    accepted = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
    if "STOP" in accepted and (at_end or "\n" in text[gap:offset]):
        hint = "End each clause with a full stop, and put a comma between its goals."
        return source.error(gap, "missing full stop", hint)
    hint = ""
    if "CLOSE" in accepted or "CLOSE_LIST" in accepted:
        hint = f"Is a comma or a '{')' if 'CLOSE' in accepted else ']'}' missing?"
    elif "STOP" in accepted:
        hint = "Is a comma or a full stop missing?"
    elif "NUMBER" in accepted:
        hint = "A name or a number belongs here."
    if at_end:
        return source.error(gap, "unexpected end of the file", hint)
    return source.error(offset, f"unexpected '{error.token}'", hint)
