"""Where a computation runs."""

import enum
from typing import Literal, TypeAlias


class ComputationMode(enum.Enum):
    """The device for a computation. `AUTO` follows the data."""

    CPU = "cpu"
    GPU = "gpu"
    AUTO = "auto"


#: What the factors of a product may be rounded to. With "float32" they stay as the graph has them.
Precision: TypeAlias = Literal["float32", "bfloat16", "int8"]
