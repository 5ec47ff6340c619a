import numpy as np
import pytest

import opulate
from support.onnx_text import check, convert, floats, model_of


def filling(statements, count="n", start="e"):
    """A loop whose statements make the sequence s2 of s."""
    return f"""e = SequenceEmpty() r = Loop<body = b (int64 i, bool c, seq(float[]) s) =>
        (bool c2, seq(float[]) s2) {{ {statements} }}>({count}, go, {start})"""


def agrees(text, **arrays):
    return check(text, go=True, zero=[0], one=[1], **arrays)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("repeats", [[2, 1, 3], [1, 0, 2]])
@pytest.mark.slow
def test_repeat_interleave_as_pytorch_exports_it(axis, repeats):
    body = """c2 = Identity(c) part = SequenceAt(parts, i) times = SequenceAt(counts, i)
        target = Concat<axis=0>(before, times, after) item = Expand(part, target)
        s2 = SequenceInsert(s, item)"""
    model = agrees(
        f"""size = Shape(x1) ones = Expand(one, size) n = Squeeze(size)
        parts = SplitToSequence<axis={axis}>(x, ones) counts = SplitToSequence(x1, ones)
        {filling(body)} y = ConcatFromSequence<axis={axis}>(r)""",
        dynamic={"x": {axis}, "x1": {0}},
        on_device=0 not in repeats,
        x=floats(3, 3, 3),
        x1=repeats,
        before=np.ones(axis, np.int64),
        after=np.ones(2 - axis, np.int64),
    )
    assert len(model.subgraphs) > 1


def test_a_loop_reads_the_sequence_that_it_fills():
    body = """c2 = Identity(c) last = SequenceAt(s, back) row = SequenceAt(rows, i)
        item = Add(last, row) s2 = SequenceInsert(s, item)"""
    agrees(
        f"""rows = SplitToSequence<keepdims=0>(x) n = SequenceLength(rows)
        first = SequenceConstruct(w) {filling(body, start="first")}
        y = ConcatFromSequence<axis=1, new_axis=1>(r) y1 = SequenceAt(r, back)
        count = SequenceLength(r) y2 = Unsqueeze(count, zero)""",
        dynamic={"x": {0}},
        x=floats(4, 3),
        w=floats(3),
        back=-1,
    )


def test_a_loop_with_a_sequence_may_end_early():
    body = """item = Gather(x, i) top = ReduceMax<keepdims=0>(item) c2 = Less(top, limit)
        s2 = SequenceInsert(s, item)"""
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    agrees(f"{filling(body)} y = ConcatFromSequence<axis=0>(r)", x=x, n=4, limit=4.0)


def test_other_changes_to_an_open_sequence_are_refused():
    body = "c2 = Identity(c) s2 = SequenceInsert(s, x, i)"
    text = f"{filling(body, count='x1')} y = ConcatFromSequence<axis=0>(r)"
    with pytest.raises(opulate.ConversionError, match="SequenceInsert"):
        convert(model_of(text, x=floats(3), x1=2, go=True))
