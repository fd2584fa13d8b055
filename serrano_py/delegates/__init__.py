"""Ready-made delegates. One instance of each may watch many runs at once."""

from serrano_py.delegates.profiler import Profiler
from serrano_py.delegates.progress import Progress

__all__ = ["Profiler", "Progress"]
