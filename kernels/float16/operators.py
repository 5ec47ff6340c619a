"""Which operators have a float16 kernel, and `InFloat16`, which runs any of them so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opulate.kernels.float16.arithmetic import Float16, Meter
from opulate.kernels.float16.inside import step_by_step
from opulate.kernels.operators.norm import InstanceNormParameter
from opulate.registry import OpParameter, Site, TensorSpec, ValueNeeded, reg_kernel, reg_shape
from opulate.registry.dispatch import checked_results, find_kernel, infer
from opulate.schema.dtypes import FLOAT32, Array

HAVE_FLOAT16_KERNELS = frozenset(
    """
    Abs Activation AddFusion AddN ArgMaxFusion ArgMinFusion Assert AvgPoolFusion BatchNorm
    BatchToSpace BatchToSpaceND BiasAdd BroadcastTo Call Cast Ceil Concat ConstantOfShape
    Conv2DFusion Conv2dTransposeFusion Cos Crop DepthToSpace DivFusion DynamicQuant Eltwise Equal
    Erf ExpFusion ExpandDims Fill FillV2 Flatten FlattenGrad Floor FloorDiv FloorMod FormatTranspose
    FullConnection FusedBatchNorm GRU Gather GatherD GatherNd Greater GreaterEqual InstanceNorm
    InvertPermutation LSTM LayerNormFusion Less LessEqual Log LogSoftmax LogicalAnd LogicalNot
    LogicalOr MatMulFusion MaxPoolFusion Maximum Minimum MulFusion Neg NotEqual OnesLike PReLUFusion
    PadFusion PartialFusion PowFusion QuantDTypeCast RaggedRange RandomNormal RandomStandardNormal
    Range Rank RealDiv Reciprocal ReduceFusion Reshape Resize Round Rsqrt ScaleFusion
    ScatterNdUpdate Shape Sin Size SliceFusion Softmax SpaceToBatch SpaceToBatchND SpaceToDepth
    SparseToDense Splice Split SplitWithOverlap Sqrt Square SquaredDifference Squeeze Stack
    StridedSlice SubFusion Switch SwitchLayer TensorListFromTensor TensorListGetItem
    TensorListReserve TensorListSetItem TensorListStack TileFusion TopKFusion Transpose Tril Triu
    Unique Unsqueeze Unstack Where ZerosLike
    """.split()  # noqa: SIM905
)


class InFloat16(OpParameter):
    """Another operator's parameters. No provider compiles or fuses this class."""

    inner: OpParameter

    def channel_axis(self, position: int, shape: Any, constants: Sequence[Any]) -> int:
        return self.inner.channel_axis(position, shape, constants)

    def flops(self, site: Site) -> int:
        return self.inner.flops(replace(site, params=self.inner))


@reg_shape(InFloat16)
def in_float16_shape(params: InFloat16, *inputs: TensorSpec, site: Site) -> Sequence[TensorSpec]:
    if (outputs := infer(replace(site, params=params.inner))) is None:
        raise ValueNeeded
    return outputs


@reg_kernel(InFloat16)
def in_float16(params: InFloat16, *inputs: Array, site: Site) -> list[Array]:
    half, inner = Float16(), params.inner

    def rounded(arrays: Sequence[Array]) -> list[Array]:
        return [half.round(x) if x.dtype == FLOAT32 else x for x in arrays]

    operands = inputs if inner.only_moves else rounded(inputs)  # an embedding table is large
    if results := _stepped(inner, half, operands, site.inputs[0].format):
        return rounded([y.reshape(s.shape) for y, s in zip(results, site.outputs, strict=False)])
    kernel, site = find_kernel(inner), replace(site, params=inner)
    assert kernel
    return rounded(checked_results(site, kernel.value.function(site, operands), has_shapes=False))


def peak_inside(params: OpParameter, inputs: Sequence[Array], layout: str) -> float:
    """The largest sum or square that the float16 kernel holds on its way, or 0 if it holds none."""
    meter = Meter()
    _stepped(params, meter, inputs, layout)
    return meter.peak


def _stepped(
    params: OpParameter, half: Float16, inputs: Sequence[Array], layout: str
) -> Sequence[Array] | None:
    x, *others = inputs
    if x.dtype != FLOAT32 or not x.size:
        return None
    if isinstance(params, InstanceNormParameter) and layout == "NCHW":
        results = step_by_step(params, half, np.moveaxis(x, 1, -1), *others)
        return results and [np.moveaxis(results[0], -1, 1)]
    return step_by_step(params, half, *inputs)
