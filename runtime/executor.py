"""`Executor`: running a model partition by partition, and the barriers between those.

A barrier that is an `If` or a `While` runs its regions in the same way. One that is a Call, in an
irregular file, is served from a stack of frames, so that loops of tail calls need no recursion.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opulate.base.errors import ModelError, located
from opulate.base.forking import Lock
from opulate.base.limits import current_limits
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode, While, captured_by
from opulate.graph.infer.constants import constant_output
from opulate.kernels.common.list_value import TensorList
from opulate.registry import Closure, Invoke
from opulate.runtime.arena import StateArray
from opulate.runtime.cache import PlanCache, Start
from opulate.runtime.compile import Compiler
from opulate.runtime.link import check_calls
from opulate.runtime.partition import Flow, Partition, SizedPartition
from opulate.runtime.saved import SavedPlans
from opulate.runtime.select import read_only
from opulate.runtime.watch import Watcher, presented
from opulate.schema.dtypes import Array, computed_as

_BYTES_TO_LIST_A_TENSOR = 128
"""Each partition lists all that outlive it, and the total can grow as a square."""


class Executor:
    """Computes one list of tensors from a model's inputs."""

    def __init__(
        self, model: Model, wanted: Sequence[Tensor], compiler: Compiler, lock: Lock, *, fuse: bool
    ) -> None:
        self.wanted, self.graphs = wanted, model.subgraphs
        self.flows = {g: Flow(g, wanted, is_entry=g is self.graphs[0]) for g in self.graphs}
        self.captured = {graph: captured_by(graph) for graph in self.graphs[1:]}
        self.cache = PlanCache(compiler, lock, SavedPlans(self.graphs, wanted, compiler), fuse=fuse)
        self.entry = self.flows[self.graphs[0]]
        self._start = Start(self.entry, 0, is_watched=False)

    def plan(self, inputs: Sequence[Any]) -> SizedPartition:
        """The first partition, which is planned now if need be."""
        return self.cache.find(self._start, self.entry.graph.inputs, inputs, None)

    def run(
        self,
        inputs: Sequence[Any],
        watcher: Watcher | None = None,
        into: Sequence[Array | None] = (),
    ) -> list[Array]:
        """The wanted values, as arrays that share memory with nothing. They may be those `into`."""
        if watcher is None:
            sized = self.plan(inputs)
            if sized.partition.is_whole and (program := sized.partition.program):
                return program.run(inputs, sized.sizes, None, into)[0]
        found = _Run(self, watcher, dict(zip(self.wanted, into, strict=False))).finish(inputs)
        return list(_owned(found[t] if t in found else _constant(t) for t in self.wanted))

    def partitions(self, inputs: Sequence[Any]) -> list[Partition]:
        """The partitions that a run on `inputs` goes through."""
        run = _Run(self, None, {})
        run.finish(inputs)
        return list(run.partitions)


class _Frame:
    """A subgraph that is being run."""

    __slots__ = ("bytes_below", "flow", "position", "previous", "values")

    def __init__(
        self,
        flow: Flow,
        values: dict[Tensor, Any],
        bytes_below: int = 0,
        previous: SizedPartition | None = None,
    ) -> None:
        self.flow, self.values, self.position = flow, values, 0
        self.bytes_below = bytes_below
        """The memory that is held by the frames that wait for this one."""
        self.previous = previous
        """The partition that has run last: its own, or else that of the frame around it."""

    def bytes_held(self) -> int:
        return self.bytes_below + sum([getattr(v, "nbytes", 0) for v in self.values.values()])

    def read(self, tensors: Iterable[Tensor]) -> list[Any]:
        return [_protected(self.values[t]) if t in self.values else _constant(t) for t in tensors]

    def move_on(self, tensors: Sequence[Tensor], results: Sequence[Any]) -> None:
        """Take in the outputs of a barrier, and let go of what is no longer needed."""
        assert self.previous
        self.values = {tensor: self.values[tensor] for tensor in self.previous.partition.live}
        self.values.update(zip(tensors, results, strict=False))


