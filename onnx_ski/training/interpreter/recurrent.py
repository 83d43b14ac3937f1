"""RNN, GRU and LSTM, a step at a time.

torch's fused kernels have no peepholes, no clip, one form of GRU and no rule for vmap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from onnx_ski.errors import TrainingError
from onnx_ski.training.interpreter.elementwise import ACTIVATIONS
from onnx_ski.training.interpreter.row import Attributes, Operator

State = tuple[Tensor, ...]
_BY_LOWER_NAME = {name.lower(): row.kernel for name, row in ACTIVATIONS.items()}
_TAKE_ALPHA = {"elu", "hardsigmoid", "leakyrelu", "thresholdedrelu"}


class Cell(NamedTuple):
    """What one direction's steps share."""

    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: list[Callable[[Tensor], Tensor]]
    given: Attributes

    def gate(self, which: int, x: Tensor) -> Tensor:
        clip = self.given.get("clip")
        return self.activations[which](x if clip is None else x.clamp(-clip, clip))


def _rnn(cell: Cell, x: Tensor, h: Tensor) -> State:
    return (cell.gate(0, x + linear(h, cell.recurrence, cell.bias)),)


def _gru(cell: Cell, x: Tensor, h: Tensor) -> State:
    n = 2 * h.shape[-1]
    gates = cell.gate(0, x[:, :n] + linear(h, cell.recurrence[:n], cell.bias[:n]))
    update, reset = gates.chunk(2, -1)
    if cell.given.get("linear_before_reset"):
        recalled = reset * linear(h, cell.recurrence[n:], cell.bias[n:])
    else:
        recalled = linear(reset * h, cell.recurrence[n:], cell.bias[n:])
    return ((1 - update) * cell.gate(1, x[:, n:] + recalled) + update * h,)


def _lstm(cell: Cell, x: Tensor, h: Tensor, c: Tensor) -> State:
    enter, leave, keep, fresh = (x + linear(h, cell.recurrence, cell.bias)).chunk(4, -1)
    peep = None if cell.peepholes is None else cell.peepholes.chunk(3)
    enter = cell.gate(0, enter + peep[0] * c if peep else enter)
    keep = cell.gate(0, keep + peep[2] * c if peep else keep)
    c = (1 - enter if cell.given.get("input_forget") else keep) * c + enter * cell.gate(1, fresh)
    return cell.gate(0, leave + peep[1] * c if peep else leave) * cell.activations[2](c), c


def _sweep(
    step: Callable[..., State], xs: Tensor, state: State, lengths: Tensor | None, backward: bool
) -> State:
    """Run one direction. Give every step's output, then the last state."""
    ys = list(xs.unbind())
    for time in reversed(range(len(ys))) if backward else range(len(ys)):
        new = step(ys[time], *state)
        ys[time] = new[0]
        if lengths is not None:
            live = (time < lengths).unsqueeze(1)
            ys[time] = torch.where(live, new[0], 0)
            new = tuple(torch.where(live, now, old) for now, old in zip(new, state))
        state = new
    return torch.stack(ys), *state


def _recur(step: Callable[..., State], states: int, *inputs: Any, **given: Any) -> State:
    x, weight, recurrence, bias, lengths, h, c, peepholes = inputs + (None,) * (8 - len(inputs))
    if batch_first := given.get("layout"):
        x, h, c = (None if part is None else part.transpose(0, 1) for part in (x, h, c))
    sides, gates, width = recurrence.shape
    zeros = x.new_zeros(sides, x.shape[1], width)
    bias = (x.new_zeros(sides, 2 * gates) if bias is None else bias).reshape(sides, 2, gates)
    sweeps = []
    for side in range(sides):
        peep = None if peepholes is None else peepholes[side]
        cell = Cell(recurrence[side], bias[side, 1], peep, given["activations"][side], given)
        start = tuple((zeros if part is None else part)[side] for part in (h, c)[:states])
        xs = linear(x, weight[side], bias[side, 0])
        backward = side == 1 or given.get("direction") == "reverse"
        sweeps.append(_sweep(partial(step, cell), xs, start, lengths, backward))
    y, *last = (torch.stack(parts, -3) for parts in zip(*sweeps))
    return tuple(part.movedim(-2, 0) if batch_first else part for part in (y, *last))


def _activations(defaults: list[str], given: Attributes) -> Attributes:
    alphas, betas = list(given.get("activation_alpha", [])), list(given.get("activation_beta", []))
    functions = []
    for name in given.get("activations", defaults * 2):
        if name.lower() not in _BY_LOWER_NAME:
            raise TrainingError(f"the torch engine cannot run a recurrent layer with {name}.")
        # The lists hold values only for the functions that take them.
        options = {"alpha": alphas.pop(0)} if alphas and name.lower() in _TAKE_ALPHA else {}
        options |= {"beta": betas.pop(0)} if betas and name.lower() == "hardsigmoid" else {}
        functions.append(partial(_BY_LOWER_NAME[name.lower()], **options))
    return given | {"activations": (functions[: len(defaults)], functions[len(defaults) :])}


def _layer(step: Callable[..., State], states: int, activations: list[str]) -> Operator:
    return Operator(partial(_recur, step, states), prepare=partial(_activations, activations))


RECURRENT = {
    "GRU": _layer(_gru, 1, ["Sigmoid", "Tanh"]),
    "LSTM": _layer(_lstm, 2, ["Sigmoid", "Tanh", "Tanh"]),
    "RNN": _layer(_rnn, 1, ["Tanh"]),
}
