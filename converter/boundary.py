"""Changing the layout and the types of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.graph import Model, Node, Tensor
from opulate.graph.control.nodes import is_structured
from opulate.graph.marks import copy_pins
from opulate.graph.tensor import has_scale
from opulate.kernels.operators.control import CallParameter
from opulate.kernels.operators.conv import FilterParameter
from opulate.kernels.operators.gather import GatherNdParameter, GatherParameter
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.pool import PoolParameter
from opulate.kernels.operators.reshape import ReshapeParameter
from opulate.kernels.operators.resize import ResizeParameter
from opulate.schema.dtypes import FLOAT32, INT8, UINT8, UNRANKED, Shape

OTHER_LAYOUT = {"NHWC": "NCHW", "NCHW": "NHWC"}
ORDER_TO = {"NCHW": (0, 3, 1, 2), "NHWC": (0, 2, 3, 1)}
"""The permutation that gives each layout from the other."""

_WRITES_NHWC = FilterParameter | PoolParameter | ResizeParameter
_REDEFINES_AXES = (
    ReshapeParameter | GatherParameter | GatherNdParameter | MatMulParameter | CallParameter
)


def set_input_layout(model: Model, layout: str) -> None:
    """Take each input of rank 4 in `layout` and no longer in the other one."""
    for position, old in enumerate(model.inputs):
        if len(old.shape) == 4:
            new, back = _laid_out(old, layout), Tensor.constant(ORDER_TO[OTHER_LAYOUT[layout]])
            copy_pins(old, new, ORDER_TO[layout])
            _feed(model, position, Node("Transpose", [new, back], [old]))


def shapes_before_layout(shapes: Mapping[str, Shape], layout: str) -> dict[str, Shape]:
    """The shapes that inputs had before `set_input_layout` gave them these."""
    back = ORDER_TO[OTHER_LAYOUT[layout]]
    return {k: tuple(s[axis] for axis in back) if len(s) == 4 else s for k, s in shapes.items()}


def set_output_layout(model: Model, layout: str, usual: str | None) -> dict[int, Sequence[int]]:
    """Give each output of rank 4 in `layout`. Return, by position, the orders that undo that.

    An output whose nodes do not tell its layout has the `usual` one. The hints must be true.
    """
    writers = {tensor: node for node in model.nodes for tensor in node.outputs}
    positions = []
    for position, output in enumerate(model.outputs):
        is_ranked = output.shape != UNRANKED
        if is_ranked and len(output.shape) != 4:
            continue
        present = is_ranked and (_layout_of(output, writers) or usual)
        if not present:
            lack = "layout" if is_ranked else "rank"
            raise ConversionError(
                f"output {output.name!r} cannot be {layout}: its {lack} is unknown"
            )
        if present != layout:
            positions.append(position)
    for old in dict.fromkeys(model.outputs[position] for position in positions):
        inputs = [old, Tensor.constant(ORDER_TO[layout])]
        node = Node("Transpose", inputs, [_laid_out(old, layout)], name=f"{old.name}/to_{layout}")
        _drain(model, node, OTHER_LAYOUT[layout])
    return dict.fromkeys(positions, ORDER_TO[OTHER_LAYOUT[layout]])


def _laid_out(old: Tensor, layout: str) -> Tensor:
    shape = tuple(old.shape[axis] for axis in ORDER_TO[layout])
    return Tensor(old.name, shape, old.dtype, quant=old.quant)


def _layout_of(tensor: Tensor, writers: Mapping[Tensor, Node]) -> str | None:
    """By the last node on the way to `tensor` that puts the channels somewhere."""
    while (node := writers.get(tensor)) and not isinstance(node.params, _REDEFINES_AXES):
        if isinstance(node.params, _WRITES_NHWC):
            return "NHWC"
        if node.op == "Transpose":
            order = node.inputs[-1].data
            given = None if order is None else tuple(order.flat)
            return next((layout for layout, known in ORDER_TO.items() if known == given), None)
        images = [x for x in node.inputs if len(x.shape) == 4 and not x.is_constant]
        if not images:
            break
        tensor = images[0]
    return None


def make_inputs_float(model: Model) -> None:
    for position in range(len(model.inputs)):
        make_input_float(model, position)


def make_input_float(model: Model, position: int) -> None:
    if _is_quantized(old := model.inputs[position]):
        new = Tensor(old.name, old.shape, FLOAT32)
        copy_pins(old, new)
        _feed(model, position, emit.storage_cast(new, old, ""))


def make_outputs_float(model: Model) -> None:
    for old in dict.fromkeys(filter(_is_quantized, model.outputs)):
        node = emit.storage_cast(
            old, Tensor(old.name, old.shape, FLOAT32), f"{old.name}/dequantize"
        )
        _drain(model, node, "quantized")


def _is_quantized(tensor: Tensor) -> bool:
    return has_scale(tensor) and tensor.dtype in (INT8, UINT8)


def _feed(model: Model, position: int, node: Node) -> None:
    """`node` now computes what was input `position`, from a new input of the same name."""
    new, old = node.inputs[0], node.outputs[0]
    node.name = f"{new.name}/{node.op}"
    if old not in model.outputs:
        old.name = node.name
    model.inputs[position] = new
    model.subgraphs[0].nodes.insert(0, node)


def _drain(model: Model, node: Node, suffix: str) -> None:
    """`node` now reads what was an output, and gives a new output of the same name."""
    old, new = node.inputs[0], node.outputs[0]
    if old not in model.inputs:
        old.name += f"/{suffix}"
    later = [] if is_structured(model) else model.subgraphs[1:]
    home = next((graph for graph in later if old in graph.outputs), model.subgraphs[0])
    home.nodes.append(node)
    model.outputs = [new if tensor is old else tensor for tensor in model.outputs]
    home.outputs = [new if tensor is old else tensor for tensor in home.outputs]
