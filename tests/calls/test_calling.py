import copy
import inspect
import pickle
import pydoc
import traceback
import warnings

import numpy as np
import pytest
import torch

import ivalue
from ivalue import IValue, ops
from ivalue.calls import registry
from ivalue.operators.schema_table import table_names, table_schemas
from tests.processes import run_without_torch

BACKENDS = pytest.mark.parametrize("make", [np.array, torch.tensor])
THRICE = range(3)  # a call that comes a third time runs compiled code


@BACKENDS
def test_the_tensors_choose_the_kernel(make):
    x = make([1.0, 2.0])
    for _ in THRICE:
        for result in (
            ops.aten.add(x, x, alpha=2),
            ops.aten.add.Tensor(x, other=x, alpha=2),
            ivalue.call("aten::add.Tensor", x, x, alpha=2),
            ivalue.call("aten::mul", x, 3),
            ivalue.call("aten::cat.default", tensors=[x[:1] * 3, x[1:] * 3]),
        ):
            assert type(result) is type(x) and result.tolist() == [3, 6]


def test_a_call_without_tensors_runs_on_numpy_unless_told():
    for _ in THRICE:
        assert ops.aten.zeros([2], dtype=torch.int64).dtype == np.int64
        assert type(ops.aten.zeros([2], tensors="numpy")) is np.ndarray
        made = ops.aten.zeros([2], dtype=np.int64, device="cpu", tensors="torch")
        assert made.dtype is torch.int64
    with pytest.raises(ivalue.UsageError, match="jax"):
        ops.aten.zeros([2], tensors="jax")


def test_the_two_kinds_of_tensor_do_not_mix():
    array, tensor = np.ones(2), torch.ones(2)
    for _ in THRICE:
        ops.aten.cat([array, array]), ops.aten.cat([tensor, tensor])
        for call in (
            lambda: ops.aten.add(array, tensor),
            lambda: ops.aten.cat([array, tensor]),
            lambda: ops.aten.cat([tensor, array]),
            lambda: ops.aten.relu(array, tensors="torch"),
        ):
            with pytest.raises(ivalue.BindError, match="either NumPy arrays or torch tensors"):
                call()


def test_the_first_overload_that_converts_wins():
    assert ops.aten.add(1, 2, tensors="torch").shape == ()
    assert ops.aten.add("a", "b") == "ab"
    assert ops.aten.add([1], [2]) == [1, 2]
    assert ops.aten.add.int(1, 2) == 3
    assert ops.aten.relu.overloads() == ["default", "out"]


@BACKENDS
def test_a_kernels_error_is_ours_and_also_the_built_in(make):
    x = make([1.0, 2.0])
    for _ in THRICE:
        with pytest.raises(ivalue.OperatorError, match=r"in aten::mm"):
            ops.aten.mm(x, x)
    with pytest.raises(IndexError) as caught:
        ops.aten.select(torch.ones(2), 0, 5)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ivalue.OperatorError)


def test_generated_lines_show_in_tracebacks():
    for _ in THRICE:
        with pytest.raises(ivalue.OperatorError) as caught:
            ops.aten.mm(np.ones(2), np.ones(2))
    frames = [f for f in traceback.extract_tb(caught.tb) if f.filename.startswith("<ivalue")]
    assert frames and all(frame.line for frame in frames)


def test_numpys_warnings_do_not_leak_and_its_state_is_kept():
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        for _ in THRICE:
            assert ops.aten.div(np.ones(1), np.zeros(1)) == np.inf
        assert np.geterr()["divide"] == "raise"


def test_unknown_names():
    with pytest.raises(ivalue.MissingOperatorError, match="did you mean aten::softmax"):
        ivalue.call("aten::softmx")
    with pytest.raises(ivalue.MissingOperatorError, match="no overload 'Tensr'; it has Tensor, "):
        ivalue.call("aten::add.Tensr")
    for name in "", "add", "::", "aten::", "a::b::c", "aten::add(", "\ud800::x", None:
        with pytest.raises(ivalue.Error):
            ivalue.call(name)
    assert not hasattr(ops.aten, "softmx") and not hasattr(ops.aten.add, "Tensr")
    assert "aten" in dir(ops) and "add" in dir(ops.aten) and "Tensor" in dir(ops.aten.add)


def test_a_missing_kernel_says_what_to_do():
    with pytest.raises(NotImplementedError, match=r"aten::_cudnn_ctc_loss has no NumPy kernel"):
        ops.aten._cudnn_ctc_loss(np.ones(1), np.ones(1), [1], [1], 0, True, True)


def test_operators_pickle_by_name():
    for operator in ops.aten.add, ops.aten.add.Tensor, ops.aten.relu.default:
        assert pickle.loads(pickle.dumps(operator)) is copy.deepcopy(operator) is operator


def test_a_list_is_changed_in_place_even_if_its_items_need_converting():
    items = [np.float32(1)]
    for _ in THRICE:
        ops.aten.append.t(items, 2.0)
    assert items == [1, 2, 2, 2]


