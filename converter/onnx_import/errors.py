"""Kinds of refusal that the walk over a graph tells apart."""

from opulate.schema.errors import ConversionError, LimitError


class Undetermined(ConversionError):
    """A rank, an extent or a value is needed now, but known only at run time."""


class Malformed(ConversionError):
    """A node has operands that its operator's definition rules out."""


class TooLarge(LimitError):
    """Ends the whole conversion, not just one node's."""
