"""Checking and converting the arrays that a caller gives."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import InputError, ModelError
from opulate.graph.weights.storage import as_storable
from opulate.registry import TensorSpec
from opulate.runtime.arena import StateArray
from opulate.schema.dtypes import OBJECT, Array, DType, Shape

Feeds: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array


def bind_inputs(expected: Mapping[str, TensorSpec], feeds: Feeds) -> list[Array]:
    """Arrays of the expected types, in input order. They may be the caller's own."""
    is_listed = type(feeds) is list and len(feeds) == len(expected)
    values = feeds if is_listed else in_order(expected, feeds)
    return [
        x
        if type(x) is np.ndarray
        and x.dtype is spec.dtype is not OBJECT
        and (x.shape == spec.shape or fits(x.shape, spec.shape))
        else _convert(name, spec, x)
        for x, (name, spec) in zip(values, expected.items())  # noqa: B905 (a keyword is slow)
    ]


def in_order(expected: Mapping[str, TensorSpec], feeds: Feeds) -> Sequence[Any]:
    if isinstance(feeds, dict | Mapping):  # the first is quicker to ask
        if feeds.keys() == expected.keys():
            return [feeds[name] for name in expected]
        faults = [f"input {name!r} is missing" for name in expected if name not in feeds]
        faults += [f"there is no input {name!r}" for name in feeds if name not in expected]
        fault = ", ".join(faults)
    elif isinstance(feeds, np.ndarray | list | tuple):
        values = [feeds] if isinstance(feeds, np.ndarray) else feeds
        if len(values) == len(expected):
            return values
        fault = f"expected {len(expected)} inputs, found {len(values)}"
    else:
        fault = f"expected a dict or a list of inputs, found {type(feeds).__name__}"
    takes = ", ".join(f"{name!r} {spec}" for name, spec in expected.items())
    raise InputError(f"{fault}; the model takes {takes or 'no inputs'}")


def _convert(name: str, spec: TensorSpec, value: Any) -> Array:
    def refuse(found: str) -> InputError:
        return InputError(
            f"input {name!r}: expected {spec.dtype} of shape {spec.shape}, found {found}"
        )

    if type(value) is StateArray and fits(value.shape, spec.shape) and value.dtype == spec.dtype:
        return value
    try:
        array = as_storable(value) if spec.dtype == OBJECT else np.asarray(value)
    except (ValueError, TypeError, ModelError):
        raise refuse(reprlib.repr(value)) from None
    is_string = array.dtype.kind in "OSU"
    if is_string != (spec.dtype == OBJECT) or array.dtype.kind in "mMV":
        raise refuse(str(array.dtype) if isinstance(value, np.ndarray) else reprlib.repr(value))
    if array.size == 1 and array.ndim <= 1 and spec.shape in ((), (1,)):
        array = array.reshape(spec.shape)  # files give a single number either shape
    # A string tensor's declared shape may be its size in bytes.
    if not is_string and not fits(array.shape, spec.shape):
        raise refuse(f"shape {array.shape}{_layout_hint(array.shape, spec.shape)}")
    if array.dtype != spec.dtype:
        with np.errstate(all="ignore"):
            if loss := _loss(array, spec.dtype):
                raise refuse(f"{array.dtype} {loss}")
            array = array.astype(spec.dtype)
    return array


@lru_cache(maxsize=256)
def fits(shape: Shape, pattern: Shape) -> bool:
    return shape == pattern or (
        len(shape) == len(pattern)
        and all(p in (-1, n) for n, p in zip(shape, pattern, strict=True))
    )


def _layout_hint(shape: Shape, pattern: Shape) -> str:
    if len(shape) == 4:
        for given, wanted, order in ("NCHW", "NHWC", (0, 2, 3, 1)), ("NHWC", "NCHW", (0, 3, 1, 2)):
            if fits(tuple(shape[axis] for axis in order), pattern):
                return f"; it looks like {given} given for {wanted}: try x.transpose{order}"
    return "; it lacks the batch axis: try x[None]" if fits((1, *shape), pattern) else ""


def _loss(array: Array, dtype: DType) -> str | None:
    """The loss that converting would cause, beyond a float's last digits."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        return "whose imaginary part would be lost"
    converted = array.astype(dtype)
    lost = np.isinf(converted) & np.isfinite(array) if dtype.kind in "fc" else converted != array
    return f"with {array[lost].flat[0]}, which does not fit" if lost.any() else None
