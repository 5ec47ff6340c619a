"""`Constants`: a model's weights, decoded once, and the results of nodes that read nothing else."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from opulate.base.errors import ModelError
from opulate.base.limits import current_limits
from opulate.base.origins import made_by
from opulate.graph import quantization
from opulate.graph.infer.widening import WORTH_ENCODING, encoding_after
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor, has_scale, is_clustered
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import evaluate, labelled
from opulate.registry.encoding import EncodedSpec, Encoding, LazySpec
from opulate.schema.dtypes import FLOAT32, OBJECT, computed_as

SMALL = 4096
"""Elements. No shape is worked out from the values of a larger constant."""


class Constants:
    """`version` is the model's. Unless it `decodes_weights`, only small constants have values."""

    def __init__(self, version: str | None, *, decodes_weights: bool = True) -> None:
        self.version, self.decodes_weights = version, decodes_weights
        self.folded: dict[Node, tuple[TensorSpec, ...]] = {}
        """The outputs of the nodes that are constant whatever the input shapes are."""
        self._specs: dict[Hashable, TensorSpec] = {}
        self._ids: set[int] = set()
        self._folded_bytes = 0

    def holds(self, value: object) -> bool:
        """Whether `value` is one of these arrays or encodings, and so serves all input shapes."""
        return id(value) in self._ids

    def operand(self, node: Node, position: int, as_stored: bool) -> TensorSpec:
        """An input of `node`, dequantised if that is how the node reads it."""
        tensor = node.inputs[position]
        if tensor.stored is None:
            raise ModelError(f"it reads {tensor}, which has no data, and which no node computes")
        if tensor.stored.is_description:
            # An empty tensor list: the file gives only the words that describe it.
            return TensorSpec((), OBJECT, tensor.stored.raw.tobytes())
        dequantize = not as_stored and quantization.is_weight_quantized(node, self.version)
        axis = quantization.channel_axis(node, position, self.version)
        if not self.decodes_weights and tensor.size > SMALL:
            is_real = is_clustered(tensor) or (dequantize and has_scale(tensor))
            dtype = FLOAT32 if is_real else computed_as(tensor.dtype)
            quant = quantization.quantization_of(tensor, axis) if as_stored else None
            return TensorSpec(tensor.shape, dtype, None, quant, tensor.format)
        return made_by(partial(self._spec, tensor, axis, as_stored, dequantize))

    def _spec(
        self, tensor: Tensor, axis: int | None, as_stored: bool, dequantize: bool
    ) -> TensorSpec:
        key = tensor, tensor.stored, as_stored, dequantize, axis
        if key not in self._specs:
            self._specs[key] = self._decoded(tensor, axis, as_stored, dequantize)
        return self._specs[key]

    def _decoded(
        self, tensor: Tensor, axis: int | None, as_stored: bool, dequantize: bool
    ) -> TensorSpec:
        quant = quantization.quantization_of(tensor, axis) if as_stored else None
        if tensor.size > WORTH_ENCODING and not as_stored:
            if found := quantization.encoding_of(tensor, axis, dequantize=dequantize):
                return self._encoded(found, tensor.format)
        elif tensor.size > WORTH_ENCODING and quantization.is_bit_packed(tensor):
            like = TensorSpec(tensor.shape, tensor.dtype, None, quant, tensor.format)
            return LazySpec(like, quantization.codes_of(tensor).read, self._holder())
        value = quantization.float_values(tensor, axis, dequantize=dequantize)
        value = np.require(value, requirements="A")  # a file aligns its bytes only to four
        value.flags.writeable = False
        self._ids.add(id(value))
        return TensorSpec(value.shape, value.dtype, value, quant, tensor.format)

    def _encoded(self, encoding: Encoding, format: str) -> TensorSpec:
        self._ids.add(id(encoding))
        return EncodedSpec(encoding, format, self._holder())

    def _holder(self) -> Callable[[object], None]:
        ids = self._ids  # not `self`, which would then be in a cycle with its weights
        return lambda value: ids.add(id(value))

    def _holds_all(self, specs: Sequence[TensorSpec]) -> bool:
        return all(isinstance(spec, LazySpec) or self.holds(spec.value) for spec in specs)

    def keep_encoded(
        self, node: Node, site: Site, outputs: Sequence[TensorSpec] | None
    ) -> tuple[TensorSpec, ...] | None:
        """The output of a node that widens a weight, if that can stay in its encoding."""
        encoding = encoding_after(node, site, outputs) if self._holds_all(site.inputs) else None
        if encoding:
            self.folded[node] = (self._encoded(encoding, site.outputs[0].format),)
        return self.folded.get(node)

    def fold(self, node: Node, site: Site) -> tuple[TensorSpec, ...] | None:
        """As `evaluated`, and remembered if the inputs are all constants of the model."""
        outputs = evaluated(site)
        if outputs is not None and self._holds_all(site.inputs):
            self._folded_bytes += sum(spec.nbytes for spec in outputs)
            what = "the size in bytes of the folded constants"
            current_limits().check("max_memory_bytes", self._folded_bytes, what)
            self.folded[node] = outputs
            self._ids.update(id(spec.value) for spec in outputs)
        return outputs


def evaluated(site: Site) -> tuple[TensorSpec, ...] | None:
    """The outputs of a site whose inputs all have values, or None if they are no arrays."""
    values = evaluate(site)
    if not isinstance(values, list) or not all(isinstance(v, np.ndarray) for v in values):
        return None
    values = [np.require(value, requirements=["C", "A"]).view() for value in values]
    for value in values:
        value.flags.writeable = False
    return tuple(map(labelled, map(TensorSpec.of, values), site.outputs))


def constant_output(tensor: Tensor) -> TensorSpec:
    """A constant that is returned as it is, with no node to read it."""
    if not tensor.is_constant:
        raise ModelError(f"{tensor} is needed, but nothing on the path taken computes it")
    return TensorSpec.of(quantization.float_values(tensor, None, dequantize=False))