class _Run:
    __slots__ = ("calls", "executor", "into", "partitions", "planned_bytes", "watcher")

    def __init__(
        self, executor: Executor, watcher: Watcher | None, into: Mapping[Tensor, Array | None]
    ) -> None:
        self.executor, self.watcher, self.into = executor, watcher, into
        self.calls = self.planned_bytes = 0
        self.partitions: dict[Partition, int] = {}
        """The partitions that have run, with the bytes that each keeps."""

    def finish(self, inputs: Sequence[Any]) -> dict[Tensor, Any]:
        flow = self.executor.entry
        frame = _Frame(flow, dict(zip(flow.graph.inputs, map(_protected, inputs), strict=True)))
        with np.errstate(all="ignore"):
            invoke = self._advance(frame)
            return self._serve_calls(frame, invoke) if invoke else frame.values

    def _advance(self, frame: _Frame) -> Invoke | None:
        """Run the frame until it ends, or calls a subgraph."""
        watcher = self.watcher
        while True:
            start = Start(frame.flow, frame.position, watcher is not None)
            values = frame.values
            sized = self.executor.cache.find(start, values, values.values(), frame.previous)
            frame.previous, partition = sized, sized.partition
            if partition.is_last and not self.partitions:
                self.partitions[partition] = 0  # one alone is held to the limits by its program
            else:
                self._admit(frame, sized)
            if watcher:
                watcher.begin(partition)
            if partition.program:
                watch = partial(watcher.step, partition) if watcher else None
                given = [values[tensor] for tensor in partition.inputs]
                into = self._places(partition) if self.into else ()
                results, calls = partition.program.run(given, sized.sizes, watch, into)
                self.calls += calls
                for tensor, position in partition.outputs:
                    result = results[position]
                    values[tensor] = result if partition.is_last else _protected(result)
            for tensor, source in partition.renamed:
                values[tensor] = _protected(values[source])
            if sized.constants:
                values.update(sized.constants)
            if partition.is_last:
                return None
            frame.position, node = partition.end, partition.barrier
            outputs = self._barrier(frame, sized, node) if node else []
            if isinstance(outputs, Invoke):
                return outputs
            frame.move_on(node.outputs if node else (), outputs)

    def _places(self, partition: Partition) -> list[Array | None]:
        places = {position: self.into.get(tensor) for tensor, position in partition.outputs}
        return [places[position] for position in range(len(places))]

    def _admit(self, frame: _Frame, sized: SizedPartition) -> None:
        """Count the buffers of each partition met so far, and the values that are still needed."""
        size = sized.buffer_bytes + _BYTES_TO_LIST_A_TENSOR * len(sized.partition.live)
        self.planned_bytes += size - self.partitions.get(sized.partition, 0)
        self.partitions[sized.partition] = size
        in_use = self.planned_bytes + frame.bytes_held()
        current_limits().check(
            "max_memory_bytes", in_use, "the size in bytes of what the run holds"
        )

    def _count_calls(self, node: Node, count: int) -> None:
        self.calls += count
        with located(node):
            check_calls(self.calls)

    def _barrier(self, frame: _Frame, sized: SizedPartition, node: Node) -> list[Any] | Invoke:
        if isinstance(node, While):
            return self._loop(frame, node)
        if isinstance(node, ControlNode):
            is_true = _is_true(frame.read(node.operands)[0], node)
            return self._region(frame, node.regions[0 if is_true else 1], ())
        evaluator, values = sized.evaluator, frame.values
        assert evaluator
        operands = zip(node.inputs, evaluator.site.inputs, strict=True)
        inputs = [values.get(tensor, spec.value) for tensor, spec in operands]
        result = (
            self.watcher.barrier(node, evaluator, inputs) if self.watcher else evaluator(inputs)
        )
        if isinstance(result, Invoke) or (result and isinstance(result[0], Closure)):
            evaluator.has_rule = False  # it has passed these shapes, and has no more to tell
            return result
        return list(map(_protected, result))

    def _region(self, outer: _Frame, region: Subgraph, arguments: Sequence[Any]) -> list[Any]:
        captured = [t for t in self.executor.captured[region] if t in outer.values]
        values = dict(zip(captured, outer.read(captured), strict=True))
        values.update(zip(region.inputs, arguments, strict=True))
        frame = _Frame(self.executor.flows[region], values, outer.bytes_held(), outer.previous)
        self._advance(frame)
        return frame.read(region.outputs)

    def _loop(self, frame: _Frame, loop: While) -> list[Any]:
        operands, count = frame.read(loop.operands), len(loop.state)
        state, iteration = operands[:count], 0
        with located(loop):
            stacks = [TensorList(max(length.item(), 0)) for length in operands[count:]]
        while True:
            self._count_calls(loop, 2)
            if not _is_true(self._region(frame, loop.condition, state)[0], loop):
                break
            results = self._region(frame, loop.body, state)
            state, items = results[:count], results[count:]
            with located(loop):
                stacks = [s.with_item(iteration, x) for s, x in zip(stacks, items, strict=True)]
            iteration += 1
        with located(loop):
            ends = zip(stacks, loop.outputs[count:], strict=True)
            return state + [s.stacked(y.shape[1:], computed_as(y.dtype)) for s, y in ends]

    def _serve_calls(self, frame: _Frame, invoke: Invoke | None) -> dict[Tensor, Any]:
        waiting, found, returned = list[_Frame](), dict[Tensor, Any](), list[Tensor]()
        while True:
            flow, values = frame.flow, frame.values
            found.update({tensor: values[tensor] for tensor in flow.wanted if tensor in values})
            if invoke:
                call, below = flow.graph.nodes[frame.position - 1], frame.bytes_below
                if not invoke.is_tail_call or frame.position < len(flow.graph.nodes):
                    waiting.append(frame)
                    below = frame.bytes_held()
                elif flow.is_entry:
                    returned = call.outputs  # they are those of the last subgraph to run
                self._count_calls(call, 1)
                with located(call):
                    what = "the depth of subgraph calls"
                    current_limits().check("max_call_depth", len(waiting), what)
                frame = self._entered(invoke.closure, below)
            else:
                results = [] if flow.is_entry else frame.read(flow.graph.outputs)
                if not waiting:
                    return dict(zip(returned, results, strict=False)) | found
                frame = waiting.pop()
                call = frame.flow.graph.nodes[frame.position - 1]
                if len(results) < len(call.outputs):
                    fault = f"it has {len(call.outputs)} outputs, but gets back {len(results)}"
                    raise ModelError(fault, at=call)
                frame.move_on(call.outputs, results)
            invoke = self._advance(frame)

    def _entered(self, closure: Closure, bytes_below: int) -> _Frame:
        if not 0 <= closure.subgraph < len(self.executor.graphs):
            raise ModelError(f"subgraph index {closure.subgraph} is out of range")
        graph = self.executor.graphs[closure.subgraph]
        if len(closure.arguments) != len(graph.inputs):
            raise ModelError(
                f"subgraph {graph.name!r} has {len(graph.inputs)} inputs, "
                f"but is called with {len(closure.arguments)}"
            )
        values = dict(zip(graph.inputs, closure.arguments, strict=True))
        return _Frame(self.executor.flows[graph], values, bytes_below)


