"""LSTM and GRU. T is steps, B the batch, D directions and H the hidden size."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from pydantic import Field

from opulate.base.dims import is_static
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import NonNegative, require, require_kind, require_rank
from opulate.registry import (
    Decline,
    OpParameter,
    Site,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_prepare,
    reg_shape,
)
from opulate.registry.site import Same
from opulate.schema.dtypes import Array, DType, Shape

T = TypeVar("T")

Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]


@reg_populate("LSTM")
class LSTMParameter(OpParameter):
    """Six inputs as in ONNX, with a projection as a seventh; or four, with the weights flat."""

    bidirectional: bool = False
    num_layers: NonNegative = 0
    zoneout_cell: Share = 0
    zoneout_hidden: Share = 0

    def flops(self, site: Site) -> int:
        return _flops(site, site.inputs[3:] if len(site.inputs) == 4 else site.inputs[1:3])

    def in_training(self, graph: Any, inputs: Sequence[Any], key: Any) -> Sequence[Any] | None:
        """With flat weights it has two more outputs, in which its gradients find x."""
        if len(inputs) != 4:
            return None
        return [*graph.add_multi("LSTM", *inputs, outputs=3, **dict(self)), inputs[0], inputs[0]]


@reg_populate("GRU")
class GRUParameter(OpParameter):
    bidirectional: bool = False
    linear_before_reset: Literal[0, 1] = 0
    """If 1, the reset gate multiplies the state's product and its bias, and not the state."""

    def flops(self, site: Site) -> int:
        return _flops(site, site.inputs[1:3])


class Gates(NamedTuple):
    """One direction's weights, transposed, with the gates that take a sigmoid first.

    Those are halved: sigmoid(x) = (tanh(x / 2) + 1) / 2, so one tanh serves all gates.
    """

    of_input: Array
    of_state: Array
    bias: Array
    projection: Array | None = None
    reset_bias: Array | None = None
    """What a GRU with `linear_before_reset` adds to the state's product before it resets that."""

    @classmethod
    def packed(cls, w: Array, r: Array, bias: Array, sigmoids: int, dtype: DType) -> Gates:
        halves = np.where(np.arange(len(w)) < sigmoids, 0.5, 1).astype(dtype)
        return cls(*(np.multiply(a.T, halves, dtype=dtype, order="C") for a in (w, r, bias)))

    def driven_by(self, x: Array) -> Array:
        """What the input and the bias add to every gate, for all steps in one product."""
        steps, batch, width = x.shape
        drive: Array = x.reshape(steps * batch, width) @ self.of_input
        drive += self.bias
        return drive.reshape(steps, batch, len(self.bias))


def _flops(site: Site, weights: Sequence[TensorSpec]) -> int:
    steps, batch, _ = site.inputs[0].shape
    return 2 * steps * batch * sum(weight.size for weight in weights)


def _require_shapes(**operands: tuple[TensorSpec, Shape]) -> None:
    for name, (spec, shape) in operands.items():
        require_kind(spec, "f", name)
        # Converters drop or add axes of one element, such as a single direction's.
        if is_static((*spec.shape, *shape)):
            fits = [n for n in spec.shape if n != 1] == [n for n in shape if n != 1]
        else:  # any open extent may be such a one, which would be too many cases
            fits = spec.size == math.prod(shape)
        require(fits, f"{name} must have shape {list(shape)}, found {list(spec.shape)}")


def _sequence_shape(x: TensorSpec, gates: int) -> Shape:
    require_rank(x, 3)
    require_kind(x, "f")
    current_limits().check_tensor((*x.shape[:2], gates), x.dtype.itemsize)
    return x.shape


def _last_extent(spec: TensorSpec, name: str) -> int:
    require(spec.ndim and spec.shape[-1], f"{name} cannot have the shape {list(spec.shape)}")
    return spec.shape[-1]


