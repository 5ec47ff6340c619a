"""Running stages and subgraph calls in a loop, so that a model's loops need no stack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opulate.base.errors import ModelError, located
from opulate.base.forking import Lock
from opulate.base.limits import current_limits
from opulate.graph import Model, Node, Tensor
from opulate.graph.infer.constants import constant_output
from opulate.registry import Closure, Invoke
from opulate.registry.dispatch import Evaluator
from opulate.runtime.loop import Turn
from opulate.runtime.program import Program
from opulate.runtime.schedule import Scheduler
from opulate.runtime.select import read_only
from opulate.runtime.shortcut import Shortcut
from opulate.runtime.stage import Stage
from opulate.runtime.stages import Stages
from opulate.runtime.trace import Flow
from opulate.runtime.watch import Watcher
from opulate.schema.dtypes import Array

_BYTES_TO_LIST_A_TENSOR = 128  # each stage lists all that outlive it, which can grow as a square


@dataclass
class _Frame:
    """A call of a subgraph."""

    stage: Stage
    values: dict[Tensor, Any]
    bytes_below: int
    """What the frames that wait for this one hold."""

    def bytes_held(self) -> int:
        return self.bytes_below + _bytes_of(self.values.values())


def _bytes_of(values: Iterable[Any]) -> int:
    return sum([getattr(value, "nbytes", 0) for value in values])


class _Budget:
    """Holds a run of many stages to the limits. A single stage is checked as it is planned."""

    def __init__(self) -> None:
        self.limits = current_limits()
        self.calls = self.planned_bytes = 0
        self.plans: dict[Node | Flow | Turn, int] = {}

    def admit(self, frame: _Frame) -> None:
        stage, outline = frame.stage, frame.stage.outline
        size = stage.buffer_bytes + _BYTES_TO_LIST_A_TENSOR * len(outline.live)
        self.reserve(stage.last_node or outline.flow, size, frame.bytes_held())

    def reserve(self, place: Node | Flow | Turn, size: int, bytes_held: int) -> None:
        """Count the buffers of each program met so far, and the values that are still needed."""
        self.planned_bytes += size - self.plans.get(place, 0)
        self.plans[place] = size
        in_use = self.planned_bytes + bytes_held
        self.limits.check("max_memory_bytes", in_use, "the size in bytes of what the run holds")

    def count_call(self, node: Node, depth: int) -> None:
        self.calls += 1
        limits = self.limits
        if self.calls > limits.max_calls or depth > limits.max_call_depth:
            with located(node):
                limits.check("max_calls", self.calls, "an endless loop? The number of calls")
                limits.check("max_call_depth", depth, "the depth of subgraph calls")


class Executor:
    """Computes one list of tensors from a model's inputs."""

    def __init__(
        self,
        model: Model,
        wanted: Sequence[Tensor],
        scheduler: Scheduler,
        lock: Lock,
        *,
        fuse: bool,
    ) -> None:
        self.wanted = wanted
        graphs = enumerate(model.subgraphs)
        self.flows = [Flow(graph, wanted, is_entry=index == 0) for index, graph in graphs]
        self.stages = Stages(self.flows, scheduler, lock, fuse=fuse)
        self.shortcut: Shortcut | None = None

    def plan(self, inputs: Sequence[Any]) -> None:
        """Plan the first stage now rather than on the first run."""
        _Run(self, None).enter(Closure(0, tuple(inputs)))

    def run(self, inputs: Sequence[Any], watcher: Watcher | None = None) -> list[Any]:
        run = _Run(self, watcher)
        found = run.finish(inputs)
        returned = [_value(tensor, found) for tensor in self.wanted]
        if run.sole_program and not watcher:
            program, taken, results = run.sole_program
            self.shortcut = Shortcut.after(program, inputs, taken, results, returned)
        return returned


