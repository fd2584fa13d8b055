"""The errors that the library raises."""


class SerranoError(Exception):
    """The base of every error that the library itself raises."""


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
