"""`Trainer`: a training graph, and the present values of its variables."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from opulate.base.errors import InputError, KernelError, ModelError, UnsupportedError, in_file
from opulate.base.files import Source
from opulate.graph import Model, Tensor
from opulate.graph.infer.inference import declared_spec
from opulate.graph.model import as_model
from opulate.graph.names import unique_names
from opulate.graph.variables import variables, writers
from opulate.registry import TensorSpec
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.runtime.session import PureSession
from opulate.schema.dtypes import FLOAT32, INT32, Array, computed_as
from opulate.training.parts import find_loss, find_predictions, forward_part
from opulate.training.step import as_inputs, step_function

_KEY = "opulate/random_key"
"""A stored tensor that no node reads: the seed, and the number of steps that have used it."""


class Trainer:
    """Runs a training graph. It works on a copy, and takes one call at a time.

    `backend` and `threads` are as for `Session`. `loss` and `outputs` name the loss and the
    predictions, where they are not found. `seed` is for Dropout, in place of a checkpoint's or 0.
    """

    def __init__(
        self,
        model: Model | Source,
        backend: str = "auto",
        threads: int | None = None,
        *,
        loss: str | None = None,
        outputs: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        model = as_model(model)
        if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**31):
            raise InputError(f"seed must be a whole number from 0 up to 2**31, not {seed!r}")
        self._model = model = model.copy()
        model.validate()
        self._arguments = backend, threads
        self._spare: Sequence[Array | None] = ()
        with in_file(model.source):
            if not writers(model):
                raise ModelError("it has no optimiser or Assign node to train; run it in a Session")
            if len(model.subgraphs) > 1:
                raise UnsupportedError("a training graph cannot have control flow")
            self._loss = find_loss(model) if loss is None else model.tensor(loss)
            names = [outputs] if isinstance(outputs, str) else outputs or ()
            self._outputs = [model.tensor(name) for name in names]
            self._variables = variables(model)
            self._values = {tensor: self._stored(tensor) for tensor in self._variables}
            self._key = self._stored_key() if seed is None else np.array([seed, 0], INT32)
            specs = map(declared_spec, model.inputs)
            self._inputs = dict(zip(unique_names(model.inputs, "input"), specs, strict=True))
            self._compile()

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """What `step` takes, by key."""
        return dict(self._inputs)

    @property
    def learning_rate(self) -> float | None:
        """The first optimiser's rate; None if the graph computes it. Setting it sets them all."""
        value = next(map(self._values.get, self._rates()), None)
        return None if value is None else float(str(value.flat[0]))

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if not isinstance(rate, numbers.Real) or not 0 <= rate <= np.finfo(FLOAT32).max:
            raise InputError(f"the learning rate must be a number from 0 up, not {rate!r}")
        if not self._rates():
            raise InputError("the model has no optimiser, and so no learning rate")
        if not self._rates_are_private:
            own = Tensor.constant(np.float32(rate), "learning_rate")
            for node in self._model.nodes:
                if (at := node.params.learning_rate_input) is not None:
                    node.inputs[at] = own
            self._compile()
        for tensor in self._rates():
            self._values[tensor] = np.full(tensor.shape, rate, FLOAT32)

    def step(self, inputs: Feeds) -> float:
        """Train on one batch, and return its loss from before the update.

        If the loss or a variable would not be finite, the error names the first node at fault.
        A step that fails changes nothing.
        """
        batch = bind_inputs(self._inputs, inputs)
        feeds = [*batch, *(self._values[tensor] for tensor in self._state), self._key]
        losses, check, *values = self._session.run_into(feeds, self._spare)
        loss = float(losses.item() if losses.size == 1 else losses.mean())
        if not math.isfinite(loss) or not (
            math.isfinite(check.item()) or all(np.isfinite(value).all() for value in values)
        ):
            self._session.run(feeds, check_finite=True)
            raise KernelError(f"the step gives values that are not finite; its loss is {loss}")
        # Fresh memory for every weight would cost as much as the optimiser does.
        old = map(self._values.__getitem__, self._variables)
        self._spare = [None, None, *map(_if_alike, old, values)]
        self._values = self._values | dict(zip(self._variables, values, strict=True))
        self._key = self._key + np.array([0, 1], INT32)
        return loss

    def predict(self, inputs: Feeds) -> dict[str, Array]:
        """Run the network in evaluation mode, as `Session.run` would. Labels may be left out."""
        session, names, state = self._predictor
        if isinstance(inputs, Mapping):
            inputs = {k: v for k, v in inputs.items() if k in names or k not in self._inputs}
        elif isinstance(inputs, list | tuple) and len(inputs) == len(self._inputs):
            inputs = [x for name, x in zip(self._inputs, inputs, strict=True) if name in names]
        batch = bind_inputs({name: self._inputs[name] for name in names}, inputs)
        return session.run([*batch, *(self._values[tensor] for tensor in state)])

    def model(self) -> Model:
        """The training graph with its present state. A new `Trainer` goes on from it exactly."""
        return self._snapshot()[0]

    def inference_model(self, *, allow_device_faults: bool = False) -> Model:
        """The trained network alone, optimised and made fit for the official runtime."""
        from opulate.converter.diagnose import fix
        from opulate.converter.pipeline import optimize

        model, twins = self._snapshot()
        network = forward_part(model, [twins[y] for y in self._predictions()])
        return fix(optimize(network), allow_device_faults=allow_device_faults)

    def _rates(self) -> list[Tensor]:
        places = ((node, node.params.learning_rate_input) for node in self._model.nodes)
        return list(dict.fromkeys(node.inputs[at] for node, at in places if at is not None))

    def _compile(self) -> None:
        rates = self._rates()
        self._values |= {
            x: self._stored(x) for x in rates if x.is_constant and x not in self._values
        }
        others = {
            x
            for node in self._model.nodes
            for at, x in enumerate(node.inputs)
            if at != node.params.learning_rate_input
        }
        self._rates_are_private = all(x.is_constant and x not in others for x in rates)
        model, twins = self._copy()
        self._state = [tensor for tensor in self._values if tensor in twins]
        state, key = [twins[tensor] for tensor in self._state], Tensor(_KEY, (2,), INT32)
        self._is_random = step_function(model, twins[self._loss], state, key)
        self._session = PureSession(model, *self._arguments)
        self._spare = ()

    def _predictions(self) -> list[Tensor]:
        with in_file(self._model.source):
            return self._outputs or find_predictions(self._model, self._loss)

    @cached_property
    def _predictor(self) -> tuple[PureSession, list[str], list[Tensor]]:
        """The predicting session, the keys of the inputs that it reads, and the state it reads."""
        model, twins = self._copy()
        keys = dict(zip(model.inputs, self._inputs, strict=True))
        forward_part(model, [twins[y] for y in self._predictions()])
        names, read = [keys[x] for x in model.inputs], set(model.tensors)
        state = [tensor for tensor in self._state if twins[tensor] in read]
        as_inputs(model, [twins[tensor] for tensor in state])
        return PureSession(model, *self._arguments), names, state

    def _copy(self) -> tuple[Model, dict[Tensor, Tensor]]:
        model = self._model.copy()
        return model, dict(zip(self._model.tensors, model.tensors, strict=True))

    def _snapshot(self) -> tuple[Model, dict[Tensor, Tensor]]:
        model, twins = self._copy()
        for tensor in self._state:
            if not np.array_equal(value := self._values[tensor], self._stored(tensor)):
                twin = twins[tensor]
                if twin.dtype != value.dtype:  # narrow weights would lose the small updates
                    twin.stored, twin.quant = None, ()
                twin.data = value
        if self._is_random:
            kept = [tensor for tensor in model._unused_tensors if tensor.name != _KEY]
            model._unused_tensors = [*kept, Tensor.constant(self._key, _KEY)]
        return model, twins

    def _stored(self, tensor: Tensor) -> Array:
        is_plain = tensor.dtype.kind == "f" and (data := tensor.data) is not None
        values = data if is_plain and data is not None else self._model.real_values(tensor)
        return np.array(values, computed_as(values.dtype))

    def _stored_key(self) -> Array:
        for tensor in self._model._unused_tensors:
            if (tensor.name, tensor.shape, tensor.dtype) == (_KEY, (2,), INT32) and tensor.stored:
                return np.array(tensor.data)
        return np.zeros(2, INT32)

    def __copy__(self) -> Trainer:
        """Two trainers cannot share values, since a step writes over older ones."""
        twin = object.__new__(type(self))
        values = {tensor: value.copy() for tensor, value in self._values.items()}
        vars(twin).update(vars(self), _values=values, _spare=())
        return twin

    def __repr__(self) -> str:
        return f"Trainer({self._model!r}, learning_rate={self.learning_rate})"


def _if_alike(old: Array, new: Array) -> Array | None:
    return old if (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable else None
