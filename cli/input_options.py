"""The options that describe a model's inputs: --shape, --input, --seed and those for images."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from opulate.base.errors import InputError
from opulate.inputs.images import ImageOptions
from opulate.schema.dtypes import Shape

_SHAPE = re.compile(r"(?:(?P<name>.+)[=:])?\s*[\[(]?(?P<extents>(-?\d[-\d\s,xX×]*)?)[\])]?")
_NO_EXTENT = re.compile(r"\d{11}|\d-|-(?!1(?!\d))")
_UNNAMED_LIST = re.compile(r"[\d,]+(:[\d,]+)+")


def parse_shapes(texts: Sequence[str]) -> dict[str, Shape]:
    """Shapes from "NAME=1,224,224,3" or "1x224x224x3", and from the official tools' lists:
    "a:1,8;b:1,4" and "1,8:1,4".

    An extent of -1 is dynamic. A shape with no name gets its position as the key, such as "0".
    """
    shapes: dict[str, Shape] = {}
    lists = [text.replace(":", ";") if _UNNAMED_LIST.fullmatch(text) else text for text in texts]
    parts = [part.strip() for text in lists for part in text.split(";") if part.strip()]
    for position, part in enumerate(parts):
        if not (match := _SHAPE.fullmatch(part)) or _NO_EXTENT.search(match["extents"]):
            raise InputError(f"expected a shape such as NAME=1,224,224,3, found {part[:80]!r}")
        extents = re.findall(r"-?\d+", match["extents"])
        shapes[(match["name"] or str(position)).strip()] = tuple(map(int, extents))
    return shapes


def _shapes(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    try:
        return parse_shapes(texts)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


shape_option = click.option(
    "--shape",
    "--inputShapes",
    "--inputShape",
    "shapes",
    metavar="[NAME=]1,8,8,3",
    multiple=True,
    callback=_shapes,
    help="The shape of an input. Repeat for several.",
)


input_option = click.option(
    "-i",
    "--input",
    "sources",
    metavar="[NAME=]FILE",
    multiple=True,
    help="An input: .npy, .npz, raw .bin or an image. Repeat for several.  [default: random]",
)


seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed of random inputs."
)


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        quotients = [part.partition("/") for part in text.split(",")]
        numbers = tuple(float(top) / float(bottom or 1) for top, _, bottom in quotients)
    except (ValueError, ZeroDivisionError):
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise click.BadParameter(f"expected numbers such as 1/255 or 124,117,104, found {text!r}")
    return numbers


def image_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for images, which `command` takes as one `ImageOptions` called `image`."""

    def choice(*words: str) -> Any:
        return click.Choice(words, case_sensitive=False)

    @click.option("--mean", metavar="M[,M,M]", callback=_numbers, help="Subtract from each pixel.")
    @click.option(
        "--scale", metavar="S[,S,S]", callback=_numbers, help="Then multiply by, such as 1/255."
    )
    @click.option("--channel-order", type=choice("rgb", "bgr"), default="rgb", show_default=True)
    @click.option("--layout", type=choice("nhwc", "nchw"), help="[default: by the input's shape]")
    @functools.wraps(command)
    def with_image(mean: Any, scale: Any, channel_order: Any, layout: Any, **others: Any) -> None:
        image = ImageOptions(mean=mean, scale=scale, channel_order=channel_order, layout=layout)
        command(image=image, **others)

    return with_image
