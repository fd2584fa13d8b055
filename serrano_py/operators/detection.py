"""Pooling regions of an image, and choosing among boxes that overlap."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from serrano_py.core.cancellation import check_cancelled
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT64, Array, widened
from serrano_py.core.errors import InputError
from serrano_py.core.inference import check_shape
from serrano_py.core.operator import Operator, Options
from serrano_py.core.settings import integer, integers, one_of
from serrano_py.core.specs import TensorSpec
from serrano_py.operators.elementwise import real
from serrano_py.operators.indexing import check_indices
from serrano_py.operators.normalization import check_float
from serrano_py.operators.windows import checked

# So that a wild box cannot exhaust memory: samples along a side, and numbers read for a region.
_MOST_SAMPLES, _MOST_TERMS = 1 << 16, 1 << 28


def _regions(x: Array, boxes: Array, owners: Array) -> Iterator[tuple[Array, Array]]:
    """Each box with the image that it lies in."""
    if not np.isfinite(boxes).all():
        raise InputError("the corners of a region must be finite.")
    for owner, box in zip(owners, boxes, strict=True):
        check_cancelled()
        if not 0 <= owner < len(x):
            raise InputError(f"there is no image {owner} in a batch of {len(x)}.")
        yield x[int(owner)], box


class RoiAlignOperator(Operator):
    """Each region (x1, y1, x2, y2) cut into bins, which pool bilinear samples of the image."""

    _index_inputs = (2,)

    def __init__(
        self,
        output_height: int,
        output_width: int,
        mode: str,
        sampling_ratio: int,
        spatial_scale: float,
        coordinate_transformation_mode: str = "output_half_pixel",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.output_height, self.output_width = checked(
            (output_height, output_width), 2, 1, "the output's lengths"
        )
        self.mode = one_of(mode, "mode", "avg", "max")
        self.sampling_ratio = integer(sampling_ratio, "sampling_ratio")
        self.spatial_scale = real(spatial_scale, "spatial_scale")
        self.coordinate_transformation_mode = one_of(
            coordinate_transformation_mode, "the transformation", "half_pixel", "output_half_pixel"
        )

    def infer(self, x: TensorSpec, boxes: TensorSpec, owners: TensorSpec) -> list[TensorSpec]:
        check_float(x)
        check_indices(owners)
        check_shape(x, "X", None, None, None, None)
        check_shape(boxes, "rois", None, 4)
        check_shape(owners, "batch_indices", boxes.dims[0])
        return [x.with_dims([boxes.dims[0], x.dims[1], self.output_height, self.output_width])]

    def forward(self, x: Array, boxes: Array, owners: Array) -> list[Array]:
        x = x.astype(widened(x.dtype), copy=False)
        y = np.zeros((len(boxes), x.shape[1], self.output_height, self.output_width), x.dtype)
        corners = boxes.astype(x.dtype) * self.spatial_scale
        for bins, (image, (x1, y1, x2, y2)) in zip(y, _regions(x, corners, owners), strict=True):
            rows, row_weights = self._taps(y1, y2, self.output_height, x.shape[2])
            columns, column_weights = self._taps(x1, x2, self.output_width, x.shape[3])
            if rows.size * columns.size * len(image) > _MOST_TERMS:
                raise InputError(f"a region of {x2 - x1} by {y2 - y1} needs too many samples.")
            if not (rows.size and columns.size and image.size):
                continue
            # The axes are: channel, bin, sample and tap of the rows, and the same of the columns.
            weights = np.multiply.outer(row_weights, column_weights).astype(x.dtype)
            terms = image[:, rows[..., None, None, None], columns] * weights
            samples = terms.sum((3, 6))
            bins[...] = samples.mean((2, 4)) if self.mode == "avg" else samples.max((2, 4))
        return [y]

    def _taps(self, start: Any, end: Any, bins: int, length: int) -> tuple[Array, Array]:
        """For each sample of each bin along one axis, the two pixels round it and their weights."""
        aligned = self.coordinate_transformation_mode == "half_pixel"
        width = (end - start if aligned else max(end - start, 1)) / bins
        count = self.sampling_ratio if self.sampling_ratio > 0 else max(math.ceil(width), 0)
        if count * bins > _MOST_SAMPLES:
            raise InputError(f"a region from {start} to {end} needs too many samples.")
        steps = np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count
        coordinates = start - 0.5 * aligned + steps * width
        inside, coordinates = (
            (coordinates >= -1) & (coordinates <= length),
            coordinates.clip(0, length - 1),
        )
        low, part = coordinates.astype(INT64), coordinates % 1
        pixels = np.stack([low, np.minimum(low + 1, length - 1)], -1)
        return pixels, np.stack([1 - part, part], -1) * inside[..., None]


class MaxRoiPoolOperator(Operator):
    """Each region (image, x1, y1, x2, y2) cut into bins of whole pixels; an empty bin gives 0."""

    def __init__(self, pooled_shape: Any, spatial_scale: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.pooled_shape = checked(integers(pooled_shape, "pooled_shape"), 2, 1, "pooled_shape")
        self.spatial_scale = real(spatial_scale, "spatial_scale")

    def infer(self, x: TensorSpec, regions: TensorSpec) -> list[TensorSpec]:
        check_float(x)
        check_shape(x, "X", None, None, None, None)
        check_shape(regions, "rois", None, 5)
        return [x.with_dims([regions.dims[0], x.dims[1], *self.pooled_shape])]

    def forward(self, x: Array, regions: Array) -> list[Array]:
        y = np.zeros((len(regions), x.shape[1], *self.pooled_shape), x.dtype)
        scaled = (regions[:, 1:].astype(FLOAT32) * self.spatial_scale).astype(FLOAT64)
        corners = np.trunc(scaled + np.copysign(0.5, scaled))
        for bins, (image, box) in zip(y, _regions(x, corners, regions[:, 0]), strict=True):
            rows, columns = map(_bins, box[1::-1], box[:1:-1], self.pooled_shape, x.shape[2:])
            for i, j in np.ndindex(self.pooled_shape):
                if (pixels := image[:, rows[i], columns[j]]).size:
                    bins[:, i, j] = pixels.max((1, 2))
        return [y]


def _bins(first: float, last: float, count: int, length: int) -> list[slice]:
    # In float32, as Caffe has it: the rounding decides which pixel an edge falls on.
    edges = np.arange(count + 1, dtype=FLOAT32) * (np.float32(max(last - first + 1, 1)) / count)
    bounds = (np.stack([np.floor(edges[:-1]), np.ceil(edges[1:])], -1) + first).clip(0, length)
    return [slice(start, end) for start, end in bounds.astype(INT64)]


class NonMaxSuppressionOperator(Operator):
    """(image, class, box) for the best boxes of each class that overlap no better one too much.

    The inputs are boxes (images, boxes, 4), scores (images, classes, boxes), and three scalars:
    the most boxes to keep for a class, the largest intersection over union, and an optional score
    to exceed. A box is two opposite corners or, with `center_point_box`, a centre and two sides.
    """

    _index_inputs = (2,)

    def __init__(self, center_point_box: int = 0, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.center_point_box = int(one_of(center_point_box, "center_point_box", 0, 1))

    def infer(
        self,
        boxes: TensorSpec,
        scores: TensorSpec,
        most: TensorSpec,
        overlap: TensorSpec,
        least: TensorSpec | None = None,
    ) -> list[TensorSpec]:
        check_shape(boxes, "boxes", None, None, 4)
        check_shape(scores, "scores", boxes.dims[0], None, boxes.dims[1])
        if most.dtype.kind not in "iu":
            raise InputError(f"the number of boxes to keep is an integer, not {most.dtype}.")
        for limit in filter(None, (most, overlap, least)):
            check_shape(limit, "a limit")
        return [TensorSpec([None, 3], INT64)]

    def forward(
        self, boxes: Array, scores: Array, most: Array, overlap: Array, least: Array | None = None
    ) -> list[Array]:
        if not 0 <= overlap <= 1:
            raise InputError(f"iou_threshold must be from 0 to 1, not {overlap}.")
        a, b = boxes[..., :2], boxes[..., 2:]
        a, b = (a - b / 2, a + b / 2) if self.center_point_box else (a, b)
        low, high = np.minimum(a, b), np.maximum(a, b)
        chosen = []
        for image, label in np.ndindex(scores.shape[:2]):
            own = scores[image, label]
            left = np.arange(len(own)) if least is None else np.flatnonzero(own > least)
            left = left[np.argsort(-own[left], stable=True)]
            kept = _survivors(low[image], high[image], left, overlap)
            chosen += [(image, label, box) for _, box in zip(range(most), kept, strict=False)]
        return [np.array(chosen, INT64).reshape(-1, 3)]


def _survivors(low: Array, high: Array, left: Array, overlap: Array) -> Iterator[int]:
    """Those of the boxes `left`, best first, that no earlier survivor suppresses."""
    areas = (high - low).prod(-1)
    while len(left):
        check_cancelled()
        best, left = left[0], left[1:]
        yield best
        sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
        shared = sides.clip(0).prod(-1)
        left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
