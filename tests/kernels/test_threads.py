"""Kernels give the same results whether or not they share their work between threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import ivalue
from ivalue.kernels.threads import share, threads_for
from tests.processes import run_without_torch

pytestmark = pytest.mark.skipif(
    threadpool_limits().get_original_num_threads()["blas"] is None, reason="an unknown BLAS"
)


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
def test_shared_work_gives_the_same_result_to_each_caller(name):
    operator, *arguments = CALLS[name](noise(5, 70, 40, 31))

    def call(_=None):
        return ivalue.call(f"aten::{operator}", *arguments)

    with threadpool_limits(1):
        expected = call()
    with threadpool_limits(3), ThreadPoolExecutor(2) as callers:
        for result in callers.map(call, range(2)):
            np.testing.assert_allclose(result, expected, atol=1e-5)


def test_threads_follow_the_setting_of_blas_and_the_size_of_the_work():
    for allowed in 1, 2:
        with threadpool_limits(allowed):
            assert (threads_for(10**9), threads_for(10**5)) == (allowed, 1)


def test_a_helpers_error_reaches_the_caller():
    both_began, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def work(_):
        both_began.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        share(work, range(2), 2)


def test_work_is_shared_after_a_fork_and_done_at_exit():
    code = """
import atexit, os, threading
from ivalue.kernels.threads import share

def meet():
    both_began = threading.Barrier(2, timeout=30)
    share(lambda _: both_began.wait(), range(2), 2)

meet()
if hasattr(os, "fork"):
    if not os.fork():
        meet()
        os._exit(0)
    assert os.wait()[1] == 0
atexit.register(share, print, "ab", 2)
"""
    assert run_without_torch(code).stdout.split() == ["a", "b"]
