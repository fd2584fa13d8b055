"""The CPU back end: kernels written as LLVM IR, at the width of the host's vectors."""

from typing import TYPE_CHECKING

from serrano_py.core.lazy import lazy_imports

if TYPE_CHECKING:
    from serrano_py.backends.cpu import fourier as fourier
    from serrano_py.backends.cpu import scatter as scatter
    from serrano_py.backends.cpu import small_matrices as small_matrices
    from serrano_py.backends.cpu.conv import filter_gradients as filter_gradients
    from serrano_py.backends.cpu.conv import im2col as im2col
    from serrano_py.backends.cpu.conv import sequences as sequences
    from serrano_py.backends.cpu.conv import windows as windows
    from serrano_py.backends.cpu.reductions import argmax as argmax
    from serrano_py.backends.cpu.reductions import cumulative as cumulative
    from serrano_py.backends.cpu.sorting import searching as searching
    from serrano_py.backends.cpu.sorting import sort as sort
    from serrano_py.backends.cpu.sorting import top_k as top_k
    from serrano_py.backends.cpu.trees import walking as walking
else:
    __getattr__, __dir__ = lazy_imports()
