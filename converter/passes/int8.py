"""`lower_to_int8`: the one place that decides which nodes compute on integers.

Importers and the quantiser write every node for real numbers. They mark what is rounded:
- a computed tensor, by a quantising and a dequantising cast after it, or by an offered scale;
- a float constant, by the quantisation entries of which its elements are multiples;
- the input of a product, to a scale found at run time, by the quantisation type QUANT_DYNAMIC.

A node whose parameter class has an `int8_form` then takes the integers where they are at hand.
The device rules afterwards send back to float what the official runtime would get wrong.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.weights import DYNAMIC
from opulate.converter.hints import annotate
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.converter.passes.operands import (
    activation_of,
    broadcast_inputs,
    data_inputs,
    is_a,
    is_float,
    is_quantized,
    operand,
)
from opulate.converter.passes.redundant import drop_round_trip
from opulate.graph import Model, Node, QuantParam, Tensor
from opulate.graph.infer.inference import Inference
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.gather import GatherParameter
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.registry import Quantization
from opulate.registry.parameter import Int8Form
from opulate.schema.dtypes import FLOAT32, INT8, INT32, UNRANKED, type_id_of


def lower_to_int8(
    model: Model,
    inference: Inference,
    offers: Mapping[Tensor, QuantParam] | None = None,
    skip: Collection[str] = (),
) -> None:
    """Rewrite in place a model that `inference` has annotated, but for the nodes that `skip` names.

    A tensor is rounded to the scale that `offers` gives it only if an int8 node reads or writes it.
    """
    is_marked = any(tensor.quant for tensor in model.tensors) or any(map(_is_dynamic, model.nodes))
    if not offers and not is_marked:
        return
    for editor in editors(model, annotate(model, inference)):
        editor.sweep(_Lowering(editor, offers or {}, skip))
        editor.sweep(drop_round_trip)
    for tensor in model.tensors:
        if tensor.dtype.kind == "f":
            tensor.quant = ()
    for node in filter(_is_dynamic, model.nodes):
        node.quant_type = "QUANT_NONE"


def _is_dynamic(node: Node) -> bool:
    """Whether `node` is marked so, and still computes in float."""
    at = node.params.weight_input if node.quant_type == DYNAMIC else None
    return at is not None and node.inputs[at].dtype.kind == "f"


def weight_axis(node: Node) -> int | None:
    """The axis of the node's weight that gets a scale per index, or None if it has no such."""
    weight = None if (at := node.params.weight_input) is None else operand(node, at)
    if at is None or weight is None or len(weight.shape) < 2:
        return None
    constants = [tensor.data if tensor.size <= 16 else None for tensor in node.inputs]
    axis = node.params.channel_axis(at, weight.shape, constants) % len(weight.shape)
    if is_a(node, MatMulParameter) and len(weight.shape) > 2:
        return None
    return None if is_a(node, GatherParameter) and axis else axis


def is_int8_product(node: Node) -> bool:
    """Whether `node` is a product with constant float weights that could be stored as int8."""
    if node.params.int8_form() != "product" or getattr(node.params, "transpose_a", False):
        return False
    operands = node.inputs[1:]
    return all(t.is_constant and is_float(t) for t in operands) and weight_axis(node) is not None


def integer_tensors(model: Model, products: Collection[Node] | None = None) -> set[Tensor]:
    """The tensors that int8 products read, and those from which int8 nodes could compute them."""
    products = set(filter(is_int8_product, model.nodes) if products is None else products)
    found: set[Tensor] = set()
    for node in reversed(model.nodes):
        if node in products:
            found.add(node.inputs[0])
        elif node.params.int8_form() not in (None, "product") and found.issuperset(node.outputs):
            found.update(data_inputs(node))
    return found


