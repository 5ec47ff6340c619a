"""Walking a TFLite model: each operator goes to its rule, and every refusal is collected."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from opulate.base.dims import is_static
from opulate.base.errors import (
    ConversionError,
    FormatError,
    OpulateError,
    located,
)
from opulate.converter import emit
from opulate.converter.emit import halves, loops
from opulate.converter.emit.weights import mark_dynamic
from opulate.converter.hints import without_extents
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.tflite import tensors
from opulate.converter.importers.tflite.file import TfliteFile, item, numbers
from opulate.converter.importers.tflite.graph import TfliteImport
from opulate.converter.importers.tflite.operation import TfliteOperator, require
from opulate.converter.importers.tflite.rules import apply_rule, find_rule
from opulate.converter.importers.tflite.spectra import on_complex
from opulate.converter.importers.tflite.variables import Variable, Variables
from opulate.graph import QuantParam, Tensor
from opulate.schema import Record
from opulate.schema.dtypes import BOOL, UINT8, UNRANKED, Shape

_NESTING = ("IF", "WHILE", "STABLEHLO_COMPOSITE", "CALL_ONCE")
_STATE_CHOICE = (
    "its recurrent layers start each run from zero, where LiteRT goes on from the last run until "
    "it is reset. Choose with keep_state (--keep-state or --no-keep-state)"
)
_HALVES = {"FLOAT16": halves.to_float16, "BFLOAT16": halves.to_bfloat16}
_ON_VARIABLES = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


def import_tflite(
    data: bytes,
    *,
    input_shapes: Mapping[str, Shape] | None = None,
    allow_custom: bool = False,
    keep_state: bool | None = None,
) -> Imported:
    """The model that computes what a .tflite file does, not yet optimised.

    Raises `ConversionError`, listing every operator that cannot be converted.
    """
    file = TfliteFile(data)
    if any((signatures := file.signatures()).values()):
        raise ConversionError(
            f"it has the signatures {list(signatures)}, and a .ms model has one entry; "
            "choose one with signature (--signature)"
        )
    graph = _TfliteWalker(file, len(data), allow_custom)
    graph.keeps_state = keep_state
    with graph.active():
        imported = _Call(graph, 0).as_entry(input_shapes or {})
    if graph.has_open_choice:
        warnings.warn(_STATE_CHOICE, stacklevel=2)
    return imported


class _TfliteWalker(TfliteImport):
    def __init__(self, file: TfliteFile, source_bytes: int, allow_custom: bool) -> None:
        super().__init__(source_bytes, allow_custom)
        self.file, self.variables = file, Variables(self)
        self.is_resized = False
        """Whether an input has a shape that the file does not allow for, which voids its shapes."""
        self.is_initializing = False
        """Whether this is the subgraph that runs once, to give variables their first values."""


class _Call:
    """One use of one subgraph."""

    def __init__(self, graph: _TfliteWalker, index: int, caller: _Call | None = None) -> None:
        self.graph = graph
        self.path: tuple[int, ...] = (*(caller.path if caller else ()), index)
        require(self.path.count(index) == 1, f"subgraph {index} calls itself")
        self.subgraph = graph.file.subgraph(index)
        self.operators: list[Record] = self.subgraph["operators"] or []
        self.inputs, self.outputs = (numbers(self.subgraph[ends]) for ends in ("inputs", "outputs"))
        self.reads = Counter(i for operator in self.operators for i in numbers(operator["inputs"]))
        self.values: dict[int, Tensor] = {}

    def as_entry(self, shapes: Mapping[str, Shape]) -> Imported:
        graph, names = self.graph, self.graph.file.input_names()
        if not self.outputs:
            raise FormatError("the TFLite model has no output")
        ports = [(n, partial(self._port, i)) for n, i in zip(names, self.inputs, strict=True)]
        inputs = graph.entries(ports, shapes)
        self.values = dict(zip(self.inputs, map(self._inside, self.inputs, inputs), strict=True))
        self._mark_changing_variables()
        self._walk()
        results = []
        for index in () if graph.refusals else self.outputs:
            y = self._outside(index, inputs)
            results.append((self._record(index)["name"] or "", y))
        state, next_state = ([], []) if graph.refusals else graph.variables.ports()
        return graph.close(inputs + state, results + [(y.name, y) for y in next_state])

    def call(self, index: int, *arguments: Tensor) -> list[Tensor]:
        """Add the nodes of another subgraph, and return its results."""
        callee = _Call(self.graph, index, self)
        self._check_count(callee.inputs, arguments, "inputs")
        callee.values = dict(zip(callee.inputs, arguments, strict=True))
        callee._walk()
        return list(map(callee._passed, callee.outputs))

    def _port(self, index: int) -> Tensor:
        """An input as the model takes it. Inside, uint8 is shifted to int8."""
        x = self._variable(index)
        is_shifted = tensors.is_shifted(self._record(index))
        return Tensor(x.name, x.shape, UINT8, quant=(_for_uint8(x),)) if is_shifted else x

    def _inside(self, index: int, port: Tensor) -> Tensor:
        if port in self.graph.stand_ins:
            return port
        declared = self._variable(index)
        extents = zip(declared.shape, port.shape, strict=False)
        self.graph.is_resized |= any(old not in (-1, new) for old, new in extents)
        self.graph.label = f"{port.name}/int8"
        return emit.quantize(port, declared.quant[0]) if port.dtype != declared.dtype else port

    def _outside(self, index: int, inputs: Sequence[Tensor]) -> Tensor:
        record, y = self._record(index), self._passed(index)
        name = self.graph.label = record["name"] or ""
        if not tensors.is_shifted(record):
            return y if y.name == name else emit.copy(y)
        if y.name == name and y not in inputs:
            y.name += "/int8"
        return emit.quantize(emit.copy(y) if y.stored else y, _for_uint8(y), UINT8)

    def _walk(self) -> None:
        for position, operator in enumerate(self.operators):
            name, code = f"{self.subgraph['name'] or 'operator'}_{position}", "unknown"
            results = numbers(operator["outputs"])
            with suppress(FormatError):  # which converting it reports
                code = self.graph.file.code_of(operator)
                name = (results and self._record(results[0])["name"]) or name
            inputs = [self.values.get(index) for index in numbers(operator["inputs"])]
            convert = partial(self._convert, operator, name)
            stand_ins: Callable[[], list[Tensor]] = partial(list, map(self._stand_in, results))
            found = self.graph.attempt(name, code, inputs, convert, stand_ins)
            self.values.update(zip(results, found, strict=False))

    def _stand_in(self, index: int) -> Tensor:
        try:
            return self._declared(index)
        except OpulateError:
            return self.graph.stand_in()

    def _convert(self, operator: Record, name: str) -> list[Tensor]:
        code = self.graph.file.code_of(operator)
        reads, writes = numbers(operator["inputs"]), numbers(operator["outputs"])
        shifts = [i >= 0 and tensors.is_shifted(self._record(i)) for i in reads + writes]
        graph = self.graph
        op = TfliteOperator(
            code,
            name,
            [],
            self.graph.file.custom_options_of(operator),
            operator,
            graph,
            self.graph.variables,
            [tensors.UINT8_OFFSET * shift for shift in shifts],
        )
        if code in _ON_VARIABLES:
            return self._on_variable(op, reads, writes)
        if any(
            self._record(index)["type"] == "COMPLEX64"
            for index in [*reads[:1], *writes]
            if index >= 0
        ):
            op.outputs = [tensors.variable(self._record(i) | {"type": "FLOAT32"}) for i in writes]
            return [on_complex(op, list(map(self._value, reads)))]
        rule = None if code in _NESTING else find_rule(code, self.graph.allow_custom)
        require(writes, "it has no output")
        op.outputs = [self._declared(index) for index in writes]
        kinds = {self._record(index)["type"] for index in writes}
        graph.computes_in_int64 = "INT64" in kinds
        op._inputs = [None if index == -1 else self._value(index) for index in reads]
        first_step = len(graph.steps)
        results = apply_rule(rule, op) if rule else self._nested(op, reads)
        if code in ("CAST", "QUANTIZE") and (rounded := _HALVES.get(min(kinds))):
            results = list(map(rounded, results))
        if _rounds_one_row(op, results[0]):
            mark_dynamic(graph.steps[first_step:])
        for declared, result in zip(op.outputs, results, strict=True):
            if not result.name or (rule is None and result not in op._inputs):
                result.name = declared.name
            # Where only a run can tell, the file's extents are a guess unless it admits to that.
            if max(result.shape, default=0) < 0:
                is_guess = is_static(declared.shape)
                graph.declare(
                    result, without_extents(declared.shape) if is_guess else declared.shape
                )
        return results

    def _on_variable(self, op: TfliteOperator, reads: list[int], writes: list[int]) -> list[Tensor]:
        graph, variables = self.graph, self.graph.variables
        counts = {"CALL_ONCE": (0, 0), "VAR_HANDLE": (0, 1), "READ_VARIABLE": (1, 1)}
        wanted = counts.get(op.code, (2, 0))
        require((len(reads), len(writes)) == wanted, f"expected {wanted} inputs and outputs")
        if op.code == "CALL_ONCE":
            require(len(self.path) == 1, "it is inside another subgraph")
            graph.is_initializing = True
            try:
                return self.call(op.options("CallOnceOptions")["init_subgraph_index"])
            finally:
                graph.is_initializing = False
        if op.code == "VAR_HANDLE":
            return [variables.handle_of(self._named_variable(op._record))]
        variable = variables.behind(self._value(reads[0]))
        if op.code == "READ_VARIABLE":
            return [variables.read(variable, self._declared(writes[0]))]
        if graph.is_initializing and len(self.path) == 2:
            variable.initial = self._value(reads[1])
        else:
            require(len(self.path) == 1, "it assigns to a variable inside a branch or a loop")
            require(variable.changes, "its variable does not come straight from a VAR_HANDLE")
            variable.assigned = self._value(reads[1])
        return []

    def _named_variable(self, operator: Record) -> Variable:
        is_named = operator["builtin_options_type"] == "VarHandleOptions"
        options = (is_named and operator["builtin_options"]) or {}
        key = options.get("container") or "", options.get("shared_name") or ""
        return self.graph.variables.named(key, key[1])

    def _mark_changing_variables(self) -> None:
        """Ahead of the walk, since a read comes first. Any other variable is a constant."""
        by_code = defaultdict(list)
        for operator in self.operators:
            with suppress(FormatError):  # which the walk reports
                by_code[self.graph.file.code_of(operator)].append(operator)
        assigned = {i for each in by_code["ASSIGN_VARIABLE"] for i in numbers(each["inputs"])[:1]}
        for operator in by_code["VAR_HANDLE"]:
            if not assigned.isdisjoint(numbers(operator["outputs"])):
                self._named_variable(operator).changes = True

    def _nested(self, op: TfliteOperator, reads: list[int]) -> list[Tensor]:
        """The results of an operator that runs other subgraphs."""
        inputs = [self._passed(index) for index in reads]
        if op.code == "IF":
            require(inputs and inputs[0].dtype == BOOL, "its condition must be a bool")
            arms = (partial(self.call, i, *inputs[1:]) for i in op.options("IfOptions").values())
            results = loops.branch(inputs[0], *arms)
        elif op.code == "WHILE":
            results = self._loop(*op.options("WhileOptions").values(), initial=inputs)
        else:
            index = op.options("StableHLOCompositeOptions")["decomposition_subgraph_index"]
            results = self.call(index, *inputs)
        self._check_count(results, op.outputs, "results")
        pairs = zip(results, op.outputs, strict=True)
        is_alike = all(y.quant == declared.quant for y, declared in pairs if y.dtype.kind != "f")
        require(is_alike, "a subgraph's result is quantised unlike the operator's")
        return results

    def _loop(self, test_index: int, body_index: int, *, initial: list[Tensor]) -> list[Tensor]:
        def test(*state: Tensor) -> Tensor:
            results = self.call(test_index, *state)
            require([y.dtype for y in results] == [BOOL], "its condition must give one bool")
            return results[0]

        return loops.while_loop(test, self.graph.loop_body(partial(self.call, body_index)), initial)

    def _record(self, index: int) -> Record:
        records: list[Record] | None = self.subgraph["tensors"]
        return item(records, index, "tensor")

    def _variable(self, index: int) -> Tensor:
        record = self._record(index)
        with located(f"tensor {record['name'] or index!r}"):
            return tensors.variable(record)

    def _declared(self, index: int) -> Tensor:
        tensor = self._variable(index)
        if not tensor.shape and not self._record(index)["has_rank"]:
            tensor.shape = UNRANKED
        if self.graph.is_resized:
            tensor.shape = without_extents(tensor.shape)
        return tensor

    def _value(self, index: int) -> Tensor:
        if index not in self.values:
            record = self._record(index)
            with located(f"tensor {record['name'] or index!r}"):
                self.values[index] = self._constant(index, record)
        return self.values[index]

    def _constant(self, index: int, record: Record) -> Tensor:
        stored = self.graph.file.bytes_of(record)
        if record["is_variable"]:
            require(self.reads[index] == 1 and index not in self.outputs, "this state is shared")
            require(len(self.path) == 1, "this state would outlast the subgraph that it is in")
            stored = None
        elif stored is None and 0 not in tensors.default_shape(record):
            tensors.variable(record)  # a type that cannot be converted is the better reason
            raise FormatError("it has no data, and no earlier operator computes it")
        if stored is not None and (blocks := tensors.blocks_of(record)):
            zeros = self._value(blocks["zero_points"]) if blocks["zero_points"] >= 0 else None
            return tensors.in_blocks(record, stored, self._value(blocks["scales"]), zeros)
        tensor, self.graph.channel_axes[tensor] = tensors.constant(record, stored)
        self.graph.count_constants([tensor])
        return tensor

    def _passed(self, index: int) -> Tensor:
        """A value in the form in which it crosses from one subgraph to another, or out."""
        tensor = self._value(index)
        return tensor if self._variable(index).quant else self.graph.real(tensor)

    @staticmethod
    def _check_count(wanted: Sequence[object], found: Sequence[object], what: str) -> None:
        require(len(wanted) == len(found), f"a subgraph has {len(wanted)} {what}, not {len(found)}")


def _rounds_one_row(op: TfliteOperator, y: Tensor) -> bool:
    """Whether LiteRT quantises a product's float input as it runs, and that is a single row.

    It gives each row a scale of its own, where the .ms format has one for all.
    """
    if op.code not in ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D") or not op._inputs[0]:
        return False
    return op._inputs[0].dtype.kind == "f" and set(y.shape[:-1]) == {1}


def _for_uint8(tensor: Tensor) -> QuantParam:
    entry = tensor.quant[0]
    return entry._replace(zero_point=entry.zero_point + tensors.UINT8_OFFSET)
