"""The judge: how far a model's outputs are from what they should be, and whether that is rounding.

Some models amplify rounding, so that a runtime differs even from itself by more than the tolerance.
Their *noise* is how far the outputs move when only the rounding changes. Each node is then judged
alone, on true inputs, where rounding has had no room to grow.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from opulate.converter.checking.exact import exact_tensors
from opulate.converter.checking.ports import real_values
from opulate.graph import Model, Node, Tensor
from opulate.graph.difference import INCOMPARABLE, Difference, int8_range, measure
from opulate.graph.infer.inference import declared_spec
from opulate.graph.names import unique_names
from opulate.graph.tensor import has_scale
from opulate.graph.variables import writers
from opulate.kernels.operators.random import RandomNormalParameter, RandomOfShapeParameter
from opulate.schema.dtypes import Array

TOLERANCE = 1e-3
COARSE_TOLERANCE = 0.05
"""For a model that computes in 8 or 16 bits, where one rounding moves all that follows."""
_COARSE_NODE_TOLERANCE = 0.0125
"""For one node of such a model: three steps of int8."""
_NOISE_MARGIN = 4
"""Two samples of the same noise can be this far apart in size."""


@dataclass(frozen=True)
class OutputError:
    """How far one output is from what it should be."""

    name: str
    difference: Difference
    """The difference in real values, also where the output is quantised."""
    note: str = ""
    must_be_exact: bool = False
    """Whether it holds integers that no rounding reaches, so that no tolerance applies."""

    @property
    def share(self) -> float:
        return self.difference.share

    @property
    def max_error(self) -> float:
        return self.difference.max_error

    def row(self) -> dict[str, str]:
        errors = {"Max error": f"{self.max_error:.2e}", "Relative": f"{self.share:.2e}"}
        return {"Output": self.name, **errors, "": self.note}

    def exceeds(self, tolerance: float) -> bool:
        return self.difference.exceeds(tolerance, must_be_exact=self.must_be_exact)


def output_errors(
    wanted: Sequence[Array], wanted_as: Sequence[Tensor], found: Sequence[Array], model: Model
) -> list[OutputError]:
    """How far `found`, the outputs of `model`, are from `wanted`, stored as `wanted_as` say."""
    exact, names = exact_tensors(model), unique_names(model.outputs, "output")
    differences = map(_difference, wanted, wanted_as, found, model.outputs)
    return [
        OutputError(name, *difference, must_be_exact=y in exact and not has_scale(other))
        for difference, name, y, other in zip(
            differences, names, model.outputs, wanted_as, strict=False
        )
    ]


def _difference(
    wanted: Array, wanted_as: Tensor, found: Array, found_as: Tensor
) -> tuple[Difference, str]:
    if wanted.shape != found.shape:
        return INCOMPARABLE, f"shape {list(found.shape)}, expected {list(wanted.shape)}"
    unit = int8_range(declared_spec(wanted_as).quant)
    difference = measure(real_values(wanted, wanted_as), real_values(found, found_as), unit)
    if unit:
        return difference, f"{255 * difference.share:.0f} of 255 steps"
    if wanted.dtype.kind in "biu" and wanted.size:
        return difference, f"{np.count_nonzero(wanted != found)} of {wanted.size} differ"
    return difference, ""


def noise_of(
    outputs: Sequence[Array], ports: Sequence[Tensor], reruns: Iterable[Sequence[Array]]
) -> float:
    """The largest share by which `reruns`, which only round otherwise, differ from `outputs`."""
    pairs = (pair for rerun in reruns for pair in map(_difference, outputs, ports, rerun, ports))
    return max((difference.share for difference, _ in pairs), default=0)


@dataclass(frozen=True)
class Rounding:
    """The verdict on outputs that are past the tolerance: they only round if it `is_possible`,
    and no node is off by more than `node_tolerance`."""

    outputs: Sequence[OutputError]
    noise: float
    tolerance: float

    @property
    def is_possible(self) -> bool:
        return not any(output.must_be_exact and output.share for output in self.outputs)

    @property
    def is_within_noise(self) -> bool:
        return max(output.share for output in self.outputs) <= _NOISE_MARGIN * self.noise

    @property
    def node_tolerance(self) -> float:
        """The nodes have to be closer still if the noise does not explain the outputs."""
        return min(self.tolerance, _COARSE_NODE_TOLERANCE) / (1 if self.is_within_noise else 3)


def random_nodes(model: Model) -> list[Node]:
    """No two runtimes draw the same numbers, so a difference after one of these shows nothing."""
    kinds = RandomNormalParameter, RandomOfShapeParameter
    # A Dropout that is only compared tells a batch norm the mode, whatever it draws.
    read = {x for n in model.nodes if n.op != "Equal" for x in n.inputs} if writers(model) else ()
    return [
        node
        for node in model.nodes
        if isinstance(node.params, kinds) or (node.op == "Dropout" and node.outputs[0] in read)
    ]
