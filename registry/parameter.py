"""`OpParameter`: the base of validated parameters, and the facts that it states of an operator."""

# Annotations are not postponed here, or pydantic would evaluate them again for each subclass.

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import pydantic

from opulate.registry.site import Site
from opulate.schema.dtypes import Shape

Int8Form: TypeAlias = Literal["product", "rescales", "averages", "selects"]
"""A product with an int8 weight and an int32 bias; any scales in and out; one scale in and out;
or one scale, with a result that is the same whether the input is rounded before or after."""


class OpParameter(pydantic.BaseModel):
    """An operator's attributes: validated, frozen, and the key to its kernels."""

    # Building some 200 validators up front would cost every command a tenth of a second.
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    is_foldable: ClassVar[bool] = True
    """Whether constant inputs make the result a constant. Not so for random numbers."""
    reads_quantized: ClassVar[bool] = False
    """Whether kernel and shape rule take quantised integers as stored, and do their own scaling."""
    why_no_kernel: ClassVar[str | None] = None
    """What to tell users when the operator is left without a kernel on purpose."""

    has_side_effects: ClassVar[bool] = False
    """Whether a node must run even if nothing reads its outputs."""
    only_moves: ClassVar[bool] = False
    """Whether each element of the results is a copy of one in the `data_inputs`."""
    only_reshapes: ClassVar[bool] = False
    """Whether the result is input 0, in the same order."""
    axis_field: ClassVar[str | None] = None
    """The field that names the one axis along which it works, if it treats all others alike."""
    weight_input: ClassVar[int | None] = None
    """The position of the weight, which may be stored as integers."""

    variable_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that it writes to. Its kernel leaves them alone, and returns their new values."""
    learning_rate_input: ClassVar[int | None] = None
    """The position of the learning rate, if it is an optimiser."""
    is_loss: ClassVar[bool] = False
    """Whether it compares a prediction with labels, so that the network ends before it."""
    running_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs that only `in_training` gives new values, such as a running mean."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.variable_inputs:
            cls.is_foldable, cls.has_side_effects = False, True

    def in_training(self, graph: Any, inputs: Sequence[Any], key: Any) -> Sequence[Any] | None:
        """A training step's outputs, then the new `running_inputs`; None if it acts as usual.

        It adds nodes to `graph`, as a lowering does. `key` is for UniformReal's second input.
        """
        return None

    def data_inputs(self, count: int) -> Sequence[int]:
        """Which of `count` inputs hold data of one type, rather than axes, shapes or indices."""
        return range(min(count, 1))

    def broadcast_inputs(self, count: int) -> int:
        """If it works element by element, how many of its first inputs broadcast; otherwise 0."""
        return 0

    def fuses_activation(self) -> bool:
        """Whether a RELU or RELU6 after it can become its `activation_type`."""
        return False

    def int8_form(self) -> Int8Form | None:
        """How it computes on int8, if that is worth doing."""
        return None

    def on_extents(self, site: Site) -> Sequence[Any] | None:
        """The outputs' elements, for inputs that are pieces of open shapes. None if not known."""
        return None

    def chosen_input(self, site: Site) -> int | None:
        """The input that it passes on, if it picks one and the choice is already known."""
        return None

    def appended_axis(self, rank: int) -> int | None:
        """The axis along which the result is input 0 and then more, as a cache grows."""
        return None

    def to_attrs(self, op: str) -> dict[str, Any]:
        """The attributes of `op` that populate to these parameters, for editing a node.

        Override this if the populator renames fields or decodes them in its own way.
        """
        return {name: value for name, value in self if name != "op"}

    def channel_axis(self, position: int, shape: Shape, constants: Sequence[Any]) -> int:
        """The axis along which input `position`, of `shape`, has a quantisation entry per index.

        `constants` holds the node's inputs that are plain constants, and None for the others.
        """
        return 0

    def called_subgraphs(self) -> tuple[int, ...]:
        """The subgraphs that the operator names, so that their indices can be checked."""
        return ()

    def flops(self, site: Site) -> int:
        """Arithmetic operations of one run; a multiply-add is two."""
        return sum(math.prod(spec.shape) for spec in site.outputs)

    def keeps_samples_apart(self, site: Site) -> bool:
        """Whether the kernel can run one sample at a time, with the same constants.

        A sample is one index of axis 0, in every output and every input that is no constant.
        """
        return False


class CustomParameter(OpParameter):
    """A Custom operator that no plugin has registered."""

    why_no_kernel = "no plugin registers this Custom operator"

    type: str
    attrs: dict[str, bytes]

    def to_attrs(self, op: str) -> dict[str, Any]:
        return dict(self.attrs)


class ThirdPartyModelParameter(CustomParameter):
    """A whole model in a vendor's own format, as OpenHarmony's converter wraps it."""

    why_no_kernel = (
        "this model was compiled for an NPU, and only that device's driver can run it; "
        "no plugin will help, so use the model that it was compiled from"
    )
