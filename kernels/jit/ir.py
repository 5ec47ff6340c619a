"""A small language of vectors and loops, which writes LLVM IR as it is evaluated.

    with f.loop(0, count, f.lanes) as i:
        at = f.pointer("x") + i * 4
        at.store(at.load(FLOAT, f.lanes) * 2.0)

Integers are signed, and pointers count in bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opulate.kernels.jit.target import Target

FLOAT, BIT, I8, I16, I32, I64, POINTER = "float", "i1", "i8", "i16", "i32", "i64", "ptr"

HALF, DOUBLE = "half", "double"
_REALS = HALF, FLOAT, DOUBLE

BYTES = {HALF: 2, FLOAT: 4, DOUBLE: 8, I8: 1, I16: 2, I32: 4, I64: 8, POINTER: 8}

_INVARIANT = ", !invariant.load !{}"

Operand: TypeAlias = "Value | float"
Lanes: TypeAlias = "Value | int"
"""How many lanes of a vector count: known now, or only when the code runs."""


class Type(NamedTuple):
    scalar: str
    lanes: int = 0
    """0 for a scalar."""

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell it."""
        scalar = f"f{8 * BYTES[self.scalar]}" if self.scalar in _REALS else self.scalar
        return f"v{self.lanes}{scalar}" if self.lanes else scalar


