"""LSTM, GRU and RNN."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit.recurrent import GATES, Cell, Function, parts, primitive, side_by_side
from opulate.converter.importers.onnx.activations import hard_sigmoid
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor

_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_MOST_UNROLLED = 64
"""On a device, each turn of a loop costs as much as hundreds of small nodes."""
_NARROW = 16
"""Up to so many units, a node's overhead outweighs its arithmetic."""
"""Steps. A longer sequence, or a dynamic one, becomes a loop."""


@reg_onnx_import("LSTM", "GRU", "RNN")
def recur(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    x, w, r = (emit.with_rank(value, 3) for value in (x, w, r))
    count, hidden = 1 + (direction == "bidirectional"), hidden_size or emit.fixed_extent(r, 2)
    width = GATES[node.op] * hidden
    if emit.known_size(r) and r.shape != (count, width, hidden):
        raise ConversionError(f"expected R to be {[count, width, hidden]}, found {list(r.shape)}")

    def time_first(value: Tensor) -> Tensor:
        return emit.transpose(value, [1, 0, 2] if layout else [0, 1, 2])

    x, bias = time_first(x), bias or emit.full([count, 2 * width], 0, x.dtype)
    zeros = emit.full([count, emit.dim(x, 1), hidden], 0, x.dtype)
    given = [initial_h, initial_c][: 1 + (node.op == "LSTM")]
    state = [time_first(v) if v else zeros for v in given]
    if lengths and emit.is_all(lengths, x.shape[0]):
        lengths = None
    names = [name.lower() for name in activations] or _USUAL[node.op] * count
    is_usual = names[: count * len(_USUAL[node.op])] == _USUAL[node.op] * count
    extras = lengths, peepholes, clip, input_forget
    are_constant = all(value.data is not None for value in (w, r, bias))
    # A phone's float16 GRU is wrong, so that is always spelled out.
    if node.op == "LSTM" and is_usual and are_constant and not any(extras):
        is_backwards = direction == "reverse"
        y, *state = primitive(node.op, emit.flip(x, 0) if is_backwards else x, [w, r, bias], state)
        y = emit.flip(y, 0) if is_backwards else y
    else:
        functions = _functions(node, names, iter(activation_alpha), iter(activation_beta))
        cells = []
        for index in range(count):
            own = functools.partial(emit.gather, indices=index, axis=0)
            input_bias, state_bias = parts(own(bias), 2)
            cells.append(
                Cell(
                    node.op,
                    own(w),
                    own(r),
                    input_bias,
                    state_bias,
                    [next(functions) for _ in _USUAL[node.op]],
                    gate_clip=clip,
                    resets_late=bool(linear_before_reset),
                    couples_gates=bool(input_forget),
                    peepholes=parts(own(peepholes), 3) if peepholes else (),
                )
            )
        is_plain = is_usual and are_constant and not any(extras)
        if count == 2 and is_plain and max(w.shape[2], hidden) <= _NARROW:
            y, *state = _both_ways_at_once(side_by_side(*cells), x, state)
        else:
            runs = [
                cell.run(
                    x,
                    [emit.gather(each, index, 0) for each in state],
                    most_unrolled=_MOST_UNROLLED,
                    lengths=lengths,
                    is_backwards=direction == "reverse" or index == 1,
                )
                for index, cell in enumerate(cells)
            ]
            y, *state = (emit.stack(p, int(i == 0)) for i, p in enumerate(zip(*runs, strict=True)))
    return [emit.transpose(y, [2, 0, 1, 3]) if layout else y, *map(time_first, state)]


def _both_ways_at_once(cell: Cell, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    firsts = [emit.concat([emit.gather(each, way, 0) for way in (0, 1)], 1) for each in state]
    y, *finals = cell.run(
        emit.concat([x, emit.flip(x, 0)], 2), firsts, most_unrolled=_MOST_UNROLLED
    )
    ahead, back = parts(y, 2)
    return [
        emit.stack([ahead, emit.flip(back, 0)], 1),
        *(emit.stack(parts(h, 2), 0) for h in finals),
    ]


def _functions(
    node: OnnxNode, names: Sequence[str], alphas: Iterator[float], betas: Iterator[float]
) -> Iterator[Function]:
    """Each activation takes the next alpha and beta, if it has such."""

    def function(name: str) -> Function:
        if name in ("relu", "tanh", "sigmoid", "softplus"):
            return functools.partial(emit.activation, name.upper())
        if name == "softsign":
            return emit.softsign
        alpha = next(alphas, {"leakyrelu": 0.01, "hardsigmoid": 0.2}.get(name, 1.0))
        if name in ("leakyrelu", "elu"):
            return functools.partial(emit.activation, name.upper().replace("Y", "Y_"), alpha=alpha)
        if name == "thresholdedrelu":
            return lambda x: emit.where(x > alpha, x, 0)
        beta = next(betas, {"hardsigmoid": 0.5, "scaledtanh": 1.0}.get(name, 0.0))
        if name == "hardsigmoid":
            return lambda x: hard_sigmoid(node, x, alpha=alpha, beta=beta)
        if name == "scaledtanh":
            return lambda x: emit.activation("TANH", x * beta) * alpha
        if name == "affine":
            return lambda x: x * alpha + beta
        raise ConversionError(f"unknown activation {name!r}")

    return map(function, names)
