"""The record inside a patched model: how to undo it, its text, and its circuit.

Each part is a metadata entry with its own checksum, so that each can be read alone.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnx_ski.circuit import codec
from onnx_ski.circuit.circuit import Malformed
from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Theory, Truth
from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.graph.model import Model, stored_tensors
from onnx_ski.host.head import Axes, Decision, Form, Head
from onnx_ski.host.host import Host
from onnx_ski.limits import room_to_compile
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices, Plan
from onnx_ski.patch.splice import Undo
from onnx_ski.source import Source
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.multilabel import MultiLabel
from onnx_ski.tasks.regression import Regression

FORMAT = 2
UNDO, TEXT, CIRCUIT = KEYS = "onnx_ski", "onnx_ski.text", "onnx_ski.circuit"
_CHECKSUM = ',"checksum":'
# A table this short is in the record as well, where another tool's rewriting cannot touch it.
_SHORT_TABLE = 64
_TASKS = {task.__name__: task for task in (Exclusive, MultiLabel, Regression)}


@dataclass(frozen=True)
class Record:
    """The first part, which is all that `eject` needs."""

    format: int
    rules_name: str
    host_trained: bool
    # None for a model that is the rules alone.
    undo: Undo | None


class Saved(NamedTuple):
    """What training settled, apart from the weights, which the graph itself holds."""

    # For each head, the truth that each row of its weights belongs to.
    truths: list[tuple[Truth, ...]]
    scales: dict[Node, float]
    is_tried: bool


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _put(proto: ModelProto, key: str, body: Mapping[str, Any]) -> None:
    text = json.dumps(body, separators=(",", ":"))[:-1]
    entry = next(
        (e for e in proto.metadata_props if e.key == key), None
    ) or proto.metadata_props.add(key=key)
    entry.value = f'{text}{_CHECKSUM}"{_digest(text)}"}}'


def entry(model: Model, key: str) -> str | None:
    return next((found.value for found in model.proto.metadata_props if found.key == key), None)


def _get(model: Model, key: str) -> Any:
    whole = entry(model, key) or ""
    body = json.loads(whole)
    if body.pop("checksum") != _digest(whole.rpartition(_CHECKSUM)[0]):
        raise ValueError("wrong checksum")
    return body


@contextmanager
def reading(model: Model) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, Malformed) as error:
        raise ModelError(
            f"the record of rules inside {model.name} is damaged. Inject into the original again."
        ) from error


def remove_record(proto: ModelProto) -> None:
    for position in reversed(range(len(proto.metadata_props))):
        if proto.metadata_props[position].key in KEYS:
            del proto.metadata_props[position]


def tables_in(emit: Emitter, theory: Theory) -> dict[str, str]:
    """Say where the graph holds each long table, which the record then need not."""
    long = [name for name, table in theory.circuit.tables.items() if len(table) > _SHORT_TABLE]
    return {name: emit.tables[name] for name in long if name in emit.tables}


def write_record(
    proto: ModelProto, patch: Patch, undo: Undo | None, tables: Mapping[str, str]
) -> None:
    source, parameters = patch.theory.source, patch.parameters
    write_first_part(proto, Record(FORMAT, source.name, patch.host_trained, undo))
    _put(proto, TEXT, {"name": source.name, "text": source.text})
    with room_to_compile():
        body = {
            "choices": asdict(patch.plan.choices),
            "heads": [_plain_head(head) for head in patch.host.heads],
            "truths": [readout.truths for readout in parameters.readouts],
            "is_tried": parameters.is_tried,
            **codec.encode(patch.theory, parameters.scales, tables),
        }
        _put(proto, CIRCUIT, body)


def write_first_part(proto: ModelProto, record: Record) -> None:
    _put(proto, UNDO, asdict(record))


def read_format(model: Model) -> int | None:
    if (text := entry(model, UNDO)) is None:
        return None
    with reading(model):
        if (found := int(json.loads(text)["format"])) > FORMAT:
            raise ModelError(
                f"{model.name} was patched by a newer onnx-ski (record format {found}, "
                f"and this version reads up to {FORMAT}). Upgrade onnx-ski."
            )
    return found


def read_first_part(model: Model) -> Record:
    with reading(model):
        body = _get(model, UNDO)
        return Record(**body | {"undo": body["undo"] and Undo(**body["undo"])})


def read_text(model: Model) -> Source:
    with reading(model):
        return Source(**_get(model, TEXT))


def read_circuit(model: Model, graph: Graph, source: Source) -> tuple[Plan, Saved]:
    """Give the plan over `graph`. Long tables are read out of `model`."""

    def stored(name: str) -> Array:
        if (tensor := stored_tensors(model.proto.graph).get(name)) is not None:
            return model.array(tensor)
        for node in (node for node in model.proto.graph.node if node.name == name):
            return np.array(
                attribute(node, "keys_strings") or attribute(node, "classes_strings"), object
            )
        raise ModelError(
            f"another tool has taken the table '{name}' out of {model.name}. "
            "Use the model as onnx-ski wrote it."
        )

    with reading(model), room_to_compile():
        body = _get(model, CIRCUIT)
        theory, scales = codec.decode(body, source, stored)
        host = Host(graph, tuple(map(_head, body["heads"])), theory.schema)
        plan = Plan(host, theory, Choices(**body["choices"]))
        truths = [tuple(Truth(*truth) for truth in own) for own in body["truths"]]
    return plan, Saved(truths, scales, body["is_tried"])


def _plain_head(head: Head) -> dict[str, Any]:
    task = {field.name: getattr(head.task, field.name) for field in fields(head.task)}
    return vars(head) | {
        "task": [type(head.task).__name__, task | {"classes": asdict(head.task.classes)}]
    }


def _tuples(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {name: _tuples(value) for name, value in plain.items()}
    return tuple(map(_tuples, plain)) if isinstance(plain, list) else plain


def _head(plain: Any) -> Head:
    def form(parts: Any) -> Form:
        return Form(*parts)._replace(axes=Axes(*parts[3]))

    def decision(parts: Any) -> Decision:
        return Decision(parts[0], parts[1], Axes(*parts[2]))

    found = _tuples(plain)
    kind, task = found["task"]
    return Head(
        **found
        | {
            "task": _TASKS[kind](**task | {"classes": Classes(**task["classes"])}),
            "scores": form(found["scores"]),
            "shown": form(found["shown"]),
            "decision": found["decision"] and decision(found["decision"]),
            "picks": tuple(map(decision, found["picks"])),
        }
    )
