"""The formula after a product or a window, which on a GPU is a launch of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from serrano_py.backends.cuda import formulas
from serrano_py.backends.cuda.kernels import Emitter
from serrano_py.compiler.steps import View
from serrano_py.core.dtypes import DType
from serrano_py.scalar.expression import Scalar, argument, cast


def with_epilogue(
    compute: Callable[[View], None],
    dtype: DType,
    epilogue: Sequence[Scalar],
    others: Sequence[View],
    outputs: list[View],
    step: Emitter,
    *,
    takes: Callable[[View], bool] | None = None,
) -> None:
    """`compute` writes a tensor of `dtype`, which is the first argument of the epilogue.

    It can write to any dense view of that type, and rounds to any other view that it `takes`.
    """
    first, value = outputs[0], argument(0, dtype)
    is_bare = len(epilogue) == 1 and epilogue[0] is cast(value, first.dtype)
    fitting = [y for y in outputs if y.dtype == dtype and y.layout.is_dense]
    if is_bare and (fitting or (takes is not None and takes(first))):
        compute(first)
        return
    compute(target := fitting[0] if fitting else step.allocate(first.dims, dtype))
    formulas.launch(epilogue, first.dims, [target, *others], outputs, step)