@dataclass(frozen=True, eq=False)
class Value:
    """A register or a constant. Python numbers take the type of the value that they meet."""

    f: Function
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> Value:
        """`other` in this value's type, repeated across the lanes if need be."""
        if not isinstance(other, Value):
            return self.f.constant(other, self.type)
        return other.splat(self.type.lanes) if self.type.lanes > other.type.lanes == 0 else other

    def _binary(self, on_floats: str, on_integers: str, other: Operand) -> Value:
        operation = on_floats if self.type.scalar in _REALS else on_integers
        return self.f.emit(self.type, f"{operation} {self}, {self.like(other).name}")

    def _compare(self, on_floats: str, on_integers: str, other: Operand) -> Value:
        test = f"fcmp {on_floats}" if self.type.scalar in _REALS else f"icmp {on_integers}"
        return self.f.emit(Type(BIT, self.type.lanes), f"{test} {self}, {self.like(other).name}")

    def __add__(self, other: Operand) -> Value:
        if self.type.scalar == POINTER:
            return self.f.emit(self.type, f"getelementptr i8, {self}, {self.f.index(other)}")
        return self._binary("fadd", "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("fmul", "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("fdiv", "sdiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("frem", "srem", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("", "and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("", "or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("", "xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("", "shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("", "ashr", other)

    def shift_in_zeros(self, bits: int) -> Value:
        """As `>>`, for an unsigned integer."""
        return self._binary("", "lshr", bits)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __neg__(self) -> Value:
        return self.f.emit(self.type, f"fneg {self}") if self.type.scalar in _REALS else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.type.scalar in _REALS else self.at_least(-self)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("olt", "slt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("ole", "sle", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("oge", "sge", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("oeq", "eq", other)

    def differs(self, other: Operand) -> Value:
        return self._compare("une", "ne", other)

    def is_nan(self) -> Value:
        return self._compare("uno", "", self)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return self.f.emit(self.type, f"select {condition}, {self}, {self.like(otherwise)}")

    def at_least(self, low: Operand) -> Value:
        """NaN stays NaN. One instruction on x86, unlike a symmetric maximum."""
        return self.like(low).where(self < low, self)

    def at_most(self, high: Operand) -> Value:
        return self.like(high).where(self > high, self)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """self * factor + addend, fused where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result all have this type."""
        return self.f.call(
            f"llvm.{name}.{self.type.suffix}", self.type, self, *map(self.like, others)
        )

    def convert(self, scalar: str, *, unsigned: bool = False) -> Value:
        """The same number in another type. A float is truncated, and must fit."""
        if scalar == self.type.scalar:
            return self
        if scalar in _REALS and self.type.scalar in _REALS:
            how = "fpext" if BYTES[scalar] > BYTES[self.type.scalar] else "fptrunc"
        elif scalar in _REALS or self.type.scalar in _REALS:
            how = "fptosi" if scalar not in _REALS else "uitofp" if unsigned else "sitofp"
        elif self.type.scalar != BIT and BYTES[scalar] < BYTES[self.type.scalar]:
            how = "trunc"
        else:
            how = "zext" if unsigned else "sext"
        result = Type(scalar, self.type.lanes)
        return self.f.emit(result, f"{how} {self} to {result}")

    def view(self, scalar: str) -> Value:
        """The same bits as elements of another type."""
        result = Type(scalar, self.type.lanes * BYTES[self.type.scalar] // BYTES[scalar])
        return self.f.emit(result, f"bitcast {self} to {result}")

    def splat(self, lanes: int) -> Value:
        return self.f.constant(0, Type(self.type.scalar, 1)).with_lane(0, self).shuffle([0] * lanes)

    def first_of(self, lanes: int) -> Value:
        """A mask of so many `lanes`, in which this number of them are set."""
        return self.f.lane_numbers(lanes) < self.convert(I32)

    def with_lane(self, lane: int, scalar: Value) -> Value:
        return self.f.emit(self.type, f"insertelement {self}, {scalar}, i32 {lane}")

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `order` of this vector followed by `other`."""
        mask = ", ".join(f"i32 {lane}" for lane in order)
        text = f"shufflevector {self}, {other or self}, <{len(order)} x i32> <{mask}>"
        return self.f.emit(Type(self.type.scalar, len(order)), text)

    def load(
        self, scalar: str, lanes: int = 0, valid: Lanes | None = None, *, is_fixed: bool = False
    ) -> Value:
        """What this pointer points at. Only `valid` lanes are read, and the rest are zero.

        If it `is_fixed` for the length of the call, LLVM may read it once for many uses.
        """
        if isinstance(valid, Value):
            zero = self.f.constant(0, Type(scalar, lanes))
            name, mask = f"llvm.masked.load.{zero.type.suffix}.p0", valid.first_of(lanes)
            return self.f.call(name, zero.type, self, self.f.constant(1, Type(I32)), mask, zero)
        loaded = Type(scalar, lanes if valid is None else valid)
        value = self.f.emit(loaded, f"load {loaded}, {self}, align 1" + _INVARIANT * is_fixed)
        if loaded.lanes == lanes:
            return value
        return value.shuffle([min(lane, loaded.lanes) for lane in range(lanes)], value.like(0))

    def store(self, value: Value, valid: Lanes | None = None) -> None:
        """Write `value`, or its first `valid` lanes, at this pointer."""
        if isinstance(valid, Value):
            name, mask = (
                f"llvm.masked.store.{value.type.suffix}.p0",
                valid.first_of(value.type.lanes),
            )
            self.f.call(name, None, value, self, self.f.constant(1, Type(I32)), mask)
            return
        if valid is not None and valid < value.type.lanes:
            value = value.shuffle(range(valid))
        self.f.statement(f"store {value}, {self}, align 1")

    def __getitem__(self, index: Operand) -> Value:
        """An entry of the table of 32-bit offsets that this pointer points at."""
        return (self + index * 4).load(I32, is_fixed=True).convert(I64)

    def prefetch(self) -> None:
        """Start bringing this address into the second-level cache. It need not be valid."""
        read, locality, data = (self.f.constant(n, Type(I32)) for n in (0, 2, 1))
        self.f.call("llvm.prefetch.p0", None, self, read, locality, data)


class Variable:
    """A value that changes in a loop. LLVM turns it into registers."""

    def __init__(self, initial: Value) -> None:
        self.type = initial.type
        self.slot = initial.f.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self.slot.f.emit(self.type, f"load {self.type}, {self.slot}")

    @value.setter
    def value(self, value: Value) -> None:
        self.slot.f.statement(f"store {value}, {self.slot}")


class Function:
    """`void run(ptr arguments, ptr bounds, i64 thread)`, under construction."""

    NAME = "run"

    def __init__(self, target: Target, arguments: Sequence[str]) -> None:
        self.target, self.lanes = target, target.lanes
        self.thread = Value(self, Type(I64), "%thread")
        self._arguments = list(arguments)
        self._declarations: dict[str, None] = {}
        self._callees: list[str] = []
        self._entry: list[str] = []
        self._body: list[str] = []
        self._count = 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, text: str) -> None:
        self._body.append(text)

    def emit(self, type: Type, text: str) -> Value:
        value = Value(self, type, self._fresh("%v"))
        self._body.append(f"{value.name} = {text}")
        return value

    def allocate(self, type: Type) -> Value:
        slot = Value(self, Type(POINTER), self._fresh("%slot"))
        self._entry.append(f"{slot.name} = alloca {type}")
        return slot

    def array(self, vectors: int) -> Value:
        """Room on the stack for so many vectors."""
        return self.allocate(Type(f"[{vectors} x {Type(FLOAT, self.lanes)}]"))

    def constant(self, number: float, type: Type) -> Value:
        if type.scalar in _REALS:
            if type.scalar != DOUBLE:  # LLVM spells a float as the bits of the equal double
                (number,) = struct.unpack("f", struct.pack("f", number))
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(int(number))
        return Value(self, type, f"splat ({type.scalar} {text})" if type.lanes else text)

    def vector(self, number: float, scalar: str = FLOAT) -> Value:
        return self.constant(number, Type(scalar, self.lanes))

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, Type(I32, lanes), f"<{', '.join(f'i32 {n}' for n in range(lanes))}>")

    def index(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.constant(number, Type(I64))

    def call(self, name: str, result: Type | None, *arguments: Value) -> Value:
        """Call an intrinsic. With no `result` type, the value returned must not be used."""
        types, given = (", ".join(map(str, xs)) for xs in ([a.type for a in arguments], arguments))
        self._declarations[f"declare {result or 'void'} @{name}({types})"] = None
        if result:
            return self.emit(result, f"call {result} @{name}({given})")
        self.statement(f"call void @{name}({given})")
        return self.index(0)

    def call_kernel(
        self, emit: Callable[[Function], None], words: Mapping[str, Value], bounds: Sequence[Value]
    ) -> None:
        """Call the kernel that `emit` writes, with those arguments.

        It stays a function of its own, since what it reads is fixed only for the length of a call.
        """
        callee, name = Function(self.target, list(words)), self._fresh("kernel")
        callee._declarations = self._declarations
        emit(callee)
        self._callees.append(callee._definition(f"internal void @{name}"))
        blocks = []
        for values in words.values(), bounds:
            blocks.append(block := self.allocate(Type(f"[{len(values)} x {I64}]")))
            for at, value in enumerate(values):
                (block + 8 * at).store(value)
        self.statement(f"call void @{name}({blocks[0]}, {blocks[1]}, {self.thread})")

    def _word(self, block: str, position: int, scalar: str) -> Value:
        return (Value(self, Type(POINTER), block) + 8 * position).load(scalar, is_fixed=True)

    def integer(self, name: str) -> Value:
        """A run-time argument."""
        return self._word("%arguments", self._arguments.index(name), I64)

    def pointer(self, name: str) -> Value:
        return self._word("%arguments", self._arguments.index(name), POINTER)

    def bounds(self, dimension: int) -> tuple[Value, Value]:
        """Where this call's part of the window starts and ends."""
        return self._word("%bounds", 2 * dimension, I64), self._word(
            "%bounds", 2 * dimension + 1, I64
        )

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        self.statement(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.statement(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Run the block again for as long as it leaves the variable true."""
        again, top, after = (
            Variable(self.constant(0, Type(BIT))),
            self._fresh("top"),
            self._fresh("after"),
        )
        self.statement(f"br label %{top}\n{top}:")
        yield again
        self.statement(f"br {again.value}, label %{top}, label %{after}\n{after}:")

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """As `range`, with a positive step."""
        counter = Variable(self.index(start))
        with self.when(counter.value < stop), self.repeat() as again:
            index = counter.value
            yield index
            counter.value = following = index + step
            again.value = following < stop

    def module(self) -> str:
        entry = self._definition(f"void @{self.NAME}")
        return "\n".join([*self._declarations, *self._callees, entry])

    def _definition(self, name: str) -> str:
        # Without the width, LLVM may split 512-bit vectors in two.
        attributes = f'nounwind noinline "min-legal-vector-width"="{32 * self.lanes}"'
        header = f"define {name}(ptr %arguments, ptr %bounds, i64 %thread) {attributes} {{"
        return "\n".join([header, *self._entry, *self._body, "ret void", "}"])
