"""Finding where a NaN or an infinity comes from."""

from __future__ import annotations

import numpy as np

from serrano_py.core.dtypes import is_float, native
from serrano_py.core.errors import NumericsError
from serrano_py.core.inference import title
from serrano_py.core.operator import Operator
from serrano_py.core.tensor import Tensor


class NumericsCheck:
    """Stops a run with a `NumericsError` at the first node whose result is not finite.

    No node starts before those that it reads have been checked, so the one that is named has made
    the value, or has it straight from a feed, a parameter or a constant. The runs are unfused and
    every result is copied: this is for finding a fault, and not for production. It sees inside
    branches and loops, and the error names the iteration.
    """

    sees_every_node = True

    def operator_did_end_computation(self, op: Operator, output_tensors: list[Tensor]) -> None:
        for index, tensor in enumerate(output_tensors):
            if found := _findings(tensor):
                name = f"output {index}" if tensor.label is None else f"its result {tensor.label!r}"
                raise NumericsError(f"{title(op)} made {found} in {name}, of shape {tensor.shape}.")

    def operator_did_end_grads_computation(self, op: Operator, grads: dict[str, Tensor]) -> None:
        for name, tensor in grads.items():
            if found := _findings(tensor):
                raise NumericsError(
                    f"{title(op)} made {found} in the gradient {name!r}, of shape {tensor.shape}."
                )


def _findings(tensor: Tensor) -> str:
    """What is not finite, in words; empty if everything is."""
    array = tensor.numpy()
    if not is_float(native(array.dtype)) or (finite := np.isfinite(array)).all():
        return ""
    nans = int(np.count_nonzero(np.isnan(array)))
    infinities = array.size - int(np.count_nonzero(finite)) - nans
    counts = [(nans, "NaN", "NaNs"), (infinities, "infinity", "infinities")]
    found = " and ".join(f"{n} {one if n == 1 else many}" for n, one, many in counts if n)
    first = tuple(map(int, np.unravel_index(np.argmin(finite), array.shape)))
    return f"{found} (first at {first})" if array.ndim else found
