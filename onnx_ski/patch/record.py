"""The record inside a patched model: its rules, how they were bound, and how to undo them."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from onnx import ModelProto

from onnx_ski.errors import ModelError
from onnx_ski.graph.model import Model
from onnx_ski.host.head import Task
from onnx_ski.patch.splice import Undo

KEY = "onnx_ski"
FORMAT = 1

Logic = Literal["fuzzy", "crisp", "kbann"]


@dataclass(frozen=True)
class Choices:
    """What the user said beyond the rules. With the host and the rules, it fixes the patch."""

    at: str | None = None
    head: str | None = None
    task: Task | None = None
    features: list[str | None] | None = None
    classes: list[str] | None = None
    enforce: bool = False
    positional: bool = False
    paper: bool = False
    # Set for a model that is the rules alone.
    logic: Logic | None = None


@dataclass(frozen=True)
class Calibration:
    """What training settled, apart from the weights, which the graph itself holds."""

    # Which of the offered truths the graph computes.
    kept: list[int]
    # The width of each comparison of the circuit, in order.
    scales: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Record:
    rules_name: str
    rules: str
    choices: Choices
    calibration: Calibration | None
    host_trained: bool
    undo: Undo | None


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:16]


def remove_record(proto: ModelProto) -> None:
    for position in reversed(range(len(proto.metadata_props))):
        if proto.metadata_props[position].key == KEY:
            del proto.metadata_props[position]


def write_record(proto: ModelProto, record: Record) -> None:
    body = {"format": FORMAT, **asdict(record)}
    remove_record(proto)
    proto.metadata_props.add(key=KEY, value=json.dumps({**body, "checksum": _checksum(body)}))


def read_record(model: Model) -> Record | None:
    texts = [entry.value for entry in model.proto.metadata_props if entry.key == KEY]
    if not texts:
        return None
    try:
        body = json.loads(texts[0])
        if body["format"] > FORMAT:
            raise ModelError(
                f"{model.name} was patched by a newer onnx-ski (record format {body['format']}, "
                f"and this version reads up to {FORMAT}). Upgrade onnx-ski."
            )
        if body.pop("checksum") != _checksum(body):
            raise ValueError("wrong checksum")
        return Record(
            body["rules_name"],
            body["rules"],
            Choices(**body["choices"]),
            body["calibration"] and Calibration(**body["calibration"]),
            body["host_trained"],
            body["undo"] and Undo(**body["undo"]),
        )
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ModelError(
            f"the record of rules inside {model.name} is damaged. Inject into the original again."
        ) from error
