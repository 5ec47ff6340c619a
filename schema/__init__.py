"""The wire format: .fbs files, and one reader and one writer driven by them."""

from opulate.schema.idl import Schema, load_schema, ms_schema
from opulate.schema.reader import Document, Record, read
from opulate.schema.writer import write

__all__ = ["Document", "Record", "Schema", "load_schema", "ms_schema", "read", "write"]
