"""Where a computation runs."""

import enum


class ComputationMode(enum.Enum):
    """The device for a computation. `AUTO` follows the data."""

    CPU = "cpu"
    GPU = "gpu"
    AUTO = "auto"
