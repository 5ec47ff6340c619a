"""The reference FlatBuffers compiler, as an independent reader and writer."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import opulate.schema

MODEL_FBS = Path(opulate.schema.__file__).with_name("model.fbs")


def _flatc(*arguments):
    program = shutil.which("flatc", path=sysconfig.get_path("scripts")) or "flatc"
    subprocess.run([program, "--no-warnings", *map(str, arguments)], check=True)


def to_json(data, folder, fbs=MODEL_FBS):
    (folder / "read.bin").write_bytes(data)
    _flatc(
        "--json", "--strict-json", "--defaults-json", "-o", folder, fbs, "--", folder / "read.bin"
    )
    return json.loads((folder / "read.json").read_text(encoding="utf-8"))


def from_json(document, folder, fbs=MODEL_FBS):
    (folder / "written.json").write_text(json.dumps(document))
    _flatc("--binary", "-o", folder, fbs, folder / "written.json")
    return (folder / "written.ms").read_bytes()
