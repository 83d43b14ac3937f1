"""What a term can stand for, and how two such things compare."""

from dataclasses import dataclass

from onnx_ski.circuit.circuit import Circuit, Node
from onnx_ski.circuit.schema import Feature, Names, Schema
from onnx_ski.errors import suggestion
from onnx_ski.language.program import Program
from onnx_ski.language.syntax import Term, spelled


@dataclass(frozen=True)
class Category:
    """A feature whose values have names, by its place in the schema."""

    feature: int


# A number or a truth, an atom, a category, or a list.
Value = Node | str | Category | tuple["Value", ...]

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

    def __init__(self, program: Program, schema: Schema, circuit: Circuit) -> None:
        self.source, self.schema, self.circuit = program.source, schema, circuit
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
            if feature.encoding == "number" and feature.reads:
                value = self.circuit.node("column", (), feature.reads[0])
                if feature.scaler:
                    value = self.circuit.node("unscaled", (value,), feature.scaler)
            self._features[index] = value
        return self._features[index]

    def named(self, value: Value) -> Value:
        """Read an atom as the feature of exactly that name, as caseless scripts must."""
        if isinstance(value, str) and value in self.schema.names.exact:
            return self.feature(self.schema.names.exact[value])
        return value

    def number(self, value: Value, at: Term) -> Node:
        value = self.named(value)
        if isinstance(value, int):
            return self.circuit.as_number(value)
        if isinstance(value, str):
            raise self.source.error(at.start, f"'{value}' is not a number", self.atom_hint(value))
        if isinstance(value, tuple):
            raise self.source.error(at.start, "a list is not a number", "Use 'in' or member/2.")
        feature = self._category(value, at)
        if feature.encoding == "coded":
            return self.circuit.node("column", (), feature.reads[0])
        hint = f"Compare it with a value, as in {feature.name} = '{feature.values[0]}'."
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
        if swapped:
            first, second = second, first
        return self.circuit.compare(op, first, second, self._scale(first, second))

    def unify(self, left: Value, right: Value, at: Term) -> Node:
        """Match an argument with a head. Two constants match or do not, in both readings."""
        if self._is_fixed(left) and self._is_fixed(right):
            return self.circuit.true if left == right else self.circuit.false
        return self.circuit.true if left == right else self.compare("=", left, right, (at,))

    def _is_fixed(self, value: Value) -> bool:
        if isinstance(value, int):
            return self.circuit.value(value) is not None
        return not isinstance(value, Category)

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

    def _category(self, category: Category, at: Term) -> Feature:
        feature = self.schema.features[category.feature]
        if not feature.reads:
            hint = "Rules read text through the model's own OneHotEncoder or LabelEncoder."
            raise self.source.error(at.start, f"the model does not encode '{feature.name}'", hint)
        return feature

    def _meanings(self, feature: Feature, value: str, at: Term) -> list[int]:
        if not (found := self.schema.meanings(feature, value)):
            message = f"'{value}' is not a value of {feature.name}"
            raise self.source.error(at.start, message, suggestion(value, feature.values))
        return found

    def _code(self, value: Value, other: Value, at: Term) -> Value:
        """Let a coded category be ordered against the name of one of its values."""
        if isinstance(value, int) and isinstance(other, Category):
            number = self.circuit.value(value)
            if number is not None and spelled(number) in self._category(other, at).values:
                value = spelled(number)
        if isinstance(value, str) and isinstance(other, Category):
            feature = self._category(other, at)
            meanings = self._meanings(feature, value, at)
            if feature.codes and len(meanings) == 1:
                return self.circuit.constant(feature.codes[meanings[0]])
        return value

    def _same(self, left: Value, right: Value, at: tuple[Term, ...]) -> Node | None:
        """Give the truth of `left = right`, or None if that is a matter of numbers."""
        circuit = self.circuit
        if isinstance(right, Category) and not isinstance(left, Category):
            left, right, at = right, left, at[::-1]
        if not isinstance(left, Category):
            return (
                self.unify(left, right, at[0])
                if self._is_fixed(left) and self._is_fixed(right)
                else None
            )
        feature = self._category(left, at[0])
        if isinstance(right, Category):
            other = self._category(right, at[-1])
            shared = [value for value in feature.values if value in other.values]
            return circuit.any_of(
                circuit.all_of([self._is(f, f.values.index(value)) for f in (feature, other)])
                for value in shared
            )
        if isinstance(right, int) and (number := circuit.value(right)) is not None:
            right = feature.value_with_code(number) or spelled(number)
        if not isinstance(right, str):
            return None
        meanings = self._meanings(feature, right, at[-1])
        return circuit.any_of([self._is(feature, meaning) for meaning in meanings])

    def _unless(self, same: Node, *sides: Value) -> Node:
        """Negate an equality of categories. Like any comparison, the result is false on NaN."""
        circuit = self.circuit
        features = [self.schema.features[s.feature] for s in sides if isinstance(s, Category)]
        unknown = [
            circuit.node("is_nan", (circuit.node("column", (), f.reads[0]),)) for f in features
        ]
        return circuit.negate(circuit.any_of([same, *unknown]))

    def _is(self, feature: Feature, value: int) -> Node:
        circuit = self.circuit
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
