"""Make edges.ms, an edge detector, and shapes.png, a picture to try it on.

SpaceToBatch, a convolution and BatchToSpace are how TensorFlow writes a dilated convolution. Here
it is a Sobel filter whose taps are two pixels apart.
"""

from pathlib import Path

import numpy as np

import opulate

HEIGHT, WIDTH = 64, 192
SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], np.float32)


def build_model() -> opulate.Model:
    """Grey pixels from 0 to 255 in; the strength of the edge at each, from 0 to 1, out."""
    # Four filters (rising and falling, across and down), each of rows, columns and one channel.
    slopes = np.stack([SOBEL, -SOBEL, SOBEL.T, -SOBEL.T])[..., None] / 255
    total = np.full((1, 1, 1, 4), 1 / 6)
    block, border, nothing = (2, 2), [[2, 2], [2, 2]], [[0, 0], [0, 0]]

    builder = opulate.Builder("edges")
    x = builder.input("image", (1, HEIGHT, WIDTH, 1))
    x = builder.add("SpaceToBatchND", x, block_shape=block, paddings=border, name="split")
    x = builder.add("Conv2DFusion", x, slopes, activation_type="RELU", name="sobel")
    x = builder.add("BatchToSpace", x, block_size=block, crops=nothing, name="merge")
    x = builder.add("Conv2DFusion", x, total, name="sum")
    return builder.finish(edges=x)


def draw_picture() -> np.ndarray:
    """A disc, a square and a triangle, white on black."""
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    disc = np.hypot(x - 33, y - 33) < 26
    square = (abs(x - 96) < 24) & (abs(y - 33) < 24)
    triangle = (abs(x - 159) < (y - 6) * 0.56) & (y < 57)
    return np.where(disc | square | triangle, 255, 0).astype(np.uint8)


if __name__ == "__main__":
    from PIL import Image

    folder = Path(__file__).parent
    build_model().save(folder / "edges.ms")
    Image.fromarray(draw_picture()).save(folder / "shapes.png", optimize=True)
