"""The rules for the runtime that phones have, against the outcomes that were recorded on it."""

import json

import pytest

import opulate
from opulate.converter.device import find_faults
from opulate.converter.device.rules import DESKTOP, PHONE_FLOAT16
from support.device import PYTHON, needs_device
from support.forms import mismatch
from support.passes import ops

from . import phone_cases

RECORDED = json.loads(phone_cases.RECORDING.read_text("utf-8"))
MENDED = phone_cases.IN_FLOAT32 | phone_cases.IN_FLOAT16


def fault_named(model, words):
    faults = find_faults(model, try_rewrites=True)
    return next(fault for fault in faults if words.split(": ")[-1] in fault.rule.text)


@pytest.mark.parametrize("words", MENDED)
def test_a_recorded_fault_is_found_and_becomes_the_form_that_was_recorded_as_right(words):
    (model, runs), recorded = phone_cases.build(words), RECORDED[words]
    assert recorded["as written"] != "right" and fault_named(model, words).is_fixable
    fixed = opulate.load(opulate.fix(model).to_bytes())
    assert (" ".join(ops(fixed)), "right") == (recorded["fixed nodes"], recorded["fixed"])
    for found, expected in zip(
        *(phone_cases.results(m, runs) for m in (fixed, model)), strict=True
    ):
        assert mismatch(found, expected, tolerance=1e-5) is None
    assert not any(fault.is_fixable for fault in find_faults(fixed, try_rewrites=True))


@needs_device
@pytest.mark.slow
@pytest.mark.parametrize("words", MENDED)
def test_the_form_for_phones_is_right_on_the_desktop_too(words):
    model, runs = phone_cases.build(words)
    expected = phone_cases.results(model, runs)
    assert phone_cases.outcome(PYTHON, opulate.fix(model), runs, expected, float16=False) == "right"


@pytest.mark.parametrize("words", phone_cases.WITH_ADVICE)
def test_a_fault_with_no_way_round_says_what_the_app_must_do(words):
    fault = fault_named(opulate.fix(phone_cases.build(words)[0]), words)
    assert RECORDED[words]["fixed"] != "right"
    assert "; the app must l" in str(fault) and not fault.can_fail
    assert (fault.rule.seen_on == PHONE_FLOAT16) == phone_cases.enables_float16(words)


@pytest.mark.parametrize("words", phone_cases.SOUND)
def test_a_form_that_was_recorded_as_right_has_no_finding(words):
    faults = find_faults(phone_cases.build(words)[0])
    seen_on_phones = [fault for fault in faults if fault.rule.seen_on != DESKTOP]
    if not phone_cases.enables_float16(words):
        seen_on_phones = [fault for fault in seen_on_phones if fault.can_fail]
    assert (RECORDED[words]["as written"], seen_on_phones) == ("right", [])


@pytest.mark.parametrize("words", phone_cases.UNMENDED)
def test_a_form_that_fails_and_has_no_rewrite_is_an_error(words):
    (finding,) = opulate.check(phone_cases.build(words)[0], target="mindspore-lite").findings
    assert words in finding.message and finding.is_certain and not finding.is_fixable
    assert RECORDED[words]["fixed"] == "fails"
