"""torchvision's operators, against their definitions written out point by point."""

import itertools
import math

import numpy as np
import pytest

import ivalue


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return float(shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared))


@pytest.mark.parametrize("count", [0, 1, 150])
@pytest.mark.parametrize("threshold", [0.0, 0.2, 0.5])
def test_nms_keeps_what_no_better_kept_box_overlaps(count, threshold):
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 12, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(1, 6, (count, 2))]).astype("f")
    scores, kept = rng.integers(0, 40, count).astype("f"), []
    for at in sorted(range(count), key=lambda at: -scores[at]):
        if all(overlap(boxes[at], boxes[better]) <= threshold for better in kept):
            kept.append(at)
    got = ivalue.ops.torchvision.nms(boxes, scores, threshold)
    assert (got.dtype, got.tolist()) == (np.int64, kept)


def sample(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    (top, down), (left, right) = (
        divmod(np.clip(y, 0, height - 1), 1),
        divmod(np.clip(x, 0, width - 1), 1),
    )
    block = np.pad(image, [(0, 0), (0, 1), (0, 1)])[:, int(top) :, int(left) :][:, :2, :2]
    return block @ [1 - right, right] @ [1 - down, down]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align_averages_bilinear_samples(ratio, aligned):
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 9))
    regions = np.array(
        [[0, 1, 2, 15, 11], [1, -6, -5, 4, 30], [1, 3, 3, 3, 3.5], [0, 40, 40, 50, 50]]
    )
    expected = np.zeros((4, 3, 2, 3))
    for out, (image, *box) in zip(expected, regions, strict=True):
        left, top, right, bottom = np.array(box) * 0.5 - 0.5 * aligned
        tall, wide = max(bottom - top, 1 - aligned) / 2, max(right - left, 1 - aligned) / 3
        rows, columns = (ratio, ratio) if ratio > 0 else (math.ceil(tall), math.ceil(wide))
        for i, j, row, column in itertools.product(range(2), range(3), range(rows), range(columns)):
            point = (
                top + (i + (row + 0.5) / rows) * tall,
                left + (j + (column + 0.5) / columns) * wide,
            )
            out[:, i, j] += sample(x[int(image)], *point) / (rows * columns)
    got = ivalue.ops.torchvision.roi_align(x, regions, 0.5, 2, 3, ratio, aligned)
    np.testing.assert_allclose(got, expected, atol=1e-12)


def test_roi_align_refuses_an_image_outside_the_batch():
    with pytest.raises(ivalue.Error, match="outside the batch"):
        ivalue.ops.torchvision.roi_align(
            np.ones((1, 1, 2, 2)), np.ones((1, 5)), 1.0, 1, 1, 1, False
        )
