"""RNN, GRU and LSTM, back through time. Each supplies one step, and they share the loops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..ops.recurrent import bind_activations
from ..registry import Array
from .activations import SLOPES
from .linalg import matmul
from .rules import Backward, BySlot, Point, add, derivative, filled, finite

Activation = Callable[[Array], tuple[Array, Array]]
"""The value and the slope."""
Cell = Callable[..., tuple[tuple[Array, ...], Callable[..., tuple[Array, ...]]]]
"""From the direction, `recur`, x W^T + Wb at one time and the states, to the new states and their `back`.
That goes from `unrecur` and their cotangents to those of x W^T and of the old states. `recur(h, rows)` is
h R^T + Rb for some rows of R, and `unrecur(g, h, rows)` is its transpose."""

ALL = slice(None)
_SLOPES = {name.lower(): slope for name, slope in SLOPES.items()}


def _activations(at: Point, defaults: list[str], attributes: dict[str, Any]) -> list[Activation]:
    names = attributes["activations"] or defaults * 2
    functions = bind_activations(names, attributes["activation_alpha"], attributes["activation_beta"])

    def activation(name: str, function: Any, limit: float | None) -> Activation:
        def both(x: Array) -> tuple[Array, Array]:
            clipped = x if limit is None else np.clip(x, -limit, limit)
            slope = at.real(_SLOPES[name.lower()](clipped, **function.keywords))
            return function(clipped), finite(slope if limit is None else slope * (clipped == x))

        return both

    # An LSTM's third function reads the cell, which is not clipped.
    limits = [None if i % len(defaults) == 2 else attributes["clip"] for i in range(len(names))]
    return list(map(activation, names, functions, limits))


def _through_time(at: Point, cell: Cell, inputs: tuple[Any, ...], count: int, direction: str, layout: int) -> Backward:
    """For a cell with this many states."""
    x, w, r, b, lengths, *initial = filled(inputs, 5 + count)

    def timewise(value: Any) -> Any:
        return value.swapaxes(0, 1) if layout and value is not None else value

    x, initial = timewise(x), [timewise(state) for state in initial]
    steps, batch, hidden = len(x), x.shape[1], r.shape[2]
    biases = np.zeros((2, *w.shape[:2]), at.dtype) if b is None else np.split(b, 2, 1)
    ends = np.full((batch, 1), steps) if lengths is None else lengths.reshape(batch, 1)
    blank = np.zeros((batch, hidden), at.dtype)

    def one_direction(side: int) -> Callable[[Array | None, list[Array]], BySlot]:
        def recur(h: Array, rows: slice = ALL) -> Array:
            return h @ r[side, rows].T + biases[1][side, rows]

        projected = (x.reshape(-1, x.shape[2]) @ w[side].T + biases[0][side]).reshape(steps, batch, -1)
        states, tape = [blank if state is None else state[side] for state in initial], []
        for t in reversed(range(steps)) if side or direction == "reverse" else range(steps):
            stepped, back = cell(side, recur, projected[t], *states)
            states = [np.where(t < ends, new, old) for new, old in zip(stepped, states, strict=True)]
            tape.append((t, t < ends, back))
        project = matmul(at, x, w[side].T)

        def backward(g_y: Array | None, g_states: list[Array]) -> BySlot:
            g_x, g_bias = np.empty_like(projected), np.zeros(r.shape[1], at.dtype)
            g_r = np.zeros(r.shape[1:], at.dtype) if 2 in at.wanted else None

            def unrecur(g: Array, h: Array, rows: slice = ALL) -> Array:
                if g_r is not None:
                    g_r[rows] += g.T @ h
                if 3 in at.wanted:
                    g_bias[rows] += g.sum(0)
                return g @ r[side, rows]

            for t, active, back in reversed(tape):
                # A sample past its end kept its states, and wrote zeros.
                g_new = [add(g_states[0], None if g_y is None else g_y[t]), *g_states[1:]]
                g_x[t], *g_old = back(unrecur, *(g * active for g in g_new))
                g_states = [np.where(active, old, kept) for old, kept in zip(g_old, g_states, strict=True)]
            found = {slot: g.T if slot else g for slot, g in project(g_x).items()} | dict(enumerate(g_states, 5))
            if 3 in at.wanted:
                found[3] = np.concatenate([g_x.sum((0, 1)), g_bias])
            return found if g_r is None else found | {2: g_r}

        return backward

    sides = [one_direction(side) for side in range(len(w))]

    def backward(g_y: Array | None, *g_finals: Array | None) -> BySlot:
        g_y = g_y.transpose(1, 2, 0, 3) if layout and g_y is not None else g_y
        finals = [timewise(g) for g in filled(g_finals, count)]
        found = [
            back(None if g_y is None else g_y[:, i], [blank if g is None else g[i] * (ends > 0) for g in finals])
            for i, back in enumerate(sides)
        ]
        parts = {slot: [each[slot] for each in found] for slot in at.wanted}
        joined = {slot: np.stack(each) if slot else add(*each) for slot, each in parts.items()}
        return {slot: g if slot in (1, 2, 3) else timewise(g) for slot, g in joined.items()}

    return backward


@derivative("RNN", slots=(0, 1, 2, 3, 5), several=True)
def rnn(at: Point, *inputs: Array, direction: str, layout: int, **attributes: Any) -> Backward:
    functions = _activations(at, ["Tanh"], attributes)

    def cell(side: int, recur: Any, x: Array, h: Array) -> Any:
        new, slope = functions[side](x + recur(h))
        return (new,), lambda unrecur, g: (g * slope, unrecur(g * slope, h))

    return _through_time(at, cell, inputs, 1, direction, layout)


@derivative("GRU", slots=(0, 1, 2, 3, 5), several=True)
def gru(
    at: Point, *inputs: Array, direction: str, layout: int, linear_before_reset: int, **attributes: Any
) -> Backward:
    functions = _activations(at, ["Sigmoid", "Tanh"], attributes)
    gates, rest = slice(2 * inputs[2].shape[2]), slice(2 * inputs[2].shape[2], None)

    def cell(side: int, recur: Any, x: Array, h: Array) -> Any:
        opened, gate_slopes = functions[2 * side](x[:, gates] + recur(h, gates))
        update, reset = np.split(opened, 2, 1)
        gated = recur(h, rest) if linear_before_reset else h
        memory = reset * gated if linear_before_reset else recur(reset * h, rest)
        candidate, slope = functions[2 * side + 1](x[:, rest] + memory)

        def back(unrecur: Any, g: Array) -> tuple[Array, ...]:
            g_memory = g * (1 - update) * slope
            g_product = g_memory if linear_before_reset else unrecur(g_memory, reset * h, rest)
            g_h = unrecur(g_product * reset, h, rest) if linear_before_reset else g_product * reset
            g_gates = np.concatenate([g * (h - candidate), g_product * gated], 1) * gate_slopes
            return np.concatenate([g_gates, g_memory], 1), g * update + g_h + unrecur(g_gates, h, gates)

        return ((1 - update) * candidate + update * h,), back

    return _through_time(at, cell, inputs, 1, direction, layout)


@derivative("LSTM", slots=(0, 1, 2, 3, 5, 6, 7), several=True)
def lstm(at: Point, *inputs: Array, direction: str, layout: int, input_forget: int, **attributes: Any) -> Backward:
    at.refuse(7)
    functions = _activations(at, ["Sigmoid", "Tanh", "Tanh"], attributes)
    peepholes = inputs[7].reshape(len(inputs[7]), 3, -1) if len(inputs) > 7 else np.zeros((2, 3, 1), at.dtype)

    def cell(side: int, recur: Any, x: Array, h: Array, c: Array) -> Any:
        f, g, squash = functions[3 * side : 3 * side + 3]
        # In the order input, output, forget, cell. Peepholes follow the first three.
        totals, peep = (x + recur(h)).reshape(len(x), 4, -1).swapaxes(0, 1), peepholes[side]
        admit, admit_slope = f(totals[0] + peep[0] * c)
        keep, keep_slope = (1 - admit, 0) if input_forget else f(totals[2] + peep[2] * c)
        candidate, candidate_slope = g(totals[3])
        new = keep * c + admit * candidate
        (out, out_slope), (squashed, squash_slope) = f(totals[1] + peep[1] * new), squash(new)
        # The slopes of the new hidden state, and then of the new cell.
        by_out, by_new = squashed * out_slope, out * squash_slope + squashed * out_slope * peep[1]
        by_admit, by_keep = (candidate - c if input_forget else candidate) * admit_slope, c * keep_slope
        by_candidate, by_cell = admit * candidate_slope, keep + by_admit * peep[0] + by_keep * peep[2]

        def back(unrecur: Any, g_h: Array, g_c: Array) -> tuple[Array, ...]:
            g_c = g_c + g_h * by_new
            g_x = np.concatenate([g_c * by_admit, g_h * by_out, g_c * by_keep, g_c * by_candidate], 1)
            return g_x, unrecur(g_x, h), g_c * by_cell

        return (out * squashed, new), back

    return _through_time(at, cell, inputs, 2, direction, layout)
