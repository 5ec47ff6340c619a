"""The cases in tests/recorded."""

import functools
import io
import json
import zipfile
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "recorded"


@functools.cache
def contents(archive):
    with zipfile.ZipFile(FOLDER / f"{archive}.zip") as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def cases(*archives):
    return [
        {**case, "archive": archive}
        for archive in archives
        for case in json.loads(contents(archive)["manifest.json"])
    ]


def model_bytes(case):
    return contents(case["archive"])[case["file"]]


def recorded(case, prefix):
    data = contents(case["archive"]).get(f"{case['name']}.npz")
    arrays = dict(np.load(io.BytesIO(data))) if data else {}
    return [arrays[f"{prefix}{i}"] for i in range(sum(name.startswith(prefix) for name in arrays))]


def assert_as_recorded(outputs, case, type_of=lambda array: array.dtype):
    for got, want in zip(outputs, recorded(case, "out"), strict=True):
        assert (got.shape, type_of(got)) == (want.shape, type_of(want))
        got, want = got.astype(np.float64), want.astype(np.float64)
        peak = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=case["atol"] + case["rtol"] * peak)
