from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx
import pytest

from support.oracles import unless_old

from .onnx_nodes import node_tests, outcome

LEAST_MATCHES = 1885
"""With onnx 1.24. Other releases have other cases."""


def in_double_precision(case):
    """ONNX took this transform in float32, and its zeros are off by more than the tolerance."""
    if case.name != "test_dft_inverse_opset19":
        return case
    (((x,), _),) = case.data_sets
    y = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return replace(case, data_sets=[([x], [np.stack([y.real, y.imag], -1, dtype=np.float32)])])


@pytest.mark.slow
@unless_old("onnx", "expects results of Resize and MaxUnpool that 1.24 has changed")
def test_onnx_s_node_tests_match_or_are_refused():
    cases = defaultdict(dict)
    for case in node_tests():
        kind, reason = outcome(in_double_precision(case))
        cases[kind][case.name] = reason
    print({kind: len(names) for kind, names in cases.items()})
    assert cases["wrong"] == {}
    assert [name for name, why in cases["refused"].items() if why.startswith("when run")] == []
    is_measured_release = onnx.__version__.startswith("1.24.")
    assert len(cases["match"]) >= (LEAST_MATCHES if is_measured_release else 1000)
