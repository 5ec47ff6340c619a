"""Checking a converted model against its source."""

from opulate.converter.source_runtimes import run_source

__all__ = ["run_source"]
