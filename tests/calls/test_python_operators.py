from __future__ import annotations

import enum
import inspect
import io
import warnings
from typing import Optional

import numpy as np
import pytest
import torch

import ivalue
from ivalue import IValue, Tensor, ops
from ivalue.calls import registry

X = np.ones(2, np.float32)


def test_the_schema_comes_from_the_annotations():
    @ivalue.operator("mine::scale")
    def scale(x: ivalue.Tensor, by: float = 2) -> ivalue.Tensor:
        """Multiply."""
        return x * by

    assert str(scale.schema) == "mine::scale(Tensor x, float by=2.) -> Tensor"
    assert scale is ops.mine.scale.default and scale.__doc__ == "Multiply."
    for _ in range(3):
        assert ivalue.call("mine::scale", X).tolist() == [2, 2]
        assert torch.equal(scale(torch.ones(1), by=3), torch.tensor([3.0]))
    with pytest.raises(ivalue.BindError, match="expected float, got str 'x' at by"):
        scale(X, "x")


def test_annotations_of_every_kind():
    class Mode(enum.Enum):
        FAST = 1

    @ivalue.operator("mine::kinds.all", mutates=["x", "rows"])
    def kinds(
        x: np.ndarray,
        rows: list[torch.Tensor],
        k: "int[2]" = 1,  # noqa: UP037
        mode: Mode = Mode.FAST,
        *,
        dtype: Optional[torch.dtype] = None,  # noqa: UP045
        ours: ivalue.DType = ivalue.DType.int8,
        device: torch.device = "cpu",
    ) -> tuple[str, list[int]]:
        return repr((mode.name, dtype, type(ours).__name__, device)), k

    arguments = list(map(str, kinds.schema.arguments))
    assert arguments[:3] == ["Tensor(a0!) x", "Tensor(a1!)[] rows", "int[2] k=1"]
    assert arguments[4:] == ["ScalarType? dtype=None", "ScalarType ours=1", 'Device device="cpu"']
    assert kinds(X, [], 3, dtype=np.float32) == (
        "('FAST', torch.float32, 'DType', device(type='cpu'))",
        [3, 3],
    )


def test_a_whole_schema_needs_no_annotations():
    @ivalue.operator("mine::by_name(int a, *, int b=2) -> int")
    def by_name(a, *, b):
        return a - b

    by_position = ivalue.operator("mine::by_position(int a, *, int b=2) -> int")(lambda x, y: x - y)
    count = ivalue.operator("mine::count(str what, ...) -> int")(lambda what, *rest: len(rest))
    for _ in range(3):
        assert (by_name(5), by_position(5, b=1), count("a", 1, 2)) == (3, 4, 2)


def test_overloads_are_tried_in_the_order_of_registration():
    ivalue.operator("mine::kind.float(float x) -> str")(lambda x: "float")
    assert [ops.mine.kind(1) for _ in range(3)] == ["float"] * 3
    revision = registry.revision()
    ivalue.operator("mine::kind.int(int x) -> str")(lambda x: "int")
    ivalue.operator("mine::kind.str(str x) -> str")(lambda x: "str")
    assert (ops.mine.kind(1), ops.mine.kind.int(1), ops.mine.kind("")) == ("float", "int", "str")
    assert registry.revision() > revision


@pytest.mark.parametrize(
    ("returns", "result", "problem"),
    [
        ("Tensor", 1.0, "expected Tensor, got float 1.0 at result"),
        ("Tensor", None, "expected Tensor, got None"),
        ("Tensor", np.array(["a"]), "expected Tensor"),
        ("()", 1, "expected NoneType"),
        ("(int, int)", (1,), "expected Tuple"),
        ("(int, int[])", (1, [2, "3"]), r"at result\[1\]\[1\]"),
    ],
)
def test_results_are_checked(returns, result, problem, request):
    name = f"wrong::n{request.node.callspec.indices['result']}"
    wrong = ivalue.operator(f"{name}() -> {returns}")(lambda: result)
    for _ in range(3):
        with pytest.raises(ivalue.OperatorError, match=problem):
            wrong()


def test_results_are_converted():
    @ivalue.operator("mine::total")
    def total(x: Tensor) -> tuple[Tensor, float]:
        return x.sum(), x.size

    stack = [IValue(X)]
    total.call_boxed(stack)
    assert type(stack[0].to_tensor()) is np.ndarray and stack[1].to_double() == 2.0


def test_the_functions_own_errors_and_warnings_pass():
    divide = ivalue.operator("mine::divide(Tensor x, int by) -> Tensor")(lambda x, by: x / by)
    fail = ivalue.operator("mine::fail() -> ()")(lambda: {}["key"])
    for _ in range(3):
        with pytest.raises(KeyError) as caught:
            fail()
        assert type(caught.value) is KeyError
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
            divide(X, 0)


