"""One matrix product for convolutions of every kind, dense layers and attention.

A tile of rows by vectors stays in registers while the depth goes by. Each row of the left operand
is found through a table, and is a series of runs ("taps"): that is a convolution's window on a
bordered image, with no im2col and no edge tests.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opulate.base.dims import ceil_divide, is_same, maximum
from opulate.base.sizes import typical
from opulate.kernels.common.aligned import ALIGNMENT, aligned_zeros, packed_zeros
from opulate.kernels.common.views import along, is_open, strided, workspace
from opulate.kernels.jit.access import Arguments, Tail, load_vectors, offsets, tail_of
from opulate.kernels.jit.codes import LONGEST_CHUNK, Codes, Panel
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, HALF, I8, Function, Lanes, Operand, Value, Variable
from opulate.kernels.jit.launches import NEXT_WEIGHTS, window_of
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.products import FLOAT_PRODUCT, Product
from opulate.kernels.jit.target import current_target
from opulate.kernels.jit.tiles import MAX_ROWS, MAX_VECTORS, panel_vectors, tile_rows
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array

_WORD = 4
"""Bytes of each operand that one product consumes: a float, or two or four integers."""
_BLOCK_BYTES = 96 << 10
"""A block of weights. Two, one in use and one on its way, must fit the second-level cache."""
_FEW_ROWS = 4
_STREAMS = 8
_MOST_PREFETCHES = 4
"""More would hold up the loads of the weights that are needed now."""


@dataclass(frozen=True)
class _Panel:
    """Where the weights of some columns are, and how to read one word of depth of them."""

    first: Value
    step: Value
    scalar: str
    vectors: int

    def load(self, at: Value) -> list[Value]:
        stored = load_vectors(at, self.scalar, self.vectors)
        return [x.convert(FLOAT) if self.scalar == HALF else x for x in stored]


def _own_scratch(f: Function) -> Value:
    return f.pointer("scratch") + f.thread * f.integer("scratch.thread")


def _scratch_rows(f: Function, count: int) -> list[Value]:
    return [_own_scratch(f) + f.integer("scratch.row") * i for i in range(count)]


@dataclass(frozen=True)
class GemmKernel:
    product: Product
    rows: tuple[int, ...]
    """The height of each form of tile, the tallest first."""
    vectors: int
    tail: Tail
    """Columns of the last panel, if that is not whole."""
    unroll: int
    """Words of depth in one iteration of the inner loop."""
    prefetches: int
    """Cache lines of later weights that one iteration asks for."""
    streams: int
    """Into how many parts it cuts the depth, to read them side by side."""
    finish: Finish

    widens_blocks: bool
    """Narrow weights that many rows meet are widened once, into this thread's scratch."""

    @property
    def _read_codes(self) -> Codes | None:
        """The weights' codes, if the products read those and no widened copy."""
        narrow = self.product.narrow
        return narrow if isinstance(narrow, Codes) and not self.widens_blocks else None

    def emit(self, f: Function) -> None:
        width = self.vectors * f.lanes
        (first_row, end_row), (first_column, end_column) = f.bounds(1), f.bounds(2)
        height, block = f.integer("height"), f.integer("block")
        tiles = ((end_row - first_row + self.rows[0] - 1) // self.rows[0]).at_least(1)
        # At this pace the next block of weights has arrived when this one is finished.
        pace = (f.integer("b.step") * self.unroll + tiles - 1) // tiles
        with f.loop(*f.bounds(0)) as batch, f.loop(first_column, end_column, block) as start:
            end = (start + block).at_most(end_column)
            weights = f.pointer("b") + f.pointer("b.batches")[batch]
            ahead = Variable(self._next_block(f, batch, end))
            if self.widens_blocks:
                self._widen_block(f, weights, batch, start, end)
            for top, count in self._tiles(f, first_row, end_row):
                # Rows past the last repeat it, and store the same results again.
                rows = [batch * height + (top + i).at_most(end_row - 1) for i in range(count)]
                left = [f.pointer("a") + f.pointer("a.rows")[row] for row in rows]
                if self.product.is_integer:
                    left = self._gather_words(f, left)
                elif codes := self._read_codes:
                    sources, left = left, _scratch_rows(f, count)
                    for source, target in zip(sources, left, strict=True):
                        codes.prepare(f, source, f.integer("run"), target)
                with f.loop(start, end, width) as column:
                    initial = self._per_column(f, "initial", batch, column)
                    sums = [[Variable(first) for first in initial] for _ in left]
                    if codes := self._read_codes:
                        coded = self._coded_panel(f, codes, weights, batch, column)
                        codes.accumulate(f, left, coded, f.integer("run"), sums)
                    else:
                        panel = self._panel(f, weights, start, column)
                        self._accumulate(f, left, panel, sums, ahead, pace)
                    self._store(f, sums, rows, column)

    def _per_column(self, f: Function, name: str, batch: Value, column: Value) -> list[Value]:
        at = f.pointer(name) + (batch * f.integer("initial.batch") + column * _WORD)
        return load_vectors(at, self.product.sum_type, self.vectors)

    def _panel(self, f: Function, weights: Value, start: Value, column: Value) -> _Panel:
        if not self.widens_blocks:
            return self._stored_panel(f, weights, column)
        step = f.index(self.vectors * f.lanes * _WORD)
        first = _own_scratch(f) + (column - start) * f.integer("scratch.used")
        return _Panel(first, step, FLOAT, self.vectors)

    def _stored_panel(self, f: Function, weights: Value, column: Value) -> _Panel:
        first = weights + column // (self.vectors * f.lanes) * f.integer("b.panel")
        scalar = HALF if self.product.narrow else self.product.sum_type
        return _Panel(first, f.integer("b.step"), scalar, self.vectors)

    def _coded_panel(
        self, f: Function, codes: Codes, weights: Value, batch: Value, column: Value
    ) -> Panel:
        first = self._stored_panel(f, weights, column).first
        return codes.panel(f, first, batch, column // (self.vectors * f.lanes), self.vectors)

    def _widen_block(
        self, f: Function, weights: Value, batch: Value, start: Value, end: Value
    ) -> None:
        depth = f.integer("scratch.used") // _WORD
        with f.loop(start, end, self.vectors * f.lanes) as column:
            wide = self._panel(f, weights, start, column)
            if isinstance(codes := self.product.narrow, Codes):
                coded = self._coded_panel(f, codes, weights, batch, column)
                codes.widen(f, coded, depth, wide.first)
                return
            narrow = self._stored_panel(f, weights, column)
            with f.loop(0, depth) as word:
                for v, vector in enumerate(narrow.load(narrow.first + word * narrow.step)):
                    (wide.first + (word * wide.step + v * _WORD * f.lanes)).store(vector)

    def _tiles(self, f: Function, first: Value, end: Value) -> Iterator[tuple[Value, int]]:
        """Yields each form of tile once, within a loop that shares the rows out evenly."""
        tallest = self.rows[0]
        if len(self.rows) == 1:
            with f.loop(first, end, tallest) as top:
                yield top, tallest
            return
        done = Variable(first)
        with f.when(first < end), f.repeat() as again:
            top = done.value
            tiles = (end - top + tallest - 1) // tallest
            for rows, shorter in zip(self.rows, (*self.rows[1:], 0), strict=True):
                with f.when((end - top <= tiles * rows) & (end - top > tiles * shorter)):
                    yield top, rows
                    done.value = top + rows
            again.value = done.value < end

    def _next_block(self, f: Function, batch: Value, column: Value) -> Value:
        """Where the weights go on: at a later column, in the next batch, or in a later launch."""
        width = self.vectors * f.lanes
        own = f.pointer("b") + f.pointer("b.batches")[batch]
        own += (column + width - 1) // width * f.integer("b.panel")
        is_last = (column >= f.integer("columns")) & (batch + 1 >= f.integer("batches"))
        return f.pointer(NEXT_WEIGHTS).where(is_last, own)

    def _gather_words(self, f: Function, rows: Sequence[Value]) -> list[Value]:
        """Join each row's taps in this thread's scratch, in the form that the product takes."""
        size, packed = self.product.operand_bytes, _scratch_rows(f, len(rows))
        run, lanes = f.integer("run"), _WORD * f.lanes // size
        with f.loop(0, f.integer("tap_count")) as tap:
            source, target = f.pointer("taps")[tap], tap * run
            # What runs past a tap is overwritten by the next, or meets a weight of zero.
            with f.loop(0, run, lanes) as k:
                for row, copy in zip(rows, packed, strict=True):
                    elements = (row + (source + k)).load(I8, lanes)
                    (copy + (target + k) * size).store(self.product.left_operand(elements))
        return packed

    def _accumulate(
        self,
        f: Function,
        left: Sequence[Value],
        panel: _Panel,
        sums: list[list[Variable]],
        ahead: Variable,
        pace: Value,
    ) -> None:
        weights = Variable(panel.first)

        def multiply(start: Value, length: Value, step: Operand) -> None:
            with f.loop(start, start + length, step * self.unroll) as k:
                for word in range(self.unroll):
                    self._add_products(
                        sums, [row + k + word * _WORD for row in left], panel.load(weights.value)
                    )
                    weights.value += panel.step
                for line in range(self.prefetches):
                    (ahead.value + ALIGNMENT * line).prefetch()
                ahead.value += pace

        if self.streams > 1:
            share = f.integer("scratch.used") // (_WORD * self.streams)
            with f.loop(0, share) as k:
                for word in (k + share * part for part in range(self.streams)):
                    columns = panel.load(panel.first + word * panel.step)
                    self._add_products(sums, [row + word * _WORD for row in left], columns)
        elif self.product.is_integer:
            multiply(f.index(0), f.integer("scratch.used"), _WORD)
        else:
            run, step = f.integer("run"), f.integer("a.step")
            with f.loop(0, f.integer("tap_count")) as tap:
                multiply(f.pointer("taps")[tap], run * step, step)

    def _add_products(
        self, sums: list[list[Variable]], left: Sequence[Value], columns: Sequence[Value]
    ) -> None:
        scalar, lanes = self.product.sum_type, columns[0].type.lanes
        for row, row_sums in zip(left, sums, strict=True):
            word = row.load(scalar).splat(lanes)
            for total, column in zip(row_sums, columns, strict=True):
                total.value = self.product.accumulate(total.value, word, column)

    def _store(
        self, f: Function, sums: list[list[Variable]], rows: Sequence[Value], column: Value
    ) -> None:
        def store(lanes: Sequence[Lanes]) -> None:
            for row, row_sums in zip(rows, sums, strict=True):
                cursor = self.finish.at(f, row)
                for index, (valid, total) in enumerate(zip(lanes, row_sums, strict=False)):
                    cursor.write(total.value, column + index * f.lanes, valid)

        whole, width = [f.lanes] * self.vectors, self.vectors * f.lanes
        if self.tail == 0:
            store(whole)
            return
        remaining = f.integer("columns") - column
        with f.when(remaining >= width):
            store(whole)
        with f.when(remaining < width):
            if self.tail:
                store([min(f.lanes, self.tail - at) for at in range(0, self.tail, f.lanes)])
                return
            for index in range(self.vectors):
                valid = (remaining - index * f.lanes).at_most(f.lanes)
                with f.when(valid > 0):
                    for row, row_sums in zip(rows, sums, strict=True):
                        at = column + index * f.lanes
                        self.finish.at(f, row).write(row_sums[index].value, at, valid)


@dataclass(frozen=True)
class Right:
    """The right operand, as panels of `vectors` vectors by the whole depth."""

    product: Product
    columns: int
    vectors: int
    data: Array
    batches: Array
    """Each batch's offset in `data`."""
    panel_bytes: int
    step_bytes: int
    initial: Array
    """What the sums start from: (1 or batches, padded columns)."""
    scaling: Arguments = field(default_factory=dict)
    """What `Codes` read besides the data."""


def panel_width(columns: int, product: Product) -> int:
    return panel_vectors(columns, product, current_target()) * current_target().lanes


def padded_columns(columns: int, product: Product) -> int:
    width = panel_width(columns, product)
    return ceil_divide(columns, width) * width


def pack(
    weights: Array,
    initial: Array,
    product: Product,
    transform: Callable[[Array], Array] = np.asarray,
) -> Right:
    """Lay out `weights` (batches, depth, columns) in the order in which the kernel reads them.

    `initial` is (batches, columns). `transform` makes the batches, a few columns at a time.
    """
    (batches, columns), depth = initial.shape, weights.shape[1]
    width, group = panel_width(columns, product), _WORD // product.operand_bytes
    panels, words = math.ceil(columns / width), math.ceil(depth / group)
    packed = packed_zeros(
        (batches, panels, words, width, group),
        np.float16 if product.narrow else product.weight_dtype,
    )
    for panel in range(panels):
        block = transform(weights[..., panel * width : (panel + 1) * width])
        for member in range(group):
            source = block[:, member::group]
            packed[:, panel, : source.shape[1], : source.shape[2], member] = source
    return _right(packed, initial, product)


def pack_codes(codes: Array, gains: Array, zeros: Array, initial: Array, product: Product) -> Right:
    """As `pack`, from the operands of `Codes.pack`."""
    assert isinstance(product.narrow, Codes)
    width = panel_width(initial.shape[1], product)
    packed, scaling = product.narrow.pack(codes, gains, zeros, width)
    return replace(_right(packed, initial, product), scaling=scaling)


def _right(packed: Array, initial: Array, product: Product) -> Right:
    (batches, columns), (_, panels, _, width, *_) = initial.shape, packed.shape
    sums = aligned_zeros((batches, panels * width), np.int32 if product.is_integer else np.float32)
    sums[:, :columns] = initial
    starts, vectors = offsets((batches,), (packed[0].nbytes,)), width // current_target().lanes
    return Right(
        product, columns, vectors, packed, starts, packed[0, 0].nbytes, packed[0, 0, 0].nbytes, sums
    )


def in_place(matrices: Array, columns: int, product: Product) -> Right:
    """A right operand read where it is: (batches..., depth, whole panels of adjacent columns)."""
    vectors = panel_vectors(columns, product, current_target())
    starts = offsets(matrices.shape[:-2], matrices.strides[:-2])
    initial = workspace((1, matrices.shape[-1]), np.float32)
    panel_bytes = vectors * current_target().lanes * _WORD
    return Right(
        product, columns, vectors, matrices, starts, panel_bytes, matrices.strides[-2], initial
    )


def packing_launches(matrices: Array, panels: Array) -> list[Launch]:
    """Copy (batches..., depth, columns) to (batches..., panels, depth, width), as a run goes.

    What the last panel holds beyond the columns does not matter: those are never stored.
    """
    (*batch, depth, columns), (*outer, down, across) = matrices.shape, matrices.strides
    width, axis = panels.shape[-1], len(batch)
    whole, rest = columns // width, columns % width
    source = strided(
        matrices, (*batch, whole + 1, depth, width), (*outer, across * width, down, across)
    )
    pairs = [
        [along(x, axis, 0, whole) for x in (source, panels)],
        [along(along(x, axis, whole, 1), axis + 2, 0, rest) for x in (source, panels)],
    ]
    return [copy_launch(x, y) for x, y in pairs if (x.size == 0) is not True]


def in_panels(panels: Array, columns: int) -> Right:
    """The right operand that `packing_launches` make."""
    count, _, width = panels.shape[-3:]
    starts, initial = (
        offsets(panels.shape[:-3], panels.strides[:-3]),
        workspace((1, count * width), np.float32),
    )
    vectors = width // current_target().lanes
    panel_bytes, step_bytes = panels.strides[-3:-1]
    return Right(FLOAT_PRODUCT, columns, vectors, panels, starts, panel_bytes, step_bytes, initial)


@dataclass(frozen=True)
class Left:
    """The left operand: row r is `run` elements from each of `rows[r] + taps`, `step` apart."""

    data: Array
    rows: Array
    """For every row of every batch."""
    taps: Array
    run: int
    step: int

    @classmethod
    def of(cls, view: Array, tap_axes: int = 0) -> Left:
        """From a view (rows..., taps..., run). Taps that follow on in memory join the run."""
        split = view.ndim - 1 - tap_axes
        shape, strides = list(view.shape[split:-1]), list(view.strides[split:-1])
        run = view.shape[-1]
        step = view.itemsize if (run == 1) is True else view.strides[-1]
        while shape and ((shape[-1] == 1) | (strides[-1] == run * step)) is True:
            run *= shape.pop()
            strides.pop()
        rows = offsets(view.shape[:split], view.strides[:split])
        return cls(view, rows, offsets(tuple(shape), tuple(strides)), run, step)


def scratch_bytes(depth: int, product: Product) -> int:
    """For each thread."""
    if product.narrow:
        line = MAX_VECTORS * current_target().lanes * _WORD
        return max(_BLOCK_BYTES, depth * line) + LONGEST_CHUNK * line
    return MAX_ROWS * _scratch_row(depth, product) if product.is_integer else 0


def _scratch_row(depth: int, product: Product) -> int:
    if isinstance(codes := product.narrow, Codes):
        return ceil_divide(depth, codes.chunk) * codes.prepared_bytes
    return (depth * product.operand_bytes // 64 + 2) * 64  # with room for one vector too many


def _unroll(words: int, left: Left, product: Product) -> int:
    if product.is_integer:
        return 2 - words % 2  # any more, and LLVM's scheduler spills the sums
    return next(n for n in (4, 3, 1) if n == 1 or (tail_of(words, n) == 0 and left.step == _WORD))


def _streams(left: Left, right: Right, height: int, words: int) -> int:
    """With a row or two, the time is all in waiting for weights. Several streams come sooner."""
    if is_open(height, words, right.data.size, left.step) or left.taps.size > 1:
        return 1
    is_dense = left.step == _WORD or right.product.is_integer
    is_starved = height <= 2 and right.data.size * right.data.itemsize > _BLOCK_BYTES
    return _STREAMS if is_dense and is_starved and words % _STREAMS == 0 else 1


def _prefetches(weights: int, height: int, rows: Sequence[int], product: Product) -> int:
    """Each of the tiles that meet so many `weights` asks for its share of as many later ones."""
    if is_open(height):
        return _MOST_PREFETCHES if len(rows) > 1 else 1
    size = weights * (1 if isinstance(product.narrow, Codes) else 2 if product.narrow else _WORD)
    return min(ceil_divide(size, ceil_divide(height, rows[0]) * ALIGNMENT), _MOST_PREFETCHES)


def gemm_launch(
    left: Left,
    right: Right,
    finish: Finish,
    arguments: Arguments,
    scratch: Array | None = None,
    *,
    most_rows: int = 0,
) -> Launch:
    """`finish` and its `arguments` see the result as (batches and rows..., 1, columns).

    Integer products and narrow weights need `scratch`, with a row for each thread.
    `most_rows` is the height of the parts in which it will be called, if that is known.
    """
    product, lanes = right.product, current_target().lanes
    batches, depth = right.batches.size, left.taps.size * left.run
    height, width = left.rows.size // batches, right.vectors * lanes
    is_cut = most_rows and not is_open(height) and height > most_rows
    rows = tile_rows(most_rows if is_cut else height, right.vectors, product, current_target())
    is_few = not is_open(height) and height <= _FEW_ROWS
    if is_coded := isinstance(product.narrow, Codes):
        is_few = is_few and left.taps.size == 1 and is_same([left.step], [_WORD])
    words = ceil_divide(depth * product.operand_bytes, _WORD)
    unroll = _unroll(words if product.is_integer else left.run, left, product)
    block = width * maximum(1, _BLOCK_BYTES // (words * width * _WORD))
    prefetches = _prefetches(unroll * width, height, rows, product)
    arguments = arguments | {
        "a": left.data,
        "a.rows": left.rows,
        "a.step": left.step,
        "taps": left.taps,
        "tap_count": left.taps.size,
        "run": left.run,
        "b": right.data,
        "b.batches": right.batches,
        "b.panel": right.panel_bytes,
        "b.step": right.step_bytes,
        "initial": right.initial,
        "initial.batch": right.initial.strides[0] if right.initial.shape[0] > 1 else 0,
        **right.scaling,
        NEXT_WEIGHTS: right.data,
        "batches": batches,
        "height": height,
        "columns": right.columns,
        "block": right.columns if is_coded and is_few else block,
        "scratch": 0 if scratch is None else scratch,
        "scratch.thread": 0 if scratch is None else scratch.shape[1],
        "scratch.row": _scratch_row(depth, product),
        "scratch.used": words * _WORD,
    }
    return Launch(
        GemmKernel(
            product,
            rows,
            right.vectors,
            tail_of(right.columns, width),
            unroll,
            prefetches,
            1 if is_coded else _streams(left, right, height, words),
            finish,
            widens_blocks=bool(product.narrow) and not is_few,
        ),
        arguments,
        window_of((batches, height, right.columns), (1, rows[0], width)),
        cycles=batches * height * ceil_divide(right.columns, lanes) * (words // 2 + finish.cycles),
        # Threads divide the larger operand between them, and both read the smaller.
        split_order=(0, 1, 2) if typical(height) >= typical(right.columns) else (0, 2, 1),
    )
