"""The commonest operators on NumPy, beside torch's, on a small tensor and a large one."""

from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import ivalue
from benchmarks import harness

SHAPES = {"small": (8, 32), "large": (512, 512)}


def add_at(x, dim, picks, y):
    np.add.at(x.flatten(), (picks + np.arange(0, x.size, x.shape[1])[:, None]).ravel(), y.ravel())


def cube(x, exponent):
    result = np.square(x)
    result *= x


def gather_rows(table, tokens, *options):
    for start in range(0, len(tokens), 128):
        table.take(tokens[start : start + 128], 0)


# Where torch is ahead, the bare call shows how much of the time is NumPy's own.
BARE = {
    "add of a row": ("np.add", np.add),
    "add in float16": ("np.add", np.add),
    "atan2": ("np.arctan2", np.arctan2),
    "mul by a column": ("np.multiply", np.multiply),
    "exp": ("np.exp", np.exp),
    "tanh": ("np.tanh", np.tanh),
    "sigmoid": ("1 / (1 + np.exp(-x))", lambda x: 1 / (1 + np.exp(-x))),
    "silu": ("x / (1 + np.exp(-x))", lambda x: x / (1 + np.exp(-x))),
    "clamp": ("np.clip", np.clip),
    "cumsum": ("np.cumsum", np.cumsum),
    "cat": ("np.concatenate", np.concatenate),
    "index_select": ("np.take", lambda x, dim, lines: np.take(x, lines, dim)),
    "gather": ("np.take_along_axis", lambda x, dim, picks: np.take_along_axis(x, picks, dim)),
    "scatter_add": ("np.add.at", add_at),
    "pow of 3": ("two products", cube),
    "embedding_bag": ("np.take alone", gather_rows),
    "lu_factor": ("np.linalg.det, which drops its factors", np.linalg.det),
    "lu_solve": ("one np.linalg.solve of the two", lambda lu, pivots, b: np.linalg.solve(lu, b)),
}


def cases(rows, columns):
    """Return a name, an overload and its arguments for each case."""
    x, y = torch.randn(2, rows, columns)
    picks, lines = torch.randint(columns, x.shape), torch.randint(rows, (rows,))
    tokens, even = torch.randint(rows, (8 * rows,)), torch.arange(0, 8 * rows, 8)
    uneven = even + torch.randint(8, (rows,)) * (even > 0)
    order = min(rows, 32)
    square, sides = x[:order, :order].clone(), y[:order, :4].clone()
    return [
        ("add", "add.Tensor", x, y),
        ("add of a row", "add.Tensor", x, y[0]),
        ("add in float16", "add.Tensor", x.half(), y.half()),
        ("mul by a column", "mul.Tensor", x, y[:, :1].clone()),
        ("mul by a number", "mul.Scalar", x, 0.5),
        ("exp", "exp.default", x),
        ("tanh", "tanh.default", x),
        ("sigmoid", "sigmoid.default", x),
        ("silu", "silu.default", x),
        ("gelu", "gelu.default", x),
        ("softplus", "softplus.default", x),
        ("erf", "erf.default", x),
        ("erf in float64", "erf.default", x.double()),
        ("erfinv", "erfinv.default", x.tanh()),
        ("atan2", "atan2.default", x, y),
        ("clamp", "clamp.default", x, -1, 1),
        ("where", "where.self", x > 0, x, y),
        ("masked_fill", "masked_fill.Scalar", x, y > 0, -1e9),
        ("sum of rows", "sum.dim_IntList", x, [-1]),
        ("mean of columns", "mean.dim", x, [0]),
        ("var", "var.dim", x, [-1]),
        ("max of rows", "max.dim", x, -1),
        ("cumsum", "cumsum.default", x, -1),
        ("sort", "sort.default", x),
        ("topk", "topk.default", x, 5),
        ("cat", "cat.default", [x, y], 1),
        ("contiguous", "contiguous.default", x.T),
        ("index_select", "index_select.default", x, 0, lines),
        ("gather", "gather.default", x, 1, picks),
        ("gather of rows", "gather.default", x, 0, lines[:, None].expand_as(x)),
        ("scatter_add", "scatter_add.default", x, 1, picks, y),
        ("scatter_add of rows", "scatter_add.default", x, 0, lines[:, None].expand_as(x), y),
        ("index_add", "index_add.default", x, 0, lines, y),
        ("pow of 3", "pow.Tensor_Scalar", x, 3),
        ("pow of 4", "pow.Tensor_Scalar", x, 4),
        ("pow of integers", "pow.Tensor_Scalar", picks, 2),
        ("embedding_bag", "embedding_bag.default", x, tokens, even),
        ("embedding_bag, uneven means", "embedding_bag.default", x, tokens, uneven, False, 1),
        ("solve", "linalg_solve.default", square, sides),
        ("solve_ex", "linalg_solve_ex.default", square, sides),
        ("lu_factor", "linalg_lu_factor.default", square),
        ("lu_solve", "linalg_lu_solve.default", *torch.linalg.lu_factor(square), sides),
    ]


def overload(namespace, name):
    operator, variant = name.split(".")
    return getattr(getattr(namespace.aten, operator), variant)


def as_numpy(argument):
    if isinstance(argument, list):
        return list(map(as_numpy, argument))
    return argument.numpy() if isinstance(argument, torch.Tensor) else argument


def run(scratch):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    threadpool_limits(1)
    for size, shape in SHAPES.items():
        for case, name, *arguments in cases(*shape):
            arrays = as_numpy(arguments)
            ours = partial(overload(ivalue.ops, name), *arrays)
            peers = {"torch": partial(overload(torch.ops, name), *arguments)}
            if case in BARE and (size == "large" or case.startswith("lu_")):
                label, function = BARE[case]
                peers[label] = partial(function, *arrays)
            with torch.inference_mode():
                our_time, *times = harness.seconds(ours, *peers.values(), budget=0.08, rounds=41)
            target = 0.7 if case.startswith(("pow", "embedding_bag", "solve", "lu_")) else None
            for peer, their_time in zip(peers, times, strict=True):
                wanted = target if peer == "torch" else None
                yield harness.Row(f"{case}, {size}", our_time, peer, their_time, wanted)
