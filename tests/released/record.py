"""Record the installed release: `python -m released.record COMMIT CHECKOUT CASE...`."""

import shutil
import sys
from pathlib import Path

from released import stored

from opulate.cli import main
from support.manual import BLOCK, script_of

_NOT_RUN = (
    "__pycache__",
    "build",
    "*.egg-info",
    "*.toml",
    "make_edges.py",
    "spread.py",
    "generate.py",
)


def record_models(folder, names):
    stored.register_custom()
    for name in names:
        path = folder / f"{name}.ms"
        stored.CASES[name].build().save(path, external_data=name == "external")
        assert main(["dump", str(path)]) == 0


def record_examples(folder, checkout):
    shutil.copytree(
        checkout / "examples",
        folder / "examples",
        ignore=shutil.ignore_patterns(*_NOT_RUN),
    )
    (folder / "manual").mkdir()
    for page in checkout / "README.md", *checkout.glob("docs/*.md"):
        text = page.read_text("utf-8")
        if blocks := [found[0] for found in BLOCK.finditer(text) if script_of(found[0])]:
            (folder / "manual" / page.name).write_text("\n\n".join(blocks) + "\n", "utf-8")


if __name__ == "__main__":
    release = Path(__file__).with_name(sys.argv[1])
    release.mkdir()
    record_models(release, sys.argv[3:])
    record_examples(release, Path(sys.argv[2]))
