"""RNN, GRU and LSTM, each direction as one scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import staticgraph as sg
from staticgraph.errors import UnsupportedError
from staticgraph.onnx.converters.table import CONVERTERS, converts
from staticgraph.ops.creation import IOTA
from staticgraph.ops.inference import expect
from staticgraph.ops.views import spread

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Any], Any]
# cell(direction, projected input, state) -> the next state, whose first entry is the output
Cell = Callable[[int, Any, list[Any]], list[Any]]

_ACTIVATIONS = {
    name.lower(): name
    for name in "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus".split()
}
_OWN_ACTIVATIONS = {
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * sg.tanh(beta * x),
}


def _activations(names: Any, defaults: list[str], directions: int, alphas: Any, betas: Any) -> list[list[Activation]]:
    """Each direction's functions. Those that take an alpha or a beta use up the lists in order."""
    names = [name.lower() for name in names or defaults * directions]
    expect(len(names) >= len(defaults) * directions, f"{len(defaults) * directions} activations", names)
    settings = {"alpha": list(alphas or []), "beta": list(betas or [])}

    def bind(name: str) -> Activation:
        if name not in _ACTIVATIONS and name not in _OWN_ACTIVATIONS:
            raise UnsupportedError(f"the activation {name}")
        converter = CONVERTERS.get(_ACTIVATIONS.get(name, ""))
        function: Any = converter.function if converter else _OWN_ACTIVATIONS[name]
        given = {k: left.pop(0) for k, left in settings.items() if left and (not converter or k in converter.names)}
        return lambda x: function(x, **given)

    functions = [bind(name) for name in names]
    return [functions[i * len(defaults) : (i + 1) * len(defaults)] for i in range(directions)]


def _clipped(x: Any, clip: float | None) -> Any:
    return x if clip is None else sg.clip(x, -clip, clip)


def _recur(
    cell: Cell, x: Any, w: Any, r: Any, bias: Any, lengths: Any, initial: Sequence[Any], direction: str, layout: int,
    hidden_size: int | None,
) -> list[Any]:  # fmt: skip
    """The outputs at every step, then each part of the last state. `bias` is added to the projected input."""
    expect(x.ndim == w.ndim == r.ndim == 3, "an input and weights with three axes", x, w, r)
    expect(hidden_size in (None, r.shape[2]), f"weights for a hidden size of {hidden_size}", r)
    reverses = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    expect(w.shape[0] == r.shape[0] == len(reverses), f"weights for {len(reverses)} directions", w, r)
    if layout:
        x, *initial = (None if value is None else value.swapaxes(0, 1) for value in (x, *initial))
    shape = (x.shape[1], r.shape[2])
    is_live = [] if lengths is None else [(IOTA(size=x.shape[0])[:, None] < lengths)[:, :, None]]

    def run(d: int) -> list[Any]:
        def step(state: list[Any], row: list[Any]) -> Any:
            projected, *live = row
            new = cell(d, projected, state)
            if not live:
                return new, new[0]
            return [sg.where(live[0], a, b) for a, b in zip(new, state)], sg.where(live[0], new[0], 0)

        start = [sg.zeros(shape, x.dtype) if value is None else spread(value[d], shape) for value in initial]
        projected = sg.linear(x, w[d].T, None if bias is None else bias[d])
        last, outputs = sg.scan(step, start, [projected, *is_live], reverse=reverses[d])
        return [outputs, *last]

    outputs, *last = zip(*map(run, range(len(reverses))))
    y = sg.stack(outputs, 1)
    return [y.transpose(2, 0, 1, 3) if layout else y, *(sg.stack(part, layout) for part in last)]


def _summed(bias: Any) -> Any:
    return None if bias is None else sg.add(*sg.split(bias, 2, 1))


def _transposed(r: Any) -> list[Any]:
    """Each direction's recurrent weights, laid out for the product once and not at every step."""
    return [part.T for part in sg.unstack(r)]


@converts("RNN")
def _rnn(
    x: Any, w: Any, r: Any, bias: Any = None, lengths: Any = None, h: Any = None, *, activation_alpha: Any = None,
    activation_beta: Any = None, activations: Any = None, clip: float | None = None, direction: Direction = "forward",
    hidden_size: int | None = None, layout: Literal[0, 1] = 0,
) -> Any:  # fmt: skip
    functions = _activations(activations, ["Tanh"], w.shape[0], activation_alpha, activation_beta)
    recurrent = _transposed(r)

    def cell(d: int, projected: Any, state: list[Any]) -> list[Any]:
        return [functions[d][0](_clipped(projected + state[0] @ recurrent[d], clip))]

    return _recur(cell, x, w, r, _summed(bias), lengths, [h], direction, layout, hidden_size)


@converts("GRU")
def _gru(
    x: Any, w: Any, r: Any, bias: Any = None, lengths: Any = None, h: Any = None, *, activation_alpha: Any = None,
    activation_beta: Any = None, activations: Any = None, clip: float | None = None, direction: Direction = "forward",
    hidden_size: int | None = None, layout: Literal[0, 1] = 0, linear_before_reset: int = 0,
) -> Any:  # fmt: skip
    functions = _activations(activations, ["Sigmoid", "Tanh"], w.shape[0], activation_alpha, activation_beta)
    recurrent, n = _transposed(r), r.shape[2]
    input_bias, hidden_bias = (None, sg.zeros(r.shape[:2], x.dtype)) if bias is None else sg.split(bias, 2, 1)

    def cell(d: int, projected: Any, state: list[Any]) -> list[Any]:
        (f, g), (old,), weights, offset = functions[d], state, recurrent[d], hidden_bias[d]
        width = (3 if linear_before_reset else 2) * n
        hidden = sg.linear(old, weights[:, :width], offset[:width])
        keep, reset = sg.split(f(_clipped(projected[:, : 2 * n] + hidden[:, : 2 * n], clip)), 2, 1)
        if linear_before_reset:
            recalled = reset * hidden[:, 2 * n :]
        else:
            recalled = sg.linear(reset * old, weights[:, 2 * n :], offset[2 * n :])
        return [(1 - keep) * g(_clipped(projected[:, 2 * n :] + recalled, clip)) + keep * old]

    return _recur(cell, x, w, r, input_bias, lengths, [h], direction, layout, hidden_size)


@converts("LSTM")
def _lstm(
    x: Any, w: Any, r: Any, bias: Any = None, lengths: Any = None, h: Any = None, c: Any = None, peepholes: Any = None,
    *, activation_alpha: Any = None, activation_beta: Any = None, activations: Any = None, clip: float | None = None,
    direction: Direction = "forward", hidden_size: int | None = None, input_forget: int = 0, layout: Literal[0, 1] = 0,
) -> Any:  # fmt: skip
    functions = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], w.shape[0], activation_alpha, activation_beta)
    recurrent = _transposed(r)

    def cell(d: int, projected: Any, state: list[Any]) -> list[Any]:
        (f, g, squash), (hidden, memory) = functions[d], state
        gates = sg.split(projected + hidden @ recurrent[d], 4, 1)  # input, output, forget, candidate

        def gate(index: int, seen: Any) -> Any:
            peek = 0 if peepholes is None else sg.split(peepholes[d], 3)[index] * seen
            return f(_clipped(gates[index] if peepholes is None else gates[index] + peek, clip))

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * g(_clipped(gates[3], clip))
        return [gate(1, memory) * squash(memory), memory]

    return _recur(cell, x, w, r, _summed(bias), lengths, [h, c], direction, layout, hidden_size)
