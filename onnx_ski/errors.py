"""The errors that bad input raises. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable
from itertools import islice


class SkiError(Exception):
    """The root of every error that is the input's fault. The command line exits 2 on it."""


class RuleError(SkiError):
    """A rule file cannot be read, or does not fit the model."""


class ModelError(SkiError):
    """A model cannot be read, patched or run."""


class DataError(SkiError):
    """A data file cannot be read, or does not fit the model."""


class TrainingError(SkiError):
    """Training cannot start, or diverged."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = [str(name) for name in islice(names, most + 1)]
    return ", ".join([*shown[:most], "…"] if len(shown) > most else shown)


def closest(name: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Find the option that `name` most likely misspells."""
    folded = {option.casefold(): option for option in options}
    matches = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggestion(name: str, options: Iterable[str], otherwise: str = "") -> str:
    """Propose the closest option, or else give `otherwise`, or else list the options."""
    options = list(options)
    if match := closest(name, options):
        return f"Did you mean '{match}'?"
    return otherwise or f"Choose from: {listing(options)}."


def counted(number: int, noun: str) -> str:
    """Write '1 row' or '2,000 rows'."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def one_line(text: str, most: int) -> str:
    """Put text on one line, and cut the middle out of one that is too long."""
    text = " ".join(text.split())
    return (
        text if len(text) <= most else f"{text[: 2 * most // 3]}…{text[2 * most // 3 + 1 - most :]}"
    )
