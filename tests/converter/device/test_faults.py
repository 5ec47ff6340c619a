"""Faults that take particular values, or more than one node, to show."""

import numpy as np
import pytest

import opulate
from opulate.converter.device import find_faults, legalize
from support.device import DeviceError, needs_device, run_on_device
from support.faults import CASES
from support.forms import Draw
from support.passes import ops, run


def is_right_on_device(model, feeds, expected):
    try:
        return np.array_equal(run_on_device(model, feeds)[0], expected)
    except DeviceError:
        return False


@pytest.mark.parametrize(("build", "expected"), CASES.values(), ids=CASES)
def test_the_fault_is_found_and_its_rewrite_gives_the_values(build, expected):
    d = Draw(0)
    model = d.builder.finish(y=build(d))
    before = model.to_bytes()
    faults = find_faults(model, try_rewrites=True)
    assert [fault.is_fixable for fault in faults if fault.can_fail] == [True]
    assert model.to_bytes() == before
    assert legalize(model) == [] == find_faults(model)
    np.testing.assert_array_equal(run(model, d.feeds)["y"], expected)


@needs_device
@pytest.mark.parametrize(("build", "expected"), CASES.values(), ids=CASES)
def test_the_fault_is_real_and_the_rewrite_mends_it(build, expected):
    d = Draw(0)
    model = d.builder.finish(y=build(d))
    assert not is_right_on_device(model, d.feeds, expected)
    legalize(model)
    assert is_right_on_device(model, d.feeds, expected)


def test_a_fault_with_no_equivalent_is_returned_and_left():
    d = Draw(0)
    model = d.builder.finish(y=d.add("CumSum", d.x([3]), d.feed([0]), name="running"))
    (fault,) = legalize(model)
    assert (
        str(fault) == "node 'running' (CumSum): MindSpore Lite 2.0.0 needs the axes as a constant"
    )
    assert ops(model) == ["CumSum"]


def test_fix_refuses_to_leave_a_fault_that_gives_wrong_numbers():
    d = Draw(0)
    lookups = [d.add("EmbeddingLookupFusion", d.x([3, 2]), [1], max_norm=1.0) for _ in "abc"]
    model = d.builder.finish(*lookups)
    with pytest.raises(opulate.ConversionError, match=r"and 2 more: .* does not scale by"):
        opulate.fix(model)
    assert ops(opulate.fix(model, allow_device_faults=True)) == ops(model)
