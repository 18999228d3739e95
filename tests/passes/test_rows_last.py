"""Turning rows to the last dimension changes no result, whichever nodes are turned."""

import random

import numpy as np
import pytest

import ivalue
from ivalue.passes import rows_last
from ivalue.passes.decompose.rewriting import Decomposer
from tests.ir.oracle import typed_graph
from tests.passes.operator_calls import run

SOURCE = """
def f(x, y, w):
    pairs = torch.einsum("zui,zj->zuij", x, y)
    mixed = torch.tensordot(pairs, w.view(3, 3, 4), 2).tanh()
    turned = torch.bmm(mixed.transpose(1, 2), x)[:, 1:].flip(2)
    lengths = y.norm(2, 1, True)
    joined = torch.cat([turned.flatten(1), y / lengths, x[:, 0].double().float()], 1)
    wide = joined[:, :9] @ w.view(9, 4) * lengths
    return wide.sum(1), torch.where(x > 0, x, y[:, None].expand_as(x)) * w[:3], mixed.view(-1, 4)
"""


def translated():
    graph = typed_graph(SOURCE, "Float(n, 8, 3)", "Float(n, 3)", "Float(36)")[1]
    decomposer = Decomposer(graph, ["aten::linalg_vector_norm"])
    return decomposer.run().graph, decomposer.steps


@pytest.mark.parametrize("seed", range(8))
def test_any_choice_of_nodes_gives_the_same(seed, monkeypatch):
    graph, steps = translated()
    chooser = random.Random(seed)
    chosen = {it for it in graph.walk() if it in steps and chooser.random() < (0.6 if seed else 1)}
    chosen = {it for it in chosen if rows_last._gain(steps[it]) is not None}
    monkeypatch.setattr(rows_last, "worth_transposing", lambda *_: chosen)
    turned = rows_last.with_rows_last(graph, steps)
    assert turned.find_all("aten::contiguous")
    for count in 0, 1, 5:
        numbers = np.random.default_rng(count)
        arrays = [numbers.normal(size=it).astype("f") for it in ((count, 8, 3), (count, 3), 36)]
        assert ivalue.diff(run(turned, arrays), run(graph, arrays), rtol=1e-4, atol=1e-5) == []


def test_an_operand_with_a_second_symbolic_size_is_not_turned():
    graph = typed_graph("def f(x, y):\n    return x * y", "Float(n, 6, 2)", "Float(n, m, 1)")[1]
    decomposer = Decomposer(graph, ())
    assert not rows_last.worth_transposing(decomposer.run().graph, decomposer.steps)


def test_short_rows_are_turned_and_long_ones_are_not():
    assert len(rows_last.worth_transposing(*translated())) > 5
    graph = typed_graph("def f(x, y):\n    return x * y", "Float(n, 128)", "Float(n, 1)")[1]
    decomposer = Decomposer(graph, ())
    assert not rows_last.worth_transposing(decomposer.run().graph, decomposer.steps)
