"""Image files as a model's input, and tensors as pictures."""

from __future__ import annotations

import io
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np

from opulate.base.errors import FileError, InputError, import_extra
from opulate.registry import TensorSpec
from opulate.schema.dtypes import FLOAT32, Array, Shape

ChannelOrder: TypeAlias = Literal["rgb", "bgr"]
Layout: TypeAlias = Literal["nhwc", "nchw"]

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)

_BITS_TAG, _PHOTOMETRIC_TAG = 258, 262  # TIFF's; a photometric value of 0 means that 0 is white
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FILTERS = {"LINEAR": "BILINEAR", "NEAREST": "NEAREST", "CUBIC": "BICUBIC"}
_SHADES = " .:+*#"

HOW_TO_SCALE = (
    "the model takes real numbers, and does not say which range of pixels it was trained "
    "on; give --scale 1/255 for 0 to 1, --mean 127.5 --scale 1/127.5 for -1 to 1, or "
    "--scale 1 for 0 to 255 (in a configuration file, normalize_mean and normalize_std)"
)


class ScaleNeeded(InputError):
    """An image cannot become a model's input until the user says how its pixels are scaled."""


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """A pixel from 0 to 255 becomes (pixel - mean) * scale, in the model's channel order."""

    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    channel_order: ChannelOrder = "rgb"
    layout: Layout | None = None
    """For an input whose shape does not tell."""
    resize_method: str = "LINEAR"
    """Or "NEAREST" or "CUBIC"."""
    needs_scale: bool = False
    """Whether an input of real numbers refuses images while `scale` is None."""


def read_image(data: bytes, spec: TensorSpec, options: ImageOptions) -> Array:
    """The image in `data`, resized to the input `spec`, with a batch axis if that has one."""
    if spec.ndim not in (2, 3, 4):
        raise InputError(f"an image needs an input of rank 2 to 4, but this one is {spec}")
    shape = (*spec.shape, 1) if spec.ndim == 2 else spec.shape[-3:]
    channels_first = spec.ndim > 2 and has_channels_first(shape, options.layout)
    height, width, channels = (*shape[1:], shape[0]) if channels_first else shape
    if channels not in (-1, *_MODES):
        raise InputError(f"an image has 1, 3 or 4 channels, but the input {spec} has {channels}")
    pixels = _pixels(data, height, width, _MODES.get(channels, "RGB"), options.resize_method)
    if options.channel_order == "bgr":
        pixels[..., :3] = pixels[..., :3][..., ::-1].copy()
    values = _normalised(pixels, spec, options)
    values = values.transpose(2, 0, 1) if channels_first else values
    return values[..., 0] if spec.ndim == 2 else values[None] if spec.ndim == 4 else values


def has_channels_first(shape: Shape, layout: str | None) -> bool:
    if layout:
        return layout == "nchw"
    return shape[-1] not in _MODES and shape[0] in _MODES


def _pixels(data: bytes, height: int, width: int, mode: str, resize_method: str) -> Array:
    images, operations = (import_extra(f"PIL.{name}", "image") for name in ("Image", "ImageOps"))
    try:
        with images.open(io.BytesIO(data)) as file:
            image = operations.exif_transpose(file)  # as a viewer shows a photograph
            if image.mode.startswith(("I", "F")):  # which convert would clip instead of scaling
                image = images.fromarray(_deep_grey(np.asarray(image), file))
            else:
                image = (image if mode == "RGBA" else _opaque(image, images)).convert(mode)
    except images.UnidentifiedImageError as error:
        raise FileError("cannot read it as an image: Pillow does not know its format") from error
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise FileError(f"cannot read it as an image: {error}") from error
    size = (image.width if width < 0 else width, image.height if height < 0 else height)
    if 0 in size:
        raise InputError(f"an image cannot be resized to {size[1]}x{size[0]}")
    pixels = np.array(image.resize(size, images.Resampling[_FILTERS[resize_method]]), FLOAT32)
    if image.mode == "F":
        return np.dstack([np.full_like(pixels, 255) if band == "A" else pixels for band in mode])
    return np.atleast_3d(pixels)


def _deep_grey(values: Array, file: Any) -> Array:
    """Samples of more than 8 bits, as floats from 0 to 255."""
    tags = getattr(file, "tag_v2", {})
    if values.dtype.kind == "u" or (values.dtype.kind == "i" and not tags):
        white = 2 ** tags.get(_BITS_TAG, (16,))[0] - 1  # Pillow stretches a PGM's to 16 bits
    else:
        white = _white_of(values)
    grey = values * (255 / white)
    return np.asarray(255 - grey if tags.get(_PHOTOMETRIC_TAG) == 0 else grey, FLOAT32)