class _Run:
    def __init__(self, executor: Executor, watcher: Watcher | None) -> None:
        self.flows, self.stages, self.watcher = executor.flows, executor.stages, watcher
        self.budget = _Budget()
        self.found: dict[Tensor, Any] = {}
        self.entered: set[int] = set()
        self.sole_program: tuple[Program, list[Array], list[Array]] | None = None
        """With its inputs and results, if it is all that has run, and it can run again."""
        self.entry_call: Node | None = None
        """The tail call of the main subgraph, whose outputs are those of the last one to run."""

    def finish(self, inputs: Sequence[Any]) -> dict[Tensor, Any]:
        frame, waiting = self.enter(Closure(0, tuple(inputs))), list[_Frame]()
        while True:
            invoke = self._advance(frame)
            outline, call = frame.stage.outline, frame.stage.last_node
            flow, values = outline.flow, frame.values
            self.found.update(
                {tensor: values[tensor] for tensor in flow.wanted if tensor in values}
            )
            if invoke and call:
                below = frame.bytes_below
                if not invoke.is_tail_call or outline.end < len(flow.graph.nodes):
                    waiting.append(frame)
                    below = frame.bytes_held()
                elif flow.is_entry:
                    self.entry_call = call
                self.budget.count_call(call, len(waiting))
                frame = self.enter(self._after_looping(invoke.closure, call, below), below)
                continue
            results = [] if flow.is_entry else [_value(t, values) for t in flow.graph.outputs]
            if not waiting:
                returned = self.entry_call.outputs if self.entry_call else ()
                return dict(zip(returned, results, strict=False)) | self.found
            frame = waiting.pop()
            call = frame.stage.last_node
            assert call
            if len(results) < len(call.outputs):
                raise ModelError(
                    f"it has {len(call.outputs)} outputs, but gets back {len(results)}", at=call
                )
            self._move_on(frame, call.outputs, [_protected(value) for value in results])

    def enter(self, closure: Closure, bytes_below: int = 0) -> _Frame:
        if not 0 <= closure.subgraph < len(self.flows):
            raise ModelError(f"subgraph index {closure.subgraph} is out of range")
        flow = self.flows[closure.subgraph]
        self.entered.add(closure.subgraph)
        if len(closure.arguments) != len(flow.graph.inputs):
            raise ModelError(
                f"subgraph {flow.graph.name!r} has {len(flow.graph.inputs)} inputs, "
                f"but is called with {len(closure.arguments)}"
            )
        values = dict(zip(flow.graph.inputs, closure.arguments, strict=True))
        stage = self.stages.find(flow, None, values, is_watched=self.watcher is not None)
        return _Frame(stage, values, bytes_below)

    def _after_looping(self, closure: Closure, call: Node, bytes_below: int) -> Closure:
        """If `closure` is a further turn of a loop, the call that follows the turns."""
        while closure.subgraph in self.entered and not self.watcher:
            loop = self.stages.find_loop(self.flows[closure.subgraph], closure.arguments)
            if loop is None:
                break
            budget = self.budget
            size = loop.turn.program.memory.size_at(loop.sizes)
            budget.reserve(loop.turn, size, bytes_below + _bytes_of(closure.arguments))
            closure, calls = loop.run(closure.arguments, budget.limits.max_calls - budget.calls)
            budget.calls += calls - 1
            budget.count_call(call, 0)
        return closure

    def _move_on(self, frame: _Frame, tensors: Sequence[Tensor], results: Sequence[Any]) -> None:
        """Take in the outputs of the stage's last node, and find the stage that follows."""
        stage = frame.stage
        frame.values = values = {tensor: frame.values[tensor] for tensor in stage.outline.live}
        values.update(zip(tensors, results, strict=False))
        frame.stage = self.stages.find(
            stage.outline.flow, stage, values, is_watched=self.watcher is not None
        )

    def _advance(self, frame: _Frame) -> Invoke | None:
        """Run the frame until it ends, or calls a subgraph."""
        while True:
            if frame.stage.unplanned or self.budget.plans:
                self.budget.admit(frame)
            self._run_planned(frame)
            if not frame.stage.unplanned:
                return None
            values = frame.values
            for node, evaluator in frame.stage.unplanned:
                result = _evaluate(node, evaluator, values, self.watcher)
                if isinstance(result, Invoke):
                    return result
                values.update(zip(node.outputs, result, strict=False))
                if result and hasattr(result[0], "nbytes"):
                    self.budget.admit(frame)
            self._move_on(frame, node.outputs, [values[tensor] for tensor in node.outputs])

    def _run_planned(self, frame: _Frame) -> None:
        stage, given, watcher = frame.stage, frame.values, self.watcher
        outline = stage.outline
        if watcher:
            watcher.begin(stage)
        if outline.calls:
            frame.values = {new: given[old] for new, old in outline.passed_on}
            self.budget.calls += len(outline.calls)
            self.entry_call = outline.entry_call or self.entry_call
        values = frame.values
        if outline.program:
            watch = partial(watcher.step, stage) if watcher else None
            taken = [given[tensor] for tensor in outline.inputs]
            results = outline.program.run(taken, stage.sizes, watch)
            if outline.program.can_run_again and not self.budget.plans:
                self.sole_program = outline.program, taken, results
            # Only the run's last results stay writeable, to be handed over as they are.
            for tensor, position in outline.outputs:
                values[tensor] = (
                    _protected(results[position]) if stage.unplanned else results[position]
                )
        values.update(stage.constants)
        if outline.left_behind:
            self.found.update({tensor: values[tensor] for tensor in outline.left_behind})


def _value(tensor: Tensor, values: dict[Tensor, Any]) -> Any:
    return values[tensor] if tensor in values else constant_output(tensor).value


def _evaluate(
    node: Node, evaluator: Evaluator, values: dict[Tensor, Any], watcher: Watcher | None
) -> list[Any] | Invoke:
    operands = zip(node.inputs, evaluator.site.inputs, strict=True)
    inputs = [values.get(tensor, spec.value) for tensor, spec in operands]
    result = watcher.unplanned(node, evaluator, inputs) if watcher else evaluator(inputs)
    if isinstance(result, Invoke) or (result and isinstance(result[0], Closure)):
        # The rule has passed this stage's shapes, and has no result's shape to add.
        evaluator.has_rule = False
        return result
    return [_protected(value) for value in result]


def _protected(value: Any) -> Any:
    """Keep a kernel from changing its inputs, and a caller from changing what a kernel keeps."""
    return read_only(value) if isinstance(value, np.ndarray) and value.flags.writeable else value
