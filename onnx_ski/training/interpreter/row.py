"""The form of one row of the operator table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Attributes = dict[str, Any]
Kernel = Callable[..., Any]
Ints = list[int]


@dataclass(frozen=True)
class Operator:
    """One operator's meaning.

    The kernel takes a node's inputs by position and its attributes by name, so one signature
    serves the opsets before and after an attribute such as `axes` became an input.
    """

    kernel: Kernel
    # Inputs from this position on are sizes or axes, which the kernel takes as Python values.
    plain_from: int | None = None
    # Rewrites the attributes, once. Any that it leaves as tensors follow the module's `to`.
    prepare: Callable[[Attributes], Attributes] = dict
    # Whether the kernel is told how many `outputs` the node has.
    counts_outputs: bool = False
    # An opset that changed the meaning, and the kernel for the opsets before it.
    before: tuple[int, Kernel] | None = None
