"""Kernels give torch's results when they work in pieces, and to several threads at once."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

import ivalue


@cache
def noise(*shape):
    x = np.random.default_rng(shape).standard_normal(shape, np.float32)
    x.flags.writeable = False
    return x


CALLS = {
    "depthwise": lambda x: ("conv2d", x, noise(70, 1, 3, 3), noise(70), [1], [1], [1], 70),
    "strided_depthwise": lambda x: ("conv2d", x, noise(70, 1, 5, 5), None, [3], [2], [1], 70),
    "max_pool": lambda x: ("max_pool2d", x, [3], [2]),
    "layer_norm": lambda x: ("layer_norm", x, [31], noise(31)),
    "group_norm": lambda x: ("group_norm", x, 7, noise(70), noise(70)),
    "overflowing_softmax": lambda x: ("softmax", x * 100, -1),
    "resizing": lambda x: ("upsample_bilinear2d", x, [50, 40], False),
    "gelu": lambda x: ("gelu", x),
    "attention": lambda x: ("scaled_dot_product_attention", x, x, x, None, 0.0, True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_large_inputs_from_several_threads(name):
    operator, *arguments = CALLS[name](noise(5, 70, 40, 31))
    tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments]
    expected = getattr(torch.ops.aten, operator)(*tensors)
    with ThreadPoolExecutor(2) as callers:
        for result in callers.map(lambda _: ivalue.call(f"aten::{operator}", *arguments), range(2)):
            np.testing.assert_allclose(result, expected, atol=2e-5)
