"""What the rules read: the model's inputs, divided into named features."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

TEXT = "object"  # numpy's name for the type of a string tensor
FLOATS = ("float16", "float32", "float64")


class Column(NamedTuple):
    """One value of each row of a tensor, counted as if the row were flat.

    `along` makes it one value at each position instead. It says which axis `position` counts on:
    the first after the batch, the last, or none because the tensor is "whole".
    """

    tensor: str
    position: int
    dtype: str
    along: Literal["", "whole", "first", "last"] = ""


@dataclass(frozen=True)
class Input:
    """A model input. `shape` leaves out the batch axis, and None is a size that may vary."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]

    @property
    def width(self) -> int | None:
        return None if None in self.shape else prod(size or 0 for size in self.shape)

    def columns(self) -> list[Column]:
        return [Column(self.name, position, self.dtype) for position in range(self.width or 0)]


@dataclass(frozen=True)
class Feature:
    """One quantity, as the rules and the data files see it.

    Data fill `columns` and rules read `reads`. They differ for a feature that is read from a
    hidden tensor and so has no data, and for text, where `reads` is the host's own encoding.
    """

    name: str | None = None
    columns: tuple[Column, ...] = ()
    reads: tuple[Column, ...] = ()
    encoding: Literal["number", "one_hot", "coded"] = "number"
    values: tuple[str, ...] = ()
    codes: tuple[float, ...] = ()
    drops_first: bool = False
    scaler: tuple[float, float] | None = None
    run: str | None = None

    @property
    def is_text(self) -> bool:
        return bool(self.columns) and self.columns[0].dtype == TEXT

    @property
    def sources(self) -> frozenset[Column]:
        """Every column through which a rule may read this feature."""
        return frozenset((*self.reads, *self.columns))

    @property
    def width(self) -> int:
        return len(self.values) - self.drops_first if self.encoding == "one_hot" else 1

    def value_with_code(self, number: float) -> str | None:
        """Let a code stand for its value, unless the values are numbers too."""
        if number in self.codes and not any(
            value.lstrip("-")[:1].isdigit() for value in self.values
        ):
            return self.values[self.codes.index(number)]
        return None


def loose(name: str) -> str:
    """Reduce a name to what a match that ignores case, spaces and punctuation compares."""
    name = re.sub(r"(?<=\S)\s*\([^()]*\)\s*$", "", unicodedata.normalize("NFC", name))
    return re.sub(r"[\s_.\-]", "", name).casefold()


class Names:
    """Looks a name up exactly, then loosely. An ambiguous loose match is no match."""

    def __init__(self, names: Iterable[str | None]) -> None:
        self.exact = {name: index for index, name in enumerate(names) if name is not None}
        self._loose: dict[str, list[int]] = defaultdict(list)
        for name, index in self.exact.items():
            self._loose[loose(name)].append(index)

    def find(self, name: str) -> int | None:
        if name in self.exact:
            return self.exact[name]
        matches = self._loose.get(loose(name), [])
        return matches[0] if len(matches) == 1 else None


@dataclass(frozen=True)
class Schema:
    """The features in the model's order, then those from side inputs and hidden tensors."""

    inputs: tuple[Input, ...]
    features: tuple[Feature, ...]
    side_inputs: tuple[Input, ...] = ()
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Which positions are not padding.
    mask: Column | None = None

    @property
    def fed(self) -> tuple[Input, ...]:
        return (*self.inputs, *self.side_inputs)

    def renamed(self, names: Sequence[str | None]) -> "Schema":
        """Give names to the host's own features, in order."""
        named = [replace(f, name=name) for f, name in zip(self.own_features, names, strict=True)]
        return replace(self, features=(*named, *self.features[len(named) :]))

    @cached_property
    def names(self) -> Names:
        return Names(feature.name for feature in self.features)

    @cached_property
    def own_features(self) -> tuple[Feature, ...]:
        """The features that the host itself takes."""
        own = {given.name for given in self.inputs}
        return tuple(f for f in self.features if f.columns and f.columns[0].tensor in own)

    @property
    def is_named(self) -> bool:
        return any(feature.name for feature in self.own_features)

    def meanings(self, feature: Feature, value: str) -> list[int]:
        """Find which of a category's values `value` is, or stands for as an alias."""
        if value in feature.values:
            return [feature.values.index(value)]
        members = self.aliases.get(value, ())
        if not set(members) <= set(feature.values):
            return []
        return [feature.values.index(member) for member in members]
