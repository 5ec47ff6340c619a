"""PartialFusion, Switch, SwitchLayer, Call and Assert. The runtime does the calling."""

from __future__ import annotations

from typing import Any

import numpy as np

from opulate.base.cases import assume
from opulate.base.errors import KernelError, ModelError, UnsupportedError
from opulate.kernels.common.checks import NonNegative, require, require_kind
from opulate.registry import (
    Closure,
    Invoke,
    OpParameter,
    Site,
    TensorSpec,
    ValueNeeded,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.schema.dtypes import OBJECT, Array

_CLOSURE = TensorSpec((), OBJECT)
_MOST_SUMMARIZED = 100


class _ControlParameter(OpParameter):
    is_foldable = False


@reg_populate("PartialFusion")
class PartialParameter(_ControlParameter):
    sub_graph_index: NonNegative

    def called_subgraphs(self) -> tuple[int, ...]:
        return (self.sub_graph_index,)


@reg_populate("Switch")
class SwitchParameter(_ControlParameter):
    def chosen_input(self, site: Site) -> int | None:
        condition = site.inputs[0].value
        return None if condition is None else 1 if condition.item() else 2


@reg_populate("SwitchLayer")
class SwitchLayerParameter(_ControlParameter):
    pass


@reg_populate("Call")
class CallParameter(_ControlParameter):
    has_side_effects = True

    is_tail_call: bool = True


@reg_populate("Assert")
class AssertParameter(OpParameter):
    is_foldable = False
    has_side_effects = True

    summarize: int = 0
    """How many elements of each further input a failure shows."""


@reg_shape(PartialParameter)
def partial_shape(params: PartialParameter, *arguments: TensorSpec) -> TensorSpec:
    return _CLOSURE


@reg_kernel(PartialParameter)
@reg_kernel(PartialParameter, quantized=True)
def partial(params: PartialParameter, *arguments: Any) -> Closure:
    # Else a loop could wrap each closure in the next, and hold on to all their arguments.
    for argument in arguments:
        if isinstance(argument, Closure) and any(
            isinstance(a, Closure) for a in argument.arguments
        ):
            raise UnsupportedError("closures may be arguments, but not those that hold closures")
    return Closure(params.sub_graph_index, arguments)


@reg_shape(SwitchParameter)
def switch_shape(
    params: SwitchParameter, condition: TensorSpec, if_true: TensorSpec, if_false: TensorSpec
) -> TensorSpec:
    _require_one(condition, "biuf", "the condition")
    return _CLOSURE


@reg_kernel(SwitchParameter)
def switch(
    params: SwitchParameter, condition: Array, if_true: Closure, if_false: Closure
) -> Closure:
    return _closure(if_true if condition.item() else if_false)


@reg_shape(SwitchLayerParameter)
def switch_layer_shape(
    params: SwitchLayerParameter, index: TensorSpec, *branches: TensorSpec
) -> TensorSpec:
    _require_one(index, "iu", "the index")
    return _CLOSURE


@reg_kernel(SwitchLayerParameter)
def switch_layer(params: SwitchLayerParameter, index: Array, *branches: Closure) -> Closure:
    chosen, count = index.item(), len(branches)
    require(-count <= chosen < count, f"index {chosen} is out of range for {count} branches")
    return _closure(branches[chosen])


@reg_shape(CallParameter)
def call_shape(params: CallParameter, callee: TensorSpec, *arguments: TensorSpec) -> TensorSpec:
    raise ValueNeeded  # only the callee can tell


@reg_kernel(CallParameter)
@reg_kernel(CallParameter, quantized=True)
def call(params: CallParameter, callee: Closure, *arguments: Any) -> Invoke:
    closure = _closure(callee)
    if arguments:
        closure = Closure(closure.subgraph, closure.arguments + arguments)
    return Invoke(closure, params.is_tail_call)


@reg_shape(AssertParameter)
def assert_shape(params: AssertParameter, condition: TensorSpec, *data: TensorSpec) -> TensorSpec:
    require_kind(condition, "biuf", "the condition")
    return condition.like()


@reg_kernel(AssertParameter)
def assert_true(params: AssertParameter, condition: Array, *data: Any) -> Array:
    if not condition.all():
        count = min(params.summarize if params.summarize > 0 else 3, _MOST_SUMMARIZED)
        shown = [np.ravel(x)[:count].tolist() for x in data if isinstance(x, np.ndarray)]
        raise KernelError("the model's assertion failed" + (f", with {shown}" if shown else ""))
    return condition


def _require_one(spec: TensorSpec, kinds: str, name: str) -> None:
    if spec.dtype.kind not in kinds or not assume(spec.size == 1):
        require_kind(spec, kinds, name)
        raise ModelError(f"{name} must be one value, found shape {list(spec.shape)}")


def _closure(value: object) -> Closure:
    if not isinstance(value, Closure):
        raise ModelError(f"expected the result of a PartialFusion, found {TensorSpec.of(value)}")
    return value
