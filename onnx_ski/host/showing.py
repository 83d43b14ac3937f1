"""Finds the outputs in which a head's logits show, and how."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.host import views
from onnx_ski.host.feeder import Feeder, Run
from onnx_ski.host.head import Form, Link
from onnx_ski.tasks.task import sigmoid, softmax


class _Shows(IntEnum):
    """What an output says of the logits, from most to least useful."""

    PROBABILITIES, ONE_PROBABILITY, SHARES, LOGITS, LEAD = range(5)


def find_shown(feeder: Feeder, run: Run, activation: Link) -> tuple[Form | None, bool]:
    """Find the output that says most of the logits, and whether it is their exact image."""
    count, found = max(2, feeder.width), list[tuple[_Shows, Form]]()
    is_pair = count == 2 and (feeder.width == 1 or activation != "sigmoid")
    for columns in (1, count) if is_pair else (count,):
        for name, axes, rows in feeder.floats(run, feeder.served, columns):
            form = Form(name, "softmax", columns, axes)
            if activation != "logits":
                found += _exactly(feeder, run, activation, form, rows)
            found += _roughly(feeder, run, form, rows[:, -feeder.width :])
    if not found:
        return None, True
    shows, form = min(found, key=lambda pair: pair[0])
    return form, shows != _Shows.SHARES


def _exactly(
    feeder: Feeder, run: Run, activation: Link, form: Form, rows: Array
) -> Iterator[tuple[_Shows, Form]]:
    shares = sigmoid(run.logits) if activation == "sigmoid" else softmax(run.logits)
    shares = np.hstack([1 - shares, shares]) if feeder.width == 1 else shares
    is_whole = form.columns == shares.shape[1]
    wanted = {False: shares} if is_whole else {False: shares[:, 1:], True: shares[:, :1]}
    images: dict[Link, Array] = {"softmax": rows, "logarithms": np.exp(rows.clip(max=1))}
    for is_first, own in wanted.items():
        for link, image in images.items():
            if np.allclose(image, own, atol=10 * feeder.tolerance):
                shows = _Shows.PROBABILITIES if is_whole else _Shows.ONE_PROBABILITY
                yield shows, form._replace(link=link, shows_first=is_first)


def _roughly(feeder: Feeder, run: Run, form: Form, rows: Array) -> Iterator[tuple[_Shows, Form]]:
    is_whole = rows.shape[1] == feeder.width
    logits = run.logits if is_whole else feeder.lead(run.logits)
    if is_whole and views.is_unit(rows) and views.follows(logits, rows, feeder.tolerance) > 0:
        yield _Shows.SHARES, form
    elif line := views.affine_of(rows, logits, feeder.tolerance):
        gain, shift = line
        form = form._replace(link="logits", gain=gain)
        form = form._replace(shift=tuple(shift.tolist())) if shift.any() else form
        yield _Shows.LOGITS if is_whole else _Shows.LEAD, form


def is_followed(feeder: Feeder, run: Run) -> bool:
    """Whether some output rises or falls with the logits, in whatever way."""
    served, lead = feeder.served, feeder.lead(run.logits)
    pairs = [(run.logits, rows) for *_, rows in feeder.floats(run, served, feeder.width)]
    for columns in (1, 2) if feeder.width <= 2 else ():
        pairs += [(lead, rows[:, -1:]) for *_, rows in feeder.floats(run, served, columns)]
    return any(views.follows(*pair, feeder.tolerance) for pair in pairs)


def is_ranked(feeder: Feeder, run: Run) -> bool:
    """Whether some output lists classes with the best first, as the indices of a top-k do."""
    # Scores that are far apart may tie once they are squashed.
    is_mild, count = np.abs(run.logits).max(axis=1) < 10, len(run.logits)
    winners = run.logits.argmax(axis=1)[is_mild]
    lists = [run.tensors[name] for name in feeder.served]
    return feeder.width > 1 and any(
        (own.reshape(count, -1)[is_mild, 0] == winners).all()
        for own in lists
        if own.dtype.kind == "i" and own.size and not own.size % count
    )
