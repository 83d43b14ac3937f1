"""Which output each class name means. The order is given, never guessed."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnx_ski.errors import RuleError, counted, listing

NAME_THE_CLASSES = "List the model's classes, in order, with ':- classes([…]).' or --classes."


def plain(label: str) -> str:
    """Reduce a label to what stays the same however it was typed."""
    label = label.strip().removesuffix(".").casefold()
    try:
        return repr(float(label) + 0)
    except ValueError:
        return label


def _is_number(label: str) -> bool:
    return plain(label).lstrip("-").replace(".", "", 1).isdigit()


class _Naming:
    def __init__(self, names: Sequence[str]) -> None:
        reduced = [plain(name) for name in names]
        counts = Counter(reduced)
        self._exact = {name: index for index, name in enumerate(names)}
        self._unique = {name: index for index, name in enumerate(reduced) if counts[name] == 1}

    def place(self, labels: Collection[str]) -> dict[str, int]:
        found = {label: self._exact.get(label, self._unique.get(plain(label))) for label in labels}
        return {label: index for label, index in found.items() if index is not None}


@dataclass(frozen=True)
class Classes:
    """A head's classes or labels, or the names of a regression's values."""

    count: int
    declared: tuple[str, ...] | None = None
    own: tuple[str, ...] | None = None  # the labels that the model itself holds

    def require_fit(self, are_values: bool = False) -> None:
        """Refuse declared classes that cannot be the model's."""
        declared, own = self.declared, self.own or ()
        if declared is None:
            return
        if len(declared) != self.count:
            who, noun = (
                ("the rules name", "output")
                if are_values
                else ("the rules or --classes give", "class")
            )
            given = f"{counted(len(declared), noun)} ({listing(declared)})"
            raise RuleError(f"{who} {given}, but the model has {self.count}.")
        if len(set(declared)) < self.count:
            raise RuleError(f"a class is listed twice in {listing(declared)}.")
        ours, theirs = list(map(plain, declared)), list(map(plain, own))
        if ours != theirs and set(ours) == set(theirs):
            raise RuleError(
                f"the classes are given as {listing(declared)}, but the model's own "
                f"order is {listing(own)}. Use the model's order."
            )
        if ours != theirs and not all(map(_is_number, own)):
            raise RuleError(
                f"the classes are given as {listing(declared)}, but the model's own labels are "
                f"{listing(own)}. Use those, and leave ':- classes' and --classes out."
            )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.declared or self.own or tuple(map(str, range(self.count)))

    @cached_property
    def is_worded(self) -> bool:
        """Whether the classes have names, and not just numbers for which a name may stand."""
        return bool(self.declared) or not all(map(_is_number, self.own or ()))

    @cached_property
    def _namings(self) -> list[_Naming]:
        positions = tuple(map(str, range(self.count)))
        return [_Naming(names) for names in (self.declared, self.own, positions) if names]

    def by_name(self, labels: Collection[str]) -> dict[str, int]:
        return self._namings[0].place(labels)

    def indices(self, labels: Collection[str]) -> dict[str, int]:
        """Place the labels, leaving out any that mean no class.

        Numbers are read all as labels or all as indices, since a mixture would put 0 and 1 in
        the same place for a model whose labels are 1, 2 and 3.
        """
        attempts = [naming.place(labels) for naming in self._namings]
        numbers = {label for label in labels if _is_number(label)}
        best = max(attempts, key=lambda found: len(numbers & found.keys()))
        words = {k: v for found in reversed(attempts) for k, v in found.items() if k not in numbers}
        return words | {label: best[label] for label in numbers & best.keys()}
