import copy
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ivalue
from ivalue import BorrowError, Cell, IValue, ops


@pytest.fixture(params=[np.ones, torch.ones], ids=["numpy", "torch"])
def ones(request):
    return request.param


def is_free(cell):
    return cell.try_borrow_mut() is not None


@ivalue.operator("cells::during(Tensor(a!) written, Tensor[] read, PyObject action) -> ()")
def during(written, read, action):
    action()


def test_a_result_aliases_only_the_arrays_whose_memory_it_has():
    base = np.ones((2, 2))
    whole, row, other = Cell(base), Cell(base[0]), Cell(np.ones(2))
    assert not ops.aten.add(row, other).aliases(row)
    assert ops.aten.contiguous(whole).aliases(whole)
    first, second = ops.aten.broadcast_tensors([row, other])
    assert [first.aliases(row), first.aliases(other), second.aliases(other)] == [True, False, True]
    assert ops.aten.unsqueeze(row, 0).aliases(row)


def test_many_readers_or_one_writer():
    cell = Cell([1])
    with cell.borrow() as first, cell.try_borrow() as second:
        assert first is second
        assert cell.try_borrow_mut() is None
        with pytest.raises(
            BorrowError, match="for writing: it or an alias is borrowed for reading"
        ):
            cell.borrow_mut()
    with cell.borrow_mut() as items:
        items.append(2)
        assert cell.try_borrow() is cell.try_borrow_mut() is None
    assert cell.take() == [1, 2]


def test_a_borrow_ends_once():
    cell = Cell(IValue(3))
    first, second = cell.borrow(), cell.borrow()
    assert first.value == 3
    first.release(), first.release()
    assert not is_free(cell)
    del second
    assert is_free(cell)
    with pytest.raises(BorrowError, match="ended"), first:
        pass


def test_groups_follow_cells_not_memory():
    x = np.ones(2)
    cell = Cell(x)
    assert not cell.aliases(Cell(x)) and not cell.aliases(copy.deepcopy(cell))
    for alias in copy.copy(cell), Cell(x[:1], alias_of=cell):
        with cell.borrow():
            assert alias.aliases(cell) and not is_free(alias)


def test_take_and_swap_move_a_value_with_its_group():
    first, second = Cell(np.ones((2, 2))), Cell("text")
    view = ops.aten.t(first)
    with view.borrow():
        for move in first.take, lambda: second.swap(first):
            with pytest.raises(BorrowError):
                move()
    first.swap(second), first.swap(first), second.swap(view), second.swap(view)
    assert view.aliases(second) and not view.aliases(first)
    assert (first.take(), first.take()) == ("text", None)
    with pytest.raises(ivalue.UsageError, match="expected a Cell"):
        first.swap(3)


@pytest.mark.parametrize(
    ("call", "aliases"),
    [
        (lambda x: ivalue.call("aten::t", x), True),
        (lambda x: ops.aten.reshape(x, [6]), True),
        (lambda x: ops.aten.reshape(ops.aten.t(x), [6]), False),
        (lambda x: ops.aten._unsafe_view(x, [6]), True),
        (lambda x: ops.aten.dropout(x, 0.5, False), True),
        (lambda x: ops.aten.dropout(x, 0.5, True), False),
        (lambda x: ops.aten.add_(x, 1), True),
        (lambda x: ops.aten.add(x, other=x), False),
        (lambda x: ops.aten.select(ops.aten.select(x, 0, 1), 0, 1), True),
        (lambda x: ops.aten.split(x, 1), True),
        (lambda x: ops.aten.split(x, 1)[1], True),
        (lambda x: ops.aten.cat([x, x]), False),
        (lambda x: ops.aten.__getitem__.t([x], 0), True),
    ],
)
def test_results_join_what_they_really_alias(ones, call, aliases):
    cell = Cell(ones((2, 3)))
    for _ in range(3):
        result = call(cell)
        assert result.aliases(cell) == aliases
    with result.borrow():
        assert is_free(cell) != aliases


def test_items_of_a_list_are_in_their_own_groups(ones):
    first, second = Cell(ones(2)), Cell(ones((2, 2)))
    both = ops.aten.broadcast_tensors([first, second])
    assert both.aliases(first) and both.aliases(second) and not first.aliases(second)
    assert [item.aliases(first) for item in both] == [True, False] and len(both) == 2
    with both.borrow_mut():
        assert first.try_borrow() is second.try_borrow() is None
    listed = Cell([ones(2), ones(2)])
    assert all(item.aliases(listed) for item in ops.aten.broadcast_tensors(listed))


def test_each_result_is_a_cell(ones):
    values, indices = ops.aten.max(Cell(ones((2, 3))), 1)
    assert not values.aliases(indices)
    stack = [Cell(IValue(ones((2, 3)))), IValue(1)]
    ops.aten.size.int.call_boxed(stack)
    assert stack[0].take() == 3


def test_results_that_alias_one_another_share_a_group():
    @ivalue.operator("cells::halves(Tensor x) -> (Tensor, Tensor)")
    def halves(x):
        return tuple(np.split(x.copy(), 2))

    cell = Cell(np.ones(4))
    left, right = halves(cell)
    assert left.aliases(right) and not left.aliases(cell)


