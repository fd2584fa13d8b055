"""NumPy, except that the arrays which it makes inside a traced function are traced too.

They can then be written to and indexed with traced values. Anywhere else, each name does just what
NumPy's does.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy

from serrano_py.tracing.proxies import constructor_for, is_constructor, proxy_for

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    __all__ = numpy.__all__
    __version__ = numpy.__version__

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if is_constructor(original := getattr(numpy, name)):
            return constructor_for(original, sys._getframe(1))
        return globals().setdefault(name, proxy_for(original))

    def __dir__() -> list[str]:
        return dir(numpy)

    # For `from serrano_py.numpy.linalg import norm`.
    sys.modules.update({f"{__name__}.{name}": __getattr__(name) for name in ("linalg", "fft")})
