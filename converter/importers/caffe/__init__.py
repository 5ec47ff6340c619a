"""Caffe's nets as .ms graphs. Importing this registers the rules."""

from opulate.converter.importers.caffe import detection, layers, shapes, windows  # noqa: F401 (they register)
from opulate.converter.importers.caffe.file import RULES
from opulate.converter.importers.caffe.net import import_caffe

__all__ = ["import_caffe", "reg_caffe_import"]

reg_caffe_import = RULES.__call__
"""Registers `rule(node, *inputs, **attributes)` for layers. Blobs follow the bottoms."""