def test_a_call_that_makes_aliases_of_its_arguments_joins_their_groups():
    target, source = Cell(torch.ones(2)), Cell(torch.zeros(3))
    same_tensor = ops.aten.add_(target, 1)
    ops.aten.set_(target, source)
    assert target.aliases(source) and same_tensor.aliases(source)
    assert is_free(target) and is_free(source)
    items, item = Cell([]), Cell(np.ones(2))
    ops.aten.append.t(items, item)
    assert items.aliases(item) and ops.aten.pop.t(items).aliases(item)


def test_a_tensor_inside_an_opaque_object_is_followed():
    class Holder:
        __slots__ = ("empty", "weights")

    holder = Holder()
    holder.weights = {"w": np.ones(2)}
    peek = ivalue.operator("cells::peek(PyObject of) -> Tensor")(lambda of: of.weights["w"][:1])
    cell = Cell(holder)
    assert peek(cell).aliases(cell)


def test_a_call_borrows_by_mutability_while_it_runs():
    written, read = Cell(np.ones(1)), Cell(np.ones(1))
    states = []
    during(written, [read], lambda: states.extend(map(bool, map(Cell.try_borrow, [written, read]))))
    during(written, [read], lambda: states.append(is_free(read)))
    assert states == [False, True, False]
    assert is_free(written) and is_free(read)


def test_writing_wins_within_a_group(ones):
    cell = Cell(ones(2))
    ops.aten.add_(cell, ops.aten.view(cell, [2]))
    assert cell.take().tolist() == [2, 2]


def test_a_conflict_changes_nothing(ones):
    free, held = Cell(ones(2)), Cell(ones(2))
    with held.borrow():
        ops.aten.add(free, held)
        for call in (
            lambda: ops.aten.add_(held, free),
            lambda: ops.aten.add(free, free, out=held),
            lambda: during(held, [free], print),
        ):
            with pytest.raises(BorrowError):
                call()
            assert is_free(free)
    with held.borrow_mut(), pytest.raises(BorrowError):
        ops.aten.add(free, held)
    assert free.take().tolist() == held.take().tolist() == [1, 1]


def test_any_error_releases_the_borrows():
    def interrupt():
        raise KeyboardInterrupt

    cell = Cell(np.ones(2))
    for error, call in (
        (KeyboardInterrupt, lambda: during(cell, [cell], interrupt)),
        (ivalue.BindError, lambda: ops.aten.add_(cell, "x")),
        (ivalue.OperatorError, lambda: ops.aten.add_(cell, np.ones(3))),
    ):
        with pytest.raises(error) as caught:
            call()
        assert caught.tb is not None and is_free(cell)


@pytest.mark.parametrize(
    "write", [lambda value: ivalue.save(value, io.BytesIO()), ivalue.dumps, pickle.dumps]
)
def test_saving_takes_a_read_borrow(write):
    cell = Cell(np.ones(2))
    with cell.borrow():
        write({"x": cell})
    with cell.borrow_mut(), pytest.raises(BorrowError):
        write({"x": cell})
    assert is_free(cell)


def test_a_borrow_holds_across_threads():
    cell, started, finish = Cell(np.ones(2)), threading.Event(), threading.Event()
    view = ops.aten.view(cell, [2])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(during, cell, [], lambda: (started.set(), finish.wait(30)))
        assert started.wait(30)
        try:
            with pytest.raises(BorrowError):
                ops.aten.sum(view)
        finally:
            finish.set()
        running.result()
    assert is_free(view)


def test_racing_threads_never_see_a_half_done_write():
    @ivalue.operator("cells::count(Tensor(a!) x) -> ()")
    def count(x):
        for at in range(len(x)):
            x[at] += 1

    cell = Cell(np.zeros(20, np.int64))
    aliases = [ops.aten.view(cell, [20]) for _ in range(4)]

    def race(alias):
        writes = 0
        for _ in range(200):
            try:
                count(alias)
                writes += 1
                with alias.borrow() as x:
                    assert len({int(item) for item in x}) == 1
            except BorrowError:
                continue
        return writes

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            writes = sum(pool.map(race, aliases))
    finally:
        sys.setswitchinterval(interval)
    assert writes and cell.take().tolist() == [writes] * 20


def test_repeated_calls_borrow_and_alias_as_the_first(ones):
    for _ in range(10):
        first, second = Cell(ones((2, 2))), Cell(ones((2, 2)))
        assert not ops.aten.add(first, second).aliases(first)
        assert ops.aten.t(first).aliases(first)
        assert ops.aten.expand_as(first, second).aliases(first)
        assert [row.aliases(first) for row in ops.aten.unbind(first)] == [True, True]
        with second.borrow_mut(), pytest.raises(BorrowError):
            ops.aten.add(first, second)
        with first.borrow(), pytest.raises(BorrowError):
            ops.aten.add_(first, second)
        with pytest.raises(ivalue.OperatorError):
            ops.aten.add(first, Cell(ones(3)))
        assert ops.aten.add(Cell(2), Cell(3)).take() == 5
        assert is_free(first)
        assert is_free(second)


def test_a_repeated_call_holds_its_borrow_while_the_kernel_runs():
    cell, seen = Cell(np.ones(2)), []
    for _ in range(10):
        while_reading(cell, lambda: seen.append(is_free(cell)))
    assert seen == [False] * 10
    assert is_free(cell)


@ivalue.operator("cells::while_reading(Tensor read, PyObject action) -> ()")
def while_reading(read, action):
    action()
