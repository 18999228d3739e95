"""Threads that update rows of one array through cells, so that no two ever write at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ivalue


@ivalue.operator("example::count_", mutates=["counts"])
def count_(counts: ivalue.Tensor, times: int = 1) -> None:
    counts += times


def count_when_free(row):
    while True:
        try:
            return count_(row, times=2)
        except ivalue.BorrowError:  # a conflict fails at once; whether to wait is up to us
            time.sleep(0.001)


table = ivalue.Cell(np.zeros((4, 3), np.int64))
rows = list(ivalue.ops.aten.unbind(table))  # views, so they are in the table's group
with ThreadPoolExecutor(4) as pool:
    list(pool.map(count_when_free, rows * 25))
with table.borrow() as counts:
    print(counts)
