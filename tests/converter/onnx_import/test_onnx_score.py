from collections import defaultdict

import onnx
import pytest

from support.oracles import unless_old

from .onnx_nodes import node_tests, outcome

LEAST_MATCHES = 1884
"""With onnx 1.24. Other releases have other cases."""


@pytest.mark.slow
@unless_old("onnx", "expects results of Resize and MaxUnpool that 1.24 has changed")
def test_onnx_s_node_tests_match_or_are_refused():
    cases = defaultdict(dict)
    for case in node_tests():
        kind, reason = outcome(case)
        cases[kind][case.name] = reason
    print({kind: len(names) for kind, names in cases.items()})
    assert cases["wrong"] == {}
    assert [name for name, why in cases["refused"].items() if why.startswith("when run")] == []
    is_measured_release = onnx.__version__.startswith("1.24.")
    assert len(cases["match"]) >= (LEAST_MATCHES if is_measured_release else 1000)
