"""Finding an operator's rule, and holding the rule to what the file declares."""

from __future__ import annotations

from opulate.base.errors import FormatError
from opulate.converter.importers.rules import Rule
from opulate.converter.importers.tflite import (  # noqa: F401 (they register the built-in rules)
    convolution,
    elementwise,
    images,
    indexing,
    recurrent,
    reduction,
    shapes,
)
from opulate.converter.importers.tflite.file import CUSTOM_PREFIX
from opulate.converter.importers.tflite.graph import same_scale
from opulate.converter.importers.tflite.operation import (
    RULES,
    TfliteOperator,
    require,
)
from opulate.graph import Tensor
from opulate.graph.edit.emit import real_type
from opulate.graph.tensor import has_scale
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import UNRANKED

_COPYING = frozenset(
    """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE TILE GATHER GATHER_ND SPLIT
    SPLIT_V UNPACK REVERSE_V2 MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    DEPTH_TO_SPACE SPACE_TO_DEPTH BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND PAD PADV2 MIRROR_PAD
    BROADCAST_TO MAXIMUM MINIMUM""".split()  # noqa: SIM905
)
"""LiteRT works on their stored integers, and never looks at the scales."""


def find_rule(code: str, allow_custom: bool) -> Rule:
    if rule := RULES.get(code):
        return rule
    require(code.startswith(CUSTOM_PREFIX), "no .ms operators compute it; a plugin can add a rule")
    require(
        allow_custom,
        "it is a custom operator; a plugin can add a rule, "
        "or allow_custom (--allow-custom) keeps it as a Custom node",
    )
    return Rule(_custom_node, RULES, BUILT_IN)


def _custom_node(op: TfliteOperator, *inputs: Tensor) -> list[Tensor]:
    try:
        attrs = op.attributes()
    except FormatError:
        attrs = {"options": op.custom_options}
    attrs = {name: value for name, value in attrs.items() if value is not None}
    results = [Tensor("", UNRANKED, real_type(declared)) for declared in op.outputs]
    return op._graph.add_custom(op.code, inputs, attrs, results)


def apply_rule(rule: Rule, op: TfliteOperator) -> list[Tensor]:
    """Write the nodes for `op`, and return a tensor for each output, stored as it is declared."""
    returned = op._graph.apply_rule(rule, op, [x and op._graph.real(x) for x in op._inputs], {})
    results = [returned] if isinstance(returned, Tensor) else list(returned)
    require(
        len(results) >= len(op.outputs),
        f"it has {len(op.outputs)} outputs, but the operator gives {len(results)}",
    )
    pairs = list(zip(results, op.outputs, strict=False))
    for result, declared in pairs:
        if result in op._graph.inference.guessed and not result.quant:
            result.dtype = real_type(declared)
        require(
            real_type(result) == real_type(declared),
            f"it computes {real_type(result)}, but its output is declared {declared.dtype}",
        )
    if op.code in _COPYING:
        data = [tensor for tensor in op._inputs if tensor and has_scale(tensor)]
        require(
            all(same_scale(x, y) for x in data for y in op.outputs if y.quant),
            "its input and output must have the same quantisation",
        )
    return [op._graph.stored(result, declared) for result, declared in pairs]
