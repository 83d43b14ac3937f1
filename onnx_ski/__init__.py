"""Put logic rules into an exported ONNX model.

Names load on first use, so that importing the package, or asking it for help, is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnx_ski.errors import DataError, ModelError, RuleError, SkiError, TrainingError

if TYPE_CHECKING:
    from onnx_ski.api.check import check
    from onnx_ski.api.compile import compile
    from onnx_ski.api.constrain import constrain
    from onnx_ski.api.eject import eject
    from onnx_ski.api.evaluate import evaluate
    from onnx_ski.api.examples import examples
    from onnx_ski.api.finetune import finetune
    from onnx_ski.api.inject import inject
    from onnx_ski.api.inspect import inspect
    from onnx_ski.api.predict import predict, predict_batches
    from onnx_ski.api.round_trip import from_torch, to_torch
    from onnx_ski.api.rules import rules
    from onnx_ski.api.suggest import extract, suggest

__all__ = [
    "DataError",
    "ModelError",
    "RuleError",
    "SkiError",
    "TrainingError",
    "check",
    "compile",
    "constrain",
    "eject",
    "evaluate",
    "examples",
    "extract",
    "finetune",
    "from_torch",
    "inject",
    "inspect",
    "predict",
    "predict_batches",
    "rules",
    "suggest",
    "to_torch",
]

_SHARED_MODULES = {
    "predict_batches": "predict",
    "extract": "suggest",
    "to_torch": "round_trip",
    "from_torch": "round_trip",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'onnx_ski' has no attribute '{name}'")
    return getattr(import_module(f"onnx_ski.api.{_SHARED_MODULES.get(name, name)}"), name)


def __dir__() -> list[str]:
    return __all__