def _white_of(values: Array) -> int:
    """For floats and signed integers, whose files do not state it."""
    low, high = values.min(), values.max()
    if values.dtype.kind == "f" and 0 <= low <= high <= 1:
        return 1
    if 0 <= low <= high <= 255 and (values == values.round()).all():
        return 255
    raise InputError(
        f"its pixels run from {low:g} to {high:g}, so black and white are unknown; "
        "scale them to floats from 0 to 1, or give the array as a .npy file"
    )


def _opaque(image: Any, images: ModuleType) -> Any:
    """`image` on white, or on black if all of it is light. Dropping alpha would lose a drawing."""
    if "A" not in image.getbands() and "transparency" not in image.info:
        return image
    image = image.convert("RGBA")
    grey, alpha = np.moveaxis(np.asarray(image.convert("LA")), -1, 0)
    is_light = alpha.any() and grey[alpha > 0].min() > 127
    backdrop = images.new("RGBA", image.size, "black" if is_light else "white")
    return images.alpha_composite(backdrop, image)


def _normalised(pixels: Array, spec: TensorSpec, options: ImageOptions) -> Array:
    channels = pixels.shape[-1]
    for name, values in ("--mean", options.mean), ("--scale", options.scale):
        if values and len(values) not in (1, channels):
            expected = "1 value" + f" or {channels}" * (channels > 1)
            raise InputError(f"{name}: expected {expected}, found {len(values)}")
    is_raw = options.mean is None and options.scale is None
    takes_reals = spec.dtype.kind == "f" or (spec.quant and not is_raw)
    if options.needs_scale and options.scale is None and takes_reals:
        raise ScaleNeeded(HOW_TO_SCALE)
    if spec.dtype.kind in "iu" and (is_raw or not spec.quant):
        pixels = pixels.round()  # those of a deep image have fractions
    if is_raw and spec.dtype == np.int8:
        return pixels - 128  # an int8 image input is a uint8 one, shifted
    real = (pixels - np.array(options.mean or 0, FLOAT32)) * np.array(options.scale or 1, FLOAT32)
    return spec.quant.quantize(real, spec.dtype) if spec.quant and not is_raw else real


def is_picture(shape: Shape) -> bool:
    """Whether `shape` is plainly a batch of images: a plane, and 1, 3 or 4 channels."""
    return len(shape) == 4 and any(
        channels in _MODES and all(extent < 0 or extent > 1 for extent in plane)
        for channels, plane in ((shape[3], shape[1:3]), (shape[1], shape[2:]))
    )


def as_picture(array: Array, layout: str | None = None) -> Array | None:
    """`array` as height, width and channels from 0 to 1, if it has the shape of one image.

    Floats from 0 to 1 and bytes keep their brightness; other values are stretched to fit.
    """
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf" or not pixels.size:
        return None
    if pixels.ndim == 3 and has_channels_first(pixels.shape, layout):
        pixels = pixels.transpose(1, 2, 0)
    pixels = np.nan_to_num(np.atleast_3d(pixels).astype(np.float64), posinf=0, neginf=0)
    if pixels.shape[-1] not in _MODES or min(pixels.shape[:2]) < 2:
        return None
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    if array.dtype in (np.int8, np.uint8):
        low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
    picture: Array = (pixels - low) / (high - low)
    return picture


def encode_image(array: Array, suffix: str, layout: str | None = None) -> bytes:
    picture = as_picture(array, layout)
    if picture is None:
        raise InputError(f"expected one image of 1, 3 or 4 channels, found {TensorSpec.of(array)}")
    images, file = import_extra("PIL.Image", "image"), io.BytesIO()
    pixels = (255 * picture).round().astype(np.uint8)
    image = images.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    try:
        image.save(file, images.registered_extensions()[suffix])
    except (KeyError, OSError) as error:
        raise InputError(f"Pillow cannot write this image as {suffix}: {error}") from error
    return file.getvalue()


def sketch(picture: Array, columns: int = 64, rows: int = 24) -> list[str]:
    """The result of `as_picture` as lines of text, whose characters are twice as high as wide."""
    grey = picture[..., :3].mean(axis=-1)
    step = max(1, grey.shape[1] / columns, grey.shape[0] / rows / 2)
    for axis, size in (0, 2 * step), (1, step):
        starts = np.arange(0, grey.shape[axis] - 0.5, size).astype(int)
        counts = np.diff(starts, append=grey.shape[axis])
        grey = np.add.reduceat(grey, starts, axis) / np.expand_dims(counts, 1 - axis)
    levels = (grey / (grey.max() or 1) * (len(_SHADES) - 1)).round().astype(int)
    return ["".join(_SHADES[level] for level in row).rstrip() for row in levels]
