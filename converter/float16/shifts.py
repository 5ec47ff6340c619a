"""`ShiftPlan`: by how much each node scales its values down, worked out from the last node back.

A *shift* of n means that a tensor holds its true values divided by 2**n.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from opulate.converter.float16.degrees import Degrees, degrees_of, has_weight, is_clipped
from opulate.converter.float16.ranges import Overflow, Ranges
from opulate.graph import Model, Node, Tensor
from opulate.graph.infer.inference import Inference
from opulate.graph.tensor import has_scale
from opulate.kernels.float16.arithmetic import LARGEST
from opulate.schema.dtypes import FLOAT32

ROOM = LARGEST / 4
"""What the samples may reach. The rest is for other inputs, and for partial sums."""
_LEAST_PEAK = 1 / 16
"""Below this, a tensor's smaller values would lose digits as subnormal numbers."""
_WINOGRAD_GAIN = 100
_LOWEST_SHIFT = -64


def shift_for(peak: float) -> int:
    """The least shift at which `peak` fits. It is negative if there is room to spare."""
    return math.ceil(math.log2(peak / ROOM)) if peak else _LOWEST_SHIFT


class ShiftPlan:
    def __init__(self, model: Model, ranges: Ranges, inference: Inference) -> None:
        self.peaks, self._inside = ranges.peaks, ranges.inside
        self.degrees: dict[Node, Degrees] = {}
        """The degrees of the nodes that can work on scaled values."""
        self.result_shifts: dict[Node, int] = {}
        self.input_shifts: dict[Node, int] = defaultdict(int)
        """For the first input of a norm or a convolution, whose sums it enters unweighted."""
        self._asked: dict[Tensor, int] = defaultdict(int)
        self.readers = Counter(tensor for node in model.nodes for tensor in set(node.inputs))
        self._sources = {tensor: node for node in model.nodes for tensor in node.outputs}
        self._needs_truth = dict.fromkeys(model.outputs, "the model returns the true values")
        for graph in model.subgraphs[1:]:
            self._needs_truth |= dict.fromkeys(graph.outputs, "a subgraph returns the true values")
        for node in reversed(model.nodes):
            types = [inference.spec(tensor).dtype for tensor in node.inputs + node.outputs]
            is_real = not any(has_scale(t) for t in node.inputs + node.outputs if not t.is_constant)
            is_float = FLOAT32 in types and is_real and node in ranges.inside
            if is_float and (degrees := degrees_of(node)):
                self.degrees[node] = degrees
                self._plan(node, degrees)
            for position, tensor in enumerate(node.inputs):
                if node not in self.degrees or not self.degrees[node].scales(position):
                    self._needs_truth[tensor] = f"{node} needs the true values"

    @property
    def is_needed(self) -> bool:
        return any(s > 0 for s in (*self.result_shifts.values(), *self.input_shifts.values()))

    def obstacle(self, overflow: Overflow) -> str | None:
        """Why no scale can be moved so that the value fits, or None if one can."""
        node, tensor, _ = overflow
        if tensor is None or tensor.is_constant:
            is_shifted = max(self.result_shifts.get(node, 0), self.input_shifts[node]) > 0
            reasons = (self._needs_truth.get(y) for y in node.outputs if self.peaks[y] > LARGEST)
            return None if is_shifted else next(filter(None, reasons), "the node takes no scale")
        if tensor not in self._sources:
            return "it is an input"
        if self._sources[tensor] not in self.degrees:
            return f"{self._sources[tensor]} computes only the true values"
        return self._needs_truth.get(tensor)

    def _plan(self, node: Node, degrees: Degrees) -> None:
        self._pass_on_need_for_truth(node)
        if any(self.peaks[y] > LARGEST and y in self._needs_truth for y in node.outputs):
            self.result_shifts[node] = 0
            return
        self._plan_input(node, degrees)
        if is_clipped(node) or not degrees.terms:
            self.result_shifts[node] = 0
            return
        shift = self.result_shifts[node] = self._result_shift(node, degrees)
        for term in degrees.terms if shift > 0 else ():
            operands = [node.inputs[position] for position in term]
            if list(term.values()) == [1]:
                self._ask(operands[0], shift)
            elif set(term.values()) == {1} and not has_weight(node, term):
                rest = shift - sum(max(shift_for(self.peaks[x]), 0) for x in operands)
                largest = max(operands, key=self.peaks.__getitem__)
                if self.readers[largest] == 1 and len(set(operands)) == len(operands):
                    self._ask(largest, max(shift_for(self.peaks[largest]), 0) + rest)

    def _pass_on_need_for_truth(self, node: Node) -> None:
        """Values that must come out as large again, as a mask's must, gain nothing by a scale."""
        selects = node.params.only_moves or node.op in ("Where", "Minimum", "Maximum")
        for y in filter(self._needs_truth.__contains__, node.outputs):
            high = math.inf if self.peaks[y] > LARGEST else LARGEST
            for x in node.inputs:
                is_large = min(self.peaks[x], self.peaks[y]) > ROOM
                if (selects or is_large) and self.peaks[x] <= high:
                    self._needs_truth[x] = self._needs_truth[y]

    def _result_shift(self, node: Node, degrees: Degrees) -> int:
        shifts = [
            min(shift_for(self.peaks[y]), 0) if y in self._needs_truth else shift_for(self.peaks[y])
            for y in node.outputs
        ]
        # To scale a table for the sake of its readers would copy it, and it may be shared.
        if not all(node.inputs[position].is_constant for t in degrees.terms for position in t):
            shifts += [self._asked[y] for y in node.outputs if self._asked[y]]
        if not degrees.cancelled:
            inside = self._inside[node]
            if self.input_shifts[node]:  # which takes care of the transformed input
                inside = min(inside, _WINOGRAD_GAIN * self.peaks[node.outputs[0]])
            sums_squares = getattr(node.params, "mode", None) == "ReduceL2"
            shifts.append(math.ceil(shift_for(inside) / (1 + sums_squares)))
        return max(shifts)

    def _plan_input(self, node: Node, degrees: Degrees) -> None:
        x, inside = node.inputs[0], self._inside[node]
        if degrees.cancelled:
            shifts = [math.ceil(shift_for(inside) / 2)]  # a variance
            for position, power in degrees.cancelled.items():
                if power > 1:
                    shifts.append(math.ceil(shift_for(self.peaks[node.inputs[position]]) / power))
            self.input_shifts[node] = max(0, *shifts)
        elif node.op == "Conv2DFusion" and inside > max(self.peaks[y] for y in node.outputs):
            self.input_shifts[node] = max(0, shift_for(min(inside, _WINOGRAD_GAIN * self.peaks[x])))
        if self.readers[x] == 1:
            self._ask(x, self.input_shifts[node])

    def _ask(self, tensor: Tensor, shift: int) -> None:
        """Have the node that computes `tensor` scale it, which saves a multiplication."""
        if tensor not in self._needs_truth and self.peaks[tensor] / 2.0**shift >= _LEAST_PEAK:
            self._asked[tensor] = max(self._asked[tensor], shift)
