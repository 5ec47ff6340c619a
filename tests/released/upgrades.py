"""The steps in CHANGELOG.md that a release's examples need. The examples are never edited."""

from pathlib import Path
from typing import NamedTuple


class Upgrade(NamedTuple):
    changelog: str
    """Words of the step in CHANGELOG.md."""
    files: str
    old: str
    new: str


UPGRADES = [
    Upgrade(
        "Images need `--scale`",
        "722d9ee/manual/device.md",
        "-o edges_npu.ms -i examples/shapes.png",
        "-o edges_npu.ms -i examples/shapes.png --scale 1",
    ),
]


def upgraded(path):
    """The text of an example, as a user would have it after following the changelog."""
    text = path.read_text("utf-8")
    for upgrade in UPGRADES:
        if path in Path(__file__).parent.glob(upgrade.files):
            text = text.replace(upgrade.old, upgrade.new)
    return text
