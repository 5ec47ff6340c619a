"""Each TFLite operator computes what LiteRT does: as imported, as converted, and on a device."""

import copy
import warnings

import numpy as np
import pytest

import opulate
from opulate import PortabilityWarning
from opulate.converter.importers.tflite import import_tflite
from support.device import needs_device, run_on_device
from support.tflite import assert_like_litert, run
from support.tflite_cases import FLOAT, QUANTIZED

pytest.importorskip("ai_edge_litert")
pytestmark = pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")

# For these, LiteRT's reference kernels differ from the ones that it uses by default.
BY_DEFAULT_KERNELS = ("LOCAL_RESPONSE_NORMALIZATION-0",)

CASES = {name: (graph, {"optimized": name in BY_DEFAULT_KERNELS}) for name, graph in FLOAT.items()}
CASES |= {f"quantized-{name}": (graph, {"steps": 1}) for name, graph in QUANTIZED.items()}

NEED_FIXED_SHAPES = ("BROADCAST_ARGS-0", "SUM-1", "UNIDIRECTIONAL_SEQUENCE_LSTM-1")


@pytest.mark.parametrize("name", CASES)
def test_an_operator_matches_litert(name):
    graph, how = CASES[name]
    data = graph.to_bytes()
    assert_like_litert(run(import_tflite(data).model, graph.feeds), data, graph.feeds, **how)


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_FIXED_SHAPES])
@pytest.mark.slow
def test_an_operator_matches_litert_with_a_dynamic_batch(name):
    graph, how = copy.deepcopy(CASES[name])
    fixed = graph.to_bytes()
    for value in graph.inputs:
        if value.data.ndim:
            value.fields["shape_signature"] = [-1, *value.data.shape[1:]]
    model = opulate.convert(graph.to_bytes())
    assert all(tensor.shape[:1] in ((), (-1,)) for tensor in model.inputs)
    assert_like_litert(run(model, graph.feeds), fixed, graph.feeds, **how)


def test_a_merged_bidirectional_lstm_joins_its_two_outputs():
    """LiteRT's own merged result varies from run to run, so its separate ones are the yardstick."""
    graph = copy.deepcopy(FLOAT["BIDIRECTIONAL_SEQUENCE_LSTM-0"])
    separate = graph.to_bytes()
    _, _, outputs, options = graph.operators[0]
    outputs.pop()
    options["merge_outputs"] = True
    (merged,) = run(import_tflite(graph.to_bytes()).model, graph.feeds)
    assert_like_litert(np.split(merged, 2, axis=2), separate, graph.feeds)


@needs_device
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_device_agrees_unless_the_conversion_warns(name):
    graph, how = CASES[name]
    data = graph.to_bytes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PortabilityWarning)
        model = opulate.convert(data)
    if any(warning.category is PortabilityWarning for warning in caught):
        pytest.skip(str(caught[0].message))
    # The official cosine is the least exact of its functions.
    found = run_on_device(model, graph.feeds)
    assert_like_litert(found, data, graph.feeds, rtol=2e-3, **how)
