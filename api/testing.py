"""Checks for the authors of operators."""

from opulate.runtime.conformance import check_operator, constant

__all__ = ["check_operator", "constant"]
