"""An operator or custom class that is not there blocks only the calls that reach it."""

import numpy as np
import pytest
import torch

import ivalue
from tests.script.handwritten import archive_from, fields, forward_of, instance
from tests.script.oracle import BACK_ENDS, saved

X = np.array([1, 2], "float32")


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_an_operator_can_be_supplied_after_loading(tensors):
    name = f"script_tests::halve_on_{tensors}"
    data = forward_of(
        "x: Tensor, plain: bool) -> Tuple[Tensor, int]",
        "if plain:",
        "  y, n = x, 0",
        "else:",
        f"  halves, count = ops.{name.replace('::', '.')}(x, by=2.)",
        "  y, n = torch.neg(halves[0]), torch.add(count, torch.len(halves))",
        "return (y, n)",
    )
    module = ivalue.load(data, tensors=tensors)
    assert module.missing() == [name]
    assert module(X, True)[1] == 0
    assert name in str(module.forward.graph)
    with pytest.raises(ivalue.MissingOperatorError, match=name):
        module(X, False)

    @ivalue.operator(f"{name}(Tensor x, *, float by) -> (Tensor[], int)")
    def halve(x, *, by):
        return [x / by], 10

    y, n = module(X, False)
    assert (y.tolist(), n, module.missing()) == ([-0.5, -1], 11, [])


def test_an_operator_of_torch_without_a_kernel_is_missing_on_numpy_alone():
    data = forward_of("x: Tensor) -> Tensor", "return torch.to_dense(torch.to_mkldnn(x))")
    assert "aten::to_mkldnn" in ivalue.load(data).missing()
    assert ivalue.load(data, tensors="torch").missing() == []


def test_a_branch_that_constants_rule_out_needs_nothing():
    helper = """
    def helper(x: Tensor, mode: str) -> Tensor:
      if torch.eq(mode, "odd"):
        y = ops.script_tests.never(x)
      else:
        y = x
      return y
    """
    for mode, missing in ("odd", ["script_tests::never"]), ("plain", []):
        line = f'return __torch__.helper(x, "{mode}", )'
        assert (
            ivalue.load(forward_of("x: Tensor) -> Tensor", line, others=helper)).missing()
            == missing
        )


def test_a_call_that_fits_no_overload_says_so_when_it_is_reached():
    module = ivalue.load(forward_of("x: Tensor) -> Tensor", "return torch.relu(x, gone=1)"))
    assert module.missing() == ["aten::relu"]
    with pytest.raises(ivalue.ScriptError, match="no overload of aten::relu takes"):
        module(X)


def test_a_custom_class_can_be_supplied_after_loading():
    name = "__torch__.torch.classes.script_tests.Stack"
    members = f"""
    stack : {name}
    def forward(self: __torch__.M, n: int) -> int:
      stack = self.stack
      _0 = (stack).push(n, )
      other = {name}.__new__({name})
      _1 = (other).__init__([n, n], )
      return torch.add((stack).total(), (other).total())
    """
    data = archive_from(members, fields(stack=instance(name, [1, 2])))
    module = ivalue.load(data)
    assert module.missing() == [name]
    assert module.stack.state == [1, 2]
    again = ivalue.load(saved(module))
    with pytest.raises(ivalue.MissingOperatorError, match=r"script_tests\.Stack"):
        module(1)

    @ivalue.custom_class("script_tests.Stack")
    class Stack:
        def __init__(self, items: list[int]):
            self.items = items

        def push(self, item: int) -> None:
            self.items.append(item)

        def total(self) -> int:
            return sum(self.items)

        def __getstate__(self) -> list[int]:
            return self.items

        def __setstate__(self, items: list[int]):
            self.items = items

    for each in module, again, ivalue.load(data):
        assert (each(10), each.missing()) == (33, [])
        assert each.fork()(1) == 16
        assert ivalue.load(saved(each)).stack.items == [1, 2, 10]


def test_setstate_waits_for_what_it_needs():
    members = """
    size : int
    def forward(self: __torch__.M) -> int:
      return self.size
    def __getstate__(self: __torch__.M) -> List[int]:
      return [self.size]
    def __setstate__(self: __torch__.M, state: List[int]) -> NoneType:
      self.size = ops.script_tests.decode(state)
      return None
    """
    module = ivalue.load(archive_from(members, [3, 4]))
    assert module.missing() == ["script_tests::decode"]
    assert ivalue.to_plain(ivalue.load(saved(module))) == {"__state__": [3, 4]}
    with pytest.raises(ivalue.MissingOperatorError, match="script_tests::decode"):
        module()

    @ivalue.operator("script_tests::decode")
    def decode(state: list[int]) -> int:
        return sum(state)

    assert (module(), module.size, module.missing()) == (7, 7, [])


def test_torchvision_operators_run_on_torch_tensors_without_torchvision():
    data = forward_of(
        "boxes: Tensor, scores: Tensor) -> Tensor", "return ops.torchvision.nms(boxes, scores, 0.5)"
    )
    module = ivalue.load(data, tensors="torch")
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]])
    scores = torch.tensor([0.5, 0.9, 0.1])
    assert module.missing() == []
    assert torch.equal(module(boxes, scores), torch.tensor([1, 2]))
    with pytest.raises(ivalue.MissingOperatorError, match="import torchvision to get gradients"):
        module(boxes.requires_grad_(), scores)


def test_a_kernel_that_needs_a_dense_tensor_says_so():
    data = forward_of(
        "x: Tensor) -> Tensor", "return torch.std(torch.quantize_per_tensor(x, 0.5, 0, 13), [0])"
    )
    with pytest.raises(ivalue.ScriptError, match="expected a dense tensor, got"):
        ivalue.load(data)(X)
