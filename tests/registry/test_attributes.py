"""Any field that pydantic can validate survives a file."""

import dataclasses
import datetime
import decimal
import enum
import math
import struct
from pathlib import PurePosixPath
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import opulate


class Mode(enum.Enum):
    FAST = "fast"


class Level(enum.Enum):
    HIGH = 2


class Box(pydantic.BaseModel):
    name: str
    sides: tuple[int, int]


@dataclasses.dataclass
class Point:
    x: float


@pytest.fixture(autouse=True)
def _scope():
    with opulate.scoped_registrations():
        yield


def register(**fields):
    cls = pydantic.create_model("Probe", __base__=opulate.OpParameter, **fields)
    return opulate.reg_populate("Custom:Probe")(cls)


def reloaded(model):
    return opulate.load(model.to_bytes()).nodes[0]


def model_with(**attrs):
    builder = opulate.Builder()
    return builder.finish(builder.add("Custom:Probe", builder.input("x", (1,)), **attrs))


VALUES = [
    (list[int], [[1, 2], [3], []]),
    (tuple[float, ...], [(0.1, -1e-30), (math.inf,)]),
    (tuple[int, str, bool], [(1, "a", True), (0, "a,b", False)]),
    (list[str], [["a", "b"], ["a,b", ""], [""], ["[1]"], ['["a"]'], ["ü"]]),
    (list[list[int]], [[[1, 2], [3]], [[]]]),
    (list[bytes], [[b"\xff,", b""]]),
    (list[Level], [[Level.HIGH, Level.HIGH]]),
    (frozenset[int], [frozenset({3, 1})]),
    (dict[int, tuple[int, ...]], [{1: (2, 3)}, {}]),
    (Literal["a", "b"], ["b"]),
    (Literal[1, 2, True], [2]),
    (Mode, [Mode.FAST]),
    (Level, [Level.HIGH]),
    (bool, [False, True]),
    (pydantic.StrictInt, [3]),
    (str, ["", "null", "3", "\x1e3"]),
    (bytes, [b"\x1e3", b"\xff"]),
    (int | None, [None, 0]),
    (str | None, [None, "null", ""]),
    (str | int, [3, "3"]),
    (int | list[int], [[3], 3]),
    (complex, [1 + 2j]),
    (Box, [Box(name="b", sides=(1, 2))]),
    (Point, [Point(0.5)]),
    (decimal.Decimal, [decimal.Decimal("0.10")]),
    (datetime.date, [datetime.date(2020, 2, 29)]),
    (PurePosixPath, [PurePosixPath("a/b")]),
    (Annotated[list[int], opulate.Binary("int16")], [[1, -2], [7], []]),
    (Annotated[float, opulate.Binary("float32")], [0.1]),
    (Annotated[tuple[int, ...], opulate.Binary("uint8")] | None, [(255, 0)]),
]


@pytest.mark.parametrize(("annotation", "values"), VALUES, ids=lambda x: str(x)[:40])
def test_a_field_survives_building_and_editing(annotation, values):
    register(field=(annotation, ...))
    edited = model_with(field=values[-1])
    for value in values:
        edited.nodes[0].update(field=value)
        for model in edited, model_with(field=value):
            found = reloaded(model).params.field
            assert (type(found), found) == (type(value), value)


def test_none_is_not_the_default():
    register(limit=(int | None, 5))
    assert reloaded(model_with(limit=None)).params.limit is None
    assert reloaded(model_with()).params.limit == 5


def test_plain_values_stay_plain_text():
    register(sizes=(list[int], ...), mode=(Mode, ...), on=(bool, ...), gap=(int | None, None))
    node = reloaded(model_with(sizes=np.array([1, 2]), mode=Mode.FAST, on=True, gap=None))
    assert node.primitive.attrs == {"sizes": b"1,2", "mode": b"fast", "on": b"1"}


def test_binary_fields_are_packed_as_cpp_packs_them():
    register(
        sizes=(Annotated[tuple[int, ...], opulate.Binary("int32")], ...),
        header=(Annotated[tuple[int, float], opulate.Binary("i2,f8")], ...),
    )
    packed = {"sizes": struct.pack("<2i", 1, -2), "header": struct.pack("<hd", 3, 0.5)}
    assert model_with(sizes=[1, -2], header=(3, 0.5)).nodes[0].primitive.attrs == packed
    assert dict(model_with(**packed).nodes[0].params) == {"sizes": (1, -2), "header": (3, 0.5)}
    with pytest.raises(opulate.ModelError, match="sizes: 3 bytes are no whole number of int32"):
        model_with(**packed | {"sizes": b"abc"})
    with pytest.raises(opulate.ModelError, match="sizes: expected one int32"):
        model_with(**packed | {"sizes": [1.5]})


def test_an_alias_names_the_attribute():
    register(kernel_size=(list[int], pydantic.Field(alias="kernelSize")))
    model = model_with(kernelSize=[3, 3])
    model.nodes[0].update(kernel_size=[5])
    assert reloaded(model).primitive.attrs == {"kernelSize": b"5"}


def test_an_array_field():
    @opulate.reg_populate("Custom:Probe")
    class Table(opulate.OpParameter, arbitrary_types_allowed=True):
        values: Annotated[np.ndarray, opulate.Binary("float32")]

    model = model_with(values=np.float32([1, 2]))
    model.nodes[0].update(values=np.float32([3, 4]))
    assert reloaded(model).params.values.tolist() == [3, 4]


def test_a_validator_that_decodes_the_bytes_still_gets_them():
    parse = pydantic.BeforeValidator(lambda data: [int(x) for x in data.split(b"x")])
    register(size=(Annotated[list[int], parse], ...))
    assert reloaded(model_with(size="3x4")).params.size == [3, 4]


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (list[pydantic.PositiveInt], [1, -2], r"field\[1\]: should be greater than 0"),
        (Literal["a", "b"], "c", "field: should be 'a' or 'b'"),
        (int, "many", "field: should be a valid integer"),
    ],
)
def test_a_wrong_value_is_named(annotation, value, words):
    register(field=(annotation, ...))
    with pytest.raises(opulate.ModelError, match=words):
        model_with(field=value)


def test_a_misspelt_attribute_warns():
    cls = register(amount=(int, 1))
    with pytest.warns(opulate.PluginWarning, match=r"'amont' \(did you mean 'amount'"):
        model = model_with(amont=2)
    assert model.nodes[0].primitive.attrs == {"amont": b"2"}
    with pytest.raises(opulate.LimitError, match="not know the attribute 'amont'"):
        opulate.Session(model)

    @opulate.reg_populate("Custom:Probe", override=True)
    def populate(primitive):
        return cls(amount=primitive.attrs.get("amount", 1))

    with pytest.warns(opulate.PluginWarning, match="'amont'"):
        model_with(amont=2)
