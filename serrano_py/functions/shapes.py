"""Reshaping, cutting, joining and indexing. A setting such as a shape may be a symbol."""

from collections.abc import Sequence
from typing import Literal

from serrano_py.core.annotations import Integer, Integers, T, TensorLike
from serrano_py.core.errors import InputError
from serrano_py.operators import indexing, joining, routing, scattering, views

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def identity(x: TensorLike[T]) -> T:
    """x itself."""
    return views.IdentityOperator()(x)


def stop_gradient(x: TensorLike[T]) -> T:
    """x itself, through which no gradient flows."""
    return views.StopGradientOperator()(x)


def reshape(x: TensorLike[T], shape: Integers[T], allowzero: bool = False) -> T:
    """x in another shape: -1 is what is left, and 0 keeps an axis's length unless `allowzero`."""
    return views.ReshapeOperator(shape, allowzero)(x)


def squeeze(x: TensorLike[T], axes: Integers[T] | None = None) -> T:
    """x without the given axes of length 1; by default, without all of them."""
    return views.SqueezeOperator(axes)(x)


def unsqueeze(x: TensorLike[T], axes: Integers[T]) -> T:
    """x with axes of length 1 at the given positions of the result."""
    return views.UnsqueezeOperator(axes)(x)


def transpose(x: TensorLike[T], perm: Sequence[int] | None = None) -> T:
    """x with its axes in the order `perm`; by default, reversed."""
    return views.TransposeOperator(perm)(x)


def broadcast(x: TensorLike[T], shape: Integers[T]) -> T:
    """x broadcast against `shape`."""
    return views.BroadcastOperator(shape)(x)


def slice(
    x: TensorLike[T],
    starts: Integers[T],
    ends: Integers[T],
    axes: Integers[T] | None = None,
    steps: Integers[T] | None = None,
) -> T:
    """x[start:end:step] on each of the given axes; by default, on the first ones."""
    return views.SliceOperator(starts, ends, axes, steps)(x)


def concat(tensors: Sequence[TensorLike[T]], axis: int = 0) -> T:
    """The tensors end to end along `axis`."""
    return joining.ConcatOperator(axis)(*tensors)


def stack(tensors: Sequence[TensorLike[T]], axis: int = 0) -> T:
    """The tensors, which have one shape, side by side along a new `axis`."""
    return joining.StackOperator(axis)(*tensors)


def split(
    x: TensorLike[T], axis: int = 0, sizes: Integers[T] | None = None, parts: int | None = None
) -> tuple[T, ...]:
    """x cut along `axis` into pieces of the given `sizes`, or into `parts` equal ones."""
    pieces = joining.SplitOperator(axis, sizes, parts)(x)
    return pieces if isinstance(pieces, tuple) else (pieces,)


def tile(x: TensorLike[T], repeats: Integers[T]) -> T:
    """x repeated along each axis, as often as `repeats` says for it."""
    return joining.TileOperator(repeats)(x)


def gather(data: TensorLike[T], indices: TensorLike[T], axis: int = 0) -> T:
    """The slices of data at the indices along `axis`, like `np.take`."""
    return indexing.GatherOperator(axis)(data, indices)


def gather_elements(data: TensorLike[T], indices: TensorLike[T], axis: int = 0) -> T:
    """One element of data for each index, which replaces its own coordinate along `axis`."""
    return indexing.GatherElementsOperator(axis)(data, indices)


def gather_nd(data: TensorLike[T], indices: TensorLike[T], batch_dims: int = 0) -> T:
    """The slices of data at the coordinates on the last axis of the indices."""
    return indexing.GatherNDOperator(batch_dims)(data, indices)


def scatter_elements(
    data: TensorLike[T],
    indices: TensorLike[T],
    updates: TensorLike[T],
    axis: int = 0,
    reduction: Reduction = "none",
) -> T:
    """data, with the updates at the elements that `gather_elements` would read."""
    return scattering.ScatterElementsOperator(axis, reduction)(data, indices, updates)


def scatter_nd(
    data: TensorLike[T],
    indices: TensorLike[T],
    updates: TensorLike[T],
    reduction: Reduction = "none",
) -> T:
    """data, with the updates at the slices that `gather_nd` would read."""
    return scattering.ScatterNDOperator(reduction)(data, indices, updates)


def nonzero(x: TensorLike[T]) -> T:
    """The coordinates of the nonzero elements of x: a row for each axis, a column for each."""
    return indexing.NonZeroOperator()(x)


def one_hot(
    indices: TensorLike[T], depth: Integer[T], values: TensorLike[T] | None = None, axis: int = -1
) -> T:
    """A new `axis` of length `depth`, on at each index. `values` is [off, on], or else 0 and 1."""
    op = indexing.OneHotOperator(depth, axis)
    return op(indices) if values is None else op(indices, values)


def dynamic_partition(
    data: TensorLike[T], partitions: TensorLike[T], num_partitions: int
) -> tuple[T, ...]:
    """For each p below `num_partitions`, data[partitions == p]."""
    pieces = routing.DynamicPartitionOperator(num_partitions)(data, partitions)
    return pieces if isinstance(pieces, tuple) else (pieces,)


def dynamic_stitch(indices: Sequence[TensorLike[T]], data: Sequence[TensorLike[T]]) -> T:
    """result[indices[n]] = data[n] for each n. Later writes win, and unwritten rows are zero."""
    if len(indices) != len(data):
        raise InputError(
            f"DynamicStitch: takes as many indices as data, not {len(indices)} and {len(data)}."
        )
    return routing.DynamicStitchOperator()(*indices, *data)
