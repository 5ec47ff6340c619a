"""Running models: shapes, fusion, the memory plan, threads, control flow and profiling."""

from opulate.runtime.profile import StepProfile
from opulate.runtime.session import Session

__all__ = ["Session", "StepProfile"]
