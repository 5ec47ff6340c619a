from dataclasses import asdict
from pathlib import Path

import pytest

from opulate import Builder, LimitError, Limits, Session
from support.command import EDGES, invoke


def test_the_manual_states_every_default():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
    for name, value in asdict(Limits()).items():
        shown = f"{value >> 30} GiB" if name.endswith("bytes") else f"{value:,}"
        assert f"| `{name}` | {shown} |" in page


def test_the_defaults_admit_a_4k_image_through_64_channels():
    builder = Builder()
    x = builder.input("x", (1, 2160, 4096, 64))
    model = builder.finish(y=builder.add("Softmax", builder.add("Abs", x)) + x)
    assert Session(model, "numpy").output_names == ["y"]  # planned, in pages that are not touched


def test_an_error_says_how_to_raise_the_limit():
    error = invoke("run", EDGES, "--limit", "max_tensor_bytes=100").error
    assert "`--limit max_tensor_bytes=N`" in error
    assert "`with opulate.Limits(max_tensor_bytes=N).in_force():`" in error
    with Limits(max_rank=2).in_force(), pytest.raises(LimitError, match="max_rank=2"):
        Builder().add("Abs", [[[1.0]]])