@BACKENDS
def test_a_boxed_call_pops_its_arguments_and_pushes_its_results(make):
    x = make([[1.0, 5.0]])
    for _ in THRICE:
        stack = [IValue("below"), IValue(x), IValue(x), IValue(2)]
        ops.aten.add.Tensor.call_boxed(stack)
        stack += [IValue(1), IValue(False)]
        ops.aten.max.dim.call_boxed(stack)
        below, values, indices = stack
        assert below == IValue("below")
        assert (values.to_tensor().tolist(), indices.to_tensor().tolist()) == ([15], [1])


def test_boxed_results_have_the_schemas_types():
    stack = ops.aten.unbind.int.schema.bind(np.ones((0, 2)))
    ops.aten.unbind.int.call_boxed(stack)
    assert stack[0].to_tensor_list() == []
    stack = ops.aten.ones.default.schema.bind([1])
    ops.aten.ones.default.call_boxed(stack, tensors="torch")
    assert type(stack[0].to_tensor()) is torch.Tensor
    stack = [IValue([torch.ones(1)]), IValue(1)]
    ops.aten._foreach_add_.Scalar.call_boxed(stack)
    assert stack == []
    stack = [IValue("{}-{}"), IValue(1), IValue("a")]
    ops.aten.format.default.call_boxed(stack)
    assert stack == [IValue("1-a")]


@pytest.mark.parametrize("values", [[np.ones(2)], [np.ones(2), "x"], [np.ones(2), np.ones(3)]])
def test_a_failed_boxed_call_leaves_the_stack(values):
    stack = list(map(IValue, values))
    before = list(map(id, stack))
    with pytest.raises(ivalue.Error):
        ops.aten.dot.default.call_boxed(stack)
    assert list(map(id, stack)) == before


def test_every_overload_that_torch_can_run_has_a_torch_kernel():
    for name in table_names():
        if name.startswith(("aten::", "quantized::")):
            for schema in table_schemas(name):
                # Later releases remove some. A test of the table shows that 2.13 has them all.
                is_removed = not torch._C._get_operation_overload(name, schema.overload_name)
                kernel = registry.find_implementation(schema, "torch")
                assert kernel or schema.is_vararg or is_removed, schema


def test_an_operator_that_needs_torchs_interpreter_is_refused():
    with pytest.raises(ivalue.MissingOperatorError, match="only as a node of a graph"):
        ops.prim.ConstantChunk(torch.ones(1), 1000)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_operators_with_any_number_of_arguments(make):
    a, b = make([[1.0, 2.0]]), make([[3.0, 4.0]])
    for _ in range(3):
        assert ops.prim.VarConcat(a, b, 1).tolist() == [[1, 2, 3, 4]]
        assert type(ops.prim.VarStack(a, b, 0)) is type(a)
        assert ops.aten.einsum(a, [0, 1], b, [2, 1]).tolist() == [[11]]
        assert ops.aten.einsum.sublist(a, [0, 30], [30, 0]).tolist() == [[1], [2]]
    assert ops.prim.BroadcastSizes([2, 1], [3]) == [2, 3]
    assert ops.prim.AutogradAnyNonZero(None, [a]) and not ops.prim.AutogradAllNonZero(None, a)
    assert ops.prim.TupleUnpack((a, 1))[0] is ops.prim.unchecked_cast(a) is a
    with pytest.raises(ivalue.OperatorError):
        ops.prim.VarConcat(a, 1000)
    with pytest.raises(ivalue.OperatorError):
        ops.aten.einsum.sublist(a, [0, -1])


def test_a_boxed_call_keeps_the_type_of_a_list_that_it_writes():
    numbers = IValue([1.5])
    with pytest.raises(ivalue.BindError, match="expected float, got str 'a' at el"):
        ops.aten.append.t.call_boxed([numbers, IValue("a")])
    ops.aten.append.t.call_boxed([numbers, IValue(2)])
    assert list(map(repr, numbers.payload)) == ["1.5", "2.0"]


def test_a_list_of_devices_reaches_an_operator_of_another_library():
    with torch.library._scoped_library("devices_test", "DEF") as library:
        library.define("first(Tensor x, Device[] places) -> Tensor")
        library.impl("first", lambda x, places: x.to(places[0]), "CompositeExplicitAutograd")
        assert ops.devices_test.first(torch.ones(1), ["meta"]).is_meta


def test_a_kernel_for_arrays_refuses_other_tensors_clearly():
    with pytest.raises(ivalue.MissingOperatorError, match="a dense tensor, got UNDEFINED"):
        ops.aten.zeros_like(None)


def test_torch_keeps_its_gradients_subclasses_and_constants():
    weight = torch.nn.Parameter(torch.ones(2))
    for _ in THRICE:
        ops.aten.sum(ops.aten.mul(weight, 2)).backward()
    assert weight.grad.tolist() == [6, 6]
    assert ops.prim.device(weight) == ivalue.Device("cpu")
    assert ops.aten.to.dtype(weight, ivalue.DType.float64).dtype is torch.float64
    assert ops.aten.empty([1], device=torch.device("meta"), tensors="torch").is_meta
    first, second = (ops.aten.rand([2], generator=torch.Generator().manual_seed(1)) for _ in "ab")
    assert torch.equal(first, second)
    assert ops.aten.linear(weight, torch.ones(1, 2), ivalue.UNDEFINED).tolist() == [2]


