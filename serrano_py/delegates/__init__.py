"""Ready-made delegates. One instance of each may watch many runs at once."""

from serrano_py.delegates.numerics import NumericsCheck
from serrano_py.delegates.profiler import Profiler
from serrano_py.delegates.progress import Progress
from serrano_py.delegates.telemetry import OpenTelemetry

__all__ = ["NumericsCheck", "OpenTelemetry", "Profiler", "Progress"]