class _Lowering:
    """The rule for one sweep. Each int8 node is followed by a cast back, which may go unread."""

    def __init__(
        self, editor: Editor, offers: Mapping[Tensor, QuantParam], skip: Collection[str]
    ) -> None:
        self.editor, self.offers, self.skip = editor, dict(offers), skip
        self.rounded: dict[Tensor, Tensor] = {}
        """The integers made for each offer that has been taken up."""
        self.scales: dict[Tensor, QuantParam] = {}
        """What a tensor is rounded to before anything but a selection from it is used."""
        self.measured: dict[Tensor, Tensor] = {}
        """The integers made for each input of a dynamic product."""
        self.matrices: dict[tuple[Tensor, int], Tensor | None] = {}
        """The integers made for each weight of a dynamic node, along an axis."""
        self.dynamic = {x for node in filter(_is_dynamic, editor.nodes) for x in node.inputs}
        for node in reversed(editor.nodes):
            y = node.outputs[0] if len(node.outputs) == 1 else None
            if y and not editor.is_output(y):
                wanted = {self._rounding_by(reader) for reader in editor.readers(y)}
                if len(wanted) == 1 and (entry := wanted.pop()):
                    self.scales[y] = entry

    def _rounding_by(self, reader: Node) -> QuantParam | None:
        y = reader.outputs[0] if reader.outputs else None
        if y and is_a(reader, QuantDTypeCastParameter) and y.dtype == INT8:
            return y.quant[0]
        return self.scales.get(y) if y and reader.params.int8_form() == "selects" else None

    def __call__(self, editor: Editor, node: Node) -> Replacement:
        y = node.outputs[0]
        if node.name in self.skip or len(node.outputs) > 1 or y.dtype != FLOAT32:
            return None
        if is_a(node, GatherParameter):
            return self._narrow_table(node)
        if _is_dynamic(node):
            return self._dynamic_product(node)
        form, entry = node.params.int8_form(), self.scales.get(y) or self.offers.get(y)
        if form is None or is_quantized(node) or not (inputs := self._inputs(node, form, entry)):
            return None
        twin = Node(node.primitive, name=node.name, quant_type="QUANT_ALL")
        quant = inputs[0].quant if form == "selects" or entry is None else (entry,)
        (q,) = editor.redo(twin, inputs, like=[Tensor("", dtype=INT8, quant=quant)])
        q.name = f"{y.name}_int8" if y in self.offers else ""
        return emit.dequantize(q)

    def _inputs(self, node: Node, form: Int8Form, entry: QuantParam | None) -> list[Tensor] | None:
        """The node's inputs as integers, if it is to compute on those."""
        x = node.inputs[0]
        if form == "product":
            return self._factors(node) if entry and is_int8_product(node) else None
        if form == "rescales":
            is_paired = all(emit.has_same_shape(x, other) for other in broadcast_inputs(node))
            found = [q for q in map(self._integers, node.inputs) if q] if is_paired else []
            return found if entry and len(found) == len(node.inputs) else None
        # These only follow a cast from integers, so they are no reason to round anything.
        q = None if x in self.rounded or x.is_constant else self._integers(x)
        if q is None or (form == "averages" and (entry is None or entry[:2] != q.quant[0][:2])):
            return None
        return [q, *node.inputs[1:]]

    def _integers(self, x: Tensor) -> Tensor | None:
        """The int8 tensor with one scale that holds the values of `x`, if there is one."""
        if x.is_constant:
            return _stored(x, None)
        cast = self.editor.producer(x, QuantDTypeCastParameter)
        if cast and cast.inputs[0].dtype == INT8 and len(cast.inputs[0].quant) == 1:
            return cast.inputs[0]
        return self.rounded.get(x)

    def _factors(self, node: Node) -> list[Tensor] | None:
        x, weight, *biases = node.inputs
        q, axis = self._integers(x), weight_axis(node)
        is_table = weight in self.dynamic and axis == 0 and len(weight.shape) == 2
        steps = self._matrix(weight, 0) if is_table else _stored(weight, axis)
        entry = q.quant[0] if q else self.offers.get(x)
        if steps is None or entry is None or axis is None:
            return None
        # An integer kernel adds the bias to its sums as it is stored.
        units = np.array([entry.scale * each.scale for each in steps.quant])
        stored = []
        for bias in biases:
            counts = np.rint(np.nan_to_num(emit.values(bias, "the bias").ravel() / units))
            if not np.abs(counts).max() < 2**31:
                return None
            quant = [QuantParam(unit, inited=True) for unit in units.tolist()]
            counts = np.broadcast_to(counts, weight.shape[axis]).astype(INT32)
            stored.append(Tensor.constant(counts, bias.name, quant=quant))
        if q is None:
            q = self.rounded[x] = emit.quantize(x, entry)
            q.name = f"{x.name}_int8"
        return [q, steps, *stored]

    def _narrow_table(self, node: Node) -> Replacement:
        """The official package cannot load any other float node with an int8 weight."""
        x, axis = node.inputs[0], weight_axis(node)
        # Only this form leaves the table int8 for a product to share. It needs a scale per row.
        is_dynamic = x in self.dynamic and axis == 0 and len(x.shape) == 2
        table = self._matrix(x, 0) if is_dynamic else None
        kind = DYNAMIC if table else "QUANT_WEIGHT"
        table = table or (_stored(x, axis) if x.is_constant else None)
        twin = Node(node.primitive, name=node.name, quant_type=kind)
        if table is None:
            return None
        (y,) = self.editor.redo(twin, [table, *node.inputs[1:]], like=node.outputs)
        if node.outputs[0] in self.offers:
            self.offers[y] = self.offers[node.outputs[0]]
        return y

    def _dynamic_product(self, node: Node) -> Replacement:
        """DynamicQuant and MatMulFusion: the official runtime has no other dynamic product."""
        (x, weight, *biases), axis = node.inputs, weight_axis(node)
        if axis is None or not is_matrix_product(node) or x.shape == UNRANKED:
            return None
        if (steps := self._matrix(weight, axis)) is None:
            return None
        is_flattened = x.ndim < 2 or is_a(node, FullConnectionParameter)
        rows = emit.reshape(x, [-1, steps.shape[1 - axis]]) if is_flattened else x
        if x not in self.measured or is_flattened:
            rounding = Node(
                "DynamicQuant", [rows], [Tensor(dtype=INT8)], {"dst_type": type_id_of(INT8)}
            )
            rounding.name, rounding.quant_type = self.editor.fresh_name("DynamicQuant"), DYNAMIC
            self.measured[rows] = self.editor.insert(rounding, folds=False)[0]
        shape = (weight.shape[axis],)
        biases = [
            emit.const(np.broadcast_to(emit.values(b, "").ravel(), shape), FLOAT32) for b in biases
        ]
        attrs = {"transpose_b": axis == 0, "activation_type": activation_of(node)}
        product = Node("MatMulFusion", [self.measured[rows], steps, *biases], [Tensor()], attrs)
        product.name, product.quant_type = node.name, DYNAMIC
        (y,) = self.editor.insert(product, folds=False)
        if not is_flattened:
            return y
        rank = node.outputs[0].ndim
        return y if rank == 2 else emit.reshape(y, [*emit.dims(x)[: rank - 1], *shape])

    def _matrix(self, weight: Tensor, axis: int) -> Tensor | None:
        """A marked weight as a matrix of int8. The official runtime takes only one zero point."""
        if (weight, axis) not in self.matrices:
            steps = _stored(weight, axis)
            is_table = any(is_a(node, GatherParameter) for node in self.editor.readers(weight))
            if steps and is_table and axis == 0 and len(steps.quant) == 1:
                steps.quant *= weight.shape[0]
            if steps and len(steps.quant) > 1 and any(entry.zero_point for entry in steps.quant):
                steps = None
            if steps:
                steps.shape = steps.shape[0], steps.shape[-1]
            self.matrices[weight, axis] = steps
        return self.matrices[weight, axis]


def is_matrix_product(node: Node) -> bool:
    """Whether `node` multiplies each row of its input by one constant matrix, and no more."""
    if not is_a(node, Conv2DParameter):
        return is_int8_product(node) and len(node.inputs[1].shape) == 2
    params, kernel = node.params, node.inputs[1].shape[1:3]
    is_pointwise = (kernel, params.stride, params.group) == ((1, 1), (1, 1), 1)
    return is_pointwise and not any(params.pad_list) and is_int8_product(node)


def _stored(x: Tensor, axis: int | None) -> Tensor | None:
    """A marked constant as int8, if its scales run along `axis`, or it has just one."""
    counts = (1,) if axis is None else (1, x.shape[axis])
    if x.dtype != FLOAT32 or len(x.quant) not in counts or (values := x.data) is None:
        return None
    scales, zero_points = map(np.array, zip(*(entry[:2] for entry in x.quant), strict=True))
    grid = Quantization(scales, zero_points, axis if len(scales) > 1 else None)
    steps = grid.quantize(values)
    if not np.allclose(grid.dequantize(steps), values, rtol=1e-6, atol=0):
        return None
    stored = Tensor.of(steps, quant=x.quant)
    stored.name, stored.format = x.name, x.format
    return stored
