"""`check_operator`: one call that tests an operator on every backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opulate.graph import Model, Node, Tensor, load
from opulate.graph.difference import measure
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference, declared_spec
from opulate.graph.weights.storage import as_storable
from opulate.registry import TensorSpec
from opulate.registry.dispatch import Evaluator
from opulate.registry.plugins import discover
from opulate.registry.register import NUMPY, PROVIDERS
from opulate.runtime.session import PureSession
from opulate.runtime.watch import presented
from opulate.schema.dtypes import Array, computed_as

constant = Tensor.constant


def check_operator(
    op: str,
    /,
    *inputs: Any,
    attrs: Mapping[str, Any] | None = None,
    outputs: int = 1,
    expected: Any = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    backends: Sequence[str] | None = None,
    **more_attrs: Any,
) -> Any:
    """Run `op` as a model of one node. Return its output, or a list if `outputs` is not 1.

    Each input is a value given at run time, or a `constant(value)`. Attributes are keywords, or
    go in `attrs` if a name clashes. An `AssertionError` says that

    - the parameters do not survive being saved and loaded;
    - the result differs from `expected`, in shape, kind of number or value;
    - a prepare step disagrees with the kernel that it stands in for; or
    - one of `backends`, by default all that are available, disagrees with the numpy kernel.

    What a user would meet stays an `OpulateError`: a refused attribute or input, or a kernel that
    breaks its shape rule. Floats match within `atol + rtol * abs(wanted)`, other types exactly.
    """
    feeds = [as_storable(value) for value in inputs if not isinstance(value, Tensor)]
    model = _one_node_model(op, inputs, {**(attrs or {}), **more_attrs}, outputs)
    model = _round_trip(model)
    results = _run(model, feeds, NUMPY)
    if expected is not None:
        wanted = [expected] if outputs == 1 else expected
        _compare(results, wanted, rtol, atol, f"{op} differs from what is expected")
    if not (model.nodes[0].params.is_foldable or model.nodes[0].params.variable_inputs):
        return results[0] if outputs == 1 else results  # no two runs need agree
    _compare(results, _run_bare(model, feeds), rtol, atol, f"{op} prepared differs from its kernel")
    for backend in _available_backends() if backends is None else backends:
        if backend != NUMPY:
            found = _run(model, feeds, backend)
            _compare(found, results, rtol, atol, f"{op} on {backend} differs from numpy")
    return results[0] if outputs == 1 else results


def _one_node_model(op: str, inputs: Sequence[Any], attrs: Mapping[str, Any], count: int) -> Model:
    def placeholder(position: int, value: Array) -> Tensor:
        return Tensor(f"in{position}", value.shape, value.dtype)

    operands = [
        value if isinstance(value, Tensor) else placeholder(position, as_storable(value))
        for position, value in enumerate(inputs)
    ]
    results = [Tensor(f"out{position}") for position in range(count)]
    fed = [operand for operand, value in zip(operands, inputs, strict=True) if operand is not value]
    return Model(fed, results, [Node(op, operands, results, attrs, name="node")])


def _round_trip(model: Model) -> Model:
    data = model.to_bytes()
    loaded = load(data)
    before, after = model.nodes[0], loaded.nodes[0]
    # By repr, because NaN equals nothing and arrays have no truth value.
    if repr(after.params) != repr(before.params) or loaded.to_bytes() != data:
        raise AssertionError(f"{before.params!r} is saved, but {after.params!r} is loaded")
    return loaded


def _run(model: Model, feeds: Sequence[Array], backend: str) -> list[Array]:
    return list(PureSession(model, backend).run(feeds).values())


def _run_bare(model: Model, feeds: Sequence[Array]) -> list[Any]:
    """The kernel's own results, with no prepare step in its place."""
    specs = {
        tensor: declared_spec(tensor).with_value(value.astype(computed_as(value.dtype)))
        for tensor, value in zip(model.inputs, feeds, strict=True)
    }
    site = Inference(Constants(model.version), specs).site(model.nodes[0])
    with np.errstate(all="ignore"):
        results = Evaluator(site)([spec.value for spec in site.inputs])
    assert isinstance(results, list)
    return list(map(presented, results))


def _available_backends() -> list[str]:
    discover()
    return [name for name, entry in PROVIDERS.entries.items() if not entry.value.why_unavailable()]


def _compare(
    found: Sequence[Array], wanted: Sequence[Any], rtol: float, atol: float, fault: str
) -> None:
    if len(found) != len(wanted):
        raise AssertionError(f"{fault}: there are {len(found)} outputs, not {len(wanted)}")
    for position, (got, want) in enumerate(zip(found, map(as_storable, wanted), strict=True)):
        place = f"{fault}, in output {position}"
        if got.shape != want.shape or _kind(got) != _kind(want):
            raise AssertionError(f"{place}: {TensorSpec.of(got)}, not {TensorSpec.of(want)}")
        is_float = got.dtype.kind in "fc"
        bounds = np.asarray(atol + rtol * np.abs(want), np.float64) if is_float else None
        difference = measure(want, got, bounds)
        if difference.exceeds(1, must_be_exact=not is_float):
            raise AssertionError(
                f"{place}: off by {difference.max_error:.3g}\n{got!r}\nis not\n{want!r}"
            )


def _kind(array: Array) -> str:
    return array.dtype.kind.replace("u", "i")