def _constant(tensor: Tensor) -> Any:
    if tensor.stored and tensor.stored.is_description:
        return tensor.stored.raw.tobytes()  # an empty tensor list
    return _protected(constant_output(tensor).value)


def _is_true(condition: Any, node: Node) -> bool:
    if not isinstance(condition, np.ndarray) or condition.dtype.kind not in "biuf":
        raise ModelError("the condition must be a tensor of numbers", at=node)
    if condition.size != 1:
        fault = f"the condition must be one value, found shape {list(condition.shape)}"
        raise ModelError(fault, at=node)
    return bool(condition.item())


def _protected(value: Any) -> Any:
    """Keep a kernel from changing its inputs, and a caller from changing what a kernel keeps."""
    return read_only(value) if isinstance(value, np.ndarray) and value.flags.writeable else value


def _owned(values: Iterable[Any]) -> Iterator[Array]:
    """Arrays that share memory with nothing. Only a program's fresh results are writeable."""
    seen = set()
    for value in map(presented, values):
        if not hasattr(value, "__array__"):
            kind = type(value).__name__
            raise ModelError(f"an output is a {kind}, not a tensor; a kernel must return arrays")
        is_fresh = isinstance(value, np.ndarray) and value.flags.writeable and id(value) not in seen
        is_fresh |= type(value) is StateArray and value.memory is not None
        seen.add(id(value))
        yield value if is_fresh else np.array(value, order="C")
