"""RNN, GRU and LSTM. Each supplies one time step, and they share the loop over time and directions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bisect_prec.reference.ops import activations as act
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.reference.registry import Array, operator

Activation = Callable[[Array], Array]
# From the direction, x W^T + Wb at one time, and the states, to the new states. The hidden one is first.
Step = Callable[..., tuple[Array, ...]]

# Each function, with the defaults of the parameters that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "elu": (act.elu, {"alpha": 1.0}),
    "hardsigmoid": (act.hard_sigmoid, {"alpha": act.HARD_SIGMOID_ALPHA, "beta": 0.5}),
    "leakyrelu": (act.leaky_relu, {"alpha": act.LEAKY_RELU_ALPHA}),
    "relu": (act.relu, {}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "sigmoid": (act.sigmoid, {}),
    "softplus": (act.softplus, {}),
    "softsign": (act.softsign, {}),
    "tanh": (np.tanh, {}),
    "thresholdedrelu": (act.thresholded_relu, {"alpha": 1.0}),
}


def bind_activations(names: list[str], alphas: list[float] | None, betas: list[float] | None) -> list[Activation]:
    """Only a function that has an alpha or a beta uses up the next one in its list."""
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    return [
        partial(function, **{key: next(given[key], default) for key, default in defaults.items()})
        for function, defaults in (ACTIVATIONS[name.lower()] for name in names)
    ]


def _clipped(x: Array, limit: float | None) -> Array:
    return x if limit is None else np.clip(x, -limit, limit)


def _split_bias(b: Array | None, w: Array) -> list[Array]:
    """The biases of the input and of the recurrence, each [directions, gates * hidden]."""
    return [np.zeros(w.shape[:2])] * 2 if b is None else np.split(b, 2, axis=1)


def _unroll(
    step: Step,
    projected: list[Array],
    initial: list[Array | None],
    lengths: Array | None,
    hidden: int,
    direction: str,
    layout: int,
) -> tuple[Array, ...]:
    """Y, then the final value of each state."""
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if layout:
        projected = [x.swapaxes(0, 1) for x in projected]
        initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
    steps, batch = projected[0].shape[:2]
    ends = np.full((batch, 1), steps) if lengths is None else lengths.reshape(batch, 1)
    if ((ends < 0) | (ends > steps)).any():
        raise ValueError(f"a sequence length is outside 0 to {steps}")
    y = np.zeros((steps, len(backward), batch, hidden))
    finals = np.zeros((len(initial), len(backward), batch, hidden))
    for side, (x, reverse) in enumerate(zip(projected, backward, strict=True)):
        states = [np.zeros((batch, hidden)) if state is None else state[side] for state in initial]
        for t in reversed(range(steps)) if reverse else range(steps):
            # A sample past its end keeps its state, so a reverse pass starts at each sample's own end.
            active = t < ends
            stepped = step(side, x[t], *states)
            states = [np.where(active, new, old) for new, old in zip(stepped, states, strict=True)]
            y[t, side] = np.where(active, states[0], 0)
        # The specification is silent on empty sequences. onnxruntime gives them a zero state.
        finals[:, side] = np.where(ends > 0, states, 0)
    return (y.transpose(2, 0, 1, 3), *finals.swapaxes(1, 2)) if layout else (y, *finals)


def _project(x: Array, w: Array, bias: Array) -> list[Array]:
    """The input's share of every gate, for all times in one product per direction."""
    return [matmul(x, weights.T) + offset for weights, offset in zip(w, bias, strict=True)]


@operator("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    outputs: int = 2,
) -> tuple[Array, ...]:
    functions = bind_activations(activations or ["Tanh"] * len(w), activation_alpha, activation_beta)
    input_bias, state_bias = _split_bias(b, w)

    def step(side: int, x: Array, h: Array) -> tuple[Array]:
        return (functions[side](_clipped(x + h @ r[side].T + state_bias[side], clip)),)

    projected = _project(x, w, input_bias)
    return _unroll(step, projected, [initial_h], lengths, r.shape[2], direction, layout)[:outputs]


@operator("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    outputs: int = 2,
) -> tuple[Array, ...]:
    functions = bind_activations(activations or ["Sigmoid", "Tanh"] * len(w), activation_alpha, activation_beta)
    input_bias, state_bias = _split_bias(b, w)
    gates, candidate = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def step(side: int, x: Array, h: Array) -> tuple[Array]:
        f, g = functions[2 * side : 2 * side + 2]

        def recur(state: Array, part: slice) -> Array:
            return state @ r[side, part].T + state_bias[side, part]

        update, reset = np.split(f(_clipped(x[:, gates] + recur(h, gates), clip)), 2, axis=1)
        memory = reset * recur(h, candidate) if linear_before_reset else recur(reset * h, candidate)
        return ((1 - update) * g(_clipped(x[:, candidate] + memory, clip)) + update * h,)

    projected = _project(x, w, input_bias)
    return _unroll(step, projected, [initial_h], lengths, r.shape[2], direction, layout)[:outputs]


@operator("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    outputs: int = 3,
) -> tuple[Array, ...]:
    functions = bind_activations(activations or ["Sigmoid", "Tanh", "Tanh"] * len(w), activation_alpha, activation_beta)
    input_bias, state_bias = _split_bias(b, w)
    hidden = r.shape[2]

    def step(side: int, x: Array, h: Array, c: Array) -> tuple[Array, Array]:
        f, g, squash = functions[3 * side : 3 * side + 3]
        # In the order input, output, forget, cell. Peepholes follow the first three.
        totals = (x + h @ r[side].T).reshape(len(x), 4, hidden)

        def gate(i: int, cell: Array) -> Array:
            peep = 0 if peepholes is None else peepholes[side, i * hidden : (i + 1) * hidden] * cell
            return f(_clipped(totals[:, i] + peep, clip))

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = keep * c + admit * g(_clipped(totals[:, 3], clip))
        return gate(1, c) * squash(c), c

    projected = _project(x, w, input_bias + state_bias)
    return _unroll(step, projected, [initial_h, initial_c], lengths, hidden, direction, layout)[:outputs]
