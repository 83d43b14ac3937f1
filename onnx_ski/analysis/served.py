"""Checks what a patched classifier serves against its guarantees, from the outputs' values alone.

Nothing here knows how the patch read the graph. What an output is follows from what the host
gives in it: probabilities, their logarithms, scores, a label or decisions.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array

_RULED_OUT = 1e-6


class Output(NamedTuple):
    """An output in the host and in the patched model, with a row for each answer."""

    name: str
    old: Array
    new: Array
    # Whether the patch's nodes lead to it, and whether an operator that squashes is among its last.
    is_reached: bool
    is_squashed: bool


def _is_unit(values: Array) -> bool:
    return bool(np.nanmin(values, initial=0) >= -1e-6 and np.nanmax(values, initial=0) <= 1.001)


def _sums_to_one(values: Array) -> bool:
    totals = values.sum(axis=1)
    return values.shape[1] > 1 and bool(np.allclose(totals[~np.isnan(totals)], 1, atol=0.05))


def _probabilities(output: Output) -> Output | None:
    """Give an output as probabilities, if that or their logarithms is what the host has in it."""
    with np.errstate(over="ignore"):
        for old, new in ((output.old, output.new), (np.exp(output.old), np.exp(output.new))):
            if (
                _is_unit(old)
                and (_sums_to_one(old) or output.is_squashed)
                and np.nanmax(old, initial=0) > 0
            ):
                return output._replace(old=old, new=new)
    return None


def faults(
    outputs: Sequence[Output],
    classes: Classes,
    is_exclusive: bool,
    barred: Array,
    forced: Array,
    first_columns: Mapping[str, bool],
) -> Iterator[str]:
    """`barred` and `forced` have a row an answer. `first_columns` marks P(first of two)."""
    count, shown = classes.count, 0
    floats = [o for o in outputs if o.is_reached and o.old.dtype.kind == "f"]
    # A top-k that lists every class is in the order of the scores, and not of the classes.
    full = [
        o
        for o in floats
        if o.old.shape[1] == count
        and not (count > 2 and len(outputs) > 1 and (np.diff(o.old) <= 0).all())
    ]
    singles = [o for o in floats if o.old.shape[1] == 1] if count == 2 and is_exclusive else []
    best = next((o for o in full if _probabilities(o)), next(iter(full), None))
    for output in (o for o in outputs if o.old.dtype.kind != "f"):
        verdict = _judged_label(output, best, singles, classes, is_exclusive, barred, forced)
        shown += verdict is not None
        if verdict is False:
            yield (
                f"gives an answer in '{output.name}' that a guarantee rules out, "
                "or that its scores do not give"
            )
    for output in full or ([] if shown else [o for o in singles if _probabilities(o)] or singles):
        shown += 1
        if (shares := _probabilities(output)) is None:
            if not _are_ordered(output, best, is_exclusive, barred, forced):
                yield f"leaves a score in '{output.name}' on the wrong side for a guarantee"
            continue
        new = (
            shares.new
            if full
            else np.hstack(
                [1 - shares.new, shares.new][:: -1 if first_columns.get(output.name) else 1]
            )
        )
        if not _is_unit(new) or (_sums_to_one(shares.old) and not _sums_to_one(new)):
            yield f"gives numbers in '{output.name}' that are not probabilities"
        elif not any(
            (own[barred] < (_RULED_OUT if full else 0.01)).all() and (own[forced] > 0.99).all()
            for own in (new, 1 - new)[: 1 + (len(outputs) > 1 and output is not best)]
        ):
            yield f"leaves a probability in '{output.name}' that a guarantee rules out"
    for output in (o for o in floats if o.old.shape[1] == 1 and count > 2):
        if best and _is_top(output.old, best.old) and not _is_top(output.new, best.new):
            yield f"gives a top score in '{output.name}' that '{best.name}' does not have"
    if not shown and (barred.any() or forced.any()):
        yield "has no output in which a guarantee shows"


def _is_top(column: Array, scores: Array) -> bool:
    """Whether a column is the greatest of some scores, or its logarithm."""
    top = scores.max(axis=1, keepdims=True)
    with np.errstate(over="ignore"):
        return any(
            np.allclose(own, top, rtol=0.01, atol=1e-3, equal_nan=True)
            for own in (column, np.exp(column))
        )


def _are_ordered(
    output: Output, best: Output | None, is_exclusive: bool, barred: Array, forced: Array
) -> bool:
    """Whether ruled-out classes lie at one end of some scores: the top, for distances."""
    if output.old.shape[1] == 1:
        moved = (output.new - output.old)[:, 0]
        return any(
            not ((sign * moved[barred[:, 0]] < 0).any() or (sign * moved[barred[:, 1]] > 0).any())
            for sign in (1, -1)
        )
    is_touched = barred.any(axis=1) | forced.any(axis=1)
    for scores in (output.new, -output.new):
        with np.errstate(invalid="ignore"):
            if is_exclusive:
                winners = np.nan_to_num(scores, nan=-np.inf).argmax(axis=1)[:, None] == np.arange(
                    scores.shape[1]
                )
                is_wrong = (winners & barred).any(axis=1) | (
                    forced.any(axis=1) & ~(winners & forced).any(axis=1)
                )
            else:
                lowest = np.where(forced, scores, np.inf).min(axis=1)
                is_wrong = np.where(barred, scores, -np.inf).max(axis=1) >= lowest
        if not is_wrong[is_touched].any():
            return True
    return False


def _judged_label(
    output: Output,
    best: Output | None,
    singles: Sequence[Output],
    classes: Classes,
    is_exclusive: bool,
    barred: Array,
    forced: Array,
) -> bool | None:
    """Whether an output that gives answers obeys, or None if it is something else."""
    if not is_exclusive:
        is_decision = (
            output.is_reached
            and output.old.shape[1] == classes.count
            and np.isin(output.new, (0, 1)).all()
        )
        return (
            bool((output.new[barred] == 0).all() and (output.new[forced] == 1).all())
            if is_decision
            else None
        )
    if output.old.shape[1] != 1:
        return None
    texts = [
        np.array([str(int(x)) if isinstance(x, bool) else str(x) for x in own[:, 0].tolist()])
        for own in (output.old, output.new)
    ]
    places = classes.indices({*texts[0], *texts[1]})
    if not all(text in places for text in texts[0]):
        return None
    old, new = [np.array([places.get(text, -1) for text in own]) for own in texts]
    is_varied, scores = (
        len(set(old.tolist())) > 1,
        [o.old[:, -1] for o in (*singles, *[best] * bool(best and classes.count == 2)) if o],
    )
    is_best = (
        best is not None
        and (old == np.nan_to_num(best.old, nan=-np.inf).argmax(axis=1)).mean() > 0.9
    )
    is_threshold = is_varied and any(
        np.nanmax(own[old == 0], initial=-np.inf) <= np.nanmin(own[old == 1], initial=np.inf)
        for own in scores
    )
    if output.is_reached:
        is_label = is_best or is_threshold or output.old.dtype == object or not (best or singles)
    else:
        # It may be another head's, unless it follows these scores on many rows of several classes.
        is_label = bool(
            best
            and np.bincount(old).max() < len(old) - 30
            and (old == best.old.argmax(axis=1)).all()
        )
    if not is_label:
        return None
    rows, is_given = np.arange(len(new)), new >= 0
    return not (
        (is_given & barred[rows, new]) | (forced.any(axis=1) & ~(is_given & forced[rows, new]))
    ).any()
