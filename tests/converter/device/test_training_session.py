"""The rules of the training session, against what a phone's gave for each case."""

import json
from pathlib import Path

import pytest

import opulate
from opulate.converter.device import find_faults
from opulate.converter.device.rules import PHONE_TRAINING

from .training_cases import CASES, STEPS, build

RECORDED = json.loads((Path(__file__).parents[2] / "recorded/phone_training.json").read_text())


def losses(model, feeds):
    trainer = opulate.Trainer(opulate.load(model.to_bytes()), "numpy")
    return [trainer.step(feeds) for _ in range(STEPS)]


def faults(model, words):
    found = find_faults(model, try_rewrites=True)
    return [f for f in found if words in f.rule.text and f.rule.seen_on == PHONE_TRAINING]


@pytest.mark.parametrize("words", CASES)
def test_the_fault_is_found_and_a_fixed_graph_trains_as_on_the_phone(words):
    model, feeds = build(words)
    fault, *_ = faults(model, words)
    assert fault.is_fixable == (words in RECORDED)
    if fault.is_fixable:
        fixed = opulate.fix(model)
        assert opulate.check(fixed, target="mindspore-lite").ok
        assert not faults(fixed, words)
        assert not faults(opulate.optimize(fixed), words)
        for graph in model, fixed:
            assert losses(graph, feeds) == pytest.approx(RECORDED[words], rel=1e-4)
