"""`Session`: a model made ready to run."""

from __future__ import annotations

import numbers
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from opulate.base.collector import collector_paused
from opulate.base.cores import usable_cores
from opulate.base.errors import (
    InputError,
    OpulateError,
    located,
    out_of_memory,
    printable,
)
from opulate.base.files import Source
from opulate.base.forking import Lock
from opulate.base.limits import IN_FORCE, Limits
from opulate.graph import Model, Node, Tensor
from opulate.graph.control.raising import raised
from opulate.graph.edit.expansion import lowered
from opulate.graph.edit.overflow import explained, with_overflow_checks
from opulate.graph.gradients import with_forward_epsilons
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import declared_spec
from opulate.graph.model import as_model
from opulate.graph.names import look_up, unique_names
from opulate.graph.validate import require_known_fields
from opulate.graph.variables import refuse_training
from opulate.registry import TensorSpec, load_plugin
from opulate.registry.plugins import requested_plugins
from opulate.runtime.compile import Compiler
from opulate.runtime.executor import Executor
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.runtime.listing import listing
from opulate.runtime.profile import StepProfile, Stopwatch, by_own_nodes
from opulate.runtime.providers import leaves_a_choice, providers_for, require_kernels, runs_lowered
from opulate.runtime.state import CarriedState, Carry
from opulate.runtime.watch import (
    Inspector,
    NodeCallback,
    first_not_finite,
)
from opulate.schema.dtypes import Array

Precision: TypeAlias = Literal["float32", "float16"]

MAX_THREADS = 256
_MAX_DEFAULT_THREADS = 8


