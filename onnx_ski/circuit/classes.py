"""Which output each class name means. The order is given, never guessed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnx_ski.errors import RuleError, counted, listing

NAME_THE_CLASSES = "List the model's classes, in order, with ':- classes([…]).' or --classes."


def _plain(label: str) -> str:
    """Reduce a label to what stays the same however it was typed."""
    label = label.strip().removesuffix(".").casefold()
    try:
        return repr(float(label) + 0)
    except ValueError:
        return label


@dataclass(frozen=True)
class Classes:
    count: int
    declared: tuple[str, ...] | None = None
    own: tuple[str, ...] | None = None  # the labels that the model itself holds

    def __post_init__(self) -> None:
        if self.declared is None:
            return
        if len(self.declared) != self.count:
            given = f"{counted(len(self.declared), 'class')} ({listing(self.declared)})"
            raise RuleError(f"the rules or --classes give {given}, but the model has {self.count}.")
        if len(set(self.declared)) < self.count:
            raise RuleError(f"a class is listed twice in {listing(self.declared)}.")
        own = [_plain(label) for label in self.own or ()]
        for index, label in enumerate(self.declared):
            if (
                _plain(label) in own
                and own.index(_plain(label)) != index
                and set(own) == set(map(_plain, self.declared))
            ):
                raise RuleError(
                    f"the classes are given as {listing(self.declared)}, but the model's own "
                    f"order is {listing(self.own or ())}. Use the model's order."
                )

    @property
    def names(self) -> tuple[str, ...]:
        return self.declared or self.own or tuple(map(str, range(self.count)))

    @property
    def is_worded(self) -> bool:
        """Whether the classes have names, and not just numbers for which a name may stand."""
        return bool(self.declared) or not all(map(_is_number, self.own or ()))

    def by_name(self, labels: Collection[str]) -> dict[str, int]:
        return _placed(labels, self.names)

    def indices(self, labels: Collection[str]) -> dict[str, int]:
        """Place the labels, leaving out any that mean no class.

        Numbers are read all as labels or all as indices, since a mixture would put 0 and 1 in
        the same place for a model whose labels are 1, 2 and 3.
        """
        positions = tuple(map(str, range(self.count)))
        namings = [names for names in (self.declared, self.own, positions) if names]
        attempts = [_placed(labels, names) for names in namings]
        numbers = {label for label in labels if _is_number(label)}
        best = max(attempts, key=lambda found: len(numbers & found.keys()))
        words = {k: v for found in reversed(attempts) for k, v in found.items() if k not in numbers}
        return words | {label: best[label] for label in numbers & best.keys()}


def _is_number(label: str) -> bool:
    return _plain(label).lstrip("-").replace(".", "", 1).isdigit()


def _placed(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    plain = [_plain(name) for name in names]
    unique = {name: index for index, name in enumerate(plain)}
    if len(unique) < len(plain):
        unique = {name: index for name, index in unique.items() if plain.count(name) == 1}
    exact = {name: index for index, name in enumerate(names)}
    found = {label: exact.get(label, unique.get(_plain(label))) for label in labels}
    return {label: index for label, index in found.items() if index is not None}
