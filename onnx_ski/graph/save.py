"""Checks a model, and writes it without ever touching a data file that exists."""

import filecmp
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import onnx
from onnx import TensorProto

from onnx_ski.errors import ModelError, SkiError
from onnx_ski.files import PathLike, atomic_write
from onnx_ski.graph.model import Model
from onnx_ski.graph.shapes import skeleton

_CHUNK = 2**22
# Large tensors start on a multiple of this, so that a runtime can map them on any system.
_ALIGNMENT = 2**16
_PROTOBUF_LIMIT = 2**31 - 2**26


def checker_fault(model: Model) -> str | None:
    """Run ONNX's full checker, and give its complaint if it has one."""
    try:
        onnx.checker.check_model(skeleton(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return " ".join(str(error).split())
    return None


def save_model(model: Model, output: PathLike) -> None:
    path, created = Path(output), None
    if not path.absolute().parent.is_dir():
        raise SkiError(f"cannot write {path}: there is no folder {path.parent}")
    try:
        if model.external():
            if path.resolve() in {model.extent(tensor)[0] for tensor in model.external()}:
                raise ModelError(f"{path} holds the model's weights. Choose another output.")
            model = model.copy()
            created = _write_data(model, path)
        with atomic_write(path) as file:
            file.write(model.proto.SerializeToString())
    except BaseException:
        if created:
            created.unlink(missing_ok=True)
        raise


def _write_data(model: Model, path: Path) -> Path | None:
    """Give the model a data file of its own, and return that file if it is new.

    An older model at `path` must stay whole until its one rename, so its data file is reused
    if it is identical, and is otherwise left alone.
    """
    tensors = model.external()
    inline = [tensor for tensor in model.proto.graph.initializer if tensor.HasField("raw_data")]
    if sum(tensor.ByteSize() for tensor in inline) > _PROTOBUF_LIMIT:
        tensors += [tensor for tensor in inline if tensor.ByteSize() > _CHUNK]
    try:
        with TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
            fresh = Path(scratch, "data")
            with atomic_write(fresh) as file:
                spans = [_append(model, tensor, file) for tensor in tensors]
            names = (f"{path.name}{f'.{n}' if n > 1 else ''}.data" for n in count(1))
            data = next(
                candidate
                for candidate in map(path.with_name, names)
                if not candidate.is_symlink()
                and (not candidate.exists() or filecmp.cmp(candidate, fresh, shallow=False))
            )
            created = None if data.exists() else fresh.rename(data)
    except OSError as error:
        raise SkiError(f"cannot write {path}: {error.strerror}") from error
    for tensor, (offset, length) in zip(tensors, spans):
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", data.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    return created


def _append(model: Model, tensor: TensorProto, file: BinaryIO) -> tuple[int, int]:
    if tensor.HasField("raw_data"):
        file.write(bytes(-file.tell() % _ALIGNMENT))
        return file.tell(), file.write(tensor.raw_data)
    path, offset, length = model.extent(tensor)
    file.write(bytes(-file.tell() % (_ALIGNMENT if length > _CHUNK else 16)))
    start = file.tell()
    with path.open("rb") as source:
        source.seek(offset)
        for done in range(0, length, _CHUNK):
            file.write(source.read(min(_CHUNK, length - done)))
    return start, length
