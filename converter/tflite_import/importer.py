"""Walking a TFLite model: each operator goes to its rule, and every refusal is collected."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opulate.converter.control_flow import Block, If, Step, While, identity, lower
from opulate.converter.shapes import UNRANKED
from opulate.converter.tflite_import import tensors
from opulate.converter.tflite_import.facts import Facts
from opulate.converter.tflite_import.file import TfliteFile, item, numbers
from opulate.converter.tflite_import.operation import TfliteOperator, require
from opulate.converter.tflite_import.quantized import QuantizedWriter
from opulate.converter.tflite_import.rules import apply_rule, find_rule
from opulate.graph import Model, Tensor
from opulate.schema import Record
from opulate.schema.dtypes import BOOL, UINT8, Shape
from opulate.schema.errors import (
    ConversionError,
    FormatError,
    InputError,
    OpulateError,
    located,
    printable,
)

_DEEPEST_NESTING = 32
_MOST_SUBGRAPH_USES = 4096
_NESTING = ("IF", "WHILE", "STABLEHLO_COMPOSITE")


def import_tflite(
    data: bytes, *, input_shapes: Mapping[str, Shape] | None = None, allow_custom: bool = False
) -> Model:
    """The model that computes what a .tflite file does, not yet optimised.

    Raises `ConversionError`, listing every operator that cannot be converted.
    """
    job = _Job(TfliteFile(data), allow_custom)
    block = _Walk(job, 0).as_entry(input_shapes or {})
    if job.refusals:
        count = f"{len(job.refusals)} node{'s' * (len(job.refusals) > 1)}"
        raise ConversionError("\n  ".join([f"cannot convert {count}:", *job.refusals]))
    return lower(block)


@dataclass
class _Job:
    file: TfliteFile
    allow_custom: bool
    facts: Facts = field(default_factory=Facts)
    refusals: dict[str, None] = field(default_factory=dict)
    is_resized: bool = False
    """Whether an input has a shape that the file does not allow for, which voids its shapes."""
    subgraph_uses: int = 0


class _Walk:
    """One use of one subgraph."""

    def __init__(self, job: _Job, index: int, caller: _Walk | None = None) -> None:
        self.job = job
        self.path: tuple[int, ...] = (*(caller.path if caller else ()), index)
        job.subgraph_uses += 1
        require(self.path.count(index) == 1, f"subgraph {index} calls itself")
        require(len(self.path) <= _DEEPEST_NESTING, "its subgraphs are nested too deeply")
        require(job.subgraph_uses <= _MOST_SUBGRAPH_USES, "the model uses too many subgraphs")
        self.graph = job.file.subgraph(index)
        self.operators: list[Record] = self.graph["operators"] or []
        self.inputs, self.outputs = numbers(self.graph["inputs"]), numbers(self.graph["outputs"])
        self.reads = Counter(i for operator in self.operators for i in numbers(operator["inputs"]))
        self.values: dict[int, Tensor] = {}
        self.named: set[Tensor] = caller.named if caller else set()
        self.lost: set[int] = set()
        """Results of refused operators that have no .ms type."""
        self.writer = QuantizedWriter(job.facts)
        self.steps: list[Step] = []

    def as_entry(self, shapes: Mapping[str, Shape]) -> Block:
        names = self.job.file.input_names()
        if unknown := shapes.keys() - set(names):
            raise InputError(f"there is no input {min(unknown)!r}; the model has {names}")
        if not self.outputs:
            raise FormatError("the TFLite model has no output")
        inputs = [
            self._entry_input(i, shapes.get(n)) for i, n in zip(self.inputs, names, strict=True)
        ]
        self._walk()
        outputs: list[Tensor] = []
        for index in () if self.job.refusals else self.outputs:
            outputs.append(self._entry_output(index, inputs + outputs))
        return Block(inputs, self._flushed(), outputs)

    def as_block(self, arguments: Sequence[Tensor]) -> Block:
        self._check_count(self.inputs, arguments, "inputs")
        parameters = [self._variable(index) for index in self.inputs]
        for index, parameter, argument in zip(self.inputs, parameters, arguments, strict=True):
            parameter.shape = argument.shape
            if parameter.shape != UNRANKED:
                self.job.facts.assume(parameter, tuple(abs(e) for e in parameter.shape))
            self.values[index] = parameter
            self.named.add(parameter)
        self._walk()
        results = [self._passed(index) for index in self.outputs if index not in self.lost]
        return Block(parameters, self._flushed(), results)

    def _entry_input(self, index: int, shape: Shape | None) -> Tensor:
        record = self._record(index)
        try:
            tensor = self._variable(index)
        except ConversionError as error:
            self.job.refusals[f"input: {error}"] = None
            self.lost.add(index)
            return Tensor()
        example = tensors.default_shape(record)
        if shape is not None:
            if len(shape) != len(tensor.shape) or min(shape, default=0) < -1:
                raise InputError(
                    f"input {tensor.name!r} has the shape {list(tensor.shape)}, "
                    f"which {list(shape)} cannot replace"
                )
            self.job.is_resized |= any(
                d not in (-1, e) for d, e in zip(tensor.shape, shape, strict=True)
            )
            example = tuple(d if e < 0 else e for d, e in zip(example, shape, strict=True))
            tensor.shape = tuple(shape)
        self.job.facts.assume(tensor, example)
        self.values[index] = tensor
        self.named.add(tensor)
        if tensors.is_shifted(record):
            outer = _as_uint8(tensor)
            tensor.name += "/int8"
            self.writer.cast(outer, tensor)
            return outer
        return tensor

    def _entry_output(self, index: int, taken: Sequence[Tensor]) -> Tensor:
        record, tensor = self._record(index), self._passed(index)
        name = record["name"] or ""
        if tensors.is_shifted(record):
            result = _as_uint8(tensor)
            result.name = name
            if tensor.name == name and tensor not in taken:
                tensor.name += "/int8"
            self.writer.cast(tensor, result)
            return result
        if tensor.name == name and not tensor.is_constant and tensor not in taken:
            return tensor
        result = Tensor(name, tensor.shape, self._variable(index).dtype, quant=tensor.quant)
        self.writer.nodes += identity(tensor, result)
        return result

    def _walk(self) -> None:
        for position, operator in enumerate(self.operators):
            name, code = f"{self.graph['name'] or 'operator'}_{position}", "unknown"
            results = numbers(operator["outputs"])
            try:
                code = self.job.file.code_of(operator)
                name = (results and self._record(results[0])["name"]) or name
                self._convert(operator, code, name)
            except OpulateError as error:
                self.job.refusals[f"node {name!r} ({printable(code)}): {error}"] = None
                for index in results:
                    self._stand_in(index)

    def _stand_in(self, index: int) -> None:
        """Carry on after a refusal with the declared result, so as to judge the later nodes."""
        try:
            self.values[index] = self._declared(index)
        except OpulateError:
            self.lost.add(index)

    def _convert(self, operator: Record, code: str, name: str) -> None:
        reads, writes = numbers(operator["inputs"]), numbers(operator["outputs"])
        shifts = [i >= 0 and tensors.is_shifted(self._record(i)) for i in reads + writes]
        op = TfliteOperator(
            code,
            name,
            [],
            self.job.file.custom_options_of(operator),
            operator,
            self.job.facts,
            [tensors.UINT8_OFFSET * shift for shift in shifts],
        )
        rule = None if code in _NESTING else find_rule(code, self.job.allow_custom)
        require(writes, "it has no output")
        op.outputs = [self._declared(index) for index in writes]
        kinds = {self._record(index)["type"] for index in writes}
        is_halved = code in ("CAST", "QUANTIZE") and kinds & {"FLOAT16", "BFLOAT16"}
        require(not is_halved, "it rounds to float16, and a .ms model computes in float32")
        if rule is None:
            results = self._nested(op, reads)
        else:
            inputs = [None if index == -1 else self._value(index) for index in reads]
            results = apply_rule(rule, op, inputs, self.writer)
        for index, declared, result in zip(writes, op.outputs, results, strict=True):
            if not result.is_constant and result not in self.named:
                self.named.add(result)
                example = tensors.default_shape(self._record(index))
                self.job.facts.refine(result, declared.shape, example)
                result.name = declared.name
            self.values[index] = result

    def _nested(self, op: TfliteOperator, reads: list[int]) -> list[Tensor]:
        """The results of an operator that runs other subgraphs."""
        if op.code == "STABLEHLO_COMPOSITE":
            index = op.options("StableHLOCompositeOptions")["decomposition_subgraph_index"]
            return _Walk(self.job, index, self)._inlined(self, reads, op.outputs)
        inputs, refused = [self._passed(index) for index in reads], len(self.job.refusals)
        outputs = [Tensor(t.name, UNRANKED, t.dtype, quant=t.quant) for t in op.outputs]
        step: If | While
        if op.code == "IF":
            require(inputs and inputs[0].dtype == BOOL, "its condition must be a bool")
            arms = [
                _Walk(self.job, index, self).as_block(inputs[1:])
                for index in op.options("IfOptions").values()
            ]
            step = If(op.name, inputs[0], arms[0], arms[1], outputs, inputs[1:])
            ends = [arm.outputs for arm in arms]
        else:
            test, body = self._loop_blocks(op, inputs)
            step = While(op.name, test, body, outputs, inputs)
            ends = [inputs, body.outputs]
        for end in ends if len(self.job.refusals) == refused else ():
            self._check_count(end, outputs, "results")
            require(
                all(a.quant == b.quant for a, b in zip(end, outputs, strict=True)),
                "a subgraph's result is quantised unlike the operator's",
            )
        for output, *sources in zip(outputs, *ends, strict=False):
            output.shape = _covering(sources[0].shape, sources[1].shape)
            if output.shape != UNRANKED:
                self.job.facts.assume(output, tuple(abs(e) for e in output.shape))
        self.steps = [*self._flushed(), step]
        return outputs

    def _loop_blocks(self, op: TfliteOperator, inputs: Sequence[Tensor]) -> tuple[Block, Block]:
        test_index, body_index = op.options("WhileOptions").values()
        # A value may change its shape each time round, though the file says nothing of that.
        state = [Tensor(shape=tensor.shape) for tensor in inputs]
        while True:
            refusals = dict(self.job.refusals)
            body = _Walk(self.job, body_index, self).as_block(state)
            pairs = list(zip(state, body.outputs, strict=False))
            if all(_covering(a.shape, b.shape) == a.shape for a, b in pairs):
                break
            self.job.refusals = refusals
            for before, after in pairs:
                before.shape = _covering(before.shape, after.shape)
        test = _Walk(self.job, test_index, self).as_block(state)
        is_sound = [tensor.dtype for tensor in test.outputs] == [BOOL]
        require(is_sound or self.job.refusals, "its condition must give one bool")
        return test, body

    def _inlined(self, caller: _Walk, reads: list[int], declared: Sequence[Tensor]) -> list[Tensor]:
        self._check_count(self.inputs, reads, "inputs")
        self._check_count(self.outputs, declared, "results")
        self.values = {own: caller._value(i) for own, i in zip(self.inputs, reads, strict=True)}
        self._walk()
        caller.steps = caller._flushed() + self._flushed()
        return [self._value(index) for index in self.outputs]

    def _flushed(self) -> list[Step]:
        self.steps += self.writer.nodes
        self.writer.nodes = []
        return self.steps

    def _record(self, index: int) -> Record:
        records: list[Record] | None = self.graph["tensors"]
        return item(records, index, "tensor")

    def _variable(self, index: int) -> Tensor:
        record = self._record(index)
        with located(f"tensor {record['name'] or index!r}"):
            return tensors.variable(record)

    def _declared(self, index: int) -> Tensor:
        tensor = self._variable(index)
        if not tensor.shape and not self._record(index)["has_rank"]:
            tensor.shape = UNRANKED
        if self.job.is_resized:
            tensor.shape = tensors.without_extents(tensor.shape)
        return tensor

    def _value(self, index: int) -> Tensor:
        if index not in self.values:
            record = self._record(index)
            with located(f"tensor {record['name'] or index!r}"):
                self.values[index] = self._constant(index, record)
        return self.values[index]

    def _constant(self, index: int, record: Record) -> Tensor:
        stored = self.job.file.bytes_of(record)
        if record["is_variable"]:
            require(self.reads[index] == 1 and index not in self.outputs, "this state is shared")
            require(len(self.path) == 1, "this state would outlast the subgraph that it is in")
            stored = None
        elif stored is None and 0 not in tensors.default_shape(record):
            tensors.variable(record)  # a type that cannot be converted is the better reason
            raise FormatError("it has no data, and no earlier operator computes it")
        tensor, self.job.facts.channel_axes[tensor] = tensors.constant(record, stored)
        return tensor

    def _passed(self, index: int) -> Tensor:
        """A value in the form in which it crosses from one subgraph to another, or out."""
        tensor = self._value(index)
        return tensor if self._variable(index).quant else self.writer.real(tensor)

    @staticmethod
    def _check_count(wanted: Sequence[object], found: Sequence[object], what: str) -> None:
        require(len(wanted) == len(found), f"a subgraph has {len(wanted)} {what}, not {len(found)}")


def _covering(a: Shape, b: Shape) -> Shape:
    """The most exact shape that both fit."""
    if UNRANKED in (a, b) or len(a) != len(b):
        return UNRANKED
    return tuple(m if m == n else -1 for m, n in zip(a, b, strict=True))


def _as_uint8(tensor: Tensor) -> Tensor:
    entry = tensor.quant[0]
    raised = entry._replace(zero_point=entry.zero_point + tensors.UINT8_OFFSET)
    return Tensor(tensor.name, tensor.shape, UINT8, quant=(raised,))
