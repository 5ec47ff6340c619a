"""Running models: shapes, fusion, the memory plan, threads, control flow and profiling."""

from opulate.runtime.session import Session
from opulate.runtime.watch import StepProfile

__all__ = ["Session", "StepProfile"]
