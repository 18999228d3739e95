import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from numpy.lib.stride_tricks import as_strided

from ivalue import LimitError
from ivalue.tensors.bridge import to_numpy
from ivalue.tensors.packing import contiguous_strides, intersecting, pack
from ivalue.tensors.storage import address_of
from ivalue.tensors.views import strided_view

ROOT_BYTES = 1024


def unpack(arrays):
    """Pack, then read back as a file's reader would. Returns the regions' bytes and the arrays."""
    regions, views = pack(arrays)
    roots = [region.data().copy() for region in regions]
    assert [root.nbytes for root in roots] == [region.nbytes for region in regions]
    copies = [
        strided_view(roots[at], array.dtype.newbyteorder("="), offset, array.shape, strides)
        for array, (at, offset, strides) in zip(arrays, views, strict=True)
    ]
    return roots, copies


def addresses(array):
    """The address of each byte of each element, by brute force."""
    starts = (
        address_of(array) + sum(i * step for i, step in zip(index, array.strides, strict=True))
        for index in np.ndindex(array.shape)
    )
    return [start + byte for start in starts for byte in range(array.itemsize)]


@st.composite
def views_of_one_root(draw):
    root = (np.arange(ROOT_BYTES) % 255 + 1).astype(np.uint8)  # no zeros, which stand for gaps
    arrays = []
    for _ in range(draw(st.integers(1, 4))):
        dtype = np.dtype(draw(st.sampled_from(["u1", "i2", "i4", "i4"])))
        shape = draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 4, 0]), max_size=3))
        steps = [draw(st.sampled_from([0, 1, 1, 2, 3, 4, 5, 8, 16, 24])) for _ in shape]
        arrays.append(strided_view(root, dtype, draw(st.integers(0, 24)), shape, steps))
    return arrays


@settings(max_examples=400)
@given(views_of_one_root())
def test_values_and_overlap_are_kept_and_no_other_byte_is_written(arrays):
    roots, copies = unpack(arrays)
    for array, copy in zip(arrays, copies, strict=True):
        assert np.array_equal(array, copy)

    old, new = ([addresses(array) for array in side] for side in (arrays, copies))
    for left, right in itertools.combinations(range(len(arrays)), 2):
        if set(old[left]) & set(old[right]):
            moved = dict(zip(old[left], new[left], strict=True))
            assert all(moved.get(a, b) == b for a, b in zip(old[right], new[right], strict=True))
        else:
            assert not set(new[left]) & set(new[right])

    reached = set().union(*new)
    for root in roots:
        assert all(address_of(root) + at in reached for at in np.flatnonzero(root).tolist())
    if len(arrays) == 1:
        span = max(old[0], default=-1) + 1 - min(old[0], default=0)
        assert roots[0].nbytes <= min(arrays[0].nbytes, span)


@given(views_of_one_root())
def test_intersecting_finds_exactly_the_ranges_that_meet(arrays):
    spans = [set(range(min(a), max(a) + 1)) if a else set() for a in map(addresses, arrays)]
    pairs = itertools.permutations(range(len(arrays)), 2)
    assert set(intersecting(arrays)) == {
        left for left, right in pairs if spans[left] & spans[right]
    }


@given(views_of_one_root(), st.data())
def test_reversed_and_byte_swapped_views_keep_their_values(arrays, data):
    changed = []
    for array in arrays:
        steps = [slice(None, None, data.draw(st.sampled_from([1, -1]))) for _ in array.shape]
        order = data.draw(st.sampled_from("<>"))
        changed.append(array[(*steps, ...)].view(array.dtype.newbyteorder(order)))
    for array, copy in zip(changed, unpack(changed)[1], strict=True):
        assert np.array_equal(array, copy)


MATRIX = np.arange(10_000, dtype=np.float32).reshape(100, 100)


@pytest.mark.parametrize(
    ("arrays", "elements"),
    [
        ([MATRIX[3]], [100]),
        ([MATRIX[:, 3]], [100]),
        ([MATRIX[::2, ::4]], [1250]),
        ([MATRIX[1], MATRIX[50]], [100, 100]),
        ([MATRIX[:, 0], MATRIX[:, 1]], [100, 100]),
        ([MATRIX[:, :3], MATRIX[:, 2:5]], [500]),
        ([MATRIX[:10], MATRIX[5:20], MATRIX[40]], [2000, 100]),
        ([MATRIX[:, 0], MATRIX[:, 0]], [100]),
        ([MATRIX[::-1], MATRIX.T], [10_000, 10_000]),
    ],
)
def test_only_reached_elements_are_written(arrays, elements):
    assert [region.nbytes // 4 for region in pack(arrays)[0]] == elements


@pytest.mark.parametrize("array", [MATRIX, MATRIX.T, MATRIX[10:20], MATRIX[None, :, None]])
def test_an_array_without_gaps_is_not_copied(array):
    (region,), _ = pack([array])
    assert np.shares_memory(region.data(), array)


def test_torch_views_are_told_apart_by_address():
    base = torch.arange(12.0)
    arrays = [to_numpy(tensor) for tensor in (base[:6], base[8:], base[4:7], torch.ones(2))]
    assert intersecting(arrays) == {0, 2}
    assert [view.region for view in pack(arrays)[1]] == [0, 1, 0, 2]


def test_a_strided_bfloat16_view_is_packed():
    array = to_numpy(torch.arange(24, dtype=torch.bfloat16).reshape(4, 6))[:, ::2]
    assert np.array_equal(unpack([array])[1][0], array)


def test_a_huge_expanded_view_costs_only_its_elements():
    roots, (copy,) = unpack([np.broadcast_to(MATRIX[:, 0], (10**12, 100))])
    assert roots[0].nbytes == 400
    assert np.array_equal(copy[-1], MATRIX[:, 0])


@pytest.mark.parametrize("step", [1, 2])
def test_a_huge_sliding_window_costs_only_its_elements(step):
    line = np.arange(400_000, dtype=np.int32)[::step]
    window = np.lib.stride_tricks.sliding_window_view(line, len(line) // 2)
    roots, (copy,) = unpack([window])
    assert roots[0].nbytes == line.nbytes
    assert np.array_equal(copy[-1], window[-1])


@pytest.mark.parametrize("strides", [(8, 12), (-4, 4)])
def test_a_huge_irregular_overlap_is_refused(strides):
    view = as_strided(np.zeros(10**6, np.int32)[200_000:], (10**5, 10**5), strides)
    with pytest.raises(LimitError, match="inflation"):
        unpack([view])


@pytest.mark.parametrize("shape", [(), (3,), (2, 0, 3), (1, 4, 1)])
def test_contiguous_strides_are_those_of_torch(shape):
    assert contiguous_strides(shape) == torch.empty(shape).stride()
