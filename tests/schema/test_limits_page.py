from dataclasses import asdict
from pathlib import Path

from opulate import Limits


def test_the_manual_states_every_default():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
    for name, value in asdict(Limits()).items():
        shown = f"{value >> 30} GiB" if name.endswith("bytes") else f"{value:,}"
        assert f"| `{name}` | {shown} |" in page