def test_a_function_may_supply_a_missing_numpy_kernel():
    with pytest.raises(ivalue.MissingOperatorError):
        ops.aten._test_serialization_subcmul(X, X)
    ivalue.operator("aten::_test_serialization_subcmul")(lambda x, y, alpha: np.full(1, alpha))
    assert ops.aten._test_serialization_subcmul(X, X, 7).tolist() == [7]
    assert ops.aten._test_serialization_subcmul(torch.ones(1), torch.ones(1), 7).tolist() == [-6]


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_loaded_model_sees_an_operator_that_is_registered_later(tensors):
    namespace, file = f"later_{tensors}", io.BytesIO()
    with torch.library._scoped_library(namespace, "DEF") as library:
        library.define("shift(Tensor x, *, float by=1.) -> Tensor")
        library.impl("shift", lambda x, by=1.0: x + by, "CPU")

        class Model(torch.nn.Module):
            def forward(self, x):
                return getattr(torch.ops, namespace).shift(x, by=2.0)

        torch.jit.save(torch.jit.trace(Model(), torch.ones(2)), file)
    model = ivalue.load(file.getvalue(), tensors=tensors)
    x = X if tensors == "numpy" else torch.ones(2)
    with pytest.raises(ivalue.Error, match="shift"):
        model(x)

    @ivalue.operator(f"{namespace}::shift")
    def shift(x: Tensor, *, by: float = 1.0) -> Tensor:
        return x + by

    assert model(x).tolist() == [3, 3]


def test_text_from_a_schema_stays_text():
    text = '\\"); raise SystemExit #'
    declaration = (
        f'mine::texty(str kernel="{text}", *, int class=1, int é=2, int __debug__=3) -> str'
    )
    texty = ivalue.operator(declaration)(lambda first, **rest: first + "".join(rest))
    for _ in range(3):
        assert texty(**{"class": 2}) == text[1:] + "classé__debug__"
    assert "SystemExit" not in inspect.getsource(texty.__call__)


def unannotated(x) -> int: ...
def without_result(x: int): ...
def starred(*xs: int) -> int: ...
def unfit_default(x: int = 1.5) -> int: ...
def tensor_default(x: Tensor = X) -> int: ...
def unknown_name(x: nowhere.Tensor) -> int: ...  # noqa: F821
def unregistered(x: warnings.catch_warnings) -> int: ...
def plain(x: int) -> int: ...


@pytest.mark.parametrize(
    ("declaration", "function", "problem"),
    [
        ("refused::a", unannotated, "the argument 'x' of unannotated has no annotation"),
        ("refused::a", without_result, "the result of without_result has no annotation"),
        ("refused::a", starred, r"cannot describe \*xs"),
        ("refused::a", unfit_default, "expected int, got float 1.5"),
        ("refused::a", tensor_default, "must be a constant"),
        ("refused::a", unknown_name, "'nowhere.Tensor' is not defined"),
        ("refused::a", unregistered, "register it"),
        ("refused::a", 3, "expected a Python function"),
        ("refused::a(int x, int y) -> int", plain, "cannot take the arguments"),
        ("no_namespace", plain, "expected a name"),
        (plain, plain, "expected a name"),
        ("aten::relu", plain, "has an implementation already"),
        ("aten::relu(int x) -> int", plain, "has another schema already"),
    ],
)
def test_what_cannot_be_registered(declaration, function, problem):
    with pytest.raises(ivalue.RegistrationError, match=problem):
        ivalue.operator(declaration)(function)
    assert not hasattr(ops.refused, "a")


def test_a_name_is_registered_once():
    ivalue.operator("mine::once")(plain)
    with pytest.raises(ivalue.RegistrationError, match="already"):
        ivalue.operator("mine::once(str x) -> str")(plain)
    assert ops.mine.once.overloads() == ["default"]


def test_numpy_scalars_become_tensors_wherever_a_result_declares_one():
    @ivalue.operator("mine::losses")
    def losses(x: Tensor) -> tuple[Tensor | None, list[Tensor], dict[str, Tensor], float]:
        return x.sum(), [x.sum(), x], {"mean": x.mean()}, x.sum()

    total, listed, named, number = losses(X)
    assert {type(each) for each in (total, *listed, named["mean"])} == {np.ndarray}
    assert type(number) is float and listed[1] is X


def test_a_built_in_without_a_signature_can_be_an_operator():
    relu = ivalue.operator("mine::relu(Tensor x) -> Tensor")(torch.relu)
    assert relu(-torch.ones(1)).tolist() == [0]
    with pytest.raises(ivalue.RegistrationError, match="expected a Python function"):
        ivalue.operator("mine::three() -> int")(3)


def test_a_function_may_ask_for_a_numpy_dtype():
    @ivalue.operator("mine::cast")
    def cast(x: Tensor, dtype: np.dtype | None = None) -> Tensor:
        return x.astype(dtype)

    assert cast(X, torch.int8).dtype == np.int8 and cast(X).dtype == np.float64