class Session:
    """A model made ready to run. Later edits to the model do not reach it.

    `backend` is "auto", "numpy", "jit" or a plugin's provider. `threads` defaults to the cores
    that this process may use, up to 8, and `limits` to those that the model was loaded with.
    A `precision` of "float16" rounds as a phone does with float16 enabled, which is slow.
    `carry` names outputs that feed inputs on the next run, or is "auto" for a key/value cache.
    Any number of threads may call `run` at once.
    """

    @collector_paused()
    def __init__(
        self,
        model: Model | Source,
        backend: str = "auto",
        threads: int | None = None,
        *,
        limits: Limits | None = None,
        precision: Precision = "float32",
        carry: Carry = None,
    ) -> None:
        model = as_model(model)
        if precision not in get_args(Precision):
            raise InputError(f"precision must be 'float32' or 'float16', not {precision!r}")
        self._model = model.copy()
        self._model.limits = limits or model.limits
        self._model.validate()
        self._model = with_forward_epsilons(self._model)
        require_known_fields(self._model)
        self._originals = dict(zip(self._model.nodes, model.nodes, strict=True))
        self._arguments = {
            "backend": backend,
            "threads": threads,
            "precision": precision,
            "carry": carry,
        }
        self._compiler = Compiler(
            Constants(model.version),
            providers_for(backend),
            _checked_threads(threads),
            limits_blas=threads is not None,
            may_fall_back=leaves_a_choice(backend),
        )
        self._lock = Lock()
        self._executors: OrderedDict[object, Executor] = OrderedDict()
        inputs, outputs = self._model.inputs, self._model.outputs
        self._outputs = dict(zip(unique_names(outputs, "output"), outputs, strict=True))
        with _Running(self._model):
            providers = self._compiler.providers
            self._admit()
            require_kernels(self._model.nodes, providers)
            # Watching a run takes the model node for node, where each has a kernel of its own.
            self._watched, checks = with_overflow_checks(self._model)
            if precision == "float16":
                self._round_to_float16()
            self._shown = dict(self._originals)
            self._lowered, found = lowered(self._watched, lambda n: runs_lowered(n, providers))
            self._credit(checks)
            self._credit(found.origins)
            specs = map(declared_spec, inputs)
            self._inputs = dict(zip(unique_names(inputs, "input"), specs, strict=True))
            self._state = CarriedState(self._model, self._inputs, carry)
            self._plain = self._new_executor(tuple(self._outputs.values()), fuse=True)
            self._plan_if_static(self._inputs)

    @property
    def backend(self) -> str:
        """The provider that is asked first."""
        return self._compiler.providers[0].name

    @property
    def threads(self) -> int:
        return self._compiler.threads

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """The inputs that `run` takes, by key. -1 is any extent."""
        return dict(self._inputs)

    @property
    def output_names(self) -> list[str]:
        """The keys of what `run` returns. Repeated and absent names are made distinct."""
        return list(self._outputs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of what a streaming model carries into its next run, by the input's key."""
        return {name: np.array(values) for name, values in self._state.values().items()}

    def reset_state(self) -> None:
        """Start a new stream."""
        self._state.reset()

    def run(
        self,
        inputs: Feeds,
        *,
        outputs: Sequence[str] | None = None,
        on_node: NodeCallback | None = None,
        check_finite: bool = False,
    ) -> dict[str, Array]:
        """Run on a dict of arrays, or on a list in input order. The results are the caller's own.

        `outputs` names the tensors to return in place of the model's, intermediate ones included.
        `on_node(node, outputs)` is called after each node, and may return arrays to replace them.
        `check_finite` stops at the first NaN or infinity. Either one turns fusion off.
        If a streaming model's state is left out of `inputs`, the session carries it.
        """
        if self._state.is_left_out(inputs):
            watched = partial(self.run, on_node=on_node, check_finite=check_finite)
            return self._state.advance(watched, inputs, outputs)
        inspector = None
        if on_node or check_finite:
            inspector = Inspector(self._shown, on_node, check_finite)
        with _Running(self._model):
            wanted = self._outputs if outputs is None else self._find(outputs)
            values = bind_inputs(self._inputs, inputs)
            if check_finite:
                for name, value in zip(self._inputs, values, strict=True):
                    if fault := first_not_finite(value):
                        raise InputError(f"input {name!r} has {fault}")
            is_plain = outputs is None and inspector is None
            executor = self._plain if is_plain else self._executor(wanted, fuse=inspector is None)
            return dict(zip(wanted, executor.run(values, inspector)))  # noqa: B905 (it is slow)

    def profile(self, inputs: Feeds, *, runs: int = 10) -> list[StepProfile]:
        """Time each step over `runs` runs, after one to warm up."""
        if runs < 1:
            raise InputError(f"runs must be at least 1, found {runs}")
        stopwatch = Stopwatch(self._originals)
        with _Running(self._model):
            values = bind_inputs(self._inputs, self._state.completed(inputs))
            self._plain.run(values, Stopwatch(self._originals))
            for _ in range(runs):
                self._plain.run(values, stopwatch)
        return by_own_nodes(stopwatch.steps.values())

    def explain(self, inputs: Feeds) -> str:
        """The plans that a run on `inputs` goes through, as text whose form may change."""
        with _Running(self._model):
            values = bind_inputs(self._inputs, self._state.completed(inputs))
            partitions = self._plain.partitions(values)
        parts = []
        for partition in partitions:
            parts += [listing(partition.program.plan)] if partition.program else []
            parts += [f"barrier: {partition.barrier}"] if partition.barrier else []
        return "\n\n".join(parts)

    def _admit(self) -> None:
        refuse_training(self._model, "a Session does not run")

    def _plan_for(self, inputs: Mapping[str, TensorSpec]) -> None:
        with _Running(self._model):
            self._plan_if_static(inputs)

    def _round_to_float16(self) -> None:
        from opulate.runtime.precision import float16_nodes, rounding  # it imports many operators

        self._watched, origins = rounding(self._watched, float16_nodes(self._model))
        self._credit(origins)

    def _credit(self, origins: Mapping[Node, Node]) -> None:
        """Have the session's own nodes count as the user's nodes that they come from."""
        self._originals |= {new: self._originals[old] for new, old in origins.items()}

    def _plan_if_static(self, inputs: Mapping[str, TensorSpec]) -> None:
        """Plan now where shapes allow, so that faults show early and the first run is quick."""
        if any(-1 in spec.shape for spec in inputs.values()):
            return
        for name, spec in inputs.items():
            with located(f"input {name!r}"):
                self._model.limits.check_tensor(spec.shape, spec.dtype.itemsize)
        blanks = [np.broadcast_to(np.zeros((), s.dtype), s.shape) for s in inputs.values()]
        self._plain.plan(blanks)

    def _executor(self, wanted: Mapping[str, Tensor], *, fuse: bool) -> Executor:
        with self._lock:
            key = tuple(wanted.values()), fuse
            executor = self._executors.pop(key, None) or self._new_executor(*key)
            self._executors[key] = executor
            if len(self._executors) > self._model.limits.max_plans:
                self._executors.popitem(last=False)
            return executor

    def _new_executor(self, wanted: Sequence[Tensor], fuse: bool) -> Executor:
        """Unless it may `fuse`, it runs the file's own nodes, tail calls included."""
        model = self._lowered if fuse else self._watched
        if fuse and (structured := raised(model, wanted)):
            model, origins = structured
            self._credit(origins)
        return Executor(model, wanted, self._compiler, self._lock, fuse=fuse)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self._model.tensors_by_name()

    def _find(self, names: Sequence[str]) -> dict[str, Tensor]:
        names = [names] if isinstance(names, str) else names
        return {name: look_up(name, self._tensors, "tensor") for name in names}

    def __reduce__(self) -> tuple[Callable[..., Session], tuple[Any, ...]]:
        return _restore, (requested_plugins(), type(self), self._model, self._arguments)

    def __repr__(self) -> str:
        return f"Session({self._model!r}, backend={self.backend!r}, threads={self.threads})"


class PureSession(Session):
    """Runs optimisers and assignments too, as functions that only return the new values."""

    def run_into(self, inputs: Feeds, into: Sequence[Array | None]) -> list[Array]:
        """As `run`, but an output may be written to its array in `into`, which has its form."""
        with _Running(self._model):
            return self._plain.run(bind_inputs(self._inputs, inputs), None, into)

    def _admit(self) -> None:
        pass


class _Running:
    """Puts a model's limits in force for a block, and says in its errors which file it is about.

    A class, since a generator would take as long as a small model's whole run.
    """

    __slots__ = ("model", "token")

    def __init__(self, model: Model) -> None:
        self.model = model

    def __enter__(self) -> None:
        self.token = IN_FORCE.set(self.model.limits)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        IN_FORCE.reset(self.token)
        if isinstance(error, MemoryError):
            found: OpulateError = out_of_memory("running", error)
        elif isinstance(error, OpulateError):
            found = explained(error)
        else:
            return
        found.locate(printable(self.model.source))
        if found is not error:
            raise found from None


def _restore(
    plugins: Sequence[str], kind: type[Session], model: Model, arguments: dict[str, Any]
) -> Session:
    for plugin in plugins:
        load_plugin(plugin)
    return kind(model, **arguments)


def _checked_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), _MAX_DEFAULT_THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)
