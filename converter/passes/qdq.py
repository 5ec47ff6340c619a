"""Dequantise, float operator, quantise: one int8 operator."""

from __future__ import annotations

from opulate.converter.passes.editor import Editor, Replacement
from opulate.graph import Node


def fuse(editor: Editor, node: Node) -> Replacement:
    return None
