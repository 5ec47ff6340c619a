"""The table of rules, and the readings of an argument, which may be a tensor or a Python value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import functions, halves
from opulate.converter.importers.mindir.file import BFLOAT16_ID
from opulate.converter.importers.rules import Rules
from opulate.graph import Tensor
from opulate.graph.edit.emit import alike
from opulate.schema.dtypes import computed_as, dtype_of

RULES = Rules(
    "MindIR",
    terse=True,
    assumed={
        "format": (0, "NCHW", "NCDHW", "ND", "DefaultFormat"),
        "padding_mode": ("CALCULATED",),
        "base": (-1,),
        "scale": (1,),
        "shift": (0,),
        "offset_x": (0,),
        "offset_a": (0,),
        "norm_region": ("ACROSS_CHANNELS",),
        "projection_size": (0,),
    },
    # Most of these restate another attribute, or a shape. The others are for MindSpore's compiler.
    ignored={
        "": """release data_format origin_format pri_format primitive_target primitive_function
            cust_aicpu is_load instance_name visited checked keep_alive no_eliminate recompute
            slice_activation strategy in_strategy out_strategy skip_redistribution RandomCache
            IsFeatureMapOutput IsFeatureMapInputList dyn_input_sizes is_dynamic_shape
            input_is_dynamic_shape output_is_dynamic_shape input_real_tuple output_real_tuple
            side_effect_mem side_effect_io side_effect_hidden side_effect_propagate
            side_effect_backprop_mem bprop_return_sparse channel_name max_length maxlen
            N n num inputNums num_split size_splits SrcT DstT dst_type""",
        """Conv2D Conv2DBackpropInput Conv2DTranspose Conv3D Conv3DTranspose DepthwiseConv2dNative
            Im2Col AvgPool3D MaxPool3D""": """channel_multiplier dilation group groups in_channel
            input_size kernel_size mode out_channel pad pad_list pad_mode stride x_shape""",
        "MatMul BatchMatMul": "adj_x1 adj_x2 transpose_x1 transpose_x2",
        "AdaptiveMaxPool2D": "return_indices",
        "ArgMaxWithValue ArgMinWithValue": "dimension",
        "Dropout": "Seed0 Seed1",
        "DynamicShape Eye": "dtype num_columns num_rows",
        "InstanceNorm": "is_training momentum",
        "Log": "base_name scale_name shift_name",
        "LSTM": "dropout has_bias",
        "NanToNum": "nan_none neginf_none posinf_none",
    },
)

_KINDS = "buif"


def tensor(x: Any) -> Tensor:
    if isinstance(x, tuple) and any(isinstance(item, Tensor) for item in x):
        return emit.vector(x)
    return emit.vector(()) if isinstance(x, tuple) and not x else emit.as_tensor(x)


def plain(x: Any) -> Any:
    """A constant scalar as the number that it is."""
    return x.data.item() if isinstance(x, Tensor) and not x.shape and x.data is not None else x


def integers(x: Any, role: str) -> list[int]:
    return [] if x is None else emit.ints(tensor(x), role)


def integer(x: Any, role: str) -> int:
    return emit.one_int(tensor(x), role)


def number(x: Any, role: str) -> float:
    return float(emit.values(tensor(x), role).item())


def extents(x: Any) -> list[Tensor]:
    """A shape's items, each a scalar."""
    return list(map(tensor, x)) if isinstance(x, tuple) else emit.scalars(tensor(x))


def bounds(x: Any) -> Tensor:
    """Indices into an axis, for which anything past int32 means "no limit"."""
    items = x if isinstance(x, tuple) else [x]
    return emit.vector([emit.cast(emit.saturated(tensor(item)), "int32") for item in items])


def typed(x: Tensor, to: Any) -> Tensor:
    """`x` cast to a dtype or to a type's number, if one is given."""
    if to is None:
        return x
    if isinstance(to, np.dtype):
        return functions.converted(x, to)
    return halves.to_bfloat16(x) if to == BFLOAT16_ID else functions.converted(x, dtype_of(to))


def promoted(*operands: Any) -> list[Tensor]:
    """In one type. A number has a say in its kind, but not in its width."""
    tensors = list(map(tensor, operands))
    kind = max((x.dtype.kind for x in tensors), key=_KINDS.index)
    types = [x.dtype for x in operands if isinstance(x, Tensor) and x.dtype.kind == kind]
    types = types or [x.dtype for x in tensors if x.dtype.kind == kind]
    common = computed_as(functools.reduce(np.promote_types, types))
    first = next((x for x in operands if isinstance(x, Tensor)), tensors[0])
    rest = (emit.cast(x, common) if isinstance(x, Tensor) else x for x in operands)
    return alike(emit.cast(first, common), *rest)[1:]


def promoting(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: function(*promoted(a, b))


def require_nchw(*formats: Any) -> None:
    emit.require(all(x in (0, "NCHW", "NCDHW") for x in formats), "only channels first convert")