@reg_shape(LSTMParameter)
def lstm_shape(params: LSTMParameter, x: TensorSpec, *operands: TensorSpec) -> list[TensorSpec]:
    require(
        len(operands) in (3, 5, 6),
        "expected the inputs (x, w, r, bias, h0, c0, projection?) or (x, h0, c0, weights), "
        f"found {len(operands) + 1}",
    )
    h0, c0 = operands[:2] if len(operands) == 3 else operands[3:5]
    directions, out, hidden = 1 + params.bidirectional, *map(_last_extent, (h0, c0), ("h0", "c0"))
    steps, batch, width = _sequence_shape(x, 4 * hidden)
    states = (directions, batch, out), (directions, batch, hidden)
    _require_shapes(h0=(h0, states[0]), c0=(c0, states[1]))
    if len(operands) == 3:
        require(params.num_layers <= 1, f"num_layers must be 1, found {params.num_layers}")
        require_kind(operands[2], "f", "weights")
        _flat_layout(params, operands[2].size, width, hidden, out)
        return [x.like((steps, batch, directions * out)), *map(x.like, states)]
    w, r, bias, _, _, *projection = operands
    _require_shapes(
        w=(w, (directions, 4 * hidden, width)),
        r=(r, (directions, 4 * hidden, out)),
        bias=(bias, (directions, 8 * hidden)),
    )
    if projection:
        _require_shapes(projection=(projection[0], (directions, out, hidden)))
    else:
        require(out == hidden, f"h0 has {out} units and c0 {hidden}, but there is no projection")
    return [x.like((steps, directions, batch, out)), *map(x.like, states)]


def _flat_layout(params: LSTMParameter, size: int, width: int, hidden: int, out: int) -> list[int]:
    """How many of the flat weights are w, r, the projection, and none, one or two biases."""
    directions = 1 + params.bidirectional
    rows = directions * 4 * hidden
    sizes = [rows * width, rows * out, directions * out * hidden * (out != hidden)]
    rest = size - sum(sizes)
    require(
        rest in (0, rows, 2 * rows),
        f"expected {sum(sizes)} weights and then none, {rows} or {2 * rows} biases, found {size}",
    )
    return [*sizes, rest]


