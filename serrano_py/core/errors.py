"""The errors that the library raises."""

from serrano_py.core.text import printable


class SerranoError(Exception):
    """The base of every error that the library itself raises."""

    def __str__(self) -> str:
        """A message may quote a model's own names, and is likely to end up in a terminal.

        It keeps its lines, since it may also show a matrix or a compiler's log.
        """
        return "\n".join(map(printable, super().__str__().split("\n")))


class InputError(SerranoError, ValueError):
    """Shapes, types, settings or values that an operator or a model cannot take."""


class ModelError(SerranoError):
    """A model that is damaged, or that needs something which is not supported."""


class NumericsError(SerranoError):
    """A NaN or an infinity appeared where it was being watched for."""


class DeviceError(SerranoError):
    """The device that was asked for cannot do the work."""


class OverloadedError(SerranoError):
    """The scheduler already holds as many runs as its `max_pending` allows."""
