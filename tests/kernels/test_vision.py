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


REGIONS = np.array([[0, 1, 2, 15, 11], [1, -6, -5, 4, 30], [1, 3, 3, 3, 5], [0, 40, 40, 50, 50.0]])


def pixels_of_bins(box, bins, extra, limits):
    """Yield each bin of a region at half scale, with its rows and its columns."""
    left, top, right, bottom = (int(math.copysign(abs(n) / 2 + 0.5, n)) for n in box)

    def pixels(start, stop, at, count, limit):
        step = max(stop - start + extra, 1) / count
        covered = range(start + math.floor(at * step), start + math.ceil((at + 1) * step))
        return [place for place in covered if 0 <= place < limit]

    for i, j in np.ndindex(bins):
        rows, columns = (
            pixels(top, bottom, i, bins[0], limits[0]),
            pixels(left, right, j, bins[1], limits[1]),
        )
        yield i, j, list(itertools.product(rows, columns))


def test_roi_pool_finds_the_greatest_pixel_that_is_a_number():
    x = np.random.default_rng(0).standard_normal((2, 1, 7, 9))
    x[0, 0, 2, 2] = np.nan
    maxima, places = ivalue.ops.torchvision.roi_pool(x, REGIONS, 0.5, 2, 3)
    assert places.dtype == np.int32
    for at, (image, *box) in enumerate(REGIONS):
        plane = x[int(image), 0]
        for i, j, pixels in pixels_of_bins(box, (2, 3), 1, (7, 9)):
            found = [(plane[p], p[0] * 9 + p[1]) for p in pixels if not np.isnan(plane[p])]
            assert (maxima[at, 0, i, j], places[at, 0, i, j]) == max(found, default=(0, -1))


def test_ps_roi_pool_averages_each_bin_in_its_own_channel():
    x = np.random.default_rng(0).standard_normal((2, 12, 7, 9))
    means, channels = ivalue.ops.torchvision.ps_roi_pool(x, REGIONS, 0.5, 2, 3)
    assert channels.tolist() == [np.arange(12).reshape(2, 2, 3).tolist()] * 4
    for at, (image, *box) in enumerate(REGIONS):
        for i, j, pixels in pixels_of_bins(box, (2, 3), 0, (6, 8)):
            total = sum(x[int(image), i * 3 + j :: 6, *pixel] for pixel in pixels)
            np.testing.assert_allclose(means[at, :, i, j], total / max(len(pixels), 1))


@pytest.mark.parametrize("ratio", [-1, 2])
def test_ps_roi_align_takes_each_bin_from_its_own_channel(ratio):
    x = np.random.default_rng(0).standard_normal((2, 12, 7, 9))
    every = ivalue.ops.torchvision.roi_align(x, REGIONS, 0.5, 2, 3, ratio, True)
    expected = np.einsum("rcijij->rcij", every.reshape(4, 2, 2, 3, 2, 3))
    expected[2] *= np.nan if ratio < 0 else 1  # it has no width, and so no samples
    got, _ = ivalue.ops.torchvision.ps_roi_align(x, REGIONS, 0.5, 2, 3, ratio)
    np.testing.assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("is_masked", [False, True])
def test_deform_conv2d_samples_at_the_moved_taps(is_masked):
    noise = np.random.default_rng(0).standard_normal
    x, weight, bias = noise((2, 6, 5, 6)), noise((4, 3, 2, 3)), noise(4)
    offsets, mask = noise((2, 3, 2, 3, 2, 3, 2)) * 2, noise((2, 3, 2, 3, 3, 2))
    framed, expected = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), np.zeros((2, 4, 3, 2))
    for n, channel, i, j, row, column in np.ndindex(2, 6, 2, 3, 3, 2):
        point = offsets[n, channel // 2, i, j, :, row, column] + [2 * row + i - 1, column + 2 * j]
        value = sample(framed[n, channel, None], *point + 1)
        value *= mask[n, channel // 2, i, j, row, column] if is_masked else 1
        outputs = slice(channel // 3 * 2, channel // 3 * 2 + 2)
        expected[n, outputs, row, column] += weight[outputs, channel % 3, i, j] * value
    tensors = x, weight, offsets.reshape(2, -1, 3, 2), mask.reshape(2, -1, 3, 2), bias
    got = ivalue.ops.torchvision.deform_conv2d(*tensors, 2, 1, 1, 0, 1, 2, 2, 3, is_masked)
    np.testing.assert_allclose(got, expected + bias[:, None, None], atol=1e-12)


def test_roi_align_refuses_an_image_outside_the_batch():
    with pytest.raises(ivalue.Error, match="outside the batch"):
        ivalue.ops.torchvision.roi_align(
            np.ones((1, 1, 2, 2)), np.ones((1, 5)), 1.0, 1, 1, 1, False
        )
