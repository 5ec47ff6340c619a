"""Attention: two products and all that lies between them, for a few rows of scores at a time.

Between them may be any nodes that work along rows: the scale, masks and the softmax, and the guards
that exporters and device rules put around those. Each becomes a *stage* of one tiled launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opulate.base.dims import ceil_divide, is_same
from opulate.kernels.common.views import broadcast_to, select, workspace
from opulate.kernels.jit.access import Arguments
from opulate.kernels.jit.binding import FormulaBinding, Phases, finish_of, formula_step
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.fusion import append_site, with_readers
from opulate.kernels.jit.mapping import map_launch
from opulate.kernels.jit.provider import require_addressable
from opulate.kernels.jit.rowwise import Statistic, row_launch
from opulate.kernels.jit.steps.batched import BatchedProduct, by_row
from opulate.kernels.jit.steps.rows import reduce_line, softmax_line
from opulate.kernels.jit.tiled import TILE_ROWS, Tile, tiled_launch
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.pad import PadParameter
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.slicing import SlicingParameter
from opulate.kernels.operators.softmax import SoftmaxParameter
from opulate.kernels.plan import Launch
from opulate.registry import Decline, Site, Step, TensorSpec
from opulate.schema.dtypes import Array

_MOST_STAGES = 8


class _Stage(NamedTuple):
    formula: Formula
    statistic: Statistic | None = None
    """None for a stage that is element-wise."""

    @property
    def x(self) -> TensorSpec:
        return self.formula.sites[0].inputs[0]

    def reads(self, spec: TensorSpec) -> bool:
        is_operand = any(operand.source is spec for operand in self.formula.operands)
        return is_operand or (self.statistic is not None and self.x is spec)


def attention_step(scores: BatchedProduct) -> Step:
    stages, last = _stages_after(scores.formula)
    if not any(stage.statistic == "softmax" for stage in stages):
        raise Decline("no softmax follows")
    mix, formulas = _mixing(last), [scores.formula, *(stage.formula for stage in stages)]
    if not is_same(mix.formula.shape[:-1], scores.formula.shape[:-1]) or mix.params.transpose_a:
        raise Decline("the second product does not keep the rows")
    if mix.b.group != scores.b.group:
        raise Decline("keys and values are grouped differently")
    starts, pitch = _places(formulas, stages, mix.a)
    if any(spec in starts for spec in (mix.b.source, *mix.formula.sites[-1].inputs[1:])):
        raise Decline("the scores are needed whole")
    tile, threads = Tile(scores.batches, scores.height, pitch), last.context.threads
    require_addressable(tile.height * pitch)

    def phases(binding: FormulaBinding) -> Phases:
        queries, *sources = binding.inputs[:3]
        room = binding.scratch[scores.scratch_bytes :]
        keys, key_copies = scores.right(sources[0], binding.scratch)
        values, value_copies = mix.right(sources[1], room)
        yield key_copies + value_copies

        rows = {
            spec: tile.view(start, spec.shape[-1], spec.dtype) for spec, start in starts.items()
        }
        finish = _finish(binding, scores.formula, rows)
        launches = [(scores.launch(scores.left(queries), keys, *finish, TILE_ROWS), True)]
        launches += [(_launch(binding, stages, stage, rows), False) for stage in stages]
        launches += [(mix.launch(rows[mix.a], values, *binding.finish(by_row), TILE_ROWS), True)]
        yield [tiled_launch(launches, tile, room[mix.scratch_bytes :])]

    return formula_step(
        mix.formula,
        [scores.a, scores.b.source, mix.b.source],
        phases,
        after=formulas,
        absorbed=scores.b.sites + mix.b.sites,
        scratch_bytes=scores.scratch_bytes + mix.scratch_bytes + threads * tile.nbytes,
    )


def _readers(site: Site) -> set[Site]:
    if (readers := site.readers(site.outputs[0])) is None:
        raise Decline("the scores are needed whole")
    return set(readers)


def _stages_after(scores: Formula) -> tuple[list[_Stage], Site]:
    """The stages in an order in which they can run, and the one site that reads their result."""
    stages, taken, waiting = list[_Stage](), set(scores.sites), _readers(scores.sites[-1])
    while inner := [s for s in waiting if not isinstance(s.params, MatMulParameter | PadParameter)]:
        stage = _stage(min(inner, key=lambda site: site.position))
        keeps_rows = is_same(stage.formula.shape[:-1], scores.shape[:-1])
        if not keeps_rows or len(stages) == _MOST_STAGES or taken & set(stage.formula.sites):
            raise Decline("what follows does not work row by row")
        stages.append(stage)
        taken.update(stage.formula.sites)
        waiting = (waiting | _readers(stage.formula.sites[-1])) - taken
    if len(waiting) != 1:
        raise Decline("the scores go to several products, or to none")
    return sorted(stages, key=lambda stage: stage.formula.sites[-1].position), waiting.pop()


def _stage(site: Site) -> _Stage:
    if site.is_quantized:
        raise Decline("the scores are quantised")
    if type(site.params) not in (SoftmaxParameter, ReduceParameter):
        append_site(formula := Formula(site), site)
        return _Stage(with_readers(formula))
    line = (softmax_line if type(site.params) is SoftmaxParameter else reduce_line)(site)
    if list(line.axes) != [site.inputs[0].ndim - 1] or site.inputs[0].dtype.kind != "f":
        raise Decline("what follows does not work along the rows")
    return _Stage(with_readers(line.formula), line.statistic)


def _mixing(site: Site) -> BatchedProduct:
    """The second product. A device rule may have put spare rows before it, and a slice after."""
    shares, sites = site.inputs[0], [site]
    while isinstance(site.params, PadParameter) and len(sites) < 3:
        if len(readers := _readers(sites[-1])) != 1:
            raise Decline("the padded scores have several readers")
        sites += readers
    product = sites[len(sites) // 2]
    if len(product.inputs) < 2 or any(x.is_constant for x in product.inputs[:2]):
        raise Decline("no product with computed values follows")
    if len(sites) > 1 and not _adds_spare_rows(*sites):
        raise Decline("the scores are padded")
    return BatchedProduct(product, shares, sites)


def _adds_spare_rows(pad: Site, product: Site, cut: Site) -> bool:
    """Whether `cut` takes the rows of the product that `pad` has not added."""
    (x, paddings, *_), y = pad.inputs, product.outputs[0]
    is_known = all(spec.is_constant for spec in (paddings, *cut.inputs[1:]))
    if not (is_known and isinstance(cut.params, SlicingParameter) and cut.inputs[0] is y):
        return False
    if product.inputs[0] is not pad.outputs[0] or len(product.inputs) > 2:
        return False
    *others, (before, _), last = pad.params.widths(x, paddings)
    whole = workspace(y.shape, y.dtype)
    part = select(whole, cut.params.index(y.shape, *cut.inputs[1:]))
    is_start = is_same([part.offset, *part.strides], [0, *whole.strides])  # type: ignore[attr-defined]
    has_all = is_same(part.shape, (*x.shape[:-1], y.shape[-1]))
    return is_start and has_all and not (before or any(map(any, [*others, last])))


def _places(
    formulas: Sequence[Formula], stages: Sequence[_Stage], shares: TensorSpec
) -> tuple[dict[TensorSpec, int], int]:
    """Where in a row of the tile each formula's result starts, and the bytes of such a row."""
    starts: dict[TensorSpec, int] = {}
    holders, pitch = list[TensorSpec](), 0
    for at, formula in enumerate(formulas):
        y, later = formula.output, stages[at:]
        inner = (o for o in formula.operands if any(o.source is spec for spec in starts))
        if y.dtype.itemsize != 4 or not all(is_same(o.shape, o.source.shape) for o in inner):  # type: ignore[union-attr]
            raise Decline("the scores are rearranged, or kept as bytes")
        # A stage may write over what it is the last to read.
        dead = (x for x in holders if x is not shares and not any(s.reads(x) for s in later))
        if old := next((x for x in dead if is_same(x.shape, y.shape)), None):
            holders.remove(old)
            starts[y] = starts[old]
        else:
            starts[y], pitch = pitch, pitch + 128 * ceil_divide(y.shape[-1], 32)
        holders.append(y)
    if shares not in starts:
        raise Decline("the scores are the second product's right operand")
    return starts, pitch + 64  # an odd number of cache lines, so that rows meet in no cache set


def _finish(
    binding: FormulaBinding, formula: Formula, rows: dict[TensorSpec, Array]
) -> tuple[Finish, Arguments]:
    output = rows[formula.output]
    operands = [
        broadcast_to(rows[x], output.shape) if isinstance(x, TensorSpec) else x
        for x in binding.operands[formula]
    ]
    return finish_of(formula, by_row(output), list(map(by_row, operands)))


def _launch(
    binding: FormulaBinding, stages: Sequence[_Stage], stage: _Stage, rows: dict[TensorSpec, Array]
) -> Launch:
    finish = _finish(binding, stage.formula, rows)
    if stage.statistic is None:
        return map_launch(by_row(rows[stage.formula.output]).shape, *finish)
    if stage.x not in rows:
        raise Decline("the scores are only an operand")
    later = stages[stages.index(stage) + 1 :]
    is_operand = any(operand.source is stage.x for operand in stage.formula.operands)
    is_spent = not is_operand and not any(other.reads(stage.x) for other in later)
    return row_launch(stage.statistic, rows[stage.x][..., None], *finish, 1.0, is_spent=is_spent)
