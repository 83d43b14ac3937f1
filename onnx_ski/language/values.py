"""What a term can stand for, and how two such things compare."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.classes import plain
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import Feature, Names, Schema
from onnx_ski.errors import suggestion
from onnx_ski.language.context import Context
from onnx_ski.language.lookups import Cell, Fixed, Lookups
from onnx_ski.language.program import Program
from onnx_ski.language.syntax import Number, Quoted, Term, spelled


class ClassName(Quoted):
    """A class that a variable ranges over. It matches however the rules type it."""


@dataclass(frozen=True)
class Category:
    """A feature whose values have names, by its place in the schema."""

    feature: int


# A number or a truth, an atom, a category, a table's cell that depends on the row, or a list.
Value = Node | str | Category | Cell | tuple["Value", ...]

# Each comparison as an operation of the circuit, and whether its sides are swapped.
_COMPARISONS = {
    "=": ("equal", False),
    "\\=": ("differ", False),
    "<": ("less", False),
    ">": ("less", True),
    "=<": ("at_most", False),
    ">=": ("at_most", True),
}


class Values:
    """Reads features into the circuit and compares values. `at` is the term that errors blame."""

    def __init__(
        self, program: Program, schema: Schema, circuit: Builder, context: Context
    ) -> None:
        self.source, self.schema, self.circuit = program.source, schema, circuit
        self.context, self.lookups = context, Lookups(circuit)
        self._features: dict[int, Value] = {}
        self._default_scale = program.declarations.scales.get(None)
        scaled = Names(program.declarations.scales)
        widths = list(program.declarations.scales.values())
        self._scales = {
            column: widths[found]
            for feature in schema.features
            if (found := scaled.find(feature.run or feature.name or "")) is not None
            for column in feature.reads
        }

    def feature(self, index: int) -> Value:
        if index not in self._features:
            feature = self.schema.features[index]
            value: Value = Category(index)
            if feature.encoding == "number" and not feature.is_text:
                value = self.circuit.node("column", (), feature.reads[0])
                if feature.scaler:
                    value = self.circuit.node("unscaled", (value,), feature.scaler)
            self._features[index] = value
        return self._features[index]

    def named(self, value: Value) -> Value:
        """Read an atom as the feature of exactly that name, as caseless scripts must."""
        if isinstance(value, Fixed | ClassName):
            return value
        if isinstance(value, str) and value in self.schema.names.exact:
            return self.feature(self.schema.names.exact[value])
        return value

    def number(self, value: Value, at: Term) -> Node:
        value = self.named(value)
        if isinstance(value, int):
            return self.circuit.as_number(value)
        if isinstance(value, Cell | Fixed):
            return self.lookups.number(value)
        if isinstance(value, ClassName) and value.lstrip("-").isdecimal():
            return self.circuit.constant(int(value))
        if isinstance(value, str):
            raise self.source.error(at.start, f"'{value}' is not a number", self.atom_hint(value))
        if isinstance(value, tuple):
            raise self.source.error(at.start, "a list is not a number", "Use 'in' or member/2.")
        feature = self.schema.features[value.feature]
        if feature.encoding == "coded":
            return self.circuit.node("column", (), feature.reads[0])
        example = f"'{feature.values[0]}'" if feature.values else '"text"'
        hint = f"Compare it with a value, as in {feature.name} = {example}."
        raise self.source.error(at.start, f"'{feature.name}' is a category, not a number", hint)

    def atom_hint(self, atom: str) -> str:
        if (index := self.schema.names.find(atom)) is not None:
            name = self.schema.features[index].name or ""
            meant = name[0].upper() + name[1:]
            return f"A variable starts with a capital letter. Did you mean '{meant}'?"
        return "A variable starts with a capital letter, and a category needs one_hot or coded."

    def compare(self, symbol: str, left: Value, right: Value, at: tuple[Term, ...]) -> Node:
        op, swapped = _COMPARISONS[symbol]
        if not (isinstance(left, int) and isinstance(right, int)):
            left, right = self._sides(left, right)
            if op in ("equal", "differ") and (same := self._same(left, right, at)) is not None:
                return same if op == "equal" else self._unless(same, left, right)
            left, right = self._code(left, right, at[0]), self._code(right, left, at[-1])
        first, second = self.number(left, at[0]), self.number(right, at[-1])
        self.require_exact(first, second, at[-1])
        self.require_exact(second, first, at[0])
        if swapped:
            first, second = second, first
        return self.circuit.compare(op, first, second, self._scale(first, second))

    def require_exact(self, side: Node | None, constant: Node, at: Term) -> None:
        """Refuse a whole number that `side` cannot tell from its neighbours."""
        circuit = self.circuit
        number = circuit.data[constant] if circuit.ops[constant] == "constant" else None
        if not isinstance(number, int) or abs(number) < 2**11:
            return
        column = circuit.data[side] if side is not None and circuit.ops[side] == "column" else None
        dtype = column.dtype if column else "float64"
        exact = 2 ** (np.finfo(dtype).nmant + 1) if "float" in dtype else 2**63
        if abs(number) >= exact:
            hint = "To accept rounding, add .0 to it."
            if column:
                hint += " To compare exactly, read it from side_input(Name, int64)."
            message = (
                f"{dtype} cannot tell {number} from its neighbours, "
                "so it is too large to compare exactly"
            )
            raise self.source.error(at.start, message, hint)

    def unify(self, left: Value, right: Value, at: Term) -> Node:
        """Match an argument with a head. Two constants match or do not, in both readings."""
        if left == right:
            return TRUE
        if self.is_fixed(left) and self.is_fixed(right):
            return TRUE if self._are_alike(left, right) or self._are_alike(right, left) else FALSE
        return self.compare("=", left, right, (at,))

    def _are_alike(self, text: Value, other: Value) -> bool:
        """A class's name and a table's cell are text, which may spell a number."""
        if isinstance(other, int) and isinstance(text, ClassName | Fixed):
            return plain(text) == plain(str(self.circuit.data[other]))
        return (
            isinstance(text, ClassName) and isinstance(other, str) and plain(text) == plain(other)
        )

    def is_fixed(self, value: Value) -> bool:
        if isinstance(value, int):
            return self.circuit.value(value) is not None
        return not isinstance(value, Category | Cell)

    def text(self, value: Value) -> Node | None:
        """Give the column of a feature that is text."""
        feature = self.schema.features[value.feature] if isinstance(value, Category) else None
        if feature is None or not feature.is_text:
            return None
        return self.circuit.node("column", (), feature.columns[0])

    def missing(self, value: Value, at: Term, op: str = "missing") -> Node:
        value = self.named(value)
        if (read := self.text(value)) is None and isinstance(value, Category):
            read = self.circuit.node("column", (), self.schema.features[value.feature].reads[0])
        return self.circuit.node(op, (self.number(value, at) if read is None else read,))

    def runs(self, subject: Value, value: Value, at: Term) -> list[tuple[Node, ...]] | None:
        """Give the ways in which a tokenizer writes a quoted word, if that is what `value` is."""
        circuit = self.circuit
        is_word = isinstance(value, Quoted) and not isinstance(value, Fixed | ClassName)
        if not (is_word and isinstance(subject, int) and circuit.type(subject).axes):
            return None
        if self.context.tokens is None:
            hint = "Give --tokenizer tokenizer.json, or write its number."
            raise self.source.error(at.start, f'which token is "{value}"?', hint)
        if not (runs := self.context.tokens(str(value))):
            message = f'the tokenizer has no token for "{value}"'
            raise self.source.error(at.start, message, "Check its spelling and case.")
        return [tuple(map(circuit.constant, run)) for run in runs]

    def _sides(self, left: Value, right: Value) -> tuple[Value, Value]:
        # Beside a category an atom is one of its values, even if a feature has the same name.
        if not isinstance(right, Category):
            left = self.named(left)
        return left, right if isinstance(left, Category) else self.named(right)

    def _scale(self, *sides: Node) -> float | None:
        if not self._scales:
            return self._default_scale
        stack, widths, seen = list(sides), [], set(sides)
        while stack:
            node = stack.pop()
            if self.circuit.ops[node] == "column" and self.circuit.data[node] in self._scales:
                widths.append(self._scales[self.circuit.data[node]])
            fresh = {n for n in self.circuit.args[node] if not self.circuit.is_truth(n)} - seen
            seen |= fresh
            stack += fresh
        return max(widths, default=self._default_scale)

    def _meanings(self, feature: Feature, value: str, at: Term) -> list[int]:
        if not (found := self.schema.meanings(feature, value)):
            message, hint = f"'{value}' is not a value of {feature.name}", ""
            if feature.values:
                hint = suggestion(value, feature.values)
            if feature.is_text:
                hint += f' For any text, use double quotes: "{value}".'
            raise self.source.error(at.start, message, hint.strip())
        return found

    def _code(self, value: Value, other: Value, at: Term) -> Value:
        """Let a coded category be ordered against the name of one of its values."""
        if isinstance(value, int) and isinstance(other, Category):
            number = self.circuit.value(value)
            if number is not None and spelled(number) in self.schema.features[other.feature].values:
                value = spelled(number)
        if isinstance(value, str) and isinstance(other, Category):
            feature = self.schema.features[other.feature]
            meanings = self._meanings(feature, value, at)
            if feature.codes and len(meanings) == 1:
                return self.circuit.constant(feature.codes[meanings[0]])
        return value

    def _same(self, left: Value, right: Value, at: tuple[Term, ...]) -> Node | None:
        """Give the truth of `left = right`, or None if that is a matter of numbers."""
        circuit = self.circuit
        if _rank(right) > _rank(left):
            left, right, at = right, left, at[::-1]
        if self.is_fixed(left) and self.is_fixed(right):
            return self.unify(left, right, at[0])
        if isinstance(left, Cell):
            return self.lookups.same(left, right) if isinstance(right, str | Cell) else None
        if not isinstance(left, Category):
            return self._is_word(left, right, at[-1]) or self._is_word(right, left, at[0])
        feature, text = self.schema.features[left.feature], self.text(left)
        if isinstance(right, Cell) and text is not None:
            return self.lookups.has_text(right, text)
        if isinstance(right, Category | Cell):
            return self._same_value(feature, right, at[-1])
        if isinstance(right, int) and (number := circuit.value(right)) is not None:
            right = feature.value_with_code(number) or spelled(number)
        if not isinstance(right, str):
            return None
        if text is not None and isinstance(right, Quoted):
            return circuit.node("text_is", (text,), str(right))
        meanings = self._meanings(feature, right, at[-1])
        return circuit.any_of([self.has_value(feature, meaning) for meaning in meanings])

    def _is_word(self, subject: Value, word: Value, at: Term) -> Node | None:
        if (runs := self.runs(subject, word, at)) is None:
            return None
        if not (tokens := [run[0] for run in runs if len(run) == 1]):
            hint = "Use contains/2 or last/2, which take several."
            raise self.source.error(at.start, f'"{word}" is more than one token', hint)
        return self.circuit.any_of([self.compare("=", subject, token, (at,)) for token in tokens])

    def _same_value(self, feature: Feature, other: Category | Cell, at: Term) -> Node:
        theirs = self.schema.features[other.feature] if isinstance(other, Category) else None
        if not feature.values or (theirs and not theirs.values):
            hint = "Compare each with a string or a table, or feed their equality as a side input."
            raise self.source.error(at.start, "two open texts cannot be compared", hint)
        return self.circuit.any_of(
            self.circuit.all_of([self.has_value(feature, index), self.unify(other, value, at)])
            for index, value in enumerate(feature.values)
            if theirs is None or value in theirs.values
        )

    def _unless(self, same: Node, *sides: Value) -> Node:
        """Negate an equality of categories. Like any comparison, the result is false on NaN."""
        at = Number(0, 0, 0)
        blanks = [self.missing(side, at, "blank") for side in sides if isinstance(side, Category)]
        return self.circuit.negate(self.circuit.any_of([same, *blanks]))

    def has_value(self, feature: Feature, value: int) -> Node:
        circuit = self.circuit
        if feature.is_text:
            text = circuit.node("column", (), feature.columns[0])
            return circuit.node("text_is", (text,), feature.values[value])
        columns = [circuit.node("column", (), column) for column in feature.reads]
        if feature.encoding == "coded":
            return circuit.compare("equal", columns[0], circuit.constant(feature.codes[value]), 1.0)
        if feature.drops_first and value == 0:
            others = circuit.calculate("neg", circuit.calculate("sum", *columns))
            truth = circuit.as_truth(circuit.calculate("sum", others, circuit.constant(1)))
        else:
            truth = circuit.as_truth(columns[value - feature.drops_first])
        # An alias in a data file sets several columns at once.
        if not any(self.schema.meanings(feature, alias) for alias in self.schema.aliases):
            circuit.rivals[truth] = feature.name or ""
        return truth


def _rank(value: Value) -> int:
    """Of an equality's two sides, the one that ranks higher says how they are compared."""
    return 2 if isinstance(value, Category) else int(isinstance(value, Cell))