def unflattened(
    params: LSTMParameter, flat: Array, width: int, hidden: int, out: int
) -> tuple[Array, Array, Array, Array]:
    directions, rows = 1 + params.bidirectional, 4 * hidden
    sizes = _flat_layout(params, flat.size, width, hidden, out)
    w, r, projection, biases = np.split(flat, np.cumsum(sizes[:-1]))
    biases = biases.reshape(directions, len(biases) // (directions * rows), rows)
    if biases.shape[1] == 2:  # from a GPU, which keeps each direction's w and r together
        both = flat[: w.size + r.size].reshape(directions, rows * (width + out))
        w, r = np.split(both, [rows * width], axis=1)
    return w, r, biases.sum(axis=1), projection


def pack_lstm(
    params: LSTMParameter, shapes: Sequence[Shape], dtype: DType, weights: Sequence[Array]
) -> list[Gates]:
    """`shapes` are those of x, h0 and c0."""
    directions = 1 + params.bidirectional
    width, out, hidden = (shape[-1] for shape in shapes)
    if len(weights) == 1:
        w, r, bias, projection = unflattened(params, weights[0].ravel(), width, hidden, out)
        order = [0, 3, 1, 2]  # from input, forget, cell, output
    else:
        w, r, bias, projection = (*weights, np.empty(0))[:4]
        bias = bias.reshape(directions, 2, 4, hidden).sum(1)
        order = [0, 1, 2, 3]  # input, output, forget, cell
    w, r, bias = (
        array.reshape(directions, 4, hidden, *tail)[:, order].reshape(directions, 4 * hidden, *tail)
        for array, tail in ((w, [width]), (r, [out]), (bias, []))
    )
    gates = [Gates.packed(w[d], r[d], bias[d], 3 * hidden, dtype) for d in range(directions)]
    if projection.size:
        matrices = projection.reshape(directions, out, hidden).astype(dtype)
        return [g._replace(projection=p.T) for g, p in zip(gates, matrices, strict=True)]
    return gates


def lstm_operands(inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """x, h0 and c0; and the weights."""
    if len(inputs) == 4:
        return inputs[:3], inputs[3:]
    return [inputs[0], *inputs[4:6]], [*inputs[1:4], *inputs[6:]]


@reg_kernel(LSTMParameter)
def lstm(params: LSTMParameter, x: Array, *operands: Array) -> list[Array]:
    values, weights = lstm_operands([x, *operands])
    gates = pack_lstm(params, [value.shape for value in values], x.dtype, weights)
    return _run_lstm(params, gates, x, *operands)


@reg_prepare(LSTMParameter)
def prepare_lstm(params: LSTMParameter, site: Site) -> Callable[..., list[Array]]:
    specs, weights = lstm_operands(site.inputs)
    shapes = [spec.shape for spec in specs]
    gates = packed_once(site, weights, lambda w: pack_lstm(params, shapes, specs[0].dtype, w))
    return lambda *inputs: _run_lstm(params, gates, *inputs)


def packed_once(
    site: Site,
    weights: Sequence[TensorSpec],
    pack: Callable[[list[Array]], T],
    layout: Hashable = (),
) -> T:
    """`pack` of the weights' values, shared by all plans that ask for the same `layout`."""
    if site.is_quantized or any(weight.value is None for weight in weights):
        raise Decline("its weights are not float constants")
    values = [weight.value for weight in weights]
    sizes = tuple((spec.shape[-1], spec.dtype) for spec in site.inputs)
    key = layout, site.params, sizes, *map(Same, values)
    return site.packed(values[0], key, partial(pack, values))


def _run_lstm(params: LSTMParameter, gates: Sequence[Gates], *inputs: Array) -> list[Array]:
    (x, h0, c0), _ = lstm_operands(inputs)
    steps, batch, _ = x.shape
    h, c = (s.reshape(len(gates), batch, s.shape[-1]).astype(x.dtype) for s in (h0, c0))
    y = np.empty((steps, *h.shape), x.dtype)
    for direction, weights in enumerate(gates):
        order = slice(None, None, -1 if direction else 1)
        drive = weights.driven_by(x)[order]
        _lstm_steps(params, weights, drive, h[direction], c[direction], y[order, direction])
    if len(inputs) == 4:
        y = y.transpose(0, 2, 1, 3).reshape(steps, batch, len(gates) * h.shape[-1])
    return [y, h, c]


def _lstm_steps(
    params: LSTMParameter, weights: Gates, drive: Array, h: Array, c: Array, y: Array
) -> None:
    """Fill `y`, and leave the last state in `h` and `c`."""
    if not drive.size:
        return
    gates = np.empty_like(drive[0])
    sigmoids = gates[:, : 3 * c.shape[1]]
    admit, emit, keep, candidate = np.split(gates, 4, axis=1)
    for driven, output in zip(drive, y, strict=True):
        np.matmul(h, weights.of_state, out=gates)
        gates += driven
        np.tanh(gates, out=gates)
        sigmoids *= 0.5
        sigmoids += 0.5
        cell = keep * c + admit * candidate
        shown = emit * np.tanh(cell)
        output[...] = shown if weights.projection is None else shown @ weights.projection
        c[...] = _zoned_out(params.zoneout_cell, c, cell)
        h[...] = _zoned_out(params.zoneout_hidden, h, output)


def _zoned_out(share: float, old: Array, new: Array) -> Array:
    return share * old + (1 - share) * new if share else new


@reg_shape(GRUParameter)
def gru_shape(
    params: GRUParameter,
    x: TensorSpec,
    w: TensorSpec,
    r: TensorSpec,
    bias: TensorSpec,
    h0: TensorSpec,
    lengths: TensorSpec | None = None,
) -> list[TensorSpec]:
    directions, hidden = 1 + params.bidirectional, _last_extent(r, "r")
    steps, batch, width = _sequence_shape(x, 3 * hidden)
    _require_shapes(
        w=(w, (directions, 3 * hidden, width)),
        r=(r, (directions, 3 * hidden, hidden)),
        bias=(bias, (directions, 6 * hidden)),
        h0=(h0, (directions, batch, hidden)),
    )
    if lengths is not None:
        require_kind(lengths, "iu", "lengths")
        require(lengths.size in (1, batch), f"expected {batch} lengths, found {lengths.size}")
    return [x.like((steps, directions, batch, hidden)), x.like((directions, batch, hidden))]


def pack_gru(params: GRUParameter, dtype: DType, weights: Sequence[Array]) -> list[Gates]:
    w, r, bias = weights
    directions, hidden = 1 + params.bidirectional, r.shape[-1]
    w, r = (a.reshape(directions, 3 * hidden, a.size // (directions * 3 * hidden)) for a in (w, r))
    bias = bias.reshape(directions, 2, 3, hidden).astype(dtype)
    held_back = bias[:, 1, 2].copy()
    if params.linear_before_reset:
        bias[:, 1, 2] = 0
    bias = bias.sum(1).reshape(directions, 3 * hidden)
    gates = [Gates.packed(w[d], r[d], bias[d], 2 * hidden, dtype) for d in range(directions)]
    if params.linear_before_reset:
        return [g._replace(reset_bias=b) for g, b in zip(gates, held_back, strict=True)]
    return gates


@reg_kernel(GRUParameter)
def gru(
    params: GRUParameter,
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    h0: Array,
    lengths: Array | None = None,
) -> list[Array]:
    return _run_gru(pack_gru(params, x.dtype, [w, r, bias]), x, h0, lengths)


@reg_prepare(GRUParameter)
def prepare_gru(params: GRUParameter, site: Site) -> Callable[..., list[Array]]:
    dtype = site.inputs[0].dtype
    gates = packed_once(site, site.inputs[1:4], lambda w: pack_gru(params, dtype, w))
    return lambda x, w, r, bias, *state: _run_gru(gates, x, *state)


def _run_gru(
    gates: Sequence[Gates], x: Array, h0: Array, lengths: Array | None = None
) -> list[Array]:
    steps, batch, _ = x.shape
    hidden = len(gates[0].of_state)
    if lengths is not None:
        is_valid = ((lengths >= 0) & (lengths <= steps)).all()
        require(is_valid, f"lengths must be from 0 to {steps}, found {lengths.ravel()[:8]}")
    h = h0.reshape(len(gates), batch, hidden).astype(x.dtype)
    y = np.zeros((steps, *h.shape), x.dtype)
    for direction, weights in enumerate(gates if y.size else ()):
        drive, state = weights.driven_by(x), h[direction]
        of_gates, of_candidate = map(
            np.ascontiguousarray, np.split(weights.of_state, [2 * hidden], axis=1)
        )
        for step in range(steps)[:: -1 if direction else 1]:
            opened = np.tanh(drive[step, :, : 2 * hidden] + state @ of_gates) * 0.5 + 0.5
            keep, reset = opened[:, :hidden], opened[:, hidden:]
            if weights.reset_bias is None:
                recalled = (reset * state) @ of_candidate
            else:
                recalled = reset * (state @ of_candidate + weights.reset_bias)
            candidate = np.tanh(drive[step, :, 2 * hidden :] + recalled)
            new = candidate + keep * (state - candidate)
            is_running = True if lengths is None else step < lengths.reshape(-1, 1)
            np.copyto(state, new, where=is_running)
            np.copyto(y[step, direction], new, where=is_running)
    return [y, h]
