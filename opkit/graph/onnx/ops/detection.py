"""Object detection: RoiAlign, MaxRoiPool and NonMaxSuppression."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from opkit.core.conditions import fresh_dim, require
from opkit.core.devices import META
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, int64, widened
from opkit.core.errors import IndexingError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, numbers, tensor_of
from opkit.graph.onnx.ops.common import (
    is_meta_or_empty,
    per_axis,
    require_one_of,
    require_shape,
    zeros,
)
from opkit.graph.onnx.ops.grid_sample import Neighbour, linear_neighbours, weighted_corners
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


def _pooled_shape(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> Shape:
    require(x.ndim == 4, f"'X' must be N, C, H, W; found {x.shape}.")
    require(rois.ndim == 2, f"'rois' must have two axes, found shape {rois.shape}.")
    require_shape(rois, (rois.shape[0], columns), "rois")
    return (rois.shape[0], x.shape[1], *per_axis(bins, 2, "the output's lengths", 1))


def _image(x: Tensor, number: float) -> Tensor:
    if not 0 <= number < x.shape[0]:
        raise IndexingError(f"a box names image {number}, but 'X' has shape {x.shape}.")
    require(x.descriptor.numel > 0, f"'X' {x.shape} has an empty spatial axis.")
    return x[int(number)].to(widened(x.dtype))


def _rows(boxes: Tensor, scale: float) -> Array:
    """The boxes, scaled in float32. They are read here, since they decide what is computed."""
    found = np.array(numbers(boxes, "rois"), np.float32).reshape(boxes.shape[0], -1)
    if not np.isfinite(found).all():
        raise InvalidValueError("'rois' must be finite.")
    return found * np.float32(scale)


@operator("RoiAlign", since=10)
def roi_align_by_corners(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    bins = output_height, output_width
    return _aligned(x, rois, batch_indices, bins, mode, sampling_ratio, spatial_scale, False)


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    origin = coordinate_transformation_mode
    require_one_of(origin, ("half_pixel", "output_half_pixel"), "coordinate_transformation_mode")
    bins, centred = (output_height, output_width), origin == "half_pixel"
    return _aligned(x, rois, batch_indices, bins, mode, sampling_ratio, spatial_scale, centred)


def _aligned(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    bins: tuple[int, int],
    mode: str,
    samples: int,
    scale: float,
    centred: bool,
) -> Tensor:
    require_one_of(mode, ("avg", "max"), "mode")
    shape = _pooled_shape(x, rois, 4, bins)
    require_shape(batch_indices, shape[:1], "batch_indices")
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    found, images = [], numbers(batch_indices, "batch_indices")
    for number, box in zip(images, _rows(rois, scale) - np.float32(centred / 2), strict=True):
        image, starts, sides = _image(x, number or 0), box[1::-1], box[:1:-1] - box[1::-1]
        steps = (sides if centred else np.maximum(sides, 1)) / np.array(bins, np.float32)
        counts = [samples if samples > 0 else math.ceil(step) for step in steps]
        if min(counts) < 1:
            found.append(zeros(shape[1:], image))
            continue
        ys, xs = (
            (aten.arange(n * count, device=x.device).to(image.dtype) + 0.5) * float(step / count)
            + float(start)
            for n, count, step, start in zip(bins, counts, steps, starts, strict=True)
        )
        grid = [each.expand(len(ys), len(xs)).reshape(1, 1, -1) for each in (ys.unsqueeze(1), xs)]
        terms = weighted_corners(image.unsqueeze(0), list(map(_near_border, grid, x.shape[2:])))
        # As ONNX defines it, "max" is over the weighted pixels, not over interpolated values.
        values = functools.reduce(aten.add if mode == "avg" else aten.maximum, terms)
        values = values.reshape(-1, bins[0], counts[0], bins[1], counts[1])
        found.append((aten.mean if mode == "avg" else aten.amax)(values, [2, 4]))
    return aten.stack(found).to(x.dtype)


def _near_border(coordinate: Tensor, length: Dim) -> list[Neighbour]:
    """A point within one pixel of the image reads its border, and one further out reads 0."""
    far = (coordinate < -1) | (coordinate > length)
    inside = linear_neighbours(aten.clamp(coordinate, 0, length - 1), length)
    return [(index, outside | far, weight) for index, outside, weight in inside]


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    shape = _pooled_shape(x, rois, 5, pooled_shape)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    found = []
    for number, box in zip(_rows(rois, 1)[:, 0], _rows(rois, spatial_scale)[:, 1:], strict=True):
        left, top, right, bottom = (int(math.copysign(abs(float(n)) + 0.5, n)) for n in box)
        image = _image(x, number)
        for rows in _bins(top, bottom, pooled_shape[0]):
            for columns in _bins(left, right, pooled_shape[1]):
                part = image[:, rows, columns]
                found.append(zeros(shape[1:2], image) if 0 in part.shape else part.amax([1, 2]))
    pooled = aten.stack(found).reshape(shape[0], *shape[2:], shape[1])
    return pooled.permute(0, 3, 1, 2).to(x.dtype)


def _bins(first: int, last: int, count: int) -> list[slice]:
    step = np.float32(max(last - first + 1, 1)) / np.float32(count)
    ends = [(math.floor(step * n), math.ceil(step * (n + 1))) for n in range(count)]
    return [slice(max(first + start, 0), max(first + end, 0)) for start, end in ends]


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require(scores.ndim == 3, f"'scores' must have three axes, found shape {scores.shape}.")
    require_shape(boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
    if most is None:
        return zeros((0, 3), boxes, int64)
    if boxes.storage.device is META:
        return FakeTensor((fresh_dim("how many boxes are kept depends on the data."), 3), int64)
    limit = _setting(most, "max_output_boxes_per_class", 0)
    overlap = _setting(iou_threshold, "iou_threshold", 0)
    least = _setting(score_threshold, "score_threshold", -math.inf)
    if not 0 <= overlap <= 1:
        raise InvalidValueError(f"'iou_threshold' must be from 0 to 1, found {overlap}.")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = aten.minimum(first, second), aten.maximum(first, second)
    kept: list[tuple[int, int, int]] = []
    for image, kind in np.ndindex(*scores.shape[:2]):
        waiting, start = scores[image, kind], len(kept)
        while len(kept) - start < limit and aten.any(waiting > least).item():
            best = aten.argmax(aten.masked_fill(waiting, ~(waiting > least), -math.inf)).item()
            kept.append((image, kind, best))
            ratios = _overlaps(lows[image], highs[image], best)
            waiting = aten.masked_fill(waiting, ratios > overlap, -math.inf)
            waiting[best] = -math.inf
    return tensor_of([index for row in kept for index in row], (len(kept), 3), int64, boxes.device)


def _setting(tensor: Tensor | None, name: str, default: float) -> float:
    if tensor is None:
        return default
    count = tensor.descriptor.numel
    require(count == 1, f"{name!r} must hold one element, found {count}.")
    return float(tensor)


def _overlaps(lows: Tensor, highs: Tensor, box: int) -> Tensor:
    """Intersection over union, of one box with each."""
    sides = aten.relu(aten.minimum(highs, highs[box]) - aten.maximum(lows, lows[box]))
    shared, areas = aten.prod(sides, 1), aten.prod(highs - lows, 1)
    return shared / (areas + areas[box] - shared)
