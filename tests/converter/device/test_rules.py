"""Random operators: rewrites keep their values, and what is left unflagged runs on the device."""

import pytest

import opulate
from opulate.converter.device import RULES, find_faults, legalize
from support.device import needs_device, run_on_device
from support.forms import GENERATORS, make_dynamic, mismatch, sample


def legalized_samples(name, seeds):
    for seed in seeds:
        if drawn := sample(name, seed):
            model, feeds, expected = drawn
            if seed % 4 == 3:
                make_dynamic(model)
            faults = [fault for fault in legalize(model) if fault.can_fail]
            yield seed, opulate.load(model.to_bytes()), faults, feeds, expected


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.slow
def test_rewrites_keep_the_values(name):
    samples = list(legalized_samples(name, range(16)))
    assert samples
    for seed, model, faults, feeds, expected in samples:
        outputs = opulate.Session(model, backend="numpy").run(feeds)
        assert list(outputs) == [f"y{i}" for i in range(len(expected))]
        assert mismatch(list(outputs.values()), expected, tolerance=1e-5) is None, seed
        left = [fault for fault in find_faults(model) if fault.can_fail]
        assert len(left) == len(faults), seed


@needs_device
@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_what_is_called_portable_is_right_on_the_device(name):
    for seed, model, faults, feeds, expected in legalized_samples(name, range(10)):
        if not faults:
            assert mismatch(run_on_device(model, feeds), expected, steps=2) is None, seed


def test_every_rule_names_real_operators_and_a_version():
    known = {*opulate.registry.primitive.primitive_types(), "*"}
    for rule in RULES:
        assert set(getattr(rule, "ops", ())) <= known and rule.seen_on, rule.text