def test_torchs_own_objects_pass_between_its_operators():
    weight = torch.quantize_per_tensor(torch.eye(2), 0.5, 0, torch.qint8)
    packed = ops.quantized.linear_prepack(weight)
    assert torch.equal(ops.quantized.linear_unpack(packed)[0].dequantize(), torch.eye(2))


def test_graphs_get_packed_weights_in_a_form_that_can_be_saved():
    def run(name, *values):
        return registry.find_implementation(registry.find_schema(name), "torch").run(*values)

    weight = torch.quantize_per_tensor(torch.eye(2), 0.5, 0, torch.qint8)
    x = torch.tensor([[1.0, 2.0]])
    expected = torch.ops.quantized.linear_dynamic(x, torch.ops.quantized.linear_prepack(weight))
    packed = run("quantized::linear_prepack", weight, None)
    assert ivalue.is_custom_class(packed)
    for each in packed, ivalue.loads(ivalue.dumps(packed), tensors="numpy"):
        assert torch.equal(run("quantized::linear_dynamic", x, each, False), expected)


def test_tensors_are_made_from_lists_in_torch():
    made = ops.aten.tensor([[1, 2]], dtype=torch.int8, tensors="torch")
    assert made.dtype is torch.int8 and made.tolist() == [[1, 2]]
    assert ops.aten.as_tensor([0.5], tensors="torch").dtype is torch.float32


def test_quantized_records_find_their_kernels():
    tensor = torch.quantize_per_tensor(torch.tensor([-1.0, 1.0]), 0.5, 0, torch.qint8)
    record = ivalue.loads(ivalue.dumps(tensor), tensors="numpy")
    for _ in THRICE:
        assert ops.aten.relu(record).dequantize().tolist() == [0, 1]
        assert ops.aten.cat([record, record]).shape == (4,)


def test_operators_of_other_libraries_come_and_go():
    x = torch.ones(2)
    with torch.library._scoped_library("elsewhere", "DEF") as library:
        library.define("twice(Tensor x, *, int times=2) -> Tensor")
        library.impl("twice", lambda x, times=2: x * times, "CPU")
        library.define("answer() -> int")
        library.impl("answer", lambda: 42, "CompositeExplicitAutograd")
        for _ in THRICE:
            assert ops.elsewhere.twice(x).tolist() == [2, 2]
            assert ivalue.call("elsewhere::twice.default", x, times=3).tolist() == [3, 3]
            assert ops.elsewhere.answer() == 42
        with pytest.raises(ivalue.MissingOperatorError, match="no NumPy kernel"):
            ops.elsewhere.twice(np.ones(2))
    with pytest.raises(ivalue.OperatorError):
        ops.elsewhere.twice(x)


def test_another_library_may_add_an_overload_to_a_known_name():
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        library.define("relu.named(Tensor x, str name) -> str")
        library.impl("relu.named", lambda x, name: name, "CPU")
        assert ops.aten.relu(torch.ones(1), "a") == ops.aten.relu.named(torch.ones(1), "a") == "a"


def test_calls_need_no_torch():
    code = """
import numpy as np, ivalue
print(ivalue.ops.aten.matmul(np.eye(2), np.ones(2)))
try:
    ivalue.ops.aten.zeros([1], tensors="torch")
except ivalue.DependencyError:
    print("refused")
"""
    assert run_without_torch(code).stdout == "[1. 1.]\nrefused\n"


def test_torchs_constants_come_back_as_their_numbers():
    x, float32 = torch.ones(1), ivalue.DType.float32.code
    for _ in range(3):
        assert ops.aten.result_type(x, 1) == ops.aten.result_type(x.numpy(), 1) == float32
        assert ops.aten.promote_types(torch.int8, torch.float32, tensors="torch") == float32
        assert ops.prim.layout(x) == 0
        assert ops.aten.qscheme(torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)) == 0


def test_a_numpy_matrix_computes_as_the_array_that_it_is():
    matrix = np.arange(4.0).reshape(2, 2).view(np.matrix)
    for _ in THRICE:
        assert ops.aten.sum(matrix, [0]).tolist() == [2, 4]
        assert ops.aten.flatten(matrix).shape == (4,)


def test_help_and_signature_show_the_schema():
    def signature(operator):
        return str(inspect.signature(operator)).replace("'", "")

    add = ops.aten.add
    assert signature(add.Tensor) == "(self: Tensor, other: Tensor, *, alpha: Scalar = 1) -> Tensor"
    assert signature(ops.aten.uniform_.default).startswith("(self: Tensor, from_: float = 0.0, /,")
    assert signature(add) == "(*args, **kwargs)"
    assert signature(ivalue.Operator) == "(name: str) -> None"
    for shown in add, add.Tensor:
        assert str(add.Tensor.schema) in pydoc.render_doc(shown)


def test_a_name_without_its_namespace_says_what_is_expected():
    with pytest.raises(ivalue.MissingOperatorError, match='such as "aten::add"'):
        ivalue.call("aten.add", 1, 2)
