"""`SavedPlans`: partitions in the disk cache, so that a later process need not plan them.

An entry is a pickle. It names the model's nodes and tensors by number, and has the call that made
each constant in place of its elements (`base/origins.py`). A plan that holds any other array of
more than a few numbers is not saved.
"""

from __future__ import annotations

import bisect
import copyreg
import ctypes
import hashlib
import io
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opulate.base.limits import current_limits
from opulate.base.origins import Origins
from opulate.graph import Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode
from opulate.kernels.jit import cache as disk
from opulate.kernels.jit.target import current_target
from opulate.registry.table import has_plugins
from opulate.runtime.compile import Compiler
from opulate.schema.dtypes import Array

_MOST_INTEGERS, _MOST_REALS = 32, 4
"""In an array that is saved as it is, such as a shape or a scale."""
_MOST_ENTRIES = 4
"""For one signature. Their guards tell them apart."""
_LEAST_NODES = 32
_BYTES_PER_NODE = 1 << 19
"""Hashing so many bytes of weights takes as long as planning a node."""


class SavedPlans:
    """The entries for computing `wanted` from `graphs`. Any fault in one only costs time."""

    def __init__(
        self, graphs: Sequence[Subgraph], wanted: Sequence[Tensor], compiler: Compiler
    ) -> None:
        self._graphs, self._wanted, self._compiler = graphs, wanted, compiler

    def key(self, *signature: object) -> bytes | None:
        """The key to the plans for `signature`, or None if such plans are not kept."""
        compiler = self._compiler
        if not compiler.is_native or has_plugins() or not self._digest:
            return None
        settings = compiler.threads, compiler.limits_blas, current_limits(), current_target()
        file = io.BytesIO()
        _Pickler(file, self._numbers(), []).dump((signature, repr(settings)))
        return self._digest + file.getvalue()

    def load(self, key: bytes, fits: Callable[[Any], bool]) -> tuple[Any, Any] | None:
        """The first entry whose head `fits`, and its body."""
        for entry in filter(None, map(disk.fetch, _names(key))):
            with suppress(Exception):
                reader = _Unpickler(io.BytesIO(entry), self._shared())
                if fits(head := reader.load()):
                    return head, reader.load()
        return None

    def save(self, key: bytes, head: object, body: object, origins: Origins) -> None:
        file = io.BytesIO()
        writer = _Pickler(file, self._numbers(), origins)
        with suppress(pickle.PicklingError, AttributeError, RecursionError):
            writer.dump(head)
            writer.dump(body)
            disk.store(min(_names(key), key=disk.last_use), file.getvalue())

    @cached_property
    def _parts(self) -> tuple[list[Subgraph], list[Node], list[Tensor]]:
        graphs, nodes = list(self._graphs), list[Node]()
        for graph in graphs:  # which grows
            nodes += graph.nodes
            graphs += (r for n in graph.nodes if isinstance(n, ControlNode) for r in n.regions)
        owners: list[Subgraph | Node] = [*graphs, *nodes]
        lists = (tensors for x in owners for tensors in (x.inputs, x.outputs))
        return graphs, nodes, list(dict.fromkeys(itertools.chain(*lists, self._wanted)))

    @cached_property
    def _digest(self) -> bytes | None:
        """Any weight may shape a plan. None if hashing them would take longer than planning."""
        _, nodes, tensors = self._parts
        size = sum(tensor.stored.raw.size for tensor in tensors if tensor.stored)
        if len(nodes) < _LEAST_NODES + size // _BYTES_PER_NODE:
            return None
        digest, rest = hashlib.sha256(), io.BytesIO()
        writer = pickle.Pickler(rest, 5, buffer_callback=lambda data: digest.update(data.raw()))
        writer.dispatch_table = copyreg.dispatch_table | {Tensor: _for_hashing}
        writer.dump((self._graphs, self._wanted, self._compiler.constants.version, np.__version__))
        return digest.digest() + hashlib.sha256(rest.getbuffer()).digest()

    def _shared(self) -> list[object]:
        """The objects that an entry refers to, and that the process which reads it has too."""
        compiler, (graphs, nodes, tensors) = self._compiler, self._parts
        own = compiler, compiler.constants, compiler.packed, *compiler.providers
        return [*graphs, *nodes, *tensors, *(node.params for node in nodes), *own]

    def _numbers(self) -> dict[int, int]:
        return {id(shared): number for number, shared in enumerate(self._shared())}


def _for_hashing(tensor: Tensor) -> tuple[Any, ...]:
    """Pickling thousands of quantisation entries one by one would be slow."""
    entries = tensor.quant and np.fromiter(itertools.chain(*tensor.quant), float)
    return Tensor, (), vars(tensor) | {"quant": entries, "_graph": None}


def _names(key: bytes) -> list[str]:
    return [disk.name_of(key + bytes([number]), "plan") for number in range(_MOST_ENTRIES)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        is_shared = (module, name) == (__name__, _shared.__name__)
        return self._shared.__getitem__ if is_shared else super().find_class(module, name)


def _shared(number: int) -> object:
    """Stands for the reader's own object of that number."""
    raise pickle.UnpicklingError("an entry has to be read for its model")


class _Result:
    """Is pickled as a call, and so read back as the result of that."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call, ()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int], origins: Origins) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers, self._paths = numbers, dict[int, tuple[Any, ...]]()
        self._arrays: list[tuple[int, Array]] = []
        for result, call in origins:
            self._note(result, (_Result(call),))
        self._arrays.sort(key=lambda entry: (entry[0], entry[1].nbytes))

    def _note(self, part: Any, path: tuple[Any, ...]) -> None:
        if id(part) in self._paths or id(part) in self._numbers:
            return
        self._paths[id(part)] = path
        if isinstance(part, np.ndarray) and part.flags.c_contiguous:
            self._arrays.append((part.ctypes.data, part))
        for step, inner in _members(part):
            self._note(inner, (*path, step))

    def reducer_override(self, value: Any) -> Any:
        if (number := self._numbers.get(id(value))) is not None:
            return _shared, (number,)
        if isinstance(value, type | np.dtype):
            return NotImplemented
        if path := self._paths.get(id(value)):
            return _member, path
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            return self._as_view(value)
        return NotImplemented

    def _as_view(self, array: Array) -> Any:
        low, high = byte_bounds(array)
        if at := bisect.bisect_right(self._arrays, low, key=lambda entry: entry[0]):
            start, whole = self._arrays[at - 1]
            if high <= start + whole.nbytes:
                offset = array.ctypes.data - start
                return np.ndarray, (array.shape, array.dtype, whole, offset, array.strides)
        most = _MOST_REALS if array.dtype.kind == "f" else _MOST_INTEGERS
        if high - low > most * array.itemsize:
            raise pickle.PicklingError(f"an array of shape {array.shape} may hold weights")
        # A plan counts on the array's strides, which a plain copy would not keep.
        raw = bytearray(ctypes.string_at(low, high - low))
        return np.ndarray, (array.shape, array.dtype, raw, array.ctypes.data - low, array.strides)


def _members(value: Any) -> Iterator[tuple[Any, object]]:
    if isinstance(value, tuple | list):
        yield from enumerate(value)
    elif isinstance(value, dict):
        yield from value.items()
    elif not callable(value):
        yield from getattr(value, "__dict__", {}).items()


def _member(value: Any, *path: Any) -> Any:
    for step in path:
        value = value[step] if isinstance(value, tuple | list | dict) else getattr(value, step)
    return value
