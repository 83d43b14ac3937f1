"""`eject`: take the rules out again."""

import logging
from dataclasses import dataclass

from onnx_ski.api.opening import ModelLike, open_any
from onnx_ski.api.results import Made, written
from onnx_ski.errors import ModelError
from onnx_ski.files import PathLike

log = logging.getLogger("onnx_ski")


@dataclass(frozen=True)
class Ejected(Made):
    rules: str
    # False if the host's own weights were trained, so that only its graph is the original.
    is_original: bool


def eject(model: ModelLike, output: PathLike | None = None) -> Ejected:
    """Give back the host: the same graph and, unless they were trained, the same weights."""
    opened = open_any(model)
    record = opened.record
    if record is None or record.undo is None:
        raise ModelError(f"{opened.model.name} has no injected rules to take out.")
    host = opened.require_original()
    if record.host_trained:
        log.warning(
            "This is not the original model. Its graph is, but its weights were trained beside "
            "the rules, and it may do badly without them."
        )
    return Ejected(
        host,
        written(host, output),
        ["the graph matches the original's digest"],
        record.rules_name,
        not record.host_trained,
    )
